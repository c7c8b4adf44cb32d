"""Describes sums, matmuls and convolutions as lists of terms that can be added in order."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from jaxlowp._jax import calls
from jaxlowp._types import Axes
from jaxlowp.quant.contraction import Contraction, inverse


class Terms(NamedTuple):
    """The terms of all the sums in one result.

    Attributes:
        length: The number of terms in each sum.
        factors: Returns the terms at an index, as one array or as two factors that broadcast.
        shape: The shape of the array of sums.
        finish: Arranges the sums as the operation's result.
    """

    length: int
    factors: Callable[[jax.Array], Sequence[jax.Array]]
    shape: tuple[int, ...]
    finish: Callable[[jax.Array], jax.Array] = lambda sums: sums


def terms_of(eqn: JaxprEqn, inputs: Sequence[jax.Array], shape: tuple[int, ...]) -> Terms:
    """The terms of a `reduce_sum`, `reduce_window_sum`, `dot_general` or convolution."""
    params, x = eqn.params, inputs[0]
    match eqn.primitive.name:
        case "reduce_sum":
            axes = tuple(sorted(params["axes"]))
            return Terms(_count(x, axes), lambda i: [_element(x, axes, i)], shape)
        case "reduce_window_sum":
            names = "window_dimensions window_dilation window_strides padding base_dilation"
            tap = _windows(x, shape, *(params[name] for name in names.split()))
            return Terms(math.prod(params["window_dimensions"]), lambda i: [tap(i)], shape)
        case "dot_general":
            return _product(Contraction.of(params["dimension_numbers"], *inputs), inputs, shape)
    return _convolution(eqn, inputs, shape)


def as_plain_sum(eqn: JaxprEqn) -> Callable[[jax.Array, jax.Array], jax.Array] | None:
    """Restates a generic `reduce` or `reduce_window` that only adds, with a plain sum."""
    if calls.combiner(eqn) != ["add"] or len(eqn.invars) != 2:
        return None
    if eqn.primitive.name == "reduce":
        return lambda x, start: lax.reduce_sum(x, eqn.params["dimensions"]) + start
    names = "window_dimensions window_strides padding base_dilation window_dilation"
    window = [eqn.params[name] for name in names.split()]
    return lambda x, start: lax.reduce_window(x, x.dtype.type(0), lax.add, *window) + start


def _count(x: jax.Array, axes: Axes) -> int:
    return math.prod(x.shape[axis] for axis in axes)


def _unraveled(index: jax.Array, sizes: Sequence[int]) -> list[jax.Array]:
    return [index // math.prod(sizes[n + 1 :]) % size for n, size in enumerate(sizes)]


def _element(x: jax.Array, axes: Axes, index: jax.Array) -> jax.Array:
    """Indexes some axes as if they were flattened, without copying the array to flatten them."""
    starts = dict(zip(axes, _unraveled(index, [x.shape[axis] for axis in axes]), strict=True))
    sizes = [1 if axis in starts else size for axis, size in enumerate(x.shape)]
    corner = [starts.get(axis, 0 * index) for axis in range(x.ndim)]
    return lax.squeeze(lax.dynamic_slice(x, corner, sizes), axes)


def _product(axes: Contraction, operands: Sequence[jax.Array], shape: tuple[int, ...]) -> Terms:
    pairs = sorted(zip(*axes.contracting, strict=True))  # in the order of the left operand

    def factor(side: int, index: jax.Array) -> jax.Array:
        x = _element(operands[side], tuple(pair[side] for pair in pairs), index)
        kept = axes.batch[side] + axes.free(side)
        return lax.expand_dims(x.transpose(inverse(inverse(kept))), axes.result_axes(1 - side))

    length = _count(operands[0], axes.contracting[0])
    return Terms(length, lambda i: [factor(0, i), factor(1, i)], shape)


def _windows(
    x: jax.Array,
    shape: Sequence[int],
    window: Sequence[int],
    window_dilation: Sequence[int],
    strides: Sequence[int],
    padding: Sequence[tuple[int, int]],
    dilation: Sequence[int],
) -> Callable[[jax.Array], jax.Array]:
    """Returns a function from an index into the window to that element of every window."""
    edges = [(low, high, gap - 1) for (low, high), gap in zip(padding, dilation, strict=True)]
    padded = lax.pad(x, jnp.zeros((), x.dtype), edges)
    spans = [(size - 1) * stride + 1 for size, stride in zip(shape, strides, strict=True)]

    def tap(index: jax.Array) -> jax.Array:
        corner = list(map(operator.mul, _unraveled(index, window), window_dilation))
        return lax.slice(lax.dynamic_slice(padded, corner, spans), [0] * x.ndim, spans, strides)

    return tap


def _convolution(eqn: JaxprEqn, operands: Sequence[jax.Array], shape: tuple[int, ...]) -> Terms:
    """The terms go by place in the window, then by input channel."""
    params = eqn.params
    x_order, kernel_order, result_order = params["dimension_numbers"]
    x, kernel = operands[0].transpose(x_order), operands[1].transpose(kernel_order)
    batch, features, *positions = (shape[axis] for axis in result_order)
    channels, window = kernel.shape[1], kernel.shape[2:]
    groups = params["feature_group_count"] * params["batch_group_count"]
    # The axes become (batch, group, *places, channel) and (group, feature, *window, channel).
    if params["batch_group_count"] > 1:
        x = x.reshape(groups, batch, *x.shape[1:]).swapaxes(0, 1)
    x = jnp.moveaxis(x.reshape(batch, groups, channels, *x.shape[x.ndim - len(window) :]), 2, -1)
    kernel = jnp.moveaxis(kernel.reshape(groups, features // groups, *kernel.shape[1:]), 2, -1)
    tap = _windows(
        x,
        (batch, groups, *positions, 1),
        (1, 1, *window, channels),
        (1, 1, *params["rhs_dilation"], 1),
        (1, 1, *params["window_strides"], 1),
        ((0, 0), (0, 0), *params["padding"], (0, 0)),
        (1, 1, *params["lhs_dilation"], 1),
    )

    def factors(index: jax.Array) -> list[jax.Array]:
        weights = _element(kernel, tuple(range(2, kernel.ndim)), index)
        spread = lax.expand_dims(weights, (0, *range(3, 3 + len(positions))))
        return [jnp.moveaxis(tap(index), -1, 2), spread]

    return Terms(
        math.prod(window) * channels,
        factors,
        (batch, groups, features // groups, *positions),
        lambda sums: sums.reshape(batch, features, *positions).transpose(inverse(result_order)),
    )


def as_matmul(terms: Terms, matmul: Callable[[jax.Array, jax.Array], jax.Array]) -> jax.Array:
    """Sums a product's terms with `matmul`, which takes (batch, m, k) and (batch, k, n) arrays."""
    a, b = jax.vmap(terms.factors, out_axes=-1)(jnp.arange(terms.length, dtype=jnp.int32))
    axes = range(len(terms.shape))
    rows = [axis for axis in axes if b.shape[axis] == 1]
    columns = [axis for axis in axes if a.shape[axis] == 1 and axis not in rows]
    order = (*(axis for axis in axes if axis not in rows + columns), *rows, *columns)

    def matrices(x: jax.Array, own: list[int]) -> jax.Array:
        size = math.prod(terms.shape[axis] for axis in own)
        return x.transpose(*order, -1).reshape(-1, size, terms.length)

    sums = matmul(matrices(a, rows), matrices(b, columns).mT)
    return sums.reshape([terms.shape[axis] for axis in order]).transpose(inverse(order))
