"""A `dot_general` whose forward and backward products all read quantized operands."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxlowp._checks import blame, choose
from jaxlowp._compat import manual_axes, vary
from jaxlowp.codec.number import as_uint, bits_of
from jaxlowp.codec.rounding import MODES
from jaxlowp.codec.stochastic import check_key
from jaxlowp.ops.meshes import on_auto_axes, result_type
from jaxlowp.ops.products import dot_general
from jaxlowp.ops.quantize import quantize
from jaxlowp.quant.contraction import Contraction, inverse
from jaxlowp.quant.scheme import Scheme, get_scheme

_PRESETS = {
    "mxfp8": ("mxfp8", "mxfp8", "mxfp8"),
    "nvfp4": ("nvfp4", "nvfp4", ("nvfp4", "stochastic")),
}


class _Operand(NamedTuple):
    scheme: Scheme
    rounding: str


class _Recipe(NamedTuple):
    activations: _Operand | None
    weights: _Operand | None
    gradients: _Operand | None


def quantized_dot_general(
    preset: str | None = None,
    *,
    activations: Any = ...,
    weights: Any = ...,
    gradients: Any = ...,
    key: jax.Array | None = None,
) -> Callable[..., jax.Array]:
    """Makes a `lax.dot_general(activations, weights, ...)` for a Flax layer's `dot_general=`.

    The forward product and both backward ones quantize their two operands in blocks along their
    own contraction, and multiply them with `dot_general`. So `int8` and `fp8` operands use the
    device's 8-bit products, and others are decoded. NaN or infinity spoils its block, so a loss
    scaler sees it.

    Args:
        preset: `"mxfp8"`, or `"nvfp4"`, which rounds gradients stochastically.
        activations: A scheme, `(scheme, rounding)`, or None for no quantization. Replaces the
            preset's.
        weights: The same for the right operand.
        gradients: The same for the gradient of the output.
        key: Seeds stochastic rounding. A checksum of the operand is folded into it, so the bits
            change from step to step without a new key. The default is a fixed key.

    Examples:
        >>> dot = lp.quantized_dot_general("mxfp8", weights="mxfp4")
        >>> dot(jnp.ones((1, 2)), jnp.array([[6.2], [0.3]]), (((1,), (0,)), ((), ())))
        Array([[6.5]], dtype=float32)
    """
    given = {"activations": activations, "weights": weights, "gradients": gradients}
    if preset is None and all(spec is ... for spec in given.values()):
        raise ValueError("Give a preset, or a scheme for activations, weights or gradients.")
    defaults = (None,) * 3 if preset is None else _PRESETS[choose("preset", preset, _PRESETS)]
    operands = (
        _operand(name, default if spec is ... else spec)
        for (name, spec), default in zip(given.items(), defaults, strict=True)
    )
    recipe = _Recipe(*operands)
    if key is not None:
        check_key(key)
        if not any(operand and operand.rounding == "stochastic" for operand in recipe):
            raise ValueError("key is only used by stochastic rounding, which nothing here has.")

    def quantized_dot(
        lhs: Any,
        rhs: Any,
        dimension_numbers: Any,
        precision: Any = None,
        preferred_element_type: Any = None,
        **options: Any,
    ) -> jax.Array:
        axes = Contraction.of(dimension_numbers, lhs, rhs)
        settings = axes.numbers, precision, preferred_element_type
        like = result_type(lambda a, b: lax.dot_general(a, b, *settings, **options), lhs, rhs)
        varying = manual_axes(lhs) | manual_axes(rhs)
        lhs, rhs = vary(lhs, varying), vary(rhs, varying)
        seed = jax.random.key(0) if key is None else key
        return _jitted_dot(lhs, rhs, seed, recipe, axes, precision, like)

    return quantized_dot


def _operand(name: str, spec: Any) -> _Operand | None:
    if spec is None:
        return None
    scheme, rounding = spec if isinstance(spec, tuple) and len(spec) == 2 else (spec, MODES[0])
    with blame(name):
        return _Operand(get_scheme(scheme), choose("rounding mode", rounding, MODES))


def _matrices(x: jax.Array, how: _Operand | None, axes: Contraction, side: int, key: Any) -> tuple:
    """An operand as a stack of matrices, quantized along the sum, and the axis of that sum."""
    summed, batch, rest = axes.summed[side], axes.batch[side], axes.free(side)
    first = bool(summed and rest) and summed[0] < rest[0]  # keeping the order saves a transpose
    groups = (summed, rest) if first else (rest, summed)
    sizes = [math.prod(x.shape[a] for a in group) for group in groups]
    matrices = x.transpose(batch + groups[0] + groups[1])
    matrices, axis = (
        matrices.reshape(*matrices.shape[: len(batch)], *sizes),
        len(batch) + (not first),
    )
    if how is None:
        return matrices, axis
    if how.rounding == "stochastic":
        checksum = as_uint(bits_of(x.astype(jnp.float32))).sum(dtype=jnp.uint32)
        key = jax.random.fold_in(key, checksum)
    else:
        key = None
    return quantize(matrices, how.scheme, axis=axis, rounding=how.rounding, key=key), axis


def _product(
    operands: tuple, hows: tuple, keys: list, axes: Contraction, precision: Any, like: Any
) -> jax.Array:
    """Quantizes two operands and multiplies them. `like` is the type of the result."""

    def multiply(operands: tuple, keys: list) -> jax.Array:
        (a, left), (b, right) = (
            _matrices(operands[side], hows[side], axes, side, keys[side]) for side in (0, 1)
        )
        batch = tuple(range(a.ndim - 2))
        dot = dot_general if any(hows) else lax.dot_general
        numbers = ((left,), (right,)), (batch, batch)
        return dot(a, b, numbers, precision, like.dtype).reshape(like.shape)

    return on_auto_axes(multiply, like)(operands, keys)


@functools.partial(jax.custom_vjp, nondiff_argnums=(3, 4, 5, 6))
def _dot(
    x: Any, w: Any, key: Any, recipe: _Recipe, axes: Contraction, precision: Any, like: Any
) -> jax.Array:
    keys = [jax.random.fold_in(key, i) for i in (0, 1)]
    return _product((x, w), (recipe.activations, recipe.weights), keys, axes, precision, like)


def _forward(x: Any, w: Any, key: Any, *static: Any) -> tuple:
    return _dot(x, w, key, *static), (x, w, key)


def _backward(
    recipe: _Recipe, axes: Contraction, precision: Any, _: Any, saved: tuple, g: jax.Array
) -> tuple:
    x, w, key = saved

    def gradient(of: Any, operands: tuple, hows: tuple, seeds: tuple, plan: tuple) -> jax.Array:
        back, order = plan
        like = result_type(lambda v: v.transpose(inverse(order)), of)
        keys = [jax.random.fold_in(key, i) for i in seeds]
        return _product(operands, hows, keys, back, precision, like).transpose(order)

    dx = gradient(x, (g, w), (recipe.gradients, recipe.weights), (4, 2), axes.left_gradient())
    dw = gradient(w, (x, g), (recipe.activations, recipe.gradients), (3, 5), axes.right_gradient())
    return dx, dw, None


_dot.defvjp(_forward, _backward)
_jitted_dot = jax.jit(_dot, static_argnums=(3, 4, 5, 6))
