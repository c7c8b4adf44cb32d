"""List the number formats and their limits."""

import argparse

from jaxlowp._display import Table
from jaxlowp.formats import FORMATS, names_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """This command has no arguments."""


def run(args: argparse.Namespace) -> None:
    rows = []
    for name, fmt in FORMATS.items():
        limits = [f"{v:.6g}" for v in (fmt.min, fmt.max, fmt.least_positive)]
        floating = [f"{fmt.smallest_normal:.6g}", f"{fmt.eps:.6g}"] if fmt.is_float else ["", ""]
        floating.append(" ".join(["inf"] * fmt.has_infinity + ["NaN"] * fmt.has_nan))
        rows.append([name, " ".join(names_of([name])[:-1]), str(fmt.bits), *limits, *floating])
    columns = ["name", "alias", "bits", "min", "max", "least > 0", "least normal", "eps", "has"]
    print(Table("Formats", columns, rows, labels=2))
