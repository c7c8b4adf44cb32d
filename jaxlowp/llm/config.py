"""Reads the config of a Llama-family model, and refuses all that the forward pass would ignore."""

import dataclasses
import re
from collections.abc import Mapping

import numpy as np

from jaxlowp._checks import check_integer
from jaxlowp._types import Json, Settings
from jaxlowp.checkpoint.documents import expect, setting

# What transformers assumes where a key is absent.
_LLAMA: Settings = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e4,
}
_QWEN = _LLAMA | {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
}
_MISTRAL = _LLAMA | {
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
}
_DEFAULTS = {
    "llama": _LLAMA,
    "mistral": _MISTRAL,
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
}
FAMILIES = tuple(_DEFAULTS)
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
_ROPE = {
    *("rope_type", "type", "rope_theta", "partial_rotary_factor", "factor"),
    *("original_max_position_embeddings", "low_freq_factor", "high_freq_factor"),
}
_LONGROPE = {"short_factor", "long_factor", "attention_factor"}
_LARGEST, _LONGEST, _WIDEST_HEAD = float(np.finfo(np.float32).max), 2**31 - 1, 1 << 16
# These describe the file, training or generation.
_WITHOUT_EFFECT = re.compile(
    r"_.*|.*_(token_ids?|version|dropout)|architectures|(torch_)?dtype|initializer_range|use_cache"
    r"|pretraining_tp|max_window_layers|is_llama_config|transformers\.js_config|unsloth.*"
    r"|(quantization|compression)_config|(output|return)_\w+|id2label|label2id|problem_type"
    r"|chunk_size_feed_forward|is_encoder_decoder|gradient_checkpointing|max_(sequence_)?length"
    r"|transformers_weights"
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
    """Reads the settings of a `config.json`, with transformers' defaults."""
    try:
        family = _supported_family(dict(settings))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{error} {ELSEWHERE}") from error
    try:
        return _read(family, _DEFAULTS[family] | dict(settings))
    except (TypeError, OverflowError) as error:
        raise ValueError(str(error)) from error


def _supported_family(settings: Settings) -> str:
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
    _check_rope(rope_settings(settings, context=1))
    return family


def _check_rope(rope: Settings) -> None:
    kind = setting(rope, "rope_type", ["default", "linear", "llama3", "longrope"])
    if unknown := rope.keys() - _ROPE - (_LONGROPE if kind == "longrope" else set()):
        raise ValueError(f"The rotary option {min(unknown)} is unknown.")
    setting(rope, "partial_rotary_factor", [1, None])
    uniform = rope.get("short_factor") == rope.get("long_factor")
    if kind == "longrope" and not (uniform and rope.get("attention_factor") == 1):
        raise ValueError("rope_type='longrope' needs attention_factor=1, and equal factors.")


def _read(family: str, settings: Settings) -> Config:
    def size(name: str, if_null: int | None = None, most: int = _LONGEST) -> int:
        value = settings.get(name)
        return check_integer(name, if_null if value is None else value, 1, most)

    def flag(name: str) -> bool:
        return bool(setting(settings, name, [False, True, None]))

    width, heads = size("hidden_size"), size("num_attention_heads")
    groups = size("num_key_value_heads", heads)
    head_width = size("head_dim", width // heads, _WIDEST_HEAD)
    if heads % groups:
        raise ValueError(f"num_key_value_heads={groups} must divide num_attention_heads={heads}.")
    if head_width % 2:
        raise ValueError(f"head_dim must be even, not {head_width}.")
    has_biases = {
        "q_proj k_proj v_proj": family == "qwen2",
        "q_proj k_proj v_proj o_proj": family in ("llama", "qwen3") and flag("attention_bias"),
        "gate_proj up_proj down_proj": family == "llama" and flag("mlp_bias"),
    }
    # With `layer_types`, which can only say "full_attention" here, no layer uses the window.
    slides = family == "mistral" and not settings.get("layer_types")
    context = size("max_position_embeddings", _DEFAULTS[family]["max_position_embeddings"])
    return Config(
        size("vocab_size"),
        width,
        size("intermediate_size"),
        size("num_hidden_layers"),
        heads,
        groups,
        _rates(settings, head_width, context),
        _number(settings, "rms_norm_eps", 0),
        context,
        size("sliding_window") if slides and settings["sliding_window"] else None,
        flag("tie_word_embeddings"),
        tuple(name for names, given in has_biases.items() if given for name in names.split()),
        family == "qwen3",
    )


def _number(settings: Settings, name: str, least: float) -> float:
    """The forward pass computes in float32, so the number must be finite there."""
    value = expect(settings.get(name), int | float, name)
    if isinstance(value, bool) or not least <= value <= _LARGEST:
        raise ValueError(f"{name} must be from {least:g} to {_LARGEST:.2g}, not {value!r:.40}.")
    return float(value)


def rope_settings(settings: Settings, context: int) -> Settings:
    """The rotary settings as one dict with `rope_theta` and `rope_type`, for any config version."""
    settings = _DEFAULTS[settings["model_type"]] | settings
    given = settings.get("rope_scaling") or settings.get("rope_parameters") or {}
    rope = {"rope_theta": settings["rope_theta"], "original_max_position_embeddings": context}
    rope |= expect(given, dict, "rope_scaling")
    rope.setdefault("rope_type", rope.get("type", "default"))
    return rope


def _divisors(rope: Settings, count: int) -> np.ndarray:
    """The divisors of a LongRoPE that treats all lengths alike, as a GGUF file's scaling does."""
    listed = expect(rope.get("short_factor"), list, "longrope's short_factor")
    divisors = np.array(listed, np.float64)
    if divisors.shape != (count,) or not (np.isfinite(divisors) & (divisors > 0)).all():
        raise ValueError(f"The rotary rates need {count} positive divisors, not {listed!r:.80}.")
    return divisors


def _rates(settings: Settings, head_width: int, context: int) -> tuple[float, ...]:
    rope = rope_settings(settings, context)
    kind = rope["rope_type"]
    rates = _number(rope, "rope_theta", 1) ** -(np.arange(0, head_width, 2) / head_width)
    if kind == "default":
        return tuple(rates.tolist())
    if kind == "longrope":
        return tuple((rates / _divisors(rope, len(rates))).tolist())
    kept = np.zeros_like(rates)
    if kind == "llama3":  # fast rotations stay, slow ones are stretched, and the rest blend
        turns = rates * _number(rope, "original_max_position_embeddings", 1) / (2 * np.pi)
        low = _number(rope, "low_freq_factor", 0)
        kept = np.interp(turns, [low, _number(rope, "high_freq_factor", low)], [0, 1])
    return tuple((rates * (kept + (1 - kept) / _number(rope, "factor", 1e-3))).tolist())
