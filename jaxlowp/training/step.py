"""The parts of a training step that read the loss scaler's state."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxlowp.training.leaves import at_least_float32, dtype_of, is_inexact
from jaxlowp.training.loss_scale import LossScaleState


class LossScaleStats(NamedTuple):
    """What `loss_scale_stats` returns.

    Attributes:
        scale: The scale for the next step.
        skipped: Whether the last step overflowed.
        window_steps: How many steps the window covers, up to 100.
        overflow_count: How many of those overflowed.
        overflow_rate: Their share, or 0 before the first step.
        total_skipped: How many steps overflowed since `init`.
        consecutive_skipped: How many overflowed in a row, up to the last.
    """

    scale: jax.Array
    skipped: jax.Array
    window_steps: jax.Array
    overflow_count: jax.Array
    overflow_rate: jax.Array
    total_skipped: jax.Array
    consecutive_skipped: jax.Array


def _is_scaler(node: Any) -> bool:
    return isinstance(node, LossScaleState)


def _scalers(tree: Any) -> list[LossScaleState]:
    outer = filter(_is_scaler, jax.tree.leaves(tree, is_leaf=_is_scaler))
    return [found for state in outer for found in (state, *_scalers(state.inner_state))]


def _scaler(opt_state: Any) -> LossScaleState:
    """The one scaler's own arrays, out of any boxes that Flax NNX put them in."""
    found = _scalers(opt_state)
    if not found:
        raise ValueError(
            "opt_state holds no loss scaler. Build the optimizer with dynamic_loss_scale, "
            "and pass the state that its init or update returned."
        )
    if len(found) > 1:
        raise ValueError(f"opt_state holds {len(found)} loss scalers, but a loss has one scale.")
    return LossScaleState._make([*jax.tree.leaves(found[0][:-1]), None])


def loss_scale_stats(opt_state: Any) -> LossScaleStats:
    """Reads the scaler, wherever it is in `opt_state`. It works under jit.

    Examples:
        >>> tx = lp.dynamic_loss_scale()
        >>> _, state = tx.update(jnp.inf, tx.init(0.0))
        >>> stats = lp.loss_scale_stats(state)
        >>> float(stats.scale), bool(stats.skipped), int(stats.total_skipped)
        (32768.0, True, 1)
    """
    state = _scaler(opt_state)
    count = jnp.sum(state.history, -1, jnp.int32)
    rate = count.astype(jnp.float32) / jnp.maximum(state.window_steps, 1).astype(jnp.float32)
    return LossScaleStats(
        state.scale,
        state.history[..., 0],
        state.window_steps,
        count,
        rate,
        state.total_skipped,
        state.consecutive_skipped,
    )


def scale_loss(loss: Any, opt_state: Any) -> jax.Array:
    """Multiplies a loss by the current scale, in float32 or wider. NaN and infinity pass through.

    Examples:
        >>> lp.scale_loss(jnp.float16(2), lp.dynamic_loss_scale().init(()))
        Array(131072., dtype=float32)
    """
    dtype = at_least_float32(dtype_of(loss)) if is_inexact(loss) else jnp.float32
    return jnp.asarray(loss).astype(dtype) * _scaler(opt_state).scale.astype(dtype)


def scaled_value_and_grad(
    loss_fn: Callable, opt_state: Any, has_aux: bool = False, argnums: int | Sequence[int] = 0
) -> Callable:
    """`jax.value_and_grad`, with the loss as it is and the gradients scaled.

    Gradients that overflow are infinite or NaN, which tells the scaler to skip the step.

    Examples:
        >>> state = lp.dynamic_loss_scale(init_scale=8).init(())
        >>> [float(v) for v in lp.scaled_value_and_grad(jnp.square, state)(3.0)]
        [9.0, 48.0]
    """
    scaler = _scaler(opt_state)

    def scaled(*args: Any, **kwargs: Any) -> Any:
        out = loss_fn(*args, **kwargs)
        if has_aux != (isinstance(out, tuple | list) and len(out) == 2):
            raise TypeError("loss_fn must return a loss, or with has_aux=True a pair (loss, aux).")
        return scale_loss(out[0] if has_aux else out, scaler), out

    def value_and_grad(*args: Any, **kwargs: Any) -> Any:
        grads, out = jax.grad(scaled, argnums, has_aux=True)(*args, **kwargs)
        return out, grads

    return value_and_grad


def unless_skipped(opt_state: Any, new: Any, old: Any) -> Any:
    """Returns `old` if the step that gave `opt_state` was skipped, and otherwise `new`.

    A scaler's own state inside the trees always comes from `new`, so that its scale can fall.

    Examples:
        >>> tx = lp.dynamic_loss_scale()
        >>> _, state = tx.update(jnp.nan, tx.init(0.0))
        >>> float(lp.unless_skipped(state, {"mean": jnp.nan}, {"mean": 0.5})["mean"])
        0.5
    """
    skipped = loss_scale_stats(opt_state).skipped

    def choose(new: Any, old: Any) -> Any:
        if _is_scaler(new) or not (hasattr(new, "dtype") or type(new) in (bool, int, float)):
            return new
        if is_inexact(new) and hasattr(new, "dtype") and hasattr(old, "dtype"):
            old = old.astype(dtype_of(new))
        return jnp.where(skipped, old, new)

    return jax.tree.map(choose, new, old, is_leaf=_is_scaler)
