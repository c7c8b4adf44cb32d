"""Quantized backward matmuls. Each quantizes its operands along its own contraction."""

import functools
import math
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlowp._jax.compat import manual_axes, vary
from jaxlowp._types import ArrayType, Key, Precision
from jaxlowp.codec.packing import split_axis
from jaxlowp.ops.meshes import call_with_out_sharding, result_type, with_out_types
from jaxlowp.ops.products.forward import (
    Layer,
    checksum,
    fold_in_checksums,
    forward_product,
    maybe_quantize,
    quantize_operand,
    straight_through_dot,
)
from jaxlowp.ops.products.shards import Shard
from jaxlowp.ops.quantize import dequantize
from jaxlowp.quant.array import AnyArray
from jaxlowp.quant.contraction import Contraction, inverse
from jaxlowp.quant.recipe import Operand, Recipe, Role, is_random
from jaxlowp.quant.rotation import sylvester, without_rotation

QUANTIZED_GRADIENT = "jaxlowp_quantized_gradient"  # the scope of the matmuls that read one
# Random signs for the Hadamard transform, drawn once.
_SIGNS = np.array([1, -1, -1, 1, 1, 1, -1, 1, -1, -1, -1, 1, -1, 1, 1, 1])


def as_matrices(x: jax.Array, axes: Contraction, side: int) -> jax.Array:
    """Transposes and reshapes the left (0) or right (1) operand into a stack of matrices."""
    groups = _groups(axes, side)[0]
    shape = [math.prod(x.shape[a] for a in group) for group in groups]
    return x.transpose([a for group in groups for a in group]).reshape(shape)


def matrix_axes(axes: Contraction) -> Contraction:
    """The contraction of the same matmul, once both operands have gone through `as_matrices`."""
    batch = tuple(range(len(axes.batch[0])))
    rank = len(batch) + 2
    left, right = ((rank + _groups(axes, side)[1],) for side in (0, 1))
    return Contraction((left, right), (batch, batch), (rank, rank))


def _groups(axes: Contraction, side: int) -> tuple[list[tuple[int, ...]], int]:
    """Which axes of an operand merge into each axis of its matrices, and the contracting axis."""
    contracting, rest = axes.contracting[side], axes.free(side)
    first = contracting and rest and contracting[0] < rest[0]  # keeping the order saves a transpose
    matrix = [contracting, rest] if first else [rest, contracting]
    return [(a,) for a in axes.batch[side]] + matrix, -2 if first else -1


def _quantized_matrices(
    x: jax.Array,
    recipe: Recipe,
    part: str,
    axes: Contraction,
    side: int,
    key: Key | None,
    hadamard: bool = False,
) -> AnyArray:
    """Reshapes an operand into a stack of matrices, and quantizes it as that part of the recipe."""
    groups, axis = _groups(axes, side)

    def arrange(x: jax.Array, key: Key | None) -> AnyArray:
        x = as_matrices(x, axes, side)
        x = _hadamard(x, axis) if hadamard else x
        operand = _fitted(getattr(recipe, part), x.shape[axis])
        key = jax.random.fold_in(fold_in_checksums(key), side)
        return maybe_quantize(x, operand, axis, key, Role(part, backward=True))

    sharding = jax.typeof(x).sharding
    names = [n if isinstance(n, tuple) else (n,) if n else () for n in sharding.spec]
    spec = jax.P(*(sum((names[a] for a in group), ()) or None for group in groups))
    return call_with_out_sharding(arrange, sharding.update(spec=spec), x, key)


def _fitted(operand: Any, length: int) -> Any:
    """Drops a transform that does not divide a backward contraction, such as the batch's."""
    if operand and operand.scheme.hadamard and length % operand.scheme.hadamard:
        return operand._replace(scheme=without_rotation(operand.scheme))
    return operand


def _backward_weight(
    w: jax.Array, shard: Shard | None, recipe: Recipe, axes: Contraction, key: Key | None
) -> AnyArray:
    """`_quantized_matrices` for the weight, quantized before its gather if possible."""
    (groups, axis), operand = _groups(axes, 1), recipe.weights
    firsts = [group[0] if group else None for group in groups]
    if shard and operand and shard.axis in firsts and w.dtype.itemsize <= 4:
        shard = shard.holding(as_matrices(shard.floats, axes, 1), firsts.index(shard.axis))
        if shard.can_quantize(operand.scheme, axis):
            return shard.quantize(operand, axis, jax.random.fold_in(fold_in_checksums(key), 1))
    return _quantized_matrices(w, recipe, "weights", axes, 1, key)


def _hadamard(x: jax.Array, axis: int) -> jax.Array:
    """Applies a Hadamard transform to each 16 elements of an axis, padding it with zeros.

    It is orthogonal, so applying it to both operands leaves their matmul unchanged.
    """
    axis %= x.ndim
    matrix = sylvester(len(_SIGNS)) * _SIGNS[:, None]
    groups = split_axis(x, axis, len(_SIGNS))
    numbers = ((axis + 1,), (0,)), ((), ())
    total = lax.dot_general(groups, jnp.asarray(matrix, x.dtype), numbers, None, jnp.float32)
    return lax.collapse(jnp.moveaxis(total, -1, axis + 1), axis, axis + 2).astype(x.dtype)


