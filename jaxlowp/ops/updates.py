"""`q.at[index].set(values)`: new blocks in a quantized array, such as a KV cache."""

import dataclasses
import functools
import operator
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlowp._checks import broadcasts_to
from jaxlowp._jax.compat import manual_axes, vary
from jaxlowp._types import ArrayLike, Index
from jaxlowp.codec.codes import to_dtype
from jaxlowp.codec.inputs import Input, Words, as_input, int32_indices, to_number
from jaxlowp.codec.packing import group_size, packed_size
from jaxlowp.ops.meshes import with_out_types
from jaxlowp.ops.quantize import quantize_as
from jaxlowp.quant.array import (
    QuantizedArray,
    blocks_of,
    is_quantized,
    shared_axes,
    stored_scaling,
    validate,
    with_leaves,
)
from jaxlowp.quant.blocks import Blocks
from jaxlowp.quant.request import Request
from jaxlowp.quant.scales import grown_tensor_scale, halved_scales

# The positions along one axis: None for all of it, a scalar for the start of a contiguous run, or a
# vector of indices. They are traced arguments, so one compilation serves every index.
Positions: TypeAlias = Any


@dataclasses.dataclass(frozen=True)
class At:
    """What `q.at` gives: index it, then call `set`."""

    q: QuantizedArray

    def __getitem__(self, index: Any) -> "AtIndex":
        return AtIndex(self.q, index)


@dataclasses.dataclass(frozen=True)
class AtIndex:
    q: QuantizedArray
    index: Any

    def set(self, values: ArrayLike) -> QuantizedArray:
        if is_quantized(values):
            raise TypeError("values is already quantized; dequantize it first.")
        q, new = validate(self.q), as_input(values, "values")
        index, blocks = _for_each_axis(self.index, q.shape), blocks_of(q)
        # As in NumPy, the last axes of `values` line up with the last slices.
        sliced = [axis for axis, i in enumerate(index) if isinstance(i, slice)]
        lengths = dict(zip(sliced[::-1], new.shape[::-1], strict=False))
        spans = tuple(_span(i, q.shape[a], lengths.get(a), a) for a, i in enumerate(index))
        for axis, span in enumerate(spans):
            _check_whole_blocks(span, axis, blocks)
        shape = tuple(len(spans[axis]) for axis in sliced)
        if not broadcasts_to(new.shape, shape):
            raise ValueError(f"values has shape {new.shape}, but the index selects {shape}.")
        if not all(map(len, spans)):
            return q
        positions = [_places(span, size) for span, size in zip(spans, q.shape, strict=True)]
        return _set(q, new, positions, tuple(map(len, spans)), shape)


def _for_each_axis(index: Any, shape: tuple[int, ...]) -> list[Any]:
    index = list(index) if isinstance(index, tuple) else [index]
    gaps = [n for n, i in enumerate(index) if i is ...] or [len(index)]
    given = [i for i in index if i is not ...]
    if len(gaps) > 1 or len(given) > len(shape):
        raise IndexError(f"Too many indices for shape {shape}.")
    return [*given[: gaps[0]], *[slice(None)] * (len(shape) - len(given)), *given[gaps[0] :]]


def _integer(i: Any) -> Index:
    """A Python int, or a traced one."""
    kind = getattr(i, "dtype", type(i))
    is_scalar = getattr(i, "shape", None) == ()
    if kind is not int and not (is_scalar and jnp.issubdtype(kind, jnp.integer)):
        raise TypeError(f".at takes integers and slices, not {i!r}.")
    return jnp.asarray(int32_indices(i)) if isinstance(i, jax.core.Tracer) else operator.index(i)


def _span(i: Any, size: int, length: int | None, axis: int) -> range | jax.Array:
    """The positions that an index selects. Traced ones out of range become `size`, to drop."""
    if not isinstance(i, slice):
        if isinstance(i := _integer(i), int):
            if not -size <= i < size:
                raise IndexError(f"Index {i} is out of range for axis {axis}, of size {size}.")
            return range(i % size, i % size + 1)
        return jnp.where(i < -size, size, jnp.where(i < 0, i + size, i))[None]
    start, stop, step = (None if v is None else _integer(v) for v in (i.start, i.stop, i.step))
    if not any(isinstance(v, jax.Array) for v in (start, stop, step)):
        return range(size)[start:stop:step]
    if length is None or step is not None:
        raise ValueError(
            f"The traced slice on axis {axis} takes no step, and needs an axis in values, "
            "which gives its length."
        )
    positions = _bound(start, 0, size) + jnp.arange(length, dtype=jnp.int32)
    return jnp.where(positions < _bound(stop, size, size), positions, size)


def _bound(i: Index | None, default: int, size: int) -> Index:
    """Normalizes one end of a slice to a position from 0 to `size`."""
    if isinstance(i, jax.Array):
        return jnp.clip(jnp.where(i < 0, i + size, i), 0, size)
    return default if i is None else slice(i).indices(size)[1]


