"""One array to and from a block scheme."""

import functools
import numbers

import jax
import jax.numpy as jnp
import numpy as np

from jaxlowp._types import Array, ArrayLike, DTypeLike, Key
from jaxlowp.codec.dtypes import float_dtype
from jaxlowp.codec.inputs import Input, Words, as_float_input
from jaxlowp.codec.number import MIN_EXPONENT
from jaxlowp.codec.rounding import Mode
from jaxlowp.codec.stochastic import check_mode, noise_for
from jaxlowp.ops.primitives import dispatch_to_backend
from jaxlowp.quant.array import QuantizedArray, as_tensor_scale, validate
from jaxlowp.quant.blocks import Blocks, check_axis
from jaxlowp.quant.request import Request
from jaxlowp.quant.scheme import Scheme, SchemeLike, get_scheme


def quantize(
    x: ArrayLike,
    scheme: SchemeLike,
    *,
    axis: int = -1,
    rounding: Mode = "nearest_even",
    key: Key | None = None,
    random_bits: Array | None = None,
    tensor_scale: ArrayLike | None = None,
) -> QuantizedArray:
    """Stores a float array as packed codes, with a scale for each block along `axis`.

    A block with NaN or infinity decodes as all NaN and spoils no other. A block of zeros decodes
    as zeros. Elements saturate, so finite input decodes finite in its own dtype.

    Args:
        x: Floats of any shape. The last block along `axis` may be short.
        scheme: A `Scheme`, or the name of a preset.
        axis: The axis that blocks run along. For a weight, the one that its product contracts.
        rounding: The elements' rounding mode, as in `encode`.
        key: A JAX random key, for stochastic rounding.
        random_bits: Instead of a key, a uniform uint8, uint16 or uint32 for each element.
        tensor_scale: For a two-level scheme, a positive scale to use instead of the one that
            `x` would get: one number, or one for each trailing matrix. Under an array's entry that
            is not positive, the matrix decodes as NaN.

    Examples:
        >>> lp.quantize(jnp.ones((64, 8), jnp.bfloat16), "mxfp6_e2m3", axis=0)
        QuantizedArray(bfloat16[64, 8], mxfp6_e2m3, axis=-2, 6.25 bits a value)
    """
    scheme, mode = get_scheme(scheme), check_mode(rounding, key, random_bits)
    if isinstance(x, QuantizedArray):
        raise TypeError("x is already quantized; dequantize it first.")
    floats = as_float_input(x)
    axis = check_axis(axis, floats.shape, scheme)
    if isinstance(tensor_scale, numbers.Real) and not 0 < float(tensor_scale) < np.inf:
        raise ValueError(f"tensor_scale must be positive and finite, not {tensor_scale}.")
    if tensor_scale is not None:
        tensor_scale = as_tensor_scale(tensor_scale, floats.shape, scheme)
    return _quantize(floats, tensor_scale, key, random_bits, scheme, axis, mode)


@functools.partial(jax.jit, static_argnames=("scheme", "axis", "mode"))
def _quantize(
    x: Input,
    tensor_scale: jax.Array | None,
    key: Key | None,
    bits: Array | None,
    scheme: Scheme,
    axis: int,
    mode: Mode,
) -> QuantizedArray:
    like = x.high if isinstance(x, Words) else x
    if tensor_scale is not None:
        tensor_scale = jnp.where(tensor_scale >= 2.0**MIN_EXPONENT, tensor_scale, np.nan)
    return quantize_as(x, Request(scheme, axis, mode, noise_for(like, key, bits), tensor_scale))


def quantize_as(x: Input, request: Request, label: str = "") -> QuantizedArray:
    sharding = jax.typeof(jax.tree.leaves(x)[0]).sharding
    Blocks(x.shape, request.scheme, request.axis).check_shards(sharding.spec, sharding.mesh)
    return dispatch_to_backend(
        lambda backend, *args: backend.labelled(label).quantize(*args), x, request
    )


def dequantize(q: QuantizedArray, dtype: DTypeLike | None = None) -> jax.Array:
    """Decodes a quantized array, by default to the dtype that was quantized.

    A block that held NaN or infinity is all NaN, and zeros stay zeros. Nothing saturates, so a
    `dtype` narrower than the original can overflow to infinity.

    Examples:
        >>> lp.dequantize(lp.quantize(jnp.array([0.3, -1.4, 6.2]), "mxfp4")).tolist()
        [0.5, -1.5, 6.0]
    """
    if not isinstance(q, QuantizedArray):
        raise TypeError(f"q must be a QuantizedArray, not {type(q).__name__}; see dequantize_tree.")
    return _dequantize(q, float_dtype(q.dtype if dtype is None else dtype))


@functools.partial(jax.jit, static_argnames="dtype")
def _dequantize(q: QuantizedArray, dtype: np.dtype) -> jax.Array:
    return dispatch_to_backend(lambda backend, q: backend.dequantize(q, dtype), validate(q))
