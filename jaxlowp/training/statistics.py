"""What a model's forward pass updates, such as BatchNorm's statistics in Flax NNX and Equinox."""

import jax
import jax.numpy as jnp

from jaxlowp._frameworks import nnx
from jaxlowp._frameworks.recognize import is_equinox_state
from jaxlowp._types import Tree
from jaxlowp._warnings import warn
from jaxlowp.training import replicas
from jaxlowp.training.dtypes import is_inexact
from jaxlowp.training.step import unless_skipped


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
    if len(jax.tree.leaves(params)) != len(jax.tree.leaves(changed)):
        raise ValueError(
            "loss_fn adds variables to the model, as sow does, but a step must keep its structure. "
            "Take them out with nnx.pop, and return them as aux."
        )

    def choose(old: Tree, new: Tree) -> Tree:
        if not nnx.is_state(old):
            return old
        if nnx.is_statistic(old):
            new = replicas.mean(new, axes, old)
        is_float = all(map(is_inexact, jax.tree.leaves(old)))
        return unless_skipped(opt_state, new, old) if is_float else new

    return jax.tree.map(choose, params, changed, is_leaf=nnx.is_state)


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
            warn(
                f"loss_fn takes {len(olds)} eqx.nn.State like one that it returns, so a skipped "
                "step cannot restore it. Return each state that it takes, in the same order."
            )
    return jax.tree.unflatten(structure, nodes) if returned else aux
