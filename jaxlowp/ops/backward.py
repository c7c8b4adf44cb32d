"""A layer whose backward products read quantized operands too, each along its own contraction."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlowp._compat import manual_axes, vary
from jaxlowp._types import ArrayType, Key, Precision
from jaxlowp.codec.packing import split_axis
from jaxlowp.ops.layers import Layer, dot, mixed, rounded
from jaxlowp.ops.meshes import in_auto_axes, on_auto_axes, result_type
from jaxlowp.quant.array import AnyArray, QuantizedArray
from jaxlowp.quant.contraction import Contraction, inverse
from jaxlowp.quant.recipe import Operand, is_random

_SIGNS = np.array([1, -1, -1, 1, 1, 1, -1, 1, -1, -1, -1, 1, -1, 1, 1, 1])  # drawn once


def with_quantized_backward(
    forward: Callable,
    x: jax.Array,
    w: jax.Array,
    packed: QuantizedArray | None,
    key: Key | None,
    layer: Layer,
) -> jax.Array:
    """`forward(x, w, packed, key, layer)`, with the recipe's two backward products."""
    varying = manual_axes(x) | manual_axes(w)
    x, w = vary(x, varying), vary(w, varying)
    return _jitted(forward, layer, (jax.typeof(x), jax.typeof(w)), x, w, packed, key)


def matrix_product(
    x: jax.Array, w: jax.Array, _: QuantizedArray | None, key: Key | None, layer: Layer
) -> jax.Array:
    """A forward product that quantizes the weight itself."""
    a = _matrices(x, layer.recipe.activations, layer.axes, 0, key)
    b = _matrices(w, layer.recipe.weights, layer.axes, 1, key)
    return _multiply(a, b, layer.axes, layer.precision, layer.like)


def _groups(axes: Contraction, side: int) -> tuple[list[tuple[int, ...]], int]:
    """The axes that make each axis of an operand's stack of matrices, and the summed one."""
    summed, rest = axes.summed[side], axes.free(side)
    first = bool(summed and rest) and summed[0] < rest[0]  # keeping the order saves a transpose
    matrix = [summed, rest] if first else [rest, summed]
    return [(a,) for a in axes.batch[side]] + matrix, -2 if first else -1


def _matrices(
    x: jax.Array,
    operand: Operand | None,
    axes: Contraction,
    side: int,
    key: Key | None,
    spread: bool = False,
) -> AnyArray:
    """An operand as a stack of matrices, quantized along the sum."""
    groups, axis = _groups(axes, side)

    def arrange(x: jax.Array, key: Key | None) -> AnyArray:
        shape = [math.prod(x.shape[a] for a in group) for group in groups]
        x = x.transpose([a for group in groups for a in group]).reshape(shape)
        x = _hadamard(x, axis) if spread else x
        return rounded(x, operand, axis, jax.random.fold_in(mixed(key), side))

    sharding = jax.typeof(x).sharding
    names = [n if isinstance(n, tuple) else (n,) if n else () for n in sharding.spec]
    spec = jax.P(*(sum((names[a] for a in group), ()) or None for group in groups))
    return in_auto_axes(arrange, sharding.update(spec=spec), x, key)


def _hadamard(x: jax.Array, axis: int) -> jax.Array:
    """An orthogonal mix of each 16 neighbours. Padded with zeros, it keeps sums of products."""
    axis %= x.ndim
    matrix = functools.reduce(np.kron, [np.array([[1, 1], [1, -1]])] * 4) * _SIGNS[:, None] / 4
    groups = split_axis(x, axis, len(_SIGNS))
    numbers = ((axis + 1,), (0,)), ((), ())
    total = lax.dot_general(groups, jnp.asarray(matrix, x.dtype), numbers, None, jnp.float32)
    return lax.collapse(jnp.moveaxis(total, -1, axis + 1), axis, axis + 2).astype(x.dtype)


def _multiply(
    a: AnyArray, b: AnyArray, axes: Contraction, precision: Precision, like: ArrayType
) -> jax.Array:
    batch = tuple(range(a.ndim - 2))
    left, right = ((a.ndim + _groups(axes, side)[1],) for side in (0, 1))
    numbers = (left, right), (batch, batch)

    def multiply(a: AnyArray, b: AnyArray) -> jax.Array:
        return dot(a, b, numbers, precision, like.dtype).reshape(like.shape)

    return on_auto_axes(multiply, like)(a, b)


@functools.partial(jax.custom_vjp, nondiff_argnames=("forward", "layer", "types"))
def _product(forward: Callable, layer: Layer, types: tuple, *operands: Any) -> jax.Array:
    return forward(*operands, layer)


def _save(
    forward: Callable,
    layer: Layer,
    _: tuple,
    x: jax.Array,
    w: jax.Array,
    packed: QuantizedArray | None,
    key: Key | None,
) -> tuple:
    """Saves the operands as the backward products read them, so no float copy is kept."""
    recipe, axes, y = layer.recipe, layer.axes, forward(x, w, packed, key, layer)
    # The gradient alone may repeat from step to step, and its noise must not.
    key = mixed(key, x, w) if is_random(recipe) else None
    weights = _matrices(w, recipe.weights, axes.left_gradient()[0], 1, key)
    inputs = _matrices(x, recipe.activations, axes.right_gradient()[0], 0, key, recipe.hadamard)
    return y, (inputs, weights, key)


def _backward(_: Callable, layer: Layer, types: tuple, saved: tuple, g: jax.Array) -> tuple:
    inputs, weights, key = saved

    def gradient(side: int, back: Contraction, order: tuple[int, ...]) -> jax.Array:
        like = result_type(lambda v: v.transpose(inverse(order)), types[side])
        low = _matrices(
            g, layer.recipe.gradients, back, side, key, side == 1 and layer.recipe.hadamard
        )
        a, b = (inputs, low) if side else (low, weights)
        return _multiply(a, b, back, layer.precision, like).transpose(order)

    axes = layer.axes
    return gradient(0, *axes.left_gradient()), gradient(1, *axes.right_gradient()), None, None


_product.defvjp(_save, _backward)
_jitted = jax.jit(_product, static_argnames=("forward", "layer", "types"))
