"""Presents a GGUF file's metadata as the `config.json` of the same model."""

from collections.abc import Collection

import numpy as np

from jaxlowp._types import Json, Settings

# After the architecture's name and a dot.
KEYS = {
    "vocab_size": "vocab_size",
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "rope_theta": "rope.freq_base",
}


def config_of(
    metadata: Settings, names: Collection[str], vocabulary: int | None, divisors: list[float] | None
) -> Settings:
    """Builds the config with llama.cpp's defaults. Unknown keys stay, for the model to refuse.

    Args:
        metadata: Of a `llama`, `qwen2` or `qwen3` file.
        names: Those of the weights, as Hugging Face has them.
        vocabulary: The rows of the embedding.
        divisors: Of the rotary rates.
    """
    family = metadata["general.architecture"]
    prefix = f"{family}."
    own = {k.removeprefix(prefix): _short(v) for k, v in metadata.items() if k.startswith(prefix)}
    config = {"model_type": family, "architectures": [f"{family.capitalize()}ForCausalLM"]}
    config |= {name: own.pop(key, None) for name, key in KEYS.items()}
    width, heads = config["hidden_size"], config["num_attention_heads"]
    is_known = isinstance(width, int) and isinstance(heads, int) and heads > 0
    defaults = {"head_dim": width // heads if is_known else None, "num_key_value_heads": heads}
    for name, default in (defaults | {"vocab_size": vocabulary, "rope_theta": 1e4}).items():
        config[name] = default if config[name] is None else config[name]
    config["tie_word_embeddings"] = "lm_head.weight" not in names
    if family != "qwen2":
        config["attention_bias"] = "model.layers.0.self_attn.q_proj.bias" in names
    if family == "llama":
        config["mlp_bias"] = "model.layers.0.mlp.up_proj.bias" in names
    config["rope_scaling"] = _rope_scaling(own, divisors, config["max_position_embeddings"])
    for key in ("tensor_data_layout", "use_parallel_residual"):  # llama.cpp does not read these
        own.pop(key, None)
    harmless = dict.fromkeys(["attention.value_length", "rope.dimension_count"], config["head_dim"])
    harmless |= {"expert_count": 0, "expert_used_count": 0, "attention.causal": True}
    return config | {prefix + k: v for k, v in own.items() if v != harmless.get(k)}


def _short(value: Json) -> Json:
    """The shortest decimal that gives the same float32: 1e-05, not 9.999999747378752e-06."""
    with np.errstate(over="ignore"):
        return float(str(np.float32(value))) if isinstance(value, float) else value


def _rope_scaling(own: Settings, divisors: list[float] | None, context: Json) -> Settings | None:
    """Takes the keys that it reads out of `own`."""
    kind = own.pop("rope.scaling.type", "linear")
    factor = own.pop("rope.scaling.factor", None) or own.pop("rope.scale_linear", None) or 1
    original = own.pop("rope.scaling.original_context_length", context)
    own.pop("rope.scaling.finetuned", None)
    if kind != "none" and (kind, factor) != ("linear", 1):
        if divisors:
            own["rope.scaling.factor"] = factor  # no config has both
        return {"rope_type": kind, "factor": factor, "original_max_position_embeddings": original}
    if not divisors:
        return None
    # Llama 3's four scaling parameters are lost, but transformers accepts a list of divisors as
    # LongRoPE.
    lists = {"short_factor": divisors, "long_factor": divisors}
    rest = {"factor": 1.0, "attention_factor": 1.0, "original_max_position_embeddings": context}
    return {"rope_type": "longrope", **lists, **rest}
