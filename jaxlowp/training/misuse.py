"""Warnings of training steps that run, but learn the wrong thing."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxlowp._types import Tree
from jaxlowp._warnings import warn
from jaxlowp.program.staging import staging
from jaxlowp.quant.array import is_quantized

# The fields of optax's states that hold slow sums or averages of squared gradients.
_SECOND_MOMENTS = ("nu", "n", "e_g", "v_row", "exp_avg_sq", "sum_of_squares", "grad_sum_sq")

# One flag for the process: a state has no identity across jits, and a cached jit is not traced.
_scale_was_read = False


def note_reading(scale: jax.Array) -> None:
    """Records that a loss may have been scaled, and warns if jit is closing over the scale."""
    global _scale_was_read
    _scale_was_read = True
    if isinstance(scale, jax.core.Tracer) or staging() not in ("jit", "lower"):
        return
    if isinstance(lax.stop_gradient(scale), jax.core.Tracer):  # and not, say, under disable_jit
        warn(
            "jit has made the loss scale a constant, so it will not follow the scaler. Pass the "
            "optimizer's state to the jitted function as an argument."
        )


def warn_if_never_scaled(finite: jax.Array) -> None:
    """Ahead of time, an update may be traced before its loss is, so that gets no warning."""
    if _scale_was_read or staging() not in (None, "jit"):
        return
    if isinstance(finite, jax.core.Tracer) or finite:
        warn(
            "The loss scaler divides the gradients by its scale, but no loss was ever scaled. Use "
            "scale_loss or scaled_value_and_grad, or multiply by loss_scale_stats(state).scale."
        )


def warn_of_stalled_moments(state: Tree) -> None:
    """It cannot widen them, since a state must keep its dtypes to be a loop's carry."""

    def moments(node: Tree) -> list[Tree]:
        fields = getattr(node, "_fields", ()) if type(node).__name__.endswith("State") else ()
        return [getattr(node, name) for name in fields if name in _SECOND_MOMENTS]

    found = list(map(moments, jax.tree.leaves(state, lambda node: bool(moments(node)))))
    if any(getattr(x, "dtype", None) == jnp.bfloat16 for x in jax.tree.leaves(found, is_quantized)):
        warn(
            "The optimizer's second moment is bfloat16, in which a slow decay rounds away. Put the "
            "optimizer inside dynamic_loss_scale, and cast a stored state to the dtypes of init."
        )
