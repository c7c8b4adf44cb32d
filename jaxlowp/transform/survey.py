"""Finds out, by tracing alone, what a function does with each weight, and chooses its axis."""

from collections.abc import Iterable

import jax

from jaxlowp._types import Leaf, Shaped
from jaxlowp.quant.array import AnyArray, abstract, is_quantized
from jaxlowp.quant.blocks import spans_matrix
from jaxlowp.quant.recipe import Recipe
from jaxlowp.quant.scheme import Scheme
from jaxlowp.transform.packed import Packed
from jaxlowp.transform.tracing import Traced
from jaxlowp.transform.weights import Source, Weight, decode, is_weight


def survey(traced: Traced, places: Iterable[int]) -> dict[int, Source]:
    """The record of the leaves at some places among the arguments."""
    sources = {i: Source(i, Recipe()) for i in places}

    def run(inputs: list[Leaf]) -> None:
        weights = [
            as_weight(x, sources.get(i) or Source(i, Recipe()))
            if i in sources or is_quantized(x)
            else x
            for i, x in zip(traced.places, inputs, strict=True)
        ]
        for x in Packed().run(traced.program, weights):
            if is_weight(x) and not x.whole:
                decode(x, None)

    jax.eval_shape(run, traced.inputs)
    return sources


def as_weight(x: AnyArray, source: Source) -> Weight:
    return Weight.of(source, None, x) if is_quantized(x) else Weight.of(source, x, None)


def choose_axis(source: Source, leaf: Shaped, scheme: Scheme) -> int | None:
    """What the first product contracts, or else the row of a table. None leaves the leaf float."""
    uses = sorted((use for use in source.uses if use.axes), key=lambda use: use.kind == "lookup")
    if not uses:
        return None
    axes = [max(axis, -2) if spans_matrix(scheme) else axis for axis in uses[0].axes]
    if uses[0].kind != "convolution":
        return axes[0]

    def bits(axis: int) -> float:
        return abstract(leaf.shape, scheme, axis, leaf.dtype).bits_per_value

    # A depthwise or first convolution has too few input features to fill a block.
    best = min(axes, key=bits)
    return best if bits(best) < 8 * leaf.dtype.itemsize else None
