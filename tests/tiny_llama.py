"""A random Llama on disk, with a tokenizer whose tokens are bytes."""

import json
import pathlib

import ml_dtypes

import jaxlowp as lp
from jaxlowp.llm import llama
from jaxlowp.llm.config import read_config

from helpers import normal

SETTINGS = {
    "model_type": "llama",
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "max_position_embeddings": 32,
}
TEXT = pathlib.Path(__file__).parents[1] / "LICENSE"


def write_tokenizer(folder):
    shown = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = iter(range(256, 512))
    vocabulary = {chr(b if b in shown else next(others)): b for b in range(256)}
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    model = {"type": "BPE", "vocab": vocabulary, "merges": []}
    parts = {"version": "1.0", "added_tokens": [], "pre_tokenizer": level, "decoder": level}
    (folder / "tokenizer.json").write_text(json.dumps(parts | {"model": model}))


def write(folder, **changes):
    """The config and the weights. Embeddings are correlated, so that calibration has a gain."""
    config = read_config(SETTINGS)
    weights = {
        name: normal(*shape, seed=i) / 8 + (len(shape) == 1)
        for i, (name, shape) in enumerate(llama.shapes(config).items())
    }
    weights[llama.EMBEDDING] += normal(256, 8) @ normal(8, 64) / 2
    weights = {name: w.astype(ml_dtypes.bfloat16) for name, w in weights.items()}
    lp.save_pretrained(folder, weights, SETTINGS | changes)
    write_tokenizer(folder)
    return config, weights
