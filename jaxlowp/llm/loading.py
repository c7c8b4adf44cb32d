"""A language model in a checkpoint, whose layers are read when they run."""

import dataclasses
import functools
import pathlib
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxlowp._checks import prefix_errors
from jaxlowp._jax.compat import outermost_jit
from jaxlowp._types import Index, Leaf, Settings
from jaxlowp._warnings import warn
from jaxlowp.backends import cpu_vectors
from jaxlowp.checkpoint.gguf.reader import Documents
from jaxlowp.checkpoint.pretrained import Checkpoint
from jaxlowp.checkpoint.reading import Stored
from jaxlowp.llm import llama
from jaxlowp.llm.config import ELSEWHERE, Config, read_config
from jaxlowp.quant.array import is_quantized
from jaxlowp.transform.weights.api import packed_if_quantized


@dataclasses.dataclass
class LanguageModel:
    """A model on disk. It keeps the embedding and head in memory, and the layers if `resident`."""

    path: pathlib.Path
    config: Config
    stored: dict[str, Stored]
    resident: bool = False
    documents: Documents | None = None  # as in `Checkpoint`

    @functools.cached_property
    def embedding_and_head(self) -> llama.Weights:
        names = [n for n in (llama.EMBEDDING, llama.NORM, llama.HEAD) if n in self.stored]
        return {name: _for_many_uses(self.stored[name].read()) for name in names}

    def read_layer(self, layer: int) -> llama.Weights:
        stored = llama.layer_weights(self.config, self.stored, layer)
        return jax.device_put({name: s.read() for name, s in stored.items()})

    def layers(self) -> Iterator[llama.Weights]:
        read = self._held.__getitem__ if self.resident else self.read_layer
        return map(read, range(self.config.layers))

    @functools.cached_property
    def _held(self) -> list[llama.Weights]:
        layers = map(self.read_layer, range(self.config.layers))
        return [{name: _for_decoding(w) for name, w in layer.items()} for layer in layers]


class _Transposed(NamedTuple):
    """A weight that is held as `(in, out)`."""

    held: Leaf


def _for_decoding(w: Leaf) -> Leaf:
    """A CPU multiplies one token by 4-bit weights fastest if their blocks run down the columns."""
    is_packed_on_cpu = jax.default_backend() == "cpu" and is_quantized(w)
    if is_packed_on_cpu and w.axis == -1 and cpu_vectors.supports_weight(held := w.T):
        return _Transposed(held)
    return _for_many_uses(w)


def _for_many_uses(w: Leaf) -> Leaf:
    """Puts a weight on the device. For a CPU it widens 16 bits once, instead of in each matmul."""
    widens = jax.default_backend() == "cpu" and not is_quantized(w)
    return jnp.asarray(w, jnp.float32) if widens else jax.device_put(w)


def language_model(model: Checkpoint, resident: bool = False) -> LanguageModel:
    """Checks that the config and the tensors are just those that the forward pass reads."""
    with prefix_errors(model.path):
        config = read_config(model.config)
        stored = {n: s for n, s in model.weights.items() if not n.endswith("rotary_emb.inv_freq")}
        if config.tied and llama.EMBEDDING not in stored and llama.HEAD in stored:
            stored[llama.EMBEDDING] = stored.pop(llama.HEAD)  # a writer may keep either name
        if config.layers > len(stored):
            raise ValueError(f"It has {config.layers} layers, but only {len(stored)} tensors.")
        shapes = llama.shapes(config)
        if unknown := [name for name in stored if name not in shapes]:
            raise ValueError(f"The tensor {unknown[0]} is unknown. {ELSEWHERE}")
        for name, shape in shapes.items():
            if name not in stored and not (name == llama.HEAD and config.tied):
                raise ValueError(f"The tensor {name} is missing.")
            if name in stored and (found := stored[name].spec.shape) != shape:
                raise ValueError(f"{name} has shape {found}, but the config says {shape}.")
    if _declares_activations(model.config.get("quantization_config") or {}):
        warn(f"{model.path} also asks engines to quantize activations. Here they stay float.")
    return LanguageModel(model.path, config, stored, resident, model.documents)


def _declares_activations(settings: Settings) -> bool:
    groups = (settings.get("config_groups") or {}).values()
    return "activation_scheme" in settings or any(g.get("input_activations") for g in groups)


def _layer(
    config: Config, w: llama.Weights, x: jax.Array, cache: llama.Cache | None, start: Index = 0
) -> tuple:
    w = {name: v.held.T if isinstance(v, _Transposed) else v for name, v in w.items()}
    return llama.layer(config, w, x, cache, start)


# The three parts of the forward pass, on weights that may be packed.
embed = jax.jit(packed_if_quantized(llama.embed))
head = outermost_jit(packed_if_quantized(llama.head), static_argnames="config")
layer = outermost_jit(
    packed_if_quantized(_layer), static_argnames="config", donate_argnames="cache"
)