def _check_whole_blocks(span: range | jax.Array, axis: int, blocks: Blocks) -> None:
    size = blocks.shape[axis]
    unit = size if blocks.nominal.get(axis, 1) is None else blocks.unit(axis)
    packed = axis == blocks.axis and blocks.bits != 8
    if (unit == 1 and not packed) or not len(span):
        return
    if not isinstance(span, range):
        raise ValueError(f"Blocks run along axis {axis}, where a traced index could cut one.")
    if span.step != 1 or span.start % unit or (span.stop % unit and span.stop != size):
        raise ValueError(
            f"The index would cut a block: along axis {axis} of shape {blocks.shape}, "
            f"it must take whole runs of {min(unit, size)}."
        )


def _places(span: range | jax.Array, size: int) -> Positions:
    if not isinstance(span, range):
        return span
    if span == range(size):
        return None
    return np.int32(span.start) if span.step == 1 else np.array(span, np.int32)


@functools.partial(jax.jit, static_argnames=("lengths", "shape"))
def _set(
    q: QuantizedArray,
    values: Input,
    positions: list[Positions],
    lengths: tuple[int, ...],
    shape: tuple[int, ...],
) -> QuantizedArray:
    """Writes `values`. The index selects `shape`, and `lengths` adds a 1 for each integer."""
    if isinstance(values, Words) or values.dtype != q.dtype:
        values = to_dtype(to_number(values), q.dtype)
    values = jnp.broadcast_to(values, shape).reshape(lengths)
    return with_out_types(_write, jax.tree.map(jax.typeof, q))(q, values, positions)


def _write(q: QuantizedArray, values: jax.Array, positions: list[Positions]) -> QuantizedArray:
    blocks, tensor_scale = blocks_of(q), None
    if q.tensor_scale is not None:
        q = _with_room_for(q, values, positions)
        tensor_scale = _take(q.tensor_scale, positions, values.shape)
    new = quantize_as(
        values,
        Request(q.scheme, q.axis, "nearest_even", tensor_scale=tensor_scale, shared=shared_axes(q)),
    )

    # Along a blocked axis, the leaves count bytes and blocks instead of elements.
    for_data, for_scales, group = list(positions), list(positions), group_size(blocks.bits)
    if positions[q.axis] is not None:
        for_data[q.axis] = positions[q.axis] // group * packed_size(group, blocks.bits)
    for axis, size in blocks.sizes.items():
        if positions[axis] is not None:
            for_scales[axis] = positions[axis] // size
    put = functools.partial(_put, positions=for_scales)
    scaling = stored_scaling(q).map_blocks(put, stored_scaling(new))
    return with_leaves(q, _put(q.data, new.data, for_data), scaling)


def _with_room_for(
    q: QuantizedArray, values: jax.Array, positions: list[Positions]
) -> QuantizedArray:
    """Grows the tensor scales of `q` so that `values` will not saturate, keeping its own values."""
    old, scheme = q.tensor_scale, q.scheme
    assert old is not None
    for axis, at in enumerate(positions):
        if at is not None and at.ndim:  # what is dropped needs no room
            others = [a for a in range(q.ndim) if a != axis]
            values = jnp.where(lax.expand_dims(at < q.shape[axis], others), values, 0)
    if old.ndim > max(q.ndim - 2, 0):  # vmap over vectors gives each row a tensor scale
        values = values[..., None, :]
    needed = quantize_as(values, Request(scheme, q.axis, "nearest_even")).tensor_scale
    assert needed is not None
    tensor_scale, doublings = grown_tensor_scale(old, _put(old, needed, positions), scheme)

    def halve(scales: jax.Array) -> jax.Array:
        return halved_scales(scales, Blocks(q.shape, scheme, q.axis).per_block(doublings), scheme)

    # Growth is rare, and only then are all block scales read.
    scales = lax.cond(
        doublings.any(), halve, lambda scales: scales, vary(q.scales, manual_axes(doublings))
    )
    return dataclasses.replace(q, scales=scales, tensor_scale=tensor_scale)


def _take(x: Any, positions: list[Positions], lengths: tuple[int, ...]) -> jax.Array:
    for axis, at in enumerate(positions[: x.ndim]):
        if at is not None:
            ids = at if at.ndim else at + jnp.arange(lengths[axis], dtype=jnp.int32)
            x = jnp.take(x, ids, axis, mode="clip")
    return x


def _put(old: jax.Array, part: jax.Array, positions: list[Positions]) -> jax.Array:
    """Writes `part`, which has the rank of `old`, at the outer product of the positions."""
    starts = {axis: at for axis, at in enumerate(positions[: old.ndim]) if at is not None}
    if not starts:
        return old.at[...].set(part)
    listed = tuple(axis for axis, at in starts.items() if at.ndim)
    starts |= zip(listed, jnp.ix_(*(starts[axis] for axis in listed)), strict=True)
    indices = jnp.stack(jnp.broadcast_arrays(*starts.values()), -1)
    numbers = lax.ScatterDimensionNumbers(
        update_window_dims=tuple(range(len(listed), old.ndim)),
        inserted_window_dims=listed,
        scatter_dims_to_operand_dims=tuple(starts),
    )
    part = jnp.moveaxis(part, listed, range(len(listed)))
    return lax.scatter(old, indices, part, numbers, mode="drop")
