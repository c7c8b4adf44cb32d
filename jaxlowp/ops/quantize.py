"""One array to and from a block scheme."""

import dataclasses
import functools
import numbers

import jax
import jax.numpy as jnp
import numpy as np

from jaxlowp._types import Array, ArrayLike, Axes, DTypeLike, Key
from jaxlowp.backends.xla import Xla
from jaxlowp.codec.dtypes import float_dtype
from jaxlowp.codec.inputs import Input, Words, as_float_input, to_number
from jaxlowp.codec.number import MIN_EXPONENT
from jaxlowp.codec.operations import convert_float
from jaxlowp.codec.rounding import Mode, to_float32
from jaxlowp.codec.stochastic import check_mode, noise_for
from jaxlowp.ops.meshes import with_out_types
from jaxlowp.ops.primitives import dispatch_to_backend
from jaxlowp.quant.array import QuantizedArray, as_tensor_scale, validate
from jaxlowp.quant.blocks import BlockAxes, Blocks, check_axes
from jaxlowp.quant.recipe import Role
from jaxlowp.quant.request import Request
from jaxlowp.quant.rotation import as_rotated, rotate_exactly, without_rotation
from jaxlowp.quant.scheme import Scheme, SchemeLike, get_scheme


def quantize(
    x: ArrayLike,
    scheme: SchemeLike,
    *,
    axis: BlockAxes = -1,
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
            With `block="axis"` or `"tensor"` it may be several, and each scale then spans them all.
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
    axes = check_axes(axis, floats.shape, scheme)
    if isinstance(tensor_scale, numbers.Real) and not 0 < float(tensor_scale) < np.inf:
        raise ValueError(f"tensor_scale must be positive and finite, not {tensor_scale}.")
    if tensor_scale is not None:
        tensor_scale = as_tensor_scale(tensor_scale, floats.shape, scheme)
    return quantize_checked(floats, tensor_scale, key, random_bits, scheme, axes, mode)


@functools.partial(jax.jit, static_argnames=("scheme", "axes", "mode", "role"))
def quantize_checked(
    x: Input,
    tensor_scale: jax.Array | None,
    key: Key | None,
    bits: Array | None,
    scheme: Scheme,
    axes: tuple[int, Axes],
    mode: Mode,
    role: Role | None = None,
) -> QuantizedArray:
    like = x.high if isinstance(x, Words) else x
    if tensor_scale is not None:
        tensor_scale = jnp.where(tensor_scale >= 2.0**MIN_EXPONENT, tensor_scale, np.nan)
    request = Request(
        scheme, axes[0], mode, noise_for(like, key, bits), tensor_scale, shared=axes[1]
    )
    return quantize_as(x, request, role=role)


def quantize_as(
    x: Input, request: Request, label: str = "", role: Role | None = None
) -> QuantizedArray:
    scheme, like = request.scheme, jax.typeof(jax.tree.leaves(x)[0])
    Blocks(x.shape, scheme, request.axis).check_shards(like.sharding.spec, like.sharding.mesh)
    if scheme.hadamard:
        turned = _rotated(to_float32(to_number(x)), scheme.hadamard, request.axis)
        q = quantize_as(
            turned, dataclasses.replace(request, scheme=without_rotation(scheme)), label, role
        )
        return dataclasses.replace(q, scheme=scheme, dtype=jax.dtypes.canonicalize_dtype(x.dtype))

    def run(backend: Xla, x: Input, request: Request) -> QuantizedArray:
        backend = backend.labelled(label)
        # A model has many operands of one shape.
        return (backend.compiled_once(backend.quantize) if role else backend.quantize)(x, request)

    return dispatch_to_backend(run, x, request, purpose=role)


def _rotated(x: jax.Array, size: int, axis: int) -> jax.Array:
    return with_out_types(lambda x: rotate_exactly(x, size, axis), jax.typeof(x))(x)


def rotated_back(values: jax.Array, q: QuantizedArray, dtype: np.dtype) -> jax.Array:
    """The values of `q`, or of some of its rows, from the float32s that it stores."""
    assert q.scheme.hadamard
    top = float(jnp.finfo(q.dtype if q.dtype.itemsize < 4 else np.float32).max)
    return convert_float(jnp.clip(_rotated(values, q.scheme.hadamard, q.axis), -top, top), dtype)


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
    if q.scheme.hadamard:
        return rotated_back(_dequantize(as_rotated(q), np.dtype(np.float32)), q, dtype)
    return dispatch_to_backend(lambda backend, q: backend.dequantize(q, dtype), validate(q))
