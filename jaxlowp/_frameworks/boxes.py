"""The sharding that Flax's boxes ask for: NNX's variables, and Linen's `Partitioned`."""

import math
import sys

import jax

from jaxlowp._frameworks import nnx
from jaxlowp._frameworks.recognize import is_instance
from jaxlowp._types import Mesh, Tree

# The metadata that shards an NNX optimizer's variable. The first that is present counts.
_SHARDING_KEYS = ("optimizer_sharding", "out_sharding", "sharding_names")
_MOST_GUESSED_SHARDS = 64


def is_partitioned(node: Tree) -> bool:
    return is_instance(node, "flax.core", "Partitioned")


def is_optimizer_array(node: Tree) -> bool:
    """Whether it is a variable in which `nnx.Optimizer` has put an array, and not a spec."""
    return is_instance(node, "flax.nnx", "OptArray") and hasattr(node, "shape")


def linen_shard_counts(box: Tree) -> list[int]:
    """Into how many parts each axis of a `Partitioned` array may be divided."""
    shape = box.value.shape
    return _shard_counts(box.names, shape, box.mesh, getattr(box, "rules", None))


def shard_like(variable: nnx.Variable, like: nnx.Variable, shape: tuple[int, ...]) -> None:
    """Gives a bare variable the sharding of `like`, which has `shape`, on the axes that divide."""
    metadata, own = like.get_metadata(), variable.get_metadata()
    keys = [key for key in _SHARDING_KEYS if metadata.get(key)]
    (value,) = jax.tree.leaves(variable) or [None]
    if not keys or not hasattr(value, "shape") or own.keys() & _SHARDING_KEYS:
        return
    names, mesh, rules = metadata[keys[0]], metadata.get("mesh"), metadata.get("sharding_rules")
    if isinstance(names, jax.NamedSharding):
        mesh = names.mesh
        names = names.spec
    axes = zip(names, value.shape, _shard_counts(names, shape, mesh, rules), strict=False)
    names = tuple(name if size % count == 0 else None for name, size, count in axes)
    key = "sharding_names" if "sharding_names" in keys else "out_sharding"
    placement = {k: metadata[k] for k in ("sharding_rules", "eager_sharding") if k in metadata}
    sharded = type(variable)(value, mesh=mesh, **placement, **{key: names})
    if key == "sharding_names":  # Later versions of Flax shard a value as they make its variable.
        (spec,) = jax.tree.leaves(sys.modules["flax.nnx"].get_partition_spec(sharded))
        used = set(jax.tree.leaves(tuple(spec)))
        if (axes := jax.sharding.get_abstract_mesh().auto_axes) and used <= set(axes):
            sharded = jax.lax.with_sharding_constraint(sharded, spec)
    variable.copy_from(sharded)


def _shard_counts(names: Tree, shape: tuple[int, ...], mesh: Mesh | None, rules: Tree) -> list[int]:
    """Where the mesh or the meaning of a name is yet unknown, it allows for all the devices."""
    sizes = (jax.sharding.get_abstract_mesh() if mesh is None else mesh).shape
    rules = (*(rules or ()), *sys.modules["flax.core.spmd"].get_logical_axis_rules())

    def count(name: Tree, size: int, rules: tuple) -> int:
        if isinstance(name, tuple | list):
            return math.gcd(size, math.prod(count(part, size, rules) for part in name))
        if meanings := [meaning for alias, meaning in rules if alias == name]:
            return math.lcm(*(count(meaning, size, ()) for meaning in meanings))
        if name in sizes or not isinstance(name, str):
            return sizes.get(name, 1)
        most = math.gcd(size, jax.device_count())
        return max(n for n in range(1, _MOST_GUESSED_SHARDS + 1) if most % n == 0)

    padded = (*names, *[None] * len(shape))
    return [count(name, size, rules) for name, size in zip(padded, shape, strict=False)]
