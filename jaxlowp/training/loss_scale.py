"""Dynamic loss scaling as an optax transformation."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from jaxlowp._types import Array, AxisNames, Leaf, Tree
from jaxlowp.codec.dtypes import at_least_float32
from jaxlowp.quant.array import is_quantized
from jaxlowp.training.dtypes import (
    Optimizer,
    as_transformation,
    dtype_of,
    is_inexact,
    retype,
    typed_like,
    update_dtype,
)
from jaxlowp.training.finite import peak
from jaxlowp.training.frozen import with_frozen_zeros, without_frozen
from jaxlowp.training.misuse import warn_if_never_scaled, warn_of_stalled_moments
from jaxlowp.training.updates import narrow_updates, with_original_params

HISTORY_LENGTH = 100
Scalar = float | np.number | jax.Array


class LossScaleState(NamedTuple):
    """The state of `dynamic_loss_scale`. Read it with `loss_scale_stats`."""

    scale: jax.Array
    clean_steps: jax.Array  # since the scale last changed
    history: jax.Array  # whether each step in the window overflowed, the latest first
    window_steps: jax.Array  # counts on past the window, and seeds `scaled_training`'s rounding
    total_skipped: jax.Array
    consecutive_skipped: jax.Array
    inner_state: Tree


class _Settings(NamedTuple):
    init_scale: Scalar
    growth_factor: Scalar
    backoff_factor: Scalar
    growth_interval: Scalar
    min_scale: Scalar
    max_scale: Scalar


def dynamic_loss_scale(
    inner: Optimizer | None = None,
    *,
    init_scale: float = 65536,
    growth_factor: float = 2,
    backoff_factor: float = 0.5,
    growth_interval: int = 2000,
    min_scale: float = 1,
    max_scale: float = 2**23,
    axis_name: AxisNames = None,
) -> optax.GradientTransformationExtraArgs:
    """Unscales gradients, skips the steps on which any is NaN or infinite, and adapts the scale.

    Gradients are unscaled in float32 and leave in their parameter's dtype, except that float16
    widens to float32. `inner` computes, and keeps its state, in float32 or wider, since slow
    averages stall in 16 bits. A gradient that is not finite is never applied, however many come.
    A `QuantizedArray` among the parameters is frozen: `inner` never sees it.

    Args:
        inner: The optimizer to wrap. A skipped step gives zero updates and leaves its state
            untouched. Without it, this is the first element of an `optax.chain` and emits zeros,
            on which later elements still move unless the step ends in `unless_skipped`.
        init_scale: The first scale, clamped to the limits.
        growth_factor: What the scale is multiplied by after `growth_interval` clean steps.
        backoff_factor: What it is multiplied by after an overflow.
        growth_interval: How many clean steps in a row make it grow.
        min_scale: The lower limit.
        max_scale: The upper limit.
        axis_name: In `shard_map`, the axis or axes whose shards all skip if one overflows.

    Examples:
        >>> tx = lp.dynamic_loss_scale(optax.sgd(0.25))
        >>> params = jnp.array([1.0, 2.0])
        >>> state = tx.init(params)
        >>> loss, grads = lp.scaled_value_and_grad(lambda p: (p**2).sum(), state)(params)
        >>> updates, state = tx.update(grads, state, params)
        >>> optax.apply_updates(params, updates).tolist()
        [0.5, 1.0]
    """
    schedule = _checked(
        _Settings(init_scale, growth_factor, backoff_factor, growth_interval, min_scale, max_scale)
    )
    wrapped = None if inner is None else as_transformation(inner)
    limits = schedule.min_scale, schedule.max_scale
    only_skips = all(not isinstance(x, jax.core.Tracer) and x == 1 for x in limits)

    def init(params: Tree) -> LossScaleState:
        scale = jnp.clip(schedule.init_scale, schedule.min_scale, schedule.max_scale)
        wide = retype(without_frozen(params), at_least_float32)
        inner_state = None if wrapped is None else wrapped.init(wide)
        # Separate arrays, since one buffer cannot be donated twice.
        clean, steps, total, run = (jnp.zeros((), jnp.int32) for _ in range(4))
        return LossScaleState(
            scale, clean, jnp.zeros(HISTORY_LENGTH, bool), steps, total, run, inner_state
        )

    def update(
        grads: Tree, state: LossScaleState, params: Tree = None, **extra: Any
    ) -> tuple[Tree, LossScaleState]:
        warn_of_stalled_moments(state.inner_state)
        # An older saved state may have entries for quantized arrays, and must keep its structure.
        has_quantized_slots = any(
            is_quantized(x) and x.data is None
            for x in jax.tree.leaves(state.inner_state, is_quantized)
        )
        parts = (grads, params) if has_quantized_slots else without_frozen((grads, params))
        gradient_arguments = _gradient_arguments(extra, grads)
        updates, state = step(parts[0], state, parts[1], extra, gradient_arguments)
        return with_frozen_zeros(updates, grads), state

    def step(
        grads: Tree, state: LossScaleState, params: Tree, extra: dict, gradient_arguments: dict
    ) -> tuple[Tree, LossScaleState]:
        extra = with_original_params(state.inner_state, params, extra)
        # Lookahead's parameters are two copies, of which the gradients belong to one.
        own = params.fast if isinstance(params, optax.LookaheadParams) else params

        def unscale(tree: Tree) -> Tree:
            like = retype(grads if own is None else own, update_dtype)
            divide = functools.partial(_unscale, state.scale)
            return jax.tree.map(divide, tree, like, is_leaf=lambda x: x is None)

        # A gradient stays finite exactly when its largest element does.
        peaks = unscale(jax.tree.map(lambda g: _peak(g) if is_inexact(g) else None, grads))
        finite = jnp.array([jnp.isfinite(p) for p in jax.tree.leaves(peaks)], bool).all()
        if axis_name is not None:
            finite = lax.pmin(finite.astype(jnp.int32), axis_name) == 1
        if not only_skips:
            warn_if_never_scaled(finite)

        def run() -> tuple[Tree, Tree]:
            assert wrapped is not None
            true = unscale(grads)
            wide_grads, wide_params = retype((true, params), at_least_float32)
            given = extra | {
                name: _unscaled_if(is_gradient, extra[name], wide_grads)
                for name, is_gradient in gradient_arguments.items()
            }
            updates, new = wrapped.update(wide_grads, state.inner_state, wide_params, **given)
            return narrow_updates(updates, true, new), typed_like(new, state.inner_state)

        def skip() -> tuple[Tree, Tree]:
            return jax.tree.map(_zeros, jax.eval_shape(run)[0]), state.inner_state

        if wrapped is None:
            updates = jax.tree.map(functools.partial(_zero_unless, finite), unscale(grads))
            inner_state = None
        elif not isinstance(finite, jax.core.Tracer):
            updates, inner_state = run() if finite else skip()  # cond would compile on each call
        elif any(map(is_quantized, jax.tree.leaves(state.inner_state, is_quantized))):
            # A cond writes float32 updates to memory, which outweighs what 8-bit state saves.
            updates, new = run()
            updates = jax.tree.map(functools.partial(_zero_unless, finite), updates)
            inner_state = jax.tree.map(functools.partial(jnp.where, finite), new, state.inner_state)
        else:
            updates, inner_state = lax.cond(finite, run, skip)
        scaler = _advance(state._replace(inner_state=None), finite, schedule)
        return updates, scaler._replace(inner_state=inner_state)

    return optax.GradientTransformationExtraArgs(init, update)


_peak = jax.jit(peak)


def _gradient_arguments(extra: dict, grads: Tree) -> dict[str, bool | jax.Array]:
    """Whether each extra argument is the gradient again, as a line search's `grad=` is.

    jit gives each argument its own tracers, so those of the right shapes are compared by value.
    """

    def floats(tree: Tree) -> list[Leaf]:
        leaves = jax.tree.leaves(tree, is_quantized)
        return [x for x in leaves if isinstance(x, jax.typing.ArrayLike) and is_inexact(x)]

    def layout(tree: Tree) -> tuple:
        return jax.tree.structure(tree), [(jnp.shape(x), dtype_of(x)) for x in floats(tree)]

    found = dict[str, bool | jax.Array]()
    for name, value in extra.items():
        if value is grads:
            found[name] = True
        elif not floats(value) or layout(value) != layout(grads):
            continue
        elif name == "grad" or sum(map(jnp.size, floats(value))) > 1:  # a scalar may just be equal
            found[name] = jnp.array(list(map(jnp.array_equal, floats(value), floats(grads)))).all()
    return found


def _unscaled_if(is_gradient: bool | jax.Array, value: Tree, unscaled: Tree) -> Tree:
    if not isinstance(is_gradient, jax.core.Tracer):
        return unscaled if is_gradient else value
    return jax.tree.map(
        lambda u, v: jnp.where(is_gradient, u, typed_like(v, u)) if is_inexact(u) else u,
        unscaled,
        without_frozen(value),
        is_leaf=lambda x: x is None,
    )


def _unscale(scale: jax.Array, grad: Leaf, param: Leaf) -> Leaf:
    if not is_inexact(grad):
        return grad
    wide = at_least_float32(dtype_of(grad))
    dtype = dtype_of(param) if is_inexact(param) else wide
    # XLA fuses a product into the optimizer's loops, but writes a quotient to memory.
    return (jnp.asarray(grad).astype(wide) * (1 / scale.astype(wide))).astype(dtype)


def _zeros(like: Leaf) -> Array:
    is_float0 = like.dtype == jax.dtypes.float0  # the gradient of an integer
    return np.zeros(like.shape, like.dtype) if is_float0 else jnp.zeros_like(like)


def _zero_unless(keep: jax.Array, x: Leaf) -> Leaf:
    is_float0 = getattr(x, "dtype", None) == jax.dtypes.float0
    return x if is_float0 else jnp.where(keep, x, jnp.zeros_like(x))


@jax.jit
def _advance(state: LossScaleState, finite: jax.Array, schedule: _Settings) -> LossScaleState:
    clean = jnp.where(finite, state.clean_steps + 1, 0)
    due = clean >= schedule.growth_interval
    grown = jnp.minimum(state.scale * schedule.growth_factor, schedule.max_scale)
    shrunk = jnp.maximum(state.scale * schedule.backoff_factor, schedule.min_scale)
    total = state.total_skipped
    return state._replace(
        scale=jnp.where(finite, jnp.where(due, grown, state.scale), shrunk),
        clean_steps=jnp.where(due, 0, clean),
        history=jnp.concatenate([~finite[None], state.history[:-1]]),
        window_steps=optax.safe_increment(state.window_steps),
        total_skipped=jnp.where(finite, total, optax.safe_increment(total)),
        consecutive_skipped=jnp.where(finite, 0, optax.safe_increment(state.consecutive_skipped)),
    )


def _checked(schedule: _Settings) -> _Settings:
    """Converts the settings. Those that `optax.inject_hyperparams` traces cannot be checked."""
    tiny, huge = 2.0**-126, 2.0**126  # so that the reciprocal is normal too
    scale = "from 2**-126 to 2**126", lambda v: tiny <= v <= huge
    demands: dict[str, tuple[str, Callable[[float], bool]]] = {
        "growth_factor": ("finite and at least 1", lambda v: 1 <= v <= huge),
        "backoff_factor": ("above 0 and at most 1", lambda v: 0 < v <= 1),
        "growth_interval": ("a whole number from 1", lambda v: 1 <= v < 2**31 and v % 1 == 0),
    }
    known, settings = {}, list[Scalar]()
    for name, value in schedule._asdict().items():
        dtype = np.int32 if name == "growth_interval" else np.float32
        if isinstance(value, jax.core.Tracer):
            settings.append(value.astype(dtype))
            continue
        if isinstance(value, bool | str) or not hasattr(value, "__float__") or np.ndim(value):
            raise TypeError(f"{name} must be a number, not {value!r}.")
        known[name] = float(value)
        demand, holds = demands.get(name, scale)
        if not holds(known[name]):
            raise ValueError(f"{name} must be {demand}, not {value}.")
        settings.append(dtype(known[name]))
    if known.get("min_scale", 0) > known.get("max_scale", np.inf):
        raise ValueError(
            f"min_scale ({schedule.min_scale}) exceeds max_scale ({schedule.max_scale})."
        )
    return _Settings(*settings)
