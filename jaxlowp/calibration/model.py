"""GPTQ for a whole model, from the inputs that its weights meet on sample batches."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import PyTreeDef

from jaxlowp._checks import check_batches, prefix_errors
from jaxlowp._display import progress_bar
from jaxlowp._types import Array, ArrayLike, Leaf, Tree
from jaxlowp._warnings import warn
from jaxlowp.calibration.capture import FlatProgram
from jaxlowp.calibration.moments import Moments, combined, observe
from jaxlowp.calibration.products import ProductUse, find_uses
from jaxlowp.calibration.segments import Plan, Run
from jaxlowp.calibration.weights import CalibratedWeight
from jaxlowp.ops.trees import quantize_leaves
from jaxlowp.quant.array import is_quantized
from jaxlowp.quant.blocks import check_axes, spans_matrix
from jaxlowp.quant.paths import Rules, match, named_leaves
from jaxlowp.transform.weights.api import warn_of_floats, warn_of_tied_tables
from jaxlowp.transform.weights.usage import Usage, choose, weight_usage


def quantize_calibrated(
    fn: Callable[[Tree, Tree], Tree],
    params: Tree,
    batches: Iterable[Tree],
    rules: Rules,
    *,
    masks: Iterable[ArrayLike] | None = None,
    share_tensor_scales: bool = False,
    progress: bool = True,
) -> Tree:
    """`quantize_model` with `gptq`, on the inputs that each weight meets in `fn(params, batch)`.

    Weights are followed through jit, remat, custom derivatives, casts, rearrangements, joins,
    scalar factors and `lax.scan`, and blocked along the axis that their product contracts. They are
    quantized in the order of use, each making up for the errors of those before it. A weight that
    cannot be followed is rounded to nearest, with a warning. Rows of inputs with NaN or infinity
    are left out, with a warning. In the weights, those and zero behave as in `quantize`.

    Besides the parameters and the result it holds, for all batches, two copies of the activations
    that are live at a product, and two `(K, K)` matrices for each weight that is in use.

    Args:
        fn: A function that JAX can trace. What follows the last selected weight is not run.
        params: Any pytree.
        batches: Sample inputs, each a pytree of arrays.
        rules: As in `quantize_model`, which selects the same leaves.
        masks: For each batch, an array such as `(batch, length)` that is zero for padding.
        share_tensor_scales: As in `quantize_tree`.
        progress: Whether to show a progress bar.

    Examples:
        >>> params, x = {"w": jnp.ones((64, 8))}, jax.random.normal(jax.random.key(0), (99, 64))
        >>> lp.quantize_calibrated(lambda p, x: x @ p["w"], params, [x], "nvfp4")
        {'w': QuantizedArray(float32[64, 8], nvfp4, axis=-2, 4.56 bits a value)}
    """
    batches = check_batches(batches)
    given = [None] * len(batches) if masks is None else list(map(jnp.asarray, masks))
    if len(given) != len(batches):
        raise ValueError(f"There are {len(batches)} batches, but {len(given)} masks.")
    samples = [Sample(batch, batch, mask) for batch, mask in zip(batches, given, strict=True)]
    calibrator = Calibrator(fn, share_tensor_scales, progress=progress)
    usage = weight_usage(fn, params, batches[0])
    result = calibrator(params, samples, rules, usage=usage).params
    warn_of_tied_tables(usage, named_leaves(result)[1])
    return result


T = TypeVar("T")


class Sample(NamedTuple, Generic[T]):
    """A pair of batches, runs or operands: from the float model, and from the quantized one.

    `gradients` has those that `observe` takes, by the names of the weights.
    """

    exact: T
    noisy: T
    mask: jax.Array | None = None
    gradients: Mapping[str, Array] = {}


class Calibrated(NamedTuple):
    """The quantized parameters, the largest input of each, and any samples for the next part."""

    params: Tree
    peaks: dict[str, float]
    outputs: list[Sample[Array]]


@dataclasses.dataclass
class Calibrator:
    """Calibrates the parts of a model that `fn` runs, and compiles once for all that are alike.

    With `returns_next_batch`, `fn` returns one array, which is the next part's batch. A call's
    `output_grams` are as in `CalibratedWeight`, by the names of the weights. Its `usage` selects
    the leaves as `quantize_model` does.
    """

    fn: Callable
    share_tensor_scales: bool
    returns_next_batch: bool = False
    progress: bool = False
    _plans: dict[Hashable, tuple[list[ProductUse], Plan]] = dataclasses.field(default_factory=dict)

    def __call__(
        self,
        params: Tree,
        samples: Sequence[Sample[Tree]],
        rules: Rules,
        prefix: str = "",
        output_grams: Mapping[str, np.ndarray] | None = None,
        usage: dict[int, Usage] | None = None,
    ) -> Calibrated:
        keys, leaves, structure = named_leaves(params)
        choices = matches = match(rules, keys, leaves, None)
        names = [prefix + key for key in keys]
        if usage is not None:
            choices = choose(rules, matches, usage)
            floats = [u for i, u in usage.items() if matches[i] and not choices[i]]
            warn_of_floats("quantize_calibrated", floats, any(choices))
        followed = {}
        for i, (choice, given) in enumerate(zip(choices, matches, strict=True)):
            if choice and given:
                with prefix_errors(names[i]):
                    shape = leaves[i].shape
                    axis, shared = check_axes(
                        choice.axis_for(names[i], shape), shape, choice.scheme
                    )
                is_mixed = choice.scheme.hadamard or (shared and given.axis is not None)
                if not (spans_matrix(choice.scheme) or is_mixed):
                    followed[i] = None if given.axis is None else axis
        uses, runs = self._trace(leaves, structure, samples, followed)
        found = {use.product.leaf: use.axis for use in uses}
        _warn(
            [names[i] for i, choice in enumerate(choices) if choice and i not in found],
            "Rounded to nearest: {}. Calibration needs blocks along one axis with no hadamard, and "
            "a product or convolution that contracts it with only casts and rearrangements on the "
            "way.",
        )
        choices = [c and c._replace(axis=found.get(i, c.axis)) for i, c in enumerate(choices)]
        sharing, grams = self.share_tensor_scales, output_grams or {}
        new = quantize_leaves(names, leaves, choices, "nearest_even", None, sharing)
        weights = {i: CalibratedWeight(leaves[i], new[i], grams.get(keys[i])) for i in found}
        with progress_bar("Calibrating", len(uses), self.progress) as advance:
            _calibrate(weights, uses, runs, keys, advance)
        for fault, message in _FAULTS.items():
            _warn([names[i] for i, weight in weights.items() if fault in weight.faults], message)
        continuing = runs if self.returns_next_batch else []
        return Calibrated(
            structure.unflatten([weights[i].q if i in weights else x for i, x in enumerate(new)]),
            {names[i]: weight.peak for i, weight in weights.items()},
            [Sample(a.advance()[0], b.advance()[0], mask) for a, b, mask, _ in continuing],
        )

    def _trace(
        self,
        leaves: list[Leaf],
        structure: PyTreeDef,
        samples: Sequence[Sample[Tree]],
        axes: dict[int, int | None],
    ) -> tuple[list[ProductUse], list[Sample[Run]]]:
        """The uses of the leaves in `axes`, and each sample with runs in place of its batches."""
        arrays = {
            i: jax.tree.map(jnp.asarray, x)
            for i, x in enumerate(leaves)
            if isinstance(x, jax.Array | np.ndarray) or is_quantized(x)
        }
        weights = {i: arrays.pop(i) for i in axes}
        shapes = {i: w.shape for i, w in weights.items()}
        given = {i: axis for i, axis in axes.items() if axis is not None}

        def call(weights: dict[int, jax.Array], rest: Tree) -> Tree:
            traced = weights | rest[0]
            params = structure.unflatten([traced.get(i, x) for i, x in enumerate(leaves)])
            result = self.fn(params, rest[1])
            return result if self.returns_next_batch else None

        uses, runs = None, []
        for exact, noisy, mask, gradients in samples:
            flat, layout = jax.tree.flatten((weights, arrays, exact))
            signature = structure, layout, *axes.items(), *map(jax.typeof, flat)
            if signature not in self._plans:
                program = FlatProgram(call, weights, (arrays, exact))
                own = find_uses(program.products, shapes, given)
                plan = program.plan([use.product for use in own], self.returns_next_batch)
                self._plans[signature] = own, plan
            own, plan = self._plans[signature]
            uses = own if uses is None else uses
            if own is not uses and [u.groups for u in own] != [u.groups for u in uses]:
                raise ValueError("fn must use its weights in the same order on every batch.")
            first, second = (Run(plan, (weights, (arrays, batch))) for batch in (exact, noisy))
            runs.append(Sample(first, second, mask, gradients))
        return uses or [], runs


_FAULTS = {
    "spoiled": "Rows with NaN, infinity or overflow were left out of the inputs of {}.",
    "unseen": "Rounded to nearest, in whole or in part, for want of any input: {}.",
    "unmasked": "The masks do not fit the inputs of {}, so padding counts there.",
}


def _warn(names: list[str], message: str) -> None:
    if names:
        warn(message.format(", ".join(n or "params" for n in names)))


def _calibrate(
    weights: dict[int, CalibratedWeight],
    uses: list[ProductUse],
    runs: list[Sample[Run]],
    names: list[str],
    advance: Callable,
) -> None:
    """Quantizes the weights in the order of their uses.

    Of each pair of runs, the first keeps the float weights and the second gets the new ones.
    """
    last_of_group = {group: n for n, use in enumerate(uses) for group in use.groups}
    last_of_leaf = {use.product.leaf: n for n, use in enumerate(uses)}
    sums: dict[tuple[int, bytes], Moments] = {}
    before: Any = None
    for n, use in enumerate(uses):
        weight, groups = weights[use.product.leaf], use.groups
        name = names[use.product.leaf]
        operands = [(a.advance(), b.advance(), mask, given.get(name)) for a, b, mask, given in runs]
        # Siblings, such as the query, key and value, read the same inputs unless gradients differ.
        reading = use.inputs, use.view.windows, list(map(id, jax.tree.leaves(operands)))
        if before is None or before[0] != reading:
            seen = (observe(use, *sample) for sample in operands)
            before = reading, functools.reduce(_combined_lists, seen), operands
        for group, moments in zip(groups, before[1], strict=True):
            sums[group] = combined(sums[group], moments) if group in sums else moments
        # A shared weight stays in floats until all its inputs are known.
        values = {
            group: weight.improve(columns, sums.pop(group))
            for group, columns in dict(zip(groups, use.columns, strict=True)).items()
            if last_of_group[group] == n
        }
        if set(values) == set(groups):
            operand = use.weight.undo([values[g] for g in groups], use.view.coordinates[0].shape)
            for run in runs:
                run.noisy.replace_weight(operand)
        if last_of_leaf[use.product.leaf] == n:
            weight.finish()
        advance()


def _combined_lists(a: list[Moments], b: list[Moments]) -> list[Moments]:
    return jax.block_until_ready(list(map(combined, a, b)))  # or the batches' sums would pile up
