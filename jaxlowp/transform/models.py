"""Whole models, unchanged: quantized by how they use their weights, run packed, trained so."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax

from jaxlowp._checks import blame
from jaxlowp._jax.calls import equations
from jaxlowp._jax.jaxprs import is_backward
from jaxlowp._types import Key, Leaf, Tree
from jaxlowp.codec.rounding import Mode
from jaxlowp.ops.products.forward import quantize_operand
from jaxlowp.ops.trees import quantize_leaves
from jaxlowp.quant.array import is_quantized
from jaxlowp.quant.paths import Rules, first_matches, match, named_leaves
from jaxlowp.quant.recipe import OperandLike, Recipe, get_recipe, warn_of_shared_scales
from jaxlowp.transform.enclosing import transformed
from jaxlowp.transform.notes import Note, by_reason, warn_of_opaque_calls
from jaxlowp.transform.rules.packed import Packed
from jaxlowp.transform.survey import Usage, choose_axis, matrices, survey, usages, with_axes
from jaxlowp.transform.tracing import Traced, trace, wraps
from jaxlowp.transform.values import Value
from jaxlowp.transform.weights import Weight, is_weight


def quantize_model(
    fn: Callable[[Tree, Tree], Tree],
    params: Tree,
    batch: Tree,
    rules: Rules,
    *,
    rounding: Mode = "nearest_even",
    key: Key | None = None,
    share_tensor_scales: bool = False,
) -> Tree:
    """`quantize_tree`, with each leaf's axis taken from how `fn(params, batch)` uses it.

    Blocks run along what the leaf's first product contracts, the last such axis if there are
    several; along a convolution's input features, or its window if that is longer; and along the
    rows of a table that is only looked up. Biases and norms stay float, also stacked. So does any
    other leaf that reaches no product or lookup, with a warning that gives the reason. It also
    warns of a tied embedding in under 8 bits. NaN, infinity and zero behave as in `quantize`.

    Args:
        fn: It is only traced, so this works under jit and `jax.eval_shape`.
        params: Any pytree.
        batch: A sample input, or its `jax.ShapeDtypeStruct`s.
        rules: As in `quantize_tree`. An axis in a rule replaces the one that is found.
        rounding: As in `quantize_tree`.
        key: The same.
        share_tensor_scales: The same.

    Examples:
        >>> params = {"w": jnp.ones((64, 4, 8)), "bias": jnp.ones((4, 8))}
        >>> fn = lambda p, x: jnp.einsum("d,dhk->hk", x, p["w"]) + p["bias"]
        >>> lp.quantize_model(fn, params, jnp.ones(64), "mxfp4")["w"]
        QuantizedArray(float32[64, 4, 8], mxfp4, axis=-3, 4.25 bits a value)
    """
    names, leaves, structure = named_leaves(params)
    choices = match(rules, names, leaves, None)
    notes = survey(trace(fn, (params, batch), {}, is_quantized), matrices(leaves))
    matched = usages(notes, [i for i, choice in enumerate(choices) if choice])
    choices = with_axes(choices, matched, leaves)
    floats = {i: usage for i, usage in matched.items() if choices[i] is None}
    _warn_of_floats("quantize_model", names, leaves, floats, any(choices), stacklevel=3)
    new = quantize_leaves(names, leaves, choices, rounding, key, share_tensor_scales)
    warn_of_tied_tables(names, new, matched)
    return structure.unflatten(new)


def warn_of_tied_tables(names: list[str], leaves: list[Leaf], found: dict[int, Usage]) -> None:
    """Warns the caller's caller. `leaves` are already quantized."""
    coarse = [i for i in found if is_quantized(leaves[i]) and leaves[i].scheme.element.bits < 8]
    if tied := [names[i] or "params" for i in coarse if found[i].is_tied_table]:
        warnings.warn(
            f"{', '.join(tied)}: a table that is also a product's weight, as a tied embedding is, "
            "can ruin a model in under 8 bits. Give it a rule such as 'int8'.",
            stacklevel=3,
        )


def _warn_of_floats(
    caller: str,
    names: list[str],
    leaves: list[Leaf],
    floats: dict[int, Usage],
    changed: bool,
    stacklevel: int,
) -> None:
    """`floats` are the leaves that a rule matches and that stay as they are."""
    reasons = {names[i]: why for i, usage in floats.items() if (why := usage.why_float(leaves[i]))}
    parts = [] if changed else [f"{caller} changed nothing."]
    if reasons:
        parts.append(
            f"These stay float: {by_reason(reasons)}. Give them the rule None if that is meant."
        )
    elif not changed:
        parts.append("No float matrix of params that a rule selects reaches a product or lookup.")
    if parts:
        warnings.warn(" ".join(parts), stacklevel=stacklevel)


