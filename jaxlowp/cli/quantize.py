"""Quantize a checkpoint into compressed-tensors or GGUF, with or without calibration."""

import argparse
import pathlib
import re

import numpy as np

from jaxlowp._checks import check_integer, prefix_errors
from jaxlowp._display import Table, byte_size, printable, progress_bar
from jaxlowp._types import Leaf
from jaxlowp.analysis import report
from jaxlowp.calibration.gptq import check_scheme
from jaxlowp.checkpoint import quantizing
from jaxlowp.checkpoint.gguf.files import has_suffix
from jaxlowp.checkpoint.layouts.activations import activation_kind
from jaxlowp.checkpoint.pretrained import open_model
from jaxlowp.checkpoint.reading import Stored
from jaxlowp.cli import _planning
from jaxlowp.cli._options import add_model, open_argument, print_json
from jaxlowp.llm import calibrating, gguf_export, mixing
from jaxlowp.llm.loading import language_model
from jaxlowp.llm.scoring import score
from jaxlowp.quant.scheme import Scheme


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser, skips=True)
    parser.add_argument(
        "--scheme",
        help="for a folder nvfp4, mxfp4, mxfp8, fp8, fp8_block, int8 or int4; for GGUF q8_0, q5_0, "
        "q4_0, iq4_nl, mxfp4, nvfp4 or float; add :mse to search the scales",
    )
    parser.add_argument(
        "--bits",
        type=float,
        help="mix schemes, so that the layers' values take at most so many on average; --scheme "
        "may name the narrowest, or list them all with commas",
    )
    parser.add_argument(
        "--embedding",
        metavar="SCHEME",
        help="for the embedding and the head; default: q8_0 for GGUF, and float for a folder",
    )
    parser.add_argument(
        "-o", "--output", required=True, type=pathlib.Path, help="a folder, or a .gguf file"
    )
    parser.add_argument("--force", action="store_true", help="replace a checkpoint there")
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
    parser.add_argument("--context", type=int, help="a shorter length for a GGUF file to declare")


def _check(args: argparse.Namespace, schemes: list[Scheme], embedding: Scheme | None) -> None:
    if args.activations and has_suffix(args.output):
        raise ValueError("GGUF takes no --activations: llama.cpp decides how to round them.")
    if args.activations and embedding:
        raise ValueError("--activations cannot go with --embedding, whose inputs are tokens.")
    if args.context is not None and not has_suffix(args.output):
        raise ValueError("--context is only for GGUF, so it needs an output that ends in .gguf.")
    if args.calibrate and not schemes:
        raise ValueError("--calibrate has nothing to do with --scheme float.")
    for scheme in schemes:
        if args.activations and activation_kind(scheme) == "nvfp4" and not args.calibrate:
            raise ValueError("NVFP4 activations need --calibrate, which finds their scales.")
        if args.calibrate:
            check_scheme(scheme)
    if args.tokens is not None:
        check_integer("--tokens", args.tokens, 1)
        if not args.calibrate:
            raise ValueError("--tokens needs --calibrate.")


