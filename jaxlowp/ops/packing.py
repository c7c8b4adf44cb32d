"""Codes to and from dense bytes."""

import functools

import jax

from jaxlowp._checks import check_integer
from jaxlowp._types import Array, ArrayLike
from jaxlowp.codec.inputs import integer_array
from jaxlowp.codec.packing import packed_size
from jaxlowp.ops.primitives import dispatch_to_backend


def pack(codes: ArrayLike, bits: int) -> jax.Array:
    """Packs the low `bits` of each code along the last axis, the first code lowest.

    Each row becomes `ceil(size * bits / 8)` bytes, filled up with zero bits. `bits` is 1 to 32.

    Examples:
        >>> lp.pack(jnp.uint8([1, 7, 2]), 4).tolist() == [0x71, 0x02]
        True
    """
    return pack_along(_rows(codes, "codes"), check_integer("bits", bits, 1, 32), -1)


def unpack(packed: ArrayLike, bits: int, size: int) -> jax.Array:
    """Undoes `pack`: returns the first `size` codes of each row, in the dtype that `encode` gives.

    Examples:
        >>> lp.unpack(jnp.uint8([0x71, 0x02]), 4, 3)
        Array([1, 7, 2], dtype=uint8)
    """
    packed = _rows(packed, "packed")
    if packed.dtype.itemsize != 1:
        raise TypeError(f"packed must hold bytes (uint8), not {packed.dtype}.")
    bits, size = check_integer("bits", bits, 1, 32), check_integer("size", size, 0)
    if packed_size(size, bits) > packed.shape[-1]:
        raise ValueError(
            f"size={size} codes of {bits} bits take {packed_size(size, bits)} bytes, "
            f"but the rows of packed have {packed.shape[-1]}."
        )
    return unpack_along(packed, bits, size, -1)


def _rows(x: ArrayLike, what: str) -> Array:
    array = integer_array(x, what)
    if array.ndim == 0:
        raise ValueError(f"{what} is a scalar, but needs an axis to pack along.")
    return array


@functools.partial(jax.jit, static_argnames=("bits", "axis"))
def pack_along(codes: jax.Array, bits: int, axis: int) -> jax.Array:
    return dispatch_to_backend(lambda backend, codes: backend.pack(codes, bits, axis), codes)


@functools.partial(jax.jit, static_argnames=("bits", "size", "axis"))
def unpack_along(data: jax.Array, bits: int, size: int, axis: int) -> jax.Array:
    return dispatch_to_backend(lambda backend, data: backend.unpack(data, bits, size, axis), data)
