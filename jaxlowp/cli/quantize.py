"""Quantize a checkpoint into the compressed-tensors layout, a tensor at a time."""

import argparse
import pathlib
import re
from typing import Any

from jaxlowp._checks import blame
from jaxlowp._display import Table, byte_size, progress_bar
from jaxlowp.analysis import report
from jaxlowp.checkpoint import convert
from jaxlowp.checkpoint.plan import plan
from jaxlowp.cli._options import add_model, open_argument, print_json
from jaxlowp.quant.scheme import get_scheme


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser, skips=True)
    parser.add_argument(
        "--scheme",
        required=True,
        help="nvfp4, mxfp4, mxfp8, fp8, fp8_block, int8 or int4; add :mse to search the scales",
    )
    parser.add_argument("-o", "--output", required=True, type=pathlib.Path, metavar="DIR")
    parser.add_argument("--force", action="store_true", help="replace a checkpoint in DIR")


def run(args: argparse.Namespace) -> None:
    scheme, model = get_scheme(args.scheme), open_argument(args, with_companions=True)
    convert.check_output(model.path, args.output, args.force)
    weights = model.weights
    with blame(model.path):
        schemes, kept = plan(weights, scheme, args.skip, model.config)
    before = sum(stored.nbytes for stored in weights.values())
    errors = []
    with progress_bar("Quantizing", before) as advance:

        def observe(name: str, x: Any, result: Any) -> None:
            if name in schemes:
                errors.append(report.measure(name, x, result))
            advance(x.nbytes)

        convert.convert(model, args.output, schemes, args.force, observe)

    total = report.total(errors, scheme.name).summary()
    after = total["bytes"] + sum(weights[name].nbytes for name in kept)
    if args.json:
        sizes = {"bytes_before": before, "bytes_after": after}
        tensors = [row.summary() for row in errors]
        others = {"kept": list(kept), "reasons": kept}
        return print_json({"tensors": tensors, "total": total, **others, **sizes})
    print(_table(weights, {row.name: row for row in errors}, kept, scheme.name))
    print(f"\nWrote {args.output}: {byte_size(after)}, from {byte_size(before)}")


def _table(
    weights: dict[str, Any], errors: dict[str, report.Errors], kept: dict[str, str], scheme: str
) -> Table:
    """One row for the tensors that differ only in their layer's number."""
    families: dict[tuple[str, str], list[str]] = {}
    for name in weights:
        families.setdefault((re.sub(r"\.\d+\.", ".*.", name), kept.get(name, "")), []).append(name)
    families["(all quantized)", ""] = list(errors)
    rows = []
    for (family, reason), names in families.items():
        size = byte_size(sum(weights[name].nbytes for name in names))
        outcome = ["kept", "", "", ""]
        if not reason:
            row = report.total([errors[name] for name in names], scheme).summary()
            outcome = [byte_size(row["bytes"]), f"{row['bits_per_value']:.2f}"]
            outcome += [f"{row['sqnr_db']:.1f}", f"{row['max_error']:.3g}"]
        rows.append([family, reason, len(names), size, *outcome])
    figures = ["count", "before", "after", "bits", "SQNR (dB)", "max error"]
    return Table(scheme, ["tensors", "why kept", *figures], rows, labels=2)
