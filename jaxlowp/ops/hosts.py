"""Arrays to and from the host, also those that span processes."""

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxlowp._types import Array


def gather_to_host(x: Array) -> np.ndarray:
    """The whole array on this host. If it spans processes, all of them must call this."""
    if isinstance(x, jax.Array) and not x.is_fully_addressable:
        x = multihost_utils.process_allgather(x, tiled=True)
    return np.asarray(x)


def put_on_devices(x: Array, sharding: jax.sharding.Sharding) -> jax.Array:
    """Shards an array of which each process holds a full copy."""
    if sharding.is_fully_addressable:
        return jax.device_put(x, sharding)
    # `device_put` would compare the processes' copies, and NaN is not equal to itself.
    host = np.asarray(x, jax.typeof(x).dtype)
    return jax.make_array_from_callback(host.shape, sharding, host.__getitem__)
