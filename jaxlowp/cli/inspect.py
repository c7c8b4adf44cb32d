"""List a checkpoint's tensors, schemes and bits a value, without loading the data."""

import argparse
import dataclasses
import itertools
import math
import re
from collections.abc import Iterator

from jaxlowp._display import Table, byte_size
from jaxlowp.cli._options import add_model, open_argument, print_json
from jaxlowp.quant.array import is_quantized
from jaxlowp.quant.scheme import PRESETS, Scheme

_NUMBER = re.compile(r"(?<=[./])[0-9]{1,9}(?=[./])")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser, skips=False)


def run(args: argparse.Namespace) -> None:
    tensors = [
        {
            "name": name,
            "shape": list(stored.spec.shape),
            "dtype": str(stored.spec.dtype),
            "scheme": _label(stored.spec.scheme) if is_quantized(stored.spec) else None,
            **_sizes(math.prod(stored.spec.shape), stored.nbytes),
        }
        for name, stored in open_argument(args).weights.items()
    ]
    if args.json:
        return print_json({"tensors": tensors, "total": _total(tensors)})
    rows = []
    for name, group in [*_by_layer(tensors), ("(total)", tensors)]:
        total = _total(group)
        kind = ["", ""] if group is tensors else _kind(group[0])
        sizes = f"{total['bits_per_value']:.2f}", len(group), byte_size(total["bytes"])
        rows.append([name, *kind, *sizes])
    columns = ["tensors", "shape", "stored as", "bits", "count", "size"]
    print(Table(args.model, columns, rows, labels=3))


def _sizes(values: int, nbytes: int) -> dict:
    return {"values": values, "bytes": nbytes, "bits_per_value": 8 * nbytes / max(values, 1)}


def _total(tensors: list[dict]) -> dict:
    return _sizes(*(sum(t[key] for t in tensors) for key in ("values", "bytes")))


def _kind(tensor: dict) -> list[str]:
    return [str(tensor["shape"]), tensor["scheme"] or tensor["dtype"]]


def _label(scheme: Scheme) -> str:
    """A preset's name, even if a layout divides by its tensor scale, or else a few words."""
    multiplying = dataclasses.replace(scheme, tensor_scale=scheme.tensor_scale and "multiply")
    for known in (scheme, multiplying):
        if known.name.partition(":")[0] in PRESETS:
            return known.name
    match scheme.block:
        case "axis":
            blocks = "by channel"
        case "tensor":
            blocks = "by tensor"
        case (rows, columns):
            blocks = f"in tiles of {rows} × {columns}"
        case size:
            blocks = f"in blocks of {size}"
    return f"{scheme.element.name} {blocks}" + ", zero points" * bool(scheme.zero_point)


def _by_layer(tensors: list[dict]) -> Iterator[tuple[str, list[dict]]]:
    """Groups tensors that differ only in the numbers of their layers and experts."""
    families: dict[tuple, dict[tuple, list[dict]]] = {}
    for tensor in tensors:
        kinds = families.setdefault(tuple(_NUMBER.split(tensor["name"])), {})
        kinds.setdefault(tuple(_kind(tensor)), []).append(tensor)
    for family, kinds in families.items():
        for group in kinds.values():
            if len(group) == 1:
                yield group[0]["name"], group
            else:
                yield "*".join(family) if len(kinds) == 1 else _with_numbers(group), group


def _with_numbers(group: list[dict]) -> str:
    """Such as `layers.{0-3,7}.mlp`."""
    places = zip(*(_NUMBER.findall(tensor["name"]) for tensor in group), strict=True)

    def spans(_: re.Match) -> str:
        numbers = sorted(set(map(int, next(places))))
        runs = itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
        ends = ([n for _, n in run] for _, run in runs)
        return "{" + ",".join(f"{n[0]}-{n[-1]}" if n[1:] else str(n[0]) for n in ends) + "}"

    return _NUMBER.sub(spans, group[0]["name"])
