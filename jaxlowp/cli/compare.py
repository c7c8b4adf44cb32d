"""Compare the size and error of schemes on a checkpoint."""

import argparse
from collections.abc import Iterator

import numpy as np

from jaxlowp._display import progress_bar
from jaxlowp.analysis import report
from jaxlowp.checkpoint.folder_plan import reasons_to_keep
from jaxlowp.cli._options import add_model, open_argument, print_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser, skips=True)
    usual = report.DEFAULT_SCHEMES
    text = f"default: {' '.join(usual)}"
    parser.add_argument("--schemes", nargs="+", default=usual, metavar="SCHEME", help=text)


def run(args: argparse.Namespace) -> None:
    schemes = report.as_schemes([name for word in args.schemes for name in word.split(",") if name])
    weights = open_argument(args).weights
    kept = reasons_to_keep(weights, args.skip)
    names = [name for name in weights if name not in kept]
    with progress_bar("Comparing", len(names)) as advance:

        def leaves() -> Iterator[tuple[str, np.ndarray]]:
            for name in names:
                yield name, weights[name].read()
                advance()

        result = report.compare_each(leaves(), schemes, kept)
    if args.json:
        return print_json(vars(result))
    print(result)
