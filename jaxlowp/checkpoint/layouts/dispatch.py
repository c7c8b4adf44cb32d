"""Chooses a checkpoint's layout, and checks that no leftover codes are mistaken for weights."""

import re
from types import ModuleType

import jax.numpy as jnp
import numpy as np

from jaxlowp._types import Settings, Shaped
from jaxlowp.checkpoint.documents import expect, setting
from jaxlowp.checkpoint.layouts import (
    awq,
    bitsandbytes,
    compressed_tensors,
    fp8,
    gpt_oss,
    gptq,
    modelopt,
)
from jaxlowp.checkpoint.layouts.common import FLOAT_SCALES, Tensors
from jaxlowp.checkpoint.reading import DTYPES, Stored

_LAYOUTS: dict[str, ModuleType] = {
    "compressed-tensors": compressed_tensors,
    "modelopt": modelopt,
    "mxfp4": gpt_oss,
    "fp8": fp8,
    "fbgemm_fp8": fp8,
    "gptq": gptq,
    "awq": awq,
    "bitsandbytes": bitsandbytes,
}
_QUANTIZED_PART = re.compile(
    r"(^|\.)(weight_(packed|scale|scale_2|scale_inv|global_scale|zero_point|g_idx)"
    r"|\w+_proj_(blocks|scales)|weight\.(blocks|scales|absmax)|pre_quant_scale|qweight"
    r"|qscale_weight|qzeros)$"
)
_SCALE = re.compile(r"(?<!logit_)(?<!layer_)scale|absmax|quant_state|^SCB$")


def read_layout(tensors: dict[str, Stored], files: dict[str, Settings]) -> dict[str, Stored]:
    """The weights under the unquantized model's names, given the folder's JSON files."""
    rest, weights = Tensors(tensors), {}
    try:
        if (settings := _settings(files)) is not None:
            method = settings.get("quant_method")
            method = method.lower() if isinstance(method, str) else method
            method = setting({"quant_method": method}, "quant_method", list(_LAYOUTS))
            weights = _LAYOUTS[method].read(rest, settings, _model_dtype(files.get("config.json")))
            rest.drop_activation_scales()
    except TypeError as error:
        raise ValueError(f"Invalid quantization_config: {error}") from None
    scaled = {parent for parent, last in map(_split, rest) if _SCALE.search(last)}
    for name, stored in rest.items():
        beside = _is_narrow(stored.spec) and (name in scaled or _split(name)[0] in scaled)
        declared = settings and stored.spec.dtype.itemsize == 1 and _is_weight(name, stored.spec)
        if beside or declared or name in weights or _QUANTIZED_PART.search(name):
            raise ValueError(
                f"{name} belongs to a quantized weight, but its other tensors are missing, "
                "or config.json does not describe it in a supported quantization_config."
            )
    return rest | weights


def _split(name: str) -> tuple[str, str]:
    parent, _, last = name.replace("/", ".").rpartition(".")
    return name[: len(parent)], last


def _is_narrow(spec: Shaped) -> bool:
    """Whether it could hold codes, one to a byte or packed in words."""
    words = jnp.issubdtype(spec.dtype, jnp.integer) and spec.dtype.itemsize <= 4 and spec.ndim > 1
    return words or (spec.dtype.itemsize == 1 and spec.dtype != bool and spec.ndim > 0)


def _is_weight(name: str, spec: Shaped) -> bool:
    return name.endswith((".weight", "_proj")) or jnp.issubdtype(spec.dtype, jnp.floating)


def _settings(files: dict[str, Settings]) -> Settings | None:
    config, mistral = files.get("config.json", {}), files.get("params.json", {})
    text = expect(config.get("text_config") or {}, dict, "text_config")
    found = [config.get("quantization_config"), text.get("quantization_config")]
    found += [config.get("compression_config"), config.get("quantization")]
    found += [mistral.get("quantization_config")]
    if older := files.get("hf_quant_config.json"):
        older = expect(older.get("quantization"), dict, "quantization")
        found += [{"quant_method": "modelopt"} | older]
    if isinstance(own := mistral.get("quantization"), dict) and "qformat_weight" in own:
        renamed = {"fmt" if key == "qformat_weight" else key: v for key, v in own.items()}
        found += [{"quant_method": "fp8"} | renamed]
    for name, method in (("quantize_config.json", "gptq"), ("quant_config.json", "awq")):
        if {"bits", "w_bit"} & files.get(name, {}).keys():
            found += [{"quant_method": method} | files[name]]
    if not any(found):
        return None
    settings = expect(next(filter(None, found)), dict, "quantization_config")
    if "quant_method" not in settings and "quant_algo" in settings:
        settings = {"quant_method": "modelopt"} | settings
    # The config may leave out an option that the quantizer's own file has.
    for other in found:
        if isinstance(other, dict) and other.get("quant_method") == settings.get("quant_method"):
            settings = other | settings
    return settings


def _model_dtype(config: Settings | None) -> np.dtype:
    name = config and (config.get("dtype") or config.get("torch_dtype"))
    return next((DTYPES[c] for c in FLOAT_SCALES if DTYPES[c].name == name), DTYPES["F32"])
