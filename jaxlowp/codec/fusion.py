"""Control over what XLA fuses. It changes speed, never a result."""

import jax
import jax.numpy as jnp
from jax import lax

# In these versions the CPU backend drops barriers before it fuses.
_BARRIERS_VANISH = jax.__version_info__ < (0, 12, 0)


def once(x: jax.Array) -> jax.Array:
    """Has an array computed once, and not again in each loop that reads or broadcasts it."""
    # A TPU would pad a last axis of size 1 to 128 in memory.
    units = [axis for axis, size in enumerate(x.shape) if size == 1]
    x = lax.optimization_barrier(lax.squeeze(x, units))
    if _BARRIERS_VANISH:
        x = lax.platform_dependent(x, cpu=_costly_copy, default=lambda x: x)
    return lax.expand_dims(x, units)


def once_on_cpu(x: jax.Array) -> jax.Array:
    """`once`, where it only helps vectorization and would cost an accelerator bandwidth."""
    return lax.platform_dependent(x, cpu=once, default=lambda x: x)


def hidden_one(x: jax.Array) -> jax.Array:
    """Ones that XLA takes to depend on the integers `x`. The compiler after it folds them."""
    return (x | 1) & 1


def _costly_copy(x: jax.Array) -> jax.Array:
    """XLA never repeats a division."""
    bits = lax.bitcast_convert_type(x, jnp.dtype(f"uint{8 * x.dtype.itemsize}"))
    return lax.bitcast_convert_type(lax.div(bits, hidden_one(bits)), x.dtype)
