"""List a checkpoint's tensors, schemes and bits a value, without loading the data."""

import argparse
import math

from jaxlowp._display import Table, byte_size
from jaxlowp.cli._options import add_model, open_argument, print_json
from jaxlowp.quant.array import is_quantized


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser, skips=False)


def run(args: argparse.Namespace) -> None:
    def sizes(values: int, nbytes: int) -> dict:
        return {"values": values, "bytes": nbytes, "bits_per_value": 8 * nbytes / max(values, 1)}

    tensors = [
        {
            "name": name,
            "shape": list(stored.spec.shape),
            "dtype": str(stored.spec.dtype),
            "scheme": stored.spec.scheme.name if is_quantized(stored.spec) else None,
            **sizes(math.prod(stored.spec.shape), stored.nbytes),
        }
        for name, stored in open_argument(args).weights.items()
    ]
    total = sizes(*(sum(t[key] for t in tensors) for key in ("values", "bytes")))
    if args.json:
        return print_json({"tensors": tensors, "total": total})
    rows = [
        [
            t["name"],
            t["shape"],
            t["scheme"] or t["dtype"],
            f"{t['bits_per_value']:.2f}",
            byte_size(t["bytes"]),
        ]
        for t in [*tensors, total | {"name": "(total)", "shape": "", "scheme": "", "dtype": ""}]
    ]
    print(Table(args.model, ["tensor", "shape", "stored as", "bits", "size"], rows, labels=3))
