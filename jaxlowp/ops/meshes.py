"""Sharding helpers. On an Explicit mesh, a reference implementation gives the output shardings."""

import math
from collections.abc import Callable, Sequence

import jax

from jaxlowp._jax.compat import SCAN_MIXES_MESHES
from jaxlowp._types import ArrayType, AxisNames, Mesh, Tree


def is_explicit(*trees: Tree) -> bool:
    return any(jax.typeof(x).sharding.mesh.explicit_axes for x in jax.tree.leaves(trees))


def result_type(fn: Callable[..., Tree], *args: Tree) -> Tree:
    """What `jax.typeof` would say of each result, without computing any."""
    program, result = jax.make_jaxpr(fn, return_shape=True)(*args)
    return jax.tree.unflatten(jax.tree.structure(result), program.out_avals)


def with_out_types(fn: Callable[..., Tree], like: Tree) -> Callable[..., Tree]:
    """Wraps `fn` so that XLA shards its inside, and its results are sharded as the avals `like`."""
    meshes = [aval.sharding.mesh for aval in jax.tree.leaves(like)]
    if (mesh := next((mesh for mesh in meshes if mesh.explicit_axes), None)) is None:
        return fn

    def sharding(aval: ArrayType) -> jax.NamedSharding:
        return jax.NamedSharding(mesh, aval.sharding.spec)

    def untyped(*args: Tree) -> Tree:
        results = jax.tree.map(sharding, like)
        with jax.sharding.use_abstract_mesh(mesh):
            return jax.sharding.auto_axes(fn, axes=mesh.explicit_axes, out_sharding=results)(*args)

    return jax.checkpoint(untyped) if SCAN_MIXES_MESHES else untyped


def call_with_out_sharding(
    fn: Callable[..., Tree], sharding: jax.NamedSharding, *args: Tree
) -> Tree:
    """Calls `fn` through `with_out_types`, given only the sharding of its result.

    The result may be an array, a quantized array or None.
    """
    if not sharding.mesh.explicit_axes:
        return fn(*args)
    unsharded = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), args)
    if (shapes := jax.eval_shape(fn, *unsharded)) is None:
        return None
    like = jax.tree.map(lambda x: x.update(sharding=sharding_for_leaf(sharding, x.shape)), shapes)
    return with_out_types(fn, like)(*args)


def sharding_for_leaf(sharding: jax.NamedSharding, shape: tuple[int, ...]) -> jax.NamedSharding:
    """Adapts an array's sharding to a quantized leaf, without mesh axes that do not divide it."""
    spec = [
        names if size % shard_count(sharding.mesh, names) == 0 else None
        for names, size in zip(sharding.spec, shape, strict=False)
    ]
    return sharding.update(spec=jax.P(*spec))


def shard_count(mesh: Mesh, names: AxisNames) -> int:
    """Into how many parts one entry of a partition spec divides its axis."""
    listed = names if isinstance(names, tuple) else (names,)
    return math.prod(mesh.shape.get(name, 1) for name in listed)


def transposed_sharding(
    sharding: jax.NamedSharding | None, order: Sequence[int]
) -> jax.NamedSharding | None:
    """The sharding of a transposed array."""
    if sharding is None:
        return None
    spec = (*sharding.spec, *[None] * len(order))
    return sharding.update(spec=jax.P(*(spec[axis] for axis in order)))
