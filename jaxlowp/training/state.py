"""Optimizer state stored in a block scheme."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.extend.core import jaxpr_as_fun
from jax.tree_util import PyTreeDef

from jaxlowp._frameworks import boxes, nnx
from jaxlowp._types import Key, Leaf, Tree
from jaxlowp._warnings import warn
from jaxlowp.backends.gpu import Gpu
from jaxlowp.backends.xla import opaque
from jaxlowp.codec.dtypes import at_least_float32
from jaxlowp.codec.stochastic import check_key
from jaxlowp.ops.choose import likely_backend
from jaxlowp.quant.array import QuantizedArray, is_quantized
from jaxlowp.quant.paths import first_matches, is_float_array, named_leaves
from jaxlowp.quant.scheme import SchemeLike, default_rule, get_scheme
from jaxlowp.training import storage
from jaxlowp.training.dtypes import (
    Optimizer,
    as_transformation,
    retype,
    typed_like,
)
from jaxlowp.training.float_state import must_stay_float
from jaxlowp.training.updates import narrow_updates, with_original_params

Copies = dict[int, tuple[jax.Array, ...]]  # of leaves, by their positions in the state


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

    State that starts from the parameters' values, such as a copy of them, stays float. So does
    state that follows the parameters and not the gradients, such as their average.

    Args:
        inner: Any optax transformation.
        scheme: Usually `"mxfp8"`.
        key: Seeds the rounding. The default is a fixed key.
        skip: Regular expressions for further paths of `inner`'s state that stay float. Use it for
            an average of the parameters plus their updates, which depends on the gradients too.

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
    if scheme.hadamard:
        raise ValueError(
            "quantize_state takes no hadamard, under which a moment could turn negative."
        )
    if not scheme.element.has_zero:
        raise ValueError(f"{scheme.element.name} has no zero, so it cannot hold optimizer state.")
    scheme, skip = get_scheme(scheme, scale_rule="rceil"), [skip] if isinstance(skip, str) else skip
    if key is not None:
        check_key(key)

    def store(state: Tree, layouts: dict[int, tuple], steps: jax.Array, copies: Copies) -> Tree:
        step_key = jax.random.fold_in(jax.random.key(0) if key is None else key, steps)
        names, leaves, structure = named_leaves(state)
        for i, seed in storage.seeds(step_key, {i: leaves[i] for i in layouts}).items():
            x, *twins = copies.get(i, [leaves[i]])
            leaves[i] = storage.store(x, tuple(twins), seed, *layouts[i], _profile_label(names[i]))
        return structure.unflatten(leaves)

    def init(params: Tree) -> QuantizedState:
        nnx.check_pytree(params)
        params = retype(params, at_least_float32)
        state = inner.init(params)
        names, leaves, structure = named_leaves(state)
        if any(map(is_quantized, leaves)):
            raise ValueError("The state of inner is already quantized.")
        shapes = {np.shape(p) for p in jax.tree.leaves(params)} - {()}
        shaped = [i for i, x in enumerate(leaves) if is_float_array(x) and x.shape in shapes]
        skipped = first_matches(dict.fromkeys(skip, True), names) if shapes else []
        exact = must_stay_float(inner, params, state, warns=not skip) if shaped else set()
        counts = _shard_counts(state)
        chosen = {
            i: storage.choose_layout(leaves[i], scheme, counts[i])
            for i in shaped
            if not skipped[i] and i not in exact
        }
        if cut := [names[i] for i, layout in chosen.items() if layout is None]:
            warn(f"These stay float, as their shards cut any block: {', '.join(cut)}.")
        layouts = {i: layout for i, layout in chosen.items() if layout}
        # If XLA saw constants, it would quantize them as it compiles, which takes minutes.
        steps, one = opaque((jnp.zeros((), jnp.uint32), jnp.ones(())))
        for i in layouts:
            leaves[i] = leaves[i] * one.astype(leaves[i].dtype)
        stored = store(structure.unflatten(leaves), layouts, steps, {})
        return QuantizedState(
            steps, jax.tree.map(_out_of_variable, stored, is_leaf=nnx.is_variable)
        )

    def update(
        grads: Tree, state: QuantizedState, params: Tree = None, **extra: Any
    ) -> tuple[Tree, QuantizedState]:
        names, stored, structure = named_leaves(state.inner_state)
        packed = {i: x for i, x in enumerate(stored) if is_quantized(x)}
        wide_grads, wide_params = retype((grads, params), at_least_float32)

        def run(packed: dict[int, QuantizedArray]) -> tuple[Tree, list[Leaf]]:
            loaded = {i: storage.load(q, _profile_label(names[i])) for i, q in packed.items()}
            old = structure.unflatten([loaded.get(i, x) for i, x in enumerate(stored)])
            old = _boxed_like(grads, old)
            updates, new = inner.update(
                wide_grads, old, wide_params, **with_original_params(old, params, extra)
            )
            return narrow_updates(updates, grads, old), named_leaves(typed_like(new, old))[1]

        (updates, leaves), steps = run(packed), state.steps + 1
        # An optimizer that is given the loss function might evaluate it again.
        copies = {} if any(map(callable, extra.values())) else _recomputed(run, packed)
        layouts = {i: (q.scheme, q.axis) for i, q in packed.items()}
        new = store(structure.unflatten(leaves), layouts, steps, copies)
        if copies:
            # This lets XLA put all readers of the old codes in one kernel, and overwrite them.
            true = opaque(jnp.array(True))
            new = jax.tree.map(functools.partial(jnp.where, true), new, state.inner_state)
        return updates, QuantizedState(steps, new)

    return optax.GradientTransformationExtraArgs(init, update)


def _recomputed(run: Callable, packed: dict[int, QuantizedArray]) -> Copies:
    """On a GPU, each new moment computed again for each reader: its codes, sizes and signs.

    XLA then fuses it into all of them, and never holds it in float32.
    """
    arrays = jax.tree.leaves(packed)
    is_traced = any(isinstance(x, jax.core.Tracer) for x in arrays)
    if not (is_traced and isinstance(likely_backend(arrays), Gpu)):
        return {}
    program = jax.make_jaxpr(
        lambda packed: [x for i, x in enumerate(run(packed)[1]) if i in packed]
    )(packed)
    if program.effects:
        return {}
    copies = []
    for _ in range(3):
        arrays = list(map(opaque, arrays))  # or XLA would merge the copies
        copies.append(jaxpr_as_fun(program)(*arrays))
    return dict(zip(packed, zip(*copies, strict=True), strict=True))


def _shard_counts(state: Tree) -> list[list[int] | None]:
    """For each leaf in a box of Linen's, which gives codes and scales one spec, its shards."""
    return [
        boxes.linen_shard_counts(node) if boxes.is_partitioned(node) and x is node.value else None
        for node in jax.tree.leaves(state, boxes.is_partitioned)
        for x in jax.tree.leaves(node)
    ]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Slot:
    """Stands in for a Flax NNX variable. `nnx.Optimizer` would decode or break up its content."""

    value: Leaf
    variable: PyTreeDef = dataclasses.field(metadata={"static": True})  # its tree structure

    def __post_init__(self) -> None:
        """Gives the parameter's sharding to the variables that `nnx.Optimizer` puts leaves in.

        Variables of our own would do so too, but would lengthen the paths of any other state.
        """
        q = self.value
        if is_quantized(q) and boxes.is_optimizer_array(q.data):
            for variable in jax.tree.leaves(q, nnx.is_variable):
                boxes.shard_like(variable, self.variable.unflatten([None]), q.shape)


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
