"""Quantizes an unchanged model by how it uses its weights, and runs it on the packed weights."""

import contextlib
import functools
import inspect
import re
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax

from jaxlowp._checks import prefix_errors
from jaxlowp._frameworks import nnx
from jaxlowp._jax.calls import equations
from jaxlowp._types import Key, Leaf, Tree
from jaxlowp._warnings import warn
from jaxlowp.codec.rounding import Mode
from jaxlowp.ops.trees import quantize_leaves
from jaxlowp.program.tracing import Invocation, Traced, is_array
from jaxlowp.quant.array import is_quantized
from jaxlowp.quant.paths import Rules, first_matches, match, named_leaves
from jaxlowp.quant.recipe import OperandLike, Recipe, warn_of_shared_scales
from jaxlowp.quant.scheme import Scheme
from jaxlowp.transform.core.boxes import Value
from jaxlowp.transform.core.notes import Note, Requantized, by_reason, of_kind, warn_of_opaque_calls
from jaxlowp.transform.core.wrapper import transformed
from jaxlowp.transform.weights.box import Weight, is_weight
from jaxlowp.transform.weights.packed import Packed
from jaxlowp.transform.weights.usage import Usage, choose, survey, usage_from, weight_usage
from jaxlowp.transform.weights.writes import Writing, updated_from

# For each function from `quantized` or `quantization_aware`: the original, and a call's notes.
EXPLAINERS = weakref.WeakKeyDictionary[Callable, tuple[Callable, Callable[..., list[Note]]]]()


def quantize_model(
    fn: Callable[..., Tree],
    params: Tree,
    *args: Any,
    rules: Rules | None = None,
    rounding: Mode = "nearest_even",
    key: Key | None = None,
    share_tensor_scales: bool = False,
    **kwargs: Any,
) -> Tree:
    """`quantize_tree`, with each leaf's axis taken from how `fn(params, *args, **kwargs)` uses it.

    Blocks run along what the leaf's first product contracts, the last such axis if there are
    several; along a convolution's input features, or its window if that is longer; and along the
    rows of a table that is only looked up. A scale for a whole axis, as in `int8` and `fp8`, spans
    all that is contracted. Biases and norms stay float, also stacked. So does any other leaf that
    reaches no product or lookup, with a warning that gives the reason. NaN, infinity and zero
    behave as in `quantize`.

    Args:
        fn: It is only traced, so this works under jit and `jax.eval_shape`.
        params: Any pytree.
        *args: Sample inputs, or their `jax.ShapeDtypeStruct`s. The rules may follow them.
        rules: As in `quantize_tree`. An axis in a rule replaces the one that is found. One bare
            scheme leaves float what is only used under `full_precision`, and gives a tied embedding
            `int8` in place of anything less accurate.
        rounding: As in `quantize_tree`.
        key: The same.
        share_tensor_scales: The same.
        **kwargs: Further inputs. A lone one may be named `batch`, whatever `fn` calls it.

    Examples:
        >>> params = {"w": jnp.ones((64, 4, 8)), "bias": jnp.ones((4, 8))}
        >>> fn = lambda p, x, gain: gain * jnp.einsum("d,dhk->hk", x, p["w"]) + p["bias"]
        >>> lp.quantize_model(fn, params, jnp.ones(64), 2.0, "mxfp4")["w"]
        QuantizedArray(float32[64, 4, 8], mxfp4, axis=-3, 4.25 bits a value)
    """
    if rules is None:
        if not args or not isinstance(args[-1], str | Scheme | Mapping | Recipe | tuple):
            raise TypeError("quantize_model needs a scheme or rules, after the sample inputs.")
        args, rules = args[:-1], args[-1]
    if not args and "batch" in kwargs:
        args = (kwargs.pop("batch"),)
    assert rules is not None
    names, leaves, structure = named_leaves(params)
    matches, usage = match(rules, names, leaves, None), weight_usage(fn, params, *args, **kwargs)
    choices = choose(rules, matches, usage)
    floats = [u for i, u in usage.items() if matches[i] and not choices[i]]
    warn_of_floats("quantize_model", floats, any(choices))
    new = quantize_leaves(names, leaves, choices, rounding, key, share_tensor_scales)
    warn_of_tied_tables(usage, new)
    return structure.unflatten(new)


