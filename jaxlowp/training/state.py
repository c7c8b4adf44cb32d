"""Optimizer state stored in a block scheme."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.tree_util import PyTreeDef

from jaxlowp._frameworks import nnx
from jaxlowp._types import Key, Leaf, Tree
from jaxlowp._warnings import warn
from jaxlowp.codec.stochastic import check_key
from jaxlowp.ops.choose import likely_backend
from jaxlowp.program.dependence import dependencies
from jaxlowp.quant.array import is_quantized
from jaxlowp.quant.paths import first_matches, is_float_array, named_leaves
from jaxlowp.quant.scheme import SchemeLike, default_rule, get_scheme
from jaxlowp.training import storage
from jaxlowp.training.dtypes import (
    Optimizer,
    as_transformation,
    at_least_float32,
    retype,
    typed_like,
)
from jaxlowp.training.updates import narrow_updates, with_original_params

# These optimizers take differences of stored values, which rounding errors would swamp.
_EXACT = (
    optax.ScaleByLBFGSState,
    optax.ScaleByZoomLinesearchState,
    optax.ScaleByBacktrackingLinesearchState,
)


class QuantizedState(NamedTuple):
    """The state of `quantize_state`: a step count for the random bits, and the inner state."""

    steps: jax.Array
    inner_state: Tree


def quantize_state(
    inner: Optimizer, scheme: SchemeLike, *, key: Key | None = None, skip: str | Sequence[str] = ()
) -> optax.GradientTransformationExtraArgs:
    """Stores the parameter-shaped state of an optimizer in a block scheme.

    `inner` computes in float32, and its new state is rounded stochastically under scales that
    never clip, so that slow averages keep moving. In an array without negative values, such as a
    second moment, nothing rounds to zero. Elements with a range under 2**12, such as int8, hold
    signed square roots. A NaN or infinity spoils its block, so put this inside a loss scaler.

    State that starts from the parameters' values, such as a copy of them, stays float.

    Args:
        inner: Any optax transformation.
        scheme: Usually `"mxfp8"`.
        key: Seeds the rounding. The default is a fixed key.
        skip: Regular expressions for further paths of `inner`'s state that stay float. Use it for
            a running average of the parameters, which cannot be told from one of the gradients.

    Examples:
        >>> state = lp.quantize_state(optax.adamw(1e-3), "mxfp8").init(jnp.ones((64, 64)))
        >>> state.inner_state[0].nu.bits_per_value
        8.25
    """
    inner, scheme = as_transformation(inner), get_scheme(scheme)
    if scheme.scale_rule not in ("rceil", default_rule(scheme.element, scheme.scale_format)):
        raise ValueError(f"quantize_state uses scale_rule 'rceil', not {scheme.scale_rule!r}.")
    if scheme.element.min >= 0 and not scheme.zero_point:
        raise ValueError(f"{scheme.element.name} without zero points cannot hold negative state.")
    if not scheme.element.has_zero:
        raise ValueError(f"{scheme.element.name} has no zero, so it cannot hold optimizer state.")
    scheme, skip = get_scheme(scheme, scale_rule="rceil"), [skip] if isinstance(skip, str) else skip
    if key is not None:
        check_key(key)

    def store(state: Tree, layouts: dict[int, tuple], steps: jax.Array) -> Tree:
        step_key = jax.random.fold_in(jax.random.key(0) if key is None else key, steps)
        names, leaves, structure = named_leaves(state)
        for i, seed in storage.seeds(step_key, {i: leaves[i] for i in layouts}).items():
            leaves[i] = storage.store(leaves[i], seed, *layouts[i], _profile_label(names[i]))
        return structure.unflatten(leaves)

    def init(params: Tree) -> QuantizedState:
        nnx.check_pytree(params)
        params = retype(params, at_least_float32)
        state, steps = inner.init(params), jnp.zeros((), jnp.uint32)
        names, leaves, _ = named_leaves(state)
        if any(map(is_quantized, leaves)):
            raise ValueError("The state of inner is already quantized.")
        shapes = {np.shape(p) for p in jax.tree.leaves(params)} - {()}
        skipped = first_matches(dict.fromkeys(skip, True), names) if shapes else [True] * len(names)
        kinds = zip(
            leaves, skipped, dependencies(inner.init, params), _must_stay_exact(state), strict=True
        )
        layouts = {
            i: storage.choose_layout(x, scheme)
            for i, (x, *stays) in enumerate(kinds)
            if is_float_array(x) and x.shape in shapes and not any(stays)
        }
        if cut := [names[i] for i, layout in layouts.items() if layout is None]:
            warn(f"These stay float, as their shards cut any block: {', '.join(cut)}.")
        stored = store(state, {i: layout for i, layout in layouts.items() if layout}, steps)
        return QuantizedState(
            steps, jax.tree.map(_out_of_variable, stored, is_leaf=nnx.is_variable)
        )

    def update(
        grads: Tree, state: QuantizedState, params: Tree = None, **extra: Any
    ) -> tuple[Tree, QuantizedState]:
        names, stored, structure = named_leaves(state.inner_state)
        layouts = {i: (x.scheme, x.axis) for i, x in enumerate(stored) if is_quantized(x)}
        old = structure.unflatten(
            [
                storage.load(x, _profile_label(names[i])) if i in layouts else x
                for i, x in enumerate(stored)
            ]
        )
        old = _boxed_like(grads, old)
        wide_grads, wide_params = retype((grads, params), at_least_float32)
        updates, new = inner.update(
            wide_grads, old, wide_params, **with_original_params(old, params, extra)
        )
        updates = narrow_updates(updates, grads, old)
        steps, leaves = state.steps + 1, named_leaves(typed_like(new, old))[1]
        return updates, QuantizedState(steps, store(structure.unflatten(leaves), layouts, steps))

    return optax.GradientTransformationExtraArgs(init, update)


def _must_stay_exact(state: Tree) -> list[bool]:
    parts = jax.tree.leaves(state, lambda node: isinstance(node, _EXACT))
    found = [isinstance(part, _EXACT) for part in parts for _ in jax.tree.leaves(part)]
    if any(found):
        warn("The state of L-BFGS and line searches stays float, as they need it exact.")
    return found


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Slot:
    """Stands in for a Flax NNX variable. `nnx.Optimizer` would decode or break up its content."""

    value: Leaf
    variable: PyTreeDef = dataclasses.field(metadata={"static": True})  # its tree structure


def _out_of_variable(node: Tree) -> Tree:
    leaves, structure = jax.tree.flatten(node, is_quantized)
    return (
        Slot(leaves[0], structure)
        if nnx.is_variable(node) and any(map(is_quantized, leaves))
        else node
    )


def _boxed_like(grads: Tree, state: Tree) -> Tree:
    """Puts the variables back, unless `nnx.Optimizer` took those of the gradients away."""
    boxed = any(map(nnx.is_variable, jax.tree.leaves(grads, nnx.is_variable)))

    def restore(node: Tree) -> Tree:
        if not isinstance(node, Slot):
            return node
        return node.variable.unflatten([node.value]) if boxed else node.value

    return jax.tree.map(restore, state, is_leaf=lambda node: isinstance(node, Slot))


def _profile_label(path: str) -> str:
    """A label such as `mu` for a leaf of the state, to tell its kernels apart in a profile."""
    if (backend := likely_backend([])).labelled(path) == backend:
        return ""  # This backend shows no labels, so let all moments share one trace.
    return next(
        (name for name in path.split("/") if name.isascii() and name.isidentifier()), "state"
    )
