"""Control over what XLA fuses. It changes speed, never a result."""

import jax
import jax.numpy as jnp
from jax import lax

# In these versions the CPU backend drops barriers before it fuses.
_BARRIERS_VANISH = jax.__version_info__ < (0, 12, 0)


def once(x: jax.Array) -> jax.Array:
    """Has an array computed once, and not again in each loop that reads or broadcasts it."""
    x = lax.optimization_barrier(x)
    return (
        lax.platform_dependent(x, cpu=_costly_copy, default=lambda x: x) if _BARRIERS_VANISH else x
    )


def _costly_copy(x: jax.Array) -> jax.Array:
    """XLA never repeats a division, and only the compiler after it sees that this one is by 1."""
    bits = lax.bitcast_convert_type(x, jnp.dtype(f"uint{8 * x.dtype.itemsize}"))
    return lax.bitcast_convert_type(lax.div(bits, (bits | 1) & 1), x.dtype)
