"""A small JAX forward pass for Llama-style models such as SmolLM2, on Hugging Face's weights."""

import functools
import json
import pathlib
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxlowp as lp

REPO = "HuggingFaceTB/SmolLM2-135M-Instruct"
WINDOW = 512


class Config(NamedTuple):
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    rope_theta: float
    rms_norm_eps: float


CONFIG = Config(30, 9, 3, 100_000, 1e-5)  # SmolLM2-135M's


def random_parameters(key, dtype):
    """Parameters of SmolLM2-135M's shapes, for work that does not depend on their values."""
    width, keys, hidden, vocabulary = 576, 192, 1536, 49152
    outputs = {"q": width, "k": keys, "v": keys, "o": width, "gate": hidden, "up": hidden}
    shapes = {f"{name}_proj": (size, width) for name, size in outputs.items()}
    shapes |= {"down_proj": (width, hidden)}
    shapes |= dict.fromkeys(["input_layernorm", "post_attention_layernorm"], (width,))

    def normal(*shape):
        return jax.random.normal(key, shape, dtype) / 32

    layers = {name: normal(CONFIG.num_hidden_layers, *shape) for name, shape in shapes.items()}
    return {"embedding": normal(vocabulary, width), "layers": layers, "norm": normal(width)}


def load(source=REPO):
    """The config, tokenizer and float32 parameters, with the layers stacked for `lax.scan`."""
    import huggingface_hub
    import tokenizers

    folder = pathlib.Path(source)
    if not folder.exists():
        patterns = ["*.json", "model*.safetensors"]
        folder = pathlib.Path(huggingface_hub.snapshot_download(source, allow_patterns=patterns))
    settings = json.loads((folder / "config.json").read_text())
    config = Config(*(settings[name] for name in Config._fields))
    weights = {k: np.asarray(w, np.float32) for k, w in lp.load_pretrained(folder).items()}
    layers = {
        name.split(".")[-2]: np.stack(
            [weights[name.replace(".0.", f".{i}.")] for i in range(config.num_hidden_layers)]
        )
        for name in weights
        if name.startswith("model.layers.0.")
    }
    params = {
        "embedding": weights["model.embed_tokens.weight"],
        "layers": layers,
        "norm": weights["model.norm.weight"],
    }
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    if hasattr(tokenizer, "compile"):  # from tokenizers 1.0
        tokenizer = tokenizer.compile()
    return config, tokenizer, jax.device_put(params)


def windows(tokenizer, path, count):
    ids = tokenizer.encode(pathlib.Path(path).read_text(encoding="utf-8")).ids
    if len(ids) < count * WINDOW:
        raise SystemExit(f"{path} has {len(ids)} tokens, and {count * WINDOW} are needed.")
    return np.int32(ids[: count * WINDOW]).reshape(count, WINDOW)


def logits(config, params, tokens):
    """One sequence. Any projection may be a `QuantizedArray`."""
    length, groups = len(tokens), config.num_key_value_heads

    def norm(x, weight):
        return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + config.rms_norm_eps) * weight

    def rotate(x):
        a, b = jnp.split(x, 2, -1)
        rates = config.rope_theta ** -(np.arange(a.shape[-1]) / a.shape[-1])
        angle = np.arange(length)[:, None] * rates
        cos, sin = np.cos(angle).astype(x.dtype), np.sin(angle).astype(x.dtype)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)

    def layer(x, w):
        h = norm(x, w["input_layernorm"])
        q, k, v = (h @ w[f"{name}_proj"].T for name in "qkv")
        q = q.reshape(length, groups, config.num_attention_heads // groups, -1)
        k, v = (y.reshape(length, groups, -1).transpose(1, 0, 2) for y in (k, v))
        scores = jnp.einsum("ghqd,gkd->ghqk", rotate(q.transpose(1, 2, 0, 3)), rotate(k))
        scores = jnp.where(np.tri(length, dtype=bool), scores / k.shape[-1] ** 0.5, -jnp.inf)
        mixed = jnp.einsum("ghqk,gkd->qghd", jax.nn.softmax(scores), v)
        x += mixed.reshape(length, -1) @ w["o_proj"].T
        g = norm(x, w["post_attention_layernorm"])
        wide = jax.nn.silu(g @ w["gate_proj"].T) * (g @ w["up_proj"].T)
        return x + wide @ w["down_proj"].T, None

    x, _ = jax.lax.scan(layer, params["embedding"][tokens], params["layers"])
    return norm(x, params["norm"]) @ params["embedding"].T


@functools.partial(jax.jit, static_argnums=0)
def loss(config, params, tokens):
    predicted = logits(config, params, tokens)[:-1]
    return optax.softmax_cross_entropy_with_integer_labels(predicted, tokens[1:]).mean()


def perplexity(config, params, batches):
    with jax.default_matmul_precision("highest"):
        return float(np.exp(np.mean([loss(config, params, tokens) for tokens in batches])))
