"""GPTQ for a whole model, from the inputs that its weights meet on sample batches."""

import functools
import math
import os
import warnings
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxlowp._checks import blame
from jaxlowp._display import progress_bar
from jaxlowp.quant import gptq
from jaxlowp.quant.array import QuantizedArray, is_quantized
from jaxlowp.quant.blocks import spans_matrix
from jaxlowp.quant.paths import Choice, Rules, match, named_leaves
from jaxlowp.quant.quantize import quantize
from jaxlowp.quant.tracing import Product, Program


class Use(NamedTuple):
    """A product that contracts a whole axis of a weight.

    Attributes:
        product: Where it happens.
        axis: The weight's contracted axis, from the end.
        columns: For each independent matrix product in it, the weight's lines along that axis.
        orders: The transposes that make the weight's operand and the other `(products, K, rest)`.
    """

    product: Product
    axis: int
    columns: np.ndarray
    orders: tuple[tuple[int, ...], tuple[int, ...]]

    @property
    def keys(self) -> list[tuple[int, bytes]]:
        return [(self.product.leaf, columns.tobytes()) for columns in self.columns]


def quantize_calibrated(
    fn: Callable[[Any, Any], Any],
    params: Any,
    batches: Iterable[Any],
    rules: Rules,
    *,
    progress: bool = True,
) -> Any:
    """`quantize_tree` with `gptq`, on the inputs that each weight meets in `fn(params, batch)`.

    Weights are followed through jit, remat, custom derivatives, casts, transposes, reshapes, slices
    and `lax.scan`, and blocked along the axis that their product contracts. They are quantized in
    the order of use, each making up for the errors of those before it. A weight that cannot be
    followed is rounded to nearest, with a warning. NaN, infinity and zero behave as in `gptq`.

    Besides the parameters and the result it holds, for all batches, two copies of the activations
    that are live at a product, and two `(K, K)` matrices for each weight that is in use.

    Args:
        fn: A function that JAX can trace. What follows the last selected weight is not run.
        params: Any pytree.
        batches: Sample inputs, each a pytree of arrays.
        rules: As in `quantize_tree`.
        progress: Whether to show a progress bar.

    Example:
        >>> params, x = {"w": jnp.ones((64, 8))}, jax.random.normal(jax.random.key(0), (99, 64))
        >>> lp.quantize_calibrated(lambda p, x: x @ p["w"], params, [x], "nvfp4")
        {'w': QuantizedArray(float32[64, 8], nvfp4, axis=-2, 4.56 bits a value)}
    """
    names, leaves, structure = named_leaves(params)
    choices = {i: c for i, c in enumerate(match(rules, names, leaves, None)) if c is not None}
    if not (batches := list(batches)):
        raise ValueError("batches is empty, and calibration needs at least one.")
    uses, start_runs = _trace(fn, leaves, structure, batches, choices)

    axes = {use.product.leaf: use.axis for use in uses}
    results = list(leaves)
    for i, choice in choices.items():
        with blame(names[i]):
            results[i] = quantize(
                leaves[i], choice.scheme, axis=axes.get(i, choice.axis_for(names[i]))
            )
    if lost := [names[i] for i in choices if i not in axes]:
        warnings.warn(
            f"Rounded to nearest: {', '.join(lost)}. Calibration needs blocks along one axis, and "
            "a matrix product that contracts it with only casts and rearrangements on the way.",
            stacklevel=2,
        )

    exact, quantized = start_runs(), start_runs()
    weights = {i: _Weight(leaves[i], results[i]) for i in axes}
    last_use = {key: n for n, use in enumerate(uses) for key in use.keys}
    last_of_leaf = {use.product.leaf: n for n, use in enumerate(uses)}
    sums: dict[tuple[int, bytes], jax.Array] = {}
    with progress_bar("Calibrating", len(uses), progress) as advance:
        for n, use in enumerate(uses):
            leaf = use.product.leaf
            for run, noisy_run in zip(exact, quantized, strict=True):
                moments = _moments(
                    next(run),
                    next(noisy_run),
                    use.orders[1],
                    len(use.columns),
                    leaves[leaf].shape[use.axis],
                )
                for key, moment in zip(use.keys, moments, strict=True):
                    sums[key] = sums[key] + moment if key in sums else moment
            # A shared weight stays in floats until all its inputs are known.
            values = {
                key: weights[leaf].improve(columns, sums.pop(key))
                for key, columns in dict(zip(use.keys, use.columns, strict=True)).items()
                if last_use[key] == n
            }
            operand = (
                _operand([values[key] for key in use.keys], use)
                if len(values) == len(set(use.keys))
                else None
            )
            for run, noisy_run in zip(exact, quantized, strict=True):
                run.send(None)
                noisy_run.send(None if os.environ.get("NOSEQ") else operand)
            if last_of_leaf[leaf] == n:
                results[leaf] = weights.pop(leaf).result()
            advance()
    return structure.unflatten(results)