def _with_named_positions(signature: inspect.Signature) -> inspect.Signature:
    """The usual call's four positions, since jit finds a static `rules` by its position too."""
    fn, params, args, rules, *rest = signature.parameters.values()
    batch, rules = (fn.replace(name=name, annotation=fn.empty) for name in ("batch", "rules"))
    return signature.replace(parameters=[fn, params, batch, rules, args, *rest])


quantize_model.__signature__ = _with_named_positions(inspect.signature(quantize_model))  # type: ignore[attr-defined]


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


ActivationRules = OperandLike | Mapping[str, OperandLike] | Mapping[re.Pattern, OperandLike]


class Prepared(NamedTuple):
    """A traced call, and the weights to follow through it."""

    traced: Traced
    weights: dict[int, Weight]


def quantized(
    fn: Callable, *, activations: ActivationRules = None, updates: bool = False
) -> Callable:
    """Lets `fn` take a `QuantizedArray` for any array, in any argument.

    Weights stay packed through casts, transposes, reshapes, slices, joins, scalar factors,
    `device_put` and control flow, up to the product, convolution or lookup that uses them. Any
    other use decodes the weight: `explain` lists those, and a weight that is only ever decoded gets
    a warning. The result is that of the dequantized weights, up to the order of the sums; NaN,
    infinity and zero behave as in `dot_general`. Quantized leaves get no gradient, and one that
    `fn` returns stays quantized.

    Args:
        fn: A function that JAX can trace, or a model. Leaves that are no arrays pass through.
        activations: A scheme or `(scheme, rounding)` for the other operand of each quantized
            weight's product, along the contraction, but not for a tied embedding's. Or a dict from
            a regular expression, searched in each weight's path, to one of those or None. The
            gradient passes straight through. A scheme whose scales span tokens gets a warning.
        updates: Whether a quantized argument that `fn` writes into, as into a KV cache, comes back
            in its own scheme. An NNX variable is updated in place. Writes get no gradient.

    Examples:
        >>> w = lp.quantize(jnp.ones((64, 2)), "int8", axis=0)
        >>> lp.quantized(jnp.dot, activations="int8")(jnp.ones(64), w).round(3).tolist()
        [64.0, 64.0]
        >>> cache = lp.quantize(jnp.zeros((8, 32)), "q8_0")
        >>> lp.quantized(lambda cache, t: cache.at[t].set(1), updates=True)(cache, 3)
        QuantizedArray(float32[8, 32], q8_0, axis=-1, 8.5 bits a value)
    """
    recipes_for = activation_recipes(activations)

    def prepare(call: Invocation) -> Prepared:
        traced, named = call.trace(is_quantized), _quantized_leaves(call)
        paths = ["/".join(path) for _, path, _ in call.named_leaves()]
        recipes = recipes_for({i: paths[i] for i in named}, lambda: _tables(traced, named))
        return Prepared(traced, {i: Weight.of(i, x, recipes[i]) for i, (_, x) in named.items()})

    def run(call: Invocation) -> Any:
        traced, weights = prepare(call)
        result, notes = run_packed(traced, weights, updates)
        warn_of_opaque_calls(notes, "quantized", "weights are decoded for them")
        if not weights:
            effect = "activations has no effect" if activations else "quantized changed nothing"
            warn(f"{effect}, as no argument is quantized.")
        else:
            _warn_of_decoding(notes, _quantized_leaves(call), bool(activations), updates)
        return result

    return explainable(transformed(fn, run), fn, prepare, updates)


def _tables(traced: Traced, weights: dict[int, tuple[str, Leaf]]) -> dict[int, Usage]:
    """The weights' usage, which takes another pass. Without a lookup, none can be a table."""
    names = {eqn.primitive.name for eqn in equations([traced.jaxpr])}
    return survey(traced, weights) if names & {"gather", "dynamic_slice"} else {}


