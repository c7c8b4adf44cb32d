"""Check the codecs, presets and products on this device against references on the host."""

import argparse

from jaxlowp.analysis.verify import verify


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("formats", nargs="*", metavar="format", help="default: all")
    parser.add_argument(
        "--exhaustive", action="store_true", help="also sweep all 2**32 float32 patterns"
    )


def run(args: argparse.Namespace) -> int:
    result = verify(args.formats or None, exhaustive=args.exhaustive)
    print(result)
    return 0 if result else 1
