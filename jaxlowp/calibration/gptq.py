"""GPTQ (Frantar et al., 2022): each weight is rounded so as to cancel the errors before it."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlowp._checks import check_integer
from jaxlowp._jax.compat import scan
from jaxlowp._types import ArrayLike
from jaxlowp.calibration.gram import DAMPING, NEAR_ZERO, damped, discounted
from jaxlowp.codec.inputs import real_array
from jaxlowp.codec.number import from_float32
from jaxlowp.codec.packing import resize
from jaxlowp.codec.rounding import NEAREST
from jaxlowp.ops.packing import pack_along
from jaxlowp.ops.primitives import dispatch_to_backend
from jaxlowp.ops.quantize import quantize
from jaxlowp.quant.array import QuantizedArray, scaling_of, with_leaves
from jaxlowp.quant.blocks import Blocks, spans_matrix
from jaxlowp.quant.elements import decoder, encoder
from jaxlowp.quant.leaves import Scaling
from jaxlowp.quant.scales import block_extent
from jaxlowp.quant.schedule import Schedule
from jaxlowp.quant.scheme import Scheme, SchemeLike, get_scheme
from jaxlowp.quant.search import candidates, search

_RUN = 32  # How many rows are rounded between two matmuls, unless the scheme's block decides that.
precise_matmul = functools.partial(jnp.matmul, precision="highest")


def gptq(
    w: ArrayLike, gram: ArrayLike, scheme: SchemeLike, *, axis: int = -1, samples: int | None = None
) -> QuantizedArray:
    """Quantizes `w` to keep `x @ w` close, given the Gram matrix `x.T @ x` of typical inputs.

    Inputs are taken from the largest to the smallest, and each block's scale is searched around
    the scheme's own when the block is reached. An output that would be no better for that is
    rounded to nearest, so singular or non-finite statistics do no harm. NaN, infinity and zero in
    `w` behave as in `quantize`.

    Args:
        w: Floats of any shape.
        gram: A `(K, K)` matrix for `K = w.shape[axis]`, or one for each trailing matrix of `w`.
        scheme: Any scheme with blocks along one axis.
        axis: The axis of `w` that the product contracts.
        samples: How many rows `x` had. Correlations that so few could show by chance are then
            discounted. Without it, `gram` is taken to be exact.

    Examples:
        >>> x, w = (jax.random.normal(jax.random.key(n), (n, 64)) for n in (16, 8))
        >>> error = lambda q: jnp.square(x @ w.T - x @ q.T).sum()
        >>> bool(error(lp.gptq(w, x.T @ x, "mxfp4")) < error(lp.quantize(w, "mxfp4")) / 2)
        True
    """
    nearest, gram = (
        quantize(w, check_scheme(scheme), axis=check_integer("axis", axis)),
        real_array(gram, "gram"),
    )
    square = (nearest.shape[nearest.axis],) * 2
    shapes = {square, nearest.shape[:-2] + square if nearest.axis >= -2 else square}
    if gram.shape not in shapes:
        raise ValueError(
            f"gram has shape {gram.shape}, but axis {axis} of shape {nearest.shape} "
            f"needs {' or '.join(map(str, shapes))}."
        )
    if not nearest.size:
        return nearest
    if samples is not None:
        gram = discounted(gram, check_integer("samples", samples, 1))[0]
    return _gptq(jnp.asarray(w), gram, nearest)


def check_scheme(scheme: SchemeLike) -> Scheme:
    if spans_matrix(scheme := get_scheme(scheme)):
        raise ValueError(f"GPTQ needs blocks along one axis, which {scheme.name} lacks.")
    if scheme.hadamard:
        raise ValueError(
            "GPTQ takes no scheme with hadamard, which mixes the values that it rounds."
        )
    return scheme


class Columns(NamedTuple):
    """A quantized array's unpacked leaves as matrices, with its blocked axis down the columns."""

    codes: jax.Array
    scaling: Scaling


def _as_matrix(x: jax.Array, axis: int) -> jax.Array:
    return jnp.moveaxis(x, axis, 0).reshape(x.shape[axis], -1)


