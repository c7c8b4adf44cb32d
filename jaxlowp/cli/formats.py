"""List the number formats and their limits."""

import argparse

from jaxlowp._display import Table
from jaxlowp.formats import ALIASES, FORMATS, FloatFormat, least_positive


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none."""


def run(args: argparse.Namespace) -> None:
    aliases = {name: alias for alias, name in ALIASES.items()}
    rows = []
    for name, fmt in FORMATS.items():
        limits = [f"{v:.6g}" for v in (fmt.min, fmt.max, least_positive(fmt))]
        floating = ["", "", ""]
        if isinstance(fmt, FloatFormat):
            specials = " ".join(["inf"] * fmt.infinity + ["NaN"] * bool(fmt.nan))
            floating = [f"{fmt.smallest_normal:.6g}", f"{fmt.eps:.6g}", specials]
        rows.append([name, aliases.get(name, ""), str(fmt.bits), *limits, *floating])
    columns = ["name", "alias", "bits", "min", "max", "least > 0", "least normal", "eps", "has"]
    print(Table("Formats", columns, rows, labels=2))
