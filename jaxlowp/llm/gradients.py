"""How much an error in each product's output moves a language model's predictions.

The KL divergence has no gradient at the float model. So these are the gradients of a random
projection of the logits, whose expected outer product is the divergence's curvature.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxlowp._display import progress_bar
from jaxlowp._jax.compat import outermost_jit
from jaxlowp._types import Key
from jaxlowp.calibration.gram import NEAR_ZERO, discounted
from jaxlowp.llm import llama, loading
from jaxlowp.llm.config import Config
from jaxlowp.llm.loading import LanguageModel
from jaxlowp.transform.weights.api import packed_if_quantized

# Only these weights have strongly correlated gradients among their outputs, mostly within a head.
_BY_HEAD = "self_attn.q_proj.weight", "self_attn.k_proj.weight"


class Gradients(NamedTuple):
    """The gradient statistics of one layer, by the names of its weights.

    Attributes:
        lengths: For each batch, the length of the gradient at each token's output.
        grams: For queries and keys, the Gram matrix of each head's gradients.
    """

    lengths: list[dict[str, np.ndarray]]
    grams: dict[str, np.ndarray]


def gradients(model: LanguageModel, batches: list[np.ndarray]) -> list[Gradients]:
    """Computes each layer's `Gradients`, holding one layer's weights and one batch's inputs."""
    config = model.config
    found = [Gradients([], {}) for _ in range(config.layers)]
    with progress_bar("Taking gradients", len(batches)) as advance:
        for n, ids in enumerate(batches):
            xs = [loading.embed(model.embedding_and_head, ids)]
            for weights in model.layers():
                xs.append(loading.layer(config, weights, xs[-1], None)[0].block_until_ready())
            gradient = _through_head(config, model.embedding_and_head, xs.pop(), jax.random.key(n))
            for layer, own in reversed(list(enumerate(found))):
                gradient, sums = _through_layer(config, model.read_layer(layer), xs.pop(), gradient)
                lengths, grams = jax.device_get(sums)
                own.lengths.append(lengths)
                own.grams.update({name: g + own.grams.get(name, 0) for name, g in grams.items()})
            advance()
    tokens = sum(ids.size for ids in batches)
    for own in found:
        own.grams.update({n: np.asarray(discounted(g, tokens)[0]) for n, g in own.grams.items()})
    return found


@functools.partial(outermost_jit, static_argnames="config")
def _through_head(config: Config, weights: llama.Weights, x: jax.Array, key: Key) -> jax.Array:
    logits, pull_back = jax.vjp(lambda x: packed_if_quantized(llama.head)(config, weights, x), x)
    shares = jax.nn.softmax(logits)
    probe = jnp.sqrt(shares) * jax.random.rademacher(key, shares.shape, shares.dtype)
    return pull_back(probe - shares * probe.sum(-1, keepdims=True))[0]


@functools.partial(outermost_jit, static_argnames="config")
def _through_layer(
    config: Config, weights: llama.Weights, x: jax.Array, gradient: jax.Array
) -> tuple[jax.Array, tuple[dict[str, jax.Array], dict[str, jax.Array]]]:
    def run(x: jax.Array, nudges: dict[str, jax.Array]) -> jax.Array:
        """Adds a zero bias for each token, whose gradient is that of the product's output."""
        biases = {name.replace(".weight", ".bias"): nudge for name, nudge in nudges.items()}
        biases = {n: b + weights[n][None, None] if n in weights else b for n, b in biases.items()}
        return packed_if_quantized(llama.layer)(config, {**weights, **biases}, x)[0]

    sizes = {name: len(w) for name, w in weights.items() if w.ndim == 2}
    zeros = {name: jnp.zeros((*x.shape[:2], size), x.dtype) for name, size in sizes.items()}
    gradient, outputs = jax.vjp(run, x, zeros)[1](gradient)
    lengths = {name: jnp.linalg.norm(g, axis=-1) for name, g in outputs.items()}
    grams = {}
    for name in _BY_HEAD:
        # As for the inputs, a token counts by its gradient's length, and not by its square.
        tempered = outputs[name] * jax.lax.rsqrt(lengths[name][..., None] + NEAR_ZERO)
        heads = tempered.reshape(*x.shape[:2], -1, config.head_width)
        grams[name] = jnp.einsum("bthi,bthj->hij", heads, heads, precision="highest")
    return gradient, (lengths, grams)