def activation_recipes(activations: ActivationRules) -> Callable[..., dict[int, Recipe]]:
    """Checks `activations=`. The result gives each weight's recipe, from its path and its usage."""
    recipes = {}
    for text, rule in (
        activations if isinstance(activations, Mapping) else {"": activations}
    ).items():
        with prefix_errors(f"Rule {text!r}") if text else contextlib.nullcontext():
            recipes[text] = Recipe(activations=rule)
    for recipe in dict.fromkeys(recipes.values()):
        warn_of_shared_scales(recipe)

    def recipes_for(
        paths: dict[int, str], usage: Callable[[], dict[int, Usage]]
    ) -> dict[int, Recipe]:
        found = dict(zip(paths, first_matches(recipes, list(paths.values())), strict=True))
        if activations and not isinstance(activations, Mapping):
            # The last hidden state has a model's largest outliers, and nothing follows to mend it.
            found |= {i: None for i, own in usage().items() if own.is_tied_table}
        return {i: found[i] or Recipe() for i in paths}

    return recipes_for


def _warn_of_decoding(
    notes: list[Note], named: dict[int, tuple[str, Leaf]], activations: bool, updates: bool
) -> None:
    usage, again = usage_from(notes, named), [note.leaf for note in of_kind(notes, Requantized)]
    if again:
        causes = [
            (u.name, u.fallbacks[-1].where if u.fallbacks else "a move")
            for u in map(usage.__getitem__, again)
        ]
        warn(
            f"These are decoded and quantized whole on each call: {by_reason(causes)}. To avoid "
            "that, write whole blocks, with .at[...].set or dynamic_update_slice, outside cond and "
            "shard_map."
        )
    elif updates and not any("write" in own.kinds for own in usage.values()):
        warn("updates has no effect, as the function writes into no quantized argument.")
    if stopped := obstacles(notes, {i: x for i, x in named.items() if i not in again}):
        also = ", and the activations that they meet stay float" if activations else ""
        writes = not updates and re.search(r"\((scatter|dynamic_update_slice)[ )]", stopped)
        advice = " To keep a cache packed, pass updates=True." if writes else ""
        warn(
            f"These are decoded whole before they reach any product or lookup{also}: "
            f"{stopped}.{advice}"
        )


def explainable(
    wrapper: Any, fn: Callable, prepare: Callable[[Invocation], Prepared], updates: bool = False
) -> Callable:
    """Lets `explain` ask a transformed function what it does with its weights."""

    def notes_of(*args: Any, **kwargs: Any) -> list[Note]:
        leaves, structure = jax.tree.flatten(Invocation(args, kwargs, nnx.as_pytree(fn)))
        interpreter = Writing() if updates else Packed()

        def run(arrays: dict[int, jax.Array]) -> None:
            call = jax.tree.unflatten(structure, [arrays.get(i, x) for i, x in enumerate(leaves)])
            traced, weights = prepare(call)
            interpreter.run(traced.jaxpr, list((traced.inputs | weights).values()))

        jax.eval_shape(run, {i: x for i, x in enumerate(leaves) if is_array(x)})
        return interpreter.notes

    EXPLAINERS[wrapper] = fn, notes_of
    return wrapper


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


def run_packed(
    traced: Traced, weights: dict[int, Weight], updates: bool = False
) -> tuple[Tree, list[Note]]:
    interpreter, indices = Writing() if updates else Packed(), list(traced.inputs)

    def result(x: Value, origins: Iterable[int] = ()) -> Leaf:
        leaf = traced.inputs[x.sources[0].leaf] if is_weight(x) and x.untouched else None
        if leaf is not None and leaf.shape == x.type.shape:
            return leaf
        dtype = x.dtype if is_weight(x) else getattr(x, "dtype", None)
        for i in (indices[position] for position in sorted(origins)):
            if isinstance(interpreter, Writing) and i in weights and weights[i].dtype == dtype:
                return interpreter.stored_like(x, traced.inputs[i], i)
        return interpreter.unbox(x, None)

    outputs = interpreter.run(traced.jaxpr, list((traced.inputs | weights).values()))
    origins = [updated_from(traced.jaxpr)] if updates else []
    return traced.results(list(map(result, outputs, *origins))), interpreter.notes
