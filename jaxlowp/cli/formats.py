"""List the number formats and their limits."""

import argparse

from jaxlowp._display import Table
from jaxlowp.formats.names import FORMATS, get_format, names_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("formats", nargs="*", metavar="format", help="default: all")


def run(args: argparse.Namespace) -> None:
    rows = []
    for fmt in map(get_format, args.formats or FORMATS):
        limits = [f"{v:.6g}" for v in (fmt.min, fmt.max, fmt.least_positive)]
        floating = [f"{fmt.smallest_normal:.6g}", f"{fmt.eps:.6g}"] if fmt.is_float else ["", ""]
        floating.append(" ".join(["inf"] * fmt.has_infinity + ["NaN"] * fmt.has_nan))
        rows.append(
            [fmt.name, " ".join(names_of([fmt.name])[:-1]), str(fmt.bits), *limits, *floating]
        )
    columns = ["name", "alias", "bits", "min", "max", "least > 0", "least normal", "eps", "has"]
    notes = [] if args.formats else ["IEEE P3109's other names work too, such as binary4p2sf."]
    print(Table("Formats", columns, rows, labels=2, notes=notes))
