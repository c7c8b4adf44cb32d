"""A weight on its way through a program."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeGuard

import jax
import numpy as np

from jaxlowp._jax.compat import vary, varying_axes
from jaxlowp._types import ArrayType, Axes
from jaxlowp.ops.convert import straight_through
from jaxlowp.ops.meshes import call_with_out_sharding
from jaxlowp.ops.primitives import dispatch_to_backend
from jaxlowp.ops.products.forward import quantize_operand
from jaxlowp.ops.products.shards import Shard
from jaxlowp.ops.quantize import dequantize
from jaxlowp.quant import views
from jaxlowp.quant.array import AnyArray, QuantizedArray, is_quantized
from jaxlowp.quant.recipe import Recipe, Role
from jaxlowp.transform.core.boxes import Box
from jaxlowp.transform.weights.moves import Broadcast, Move, Reshape, Slice, Take, Transpose


class Source(NamedTuple):
    """A leaf of the arguments that a weight is made of.

    Attributes:
        leaf: The leaf's index among the arguments.
        origins: For each of the weight's axes, the leaf's axes that it runs along. Both count from
            the end, so that they hold inside a scan.
    """

    leaf: int
    origins: tuple[Axes, ...]

    def along(self, rank: int) -> tuple[Axes, ...]:
        """`origins`, for a weight that a scan may have sliced or stacked since."""
        return (((),) * rank + self.origins)[len(self.origins) :] if rank else ()


_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Weight(Box):
    """Leaves of the arguments, rearranged, joined, cast or multiplied by a scalar.

    Attributes:
        floats: What gradients flow to, or None if it is frozen.
        packed: Its values, or None if they are the floats.
        factor: A scalar by which both are still to be multiplied, or None.
        sources: The leaves.
        recipe: The recipe for the matmuls that it enters.
        dtype: Its dtype in the program. `packed` keeps the narrowest dtype that it has had.
        untouched: Whether nothing has been done to it.
        narrowed: Whether a cast has rounded it.
        updated: Whether the program trains it, so that only products may see it quantized.
        coordinates: For calibration: each element's leaf, and then its place along the leaf's axes.
        shard: What `floats` were gathered from, for a backward product to quantize; or None.
        pending: If it is yet to be quantized by its recipe, the leaf's axes for the blocks. A scan
            then quantizes one layer at a time.
        spared: Whether it is under `full_precision`.
    """

    floats: jax.Array | None
    packed: QuantizedArray | None
    factor: jax.Array | None
    sources: tuple[Source, ...] = dataclasses.field(metadata=_STATIC)
    recipe: Recipe = dataclasses.field(metadata=_STATIC)
    dtype: np.dtype = dataclasses.field(metadata=_STATIC)
    untouched: bool = dataclasses.field(default=True, metadata=_STATIC)
    narrowed: bool = dataclasses.field(default=False, metadata=_STATIC)
    updated: bool = dataclasses.field(default=False, metadata=_STATIC)
    coordinates: tuple[np.ndarray, ...] | None = dataclasses.field(default=None, metadata=_STATIC)
    shard: Shard | None = None
    pending: Axes = dataclasses.field(default=(), metadata=_STATIC)
    spared: bool = dataclasses.field(default=False, metadata=_STATIC)

    @classmethod
    def of(cls, leaf: int, x: AnyArray, recipe: Recipe | None = None) -> "Weight":
        floats, packed, like = (None, x, x) if is_quantized(x) else (x, None, jax.typeof(x))
        source = Source(leaf, tuple((axis,) for axis in range(-like.ndim, 0)))
        return cls(floats, packed, None, (source,), recipe or Recipe(), like.dtype)

    @property
    def type(self) -> ArrayType:
        if self.floats is not None or self.packed is None:
            return jax.typeof(self.floats)
        return jax.typeof(self.packed.data).update(shape=self.packed.shape, dtype=self.dtype)

    @property
    def differentiable(self) -> jax.Array | None:
        return self.floats

    def replace(self, **changes: Any) -> "Weight":
        if "floats" in changes:
            changes.setdefault("shard", None)
        return dataclasses.replace(self, **changes)

    @property
    def pending_axes(self) -> Axes:
        origins = self.sources[0].along(self.type.ndim)
        return tuple(origins.index((axis,)) for axis in self.pending)

    @functools.cached_property
    def quantized(self) -> "Weight":
        """The same weight, with nothing pending."""
        assert self.floats is not None
        assert self.recipe.weights
        q = quantize_operand(
            self.floats, self.recipe.weights, self.pending_axes, None, Role("weights")
        )
        return self.replace(packed=q, pending=())

    @functools.cached_property
    def quantized_in_loop(self) -> "Weight":
        return self.replace(floats=_in_stored_layout(self.floats)).quantized

    def origins_of(self, source: Source, axes: Sequence[int]) -> Axes:
        """The axes of the source leaf that these axes run along, the last one first."""
        shape, origins = self.type.shape, source.along(self.type.ndim)
        return tuple(sorted({o for a in axes if shape[a] > 1 for o in origins[a]}, reverse=True))

    def runs_along_a_leaf(self, axes: Sequence[int]) -> bool:
        return any(self.origins_of(source, axes) for source in self.sources)

    def values(self, decoded: jax.Array | None = None) -> jax.Array:
        """The floats that it stands for, with the gradient passed straight through."""
        if self.pending:
            return self.quantized.values()
        values = self.floats
        if self.packed is not None:
            decoded = (dequantize(self.packed) if decoded is None else decoded).astype(self.dtype)
            values = decoded if values is None else straight_through(values, decoded)
        assert values is not None
        return times(values, self.factor)


@jax.jit
def _in_stored_layout(x: jax.Array) -> jax.Array:
    return straight_through(x, dispatch_to_backend(lambda on, x: on.in_stored_layout(x), x))


def is_weight(x: object) -> TypeGuard[Weight]:
    return isinstance(x, Weight)


def times(x: jax.Array, factor: jax.Array | None) -> jax.Array:
    return x if factor is None else x * factor.astype(x.dtype)


def move_sources(weight: Weight, moves: Sequence[Move]) -> tuple[Source, ...]:
    shape = weight.type.shape
    return tuple(
        source._replace(origins=_move_origins(shape, source.along(len(shape)), moves))
        for source in weight.sources
    )


def _move_origins(
    shape: tuple[int, ...], origins: tuple[Axes, ...], moves: Sequence[Move]
) -> tuple[Axes, ...]:
    axes = list(zip(shape, origins, strict=True))
    for move in moves:
        match move:
            case Transpose(order):
                axes = [axes[a] for a in order]
            case Reshape(shape):
                old = list(
                    zip(views.spans([n for n, _ in axes]), (o for _, o in axes), strict=True)
                )
                axes = [
                    (n, tuple(o for span, own in old if views.overlap(span, new) for o in own))
                    for n, new in zip(shape, views.spans(shape), strict=True)
                ]
            case Broadcast(shape):
                axes = [(n, own if n == m else ()) for n, (m, own) in zip(shape, axes, strict=True)]
            case Slice(axis, _, size):
                axes[axis] = size, axes[axis][1]
            case Take(ids):
                axes[:1] = [(n, ()) for n in ids.shape]
    return tuple(own for _, own in axes)


def move_packed(q: QuantizedArray, moves: Sequence[Move], like: ArrayType) -> QuantizedArray | None:
    """`q` after the moves, sharded as the array `like`; None if they would cut its blocks."""

    def run(q: QuantizedArray | None) -> QuantizedArray | None:
        for move in moves:
            q = None if q is None else _move(q, move)
        return q

    moved = call_with_out_sharding(run, like.sharding, q) if moves else q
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
