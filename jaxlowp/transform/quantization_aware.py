"""Trains an unchanged model with quantized products, while its parameters stay float."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax

from jaxlowp._checks import prefix_errors
from jaxlowp._jax.calls import equations
from jaxlowp._jax.jaxprs import is_backward
from jaxlowp._types import Tree
from jaxlowp.ops.products.forward import quantize_operand
from jaxlowp.quant.array import is_quantized
from jaxlowp.quant.paths import first_matches, named_leaves
from jaxlowp.quant.recipe import Recipe, get_recipe, warn_of_shared_scales
from jaxlowp.transform.enclosing import guard_module_state
from jaxlowp.transform.models import quantized_inputs, run_packed, warn_of_floats
from jaxlowp.transform.notes import Note, by_reason, warn_of_opaque_calls
from jaxlowp.transform.survey import Usage, choose_axis, matrices, survey, usages
from jaxlowp.transform.tracing import trace
from jaxlowp.transform.weights import Weight


def quantization_aware(
    fn: Callable, rules: Recipe | str | Mapping[str, Recipe | str | None]
) -> Callable:
    """Makes `fn(params, ...)` compute with quantized products, while `params` stay float.

    The weight is the operand that comes from `params`, on whichever side. Gradients pass straight
    through. With the same schemes, `quantize_model` and `quantized` compute what this computes.
    NaN or infinity spoils its block, so a loss scaler sees it; zeros stay zeros. A matrix that a
    rule matches and that stays float gets a warning. With quantized gradients, a second derivative
    is an error.

    Args:
        fn: A function that JAX can trace. Leaves that are no arrays pass through.
        rules: A `Recipe` or a preset's name, as in `quantized_dot_general`; or a dict from a
            regular expression, searched in each path of `params`, to one of those or None.

    Examples:
        >>> fn = lp.quantization_aware(lambda w, x: (x @ w).sum(), lp.Recipe(weights="mxfp4"))
        >>> loss, grads = jax.value_and_grad(fn)(jnp.array([[6.2], [0.3]]), jnp.ones(2))
        >>> float(loss), grads.tolist()
        (6.5, [[1.0], [1.0]])
    """
    listed = rules if isinstance(rules, Mapping) else {"": get_recipe(rules)}
    recipes = {}
    for text, rule in listed.items():
        with prefix_errors(f"Rule {text!r}"):
            recipes[text] = None if rule is None else get_recipe(rule)
    for recipe in set(filter(None, recipes.values())):
        warn_of_shared_scales(recipe)

    def run(params: Tree, *args: Any, **kwargs: Any) -> Any:
        names, leaves, _ = named_leaves(params)
        positions, matches = matrices(leaves), first_matches(recipes, names)
        chosen = {i: matches[i] for i in positions if matches[i]}
        traced = trace(fn, (params, *args), kwargs, is_quantized)
        matched = usages(survey(traced, positions), chosen)
        differentiates = any(map(is_backward, equations([traced.jaxpr])))
        returned = {aval.shape for aval in traced.jaxpr.out_avals if differentiates}
        trained = {}
        for i, recipe in chosen.items():
            with prefix_errors(names[i]):
                if weight := _trained_weight(i, jax.numpy.asarray(leaves[i]), matched[i], recipe):
                    updated = i in traced.changed or leaves[i].shape in returned
                    trained[i] = weight.replace(updated=updated)
        result, notes = run_packed(traced, quantized_inputs(traced, Recipe()) | trained)
        warn_of_opaque_calls(notes, "quantization_aware", "their products are not quantized")
        floats = {i: usage for i, usage in matched.items() if i not in trained}
        warn_of_floats("quantization_aware", names, leaves, floats, bool(trained), stacklevel=4)
        _warn_of_partial_recipes(names, trained, notes, differentiates)
        return result

    return guard_module_state(fn, run)


def _trained_weight(position: int, leaf: jax.Array, usage: Usage, recipe: Recipe) -> Weight | None:
    weight = Weight.of(position, leaf, recipe)
    if not recipe.weights:
        return weight if usage.uses else None
    if (axis := choose_axis(usage, leaf, recipe.weights.scheme)) is None:
        return None
    return weight.replace(packed=quantize_operand(leaf, recipe.weights, axis, None))


def _warn_of_partial_recipes(
    names: list[str], trained: dict[int, Weight], notes: list[Note], differentiates: bool
) -> None:
    """Warns where a weight is quantized, but the activations or gradients in its recipe are not."""
    wider = [i for i, w in trained.items() if w.recipe.activations or w.recipe.gradients]
    if stopped := {names[i]: u.obstacle for i, u in usages(notes, wider).items() if u.obstacle}:
        warnings.warn(
            f"The activations and gradients of these weights stay float: {by_reason(stopped)}. "
            "Give weights that are joined the same recipe.",
            stacklevel=4,
        )
    if differentiates and any(w.recipe.gradients for w in trained.values()):
        warnings.warn(
            "The function takes a gradient itself, and the recipe's scheme for gradients does not "
            "reach that one. Wrap the loss in quantization_aware, and differentiate that.",
            stacklevel=4,
        )
