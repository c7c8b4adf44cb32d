"""Time each operation on this device as a kernel, as XLA and in bfloat16, for a bug report."""

import argparse

from jaxlowp.analysis.bench import bench


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "pattern", nargs="?", default="", help="only the operations that match, such as mxfp4"
    )
    parser.add_argument(
        "--size", type=int, help="of the square weight; default: 8192, or 2048 on a CPU"
    )


def run(args: argparse.Namespace) -> None:
    print(bench(args.pattern, args.size))
