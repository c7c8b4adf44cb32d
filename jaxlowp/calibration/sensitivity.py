"""What quantizing does to a function's output, and which leaves do it."""

import dataclasses
import math
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlowp._checks import check_batches, prefix_errors
from jaxlowp._display import Table, Tabular, grouped
from jaxlowp._jax.compat import outermost_jit
from jaxlowp._types import Tree
from jaxlowp.calibration.activations import with_switches
from jaxlowp.calibration.squared_gradients import (
    Arrays,
    Model,
    as_model,
    squared_error,
    squared_gradients,
)
from jaxlowp.codec.number import MAX_FIELD, SIGN, binades, bits_of, exponent_field, float_of
from jaxlowp.ops.hosts import gather_to_host
from jaxlowp.ops.quantize import dequantize, quantize
from jaxlowp.quant.array import is_quantized
from jaxlowp.quant.paths import Choice, Rules, match, named_leaves
from jaxlowp.quant.recipe import Recipe
from jaxlowp.transform.weights.api import ActivationRules, activation_recipes
from jaxlowp.transform.weights.usage import Usage, choose, weight_usage

_MEASURED = 12  # of the leaves with the worst estimates, each by a forward pass
_SHOWN = 10


@dataclasses.dataclass(frozen=True, repr=False)
class Sensitivity(Tabular):
    """What `sensitivity` returns. It prints as a table of the worst leaves.

    Attributes:
        error: The relative error of the output with all leaves quantized.
        rows: A dict for each of those leaves, worst first, with its `path`, `scheme`, `axis` and
            `uses`, the `error` with it alone quantized, and whether that is `measured`.
        left_out: A dict with the `path` and `reason` of each matrix that a rule matches, and that
            stays as it is. Biases and norms are not listed.
    """

    error: float
    rows: list[dict[str, Any]]
    left_out: list[dict[str, str]]

    def table(self) -> Table:
        lines = [
            [
                *(row["path"] or "params", row["scheme"], ", ".join(row["uses"])),
                f"{row['error']:.3g}" if row["measured"] else f"about {row['error']:.2g}",
            ]
            for row in self.rows[:_SHOWN]
        ]
        notes = [f"{len(self.rows) - _SHOWN} more are in rows."] if self.rows[_SHOWN:] else []
        notes += grouped("Left out", ((row["path"], row["reason"]) for row in self.left_out))
        title = f"Relative error of the output: {self.error:.3g} with all these quantized"
        return Table(title, ["leaf", "scheme", "uses", "error alone"], lines, 3, notes)


def sensitivity(
    fn: Callable[[Tree, Tree], Tree],
    params: Tree,
    batches: Iterable[Tree],
    rules: Rules,
    *,
    activations: ActivationRules = None,
) -> Sensitivity:
    """Says what quantizing by `rules` does to `fn(params, batch)`, and which leaves do it.

    An error is the norm of the change over that of the output, across all float results and
    batches. The total is measured, by running `fn`. So is each leaf's own, if there are up to 12.
    With more, `fn` must be differentiable: the estimate of `choose_schemes` then ranks them, and
    the worst 12 are measured. So are those that a gradient can misjudge: a table that is looked up,
    a leaf with any use besides products, and one whose gradient is zero or not finite.

    If quantizing gives NaN or infinity, the error is infinite. A float output that already holds
    those, or that is all zero, is refused.

    Args:
        fn: For a measure that follows the KL divergence of a classifier or language model, let it
            return `jnp.exp(jax.nn.log_softmax(logits) / 2)`.
        params: Any pytree. A stack of layers is one leaf.
        batches: Sample inputs.
        rules: As in `quantize_model`, which would choose the same leaves and axes.
        activations: As in `quantized`. A leaf's error then includes that of the activations that
            it multiplies, and every leaf is measured.

    Examples:
        >>> w = jax.random.normal(jax.random.key(0), (64, 64))
        >>> fn = lambda p, x: x @ p["a"] + 9 * x @ p["b"].T
        >>> report = lp.sensitivity(fn, {"a": w, "b": w}, [w], "mxfp4")
        >>> [(row["path"], round(row["error"], 2)) for row in report.rows]
        [('b', 0.08), ('a', 0.01)]
    """
    batches, (names, leaves, structure) = check_batches(batches), named_leaves(params)
    matches = match(rules, names, leaves, None)
    found = {i: u for i, u in weight_usage(fn, params, batches[0]).items() if matches[i]}
    choices = {i: c for i, c in enumerate(choose(rules, matches, found)) if c}
    if not choices:
        raise ValueError(
            "No float leaf of params that a rule selects reaches a product, convolution or lookup."
        )
    switches = {}  # for each leaf, the index of the flag that follows the leaves
    if activations:
        recipes = activation_recipes(activations)({i: names[i] for i in choices}, lambda: found)
        fn = with_switches(fn, {i: _rotating(recipes[i], c) for i, c in choices.items()})
        switches = {i: len(leaves) + n for n, i in enumerate(choices)}
        leaves, structure = jax.tree.flatten(
            (params, dict.fromkeys(choices, np.False_)), is_quantized
        )
    model, alone = as_model(fn, leaves, structure, [*choices, *switches.values()]), {}
    for i, choice in choices.items():
        with prefix_errors(names[i]):
            alone[i] = {i: _round_trip(model.weights[i], choice)}
        alone[i] |= {switches[i]: jnp.asarray(True)} if switches else {}
    is_estimated = len(choices) > _MEASURED and not activations
    estimates = _estimates(model, batches, choices) if is_estimated else {}
    trusted = [i for i, size in estimates.items() if 0 < size < math.inf and _is_plain(found[i])]
    worst = sorted(trusted, key=estimates.__getitem__)[-_MEASURED:]
    measured = [i for i in choices if i in worst or i not in trusted]
    together = {i: x for own in alone.values() for i, x in own.items()}
    norm, total, *sizes = _norms(model, batches, [together, *(alone[i] for i in measured)])
    changes = estimates | dict(zip(measured, sizes, strict=True))
    rows: list[dict[str, Any]] = [
        {
            "path": names[i],
            "scheme": scheme.name,
            "axis": axis,
            "uses": _uses(found[i]),
            "error": changes[i] / norm,
            "measured": i in measured,
        }
        for i, (scheme, axis) in choices.items()
    ]
    reasons = {names[i]: u.why_float for i, u in found.items() if i not in choices}
    left_out = [{"path": path, "reason": why} for path, why in reasons.items() if why]
    return Sensitivity(total / norm, sorted(rows, key=lambda row: -row["error"]), left_out)


