"""Sampling from a language model, with a cache of keys and values."""

import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from jaxlowp._types import Key
from jaxlowp.llm import loading
from jaxlowp.llm.loading import LanguageModel

# A prompt is fed in chunks whose attention scores are at most this many, down to this length.
_SCORES, _FEWEST_TOKENS = 1 << 23, 32


def continuation(
    model: LanguageModel, prompts: np.ndarray, count: int, temperature: float, seed: int
) -> Iterator[np.ndarray]:
    """Yields `count` times the next token of each of the prompts, which are equally long."""
    config, (batch, length) = model.config, prompts.shape
    shape = batch, config.groups, length + count - 1, config.head_width
    caches = [tuple(jnp.zeros(shape, jnp.float32) for _ in "kv") for _ in range(config.layers)]
    ids, start, key = prompts, 0, jax.random.key(seed)
    longest = max(_SCORES // (batch * config.heads * shape[2]), _FEWEST_TOKENS)
    for _ in range(count):
        for chunk in np.split(ids, range(longest, ids.shape[1], longest), 1):
            x = loading.embed(model.embedding_and_head, chunk)
            for i, weights in enumerate(model.layers()):
                x, caches[i] = loading.layer(config, weights, x, caches[i], start)
                if not model.resident:
                    x.block_until_ready()  # or reads would run ahead, and pile up
            start += chunk.shape[1]
        logits = loading.head(config, model.embedding_and_head, x if x.shape[1] == 1 else x[:, -1:])
        ids, finite = jax.device_get(_draw(logits, key, start, temperature))
        if not finite:
            raise ValueError(f"{model.path} gives logits that are NaN or infinite.")
        yield ids[:, 0]


@functools.partial(jax.jit, static_argnames="temperature")
def _draw(logits: jax.Array, key: Key, step: int, temperature: float) -> tuple:
    finite = jnp.isfinite(logits).all()
    if not temperature:
        return logits.argmax(-1).astype(jnp.int32), finite
    # Subtract before dividing, or a small temperature magnifies rounding errors into overflow.
    # The clip keeps the temperature and its reciprocal normal in float32.
    scaled = (logits - logits.max(-1, keepdims=True)) / min(max(temperature, 2**-126), 2.0**126)
    # One random number a row. `jax.random.categorical` would draw one for each token.
    totals = jnp.cumsum(jax.nn.softmax(scaled), -1)
    draws = jax.random.uniform(jax.random.fold_in(key, step), totals[..., -1:].shape, totals.dtype)
    return (totals[..., :-1] <= draws * totals[..., -1:]).sum(-1, jnp.int32), finite
