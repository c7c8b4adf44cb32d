"""A weight on its way through a program, and the record of what happens to it."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeGuard

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from jaxlowp._compat import vary, varying_axes
from jaxlowp._types import ArrayType, Axes
from jaxlowp.ops.convert import straight_through
from jaxlowp.ops.meshes import in_auto_axes
from jaxlowp.ops.quantize import dequantize
from jaxlowp.quant import views
from jaxlowp.quant.array import QuantizedArray
from jaxlowp.quant.recipe import Recipe
from jaxlowp.transform.jaxprs import describe
from jaxlowp.transform.moves import Broadcast, Move, Reshape, Slice, Take, Transpose


class Use(NamedTuple):
    """A product, ragged product, convolution or lookup, and the axes that suit its blocks."""

    kind: str
    axes: Axes


@dataclasses.dataclass(eq=False)
class Source:
    """A leaf of the arguments. Its uses and decodes are noted here, each once and in order."""

    index: int
    recipe: Recipe
    uses: dict[Use, None] = dataclasses.field(default_factory=dict)
    decodes: dict[str, None] = dataclasses.field(default_factory=dict)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Weight:
    """A leaf, or a rearrangement of part of it. As a pytree, it goes through control flow.

    Attributes:
        floats: What gradients flow to, or None if it is frozen.
        packed: Its values, or None if they are the floats.
        source: The leaf.
        dtype: What the program takes it for. `packed` keeps the narrowest dtype so far.
        origins: For each axis, the leaf's axes that it runs along. Both count from the end, so
            that they hold inside a scan.
        whole: Whether nothing has been done to it.
    """

    floats: jax.Array | None
    packed: QuantizedArray | None
    source: Source = dataclasses.field(metadata={"static": True})
    dtype: np.dtype = dataclasses.field(metadata={"static": True})
    origins: tuple[Axes, ...] = dataclasses.field(metadata={"static": True})
    whole: bool = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(
        cls, source: Source, floats: jax.Array | None, packed: QuantizedArray | None
    ) -> "Weight":
        like = packed if floats is None else jax.typeof(floats)
        assert like is not None
        origins = tuple((axis,) for axis in range(-like.ndim, 0))
        return cls(floats, packed, source, like.dtype, origins, True)

    @property
    def type(self) -> ArrayType:
        """What `jax.typeof` says of the array that this stands for."""
        if self.floats is not None or self.packed is None:
            return jax.typeof(self.floats)
        return jax.typeof(self.packed.data).update(shape=self.packed.shape, dtype=self.dtype)

    def own_origins(self) -> tuple[Axes, ...]:
        rank = self.type.ndim
        return (((),) * rank + self.origins)[len(self.origins) :] if rank else ()

    def origins_of(self, axes: Sequence[int]) -> Axes:
        """The leaf's axes along which some of this one's run, the last one first."""
        shape, origins = self.type.shape, self.own_origins()
        return tuple(sorted({o for a in axes if shape[a] > 1 for o in origins[a]}, reverse=True))

    def note(self, kind: str, axes: Axes) -> None:
        self.source.uses[Use(kind, axes)] = None

    def values(self, decoded: jax.Array | None = None) -> jax.Array:
        """The floats that it stands for, with the gradient passed straight through."""
        if self.packed is None:
            assert self.floats is not None
            return self.floats
        decoded = (dequantize(self.packed) if decoded is None else decoded).astype(self.dtype)
        return decoded if self.floats is None else straight_through(self.floats, decoded)

    def repacked(self, change: Callable[..., QuantizedArray | None], eqn: JaxprEqn) -> "Weight":
        """With `change(packed)`, which has the same values; or decoded, if that is None."""
        if self.packed is None:
            return self
        if (packed := change(self.packed)) is not None:
            return dataclasses.replace(self, packed=packed)
        return dataclasses.replace(self, floats=decode(self, eqn), packed=None)


Value: TypeAlias = Any  # in the interpreter: a `Weight`, an array, or a jaxpr's literal


def is_weight(x: object) -> TypeGuard[Weight]:
    return isinstance(x, Weight)


def decode(x: Value, eqn: JaxprEqn | None) -> Value:
    """A plain array for an equation that cannot take a weight, or for a result. It is noted."""
    if not is_weight(x):
        return x
    if x.packed is not None:
        x.source.decodes[f"{list(x.type.shape)} for {describe(eqn) if eqn else 'a result'}"] = None
    return x.values()


def move_origins(weight: Weight, moves: Sequence[Move]) -> tuple[Axes, ...]:
    axes = list(zip(weight.type.shape, weight.own_origins(), strict=True))
    for move in moves:
        match move:
            case Transpose(order):
                axes = [axes[a] for a in order]
            case Reshape(shape):
                old = list(zip(_spans([n for n, _ in axes]), (o for _, o in axes), strict=True))
                axes = [
                    (n, tuple(o for span, own in old if _overlap(span, new) for o in own))
                    for n, new in zip(shape, _spans(shape), strict=True)
                ]
            case Broadcast(shape):
                axes = [(n, own * (n == m)) for n, (m, own) in zip(shape, axes, strict=True)]
            case Slice(axis, _, size):
                axes[axis] = size, axes[axis][1]
            case Take(ids):
                axes[:1] = [(n, ()) for n in ids.shape]
    return tuple(own for _, own in axes)


def _spans(shape: Sequence[int]) -> list[tuple[int, int]]:
    """For each axis, the number of entries before it and with it."""
    return list(itertools.pairwise(math.prod(shape[:a]) for a in range(len(shape) + 1)))


def _overlap(a: tuple[int, int], b: tuple[int, int]) -> bool:
    return max(a[0], b[0]) < min(a[1], b[1])


def move_packed(q: QuantizedArray, moves: Sequence[Move], like: ArrayType) -> QuantizedArray | None:
    """`q` after the moves, typed as the array `like`; None if they would cut its blocks."""

    def run(q: QuantizedArray | None) -> QuantizedArray | None:
        for move in moves:
            q = None if q is None else _move(q, move)
        return q

    if (moved := in_auto_axes(run, like.sharding, q) if moves else q) is None:
        return None
    moved = moved.astype(like.dtype) if like.dtype.itemsize <= q.dtype.itemsize else moved
    return jax.tree.map(lambda x: vary(x, varying_axes(like)), moved)


def _move(q: QuantizedArray, move: Move) -> QuantizedArray | None:
    match move:
        case Transpose(order):
            return views.transposed(q, order)
        case Reshape(shape):
            return views.reshaped(q, shape)
        case Broadcast(shape):
            return views.broadcast(q, shape)
        case Slice():
            return views.sliced(q, *move)
        case Take():
            return views.taken(q, *move)
