"""Quantize a checkpoint into the compressed-tensors layout, with or without calibration."""

import argparse
import pathlib
import re

import numpy as np

from jaxlowp._checks import blame, whole_number
from jaxlowp._display import Table, byte_size, progress_bar
from jaxlowp._types import Leaf
from jaxlowp.analysis import report
from jaxlowp.calibration.gptq import check_scheme
from jaxlowp.checkpoint import convert
from jaxlowp.checkpoint.layouts.activations import activation_kind
from jaxlowp.checkpoint.plan import plan
from jaxlowp.checkpoint.pretrained import open_model
from jaxlowp.checkpoint.reading import Stored
from jaxlowp.cli._options import add_model, open_argument, print_json
from jaxlowp.models import calibrating
from jaxlowp.models.loading import language_model
from jaxlowp.models.scoring import score
from jaxlowp.quant.scheme import Scheme, get_scheme


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser, skips=True)
    parser.add_argument(
        "--scheme",
        required=True,
        help="nvfp4, mxfp4, mxfp8, fp8, fp8_block, int8 or int4; add :mse to search the scales",
    )
    parser.add_argument("-o", "--output", required=True, type=pathlib.Path, metavar="DIR")
    parser.add_argument("--force", action="store_true", help="replace a checkpoint in DIR")
    parser.add_argument(
        "--calibrate",
        nargs="?",
        const=True,
        type=pathlib.Path,
        metavar="TEXT",
        help="use GPTQ, on a text file or else on samples that the model writes",
    )
    parser.add_argument(
        "--tokens", type=int, help=f"how many to calibrate on; default: {calibrating.TOKENS}"
    )
    parser.add_argument(
        "--activations", action="store_true", help="quantize inputs too: int8, fp8 or nvfp4"
    )


def _check(args: argparse.Namespace, scheme: Scheme) -> None:
    if args.activations and activation_kind(scheme) == "nvfp4" and not args.calibrate:
        raise ValueError("NVFP4 activations need --calibrate, which finds their scales.")
    if args.calibrate:
        check_scheme(scheme)
    if args.tokens is not None:
        whole_number("--tokens", args.tokens, 1)
        if not args.calibrate:
            raise ValueError("--tokens needs --calibrate.")


def run(args: argparse.Namespace) -> None:
    _check(args, scheme := get_scheme(args.scheme))
    model = open_argument(args, with_companions=True)
    convert.check_output(model.path, args.output, args.force)
    weights, calibrated, peaks = model.weights, None, dict[str, float]()
    original = language_model(model) if args.calibrate else None
    with blame(model.path):
        schemes, kept = plan(weights, scheme, args.skip, model.config)
    if original:
        text = None if args.calibrate is True else args.calibrate
        windows, held_out = calibrating.samples(original, text, args.tokens or calibrating.TOKENS)
        calibrated = calibrating.by_layer(original, schemes, windows, peaks)
    before = sum(stored.nbytes for stored in weights.values())
    errors = []
    with progress_bar("Quantizing", before) as advance:

        def observe(name: str, x: np.ndarray, result: Leaf) -> None:
            if name in schemes:
                errors.append(report.measure(name, x, result))
            advance(x.nbytes)

        inputs = peaks if args.activations else None
        convert.convert(model, args.output, schemes, args.force, observe, calibrated, inputs)

    scores = original and score(language_model(open_model(args.output)), held_out, original)

    total = report.total(errors, scheme.name).summary()
    after = total["bytes"] + sum(weights[name].nbytes for name in kept)
    if args.json:
        sizes = {"bytes_before": before, "bytes_after": after}
        tensors = [row.summary() for row in errors]
        others = {"kept": list(kept), "reasons": kept, **({"held_out": scores} if scores else {})}
        return print_json({"tensors": tensors, "total": total, **others, **sizes})
    print(_table(weights, {row.name: row for row in errors}, kept, scheme.name))
    print(f"\nWrote {args.output}: {byte_size(after)}, from {byte_size(before)}")
    if scores:
        print(
            f"KL from the float model: {scores['kl']:.3f} nats a token, on {scores['tokens']:,} "
            f"held-out tokens. Top-1 agreement: {scores['top1_agreement']:.1%}"
        )


def _table(
    weights: dict[str, Stored], errors: dict[str, report.Errors], kept: dict[str, str], scheme: str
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
