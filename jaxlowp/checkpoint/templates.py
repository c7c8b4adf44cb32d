"""Loads into the structure and the shardings of a template."""

import dataclasses

import jax

from jaxlowp._types import Leaf, Tree
from jaxlowp.checkpoint.placing import current_sharding, to_device
from jaxlowp.checkpoint.reading import Stored
from jaxlowp.checkpoint.skeleton import stored_leaves
from jaxlowp.codec.minifloat import Minifloat
from jaxlowp.ops.meshes import sharding_for_leaf
from jaxlowp.quant.array import is_quantized, shared_axes

Keys = tuple[str, ...]
_PYTHON_VALUE = "a Python value"


def load_like(stored: dict[Keys, Stored], like: Tree) -> Tree:
    paths, templates, structure = stored_leaves(like)
    for keys in sorted(set(paths) ^ set(stored)):
        there, absent = ("the file", "like") if keys in stored else ("like", "the file")
        raise ValueError(f"{'/'.join(keys)} is in {there}, but not in {absent}.")
    widened = set[Keys]()
    for keys, template in zip(paths, templates, strict=True):
        spec = stored[keys].spec
        if isinstance(template, Minifloat) and not isinstance(spec, Minifloat):
            template = template.codes  # all that versions 1 and 2 hold of it
        if _is_narrow_state(keys, stored, template):
            widened.add(keys)
        elif not _agree(spec, template) and not _has_other_block_layout(keys, stored, template):
            found, wanted = _signature(spec), _signature(template)
            wanted = "another format of that name" if found == wanted else wanted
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


def _agree(*pair: Leaf) -> bool:
    # A counter is often a Python number before the first step, and an array after it.
    if any(_signature(x) == _PYTHON_VALUE for x in pair):
        return all(getattr(x, "shape", ()) == () and not isinstance(x, Minifloat) for x in pair)
    a, b = pair
    if isinstance(a, Minifloat) or isinstance(b, Minifloat):
        return type(a) is type(b) and (a.shape, a.format) == (b.shape, b.format)
    kinds = [(x.shape, str(x.dtype), x.scheme if is_quantized(x) else None) for x in pair]
    return kinds[0] == kinds[1]


def _signature(x: Leaf) -> str:
    if isinstance(x, Minifloat):
        return f"a Minifloat of {x.format.name}{list(x.shape)}"
    if not hasattr(x, "dtype"):
        return _PYTHON_VALUE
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

    if isinstance(template, Minifloat):
        own = leaf if isinstance(leaf, Minifloat) else dataclasses.replace(template, codes=leaf)
        return dataclasses.replace(own, codes=put(own.codes, template.codes))
    if leaf is not None and _layout(leaf) != _layout(template):
        like = jax.tree.leaves(template)[0]
        return jax.tree.map(lambda x: put(x, _sharded_like(like, x.shape)), leaf)
    return template if leaf is None else jax.tree.map(put, leaf, template)


def _layout(x: Leaf) -> tuple:
    return jax.tree.structure(x), is_quantized(x) and shared_axes(x)


def _sharded_like(like: Leaf, shape: tuple[int, ...]) -> jax.ShapeDtypeStruct:
    sharding = getattr(like, "sharding", None) if getattr(like, "committed", True) else None
    if isinstance(sharding, jax.NamedSharding):
        sharding = sharding_for_leaf(sharding, shape)
    return jax.ShapeDtypeStruct(shape, like.dtype, sharding=sharding)