@jax.jit
def to_columns(q: QuantizedArray) -> Columns:
    scaling = scaling_of(q)
    if scaling.tensor_scale is not None:
        per_block = jnp.broadcast_to(scaling.tensor_scale, q.scales.shape)
        scaling = scaling._replace(tensor_scale=per_block)
    return jax.tree.map(lambda leaf: _as_matrix(leaf, q.axis), Columns(q.codes, scaling))


@jax.jit
def from_columns(columns: Columns, like: QuantizedArray) -> QuantizedArray:
    others = np.delete(like.shape, like.axis).tolist()

    def restore(leaf: jax.Array) -> jax.Array:
        return jnp.moveaxis(leaf.reshape(len(leaf), *others), 0, like.axis)

    codes, scaling = restore(columns.codes), columns.scaling.map_blocks(restore)
    data = pack_along(codes, like.scheme.element.bits, like.axis)
    return with_leaves(like, data, scaling._replace(tensor_scale=like.tensor_scale))


@jax.jit
def _gptq(w: jax.Array, gram: jax.Array, nearest: QuantizedArray) -> QuantizedArray:
    if gram.ndim > 2:
        return lax.map(lambda layer: _gptq(*layer), (w, gram, nearest))
    matrix = _as_matrix(w, nearest.axis).astype(jnp.float32)
    better, _ = improve(matrix, gram, to_columns(nearest), nearest.scheme, nearest.dtype)
    return from_columns(better, nearest)


@functools.partial(jax.jit, static_argnames=("scheme", "dtype"))
def improve(
    w: jax.Array, gram: jax.Array, nearest: Columns, scheme: Scheme, dtype: np.dtype
) -> tuple[Columns, jax.Array]:
    """Quantizes each column by GPTQ, or keeps `nearest` if that is better. Also decodes them."""
    return dispatch_to_backend(functools.partial(_improve, scheme, dtype), w, gram, nearest)


def _improve(
    scheme: Scheme,
    dtype: np.dtype,
    schedule: Schedule,
    w: jax.Array,
    gram: jax.Array,
    nearest: Columns,
) -> tuple[Columns, jax.Array]:
    gram, blocks = gram.astype(jnp.float32), Blocks(w.shape, scheme, -2)
    hessian, mean = damped(gram)
    unit = jnp.maximum(jnp.abs(w).max(0), NEAR_ZERO)  # keeps squared errors within range

    def decode(columns: Columns) -> jax.Array:
        decode = decoder(columns.scaling, blocks.inner, scheme, dtype, schedule)
        return blocks.merge(decode(blocks.split(columns.codes))).astype(jnp.float32)

    def loss(values: jax.Array) -> jax.Array:
        error = (w - values) / unit
        return (error * precise_matmul(gram / mean, error)).sum(0)

    fed_back = _feed_back(w, hessian, unit, nearest, scheme, dtype, schedule)
    new, old = decode(fed_back), decode(nearest)
    wins = loss(new) < loss(old) * 0.999  # by more than the sums' own rounding
    return jax.tree.map(lambda a, b: jnp.where(wins, a, b), (fed_back, new), (nearest, old))


def _order(hessian: jax.Array, run: int, keep_runs: bool) -> tuple[jax.Array, jax.Array]:
    """Orders rows from the largest input down, keeping runs together if they share a scale."""
    size = jnp.diagonal(hessian).reshape(-1, run)
    runs = jnp.argsort(-size.max(1))
    if not keep_runs:
        return jnp.argsort(-size.ravel()), runs
    return (runs[:, None] * run + jnp.argsort(-size[runs], axis=1)).ravel(), runs


