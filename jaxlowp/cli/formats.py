"""List the number formats and their limits."""

import argparse

from jaxlowp._display import Table
from jaxlowp.formats import FORMATS, FloatFormat, least_positive, names_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """This command has no arguments."""


def run(args: argparse.Namespace) -> None:
    rows = []
    for name, fmt in FORMATS.items():
        limits = [f"{v:.6g}" for v in (fmt.min, fmt.max, least_positive(fmt))]
        floating = ["", "", ""]
        if isinstance(fmt, FloatFormat):
            specials = " ".join(["inf"] * fmt.infinity + ["NaN"] * bool(fmt.nan))
            floating = [f"{fmt.smallest_normal:.6g}", f"{fmt.eps:.6g}", specials]
        rows.append([name, " ".join(names_of([name])[:-1]), str(fmt.bits), *limits, *floating])
    columns = ["name", "alias", "bits", "min", "max", "least > 0", "least normal", "eps", "has"]
    print(Table("Formats", columns, rows, labels=2))
