"""What a function does with each of its weights."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

from jaxlowp._display import Table, Tabular
from jaxlowp._types import Tree
from jaxlowp.quant.array import is_quantized
from jaxlowp.transform.weights.api import EXPLAINERS
from jaxlowp.transform.weights.usage import Usage, matrices_of, usage_from, weight_usage


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation(Tabular):
    """What `explain` returns. It prints as a table.

    Attributes:
        rows: A dict for each leaf, with its `path`, `shape`, `scheme` (or dtype), `axis`,
            `bits_per_value`, `uses`, `multiplied_as`, `decodes` and `stays_float`.
            `multiplied_as` has each product's operands, and what a device with 8-bit matmuls
            multiplies them in. `decodes` has the shape,
            operation and line of each use that needs a quantized leaf as floats. `stays_float` says
            why `quantize_model` cannot quantize a float matrix, unless it is a bias; or is None.
    """

    rows: list[dict[str, Any]]

    def table(self) -> Table:
        lines = [
            [
                row["path"],
                list(row["shape"]),
                row["scheme"],
                "" if row["axis"] is None else row["axis"],
                f"{row['bits_per_value']:.2f}",
                ", ".join(row["uses"]),
                "; ".join(row["multiplied_as"]),
                row["stays_float"] or "; ".join(row["decodes"]),
            ]
            for row in self.rows
        ]
        decoded = sum(bool(row["decodes"]) for row in self.rows)
        columns = [
            "leaf",
            "shape",
            "scheme",
            "axis",
            "bits",
            "uses",
            "multiplied as",
            "decoded or stays float",
        ]
        title = f"{len(lines)} leaves, {decoded} of them decoded"
        return Table(title, columns, lines, len(columns))


def explain(fn: Callable, params: Tree, *args: Any, **kwargs: Any) -> Explanation:
    """Lists what `quantized(fn)(params, ...)` does with each leaf of `params`. It only traces.

    Quantized leaves and float matrices are listed. Given a function from `quantized` or
    `quantization_aware`, it lists what that does. Values, NaN and infinity play no part.

    Examples:
        >>> params = {"w": lp.quantize(jnp.ones((64, 8)), "mxfp4", axis=0)}
        >>> (row,) = lp.explain(lambda p, x: x @ p["w"] + p["w"].max(), params, jnp.ones(64)).rows
        >>> row["uses"], row["decodes"][0].partition(" at ")[0]
        (['product'], '[64, 8] for reduce_max')
    """
    fn, notes_of = EXPLAINERS.get(fn, (fn, None)) if inspect.isfunction(fn) else (fn, None)
    usage = weight_usage(fn, params, *args, **kwargs)
    if notes_of:
        own = usage_from(notes_of(params, *args, **kwargs), matrices_of(params))
        usage |= {i: found for i, found in own.items() if found.uses}
    return Explanation(list(map(_row, usage.values())))


def _row(usage: Usage) -> dict[str, Any]:
    leaf, packed = usage.leaf, is_quantized(usage.leaf)
    decodes = (f"{list(s.shape)} for {s.where}" for s in usage.fallbacks if s.decoded)
    return {
        "path": usage.name,
        "shape": leaf.shape,
        "scheme": leaf.scheme.name if packed else leaf.dtype.name,
        "axis": leaf.axis if packed else None,
        "bits_per_value": leaf.bits_per_value if packed else 8.0 * leaf.dtype.itemsize,
        "uses": usage.kinds,
        "multiplied_as": list(dict.fromkeys(filter(None, (u.multiplied_as for u in usage.uses)))),
        "decodes": list(dict.fromkeys(decodes)),
        "stays_float": None if packed or usage.uses else usage.why_float,
    }
