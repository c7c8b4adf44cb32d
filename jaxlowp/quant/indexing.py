"""Parts of a quantized array, without decoding the rest."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlowp.codec.packing import group_size, merge_axis, packed_size, split_axis, unpack_axis
from jaxlowp.quant.array import QuantizedArray, assemble, dequantize, scaling_of
from jaxlowp.quant.blocks import Blocks
from jaxlowp.quant.elements import decoder


def get_item(q: QuantizedArray, index: Any) -> jax.Array:
    first, *rest = index if isinstance(index, tuple) and index else (index,)
    if all(i is None or i is ... or isinstance(i, slice) for i in rest) and len(q):
        if isinstance(first, slice):
            return _take_rows(q, np.arange(len(q))[first])[:, *rest]
        if isinstance(first, int | np.integer) and not -len(q) <= first < len(q):
            raise IndexError(f"Index {first} is out of range for shape {q.shape}.")
        is_array = isinstance(first, int | list | np.integer | np.ndarray | jax.Array)
        if is_array and jnp.issubdtype((ids := jnp.asarray(first)).dtype, jnp.integer):
            return _take_rows(q, ids)[(slice(None),) * ids.ndim + tuple(rest)]
    return dequantize(q)[index]


@jax.jit
def _take_rows(q: QuantizedArray, ids: jax.Array) -> jax.Array:
    bits, axis = q.scheme.element.bits, q.axis % q.ndim
    rows_a_scale = Blocks(q.shape, q.scheme, q.axis).sizes.get(0, 1)
    blocks = Blocks((1, *q.shape[1:]), q.scheme, q.axis)

    def row(i: jax.Array) -> jax.Array:
        if axis == 0:
            group, width = group_size(bits), packed_size(group_size(bits), bits)
            data = q.data[i // group * width + jnp.arange(width, dtype=i.dtype)]
            codes = unpack_axis(data, bits, group, 0)[i % group][None]
        else:
            codes = unpack_axis(q.data[i][None], bits, q.shape[axis], axis)
        scaling = jax.tree.map(lambda leaf: leaf[i // rows_a_scale][None], scaling_of(q))
        return blocks.merge(decoder(scaling, q.scheme, q.dtype)(blocks.split(codes)))[0]

    # As in JAX's own indexing, negative ids count from the end and others are clamped.
    ids = ids.astype(jnp.int32)
    ids = jnp.clip(jnp.where(ids < 0, ids + len(q), ids), 0, len(q) - 1)
    for _ in ids.shape:
        row = jax.vmap(row)
    return row(ids)


@dataclasses.dataclass(frozen=True)
class Window:
    """`size` elements from `start`, in each of `stripes` equal parts of an axis, side by side.

    A device that holds whole stripes takes its part of the window from its own memory.
    """

    stripes: int
    start: Any
    size: int

    def of(self, x: jax.Array, axis: int) -> jax.Array:
        axis %= x.ndim
        striped = split_axis(x, axis, x.shape[axis] // self.stripes)
        part = lax.dynamic_slice_in_dim(striped, self.start, self.size, axis + 1)
        return merge_axis(part, axis, self.stripes * self.size)

    def put(self, x: jax.Array, part: jax.Array, axis: int) -> jax.Array:
        axis %= x.ndim
        striped = split_axis(x, axis, x.shape[axis] // self.stripes)
        part = split_axis(part, axis, self.size)
        striped = lax.dynamic_update_slice_in_dim(striped, part, self.start, axis + 1)
        return merge_axis(striped, axis, x.shape[axis])

    def shrunk(self, numerator: int, denominator: int) -> "Window":
        start = self.start * numerator // denominator
        return Window(self.stripes, start, -(-self.size * numerator // denominator))

    def of_quantized(self, q: QuantizedArray, axis: int) -> QuantizedArray:
        """The window must start on a block and a byte, along one of the last two axes."""
        axis %= q.ndim
        blocks = Blocks(q.shape, q.scheme, q.axis)
        data = (self.shrunk(blocks.bits, 8) if axis == blocks.axis else self).of(q.data, axis)
        per_block = q.scales, q.zero_points
        if block := blocks.nominal.get(axis, 1):
            per_block = jax.tree.map(lambda x: self.shrunk(1, block).of(x, axis), per_block)
        shape = (*q.shape[:axis], self.stripes * self.size, *q.shape[axis + 1 :])
        leaves = data, per_block[0], q.tensor_scale, per_block[1]
        return assemble(leaves, shape, q.scheme, q.axis, q.dtype)