def _rotating(recipe: Recipe, choice: Choice) -> Recipe:
    """Activations are quantized after their weight's Hadamard transform."""
    if not recipe.activations or recipe.activations.scheme.hadamard or not choice.scheme.hadamard:
        return recipe
    scheme = dataclasses.replace(recipe.activations.scheme, hadamard=choice.scheme.hadamard)
    return Recipe(activations=(scheme, recipe.activations.rounding))


def _uses(usage: Usage) -> list[str]:
    return [*usage.kinds, "other"] if usage.fallbacks else usage.kinds


def _is_plain(usage: Usage) -> bool:
    return not {"lookup", "other"} & set(_uses(usage))


def _round_trip(w: jax.Array, choice: Choice) -> jax.Array:
    """Placed as the weight is, so that one compiled program takes either."""
    rounded = dequantize(quantize(w, choice.scheme, axis=choice.axis))  # type: ignore[arg-type]
    return jax.device_put(rounded, w.sharding) if w.committed else rounded


def _estimates(model: Model, batches: list[Tree], choices: dict[int, Choice]) -> dict[int, float]:
    """The norm of the outputs' change with each leaf alone quantized."""
    return {
        i: math.sqrt(gather_to_host(squared_error(model.weights[i], squares, *choices[i])))
        for i, squares in squared_gradients(model, batches).items()
    }


def _norms(model: Model, batches: list[Tree], variants: list[Arrays]) -> list[float]:
    """The norm of the outputs, then that of their change with each set of weights swapped in."""
    run, squares = outermost_jit(model.outputs), np.zeros(1 + len(variants))
    for n, batch in enumerate(batches):
        exact = run(model.weights, model.others, batch)
        squares[0] += _sum_of_squares(exact, jax.tree.map(jnp.zeros_like, exact))
        if squares[0] == math.inf:
            raise ValueError(f"The output for batch {n} holds NaN or infinity before quantizing.")
        for i, weights in enumerate(variants, 1):
            squares[i] += _sum_of_squares(run(model.weights | weights, model.others, batch), exact)
    if not squares[0]:
        raise ValueError("The output is all zero, so it has no relative error.")
    return np.sqrt(squares).tolist()


def _sum_of_squares(outputs: list[jax.Array], exact: list[jax.Array]) -> float:
    """Of the differences. It is infinite if any of them is NaN."""
    parts = jax.tree.map(lambda x: float(gather_to_host(x)), _scaled_squares(outputs, exact))
    total = sum(unit**2 * squares for unit, squares in parts)
    return math.inf if math.isnan(total) else total


@jax.jit
def _scaled_squares(outputs: list[jax.Array], exact: list[jax.Array]) -> list[tuple]:
    """Each difference is measured in a unit of its own, so that squares stay within float32."""

    def scaled(x: jax.Array) -> tuple[jax.Array, jax.Array]:
        field = exponent_field((bits_of(x) & ~SIGN).max(initial=0))
        unit = float_of(binades(jnp.clip(field, 1, MAX_FIELD - 1)))
        return unit, jnp.square(x / unit).sum()

    return [scaled(y - x) for y, x in zip(outputs, exact, strict=True)]