def _multiply(
    a: AnyArray, b: AnyArray, axes: Contraction, precision: Precision, like: ArrayType
) -> jax.Array:
    numbers = matrix_axes(axes).numbers

    def multiply(a: AnyArray, b: AnyArray) -> jax.Array:
        return straight_through_dot(a, b, numbers, precision, like.dtype).reshape(like.shape)

    with jax.named_scope(QUANTIZED_GRADIENT):
        return with_out_types(multiply, like)(a, b)


@jax.custom_jvp
def tangent_marker(*arrays: jax.Array) -> jax.Array:
    """A scalar zero that has a tangent whenever one of the arrays does.

    The forward pass saves it instead of the arrays, so that a second derivative can be detected.
    """
    return vary(jnp.zeros((), jnp.float32), manual_axes(arrays[0]))


@tangent_marker.defjvp
def _tangent_marker_jvp(arrays: tuple, tangents: tuple) -> tuple:
    return tangent_marker(*arrays), sum(t.sum(dtype=jnp.float32) for t in tangents)


@jax.custom_jvp
def first_order_only(gradient: jax.Array, *sources: jax.Array) -> jax.Array:
    """The identity, which raises if differentiated. Rounding would silently make that zero."""
    return gradient


@first_order_only.defjvp
def _refuse(*_: Any) -> NoReturn:
    raise NotImplementedError(
        "A product with quantized gradients cannot be differentiated twice. For second "
        "derivatives, such as a gradient penalty, use a Recipe without gradients."
    )


@functools.partial(jax.custom_vjp, nondiff_argnames=("layer", "types"))
def _product(layer: Layer, types: tuple, *operands: Any) -> jax.Array:
    """`forward_product`, with the recipe's two backward products."""
    x, w, packed, key, _ = operands
    return forward_product(x, w, packed, key, layer)


def _forward(layer: Layer, _: tuple, *operands: Any) -> tuple:
    """The forward pass. It saves the operands already quantized, so no float copy is kept."""
    x, w, packed, key, shard = operands
    recipe, axes, y = layer.recipe, layer.axes, forward_product(x, w, packed, key, layer)
    # The key depends on the operands too. The gradient alone may repeat from step to step, and its
    # rounding noise must not.
    if is_random(recipe):
        total = shard.checksum() if shard else checksum(w)
        key = jax.random.fold_in(fold_in_checksums(key, x), total)
    else:
        key = None
    weights = _backward_weight(w, shard, recipe, axes.left_gradient()[0], key)
    inputs = _quantized_matrices(
        x, recipe, "activations", axes.right_gradient()[0], 0, key, recipe.hadamard
    )
    return y, (inputs, weights, key, tangent_marker(x, w))


def _backward(layer: Layer, types: tuple, saved: tuple, g: jax.Array) -> tuple:
    inputs, weights, key, marker = saved

    def gradient(side: int, back: Contraction, order: tuple[int, ...]) -> jax.Array:
        like = result_type(lambda v: v.transpose(inverse(order)), types[side])
        hadamard = side == 1 and layer.recipe.hadamard
        rounded = _quantized_matrices(g, layer.recipe, "gradients", back, side, key, hadamard)
        a, b = (inputs, rounded) if side else (rounded, weights)
        product = _multiply(a, b, back, layer.precision, like).transpose(order)
        return first_order_only(product, g, marker)

    axes = layer.axes
    return gradient(0, *axes.left_gradient()), gradient(1, *axes.right_gradient()), None, None, None


_product.defvjp(_forward, _backward)
with_quantized_backward = jax.jit(_product, static_argnames=("layer", "types"))


@functools.partial(jax.jit, static_argnames=("parts", "layer"))
def backward_product(a: jax.Array, b: jax.Array, parts: tuple[str, str], layer: Layer) -> jax.Array:
    """A matmul of a user's own backward rule. `parts` says what each operand is in the recipe."""
    recipe, axes = layer.recipe, layer.axes
    key = (
        fold_in_checksums(None, b if parts[0] == "gradients" else a) if is_random(recipe) else None
    )
    hadamard = recipe.hadamard and "activations" in parts
    left = _quantized_matrices(a, recipe, parts[0], axes, 0, key, hadamard)
    right = _quantized_matrices(b, recipe, parts[1], axes, 1, key, hadamard)
    return first_order_only(_multiply(left, right, axes, layer.precision, layer.like), a, b)


@functools.partial(jax.custom_vjp, nondiff_argnames=("operand", "axis"))
def with_rounded_gradient(y: jax.Array, operand: Operand, axis: int) -> jax.Array:
    """`y`, whose gradient is quantized along an axis."""
    return y


def _round_gradient(operand: Operand, axis: int, saved: tuple, g: jax.Array) -> tuple[jax.Array]:
    key, marker = saved
    rounded = dequantize(
        quantize_operand(
            g, _fitted(operand, g.shape[axis]), axis, key, Role("gradients", backward=True)
        )
    )
    return (first_order_only(rounded, g, marker),)


with_rounded_gradient.defvjp(
    lambda y, *_: (y, (fold_in_checksums(None, y), tangent_marker(y))), _round_gradient
)
