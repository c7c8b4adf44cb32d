"""On an Explicit mesh, JAX can only type plain forms. Other forms borrow the types of those."""

from collections.abc import Callable, Sequence
from typing import Any

import jax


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
