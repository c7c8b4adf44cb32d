"""The state that Flax NNX objects change as they run. Transformations run on a copy of it."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np

from jaxlowp._frameworks.recognize import is_instance
from jaxlowp._types import Tree

Variable: TypeAlias = Any
_ARRAYS = jax.Array | np.ndarray | jax.ShapeDtypeStruct


def is_variable(node: Tree) -> bool:
    return is_instance(node, "flax.nnx", "Variable")


def is_statistic(node: Tree) -> bool:
    return is_instance(node, "flax.nnx", "BatchStat")


def is_state(node: Tree) -> bool:
    """Whether it holds what a layer changes as it runs, such as a statistic or a sown value."""
    if not is_variable(node) or is_instance(node, "flax.nnx", "Param"):
        return False
    return isinstance(_content(node), _ARRAYS | tuple | list | dict)


def _content(variable: Variable) -> Tree:
    return next(iter(jax.tree.leaves(variable, lambda node: node is not variable)), None)


def _is_object(node: Tree) -> bool:
    """Whether it is a module, an optimizer or the like."""
    return is_instance(node, "flax.nnx", "Pytree")


def _find(tree: Tree, kind: Callable[[Tree], bool]) -> list[Tree]:
    return list(filter(kind, jax.tree.leaves(tree, kind)))


def _objects(tree: Tree) -> list[Tree]:
    """The objects at any depth."""
    inside = _find(tree, lambda node: node is not tree and _is_object(node))
    return [found for node in inside for found in (node, *_objects(node))]


def check_pytree(tree: Tree) -> None:
    """Refuses a module with variables that are not among the tree's leaves, and so are missed."""
    if "flax.nnx" not in sys.modules or not (objects := _find(tree, _is_object)):
        return
    seen, pending = set(map(id, _find(tree, is_variable))), [(x, x) for x in objects]
    while pending:
        node, owner = pending.pop()
        if id(node) in seen:
            continue
        seen.add(id(node))
        if _is_object(node):
            pending += [(x, node) for x in vars(node).values()]
        elif isinstance(node, list | tuple | dict):
            pending += [(x, owner) for x in (node.values() if isinstance(node, dict) else node)]
        elif is_variable(node):
            raise TypeError(
                f"A Flax NNX {type(owner).__name__} holds a {type(node).__name__} that is not "
                "among the model's pytree leaves, as under pytree=False or nnx.static, so it "
                "would be passed over. Pass the state from nnx.split, and rebuild the model with "
                "nnx.merge."
            )


def state_in_modules(tree: Tree) -> list[str]:
    """The class names of the mutable state in the tree's modules."""
    modules = _find(tree, lambda node: is_instance(node, "flax.nnx", "Module"))
    return sorted({type(variable).__name__ for variable in _find(modules, is_state)} - {"RngKey"})


def as_pytree(fn: Callable) -> Callable:
    """Restates a module's method, or a partial call of a module, so that its leaves are seen."""
    if isinstance(fn, functools.partial) and _objects([inner := as_pytree(fn.func)]):
        return jax.tree_util.Partial(lambda f, *a, **k: f(*fn.args, *a, **fn.keywords | k), inner)
    if inspect.ismethod(fn) and _is_object(fn.__self__):
        return jax.tree_util.Partial(fn.__func__, fn.__self__)
    return fn


class Changes(NamedTuple):
    """What a function did to a copy, by the positions of the variables and objects in it."""

    variables: dict[int, Variable]
    attributes: dict[tuple[int, str], Tree]  # those that are new or replaced, as after `sow`
    deleted: dict[tuple[int, str], None]


class Mutables:
    """The NNX objects in a tuple of arguments, and their variables of one kind."""

    def __init__(self, arguments: tuple, kind: Callable[[Tree], bool] = is_variable) -> None:
        self.kind, self.variables, self.objects = kind, _find(arguments, kind), _objects(arguments)

    def run_on_copy(self, fn: Callable[[Any], Tree], copy: tuple) -> tuple[Tree, Changes]:
        """Returns `fn(copy)` and what it changed. `copy` has the structure of the arguments."""
        originals, first = iter(self.variables), dict[int, Variable]()
        copy = jax.tree.map(  # what layers share stays shared
            lambda x: first.setdefault(id(next(originals)), x) if self.kind(x) else x,
            copy,
            is_leaf=self.kind,
        )
        own = Mutables(copy, self.kind)
        values, attributes = list(map(jax.tree.leaves, own.variables)), own._attributes()
        parts = {key: _parts(x) for key, x in attributes.items()}
        result, now = fn(copy), own._attributes()
        return result, Changes(
            {i: v for i, v in enumerate(own.variables) if _differ(jax.tree.leaves(v), values[i])},
            {key: x for key, x in now.items() if _differ(_parts(x), parts.get(key))},
            dict.fromkeys(attributes.keys() - now.keys()),
        )

    def _attributes(self) -> dict[tuple[int, str], Tree]:
        pairs = (((i, name), x) for i, o in enumerate(self.objects) for name, x in vars(o).items())
        return {key: x for key, x in pairs if not key[1].startswith("_pytree__")}

    def write_back(self, changes: Changes) -> None:
        if len({(id(self.objects[i]), name) for i, name in changes.attributes}) < len(
            changes.attributes
        ):
            raise ValueError(
                "The function adds a variable, as sow does, to a Flax NNX layer that the model "
                "holds twice. One of its values would be lost. Return them instead."
            )
        for i, new in changes.variables.items():
            old = self.variables[i]
            are_arrays = isinstance(_content(old), _ARRAYS) and isinstance(_content(new), _ARRAYS)
            if are_arrays and (old.shape, old.dtype) == (new.shape, new.dtype):
                old[...] = _content(new)  # unlike the other, it refuses to leak a tracer
            else:
                old.update_from_state(new)
        for (i, name), value in changes.attributes.items():
            setattr(self.objects[i], name, value)
        for i, name in changes.deleted:
            delattr(self.objects[i], name)


def _parts(attribute: Tree) -> list[Tree]:
    return jax.tree.leaves(attribute, lambda node: is_variable(node) or _is_object(node))


def _differ(new: list[Tree], old: list[Tree] | None) -> bool:
    return old is None or list(map(id, new)) != list(map(id, old))
