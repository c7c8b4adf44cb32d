"""Quantization of one array."""

import functools
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlowp.codec.inputs import Input, Words, accept, is_float, read
from jaxlowp.codec.number import INF, Number, constant, pick, positive
from jaxlowp.codec.packing import pack_axis
from jaxlowp.codec.stochastic import check_mode, rounding_for
from jaxlowp.quant.array import QuantizedArray, as_tensor_scale, assemble
from jaxlowp.quant.blocks import Blocks, check_axis
from jaxlowp.quant.elements import encoder
from jaxlowp.quant.scales import choose_tensor_scale, measure
from jaxlowp.quant.scheme import Scheme, SchemeLike, get_scheme
from jaxlowp.quant.search import fit


def quantize(
    x: Any,
    scheme: SchemeLike,
    *,
    axis: int = -1,
    rounding: str = "nearest_even",
    key: jax.Array | None = None,
    random_bits: Any = None,
    tensor_scale: Any = None,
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
    x = accept(x)
    if not is_float(x.dtype):
        raise TypeError(f"x must hold floats, not {x.dtype}.")
    axis = check_axis(axis, x.shape, scheme)
    if isinstance(tensor_scale, numbers.Real) and not 0 < float(tensor_scale) < np.inf:
        raise ValueError(f"tensor_scale must be positive and finite, not {tensor_scale}.")
    if tensor_scale is not None:
        tensor_scale = as_tensor_scale(tensor_scale, x.shape, scheme)
    return _quantize(x, tensor_scale, key, random_bits, scheme, axis, mode)


@functools.partial(jax.jit, static_argnums=(4, 5, 6))
def _quantize(
    x: Input, tensor_scale: Any, key: Any, bits: Any, scheme: Scheme, axis: int, mode: str
) -> QuantizedArray:
    like = x.high if isinstance(x, Words) else x
    dtype = np.dtype(jax.dtypes.canonicalize_dtype(x.dtype))
    blocks = Blocks(x.shape, scheme, axis)
    sharding = jax.typeof(like).sharding
    blocks.check_shards(sharding.spec, sharding.mesh)

    n = read(jax.tree.map(blocks.split, x))
    how = rounding_for(like, mode, key, bits)
    if how.random is not None and how.random.ndim:
        how = how._replace(random=blocks.split(how.random))
    if tensor_scale is not None:
        tensor_scale = jnp.where(tensor_scale >= 2.0**-126, tensor_scale, np.nan)
    elif scheme.tensor_scale:
        tensor_scale = _own_tensor_scale(n, blocks, scheme)
    outer = None if tensor_scale is None else blocks.expand(blocks.per_block(tensor_scale))
    scaling = fit(n, measure(n, blocks.inner, scheme), blocks.inner, outer, scheme, dtype, how)
    codes = blocks.merge(encoder(scaling, scheme, dtype)(n, how))

    data = pack_axis(codes, scheme.element.bits, axis)
    scales, zero_points = jax.tree.map(blocks.squeeze, (scaling.scales, scaling.zero_points))
    return assemble((data, scales, tensor_scale, zero_points), x.shape, scheme, axis, dtype)


def _own_tensor_scale(n: Number, blocks: Blocks, scheme: Scheme) -> jax.Array:
    """The tensor scale of an array in split form, from its finite values."""
    finite = n._replace(magnitude=pick(n.magnitude < INF, n.magnitude, constant(0, n.normalized)))
    sizes = blocks.squeeze(measure(finite, blocks.inner, scheme).size.magnitude)
    return choose_tensor_scale(positive(blocks.matrix_max(sizes)), scheme)
