"""SmolLM2-135M-Instruct, the model that the benchmarks quantize."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxlowp.checkpoint.hub import locate
from jaxlowp.checkpoint.pretrained import open_model
from jaxlowp.checkpoint.reading import Stored
from jaxlowp.llm import llama
from jaxlowp.llm.config import Config
from jaxlowp.llm.loading import language_model

REPO = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONFIG = Config(49152, 576, 1536, 30, 9, 3, tuple(1e5 ** -(i / 32) for i in range(32)), 1e-5)


def load(source=REPO):
    return language_model(open_model(locate(source, with_companions=True)))


def weights_of(model, dtype=jnp.float32):
    return {name: jnp.asarray(stored.read(), dtype) for name, stored in model.stored.items()}


def with_weights(model, weights):
    stored = {name: Stored(w, lambda w=w: w) for name, w in weights.items()}
    return dataclasses.replace(model, stored=stored)


def random_parameters(key, dtype):
    """Of its shapes, with the layers stacked, for work that does not depend on their values."""

    def normal(*shape):
        return jax.random.normal(key, shape, dtype) / 32

    ends = {name: normal(*llama.shapes(CONFIG)[name]) for name in (llama.EMBEDDING, llama.NORM)}
    layers = {name: normal(CONFIG.layers, *s) for name, s in llama.layer_shapes(CONFIG).items()}
    return ends | {"layers": layers}


def scanned_logits(params, ids):
    x = llama.embed(params, ids, params[llama.NORM].dtype)
    x, _ = jax.lax.scan(lambda x, w: llama.layer(CONFIG, w, x), x, params["layers"])
    return llama.head(CONFIG, params, x)
