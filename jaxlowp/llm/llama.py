"""The forward pass of Llama, Mistral, Qwen2 and Qwen3. It knows nothing of quantization.

Weights have Hugging Face's names and shapes. Activations are `(batch, length, width)`.
"""

import functools
from collections.abc import Mapping

import jax
import jax.numpy as jnp

from jaxlowp._types import Array, DTypeLike, Index, Leaf
from jaxlowp.llm.config import Config

Weights = Mapping[str, Leaf]
Cache = tuple[jax.Array, ...]  # keys and values, each (batch, groups, length, head width)
EMBEDDING, NORM, HEAD = "model.embed_tokens.weight", "model.norm.weight", "lm_head.weight"


def prefix(layer: int) -> str:
    return f"model.layers.{layer}."


def layer_shapes(config: Config) -> dict[str, tuple[int, ...]]:
    width, hidden = config.width, config.hidden
    queries, keys = config.heads * config.head_width, config.groups * config.head_width
    linear: dict[str, tuple[int, ...]] = {
        "self_attn.q_proj": (queries, width),
        "self_attn.k_proj": (keys, width),
        "self_attn.v_proj": (keys, width),
        "self_attn.o_proj": (width, queries),
        "mlp.gate_proj": (hidden, width),
        "mlp.up_proj": (hidden, width),
        "mlp.down_proj": (width, hidden),
    }
    norms = dict.fromkeys(["input_layernorm", "post_attention_layernorm"], (width,))
    if config.norms_heads:
        norms |= dict.fromkeys(["self_attn.q_norm", "self_attn.k_norm"], (config.head_width,))
    biases = {f"{n}.bias": s[:1] for n, s in linear.items() if n.endswith(config.biased)}
    return {f"{name}.weight": shape for name, shape in (linear | norms).items()} | biases


def shapes(config: Config) -> dict[str, tuple[int, ...]]:
    """The shape of every weight. A tied model may leave out the head."""
    table, one = (config.vocabulary, config.width), layer_shapes(config)
    layers = {prefix(i) + name: shape for i in range(config.layers) for name, shape in one.items()}
    return {EMBEDDING: table, **layers, NORM: (config.width,), HEAD: table}


def layer_weights(config: Config, weights: Weights, layer: int) -> Weights:
    return {name: weights[prefix(layer) + name] for name in layer_shapes(config)}


def _norm(config: Config, x: jax.Array, weight: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32)
    wide *= jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + config.epsilon)
    return wide.astype(x.dtype) * jnp.broadcast_to(weight.astype(x.dtype), x.shape)


def _times(x: jax.Array, weight: jax.Array) -> jax.Array:
    """`x @ weight.T` as an einsum, since for one token a CPU would really transpose the weight."""
    return jnp.einsum("bti,oi->bto", x, weight.astype(x.dtype))


def _linear(w: Weights, name: str, x: jax.Array) -> jax.Array:
    y = _times(x, w[f"{name}.weight"])
    bias = w.get(f"{name}.bias")
    return y if bias is None else y + jnp.broadcast_to(bias.astype(x.dtype), y.shape)


def _attention(
    config: Config, w: Weights, x: jax.Array, cache: Cache | None, start: Index
) -> tuple:
    batch, length, _ = x.shape
    places = start + jnp.arange(length)
    angles = jnp.outer(places.astype(jnp.float32), jnp.array(config.rates, jnp.float32))[None, None]
    cos, sin = jnp.cos(angles).astype(x.dtype), jnp.sin(angles).astype(x.dtype)

    def heads(name: str) -> jax.Array:
        y = _linear(w, f"self_attn.{name}_proj", x).reshape(batch, length, -1, config.head_width)
        return y.transpose(0, 2, 1, 3)

    def rotated(name: str) -> jax.Array:
        y = heads(name)
        y = _norm(config, y, w[f"self_attn.{name}_norm.weight"]) if config.norms_heads else y
        a, b = jnp.split(y, 2, -1)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)

    queries, keys, values = rotated("q"), rotated("k"), heads("v")
    if cache is not None:
        keys, values = cache = tuple(
            jax.lax.dynamic_update_slice_in_dim(old, new, start, 2)
            for old, new in zip(cache, (keys, values), strict=True)
        )
    ages = places[:, None] - jnp.arange(keys.shape[2])[None]
    visible = (ages >= 0) & (ages < (config.window or keys.shape[2]))
    queries = queries.reshape(batch, config.groups, -1, length, config.head_width)
    scores = jnp.einsum("bghqd,bgkd->bghqk", queries, keys) * config.head_width**-0.5
    shares = jax.nn.softmax(jnp.where(visible[None, None, None], scores, -jnp.inf))
    mixed = jnp.einsum("bghqk,bgkd->bqghd", shares, values).reshape(batch, length, -1)
    return _linear(w, "self_attn.o_proj", mixed), cache


@functools.partial(jax.jit, static_argnames="config")
def layer(
    config: Config, w: Weights, x: jax.Array, cache: Cache | None = None, start: Index = 0
) -> tuple:
    """The new activations, and the `Cache` with their positions, from `start`, written to it."""
    y, cache = _attention(config, w, _norm(config, x, w["input_layernorm.weight"]), cache, start)
    x += y
    y = _norm(config, x, w["post_attention_layernorm.weight"])
    y = jax.nn.silu(_linear(w, "mlp.gate_proj", y)) * _linear(w, "mlp.up_proj", y)
    return x + _linear(w, "mlp.down_proj", y), cache


def embed(weights: Weights, ids: Array, dtype: DTypeLike = jnp.float32) -> jax.Array:
    return jnp.asarray(weights[EMBEDDING])[ids].astype(dtype)


def head(config: Config, weights: Weights, x: jax.Array) -> jax.Array:
    table = weights[HEAD if HEAD in weights else EMBEDDING]
    return _times(_norm(config, x, weights[NORM]), table)


def logits(config: Config, weights: Weights, ids: Array) -> jax.Array:
    """The float32 logits for tokens of shape `(batch, length)`."""
    x = embed(weights, ids)
    for i in range(config.layers):
        x, _ = layer(config, layer_weights(config, weights, i), x)
    return head(config, weights, x)