def _feed_back(
    w: jax.Array,
    hessian: jax.Array,
    unit: jax.Array,
    nearest: Columns,
    scheme: Scheme,
    dtype: np.dtype,
    schedule: Schedule,
) -> Columns:
    rows, one_block = len(w), len(nearest.scaling.scales) == 1
    run = min(_RUN, rows) if one_block else int(scheme.block)  # type: ignore[arg-type]
    padded = -(-rows // run) * run
    hessian = resize(resize(hessian, 0, padded), 1, padded)
    hessian += jnp.diag(jnp.where(jnp.arange(padded) < rows, 0, np.float32(DAMPING)))
    order, runs = _order(hessian, run, keep_runs=not one_block)
    w = resize(w, 0, padded)[order]
    # With hessian = root.T @ root and root lower triangular, the loss is |root @ error|².
    # So row i's term involves only the rows up to i, and its own rounding can cancel theirs.
    root = jnp.linalg.cholesky(hessian[order[::-1]][:, order[::-1]])[::-1, ::-1].T
    tensor_scale = jax.tree.map(lambda x: x[0], nearest.scaling.tensor_scale)

    def coders(scaling: Scaling) -> tuple[Callable, Callable]:
        settings = scaling, (0,), scheme, dtype, schedule
        return encoder(*settings), decoder(*settings)

    def best_scaling(target: jax.Array, root: jax.Array) -> Scaling:
        n = from_float32(target)
        extent = block_extent(n, (0,), scheme, schedule)
        if len(target) <= _RUN:
            # The run is short enough to try GPTQ itself under each candidate scale. With the
            # candidates side by side, that takes one loop.
            tried = candidates(extent, tensor_scale, scheme)
            count, flat = len(tried.scales), jax.tree.map(jnp.ravel, tried)
            targets = jnp.tile(target, (1, count))
            errors = targets - _round_run(targets, root, *coders(flat))[1]
            losses = jnp.square(precise_matmul(root, errors / jnp.tile(unit, count)[None])).sum(0)
            best = jnp.where(losses >= 0, losses, np.inf).reshape(count, -1).argmin(0)
            return jax.tree.map(lambda x: jnp.take_along_axis(x, best[None], 0)[0], tried)

        def error(scaling: Scaling, _: bool) -> jax.Array:
            encode, decode = coders(scaling)
            errors = (target - decode(encode(n, NEAREST)).astype(jnp.float32)) / unit
            return precise_matmul(jnp.square(jnp.diagonal(root)), jnp.square(errors))

        return search(extent, tensor_scale, scheme, error, schedule)

    fixed = best_scaling(w, root) if one_block else None

    def step(errors: jax.Array, start: jax.Array) -> tuple[jax.Array, tuple[jax.Array, Scaling]]:
        band, original = (lax.dynamic_slice_in_dim(x, start, run) for x in (root, w))
        own = lax.dynamic_slice_in_dim(band, start, run, axis=1)
        shift = jax.scipy.linalg.solve_triangular(own, precise_matmul(band, errors), lower=True)
        target = original + shift
        scaling = fixed or best_scaling(target, own)
        codes, values = _round_run(target, own, *coders(scaling))
        errors = lax.dynamic_update_slice_in_dim(errors, original - values, start, axis=0)
        return errors, (codes, scaling._replace(tensor_scale=None))

    codes, per_run = scan(step, jnp.zeros_like(w), jnp.arange(0, padded, run))[1]
    back = slice(1) if one_block else jnp.argsort(runs)
    scaling = per_run.map_blocks(lambda x: x[back])
    codes = codes.astype(nearest.codes.dtype).reshape(w.shape)[jnp.argsort(order)[:rows]]
    return Columns(codes, scaling._replace(tensor_scale=nearest.scaling.tensor_scale))


def _round_run(
    target: jax.Array, root: jax.Array, encode: Callable, decode: Callable
) -> tuple[jax.Array, jax.Array]:
    """Rounds a run of rows, each compensating for those above it. Returns codes and values."""
    feedback = root / jnp.diagonal(root)[:, None]

    def step(errors: jax.Array, i: jax.Array) -> tuple:
        codes = encode(from_float32(target[i] + precise_matmul(feedback[i], errors)[None]), NEAREST)
        values = decode(codes).astype(jnp.float32)[0]
        return errors.at[i].set(target[i] - values), (codes[0], values)

    return scan(step, jnp.zeros_like(target), jnp.arange(len(target)))[1]
