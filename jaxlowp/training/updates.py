"""Parameter updates that survive rounding to 16 bits."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxlowp._frameworks import nnx
from jaxlowp._jax.compat import manual_axes, vary
from jaxlowp._types import Key, Leaf, Tree
from jaxlowp.codec.dtypes import at_least_float32
from jaxlowp.codec.stochastic import check_key
from jaxlowp.ops.convert import cast
from jaxlowp.quant.array import is_quantized
from jaxlowp.training.dtypes import dtype_of, is_inexact, update_dtype

_SEED = 0x5EED0000  # far from the seeds that users choose


def apply_updates(params: Tree, updates: Tree, *, key: Key | None = None) -> Tree:
    """Adds updates to parameters, in float32 or wider, and keeps each parameter's dtype.

    With a key, which must be new on each step, sums round stochastically into bfloat16 and
    float16, so that small updates add up instead of vanishing. A zero or None update changes
    nothing, and no update changes a `QuantizedArray`.
    NaN and infinity pass through, and overflow gives infinity.

    Examples:
        >>> params, updates = jnp.ones(10_000, jnp.bfloat16), jnp.full(10_000, 0.001)
        >>> new = lp.apply_updates(params, updates, key=jax.random.key(0))
        >>> round(float(new.astype(jnp.float32).mean()), 3)
        1.001
    """
    if key is None:
        return _add(params, updates, None)
    check_key(key)
    return _add(params, updates, lambda index, _: jax.random.fold_in(key, index))


def apply_updates_at_step(params: Tree, updates: Tree, state: Tree, step: jax.Array) -> Tree:
    """Rounds stochastically by the step's number, unless the optimizer with `state` has done so."""

    def key_for(index: int, total: jax.Array) -> Key:
        # A key that is marked as varying is not varied again by shard, so replicas round alike.
        number = vary(step, manual_axes(total))
        return jax.random.fold_in(jax.random.key(_SEED + index), number)

    unmasked = jax.tree.leaves(state, lambda x: _is_ours(x) or isinstance(x, optax.MaskedState))
    return _add(params, updates, None if any(map(_is_ours, unmasked)) else key_for)


def _add(params: Tree, updates: Tree, key_for: Callable[[int, jax.Array], Key] | None) -> Tree:
    nnx.check_pytree(params)
    count = itertools.count()

    def apply(update: Leaf, param: Leaf) -> Leaf:
        if (
            update is None
            or param is None
            or is_quantized(param)
            or dtype_of(update) == jax.dtypes.float0
        ):
            return param
        dtype = dtype_of(param)
        wide = at_least_float32(dtype) if is_inexact(param) else dtype
        total = jnp.asarray(param).astype(wide) + jnp.asarray(update).astype(wide)
        if key_for is None or wide == dtype:
            return total.astype(dtype)
        return cast(total, dtype, rounding="stochastic", key=key_for(next(count), total))

    return jax.tree.map(apply, updates, params, is_leaf=lambda x: x is None or is_quantized(x))


class StochasticUpdatesState(NamedTuple):
    """The state of `stochastic_updates`: a step count for the random bits."""

    steps: jax.Array


_STORED = "jaxlowp_stored_params"


def with_original_params(state: Tree, params: Tree, extra: dict[str, Any]) -> dict[str, Any]:
    """Adds the parameters, before widening, to the extra arguments for `stochastic_updates`."""
    return {_STORED: params} | extra if rounds_stochastically(state) else extra


def narrow_updates(updates: Tree, grads: Tree, state: Tree) -> Tree:
    """Casts updates that were computed from widened gradients back to dtypes that suit `grads`.

    Those of a `stochastic_updates` in `state` are exact steps, and stay as they are.
    """
    if isinstance(updates, optax.LookaheadParams):
        grads = optax.LookaheadParams(grads, grads)
    if rounds_stochastically(state) or len({jax.tree.structure(x) for x in (updates, grads)}) > 1:
        return updates
    return jax.tree.map(
        lambda u, g: u.astype(update_dtype(dtype_of(g))) if is_inexact(g) else u, updates, grads
    )


def _is_ours(node: Tree) -> bool:
    return isinstance(node, StochasticUpdatesState)


def rounds_stochastically(state: Tree) -> bool:
    return any(map(_is_ours, jax.tree.leaves(state, _is_ours)))


def stochastic_updates(key: Key) -> optax.GradientTransformationExtraArgs:
    """Last in a chain, it makes `optax.apply_updates` round 16-bit parameters stochastically.

    It replaces each update by the float32 step to the rounded sum. Updates of other parameters
    pass through. A zero update changes nothing; NaN and infinity pass through, and overflow gives
    infinity.

    Examples:
        >>> tx = optax.chain(optax.sgd(0.001), lp.stochastic_updates(jax.random.key(0)))
        >>> params = jnp.ones(10_000, jnp.bfloat16)
        >>> updates, _ = tx.update(-params, tx.init(params), params)
        >>> round(float(optax.apply_updates(params, updates).astype(jnp.float32).mean()), 3)
        1.001
    """
    check_key(key)

    def difference(update: Leaf, new: Tree, old: Tree) -> Leaf:
        if update is None or is_quantized(old) or not is_inexact(old) or dtype_of(old).itemsize > 2:
            return update
        new, old = (jnp.asarray(x).astype(jnp.float32) for x in (new, old))
        return jnp.where(new == old, 0, new - old)

    def update(
        updates: Tree, state: StochasticUpdatesState, params: Tree = None, **extra: Any
    ) -> tuple[Tree, StochasticUpdatesState]:
        stored = extra.get(_STORED)
        # Under `optax.partition`, some of them belong to other chains.
        if stored is not None:
            params = jax.tree.map(
                lambda p, s: p if isinstance(p, optax.MaskedNode) else s,
                params,
                stored,
                is_leaf=lambda p: isinstance(p, optax.MaskedNode),
            )
        if params is None:
            raise ValueError("stochastic_updates needs the parameters: pass them to update.")
        new = apply_updates(params, updates, key=jax.random.fold_in(key, state.steps))
        steps = jax.tree.map(
            difference, updates, new, params, is_leaf=lambda x: x is None or is_quantized(x)
        )
        return steps, StochasticUpdatesState(state.steps + 1)

    return optax.GradientTransformationExtraArgs(
        lambda _: StochasticUpdatesState(jnp.zeros((), jnp.uint32)), update
    )
