"""Quantizes an unchanged model by how it uses its weights, and runs it on the packed weights."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from jaxlowp._types import Key, Leaf, Tree
from jaxlowp._warnings import warn
from jaxlowp.codec.rounding import Mode
from jaxlowp.ops.trees import quantize_leaves
from jaxlowp.program.tracing import Invocation, Traced
from jaxlowp.quant.array import is_quantized
from jaxlowp.quant.paths import Rules, match, named_leaves
from jaxlowp.quant.recipe import OperandLike, Recipe, warn_of_shared_scales
from jaxlowp.transform.core.boxes import Value
from jaxlowp.transform.core.notes import Note, by_reason, warn_of_opaque_calls
from jaxlowp.transform.core.wrapper import transformed
from jaxlowp.transform.weights.box import Weight, is_weight
from jaxlowp.transform.weights.packed import Packed
from jaxlowp.transform.weights.usage import Usage, usage_from, weight_usage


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
    matches, usage = match(rules, names, leaves, None), weight_usage(fn, params, batch)
    choices = [choice and usage[i].with_axis(choice) for i, choice in enumerate(matches)]
    floats = [u for i, u in usage.items() if matches[i] and not choices[i]]
    warn_of_floats("quantize_model", floats, any(choices))
    new = quantize_leaves(names, leaves, choices, rounding, key, share_tensor_scales)
    warn_of_tied_tables(usage, new)
    return structure.unflatten(new)


def warn_of_tied_tables(usage: dict[int, Usage], new: list[Leaf]) -> None:
    """Warns of a tied embedding that has just been quantized to under 8 bits."""
    changed = {i: u for i, u in usage.items() if new[i] is not u.leaf and u.is_tied_table}
    if tied := [u.name or "params" for i, u in changed.items() if new[i].scheme.element.bits < 8]:
        warn(
            f"{', '.join(tied)}: a table that is also a product's weight, as a tied embedding is, "
            "can ruin a model in under 8 bits. Give it a rule such as 'int8'."
        )


def warn_of_floats(caller: str, floats: list[Usage], changed: bool) -> None:
    """Warns of `floats`, the leaves that a rule matches but that stay unquantized."""
    parts = [] if changed else [f"{caller} changed nothing."]
    if reasons := by_reason((u.name, u.why_float) for u in floats if u.why_float):
        parts.append(f"These stay float: {reasons}. Give them the rule None if that is meant.")
    elif not changed:
        parts.append("No float matrix of params that a rule selects reaches a product or lookup.")
    if parts:
        warn(" ".join(parts))


def quantized(fn: Callable, *, activations: OperandLike = None) -> Callable:
    """Lets `fn` take a `QuantizedArray` for any array, in any argument.

    Weights stay packed through casts, transposes, reshapes, slices, joins, scalar factors and
    control flow, up to the product, ragged product or lookup that uses them. A convolution decodes
    its kernel when it runs. Any other use decodes the weight: `explain` lists those, and a weight
    that is only ever decoded gets a warning. The result is that of the dequantized weights, up to
    the order of the sums; NaN, infinity and zero behave as in `dot_general`. Quantized leaves get
    no gradient, and one that `fn` returns stays quantized.

    Args:
        fn: A function that JAX can trace, or a model. Leaves that are no arrays pass through.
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

    def run(call: Invocation) -> Any:
        traced = call.trace(is_quantized)
        weights = {i: Weight.of(i, x, recipe) for i, x in traced.inputs.items() if is_quantized(x)}
        result, notes = run_packed(traced, weights)
        warn_of_opaque_calls(notes, "quantized", "weights are decoded for them")
        if not weights:
            effect = "activations has no effect" if activations else "quantized changed nothing"
            warn(f"{effect}, as no argument is quantized.")
        elif stopped := obstacles(notes, _quantized_leaves(call)):
            also = ", and the activations that they meet stay float" if activations else ""
            warn(
                f"These are decoded whole before they reach any product or lookup{also}: {stopped}."
            )
        return result

    return transformed(fn, run)


def packed_if_quantized(fn: Callable) -> Callable:
    """`quantized`, for a function that is also given float weights."""
    packed = quantized(fn)

    @functools.wraps(fn, updated=())
    def run(*args: Any, **kwargs: Any) -> Any:
        found = any(map(is_quantized, jax.tree.leaves((args, kwargs), is_quantized)))
        return (packed if found else fn)(*args, **kwargs)

    return run


def _quantized_leaves(call: Invocation) -> dict[int, tuple[str, Leaf]]:
    """Each with its path, after the argument's name if several arguments hold such leaves."""
    found = {i: named for i, named in enumerate(call.named_leaves()) if is_quantized(named[2])}
    several = len({argument for argument, _, _ in found.values()}) > 1
    return {
        i: ("/".join((argument, *path) if several or not path else path), x)
        for i, (argument, path, x) in found.items()
    }


def obstacles(notes: list[Note], weights: dict[int, tuple[str, Leaf]]) -> str:
    """Lists the weights that reached no product or lookup, and what stopped each."""
    usage = usage_from(notes, weights).values()
    return by_reason((u.name, u.obstacle) for u in usage if u.obstacle)


def run_packed(traced: Traced, weights: dict[int, Weight]) -> tuple[Tree, list[Note]]:
    interpreter = Packed()

    def result(x: Value) -> Leaf:
        leaf = traced.inputs[x.sources[0].leaf] if is_weight(x) and x.untouched else None
        is_whole = leaf is not None and leaf.shape == x.type.shape
        return leaf if is_whole else interpreter.unbox(x, None)

    outputs = interpreter.run(traced.jaxpr, list((traced.inputs | weights).values()))
    return traced.results(list(map(result, outputs))), interpreter.notes
