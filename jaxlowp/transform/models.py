"""Quantizes an unchanged model by how it uses its weights, and runs it on the packed weights."""

import warnings
from collections.abc import Callable
from typing import Any

import jax

from jaxlowp._types import Key, Leaf, Tree
from jaxlowp.codec.rounding import Mode
from jaxlowp.ops.trees import quantize_leaves
from jaxlowp.quant.array import is_quantized
from jaxlowp.quant.paths import Rules, match, named_leaves
from jaxlowp.quant.recipe import OperandLike, Recipe, warn_of_shared_scales
from jaxlowp.transform.enclosing import guard_module_state
from jaxlowp.transform.notes import Note, by_reason, warn_of_opaque_calls
from jaxlowp.transform.rules.packed import Packed
from jaxlowp.transform.survey import Usage, matrices, survey, usages, with_axes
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
    warn_of_floats("quantize_model", names, leaves, floats, any(choices), stacklevel=3)
    new = quantize_leaves(names, leaves, choices, rounding, key, share_tensor_scales)
    warn_of_tied_tables(names, new, matched)
    return structure.unflatten(new)


def warn_of_tied_tables(names: list[str], leaves: list[Leaf], found: dict[int, Usage]) -> None:
    """Warns of a tied embedding in under 8 bits. `leaves` are already quantized."""
    coarse = [i for i in found if is_quantized(leaves[i]) and leaves[i].scheme.element.bits < 8]
    if tied := [names[i] or "params" for i in coarse if found[i].is_tied_table]:
        warnings.warn(
            f"{', '.join(tied)}: a table that is also a product's weight, as a tied embedding is, "
            "can ruin a model in under 8 bits. Give it a rule such as 'int8'.",
            stacklevel=3,
        )


def warn_of_floats(
    caller: str,
    names: list[str],
    leaves: list[Leaf],
    floats: dict[int, Usage],
    changed: bool,
    stacklevel: int,
) -> None:
    """Warns of `floats`, the leaves that a rule matches but that stay unquantized."""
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
        weights = quantized_inputs(traced, recipe)
        result, notes = run_packed(traced, weights)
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

    return guard_module_state(fn, run)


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


def quantized_inputs(traced: Traced, recipe: Recipe) -> dict[int, Weight]:
    pairs = zip(traced.positions, traced.inputs, strict=True)
    return {i: Weight.of(i, x, recipe) for i, x in pairs if is_quantized(x)}


def run_packed(traced: Traced, weights: dict[int, Weight]) -> tuple[Tree, list[Note]]:
    rules, given = Packed(), dict(zip(traced.positions, traced.inputs, strict=True))

    def result(x: Value) -> Leaf:
        leaf = given[x.sources[0].leaf] if is_weight(x) and x.untouched else None
        return leaf if leaf is not None and leaf.shape == x.type.shape else rules.unbox(x, None)

    outputs = rules.run(traced.jaxpr, list((given | weights).values()))
    return traced.results(list(map(result, outputs))), rules.notes
