"""A vector times 4-bit weights on a CPU, in one elementwise loop that stores no decoded value.

It is quickest if blocks run down the columns, since the loop then needs no sum across its lanes.
"""

import functools
import operator

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.export import is_symbolic_dim

from jaxlowp.codec.floats import fits_float16, in_float16
from jaxlowp.formats import Format
from jaxlowp.formats.names import FLOAT16
from jaxlowp.quant.array import QuantizedArray, scaling_of
from jaxlowp.quant.contraction import ProductConfig
from jaxlowp.quant.elements import decodes_without_rounding
from jaxlowp.quant.scales import float_scale
from jaxlowp.quant.schedule import Schedule

# How many rows of bytes one expression reads. More would evict each other from the cache.
_BYTE_ROWS = 8
_SMALLEST = 1 << 16  # The smallest weight that is worth the compile time of the long expression.
_LONGEST_BLOCK = 128  # along a row, where each of a block's words is a term of one expression
_HUGE, _SHRINK = 2.0**100, 2.0**-14


def supports_weight(q: QuantizedArray) -> bool:
    """Whether `q` is a 4-bit matrix with full blocks, which can be scaled after summing."""
    scheme, fmt = q.scheme, q.scheme.element
    if q.ndim != 2 or is_symbolic_dim(q.size) or not isinstance(scheme.block, int):
        return False
    return (
        q.size >= _SMALLEST
        and fmt.bits == 4
        and (fits_float16(fmt) or fmt.is_integer)
        and not scheme.zero_point
        and (q.axis == -2 or scheme.block <= _LONGEST_BLOCK)
        and scheme.block % (2 * _BYTE_ROWS) == q.shape[q.axis] % scheme.block == 0
        and decodes_without_rounding(scheme, q.dtype)
    )


def supports_product(x: jax.Array, q: QuantizedArray, config: ProductConfig) -> bool:
    """Whether this is one float32 vector times a supported weight, contracting along its blocks."""
    along_blocks = (config.axes.contracting[1], config.axes.batch[1]) == ((q.axis + 2,), ())
    is_vector = (x.size, x.dtype) == (q.shape[q.axis], np.float32)
    return supports_weight(q) and along_blocks and is_vector


def vector_product(
    x: jax.Array, q: QuantizedArray, config: ProductConfig, schedule: Schedule
) -> jax.Array:
    """Multiplies the vector `x` by `q`, and returns float32."""
    fmt = q.scheme.element
    unit = 2.0 ** (FLOAT16.bias - fmt.bias) if fits_float16(fmt) else 1
    # A sum must not overflow before a small scale brings it back.
    gain = jnp.where(jnp.abs(x).max() < _HUGE, np.float32(1), np.float32(_SHRINK))
    scales = float_scale(scaling_of(q), q.scheme, schedule)
    run = _down_columns if q.axis == -2 else _along_rows
    total = run(x.ravel() * (gain * unit), q, scales, schedule)
    free = [x.shape[axis] for axis in config.axes.free(0)]
    return (total / gain).reshape(*free, -1)


def _down_columns(
    x: jax.Array, q: QuantizedArray, scales: jax.Array, schedule: Schedule
) -> jax.Array:
    data, fmt = q.data.reshape(len(scales), -1, _BYTE_ROWS, q.shape[1]), q.scheme.element
    inputs = schedule.materialize(x).reshape(*data.shape[:2], 2 * _BYTE_ROWS, 1)
    # Each row is widened where it is read. XLA would store a widened copy of them all.
    terms = [
        inputs[:, :, i] * _values(data[:, :, i // 2].astype(jnp.int16) >> (4 * (i % 2)), fmt)
        for i in range(2 * _BYTE_ROWS)
    ]
    sums = schedule.materialize(functools.reduce(operator.add, terms) * scales[:, None])
    sums = sums.reshape(-1, q.shape[1])
    return jnp.ones(len(sums), jnp.float32) @ sums  # XLA's own reduction is slower


def _along_rows(
    x: jax.Array, q: QuantizedArray, scales: jax.Array, schedule: Schedule
) -> jax.Array:
    """Adds the eight nibbles of each word, then the words of each block, and then the blocks."""
    words = lax.bitcast_convert_type(q.data.reshape(len(q), -1, 4), jnp.uint32)
    inputs, fmt = schedule.materialize(x.reshape(1, -1, 8).T), q.scheme.element
    terms = [inputs[i].T * _values((words >> (4 * i)).astype(jnp.int16), fmt) for i in range(8)]
    sums = schedule.materialize(functools.reduce(operator.add, terms)).reshape(*scales.shape, -1)
    sums = schedule.materialize(functools.reduce(operator.add, jnp.unstack(sums, axis=2)) * scales)
    return sums @ jnp.ones(scales.shape[1], jnp.float32)


def _values(codes: jax.Array, fmt: Format) -> jax.Array:
    """Decodes the low four bits of int16s. Float formats come out scaled down by a power of two."""
    if fits_float16(fmt):
        return in_float16(codes, fmt).astype(jnp.float32)
    spare = 16 - fmt.bits
    return ((codes << spare) >> spare if fmt.min < 0 else codes & 15).astype(jnp.float32)
