"""The parts of a training step that read the loss scaler's state."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxlowp._frameworks import nnx
from jaxlowp._types import ArrayLike, Tree
from jaxlowp.codec.dtypes import at_least_float32
from jaxlowp.program.tracing import Invocation
from jaxlowp.training.dtypes import dtype_of, is_inexact
from jaxlowp.training.frozen import merged, with_frozen_zeros, without_frozen
from jaxlowp.training.loss_scale import HISTORY_LENGTH, LossScaleState
from jaxlowp.training.misuse import note_reading, warn_of_stalled_moments
from jaxlowp.training.placement import check_placement, is_scaler, scalers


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


def _scaler(opt_state: Tree) -> LossScaleState:
    """Finds the only loss scaler, and returns its arrays without any Flax NNX boxes."""
    found = scalers(opt_state)
    if not found:
        raise ValueError(
            "opt_state holds no loss scaler. Build the optimizer with dynamic_loss_scale, "
            "and pass the state that its init or update returned."
        )
    if len(found) > 1:
        raise ValueError(f"opt_state holds {len(found)} loss scalers, but a loss has one scale.")
    return LossScaleState._make([*jax.tree.leaves(found[0][:-1]), None])


def _checked_scale(opt_state: Tree) -> jax.Array:
    scale = _scaler(opt_state).scale
    check_placement(opt_state)
    warn_of_stalled_moments(opt_state)
    return scale


def _scaled(loss: ArrayLike, scale: jax.Array) -> jax.Array:
    note_reading(scale)
    dtype = at_least_float32(dtype_of(loss)) if is_inexact(loss) else jnp.float32
    return jnp.asarray(loss).astype(dtype) * scale.astype(dtype)


def loss_scale_stats(opt_state: Tree) -> LossScaleStats:
    """Reads the scaler, wherever it is in `opt_state`. It works under jit.

    Examples:
        >>> tx = lp.dynamic_loss_scale()
        >>> _, state = tx.update(jnp.inf, tx.init(0.0))
        >>> stats = lp.loss_scale_stats(state)
        >>> float(stats.scale), bool(stats.skipped), int(stats.total_skipped)
        (32768.0, True, 1)
    """
    state = _scaler(opt_state)
    note_reading(state.scale)
    count = jnp.sum(state.history, -1, jnp.int32)
    steps = jnp.minimum(state.window_steps, HISTORY_LENGTH)
    rate = count.astype(jnp.float32) / jnp.maximum(steps, 1).astype(jnp.float32)
    return LossScaleStats(
        state.scale,
        state.history[..., 0],
        steps,
        count,
        rate,
        state.total_skipped,
        state.consecutive_skipped,
    )


def scale_loss(loss: ArrayLike, opt_state: Tree) -> jax.Array:
    """Multiplies a loss by the current scale, in float32 or wider. NaN and infinity pass through.

    Pass the whole optimizer's state. A scaler that comes after an optimizer in a chain, or is
    inside `MultiSteps`, is refused. Anything else that would get scaled gradients is warned of.

    Examples:
        >>> lp.scale_loss(jnp.float16(2), lp.dynamic_loss_scale().init(()))
        Array(131072., dtype=float32)
    """
    return _scaled(loss, _checked_scale(opt_state))


def scaled_value_and_grad(
    loss_fn: Callable, opt_state: Tree, has_aux: bool = False, argnums: int | Sequence[int] = 0
) -> Callable:
    """`jax.value_and_grad`, with the loss as it is and the gradients scaled.

    Gradients that overflow are infinite or NaN, which tells the scaler to skip the step.
    `opt_state` is checked as in `scale_loss`.

    An argument may be a whole NNX or Equinox model. The gradient is None for each leaf that is no
    float array, and zero for a `QuantizedArray`. NNX's Dropout and BatchNorm keep their updates.

    Examples:
        >>> state = lp.dynamic_loss_scale(init_scale=8).init(())
        >>> [float(v) for v in lp.scaled_value_and_grad(jnp.square, state)(3.0)]
        [9.0, 48.0]
    """
    scale = _checked_scale(opt_state)
    numbers = [argnums] if isinstance(argnums, int) else list(argnums)

    def value_and_grad(*args: Any, **kwargs: Any) -> tuple[Any, Tree]:
        real = nnx.Mutables(call := Invocation(args, kwargs, nnx.as_pytree(loss_fn)), nnx.is_state)
        if not all(-len(args) <= n < len(args) for n in numbers):
            raise TypeError(
                f"argnums is {argnums}, but there are {len(args)} positional arguments."
            )

        def scaled(floats: dict[int, Tree]) -> Tree:
            copy = tuple(merged(floats[n], x) if n in floats else x for n, x in enumerate(args))
            out, changes = real.run_on_copy(Invocation.run, call._replace(args=copy))
            if has_aux != (isinstance(out, tuple | list) and len(out) == 2):
                raise TypeError(
                    "loss_fn must return a loss, or with has_aux=True a pair (loss, aux)."
                )
            return _scaled(out[0] if has_aux else out, scale), (out, changes)

        floats = {n % len(args): without_frozen(args[n], is_inexact) for n in numbers}
        grads, (out, changes) = jax.grad(scaled, has_aux=True)(floats)
        results = tuple(with_frozen_zeros(grads[n % len(args)], args[n]) for n in numbers)
        real.write_back(changes)
        return out, results[0] if isinstance(argnums, int) else results

    return value_and_grad


def share_loss_scale(source: Tree, target: Tree) -> Tree:
    """Returns the optimizer state `target`, with the loss scale of `source`.

    For optimizers that alternate under one scale, as in a GAN: call it before each one's step. An
    overflow, NaN or infinity, in either then lowers the scale for both, and skips only its step.

    Examples:
        >>> tx = lp.dynamic_loss_scale()
        >>> _, overflowed = tx.update(jnp.inf, tx.init(0.0))
        >>> float(lp.loss_scale_stats(lp.share_loss_scale(overflowed, tx.init(0.0))).scale)
        32768.0
    """
    shared, _ = _scaler(source), _scaler(target)

    def replace(node: Tree) -> Tree:
        if not is_scaler(node):
            return node
        # Copies, since one buffer cannot be donated twice. Any boxes stay.
        fields = {
            name: jax.tree.map(
                lambda _, name=name: jnp.copy(getattr(shared, name)), getattr(node, name)
            )
            for name in ("scale", "clean_steps")
        }
        return node._replace(**fields)

    return jax.tree.map(replace, target, is_leaf=is_scaler)


def unless_skipped(opt_state: Tree, new: Tree, old: Tree) -> Tree:
    """Returns `old` if the step that gave `opt_state` was skipped, and otherwise `new`.

    A scaler's own state inside the trees always comes from `new`, so that its scale can fall.

    Examples:
        >>> tx = lp.dynamic_loss_scale()
        >>> _, state = tx.update(jnp.nan, tx.init(0.0))
        >>> float(lp.unless_skipped(state, {"mean": jnp.nan}, {"mean": 0.5})["mean"])
        0.5
    """
    skipped = _scaler(opt_state).history[..., 0]

    def choose(new: Tree, old: Tree) -> Tree:
        if is_scaler(new) or not (hasattr(new, "dtype") or type(new) in (bool, int, float)):
            return new
        if is_inexact(new) and hasattr(new, "dtype") and hasattr(old, "dtype"):
            old = old.astype(dtype_of(new))
        return jnp.where(skipped, old, new)

    return jax.tree.map(choose, new, old, is_leaf=is_scaler)