def _trace(
    fn: Callable, leaves: list[Any], structure: Any, batches: list[Any], choices: dict[int, Choice]
) -> tuple[list[Use], Callable[[], list[Any]]]:
    """The uses of the chosen weights, and a function that starts a run on each batch."""
    followed = [
        i for i, choice in choices.items() if leaves[i].size and not spans_matrix(choice.scheme)
    ]
    is_traced = [isinstance(x, jax.Array | np.ndarray) or is_quantized(x) for x in leaves]
    # Only followed weights have to be numbered arguments; the rest travel with the batch.
    weights = [jnp.asarray(x) if i in followed else np.int32(0) for i, x in enumerate(leaves)]
    others = jax.tree.map(
        jnp.asarray, {i: x for i, x in enumerate(leaves) if is_traced[i] and i not in followed}
    )
    runners, starts, all_uses = {}, [], []
    for batch in batches:
        flat, layout = jax.tree.flatten((others, batch))
        arguments = weights + flat
        signature = layout, tuple(map(jax.typeof, flat))

        def flat_fn(*args: Any, layout: Any = layout) -> Any:
            given, batch = layout.unflatten(args[len(leaves) :])
            new = [args[i] if i in followed else given.get(i, x) for i, x in enumerate(leaves)]
            fn(structure.unflatten(new), batch)

        if signature not in runners:
            program = Program(flat_fn, arguments, followed)
            all_uses.append(uses := _uses(program.products, leaves, choices))
            if [use.keys for use in uses] != [use.keys for use in all_uses[0]]:
                raise ValueError("fn must use its weights in the same order on every batch.")
            runners[signature] = program.runner([use.product for use in uses])
        starts.append(functools.partial(runners[signature], arguments))
    return all_uses[0], lambda: [start() for start in starts]


def _uses(products: list[Product], leaves: list[Any], choices: dict[int, Choice]) -> list[Use]:
    """A weight's axis is its rule's, or else that of its first product. Others are ignored."""
    axes = {i: c.axis % leaves[i].ndim for i, c in choices.items() if c.axis is not None}
    uses = []
    for product in products:
        shape = leaves[product.leaf].shape
        for axis in [axes[product.leaf]] if product.leaf in axes else range(len(shape))[::-1]:
            if (use := _use(product, shape, axis)) is not None:
                axes[product.leaf] = axis
                uses.append(use)
                break
    return uses


