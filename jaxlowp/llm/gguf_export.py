"""Describes a language model to llama.cpp, and refuses one that llama.cpp would run differently."""

import json
import re

import numpy as np

from jaxlowp._checks import check_integer, prefix_errors
from jaxlowp._types import Settings
from jaxlowp._warnings import warn
from jaxlowp.checkpoint.folder import folder_of
from jaxlowp.checkpoint.gguf.card import card_metadata
from jaxlowp.checkpoint.gguf.config import KEYS
from jaxlowp.checkpoint.gguf.names import ARCHITECTURES, ROPE_DIVISORS
from jaxlowp.checkpoint.gguf.tokenizer import PREFIX, ROLES, TEMPLATE
from jaxlowp.checkpoint.gguf.vocabulary import vocabulary_metadata
from jaxlowp.checkpoint.gguf.writer import Description
from jaxlowp.checkpoint.reading import Stored
from jaxlowp.llm import llama
from jaxlowp.llm.chat import default_template
from jaxlowp.llm.config import Config, rope_settings
from jaxlowp.llm.loading import LanguageModel
from jaxlowp.llm.text import Tokenizer

# These say how one file is laid out. The other keys under `general` describe the model.
_LAYOUT = "architecture", "file_type", "quantization_version", "alignment"


def shipped_weights(model: LanguageModel) -> dict[str, Stored]:
    """Some checkpoints hold a tied table twice. llama.cpp ties the head if a file has none."""
    stored = dict(model.stored)
    tables = (stored[name].read() for name in (llama.EMBEDDING, llama.HEAD))
    if model.config.tied and llama.HEAD in stored and np.array_equal(*tables):
        del stored[llama.HEAD]
    return stored


def describe_model(model: LanguageModel, settings: Settings, context: int | None) -> Description:
    """Builds a GGUF file's metadata from `config.json`, whose length `context` may shorten."""
    config, family = model.config, ARCHITECTURES[settings["model_type"]]
    tokenizer = Tokenizer(model)
    with prefix_errors(model.path):
        context = config.context if context is None else context
        _check(config, family, check_integer("--context", context, 1, config.context))
        rope = rope_settings(settings, config.context)
        values = {
            "vocab_size": config.vocabulary,
            "num_hidden_layers": config.layers,
            "max_position_embeddings": context,
            "hidden_size": config.width,
            "intermediate_size": config.hidden,
            "num_attention_heads": config.heads,
            "num_key_value_heads": config.groups,
            "head_dim": config.head_width,
            "rms_norm_eps": config.epsilon,
            "rope_theta": float(rope["rope_theta"]),
        }
        own: Settings = {KEYS[name]: value for name, value in values.items()}
        own |= dict.fromkeys(["attention.value_length", "rope.dimension_count"], config.head_width)
        if rope["rope_type"] == "linear":
            own |= {"rope.scaling.type": "linear", "rope.scaling.factor": float(rope["factor"])}
        metadata = _text_metadata(tokenizer, settings) | {"general.architecture": family}
        metadata |= {f"{family}.{key}": value for key, value in own.items()}
        if metadata.get(appends := f"{PREFIX}add_eos_token"):
            metadata[appends] = False
            warn(
                "The tokenizer appends an end token to each text. The file does not, since "
                "llama.cpp aborts on add_eos_token."
            )
        return Description(metadata, _divisors(config, family, rope))


def _check(config: Config, family: str, context: int) -> None:
    if config.window and config.window < context:
        raise ValueError(
            f"llama.cpp would ignore sliding_window={config.window}. Pass --context "
            f"{config.window} to declare a length within which it has no effect."
        )
    if family == "qwen3" and config.biased:
        raise ValueError("llama.cpp cannot run qwen3 with attention_bias.")
    if family == "qwen2" and config.heads * config.head_width != config.width:
        raise ValueError(f"llama.cpp cannot run qwen2 with head_dim={config.head_width}.")


def _divisors(config: Config, family: str, rope: Settings) -> dict[str, np.ndarray]:
    """Any scaling that differs between the rotary rates goes into the file as a vector."""
    if (kind := rope["rope_type"]) in ("default", "linear"):
        return {}
    if family != "llama":
        raise ValueError(f"llama.cpp cannot run {family} with rope_type={kind!r}.")
    plain = rope["rope_theta"] ** -(np.arange(0, config.head_width, 2) / config.head_width)
    return {ROPE_DIVISORS: (plain / config.rates).astype(np.float32)}


def _text_metadata(tokenizer: Tokenizer, settings: Settings) -> Settings:
    """The tokenizer and the model card. A GGUF file's are kept as they are."""
    if documents := tokenizer.model.documents:
        return {
            key: value
            for key, value in documents.metadata.items()
            if key.startswith(("general.", "tokenizer."))
            and key.removeprefix("general.") not in _LAYOUT
            and value != []  # the writer cannot tell its type
        }
    given = {role: settings.get(f"{role}_token_id") for role in ROLES}
    roles = {role: i for role, i in given.items() if type(i) is int}
    roles |= {role: i for role, i in tokenizer.roles().items() if role in ROLES}
    ends = [*([roles["eos"]] if "eos" in roles else []), *sorted(tokenizer.stops())]
    rows = tokenizer.model.config.vocabulary
    metadata = vocabulary_metadata(tokenizer.as_loaded(), rows, roles, ends)
    if template := tokenizer.chat_template():
        metadata[TEMPLATE] = _self_contained(default_template(template), tokenizer.named_tokens())
    generation = tokenizer.document("generation_config.json")
    return card_metadata(folder_of(tokenizer.model.path), settings, generation) | metadata


def _self_contained(template: str, named_tokens: dict[str, str]) -> str:
    """llama.cpp gives a template only `bos_token` and `eos_token`, so this one sets any others."""
    words = set(re.findall(r"\w+", template)) - {"bos_token", "eos_token"}
    used = sorted(named_tokens.keys() & words)
    texts = {name: json.dumps(named_tokens[name], ensure_ascii=False) for name in used}
    return "".join(f"{{% set {name} = {text} %}}\n" for name, text in texts.items()) + template
