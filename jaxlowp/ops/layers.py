"""A layer's product under a `Recipe`: activations times a weight, with float gradients."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from jaxlowp._types import ArrayType, DimensionNumbers, DTypeLike, Key, Precision
from jaxlowp.codec.number import as_uint, bits_of
from jaxlowp.ops.meshes import on_auto_axes
from jaxlowp.ops.products import dot_general
from jaxlowp.ops.quantize import dequantize, quantize
from jaxlowp.quant import views
from jaxlowp.quant.array import AnyArray, QuantizedArray, is_quantized
from jaxlowp.quant.blocks import spans_matrix
from jaxlowp.quant.contraction import Contraction
from jaxlowp.quant.recipe import Operand, Recipe


class Layer(NamedTuple):
    """What is static about a product with its weight on the right. `like` types the result."""

    recipe: Recipe
    axes: Contraction
    precision: Precision
    like: ArrayType


def quantized(x: jax.Array, operand: Operand, axis: int, key: Key | None) -> QuantizedArray:
    """Stochastic rounding draws other bits for other values."""
    x = lax.stop_gradient(x)
    key = mixed(key, x) if operand.rounding == "stochastic" else None
    return quantize(x, operand.scheme, axis=axis, rounding=operand.rounding, key=key)


def rounded(x: jax.Array, operand: Operand | None, axis: int, key: Key | None) -> AnyArray:
    """`x` quantized, if `operand` says so."""
    return x if operand is None else quantized(x, operand, axis, key)


def mixed(key: Key | None, *arrays: jax.Array) -> jax.Array:
    """A key, by default a fixed one, with a checksum of each array folded in."""
    key = jax.random.key(0) if key is None else key
    for x in arrays:
        key = jax.random.fold_in(key, as_uint(bits_of(x.astype(jnp.float32))).sum(dtype=jnp.uint32))
    return key


def dot(
    a: AnyArray, b: AnyArray, numbers: DimensionNumbers, precision: Precision, dtype: DTypeLike
) -> jax.Array:
    """`dot_general`, also of two plain arrays."""
    multiply: Any = dot_general if is_quantized(a) or is_quantized(b) else lax.dot_general
    return multiply(a, b, numbers, precision, dtype)


@functools.partial(jax.custom_jvp, nondiff_argnames=("multiply",))
def straight_product(multiply: Callable, floats: tuple, operands: tuple) -> jax.Array:
    """`multiply(*operands)`, differentiated as if they were `floats`. None means frozen."""
    return multiply(*operands)


@functools.partial(straight_product.defjvp, symbolic_zeros=True)
def _straight_product_jvp(multiply: Callable, primals: tuple, tangents: tuple) -> tuple:
    out, (a, b) = straight_product(multiply, *primals), primals[1]
    da, db = (None if type(t) is SymbolicZero else t for t in tangents[0])
    terms = [multiply(*pair) for pair in ((da, b), (a, db)) if all(v is not None for v in pair)]
    return out, functools.reduce(lax.add, terms) if terms else jnp.zeros_like(out)


@functools.partial(jax.jit, static_argnames="layer")
def layer_product(
    x: jax.Array, w: jax.Array | None, packed: QuantizedArray | None, key: Key | None, layer: Layer
) -> jax.Array:
    """`packed` is `w` as it is already quantized. Without `w`, it is frozen."""

    def multiply(
        x: jax.Array, w: jax.Array | None, packed: QuantizedArray | None, key: Key | None
    ) -> jax.Array:
        x, low, numbers = _activations(x, layer, key)
        product = functools.partial(
            dot, numbers=numbers, precision=layer.precision, dtype=layer.like.dtype
        )
        out = straight_product(product, (x, w), (low, w if packed is None else packed))
        return out.reshape(layer.like.shape)

    return on_auto_axes(multiply, layer.like)(x, w, packed, key)


def _activations(
    x: jax.Array, layer: Layer, key: Key | None
) -> tuple[jax.Array, AnyArray, DimensionNumbers]:
    """`x` with its summed axes last, the same quantized along them, and the product's numbers."""
    axes, operand = layer.axes, layer.recipe.activations
    if operand is None:
        return x, x, axes.numbers
    right, left = zip(*sorted(zip(*axes.summed[::-1], strict=True)), strict=True)
    batch, free, summed = ([x.shape[a] for a in g] for g in (axes.batch[0], axes.free(0), left))
    if operand.scheme.tensor_scale or spans_matrix(operand.scheme):
        free = [math.prod(free)]  # all rows share those scales
    x = x.transpose(axes.batch[0] + axes.free(0) + left).reshape(*batch, *free, *summed)
    flat = quantized(x.reshape(*batch, *free, math.prod(summed)), operand, -1, key)
    low: AnyArray | None = flat if len(summed) <= 1 else views.reshaped(flat, x.shape)
    if low is None:
        low = dequantize(flat).reshape(x.shape)
    last = tuple(range(x.ndim - len(summed), x.ndim))
    return x, low, ((last, right), (tuple(range(len(batch))), axes.batch[1]))


@functools.partial(jax.custom_vjp, nondiff_argnames=("operand", "axis"))
def with_rounded_gradient(y: jax.Array, operand: Operand, axis: int) -> jax.Array:
    """`y`, whose gradient is quantized along an axis."""
    return y


with_rounded_gradient.defvjp(
    lambda y, *_: (y, mixed(None, y)),
    lambda operand, axis, key, g: (dequantize(quantized(g, operand, axis, key)),),
)
