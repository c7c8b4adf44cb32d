"""The names of tensors, and the order of their rows, in GGUF and in Hugging Face's checkpoints."""

import functools
import re

import numpy as np

from jaxlowp._checks import check_integer
from jaxlowp._types import Settings
from jaxlowp.checkpoint.gguf.header import gguf_package

ARCHITECTURES = {"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3"}
ROPE_DIVISORS = "rope_freqs.weight"
_IN_LAYERS = (
    *("input_layernorm", "post_attention_layernorm", "self_attn.q_norm", "self_attn.k_norm"),
    *(f"self_attn.{part}_proj" for part in "qkvo"),
    *(f"mlp.{part}_proj" for part in ("gate", "up", "down")),
)
_MODULES = (
    *("model.embed_tokens", "model.norm", "lm_head"),
    *(f"model.layers.0.{name}" for name in _IN_LAYERS),
)


@functools.cache
def _pairs() -> dict[str, str]:
    """Maps the first layer's module names to GGUF's, using Qwen3, which has all the modules."""
    names = gguf_package().get_tensor_name_map(gguf_package().MODEL_ARCH.QWEN3, 1)
    return {module: names.get_name(module) for module in _MODULES}


def _translate(name: str, modules: dict[str, str]) -> str | None:
    module, _, end = name.rpartition(".")
    layer = found[0] if (found := re.search(r"\.[0-9]+\.", module)) else ".0."
    other = modules.get(module.replace(layer, ".0.", 1))
    return f"{other.replace('.0.', layer)}.{end}" if other and end in ("weight", "bias") else None


def gguf_name(name: str) -> str:
    if (other := _translate(name, _pairs())) is None:
        raise ValueError(f"GGUF has no name for {name}.")
    return other


def hf_name(name: str) -> str | None:
    return _translate(name, {ours: theirs for theirs, ours in _pairs().items()})


def row_order(name: str, count: int, metadata: Settings) -> np.ndarray | None:
    """The index in Hugging Face's order of each row of a GGUF tensor, or None if they agree.

    llama.cpp's Llama rotates neighbouring values of a head together, where transformers pairs the
    head's two halves.
    """
    found = re.fullmatch(r"blk\.[0-9]+\.attn_([qk])\.(weight|bias)", name)
    if not found or metadata["general.architecture"] != "llama":
        return None
    key = "llama.attention.head_count"
    key += "_kv" if found[1] == "k" and f"{key}_kv" in metadata else ""
    if count % (2 * (heads := check_integer(key, metadata.get(key), 1))):
        raise ValueError(f"Its {count} rows are not {heads} heads of an even width.")
    return np.arange(count).reshape(heads, 2, -1).swapaxes(1, 2).ravel()
