"""The Hadamard transform of a scheme with `hadamard=n`. It is its own inverse."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlowp.codec.dtypes import at_least_float32
from jaxlowp.quant.array import QuantizedArray
from jaxlowp.quant.scheme import Scheme


def sylvester(size: int) -> np.ndarray:
    """The orthonormal Hadamard matrix."""
    pair = np.array([[1, 1], [1, -1]])
    return functools.reduce(np.kron, [pair] * (size.bit_length() - 1)) / math.sqrt(size)


def rotate_exactly(x: jax.Array, size: int, axis: int) -> jax.Array:
    """Transforms each `size` float32s along an axis, in steps that every device rounds alike."""
    axis, steps, shape = axis % x.ndim, size.bit_length() - 1, x.shape
    # A power of two is exact, so it does no harm if a compiler fuses it into an addition.
    x = x * np.float32(2.0 ** -((steps + 1) // 2))
    for half in (1 << step for step in range(steps)):
        pairs = x.reshape(*shape[:axis], shape[axis] // (2 * half), 2, half, *shape[axis + 1 :])
        a, b = jnp.split(pairs, 2, axis + 1)
        x = jnp.concatenate([a + b, a - b], axis + 1).reshape(shape)
    return x * np.float32(math.sqrt(2)) if steps % 2 else x


def rotate(x: jax.Array, size: int, axis: int) -> jax.Array:
    """The same transform as one matmul in the dtype of `x`, which is quicker and less exact."""
    axis, wide = axis % x.ndim, at_least_float32(x.dtype)
    runs = x.reshape(*x.shape[:axis], x.shape[axis] // size, size, *x.shape[axis + 1 :])
    # Every dtype holds the signs exactly.
    signs, numbers = jnp.asarray(np.sign(sylvester(size)), x.dtype), (((axis + 1,), (0,)), ((), ()))
    total = lax.dot_general(runs, signs, numbers, "highest", wide) * size**-0.5
    return jnp.moveaxis(total, -1, axis + 1).reshape(x.shape).astype(x.dtype)


def without_rotation(scheme: Scheme) -> Scheme:
    return dataclasses.replace(scheme, hadamard=None) if scheme.hadamard else scheme


def as_rotated(q: QuantizedArray) -> QuantizedArray:
    """The same leaves, standing for the transformed values. Those can be beyond float16."""
    dtype = np.dtype(np.float32) if q.dtype == np.float16 else q.dtype
    return dataclasses.replace(q, scheme=without_rotation(q.scheme), dtype=dtype)
