"""GPTQ for a whole model, from the inputs that its weights meet on sample batches."""

import functools
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlowp._checks import blame
from jaxlowp._display import progress_bar
from jaxlowp.calibration import gptq
from jaxlowp.calibration.uses import Arrangement, Use, find_uses
from jaxlowp.ops.meshes import gathered, spread
from jaxlowp.ops.quantize import quantize
from jaxlowp.quant.array import QuantizedArray, is_quantized
from jaxlowp.quant.blocks import check_axis, spans_matrix
from jaxlowp.quant.paths import Rules, match, named_leaves
from jaxlowp.transform.program import Program, Run

# How much of the error in its inputs a weight makes up for. All of it overfits the samples.
_CORRECTION = 0.5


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

    Examples:
        >>> params, x = {"w": jnp.ones((64, 8))}, jax.random.normal(jax.random.key(0), (99, 64))
        >>> lp.quantize_calibrated(lambda p, x: x @ p["w"], params, [x], "nvfp4")
        {'w': QuantizedArray(float32[64, 8], nvfp4, axis=-2, 4.56 bits a value)}
    """
    names, leaves, structure = named_leaves(params)
    choices = {i: c for i, c in enumerate(match(rules, names, leaves, None)) if c is not None}
    if not (batches := list(batches)):
        raise ValueError("batches is empty, and calibration needs at least one.")
    axes = {}
    for i, choice in choices.items():
        with blame(names[i]):
            axes[i] = check_axis(
                choice.axis_for(names[i], leaves[i].shape), leaves[i].shape, choice.scheme
            )
    followed = {
        i: None if choice.axis is None else axes[i]
        for i, choice in choices.items()
        if not spans_matrix(choice.scheme)
    }
    uses, runs = _trace(fn, leaves, structure, batches, followed)
    found = {use.product.leaf: use.axis for use in uses}
    if lost := [names[i] for i in choices if i not in found]:
        warnings.warn(
            f"Rounded to nearest: {', '.join(lost)}. Calibration needs blocks along one axis, and "
            "a matrix product that contracts it with only casts and rearrangements on the way.",
            stacklevel=2,
        )
    weights = {
        i: _Weight(leaves[i], quantize(leaves[i], choice.scheme, axis=found.get(i, axes[i])))
        for i, choice in choices.items()
    }
    with progress_bar("Calibrating", len(uses), progress) as advance:
        _calibrate(weights, uses, runs, advance)
    return structure.unflatten([weights[i].q if i in weights else x for i, x in enumerate(leaves)])


def _trace(
    fn: Callable, leaves: list[Any], structure: Any, batches: list[Any], axes: dict[int, int | None]
) -> tuple[list[Use], list[tuple[Run, Run]]]:
    """The uses of the leaves in `axes`, and two runs for each batch."""
    arrays = {
        i: jax.tree.map(jnp.asarray, x)
        for i, x in enumerate(leaves)
        if isinstance(x, jax.Array | np.ndarray) or is_quantized(x)
    }
    weights = {i: arrays.pop(i) for i in axes}
    shapes = {i: w.shape for i, w in weights.items()}
    given = {i: axis for i, axis in axes.items() if axis is not None}

    def call(weights: dict[int, Any], rest: Any) -> None:
        traced = weights | rest[0]
        fn(structure.unflatten([traced.get(i, x) for i, x in enumerate(leaves)]), rest[1])

    plans, uses, runs = {}, None, []
    for batch in batches:
        flat, layout = jax.tree.flatten(batch)
        if (signature := (layout, *map(jax.typeof, flat))) not in plans:
            program = Program(call, weights, (arrays, batch))
            own = find_uses(program.products, shapes, given)
            uses = own if uses is None else uses
            if [use.groups for use in own] != [use.groups for use in uses]:
                raise ValueError("fn must use its weights in the same order on every batch.")
            plans[signature] = program.plan([use.product for use in own])
        plan, arguments = plans[signature], (weights, (arrays, batch))
        runs.append((Run(plan, arguments), Run(plan, arguments)))
    return uses or [], runs


def _calibrate(
    weights: dict[int, "_Weight"], uses: list[Use], runs: list[tuple[Run, Run]], advance: Callable
) -> None:
    """Of each pair of runs, the first keeps the float weights and the second gets the new ones."""
    last_of_group = {group: n for n, use in enumerate(uses) for group in use.groups}
    last_of_leaf = {use.product.leaf: n for n, use in enumerate(uses)}
    sums: dict[tuple[int, bytes], jax.Array] = {}
    for n, use in enumerate(uses):
        weight, groups = weights[use.product.leaf], use.groups
        for exact, noisy in runs:
            moments = _moments(exact.advance(), noisy.advance(), use.inputs)
            for group, moment in zip(groups, moments, strict=True):
                sums[group] = sums[group] + moment if group in sums else moment
        # A shared weight stays in floats until all its inputs are known.
        values = {
            group: weight.improve(columns, sums.pop(group))
            for group, columns in dict(zip(groups, use.columns, strict=True)).items()
            if last_of_group[group] == n
        }
        if set(values) == set(groups):
            operand = use.weight.undo([values[g] for g in groups], use.product.coordinates[0].shape)
            for _, noisy in runs:
                noisy.replace_weight(operand)
        if last_of_leaf[use.product.leaf] == n:
            weight.finish()
        advance()


@functools.partial(jax.jit, static_argnums=2)
def _moments(exact: jax.Array, noisy: jax.Array, arrangement: Arrangement) -> list[jax.Array]:
    """The Gram matrix of the quantized model's inputs, and their product with their own error."""
    exact, noisy = (arrangement.apply(x.astype(jnp.float32)) for x in (exact, noisy))
    return list(jnp.stack([gptq.dot(noisy, x.mT) for x in (noisy, exact - noisy)], 1))


@jax.jit
def _target(w: jax.Array, moments: jax.Array) -> jax.Array:
    """Moves weights toward those that best give the float outputs from the quantized inputs."""
    hessian, mean = gptq.damped(moments[0])
    factor = jax.scipy.linalg.cho_factor(hessian)
    shift = jax.scipy.linalg.cho_solve(factor, gptq.dot(moments[1] / mean, w))
    return w + _CORRECTION * jnp.where(jnp.isfinite(shift).all(0), shift, 0)


class _Weight:
    """A weight that starts rounded to nearest, and whose lines improve a group at a time."""

    def __init__(self, w: Any, q: QuantizedArray) -> None:
        self.w, self.q = w, q

    @functools.cached_property
    def columns(self) -> gptq.Columns:
        return jax.tree.map(lambda leaf: gathered(leaf).copy(), gptq.to_columns(self.q))

    def improve(self, ids: np.ndarray, moments: jax.Array) -> jax.Array:
        q = self.q
        lines = np.unravel_index(ids, np.delete(q.shape, q.axis))
        w = np.moveaxis(gathered(self.w), q.axis, -1)[lines].T.astype(np.float32)
        nearest = jax.tree.map(lambda leaf: leaf[:, ids], self.columns)
        better, values = gptq.improve(_target(w, moments), moments[0], nearest, q.scheme, q.dtype)
        for whole, part in zip(jax.tree.leaves(self.columns), jax.tree.leaves(better), strict=True):
            whole[:, ids] = gathered(part)
        return values

    def finish(self) -> None:
        def as_before(new: jax.Array, old: jax.Array) -> jax.Array:
            return spread(gathered(new), old.sharding) if old.committed else new

        self.q = jax.tree.map(as_before, gptq.from_columns(self.columns, self.q), self.q)
        del self.columns