def run(args: argparse.Namespace) -> None:
    is_gguf = has_suffix(args.output)
    choices, embedding = _planning.named_schemes(args.scheme, args.bits, args.embedding, is_gguf)
    _check(args, choices, embedding)
    model = open_argument(args, with_companions=True)
    quantizing.check_output(model.path, args.output, args.force)
    before = sum(stored.nbytes for stored in model.weights.values())
    runs = args.calibrate or args.bits is not None
    original = language_model(model) if runs or is_gguf or embedding or model.documents else None
    description, calibrated, held_out, peaks = None, None, None, dict[str, float]()
    if original and is_gguf:
        description = gguf_export.describe_model(original, model.config, args.context)
        model = model._replace(weights=gguf_export.shipped_weights(original))
    elif original and embedding:
        model = _planning.for_folder_tables(model, original, embedding)
    with prefix_errors(model.path):
        tables, kept = _planning.plan_tables(model, embedding, args.skip, is_gguf)
        plans, others = _planning.plan_layers(model, choices, args.skip, is_gguf)
        if args.bits is not None:
            spare = _planning.spare_bits(model.weights, plans, others, args.bits, is_gguf)
    schemes = tables | (plans[0] if args.bits is None else {})
    kept = {name: reason for name, reason in (others | kept).items() if name not in tables}
    if original and runs:
        for name, stored in model.weights.items():  # or a NaN would spread before it is named
            quantizing.check_values(name, stored.read(), schemes.get(name))
        text = args.calibrate if isinstance(args.calibrate, pathlib.Path) else None
        tokens = args.tokens or (calibrating.TOKENS if args.calibrate else mixing.TOKENS)
        windows, held_out = calibrating.samples(original, text, tokens)
        if args.bits is not None:
            schemes |= mixing.choose_mixture(original, plans, windows, spare)
        if args.calibrate:
            calibrated = calibrating.by_layer(original, schemes, windows, peaks)
    weights, errors = model.weights, []
    with progress_bar("Quantizing", sum(stored.nbytes for stored in weights.values())) as advance:

        def observe(name: str, x: np.ndarray, result: Leaf) -> None:
            if name in schemes:
                errors.append(report.leaf_errors(name, x, result))
            advance(x.nbytes)

        stream = quantizing.quantized_weights(model, schemes, observe, calibrated)
        if description:
            quantizing.to_gguf(model, stream, args.output, args.force, description, schemes)
        else:
            inputs = peaks if args.activations else None
            quantizing.to_folder(model, stream, args.output, args.force, inputs)

    scores = None
    if held_out is not None:
        scores = score(language_model(open_model(args.output)), held_out, original)
    title = ", ".join(scheme.name for scheme in choices) or _planning.FLOAT
    total = report.total(errors, title).summary() if errors else None
    after = sum(row.nbytes for row in errors) + sum(weights[name].nbytes for name in kept)
    after = args.output.stat().st_size if is_gguf else after
    if args.json:
        sizes = {"bytes_before": before, "bytes_after": after}
        tensors = [row.summary() for row in errors]
        rest = {"kept": list(kept), "reasons": kept, **({"held_out": scores} if scores else {})}
        return print_json({"tensors": tensors, "total": total, **rest, **sizes})
    print(_table(weights, {row.name: row for row in errors}, kept, title))
    print(f"\nWrote {printable(args.output)}: {byte_size(after)}, from {byte_size(before)}")
    if scores:
        print(
            f"KL from the float model: {scores['kl']:.3f} nats a token, on {scores['tokens']:,} "
            f"held-out tokens. Top-1 agreement: {scores['top1_agreement']:.1%}"
        )


def _table(
    weights: dict[str, Stored], errors: dict[str, report.Errors], kept: dict[str, str], title: str
) -> Table:
    """One row for the tensors that differ only in their layer's number, and each scheme."""
    families: dict[tuple[str, str, str], list[str]] = {}
    for name in weights:
        outcome = (errors[name].scheme, "") if name in errors else ("", kept[name])
        families.setdefault((re.sub(r"\.\d+\.", ".*.", name), *outcome), []).append(name)
    order = [family for family, _, _ in families]
    families = dict(sorted(families.items(), key=lambda item: order.index(item[0][0])))
    if errors:
        families["(all quantized)", "", ""] = list(errors)
    rows = []
    for (family, scheme, reason), names in families.items():
        size = byte_size(sum(weights[name].nbytes for name in names))
        figures = ["kept", "", "", ""]
        if not reason:
            row = report.total([errors[name] for name in names], scheme).summary()
            figures = [byte_size(row["bytes"]), f"{row['bits_per_value']:.2f}"]
            figures += [f"{row['sqnr_db']:.1f}", f"{row['max_error']:.3g}"]
        rows.append([family, scheme or reason, len(names), size, *figures])
    columns = ["count", "before", "after", "bits", "SQNR (dB)", "max error"]
    return Table(title, ["tensors", "scheme, or why kept", *columns], rows, labels=2)
