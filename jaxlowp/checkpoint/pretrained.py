"""Opens a published checkpoint in whichever layout it has."""

import os
import pathlib
import re
from typing import Any

import numpy as np

from jaxlowp._checks import blame
from jaxlowp.checkpoint import native
from jaxlowp.checkpoint.folder import locate, open_tensors, read_config
from jaxlowp.checkpoint.layouts import compressed_tensors, deepseek, gpt_oss, modelopt
from jaxlowp.checkpoint.layouts.common import FLOAT_SCALES, Tensors, setting
from jaxlowp.checkpoint.reading import DTYPES, Stored, expect, to_device

_LAYOUTS: dict[str, Any] = {
    "compressed-tensors": compressed_tensors,
    "modelopt": modelopt,
    "mxfp4": gpt_oss,
    "fp8": deepseek,
}
_QUANTIZED_PART = re.compile(
    r"(^|\.)(weight_(packed|scale|scale_2|scale_inv|global_scale|zero_point|g_idx)"
    r"|\w+_proj_(blocks|scales)|weight\.(blocks|scales|absmax)|pre_quant_scale|qweight)$"
)


def load_pretrained(folder_or_repo_id: str | os.PathLike) -> dict[str, Any]:
    """Reads a Hugging Face checkpoint as `{name: array or QuantizedArray}`, with weights packed.

    It takes a folder, a safetensors file, or a repo id (with the `hub` extra). The layouts are
    plain floats, compressed-tensors, ModelOpt NVFP4, gpt-oss MXFP4 and DeepSeek FP8; any other is
    refused. Names are the unquantized model's, so scales of activations are left out.

    Examples:
        >>> weights = {"proj.weight": lp.quantize(jnp.ones((8, 32)), "mxfp4")}
        >>> lp.save_pretrained("model", weights, {})
        >>> lp.load_pretrained("model")
        {'proj.weight': QuantizedArray(float32[8, 32], mxfp4, axis=-1, 4.25 bits a value)}
    """
    weights = open_weights(locate(folder_or_repo_id))
    return {name: to_device(stored.read()) for name, stored in weights.items()}


def open_weights(path: pathlib.Path) -> dict[str, Stored]:
    """The weights of any checkpoint that we read, ours too, without their data."""
    tensors, metadata = open_tensors(path)
    if native.METADATA_KEY in metadata:
        with blame(path):
            _, leaves = native.contents(tensors, metadata)
        weights = {"/".join(keys): s for keys, s in leaves.items() if s.spec is not None}
        if len(weights) < sum(s.spec is not None for s in leaves.values()):
            raise ValueError(f"{path}: Two leaves have one name; read the file with load.")
        return weights
    config, older = read_config(path), read_config(path, "hf_quant_config.json")
    rest, weights = Tensors(tensors), {}
    with blame(path):
        try:
            if (settings := _settings(config, older)) is not None:
                method = setting({"quant_method": None} | settings, "quant_method", list(_LAYOUTS))
                weights = _LAYOUTS[method].read(rest, settings, _model_dtype(config))
                rest.drop_activation_scales()
        except TypeError as error:
            raise ValueError(f"Invalid quantization_config: {error}") from None
        for name, stored in rest.items():
            raw = settings and name.endswith(".weight") and stored.spec.dtype.itemsize == 1
            if raw or name in weights or _QUANTIZED_PART.search(name):
                raise ValueError(
                    f"{name} belongs to a quantized weight, but its other tensors are missing, "
                    "or config.json does not describe it in a supported quantization_config."
                )
    return dict(sorted((rest | weights).items(), key=lambda item: _natural_order(item[0])))


def _settings(config: dict[str, Any], older: dict[str, Any]) -> dict[str, Any] | None:
    text = expect(config.get("text_config") or {}, dict, "text_config")
    found = [config.get("quantization_config"), text.get("quantization_config")]
    found += [config.get("compression_config"), config.get("quantization")]
    if older:
        found += [
            {"quant_method": "modelopt"} | expect(older.get("quantization"), dict, "quantization")
        ]
    return next((expect(s, dict, "quantization_config") for s in found if s), None)


def _model_dtype(config: dict[str, Any]) -> np.dtype:
    name = config.get("dtype") or config.get("torch_dtype")
    return next((DTYPES[c] for c in FLOAT_SCALES if DTYPES[c].name == name), DTYPES["F32"])


def _natural_order(name: str) -> str:
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(12), name)
