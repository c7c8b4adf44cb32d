"""Trains an unchanged model with quantized products, while its parameters stay float."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxlowp._checks import prefix_errors
from jaxlowp._frameworks import nnx
from jaxlowp._frameworks.recognize import is_model
from jaxlowp._jax.calls import equations
from jaxlowp._warnings import warn
from jaxlowp.program.sites import is_transposed
from jaxlowp.program.tracing import Invocation, Traced
from jaxlowp.quant.array import is_quantized
from jaxlowp.quant.blocks import check_axes
from jaxlowp.quant.paths import first_matches, is_float_array, named_leaves
from jaxlowp.quant.recipe import Recipe, get_recipe, warn_of_shared_scales
from jaxlowp.transform.core.notes import warn_of_opaque_calls
from jaxlowp.transform.core.wrapper import transformed
from jaxlowp.transform.weights.api import (
    Prepared,
    explainable,
    obstacles,
    run_packed,
    warn_of_floats,
)
from jaxlowp.transform.weights.box import Weight
from jaxlowp.transform.weights.usage import Usage, matrices_of, survey
from jaxlowp.transform.weights.writes import updated_from

RecipeRules = Recipe | str | Mapping[str, Recipe | str | None]


def quantization_aware(fn: Callable, rules: RecipeRules) -> Callable:
    """Makes `fn(params, ...)` compute with quantized products, while `params` stay float.

    The weight is the operand that comes from `params`, on whichever side. Gradients pass straight
    through. With the same schemes, `quantize_model` and `quantized` compute what this computes.
    NaN or infinity spoils its block, so a loss scaler sees it; zeros stay zeros. A matrix that a
    rule matches and that stays float gets a warning. A part under `full_precision` is left alone.
    With quantized gradients, a second derivative is an error.

    Args:
        fn: A function that JAX can trace. Leaves that are no arrays pass through. If it is an NNX
            or Equinox model, `params` are its own.
        rules: A `Recipe` or a preset's name, as in `quantized_dot_general`; or a dict from a
            regular expression, searched in each path of `params`, to one of those or None. One
            bare recipe gives a tied embedding at least `int8`, and leaves its activations float.

    Examples:
        >>> fn = lp.quantization_aware(lambda w, x: (x @ w).sum(), lp.Recipe(weights="mxfp4"))
        >>> loss, grads = jax.value_and_grad(fn)(jnp.array([[6.2], [0.3]]), jnp.ones(2))
        >>> float(loss), grads.tolist()
        (6.5, [[1.0], [1.0]])
    """
    recipes = _checked_recipes(rules)

    def prepare(call: Invocation) -> tuple[Prepared, dict[int, Usage]]:
        """Also returns the usage of each float matrix that a rule matches."""
        if not call.args:
            raise TypeError("The parameters must be the first positional argument.")
        traced = call.trace(is_quantized)
        matches = first_matches(recipes, named_leaves(call.args[0])[0])
        usage = survey(traced, matrices_of(call.args[0]))
        matched = {i: u for i, u in usage.items() if matches[i] and not is_quantized(u.leaf)}
        updated = traced.changed | (_returned_updated(traced) if _differentiates(traced) else set())
        weights = {i: Weight.of(i, x) for i, x in traced.inputs.items() if is_quantized(x)}
        for i, own in matched.items():
            recipe = matches[i] if isinstance(rules, Mapping) else _safe_recipe(matches[i], own)
            with prefix_errors(own.name):
                if weight := _trained_weight(i, own, recipe):
                    weights[i] = weight.replace(updated=i in updated)
        return Prepared(traced, weights), matched

    def run(call: Invocation) -> Any:
        (traced, weights), matched = prepare(_with_parameters_first(call))
        trained = {i: w for i, w in weights.items() if i in matched}
        result, notes = run_packed(traced, weights)
        warn_of_opaque_calls(notes, "quantization_aware", "their products are not quantized")
        floats = [u for i, u in matched.items() if i not in trained]
        warn_of_floats("quantization_aware", floats, bool(trained))
        wider = [i for i, w in trained.items() if w.recipe.activations or w.recipe.gradients]
        if stopped := obstacles(notes, {i: (matched[i].name, matched[i].leaf) for i in wider}):
            warn(
                f"The activations and gradients of these weights stay float: {stopped}. "
                "Give weights that are joined the same recipe."
            )
        if any(w.recipe.gradients for w in trained.values()) and _differentiates(traced):
            warn(
                "The function takes a gradient itself, and the recipe's scheme for gradients does "
                "not reach that one. Wrap the loss in quantization_aware, and differentiate that."
            )
        return result

    return explainable(transformed(fn, run), fn, lambda call: prepare(call)[0])


def _checked_recipes(rules: RecipeRules) -> dict[str, Recipe | None]:
    given = rules.values() if isinstance(rules, Mapping) else [rules]
    for recipe in {rule for rule in given if isinstance(rule, Recipe)}:
        warn_of_shared_scales(recipe)  # a preset is chosen for what it is
    if not isinstance(rules, Mapping):
        return {"": get_recipe(rules)}
    recipes = {}
    for text, rule in rules.items():
        with prefix_errors(f"Rule {text!r}"):
            recipes[text] = None if rule is None else get_recipe(rule)
    return recipes


def _with_parameters_first(call: Invocation) -> Invocation:
    nnx.check_pytree(call.fn)
    models = list(filter(is_model, jax.tree.leaves(call.fn, is_model)))
    if not any(is_float_array(x) and x.ndim >= 2 for x in jax.tree.leaves(models)):
        return call
    return Invocation((call.fn, *call.args), call.kwargs, operator.call)


def _safe_recipe(recipe: Recipe, usage: Usage) -> Recipe:
    """What a bare recipe means for one leaf, as a bare scheme does in `quantize_model`."""
    if not usage.is_tied_table:
        return recipe
    weights = recipe.weights and (usage.safe_scheme(recipe.weights.scheme), recipe.weights.rounding)
    return Recipe(weights, None, recipe.gradients, hadamard=recipe.hadamard)


def _trained_weight(position: int, usage: Usage, recipe: Recipe) -> Weight | None:
    weight = Weight.of(position, leaf := jnp.asarray(usage.leaf), recipe)
    if not recipe.weights:
        return weight if usage.uses else None
    if (axes := usage.choose_axis(recipe.weights.scheme)) is None:
        return None
    axis, shared = check_axes(axes, leaf.shape, recipe.weights.scheme)
    return weight.replace(pending=(axis, *shared))


def _differentiates(traced: Traced) -> bool:
    return any(map(is_transposed, equations([traced.jaxpr])))


def _returned_updated(traced: Traced) -> set[int]:
    """The leaves from which a result of their own shape is made elementwise, as by an optimizer."""
    indices = list(traced.inputs)
    return {indices[position] for own in updated_from(traced.jaxpr) for position in own}
