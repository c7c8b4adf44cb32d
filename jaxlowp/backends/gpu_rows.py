"""A few rows times a block-scaled weight on a GPU, in plain XLA that reads the weight once.

XLA writes a decoded weight to memory before a `dot_general`, but fuses the decoding into a sum.
"""

import functools
import math
import operator
import re

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlowp.backends.xla import opaque_ones_like
from jaxlowp.codec.packing import resize
from jaxlowp.quant.array import QuantizedArray, scaling_of
from jaxlowp.quant.elements import decodes_without_rounding, quick_decoder
from jaxlowp.quant.schedule import Schedule

# From NVIDIA's data sheets: float32 multiply-adds a second, over bytes a second.
_OPERATIONS_A_BYTE = {"T4": 12.7, "L4": 50.0, "V100": 8.7, "A100": 4.8, "H100": 10.0, "H200": 7.0}
# Decoding first would move this much: the codes, then bfloat16 written and read.
_BYTES_A_WEIGHT = 4.5
# For each weight: a multiply-add, and half of the roughly six operations that decode it.
_OPERATIONS_A_ROW = 4
_MOST_ROWS = 16  # with more, the partial sums would pass a quarter of a 4-bit weight's bytes
_SHARING = 2  # How many rows share a reduction. Each takes up to a third of the shared memory.
# In rows of bytes. XLA splits a longer sum down the columns, and stores its operand.
_LONGEST_SUM = 512


def most_rows(device_kind: str) -> int:
    """The most rows for which the extra arithmetic takes less time than the traffic it saves."""
    known = (n for card, n in _OPERATIONS_A_BYTE.items() if re.search(rf"\b{card}\b", device_kind))
    operations = next(known, min(_OPERATIONS_A_BYTE.values()))
    return min(int(operations * _BYTES_A_WEIGHT / _OPERATIONS_A_ROW), _MOST_ROWS)


def product(x: jax.Array, q: QuantizedArray, dtype: np.dtype, schedule: Schedule) -> jax.Array:
    """Multiplies two stacks of matrices. The contraction runs along full blocks of `q`."""
    (stack, rows, length), per_byte = x.shape, 8 // q.scheme.element.bits
    count, sharing = q.scales.shape[q.axis], min(rows, _SHARING)
    size, groups = length // (count * per_byte), -(-rows // sharing)
    # The axes: matrices, groups of rows, parts of the sum or columns, blocks, a block's bytes,
    # and then any columns.
    if q.axis == -2:
        blocks = math.gcd(count, max(_LONGEST_SUM // size, 1))
        shape: tuple[int, ...] = stack, 1, count // blocks, blocks, size, q.shape[-1]
        contracting = count // blocks, blocks, size, 1
    else:
        shape, contracting = (stack, 1, q.shape[-2], count, size), (1, count, size)  # type: ignore[assignment]
    inputs = resize(x.astype(jnp.float32), 1, groups * sharing)
    inputs = inputs.reshape(stack, groups, sharing, *contracting, per_byte)
    # Hide from XLA that the groups share the codes, and a block its scale, or it would store them.
    data = q.data.reshape(shape).astype(jnp.int32)
    data *= opaque_ones_like(lax.broadcasted_iota(jnp.int32, (stack, groups, *shape[2:]), 1))
    scaling = scaling_of(q).map_blocks(lambda s: s.reshape(*shape[:4], 1, *shape[5:]))
    if scaling.tensor_scale is not None:
        per_matrix = scaling.tensor_scale.reshape(stack, *[1] * (len(shape) - 1))
        scales = scaling.scales * opaque_ones_like(data).astype(scaling.scales.dtype)
        scaling = scaling._replace(scales=scales, tensor_scale=per_matrix)
    wide = np.dtype(np.float32)
    decode = quick_decoder(scaling, (), q.scheme, wide, schedule)
    # Even inputs meet the low nibbles and odd ones the high, so nothing is interleaved.
    weights = [decode(data >> (4 * i)) for i in range(per_byte)]
    if not decodes_without_rounding(q.scheme, q.dtype):
        weights = [_rounded(w, q.dtype) for w in weights]
    terms = [
        functools.reduce(operator.add, [inputs[:, :, n, ..., i] * w for i, w in enumerate(weights)])
        for n in range(sharing)
    ]
    add = functools.partial(jax.tree.map, lax.add)
    sums = lax.reduce(terms, [np.float32(0)] * sharing, add, (3, 4))
    if q.axis == -2:
        sums = [part.sum(2) for part in lax.optimization_barrier(sums)]
    return jnp.stack(sums, 2).reshape(stack, groups * sharing, -1)[:, :rows].astype(dtype)


def _rounded(w: jax.Array, dtype: np.dtype) -> jax.Array:
    """Rounds to `dtype` but stays float32.

    XLA would drop a pair of casts, and would not fuse all the steps of rounding on the bits.
    """
    limits = jnp.finfo(dtype)
    normal = lax.reduce_precision(w, limits.nexp, limits.nmant)
    if dtype != np.float16:
        return normal
    step = float(limits.smallest_subnormal)
    return jnp.where(jnp.abs(w) < float(limits.tiny), jnp.rint(w / step) * step, normal)
