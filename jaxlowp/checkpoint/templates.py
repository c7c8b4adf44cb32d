"""Loads into the structure and the shardings of a template."""

import jax

from jaxlowp._types import Leaf, Tree
from jaxlowp.checkpoint.placing import current_sharding, to_device
from jaxlowp.checkpoint.reading import Stored
from jaxlowp.ops.meshes import sharding_for_leaf
from jaxlowp.quant.array import is_quantized
from jaxlowp.quant.paths import leaves_with_paths

Keys = tuple[str, ...]


def load_like(stored: dict[Keys, Stored], like: Tree) -> Tree:
    paths, templates, structure = leaves_with_paths(like)
    for keys in sorted(set(paths) ^ set(stored)):
        there, absent = ("the file", "like") if keys in stored else ("like", "the file")
        raise ValueError(f"{'/'.join(keys)} is in {there}, but not in {absent}.")
    widened = set[Keys]()
    for keys, template in zip(paths, templates, strict=True):
        spec = stored[keys].spec
        found, wanted = _signature(spec), _signature(template)
        # A counter is often a Python number before the first step, and an array after it.
        are_scalars = all(getattr(x, "shape", ()) == () for x in (spec, template))
        agree = found == wanted or (are_scalars and "a Python value" in (found, wanted))
        if _is_narrow_state(keys, stored, template):
            widened.add(keys)
        elif not agree and not _has_other_block_layout(keys, stored, template):
            raise ValueError(f"{'/'.join(keys)} is {found} in the file, but {wanted} in like.")
    leaves = (
        stored[k].read().astype("float32") if k in widened else stored[k].read() for k in paths
    )
    return structure.unflatten([_place(x, t) for x, t in zip(leaves, templates, strict=True)])


def _is_inside(keys: Keys, stored: dict[Keys, Stored], field: str) -> bool:
    """Whether a leaf belongs to the optimizer that a state with this field wraps."""
    return any(key == "inner_state" and (*keys[:i], field) in stored for i, key in enumerate(keys))


def _is_narrow_state(keys: Keys, stored: dict[Keys, Stored], template: Leaf) -> bool:
    """A file may hold a loss scaler's inner state in bfloat16, which widens exactly."""
    spec = stored[keys].spec
    return (
        _is_inside(keys, stored, "clean_steps")
        and _signature(spec).startswith("bfloat16[")
        and _signature(template) == f"float32{list(spec.shape)}"
    )


def _has_other_block_layout(keys: Keys, stored: dict[Keys, Stored], template: Leaf) -> bool:
    """Which leaves `quantize_state` packs, and in what blocks, depends on its version and mesh.

    It goes on with each leaf as it finds it.
    """
    pair = stored[keys].spec, template
    kinds = {(getattr(x, "shape", None), getattr(x, "dtype", None)) for x in pair}
    elements = {x.scheme.element for x in pair if is_quantized(x)}
    return _is_inside(keys, stored, "steps") and len(kinds) == len(elements) == 1


def _signature(x: Leaf) -> str:
    if not hasattr(x, "dtype"):
        return "a Python value"
    storage = f" in {x.scheme.name}" if is_quantized(x) else ""
    return f"{x.dtype}{list(x.shape)}{storage}"


def _place(leaf: Leaf, template: Leaf) -> Leaf:
    def put(x: Leaf, like: Leaf) -> Leaf:
        sharding = getattr(like, "sharding", None)
        if sharding is None or not getattr(like, "committed", True):
            return to_device(x)
        mesh = getattr(sharding, "mesh", None)  # after eval_shape it names axes, not devices
        if isinstance(mesh, jax.sharding.AbstractMesh):
            return to_device(x, current_sharding(sharding.spec) if any(sharding.spec) else None)
        return to_device(x, sharding)

    if leaf is not None and len({jax.tree.structure(x) for x in (leaf, template)}) > 1:
        like = jax.tree.leaves(template)[0]
        return jax.tree.map(lambda x: put(x, _sharded_like(like, x.shape)), leaf)
    return template if leaf is None else jax.tree.map(put, leaf, template)


def _sharded_like(like: Leaf, shape: tuple[int, ...]) -> jax.ShapeDtypeStruct:
    sharding = getattr(like, "sharding", None) if getattr(like, "committed", True) else None
    if isinstance(sharding, jax.NamedSharding):
        sharding = sharding_for_leaf(sharding, shape)
    return jax.ShapeDtypeStruct(shape, like.dtype, sharding=sharding)
