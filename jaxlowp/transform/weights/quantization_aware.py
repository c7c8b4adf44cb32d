"""Trains an unchanged model with quantized products, while its parameters stay float."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from jaxlowp._checks import prefix_errors
from jaxlowp._frameworks import nnx
from jaxlowp._frameworks.recognize import is_model
from jaxlowp._jax.calls import equations
from jaxlowp._warnings import warn
from jaxlowp.ops.products.forward import quantize_operand
from jaxlowp.program.dependence import propagate
from jaxlowp.program.sites import is_transposed
from jaxlowp.program.tracing import Invocation, Traced
from jaxlowp.quant.array import is_quantized
from jaxlowp.quant.paths import first_matches, is_float_array, named_leaves
from jaxlowp.quant.recipe import Recipe, get_recipe, warn_of_shared_scales
from jaxlowp.transform.autocast.matmuls import is_product
from jaxlowp.transform.autocast.primitive import narrowed_p
from jaxlowp.transform.core.notes import warn_of_opaque_calls
from jaxlowp.transform.core.wrapper import transformed
from jaxlowp.transform.weights.api import obstacles, run_packed, warn_of_floats
from jaxlowp.transform.weights.box import Weight
from jaxlowp.transform.weights.usage import Usage, survey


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
        fn: A function that JAX can trace. Leaves that are no arrays pass through. If it is an NNX
            or Equinox model, `params` are its own.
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

    def run(call: Invocation) -> Any:
        if not call.args:
            raise TypeError("The parameters must be the first positional argument.")
        traced = call.trace(is_quantized)
        matches = first_matches(recipes, named_leaves(call.args[0])[0])
        usage = survey(traced, call.args[0])
        matched = {i: u for i, u in usage.items() if matches[i] and not is_quantized(u.leaf)}
        differentiates = any(map(is_transposed, equations([traced.jaxpr])))
        updated = traced.changed | (_returned_updated(traced) if differentiates else set())
        trained = {}
        for i, own in matched.items():
            with prefix_errors(own.name):
                if weight := _trained_weight(i, own, matches[i]):
                    trained[i] = weight.replace(updated=i in updated)
        frozen = {i: Weight.of(i, x) for i, x in traced.inputs.items() if is_quantized(x)}
        result, notes = run_packed(traced, frozen | trained)
        warn_of_opaque_calls(notes, "quantization_aware", "their products are not quantized")
        floats = [u for i, u in matched.items() if i not in trained]
        warn_of_floats("quantization_aware", floats, bool(trained))
        wider = [i for i, w in trained.items() if w.recipe.activations or w.recipe.gradients]
        if stopped := obstacles(notes, {i: (usage[i].name, usage[i].leaf) for i in wider}):
            warn(
                f"The activations and gradients of these weights stay float: {stopped}. "
                "Give weights that are joined the same recipe."
            )
        if differentiates and any(w.recipe.gradients for w in trained.values()):
            warn(
                "The function takes a gradient itself, and the recipe's scheme for gradients does "
                "not reach that one. Wrap the loss in quantization_aware, and differentiate that."
            )
        return result

    def run_with_parameters_first(call: Invocation) -> Any:
        nnx.check_pytree(call.fn)
        models = list(filter(is_model, jax.tree.leaves(call.fn, is_model)))
        if not any(is_float_array(x) and x.ndim >= 2 for x in jax.tree.leaves(models)):
            return run(call)
        return run(Invocation((call.fn, *call.args), call.kwargs, operator.call))

    return transformed(fn, run_with_parameters_first)


def _trained_weight(position: int, usage: Usage, recipe: Recipe) -> Weight | None:
    weight = Weight.of(position, leaf := jnp.asarray(usage.leaf), recipe)
    if not recipe.weights:
        return weight if usage.uses else None
    if (axis := usage.choose_axis(recipe.weights.scheme)) is None:
        return None
    return weight.replace(packed=quantize_operand(leaf, recipe.weights, axis, None))


def _returned_updated(traced: Traced) -> set[int]:
    """The leaves from which a result of their own shape is made elementwise, as by an optimizer."""

    def keeps_elements(eqn: JaxprEqn) -> bool:
        name = eqn.primitive.name
        mixes = is_product(eqn) or eqn.primitive is narrowed_p or name == "gather"
        return not (mixes or (name.startswith("reduce_") and "axes" in eqn.params))

    found = propagate(traced.jaxpr, [frozenset([i]) for i in traced.inputs], keeps_elements)
    pairs = zip(found, traced.jaxpr.out_avals, strict=True)
    return {i for leaves, y in pairs for i in leaves if jnp.shape(traced.inputs[i]) == y.shape}
