"""A layer's product under a `Recipe`: activations times a weight, with float gradients."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxlowp._types import ArrayType, DimensionNumbers, DTypeLike, Key, Precision
from jaxlowp.codec.inputs import as_float_input
from jaxlowp.codec.number import as_uint, bits_of
from jaxlowp.ops.meshes import with_out_types
from jaxlowp.ops.products.api import checked_dot_general, straight_operand
from jaxlowp.ops.products.rotated import in_rotated_space
from jaxlowp.ops.quantize import dequantize, quantize_checked
from jaxlowp.quant import views
from jaxlowp.quant.array import AnyArray, QuantizedArray, is_quantized
from jaxlowp.quant.blocks import BlockAxes, check_axes, spans_matrix
from jaxlowp.quant.contraction import Contraction
from jaxlowp.quant.recipe import Operand, Recipe, Role


class Layer(NamedTuple):
    """The static settings of a matmul with its weight on the right. `like` is the result's aval."""

    recipe: Recipe
    axes: Contraction
    precision: Precision
    like: ArrayType


def quantize_operand(
    x: jax.Array,
    operand: Operand,
    axis: BlockAxes,
    key: Key | None,
    role: Role | None,
    tensor_scale: jax.Array | None = None,
    key_varies: bool = False,
) -> QuantizedArray:
    """Quantizes one operand. Unless `key_varies` already, a checksum of `x` is folded into it."""
    x, (scheme, mode) = lax.stop_gradient(x), operand
    if mode != "stochastic":
        key = None
    elif not key_varies:
        key = fold_in_checksums(key, x)
    axes = check_axes(axis, x.shape, scheme)
    return quantize_checked(as_float_input(x), tensor_scale, key, None, scheme, axes, mode, role)


def maybe_quantize(
    x: jax.Array, operand: Operand | None, axis: int, key: Key | None, role: Role
) -> AnyArray:
    return x if operand is None else quantize_operand(x, operand, axis, key, role)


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
        given = x, layer.recipe.activations, w, packed
        x, operand, w, packed = in_rotated_space(*given, layer.axes.contracting)
        x, rounded, numbers = _activations(x, operand, layer.axes, key)
        weight, like = w if packed is None else packed, layer.like
        out = straight_through_dot(rounded, weight, numbers, layer.precision, like.dtype, (x, w))
        return out.reshape(like.shape)

    return with_out_types(run, layer.like)(x, w, packed, key)


def _activations(
    x: jax.Array, operand: Operand | None, axes: Contraction, key: Key | None
) -> tuple[jax.Array, AnyArray, DimensionNumbers]:
    """Moves the contracting axes of `x` last, and quantizes it along them.

    Returns the floats, the quantized array, and the dimension numbers for the new layout.
    """
    if operand is None:
        return x, x, axes.numbers
    right, left = zip(*sorted(zip(*axes.contracting[::-1], strict=True)), strict=True)
    groups = axes.batch[0], axes.free(0), left
    batch, free, contracting = ([x.shape[a] for a in group] for group in groups)
    if operand.scheme.tensor_scale or spans_matrix(operand.scheme):
        free = [math.prod(free)]  # all rows share those scales
    x = x.transpose(axes.batch[0] + axes.free(0) + left).reshape(*batch, *free, *contracting)
    rows = x.reshape(*batch, *free, math.prod(contracting))
    flat = quantize_operand(rows, operand, -1, key, Role("activations"))
    rounded: AnyArray | None = flat if len(contracting) <= 1 else views.reshaped(flat, x.shape)
    if rounded is None:
        rounded = dequantize(flat).reshape(x.shape)
    last = tuple(range(x.ndim - len(contracting), x.ndim))
    return x, rounded, ((last, right), (tuple(range(len(batch))), axes.batch[1]))