def quantized(fn: Callable, *, activations: OperandLike = None) -> Callable:
    """Lets `fn` take a `QuantizedArray` for any array, in any argument.

    Weights stay packed through casts, transposes, reshapes, slices, joins, scalar factors and
    control flow, up to the product, ragged product or lookup that uses them. A convolution decodes
    its kernel when it runs. Any other use decodes the weight: `explain` lists those, and a weight
    that is only ever decoded gets a warning. The result is that of the dequantized weights, up to
    the order of the sums; NaN, infinity and zero behave as in `dot_general`. Quantized leaves get
    no gradient, and one that `fn` returns stays quantized.

    Args:
        fn: A function that JAX can trace. Leaves that are no arrays pass through.
        activations: A scheme or `(scheme, rounding)` for the other operand of each quantized
            weight's product, along the contraction. Its gradient passes straight through. A
            scheme whose scales span tokens, such as NVFP4, gets a warning.

    Examples:
        >>> w = lp.quantize(jnp.ones((64, 2)), "int8", axis=0)
        >>> lp.quantized(jnp.dot, activations="int8")(jnp.ones(64), w).round(3).tolist()
        [64.0, 64.0]
    """
    recipe = Recipe(activations=activations)
    warn_of_shared_scales(recipe)

    def run(*args: Any, **kwargs: Any) -> Any:
        traced = trace(fn, args, kwargs, is_quantized)
        weights = _quantized_inputs(traced, recipe)
        result, notes = _run(traced, weights)
        warn_of_opaque_calls(notes, "quantized", "weights are decoded for them")
        names = _argument_names(args, kwargs)
        stopped = {names[i]: u.obstacle for i, u in usages(notes, weights).items() if u.obstacle}
        if not weights:
            effect = "activations has no effect" if activations else "quantized changed nothing"
            warnings.warn(f"{effect}, as no argument is quantized.", stacklevel=3)
        elif stopped:
            also = ", and the activations that they meet stay float" if activations else ""
            warnings.warn(
                f"These are decoded whole before they reach any product or lookup{also}: "
                f"{by_reason(stopped)}.",
                stacklevel=3,
            )
        return result

    return transformed(fn, run)


def packed_if_quantized(fn: Callable) -> Callable:
    """`quantized`, for a function that is also given float weights."""
    packed = quantized(fn)

    @wraps(fn)
    def run(*args: Any, **kwargs: Any) -> Any:
        found = any(map(is_quantized, jax.tree.leaves((args, kwargs), is_quantized)))
        return (packed if found else fn)(*args, **kwargs)

    return run


def _argument_names(args: tuple, kwargs: dict) -> list[str]:
    names = [(i, name) for i, x in enumerate(args) for name in named_leaves(x)[0]]
    return [name or f"argument {i}" for i, name in names] + named_leaves(kwargs)[0]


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
        with blame(f"Rule {text!r}"):
            recipes[text] = None if rule is None else get_recipe(rule)
    for recipe in set(filter(None, recipes.values())):
        warn_of_shared_scales(recipe)

    def run(params: Tree, *args: Any, **kwargs: Any) -> Any:
        names, leaves, _ = named_leaves(params)
        places, matches = matrices(leaves), first_matches(recipes, names)
        chosen = {i: matches[i] for i in places if matches[i]}
        traced = trace(fn, (params, *args), kwargs, is_quantized)
        matched = usages(survey(traced, places), chosen)
        differentiates = any(map(is_backward, equations([traced.jaxpr])))
        returned = {kind.shape for kind in traced.jaxpr.out_avals if differentiates}
        trained = {}
        for i, recipe in chosen.items():
            with blame(names[i]):
                if weight := _trained(i, jax.numpy.asarray(leaves[i]), matched[i], recipe):
                    updated = i in traced.changed or leaves[i].shape in returned
                    trained[i] = weight.replace(updated=updated)
        result, notes = _run(traced, _quantized_inputs(traced, Recipe()) | trained)
        warn_of_opaque_calls(notes, "quantization_aware", "their products are not quantized")
        floats = {i: usage for i, usage in matched.items() if i not in trained}
        _warn_of_floats("quantization_aware", names, leaves, floats, bool(trained), stacklevel=4)
        _warn_of_partial_recipes(names, trained, notes, differentiates)
        return result

    return transformed(fn, run)


def _trained(place: int, leaf: jax.Array, usage: Usage, recipe: Recipe) -> Weight | None:
    weight = Weight.of(place, leaf, recipe)
    if not recipe.weights:
        return weight if usage.uses else None
    if (axis := choose_axis(usage, leaf, recipe.weights.scheme)) is None:
        return None
    return weight.replace(packed=quantize_operand(leaf, recipe.weights, axis, None))


def _warn_of_partial_recipes(
    names: list[str], trained: dict[int, Weight], notes: list[Note], differentiates: bool
) -> None:
    """Of weights that are quantized, while the other operands that their recipe names are not."""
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


def _quantized_inputs(traced: Traced, recipe: Recipe) -> dict[int, Weight]:
    pairs = zip(traced.places, traced.inputs, strict=True)
    return {i: Weight.of(i, x, recipe) for i, x in pairs if is_quantized(x)}


def _run(traced: Traced, weights: dict[int, Weight]) -> tuple[Tree, list[Note]]:
    rules, given = Packed(), dict(zip(traced.places, traced.inputs, strict=True))

    def result(x: Value) -> Leaf:
        leaf = given[x.sources[0].leaf] if is_weight(x) and x.untouched else None
        return leaf if leaf is not None and leaf.shape == x.type.shape else rules.unbox(x, None)

    outputs = rules.run(traced.jaxpr, list((given | weights).values()))
    return traced.results(list(map(result, outputs))), rules.notes
