"""Reads the config of a Llama-family model, and refuses all that the forward pass would ignore."""

import dataclasses
import re
from collections.abc import Mapping

import numpy as np

from jaxlowp._checks import whole_number
from jaxlowp._types import Json, Settings
from jaxlowp.checkpoint.documents import expect, setting

FAMILIES = "llama", "mistral", "qwen2", "qwen3"
ELSEWHERE = "For other models, call jaxlowp.quantize_calibrated with your own forward pass."
# Options that must have one of these values. The first is the default.
_FIXED: dict[str, list[Json]] = {
    "hidden_act": ["silu", "swish"],
    "partial_rotary_factor": [1, None],
    "rope_interleaved": [False],
    "use_mrope": [False],
    "use_sliding_window": [False, None],
    "is_causal": [True],
}
_READ = {
    *("model_type", "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads", "head_dim", "rms_norm_eps", "sliding_window"),
    *("max_position_embeddings", "tie_word_embeddings", "attention_bias", "mlp_bias"),
    *("rope_theta", "rope_scaling", "rope_parameters", "layer_types"),
}
# These describe the file, training or generation.
_WITHOUT_EFFECT = re.compile(
    r"_.*|.*_(token_ids?|version|dropout)|architectures|(torch_)?dtype|initializer_range|use_cache"
    r"|pretraining_tp|max_window_layers|is_llama_config|transformers\.js_config|unsloth.*"
    r"|(quantization|compression)_config|(output|return)_\w+|id2label|label2id|problem_type"
    r"|chunk_size_feed_forward|is_encoder_decoder|gradient_checkpointing|max_(sequence_)?length"
)


@dataclasses.dataclass(frozen=True)
class Config:
    """What the forward pass needs. `rates` are the rotary angles of one position."""

    vocabulary: int
    width: int
    hidden: int
    layers: int
    heads: int
    groups: int
    rates: tuple[float, ...]
    epsilon: float = 1e-6
    context: int = 2048
    window: int | None = None
    tied: bool = False
    biased: tuple[str, ...] = ()
    norms_heads: bool = False

    @property
    def head_width(self) -> int:
        return 2 * len(self.rates)


def read_config(settings: Mapping[str, Json]) -> Config:
    """Of a `config.json`, with transformers' defaults."""
    try:
        return _read(dict(settings))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{error} {ELSEWHERE}") from error


def _read(settings: Settings) -> Config:
    family = setting({"model_type": None} | settings, "model_type", FAMILIES)
    for name in settings.keys() - _READ - _FIXED.keys():
        if not _WITHOUT_EFFECT.fullmatch(name):
            raise ValueError(f"The option {name} is unknown.")
    for name, values in _FIXED.items():
        setting(settings, name, values)
    for kind in settings.get("layer_types") or []:
        setting({"layer_types": kind}, "layer_types", ["full_attention"])
    for kind in settings.get("architectures") or []:
        if not str(kind).endswith("ForCausalLM"):
            raise ValueError(f"{kind} is no causal language model.")

    def size(name: str, default: int | None = None) -> int:
        return whole_number(name, settings.get(name) or default, 1)

    width, heads = size("hidden_size"), size("num_attention_heads")
    has_biases = {
        "q_proj k_proj v_proj": family == "qwen2",
        "q_proj k_proj v_proj o_proj": family != "qwen2" and settings.get("attention_bias"),
        "gate_proj up_proj down_proj": settings.get("mlp_bias"),
    }
    slides = family == "mistral" and settings.get("sliding_window", 4096)
    return Config(
        size("vocab_size"),
        width,
        size("intermediate_size"),
        size("num_hidden_layers"),
        heads,
        size("num_key_value_heads", heads),
        _rates(settings, size("head_dim", 128 if family == "qwen3" else width // heads)),
        _number(settings, "rms_norm_eps", 1e-6),
        size("max_position_embeddings", 2048),
        size("sliding_window", 4096) if slides else None,
        bool(settings.get("tie_word_embeddings")),
        tuple(name for names, given in has_biases.items() if given for name in names.split()),
        family == "qwen3",
    )


def _number(settings: Settings, name: str, default: float | None = None) -> float:
    return float(expect(settings.get(name, default), int | float, name))


def _rates(settings: Settings, head_width: int) -> tuple[float, ...]:
    given = settings.get("rope_scaling") or settings.get("rope_parameters") or {}
    rope = {"rope_theta": settings.get("rope_theta", 1e4)} | expect(given, dict, "rope_scaling")
    rope.setdefault("rope_type", rope.get("type", "default"))
    kind = setting(rope, "rope_type", ["default", "linear", "llama3"])
    setting(rope, "partial_rotary_factor", [1, None])
    rates = _number(rope, "rope_theta") ** -(np.arange(0, head_width, 2) / head_width)
    if kind == "default":
        return tuple(rates.tolist())
    kept = np.zeros_like(rates)
    if kind == "llama3":  # fast rotations stay, slow ones are stretched, and the rest blend
        turns = rates * _number(rope, "original_max_position_embeddings") / (2 * np.pi)
        kept = np.interp(
            turns, [_number(rope, f"{e}_freq_factor") for e in ("low", "high")], [0, 1]
        )
    return tuple((rates * (kept + (1 - kept) / _number(rope, "factor"))).tolist())
