"""What a model's forward pass updates, such as BatchNorm's statistics in Flax NNX and Equinox."""

import warnings

import jax
import jax.numpy as jnp

from jaxlowp._types import Tree
from jaxlowp.training import replicas
from jaxlowp.training.leaves import is_inexact
from jaxlowp.training.step import unless_skipped
from jaxlowp.transform.flax_state import is_flax_state


def _is_instance(node: Tree, package: str, name: str) -> bool:
    """`isinstance` by name, without importing the package."""
    return any(c.__name__ == name and c.__module__.startswith(package) for c in type(node).__mro__)


def is_equinox_state(node: Tree) -> bool:
    return _is_instance(node, "equinox.", "State")


def copied(tree: Tree) -> Tree:
    """Copies a tree, since a forward pass mutates NNX's state and invalidates Equinox's."""
    return jax.tree.map(lambda x: x, tree)


def equinox_states(tree: Tree) -> list[Tree]:
    return [copied(x) for x in jax.tree.leaves(tree, is_equinox_state) if is_equinox_state(x)]


def without_equinox_state(tree: Tree) -> Tree:
    """Zeroes the gradients or updates of any `eqx.nn.State`, which does not train."""
    return jax.tree.map(
        lambda x: jax.tree.map(jnp.zeros_like, x) if is_equinox_state(x) else x,
        tree,
        is_leaf=is_equinox_state,
    )


def with_flax_state(params: Tree, changed: Tree, opt_state: Tree, axes: tuple) -> Tree:
    """`params` with the NNX state of its `changed` copy. A skipped step keeps the old floats."""

    def choose(old: Tree, new: Tree) -> Tree:
        if not is_flax_state(old):
            return old
        if _is_instance(old, "flax.nnx", "BatchStat"):
            new = replicas.mean(new, axes, old)
        is_float = is_inexact(jax.tree.leaves(old)[0])
        return unless_skipped(opt_state, new, old) if is_float else new

    return jax.tree.map(choose, params, changed, is_leaf=is_flax_state)


def with_equinox_state(aux: Tree, given: list[Tree], opt_state: Tree) -> Tree:
    """After a skipped step, `aux` with each `eqx.nn.State` replaced by the one that it came from.

    Each is matched with the given state of the same structure and shapes. Several such states are
    paired in order.
    """

    def layout(state: Tree) -> tuple:
        return jax.tree.structure(state), [jnp.shape(x) for x in jax.tree.leaves(state)]

    nodes, structure = jax.tree.flatten(aux, is_equinox_state)
    returned = {i: layout(node) for i, node in enumerate(nodes) if is_equinox_state(node)}
    for i, own in returned.items():
        olds = [state for state in given if layout(state) == own]
        news = [n for n, other in returned.items() if other == own]
        if len(olds) in (1, len(news)):
            nodes[i] = unless_skipped(opt_state, nodes[i], olds[news.index(i) % len(olds)])
        else:
            warnings.warn(
                f"loss_fn takes {len(olds)} eqx.nn.State like one that it returns, so a skipped "
                "step cannot restore it. Return each state that it takes, in the same order.",
                stacklevel=3,
            )
    return jax.tree.unflatten(structure, nodes) if returned else aux
