"""Where quantization loses precision: errors by leaf and by scheme."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxlowp._checks import prefix_errors
from jaxlowp._display import Table, Tabular, grouped
from jaxlowp._types import Array, Tree
from jaxlowp.analysis.buffers import buffer_kind
from jaxlowp.codec.number import MAX_FIELD, SIGN, binades, bits_of, exponent_field, float_of
from jaxlowp.ops.convert import encode
from jaxlowp.ops.hosts import gather_to_host
from jaxlowp.ops.quantize import dequantize, quantize
from jaxlowp.quant.array import QuantizedArray, is_quantized, scaling_of
from jaxlowp.quant.blocks import Blocks
from jaxlowp.quant.elements import decoder
from jaxlowp.quant.paths import Choice, is_bias_or_norm, is_float_array, match, named_leaves
from jaxlowp.quant.recipe import Recipe
from jaxlowp.quant.scheme import Scheme, SchemeLike, get_scheme

DEFAULT_SCHEMES = "int8", "mxfp8", "mxfp6_e2m3", "nvfp4", "nf4", "mxfp4", "int4"


class Errors(NamedTuple):
    """Sums over the values of one leaf or many, under one scheme."""

    name: str
    scheme: str
    values: int
    nbytes: int
    signal: float
    noise: float
    max_error: float
    flushed: int
    clipped: int

    def summary(self) -> dict[str, Any]:
        count = max(self.values, 1)
        with np.errstate(divide="ignore"):
            sqnr = float(10 * np.log10(self.signal / self.noise)) if self.noise else math.inf
        return {
            "name": self.name,
            "scheme": self.scheme,
            "values": self.values,
            "bytes": self.nbytes,
            "bits_per_value": 8 * self.nbytes / count,
            "sqnr_db": sqnr,
            "max_error": self.max_error,
            "flushed": self.flushed / count,
            "clipped": self.clipped / count,
        }


@dataclasses.dataclass(frozen=True, repr=False)
class Report(Tabular):
    """What `compare` returns. It prints as a table, in a terminal and in a notebook.

    Attributes:
        leaves: A dict for each leaf and scheme, with the keys `name`, `scheme`, `values`, `bytes`,
            `bits_per_value`, `sqnr_db`, `max_error`, and the shares `flushed` and `clipped`.
        totals: The same for each scheme, over all leaves.
        left_out: A dict with the `name` and `reason` of each array that is not scored.
    """

    leaves: list[dict[str, Any]]
    totals: list[dict[str, Any]]
    left_out: Sequence[dict[str, str]] = ()

    def table(self) -> Table:
        rows = [
            [
                *(row["name"], row["scheme"], f"{row['bits_per_value']:.2f}"),
                *(f"{row['sqnr_db']:.1f}", f"{row['max_error']:.3g}"),
                *(f"{row['flushed']:.2%}", f"{row['clipped']:.2%}"),
            ]
            for row in self.leaves + self.totals
        ]
        columns = ["leaf", "scheme", "bits", "SQNR (dB)", "max error", "flushed", "clipped"]
        notes = grouped("Left out", ((row["name"], row["reason"]) for row in self.left_out))
        return Table("Quantization error", columns, rows, 2, notes)


def compare(
    params: Tree,
    schemes: Sequence[SchemeLike] | SchemeLike = DEFAULT_SCHEMES,
    *,
    skip: Sequence[str] | str = (),
    axis: int | None = None,
) -> Report:
    """Quantizes a tree in each scheme, and reports the size and error of each leaf and of all.

    A value is flushed if it was not zero and decodes as zero, and clipped if it lies beyond the
    range that its block can hold. A leaf with NaN or infinity has NaN errors, and an exact one has
    infinite SQNR. Masks, position ids, rotary tables and other such buffers in a tree are no
    weights, and are left out. The report lists them; to score one, pass it alone.

    Args:
        params: An array or a pytree. Leaves and axes are chosen as in `quantize_tree`.
        schemes: The schemes to try.
        skip: Regular expressions for the paths to leave out.
        axis: The block axis, if not the default.

    Examples:
        >>> report = lp.compare({"w": jnp.linspace(-1, 1, 4096).reshape(16, 256)}, ["mxfp4"])
        >>> {key: round(report.totals[0][key], 2) for key in ("bits_per_value", "max_error")}
        {'bits_per_value': 4.25, 'max_error': 0.12}
    """
    chosen = as_schemes(schemes)
    names, leaves, _ = named_leaves(params)
    rules: dict[str, Scheme | None] = dict.fromkeys([skip] if isinstance(skip, str) else skip)
    rules[""] = chosen[0]
    pairs = zip(names, leaves, match(rules, names, leaves, axis), strict=True)
    selected = [(name, leaf) for name, leaf, choice in pairs if choice]
    scored = {name for name, _ in selected}
    arrays = {name: x for name, x in zip(names, leaves, strict=True) if hasattr(x, "dtype")}
    left_out = {name: _why_unselected(x) for name, x in arrays.items() if name not in scored}
    return compare_each(selected, chosen, left_out, axis)


def _why_unselected(x: Array | QuantizedArray) -> str:
    if is_quantized(x):
        return "already quantized"
    return "skipped" if is_float_array(x) and x.ndim >= 2 else "not a float matrix"


def as_schemes(schemes: Sequence[SchemeLike] | SchemeLike) -> list[Scheme]:
    listed = [schemes] if isinstance(schemes, str | Scheme | Recipe) else schemes
    if not listed:
        raise ValueError("schemes is empty.")
    return list(dict.fromkeys(map(get_scheme, listed)))


def compare_each(
    leaves: Iterable[tuple[str, Array]],
    schemes: list[Scheme],
    left_out: Mapping[str, str],
    axis: int | None = None,
) -> Report:
    """Takes each leaf with its name, and holds one at a time. `left_out` has reasons."""
    rows, reasons = [], dict(left_out)
    for name, x in leaves:
        if name and (kind := buffer_kind(name, x)):
            reasons[name] = kind
            continue
        if is_bias_or_norm(name):
            reasons[name] = "a bias or a norm"
            continue
        with prefix_errors(name):
            for scheme in schemes:
                own = Choice(scheme, axis).axis_for(name, x.shape)
                rows.append(leaf_errors(name, x, quantize(x, scheme, axis=own)))
    if not rows:
        notes = "".join(f" {line}." for line in grouped("Left out", reasons.items()))
        raise ValueError(f"There is no float array of rank 2 or more to compare.{notes}")
    totals = [total(rows[i :: len(schemes)], scheme.name) for i, scheme in enumerate(schemes)]
    listed = [{"name": name, "reason": reason} for name, reason in reasons.items()]
    return Report([row.summary() for row in rows], [row.summary() for row in totals], listed)


def total(rows: Sequence[Errors], scheme: str) -> Errors:
    sums = {field: sum(getattr(row, field) for row in rows) for field in Errors._fields[2:]}
    largest = float(np.max([row.max_error for row in rows]))
    return Errors("(total)", scheme, **sums)._replace(max_error=largest)


def leaf_errors(name: str, x: Array, q: QuantizedArray) -> Errors:
    unit, *by_row = (gather_to_host(v).astype(np.float64) for v in _row_sums(x, q))
    signal, noise, error, flushed, clipped = by_row
    squares = float((signal * unit**2).sum()), float((noise * unit**2).sum())
    worst, counts = float(error.max(initial=0)), (int(flushed.sum()), int(clipped.sum()))
    return Errors(name, q.scheme.name, q.size, q.nbytes, *squares, worst, *counts)


@jax.jit
def _row_sums(x: jax.Array, q: QuantizedArray) -> tuple[jax.Array, ...]:
    """Sums the errors of each row, in a unit of its own so that squares stay within float32."""
    x, y = x.astype(jnp.float32), dequantize(q).astype(jnp.float32)
    blocks, fmt = Blocks(q.shape, q.scheme, q.axis), q.scheme.element
    decode = decoder(scaling_of(q), blocks.inner, q.scheme, np.dtype(np.float32))
    ends = [decode(encode(np.float32(end), fmt)) for end in (fmt.min, fmt.max)]
    low, high = jnp.minimum(*ends), jnp.maximum(*ends)  # a negative scale swaps them
    # A scale that maps the maximum onto the range's end is itself rounded.
    outside = blocks.split(x) * (1 - 2.0**-22)
    clipped = blocks.merge((outside < low) | (outside > high))

    def top(v: jax.Array) -> jax.Array:
        return (bits_of(v) & ~SIGN).max(-1, keepdims=True, initial=0)

    unit = float_of(binades(jnp.clip(exponent_field(top(x)), 1, MAX_FIELD - 1)))
    add = functools.partial(jnp.sum, axis=-1, keepdims=True)
    signal, noise = add(jnp.square(x / unit)), add(jnp.square((x - y) / unit))
    flushed = ((bits_of(x) & ~SIGN) != 0) & ((bits_of(y) & ~SIGN) == 0)
    return unit, signal, noise, float_of(top(x - y)), add(flushed), add(clipped)