def _use(product: Product, shape: tuple[int, ...], axis: int) -> Use | None:
    """The product as a use of the weight along `axis`, if that is what it contracts."""
    (summed, batch), side = product.dimensions, product.side
    along = product.coordinates[axis]
    if not along.size:
        return None
    # Contracted dimensions that belong to other axes, such as heads, count as separate products.
    inner = [n for n, d in enumerate(summed[side]) if along.shape[d] == 1 or _stride(along, d)]
    inner.sort(key=lambda n: -_stride(along, summed[side][n]))
    outer = [n for n in range(len(summed[side])) if n not in inner]
    orders = [(*batch[s], *(summed[s][n] for n in outer + inner)) for s in (side, 1 - side)]
    count = math.prod(along.shape[d] for d in orders[0][: len(orders[0]) - len(inner)])
    if math.prod(along.shape[summed[side][n]] for n in inner) != shape[axis] or shape[axis] == 1:
        return None

    grids = [_arrange(x, orders[0], count, shape[axis]) for x in product.coordinates]
    if (grids.pop(axis) != np.arange(shape[axis])[:, None]).any():
        return None
    if any((grid != grid[:, :1]).any() for grid in grids):
        return None
    columns = np.ravel_multi_index([grid[:, 0] for grid in grids], np.delete(shape, axis))
    return Use(product, axis - len(shape), columns, (orders[0], orders[1]))


def _stride(x: np.ndarray, dimension: int) -> int:
    """How much the coordinates grow with the first step along a dimension."""
    second = tuple(min(int(d == dimension), n - 1) for d, n in enumerate(x.shape))
    return int(x[second] - x[(0,) * x.ndim])


def _full_order(first: tuple[int, ...], ndim: int) -> tuple[int, ...]:
    return (*first, *(d for d in range(ndim) if d not in first))


def _arrange(x: Any, first: tuple[int, ...], count: int, size: int) -> Any:
    return x.transpose(_full_order(first, x.ndim)).reshape(count, size, x.size // (count * size))


def _operand(matrices: list[jax.Array], use: Use) -> jax.Array:
    """Undoes `_arrange` for the weight's operand."""
    shape = use.product.coordinates[0].shape
    order = _full_order(use.orders[0], len(shape))
    return jnp.stack(matrices).reshape([shape[d] for d in order]).transpose(np.argsort(order))


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _moments(exact: Any, noisy: Any, order: tuple[int, ...], count: int, size: int) -> list[Any]:
    """The Gram matrix of the quantized model's inputs, and their product with their own error."""
    exact, noisy = (_arrange(x.astype(jnp.float32), order, count, size) for x in (exact, noisy))
    return list(jnp.stack([gptq.dot(noisy, x.mT) for x in (noisy, exact - noisy)], 1))


@jax.jit
def _target(w: jax.Array, moments: jax.Array) -> jax.Array:
    """The weights that best give the float model's outputs from the quantized model's inputs."""
    hessian, mean = gptq.damped(moments[0])
    factor = jax.scipy.linalg.cho_factor(hessian)
    shift = jax.scipy.linalg.cho_solve(factor, gptq.dot(moments[1] / mean, w))
    return w + float(os.environ.get("ALPHA", 1)) * jnp.where(jnp.isfinite(shift).all(0), shift, 0)


class _Weight:
    """A weight whose lines along its axis are improved a group at a time."""

    def __init__(self, w: Any, nearest: QuantizedArray) -> None:
        self.w, self.nearest = w, nearest

    @functools.cached_property
    def columns(self) -> gptq.Columns:
        return jax.tree.map(np.array, gptq.to_columns(self.nearest))

    def improve(self, ids: np.ndarray, moments: jax.Array) -> jax.Array:
        q = self.nearest
        lines = np.unravel_index(ids, np.delete(q.shape, q.axis))
        w = np.moveaxis(np.asarray(self.w), q.axis, -1)[lines].T.astype(np.float32)
        nearest = jax.tree.map(lambda leaf: leaf[:, ids], self.columns)
        better, values = gptq.improve(_target(w, moments), moments[0], nearest, q.scheme, q.dtype)
        for whole, part in zip(jax.tree.leaves(self.columns), jax.tree.leaves(better), strict=True):
            whole[:, ids] = part
        return values

    def result(self) -> QuantizedArray:
        return gptq.from_columns(self.columns, self.nearest)
