"""A layer's product under a `Recipe`: activations times a weight, with float gradients."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxlowp._types import ArrayType, DimensionNumbers, DTypeLike, Key, Precision
from jaxlowp.codec.number import as_uint, bits_of
from jaxlowp.ops.meshes import with_out_types
from jaxlowp.ops.products.api import checked_dot_general, straight_operand
from jaxlowp.ops.quantize import dequantize, quantize
from jaxlowp.quant import views
from jaxlowp.quant.array import AnyArray, QuantizedArray, is_quantized
from jaxlowp.quant.blocks import spans_matrix
from jaxlowp.quant.contraction import Contraction
from jaxlowp.quant.recipe import Operand, Recipe


class Layer(NamedTuple):
    """The static settings of a matmul with its weight on the right. `like` is the result's aval."""

    recipe: Recipe
    axes: Contraction
    precision: Precision
    like: ArrayType


def quantize_operand(
    x: jax.Array,
    operand: Operand,
    axis: int,
    key: Key | None,
    tensor_scale: jax.Array | None = None,
) -> QuantizedArray:
    """Quantizes one operand. The key of stochastic rounding depends on a checksum of the values."""
    x = lax.stop_gradient(x)
    key = fold_in_checksums(key, x) if operand.rounding == "stochastic" else None
    return quantize(
        x, operand.scheme, axis=axis, rounding=operand.rounding, key=key, tensor_scale=tensor_scale
    )


def maybe_quantize(x: jax.Array, operand: Operand | None, axis: int, key: Key | None) -> AnyArray:
    return x if operand is None else quantize_operand(x, operand, axis, key)


def fold_in_checksums(key: Key | None, *arrays: jax.Array) -> jax.Array:
    """A key, by default a fixed one, with a checksum of each array folded in."""
    key = jax.random.key(0) if key is None else key
    for x in arrays:
        key = jax.random.fold_in(key, checksum(x))
    return key


def checksum(x: jax.Array) -> jax.Array:
    return as_uint(bits_of(x.astype(jnp.float32))).sum(dtype=jnp.uint32)


def straight_through_dot(
    a: AnyArray,
    b: AnyArray,
    numbers: DimensionNumbers,
    precision: Precision,
    dtype: DTypeLike,
    floats: tuple[jax.Array | None, jax.Array | None] = (None, None),
) -> jax.Array:
    """`dot_general` of quantized or plain operands, with gradients passed on to `floats`."""
    floats = None if floats[0] is a else floats[0], None if floats[1] is b else floats[1]
    if is_quantized(a) or is_quantized(b):
        axes = Contraction.of(numbers, a, b)
        return checked_dot_general(a, b, axes, precision, jnp.dtype(dtype), None, floats)
    (a, _), (b, _) = map(straight_operand, (a, b), floats)
    return lax.dot_general(a, b, numbers, precision, dtype)


@functools.partial(jax.jit, static_argnames="layer")
def forward_product(
    x: jax.Array, w: jax.Array | None, packed: QuantizedArray | None, key: Key | None, layer: Layer
) -> jax.Array:
    """The forward matmul. `packed` is the quantized `w`. Without `w`, the weight is frozen."""

    def run(x: jax.Array, w: Any, packed: QuantizedArray | None, key: Key | None) -> jax.Array:
        x, rounded, numbers = _activations(x, layer, key)
        weight, like = w if packed is None else packed, layer.like
        out = straight_through_dot(rounded, weight, numbers, layer.precision, like.dtype, (x, w))
        return out.reshape(like.shape)

    return with_out_types(run, layer.like)(x, w, packed, key)


def _activations(
    x: jax.Array, layer: Layer, key: Key | None
) -> tuple[jax.Array, AnyArray, DimensionNumbers]:
    """Moves the contracting axes of `x` last, and quantizes it along them.

    Returns the floats, the quantized array, and the dimension numbers for the new layout.
    """
    axes, operand = layer.axes, layer.recipe.activations
    if operand is None:
        return x, x, axes.numbers
    right, left = zip(*sorted(zip(*axes.contracting[::-1], strict=True)), strict=True)
    groups = axes.batch[0], axes.free(0), left
    batch, free, contracting = ([x.shape[a] for a in group] for group in groups)
    if operand.scheme.tensor_scale or spans_matrix(operand.scheme):
        free = [math.prod(free)]  # all rows share those scales
    x = x.transpose(axes.batch[0] + axes.free(0) + left).reshape(*batch, *free, *contracting)
    flat = quantize_operand(x.reshape(*batch, *free, math.prod(contracting)), operand, -1, key)
    rounded: AnyArray | None = flat if len(contracting) <= 1 else views.reshaped(flat, x.shape)
    if rounded is None:
        rounded = dequantize(flat).reshape(x.shape)
    last = tuple(range(x.ndim - len(contracting), x.ndim))
    return x, rounded, ((last, right), (tuple(range(len(batch))), axes.batch[1]))
