"""The partition specs of quantized arrays."""

from collections.abc import Sequence

import jax
from jax.sharding import NamedSharding, PartitionSpec

from jaxlowp._checks import prefix_errors
from jaxlowp._types import AxisNames, Leaf, Tree
from jaxlowp.quant.array import QuantizedArray, blocks_of, is_quantized, stored_scaling, with_leaves
from jaxlowp.quant.paths import named_leaves


def partition_specs(tree: Tree, specs: Tree) -> Tree:
    """Turns the partition specs of a tree of weights into those of the quantized tree.

    Args:
        tree: The quantized tree, or its `jax.eval_shape`.
        specs: A `PartitionSpec` or `NamedSharding` for each weight, or for whole subtrees. With
            shardings, one that would cut a block is refused.

    Examples:
        >>> q = lp.quantize(jnp.ones((8, 64)), "int8")
        >>> specs = lp.partition_specs(q, jax.P("data", "model"))
        >>> tuple(specs.data), tuple(specs.scales)
        (('data', 'model'), ('data', None))
    """
    names, leaves, structure = named_leaves(tree)
    flat: list[Leaf] = []
    jax.tree.map(
        lambda spec, part: flat.extend([spec] * len(jax.tree.leaves(part, is_leaf=is_quantized))),
        specs,
        tree,
        is_leaf=lambda spec: spec is None or isinstance(spec, PartitionSpec),
    )
    for i, leaf in enumerate(leaves):
        if is_quantized(leaf) and flat[i] is not None:
            with prefix_errors(names[i]):
                flat[i] = _leaf_specs(leaf, flat[i])
    return structure.unflatten(flat)


def _leaf_specs(q: QuantizedArray, given: PartitionSpec | NamedSharding) -> QuantizedArray:
    spec, mesh = (given.spec, given.mesh) if isinstance(given, NamedSharding) else (given, None)
    if not isinstance(spec, PartitionSpec) or len(spec) > q.ndim:
        raise ValueError(f"{given!r} is not a partition spec for shape {q.shape}.")
    blocks = blocks_of(q)
    blocks.check_shards(spec, mesh)
    axes = (*spec, *[None] * (q.ndim - len(spec)))
    per_block = [None if blocks.nominal.get(a, 1) is None else name for a, name in enumerate(axes)]

    def make(names: Sequence[AxisNames]) -> PartitionSpec | NamedSharding:
        return PartitionSpec(*names) if mesh is None else NamedSharding(mesh, PartitionSpec(*names))

    scaling = stored_scaling(q).map_blocks(lambda _: make(per_block))
    scaling = scaling._replace(tensor_scale=make(axes[:-2]) if q.scheme.tensor_scale else None)
    return with_leaves(q, make(axes), scaling)
