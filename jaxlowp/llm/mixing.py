"""Shares out a budget of bits among the layers of a language model."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxlowp._types import Shaped
from jaxlowp.calibration.budget import choose_options
from jaxlowp.llm import llama
from jaxlowp.llm.loading import LanguageModel
from jaxlowp.quant.array import abstract
from jaxlowp.quant.scheme import Scheme
from jaxlowp.quant.siblings import fused_groups

_BATCHES, _ROWS, _LENGTH = 8, 2, 128
TOKENS = _BATCHES * _ROWS * _LENGTH  # that it looks at


def cost(spec: Shaped, scheme: Scheme) -> int:
    """The bits that a matrix takes, with its scales."""
    return 8 * abstract(spec.shape, scheme, -1, spec.dtype).nbytes


def choose_mixture(
    model: LanguageModel, plans: Sequence[dict[str, Scheme]], windows: np.ndarray, spare: float
) -> dict[str, Scheme]:
    """Gives each weight its scheme from one of the plans, so that the KL divergence is least.

    It spends at most `spare` bits more than the cheapest choice would. Siblings that engines fuse
    are stacked into one leaf, and so get one scheme.
    """
    names = list(dict.fromkeys(name for plan in plans for name in plan))
    groups = {group[0]: group for group in fused_groups(names)}
    grouped = {name for group in groups.values() for name in group}
    groups |= {name: [name] for name in names if name not in grouped}
    stored = model.stored
    stacks = {
        first: jnp.asarray(np.concatenate([stored[name].read() for name in group]))
        for first, group in groups.items()
    }
    rest = {name: jnp.asarray(stored[name].read()) for name in stored.keys() - set(names)}

    def roots(stacks: dict[str, jax.Array], batch: tuple[llama.Weights, jax.Array]) -> jax.Array:
        weights = dict(batch[0])
        for first, group in groups.items():
            start = 0
            for name in group:
                weights[name] = stacks[first][start : (start := start + stored[name].spec.shape[0])]
        return jnp.exp(jax.nn.log_softmax(llama.logits(model.config, weights, batch[1])) / 2)

    rows = windows[np.linspace(0, len(windows) - 1, _BATCHES * _ROWS, dtype=int), :_LENGTH]
    batches = [(rest, ids) for ids in np.split(rows, _BATCHES)]
    leaves = dict(enumerate(groups[first] for first in sorted(groups)))  # in JAX's order
    fitting = {i: [plan for plan in plans if group[0] in plan] for i, group in leaves.items()}
    options = {i: [(plan[group[0]], -1) for plan in fitting[i]] for i, group in leaves.items()}
    costs = {
        i: [sum(cost(stored[name].spec, plan[name]) for name in group) for plan in fitting[i]]
        for i, group in leaves.items()
    }
    picks = choose_options(roots, stacks, batches, options, costs, spare)
    return {name: fitting[i][picks[i]][name] for i, group in leaves.items() for name in group}
