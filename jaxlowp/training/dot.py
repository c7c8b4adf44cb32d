"""A `dot_general` whose forward and backward products all read quantized operands."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlowp._checks import blame, choose
from jaxlowp.codec.number import as_uint, bits_of
from jaxlowp.codec.rounding import MODES
from jaxlowp.codec.stochastic import check_key
from jaxlowp.ops.quantize import dequantize, quantize
from jaxlowp.quant.scheme import Scheme, get_scheme

_PRESETS = {
    "mxfp8": ("mxfp8", "mxfp8", "mxfp8"),
    "nvfp4": ("nvfp4", "nvfp4", ("nvfp4", "stochastic")),
}


class _Operand(NamedTuple):
    scheme: Scheme
    rounding: str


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
    own contraction. This gives the formats' numerics on any device, not tensor-core speed: the
    products run on decoded floats. NaN or infinity spoils its block, so a loss scaler sees it.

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
    recipe = tuple(
        _operand(name, default if spec is ... else spec)
        for (name, spec), default in zip(given.items(), defaults, strict=True)
    )
    if key is not None:
        check_key(key)
        if not any(operand and operand.rounding == "stochastic" for operand in recipe):
            raise ValueError("key is only used by stochastic rounding, which nothing here has.")

    def dot_general(
        lhs: Any,
        rhs: Any,
        dimension_numbers: Any,
        precision: Any = None,
        preferred_element_type: Any = None,
        **options: Any,
    ) -> jax.Array:
        dims = tuple(tuple(tuple(map(int, axes)) for axes in pair) for pair in dimension_numbers)
        options |= {"precision": precision, "preferred_element_type": preferred_element_type}
        seed = jax.random.key(0) if key is None else key
        return _jitted_dot(lhs, rhs, seed, recipe, dims, tuple(options.items()))

    return dot_general


def _operand(name: str, spec: Any) -> _Operand | None:
    if spec is None:
        return None
    scheme, rounding = spec if isinstance(spec, tuple) and len(spec) == 2 else (spec, MODES[0])
    with blame(name):
        return _Operand(get_scheme(scheme), choose("rounding mode", rounding, MODES))


def _rounded(x: jax.Array, how: _Operand | None, axes: tuple, batch: tuple, key: Any) -> jax.Array:
    """Quantizes and decodes `x` as a stack of matrices, with `axes` together as the block axis."""
    if how is None:
        return x
    rest = tuple(a for a in range(x.ndim) if a not in axes + batch)
    first = bool(axes and rest) and axes[0] < rest[0]  # keeping the order saves a transpose
    groups = (axes, rest) if first else (rest, axes)
    order = batch + groups[0] + groups[1]
    moved = x.transpose(order)
    sizes = [math.prod(x.shape[a] for a in group) for group in groups]
    matrix = moved.reshape(*moved.shape[: len(batch)], *sizes)
    if how.rounding == "stochastic":
        checksum = as_uint(bits_of(x.astype(jnp.float32))).sum(dtype=jnp.uint32)
        key = jax.random.fold_in(key, checksum)
    else:
        key = None
    q = quantize(matrix, how.scheme, axis=-2 if first else -1, rounding=how.rounding, key=key)
    return dequantize(q).reshape(moved.shape).transpose(np.argsort(order).tolist())


@functools.partial(jax.custom_vjp, nondiff_argnums=(3, 4, 5))
def _dot(x: Any, w: Any, key: Any, recipe: tuple, dims: tuple, options: tuple) -> jax.Array:
    (x_sum, w_sum), (x_batch, w_batch) = dims
    x = _rounded(x, recipe[0], x_sum, x_batch, jax.random.fold_in(key, 0))
    w = _rounded(w, recipe[1], w_sum, w_batch, jax.random.fold_in(key, 1))
    return lax.dot_general(x, w, dims, **dict(options))


def _forward(x: Any, w: Any, key: Any, *static: tuple) -> tuple:
    return _dot(x, w, key, *static), (x, w, key)


def _backward(recipe: tuple, dims: tuple, options: tuple, saved: tuple, g: jax.Array) -> tuple:
    x, w, key = saved
    (x_sum, w_sum), (x_batch, w_batch) = dims
    x_free = tuple(a for a in range(x.ndim) if a not in x_sum + x_batch)
    w_free = tuple(a for a in range(w.ndim) if a not in w_sum + w_batch)
    # The output's axes are the batch, then the free axes of x, then those of w.
    axes, middle = tuple(range(g.ndim)), len(x_batch) + len(x_free)
    g_batch, g_x, g_w = axes[: len(x_batch)], axes[len(x_batch) : middle], axes[middle:]
    keys = [jax.random.fold_in(key, i) for i in range(2, 6)]

    def pull_back(x: jax.Array, w: jax.Array, g: jax.Array) -> tuple:
        return jax.vjp(lambda x, w: lax.dot_general(x, w, dims, **dict(options)), x, w)[1](g)

    w_across = _rounded(w, recipe[1], w_free, w_batch, keys[0])
    x_across = _rounded(x, recipe[0], x_free, x_batch, keys[1])
    dx, _ = pull_back(x, w_across, _rounded(g, recipe[2], g_w, g_batch, keys[2]))
    _, dw = pull_back(x_across, w, _rounded(g, recipe[2], g_x, g_batch, keys[3]))
    return dx, dw, None


_dot.defvjp(_forward, _backward)
_jitted_dot = jax.jit(_dot, static_argnums=(3, 4, 5))
