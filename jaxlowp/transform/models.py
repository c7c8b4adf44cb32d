"""Whole models, unchanged: quantized by how they use their weights, run packed, trained so."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax

from jaxlowp._checks import blame
from jaxlowp._types import Key, Leaf, Tree
from jaxlowp.codec.rounding import Mode
from jaxlowp.ops import layers
from jaxlowp.ops.trees import quantize_leaves
from jaxlowp.quant.array import is_quantized
from jaxlowp.quant.paths import Choice, Rules, first_matches, is_float_array, match, named_leaves
from jaxlowp.quant.recipe import OperandLike, Recipe, get_recipe
from jaxlowp.transform.packed import Packed
from jaxlowp.transform.survey import as_weight, choose_axis, survey
from jaxlowp.transform.tracing import Traced, trace, wraps
from jaxlowp.transform.weights import Source, Value, Weight, decode, is_weight

_WEIGHT_LIKE = 512  # both last axes this long make a matrix, not a stack of biases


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
    rows of a table that is only looked up. Other leaves stay float, such as biases and norms, also
    stacked. NaN, infinity and zero behave as in `quantize`.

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
    traced = trace(fn, (params, batch), {}, is_quantized)
    sources = survey(traced, [i for i, choice in enumerate(choices) if choice])
    for i, choice in enumerate(choices):
        if choice is not None:
            axis = choose_axis(sources[i], leaves[i], choice.scheme)
            given = axis if choice.axis is None else choice.axis
            choices[i] = None if axis is None else Choice(choice.scheme, given)
    _warn_of_unused(names, leaves, sources)
    new = quantize_leaves(names, leaves, choices, rounding, key, share_tensor_scales)
    return structure.unflatten(new)


def _warn_of_unused(names: list[str], leaves: list[Leaf], sources: dict[int, Source]) -> None:
    unused = [
        names[i]
        for i, source in sources.items()
        if not source.uses and min(leaves[i].shape[-2:]) >= _WEIGHT_LIKE
    ]
    if unused:
        warnings.warn(
            f"These stay float, since they reach no product or lookup as they are: "
            f"{', '.join(unused)}. Give them the rule None if that is meant.",
            stacklevel=3,
        )


def quantized(fn: Callable, *, activations: OperandLike = None) -> Callable:
    """Lets `fn` take a `QuantizedArray` for any array, in any argument.

    Weights stay packed through casts, transposes, reshapes, slices and control flow, up to the
    product, ragged product or lookup that uses them. A convolution decodes its kernel when it
    runs. Any other use decodes the weight, and `explain` lists those. The result is that of the
    dequantized weights, up to the order of the sums; NaN, infinity and zero behave as in
    `dot_general`. Quantized leaves get no gradient, and one that `fn` returns stays quantized.

    Args:
        fn: A function that JAX can trace. Leaves that are no arrays pass through.
        activations: A scheme or `(scheme, rounding)` for the other operand of each quantized
            weight's product, along the contraction. Its gradient passes straight through.

    Examples:
        >>> w = lp.quantize(jnp.ones((64, 2)), "int8", axis=0)
        >>> lp.quantized(jnp.dot, activations="int8")(jnp.ones(64), w).round(3).tolist()
        [64.0, 64.0]
    """
    recipe = Recipe(activations=activations)

    @wraps(fn)
    def run(*args: Any, **kwargs: Any) -> Any:
        traced = trace(fn, args, kwargs, is_quantized)
        pairs = zip(traced.places, traced.inputs, strict=True)
        weights = {i: as_weight(x, Source(i, recipe)) for i, x in pairs if is_quantized(x)}
        if activations is not None and not weights:
            warnings.warn("activations has no effect, as no argument is quantized.", stacklevel=2)
        return _run(traced, weights)

    return run


def quantization_aware(
    fn: Callable, rules: Recipe | str | Mapping[str, Recipe | str | None]
) -> Callable:
    """Makes `fn(params, ...)` compute with quantized products, while `params` stay float.

    The weight is the operand that comes from `params`, on whichever side. Gradients pass straight
    through. With the same schemes, `quantize_model` and `quantized` compute what this computes.
    NaN or infinity spoils its block, so a loss scaler sees it; zeros stay zeros.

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

    @wraps(fn)
    def run(params: Tree, *args: Any, **kwargs: Any) -> Any:
        names, leaves, _ = named_leaves(params)
        chosen = {
            i: recipe
            for i, recipe in enumerate(first_matches(recipes, names))
            if recipe and is_float_array(leaves[i]) and leaves[i].ndim >= 2
        }
        traced = trace(fn, (params, *args), kwargs, is_quantized)
        sources = survey(traced, chosen)
        _warn_of_unused(names, leaves, sources)
        pairs = zip(traced.places, traced.inputs, strict=True)
        weights = {i: as_weight(x, Source(i, Recipe())) for i, x in pairs if is_quantized(x)}
        for i, recipe in chosen.items():
            with blame(names[i]):
                weights |= _trained(jax.numpy.asarray(leaves[i]), sources[i], recipe)
        return _run(traced, weights)

    return run


def _trained(leaf: jax.Array, surveyed: Source, recipe: Recipe) -> dict[int, Weight]:
    packed = None
    if recipe.weights:
        if (axis := choose_axis(surveyed, leaf, recipe.weights.scheme)) is None:
            return {}
        packed = layers.quantized(leaf, recipe.weights, axis, None)
    return {surveyed.index: Weight.of(Source(surveyed.index, recipe), leaf, packed)}


def _run(traced: Traced, weights: dict[int, Weight]) -> Tree:
    given = dict(zip(traced.places, traced.inputs, strict=True))

    def result(x: Value) -> Leaf:
        leaf = given[x.source.index] if is_weight(x) and x.whole else None
        return leaf if leaf is not None and leaf.shape == x.type.shape else decode(x, None)

    outputs = Packed().run(traced.program, list((given | weights).values()))
    return traced.results(list(map(result, outputs)))
