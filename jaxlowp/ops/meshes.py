"""Arrays on meshes. On an Explicit one, JAX can only type plain forms for others to borrow."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils


def is_explicit(*trees: Any) -> bool:
    return any(jax.typeof(x).sharding.mesh.explicit_axes for x in jax.tree.leaves(trees))


def result_type(fn: Callable[..., Any], *args: Any) -> Any:
    """What `jax.typeof` would say of each result, without computing any."""
    program, result = jax.make_jaxpr(fn, return_shape=True)(*args)
    return jax.tree.unflatten(jax.tree.structure(result), program.out_avals)


def on_auto_axes(fn: Callable[..., Any], like: Any) -> Callable[..., Any]:
    """`fn`, with XLA left to shard its steps, and its results sharded as the types in `like`."""
    meshes = [kind.sharding.mesh for kind in jax.tree.leaves(like)]
    if (mesh := next((mesh for mesh in meshes if mesh.explicit_axes), None)) is None:
        return fn

    def sharding(kind: Any) -> jax.NamedSharding:
        return jax.NamedSharding(mesh, kind.sharding.spec)

    def untyped(*args: Any) -> Any:
        results = jax.tree.map(sharding, like)
        with jax.sharding.use_abstract_mesh(mesh):
            return jax.sharding.auto_axes(fn, axes=mesh.explicit_axes, out_sharding=results)(*args)

    return untyped


def reordered(sharding: Any, order: Sequence[int]) -> Any:
    """The sharding of a transposed array."""
    if sharding is None:
        return None
    spec = (*sharding.spec, *[None] * len(order))
    return sharding.update(spec=jax.P(*(spec[axis] for axis in order)))


def gathered(x: Any) -> np.ndarray:
    """The whole array on this host. If it spans processes, all of them must call this."""
    if isinstance(x, jax.Array) and not x.is_fully_addressable:
        x = multihost_utils.process_allgather(x, tiled=True)
    return np.asarray(x)


def spread(x: Any, sharding: Any) -> jax.Array:
    """Places an array that each process holds whole."""
    if sharding.is_fully_addressable:
        return jax.device_put(x, sharding)
    # `device_put` would compare the processes' copies, and NaN is not equal to itself.
    host = np.asarray(x, jax.typeof(x).dtype)
    return jax.make_array_from_callback(host.shape, sharding, host.__getitem__)
