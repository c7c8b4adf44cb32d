"""Shares out a budget of bits among the layers of a language model."""

import re
from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxlowp.calibration.budget import choose_schemes
from jaxlowp.checkpoint.reading import Stored
from jaxlowp.models import llama
from jaxlowp.models.loading import LanguageModel
from jaxlowp.quant.array import abstract
from jaxlowp.quant.scheme import Scheme, SchemeLike
from jaxlowp.quant.siblings import fused_groups

_BATCHES, _ROWS, _LENGTH = 8, 2, 128
TOKENS = _BATCHES * _ROWS * _LENGTH  # that it looks at


def _bits(stored: dict[str, Stored], scheme: Scheme, names: Iterable[str]) -> float:
    """What a value of these weights takes on average."""
    specs = [stored[name].spec for name in names]
    size = sum(abstract(spec.shape, scheme, -1, spec.dtype).nbytes for spec in specs)
    return 8 * size / sum(spec.size for spec in specs)


def _widest(stored: dict[str, Stored], plan: dict[str, Scheme]) -> Scheme:
    """The costliest scheme in a plan, whose blocks vary. Counting with it keeps to the budget."""
    return max(dict.fromkeys(plan.values()), key=lambda scheme: _bits(stored, scheme, plan))


def least_bits(stored: dict[str, Stored], plans: Sequence[dict[str, Scheme]]) -> float:
    return min(_bits(stored, _widest(stored, plan), plan) for plan in plans)


def choose_mixture(
    model: LanguageModel,
    plans: Sequence[dict[str, Scheme]],
    windows: np.ndarray,
    bits: float,
) -> dict[str, Scheme]:
    """Gives each weight its scheme from one of the plans, so that the KL divergence is least.

    Siblings that engines fuse are stacked into one leaf, and so get one scheme.
    """
    names, schemes = list(plans[0]), [_widest(model.stored, plan) for plan in plans]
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
    rules = choose_schemes(roots, stacks, batches, schemes, bits=bits)
    plan_of: dict[SchemeLike, dict[str, Scheme]] = dict(zip(schemes, plans, strict=True))
    picks = {first: plan_of[rules[f"^{re.escape(first)}$"][0]] for first in groups}
    return {name: picks[first][name] for first, group in groups.items() for name in group}
