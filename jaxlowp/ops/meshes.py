"""Arrays on meshes. On an Explicit one, JAX can only type plain forms for others to borrow."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxlowp._compat import SCAN_MIXES_MESHES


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

    return jax.checkpoint(untyped) if SCAN_MIXES_MESHES else untyped


def in_auto_axes(fn: Callable[..., Any], sharding: jax.NamedSharding, *args: Any) -> Any:
    """`on_auto_axes` for an array, a quantized one or None, of which only the sharding is known."""
    if not sharding.mesh.explicit_axes:
        return fn(*args)
    unsharded = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), args)
    if (shapes := jax.eval_shape(fn, *unsharded)) is None:
        return None
    like = jax.tree.map(lambda x: x.update(sharding=fitted(sharding, x.shape)), shapes)
    return on_auto_axes(fn, like)(*args)


def fitted(sharding: jax.NamedSharding, shape: tuple[int, ...]) -> jax.NamedSharding:
    """An array's sharding for one of its quantized leaves, without the axes that do not divide."""
    spec = [
        names if size % shard_count(sharding.mesh, names) == 0 else None
        for names, size in zip(sharding.spec, shape, strict=False)
    ]
    return sharding.update(spec=jax.P(*spec))


def shard_count(mesh: Any, names: Any) -> int:
    """Into how many parts one entry of a partition spec divides its axis."""
    listed = names if isinstance(names, tuple) else (names,)
    return math.prod(mesh.shape.get(name, 1) for name in listed)


def reordered(sharding: Any, order: Sequence[int]) -> Any:
    """The sharding of a transposed array."""
    if sharding is None:
        return None
    spec = (*sharding.spec, *[None] * len(order))
    return sharding.update(spec=jax.P(*(spec[axis] for axis in order)))
