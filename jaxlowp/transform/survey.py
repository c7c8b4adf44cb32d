"""Finds out, by tracing alone, what a function does with each weight, and chooses its axis."""

import dataclasses
from collections.abc import Iterable

import jax

from jaxlowp._types import Leaf, Shaped
from jaxlowp.quant.array import abstract, is_quantized
from jaxlowp.quant.blocks import spans_matrix
from jaxlowp.quant.paths import Choice, is_float_array
from jaxlowp.quant.scheme import Scheme
from jaxlowp.transform.notes import FloatFallback, Note, WeightUse, of_kind
from jaxlowp.transform.rules.packed import Packed
from jaxlowp.transform.tracing import Traced
from jaxlowp.transform.weights import Weight, is_weight


@dataclasses.dataclass
class Usage:
    """What happened to one leaf, in order."""

    uses: list[WeightUse] = dataclasses.field(default_factory=list)
    fallbacks: list[FloatFallback] = dataclasses.field(default_factory=list)

    @property
    def obstacle(self) -> str | None:
        """The operation that kept the leaf from every matmul and lookup, unless it is a bias."""
        fallbacks = (
            [] if self.uses else [fallback for fallback in self.fallbacks if not fallback.as_bias]
        )
        return fallbacks[0].where if fallbacks else None

    @property
    def is_tied_table(self) -> bool:
        """Whether its rows are looked up, and it is also a product's weight."""
        rows = any(use.kind == "lookup" and use.gives_activations for use in self.uses)
        return rows and any(use.kind == "product" for use in self.uses)

    def why_float(self, leaf: Shaped) -> str | None:
        """Why `choose_axis` finds no axis. None for a bias or a norm, also a stacked one."""
        if sum(size > 1 for size in leaf.shape) < 2:
            return None
        if self.uses:
            return "its products sum over too few of its values to fill a block"
        if not self.fallbacks:
            return "the function does not compute with it"
        return self.obstacle and f"stopped by {self.obstacle}"


def usages(notes: list[Note], leaves: Iterable[int]) -> dict[int, Usage]:
    found = {leaf: Usage() for leaf in leaves}
    for use in of_kind(notes, WeightUse):
        found.get(use.leaf, Usage()).uses.append(use)
    for fallback in of_kind(notes, FloatFallback):
        found.get(fallback.leaf, Usage()).fallbacks.append(fallback)
    return found


def matrices(leaves: list[Leaf]) -> list[int]:
    """The indices of the leaves that could be quantized."""
    return [i for i, x in enumerate(leaves) if is_float_array(x) and x.ndim >= 2]


def survey(traced: Traced, positions: Iterable[int]) -> list[Note]:
    """Follows the arguments at `positions`, and all quantized ones, and returns the notes."""
    rules, followed = Packed(), set(positions)

    def run(inputs: list[Leaf]) -> None:
        weights = [
            Weight.of(i, x) if i in followed or is_quantized(x) else x
            for i, x in zip(traced.positions, inputs, strict=True)
        ]
        for x in rules.run(traced.jaxpr, weights):
            if is_weight(x) and not x.untouched:
                rules.unbox(x, None)

    jax.eval_shape(run, traced.inputs)
    return rules.notes


def with_axes(
    choices: list[Choice | None], found: dict[int, Usage], leaves: list[Leaf]
) -> list[Choice | None]:
    """Gives each choice its leaf's axis, unless it has one. A leaf without any stays float."""

    def completed(i: int, scheme: Scheme, given: int | None) -> Choice | None:
        axis = choose_axis(found[i], leaves[i], scheme)
        return None if axis is None else Choice(scheme, axis if given is None else given)

    return [choice and completed(i, *choice) for i, choice in enumerate(choices)]


def choose_axis(usage: Usage, leaf: Shaped, scheme: Scheme) -> int | None:
    """What the first product contracts, or else the row of a table. None leaves the leaf float."""
    uses = sorted((use for use in usage.uses if use.axes), key=lambda use: use.kind == "lookup")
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
