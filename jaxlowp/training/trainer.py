"""A whole training step with loss scaling, whose parts cannot be put together wrongly."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxlowp._frameworks import nnx
from jaxlowp._types import AxisNames, Tree
from jaxlowp.codec.dtypes import at_least_float32
from jaxlowp.training import replicas, statistics
from jaxlowp.training.dtypes import (
    Optimizer,
    as_transformation,
    is_inexact,
    retype,
    typed_like,
)
from jaxlowp.training.frozen import merged, without_frozen
from jaxlowp.training.loss_scale import dynamic_loss_scale
from jaxlowp.training.placement import scalers
from jaxlowp.training.step import loss_scale_stats, scaled_value_and_grad
from jaxlowp.training.updates import apply_updates_at_step


class ScaledTraining(NamedTuple):
    """What `scaled_training` returns.

    Attributes:
        init: `init(params)` gives the optimizer's state.
        step: `step(params, state, *batch)` gives the new two, and what the loss function returned.
    """

    init: Callable
    step: Callable


def scaled_training(
    loss_fn: Callable,
    optimizer: Optimizer,
    *,
    has_aux: bool = False,
    average_over: AxisNames = None,
    **scaler: Any,
) -> ScaledTraining:
    """A pure training step that scales the loss, and wraps the optimizer in the scaler itself.

    A step with a NaN or infinite gradient leaves the parameters, the optimizer and the statistics
    of NNX's BatchNorm as they were, and an `eqx.nn.State` in `aux` is then the one that went in.
    Quantized arrays, such state and leaves that are no floats do not train. 16-bit parameters
    round stochastically, so that small updates add up, with the same bits on every replica.

    Args:
        loss_fn: `loss_fn(params, *batch)`. `params` is any pytree, or an NNX or Equinox model.
        optimizer: An optax transformation without a loss scaler. It is given the unscaled `value`,
            `grad` and `value_fn`, which `reduce_on_plateau` and line searches need.
        has_aux: Whether `loss_fn` returns a pair `(loss, aux)`.
        average_over: In `pmap` or `shard_map`, the axis or axes along which replicas hold the same
            parameters. The loss, its gradients and NNX's BatchNorm statistics are averaged over
            it, once, and all replicas skip together. `aux` stays each replica's own.
        **scaler: Settings for `dynamic_loss_scale`.

    Examples:
        >>> init, step = lp.scaled_training(lambda w, x: (w * x) ** 2, optax.sgd(0.25))
        >>> params, state, loss = jax.jit(step)(1.0, init(1.0), 1.0)
        >>> float(params), float(loss)
        (0.5, 1.0)
    """
    axes = replicas.names(average_over, "average_over")
    skipping = dict.fromkeys(axes + replicas.names(scaler.pop("axis_name", None), "axis_name"))
    tx = dynamic_loss_scale(
        as_transformation(optimizer), axis_name=tuple(skipping) or None, **scaler
    )

    def with_loss(change: Callable, out: Any) -> Any:
        is_pair = isinstance(out, tuple | list) and len(out) == 2
        return (change(out[0], axes), out[1]) if is_pair else change(out, axes)

    def local_loss(*args: Any, **kwargs: Any) -> Any:
        return with_loss(replicas.local, loss_fn(*args, **kwargs))

    def init(params: Tree) -> Tree:
        if len(scalers(state := tx.init(_trainable(params)))) > 1:
            raise ValueError("optimizer holds a loss scaler, and scaled_training adds its own.")
        return state

    def evaluate(params: Tree, state: Tree, args: tuple, kwargs: dict) -> tuple[Any, Tree, Tree]:
        """What `loss_fn` returns, the scaled gradients, and `params` after the forward pass."""
        new = merged(replicas.local(_trainable(params), axes), params)
        out, grads = scaled_value_and_grad(local_loss, state, has_aux)(new, *args, **kwargs)
        grads = statistics.without_equinox_state(_trainable(grads))
        return with_loss(replicas.mean, out), replicas.mean(grads, axes, _trainable(params)), new

    def step(params: Tree, state: Tree, *args: Any, **kwargs: Any) -> tuple[Tree, Tree, Any]:
        replicas.check_rounding(params, state, axes)
        given = statistics.equinox_states((params, args, kwargs))
        batch, trainable = statistics.copied((args, kwargs)), _trainable(params)
        out, grads, new = evaluate(params, state, args, kwargs)

        def loss_of(out: Any) -> jax.Array:
            return retype(out[0] if has_aux else out, at_least_float32)

        def at_trial(trial: Tree) -> tuple[jax.Array, Tree]:
            full = merged(typed_like(trial, trainable), params)
            out, grads, _ = evaluate(full, state, *statistics.copied(batch))
            scale = loss_scale_stats(state).scale
            wide = retype(grads, at_least_float32)
            return loss_of(out), jax.tree.map(lambda g: g / scale.astype(g.dtype), wide)

        extra = {"value": loss_of(out), "grad": grads, "value_fn": _differentiable(at_trial)}
        updates, new_state = tx.update(grads, state, trainable, **extra)
        new = statistics.with_flax_state(params, new, new_state, axes)
        if has_aux:
            out = out[0], statistics.with_equinox_state(out[1], given, new_state)
        updates = statistics.without_equinox_state(updates)
        new = apply_updates_at_step(new, updates, state.inner_state, state.window_steps)
        return new, new_state, out

    return ScaledTraining(init, step)


def _differentiable(value_and_grad: Callable) -> Callable:
    """Returns the value alone, with the given gradient. A line search's own would not be scaled."""

    @jax.custom_jvp
    def value(params: Tree) -> jax.Array:
        return value_and_grad(params)[0]

    @value.defjvp
    def jvp(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
        loss, grads = value_and_grad(*primals)
        terms = jax.tree.map(lambda g, t: (g * t).real.sum().astype(loss.dtype), grads, *tangents)
        return loss, sum(jax.tree.leaves(terms), jnp.zeros_like(loss))

    return lambda params: value(params)  # optax reads the signature


def _trainable(tree: Tree) -> Tree:
    def emptied(node: Tree) -> Tree:
        return jax.tree.map(lambda _: None, node) if nnx.is_state(node) else node

    return without_frozen(jax.tree.map(emptied, tree, is_leaf=nnx.is_state), is_inexact)
