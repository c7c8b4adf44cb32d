"""Moves what was read onto devices, also those of several processes."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding

from jaxlowp._types import Leaf, Tree
from jaxlowp.codec.dtypes import can_compute_in
from jaxlowp.ops.hosts import put_on_devices


def is_key(x: Leaf) -> bool:
    return hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def current_sharding(spec: jax.P) -> jax.NamedSharding:
    if jax.sharding.get_abstract_mesh().empty:
        raise ValueError(f"{spec} needs a mesh: give a NamedSharding, or use jax.set_mesh.")
    return jax.device_put(np.int8(0), jax.P()).sharding.update(spec=spec)  # which has its devices


def to_device(x: Tree, sharding: Sharding | None = None) -> Tree:
    """Makes JAX arrays of NumPy's, except for those that JAX would narrow or cannot hold."""
    return jax.tree.map(lambda leaf: _put(leaf, sharding), x)


def _put(x: Leaf, sharding: Sharding | None) -> Leaf:
    if isinstance(x, np.ndarray):
        if not can_compute_in(x.dtype) or jax.dtypes.canonicalize_dtype(x.dtype) != x.dtype:
            return x
        if sharding is None:
            return jnp.asarray(x)
    if sharding is None:
        return x
    if is_key(x):
        data = put_on_devices(jax.random.key_data(x), sharding)
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(x))
    return put_on_devices(x, sharding)
