"""Indexes a quantized array, decoding only the selected rows where possible."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlowp.codec.inputs import int32_indices, real_array
from jaxlowp.codec.packing import group_size, packed_size, unpack_axis
from jaxlowp.ops.quantize import dequantize, rotated_back
from jaxlowp.quant.array import QuantizedArray, blocks_of, scaling_of
from jaxlowp.quant.blocks import Blocks
from jaxlowp.quant.elements import decoder
from jaxlowp.quant.rotation import as_rotated


def get_item(q: QuantizedArray, index: Any) -> jax.Array:
    index = tuple(map(_narrowed, index if isinstance(index, tuple) else (index,)))
    first, *rest = index or (...,)
    if all(i is None or i is ... or isinstance(i, slice) for i in rest) and len(q):
        if isinstance(first, slice):
            return _take_rows(q, np.arange(*first.indices(len(q)), dtype=np.int32))[:, *rest]
        if isinstance(first, int | np.integer) and not -len(q) <= first < len(q):
            raise IndexError(f"Index {first} is out of range for shape {q.shape}.")
        if isinstance(first, int | np.integer | np.ndarray | jax.Array) and jnp.issubdtype(
            jnp.result_type(first), jnp.integer
        ):
            ids = int32_indices(first)
            return _take_rows(q, ids)[(slice(None),) * ids.ndim + tuple(rest)]
    return dequantize(q)[index]


def _narrowed(i: Any) -> Any:
    """One entry of an index, with any array of integers as int32."""
    if not isinstance(i, list | np.ndarray | jax.Array):
        return i
    array = real_array(i, "An index")
    return int32_indices(array) if jnp.issubdtype(array.dtype, jnp.integer) else array


@jax.jit
def _take_rows(q: QuantizedArray, ids: jax.Array) -> jax.Array:
    bits, axis = q.scheme.element.bits, q.axis % q.ndim
    if q.scheme.hadamard and axis == 0:  # each row is spread over many
        return dequantize(q)[jnp.clip(ids, -len(q), len(q) - 1)]
    if q.scheme.hadamard:
        return rotated_back(_take_rows(as_rotated(q).astype(np.float32), ids), q, q.dtype)
    rows_a_scale = blocks_of(q).sizes.get(0, 1)
    blocks = Blocks((1, *q.shape[1:]), q.scheme, q.axis)

    def row(i: jax.Array) -> jax.Array:
        if axis == 0:
            group, width = group_size(bits), packed_size(group_size(bits), bits)
            data = q.data[i // group * width + jnp.arange(width, dtype=i.dtype)]
            codes = unpack_axis(data, bits, group, 0)[i % group][None]
        else:
            codes = unpack_axis(q.data[i][None], bits, q.shape[axis], axis)
        scaling = jax.tree.map(lambda leaf: leaf[i // rows_a_scale][None], scaling_of(q))
        decode = decoder(scaling, blocks.inner, q.scheme, q.dtype)
        return blocks.merge(decode(blocks.split(codes)))[0]

    # As in JAX's own indexing, negative ids count from the end and others are clamped.
    ids = jnp.clip(jnp.where(ids < 0, ids + len(q), ids), 0, len(q) - 1)
    for _ in ids.shape:
        row = jax.vmap(row)
    return row(ids)
