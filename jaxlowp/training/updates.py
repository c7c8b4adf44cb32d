"""Parameter updates that survive rounding to 16 bits."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp

from jaxlowp.codec.stochastic import check_key
from jaxlowp.ops.convert import cast
from jaxlowp.training.leaves import at_least_float32, dtype_of, is_inexact


def apply_updates(params: Any, updates: Any, *, key: jax.Array | None = None) -> Any:
    """Adds updates to parameters, in float32 or wider, and keeps each parameter's dtype.

    With a key, which must be new on each step, sums round stochastically into bfloat16 and
    float16, so that small updates add up instead of vanishing. A zero or None update changes
    nothing. NaN and infinity pass through, and overflow gives infinity.

    Examples:
        >>> params, updates = jnp.ones(10_000, jnp.bfloat16), jnp.full(10_000, 0.001)
        >>> new = lp.apply_updates(params, updates, key=jax.random.key(0))
        >>> round(float(new.astype(jnp.float32).mean()), 3)
        1.001
    """
    if key is not None:
        check_key(key)
    count = itertools.count()

    def apply(update: Any, param: Any) -> Any:
        if update is None or param is None or dtype_of(update) == jax.dtypes.float0:
            return param
        dtype = dtype_of(param)
        wide = at_least_float32(dtype) if is_inexact(param) else dtype
        total = jnp.asarray(param).astype(wide) + jnp.asarray(update).astype(wide)
        if key is None or wide == dtype:
            return total.astype(dtype)
        return cast(total, dtype, rounding="stochastic", key=jax.random.fold_in(key, next(count)))

    return jax.tree.map(apply, updates, params, is_leaf=lambda x: x is None)
