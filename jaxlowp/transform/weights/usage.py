"""Finds out, by tracing alone, what a function does with each weight, and chooses its axis."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax

from jaxlowp._types import Leaf, Tree
from jaxlowp.program.tracing import Invocation, Traced
from jaxlowp.quant.array import abstract, is_quantized
from jaxlowp.quant.blocks import BlockAxes, can_share_scales, spans_matrix
from jaxlowp.quant.paths import Choice, Rules, is_float_array, named_leaves
from jaxlowp.quant.scheme import Scheme, get_scheme
from jaxlowp.transform.core.notes import FloatFallback, Note, WeightUse, of_kind
from jaxlowp.transform.weights.box import Weight, is_weight
from jaxlowp.transform.weights.packed import Packed


@dataclasses.dataclass
class Usage:
    """What happened to one leaf, in order."""

    name: str
    leaf: Leaf
    uses: list[WeightUse] = dataclasses.field(default_factory=list)
    fallbacks: list[FloatFallback] = dataclasses.field(default_factory=list)

    @property
    def kinds(self) -> list[str]:
        return list(dict.fromkeys(use.kind for use in self.uses))

    @property
    def obstacle(self) -> str | None:
        """The operation that kept the leaf from every matmul and lookup, unless it is a bias."""
        found = (fallback.where for fallback in self.fallbacks if not fallback.as_bias)
        return None if self.uses else next(found, None)

    @property
    def is_tied_table(self) -> bool:
        """Whether its rows are looked up, and it is also a product's weight."""
        rows = any(use.kind == "lookup" and use.gives_activations for use in self.uses)
        return rows and "product" in self.kinds

    @property
    def is_spared(self) -> bool:
        """Whether it is only used under `full_precision`."""
        return bool(self.uses) and all(use.spared for use in self.uses)

    @property
    def why_float(self) -> str | None:
        """Why `choose_axis` finds no axis. None for a bias or a norm, also a stacked one."""
        if sum(size > 1 for size in self.leaf.shape) < 2 or self.is_spared:
            return None
        if self.uses:
            return "its products sum over too few of its values to fill a block"
        if not self.fallbacks:
            return "the function does not compute with it"
        return self.obstacle and f"stopped by {self.obstacle}"

    def choose_axis(self, scheme: Scheme) -> BlockAxes | None:
        """What the first product contracts, or else a table's row. None leaves the leaf float.

        Scales that span a whole axis span all that it contracts, so they can multiply its result.
        """
        uses = sorted((use for use in self.uses if use.axes), key=lambda use: use.kind == "lookup")
        if not uses:
            return None
        summed, in_matrix = uses[0].axes, spans_matrix(scheme)

        def along(axis: int) -> BlockAxes:
            axis = max(axis, -2) if in_matrix else axis
            others = [a for a in summed if a != axis and not (in_matrix and a >= -2)]
            return (axis, *others) if others and can_share_scales(scheme) else axis

        def bits(axis: BlockAxes) -> float:
            return abstract(self.leaf.shape, scheme, axis, self.leaf.dtype).bits_per_value

        if uses[0].kind != "convolution":
            return along(summed[0])
        # A depthwise or first convolution has too few input features to fill a block.
        fitting = [a for a in summed if self.leaf.shape[a] % (scheme.hadamard or 1) == 0]
        best = min(map(along, fitting), key=bits, default=None)
        return best if best is not None and bits(best) < 8 * self.leaf.dtype.itemsize else None

    def safe_scheme(self, scheme: Scheme) -> Scheme:
        """A tied table's errors reach every logit, so it gets int8 for anything less accurate."""
        element = scheme.element
        is_like_int8 = element.bits == 8 and element.is_integer and scheme.block != "tensor"
        is_enough = element.bits > 8 or is_like_int8 or not self.is_tied_table
        return scheme if is_enough else get_scheme("int8")

    def with_axis(self, choice: Choice, bare: bool) -> Choice | None:
        """Gives a choice this leaf's axis, unless it has one. A leaf without any stays float."""
        if bare and self.is_spared:
            return None
        choice = choice._replace(scheme=self.safe_scheme(choice.scheme)) if bare else choice
        if (axis := self.choose_axis(choice.scheme)) is None:
            return None
        return choice._replace(axis=axis) if choice.axis is None else choice


def choose(
    rules: Rules, matches: list[Choice | None], usage: dict[int, Usage]
) -> list[Choice | None]:
    """How to quantize each leaf that the rules match. A bare scheme leaves some choices to us."""
    bare = not isinstance(rules, Mapping)
    return [choice and usage[i].with_axis(choice, bare) for i, choice in enumerate(matches)]


def weight_usage(fn: Callable, params: Tree, /, *args: Any, **kwargs: Any) -> dict[int, Usage]:
    """What `fn(params, ...)` does with each float matrix and quantized leaf, by its index."""
    return survey(Invocation((params, *args), kwargs, fn).trace(is_quantized), matrices_of(params))


def matrices_of(params: Tree) -> dict[int, tuple[str, Leaf]]:
    """The float matrices and quantized leaves with their names, by their indices."""
    return {
        i: (name, x)
        for i, (name, x) in enumerate(zip(*named_leaves(params)[:2], strict=True))
        if is_quantized(x) or (is_float_array(x) and x.ndim >= 2)
    }


def survey(traced: Traced, weights: dict[int, tuple[str, Leaf]]) -> dict[int, Usage]:
    """`weight_usage`, for some leaves of a call that is already traced."""
    interpreter = Packed()

    def run(inputs: dict[int, Leaf]) -> None:
        boxed = [
            Weight.of(i, x) if i in weights or is_quantized(x) else x for i, x in inputs.items()
        ]
        for x in interpreter.run(traced.jaxpr, boxed):
            if is_weight(x) and not x.untouched:
                interpreter.unbox(x, None)

    jax.eval_shape(run, traced.inputs)
    return usage_from(interpreter.notes, weights)


def usage_from(notes: Iterable[Note], weights: dict[int, tuple[str, Leaf]]) -> dict[int, Usage]:
    """Sorts an interpreter's notes by the weights, which are given with their names."""
    found, other = {i: Usage(*weight) for i, weight in weights.items()}, Usage("", None)
    for use in of_kind(notes, WeightUse):
        found.get(use.leaf, other).uses.append(use)
    for fallback in of_kind(notes, FloatFallback):
        found.get(fallback.leaf, other).fallbacks.append(fallback)
    return found
