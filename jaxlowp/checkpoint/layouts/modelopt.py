"""NVIDIA ModelOpt's NVFP4 and FP8, and mixtures of them."""

import numpy as np

from jaxlowp._checks import prefix_errors
from jaxlowp._types import Settings
from jaxlowp.checkpoint.documents import expect, setting
from jaxlowp.checkpoint.layouts import fp8
from jaxlowp.checkpoint.layouts.common import Tensors, stored_weight
from jaxlowp.checkpoint.layouts.compressed_tensors import config_groups
from jaxlowp.checkpoint.layouts.options import refuse_unknown
from jaxlowp.checkpoint.reading import DTYPES, Stored
from jaxlowp.quant.array import abstract
from jaxlowp.quant.scheme import get_scheme

_NVFP4 = ["NVFP4", "W4A16_NVFP4"]
_TILES = {"FP8": None, "FP8_PER_CHANNEL_PER_TOKEN": None, "FP8_PB_WO": (128, 128)}
_OF_AWQ = "has_zero_point", "pre_quant_scale"
_OPTIONS = "quant_algo", "group_size", "quantized_layers", "config_groups", *_OF_AWQ


def read(tensors: Tensors, settings: Settings, dtype: np.dtype) -> dict[str, Stored]:
    # It may hold the same as `hf_quant_config.json`.
    settings = settings | expect(settings.get("quantization") or {}, dict, "quantization")
    algorithms = _algorithms(settings)
    config_groups(settings, ["quant_algo"])  # only checked, as they repeat the rest
    weights = {}
    # A block scale is FP8 too, so the weights that own one go first.
    for name in _having(tensors, "U8") if algorithms & set(_NVFP4) else []:
        if name.endswith(".weight") or f"{name}_weight_scale" in tensors:
            weights[name] = _nvfp4(tensors, name, dtype)
    for name in _having(tensors, "F8_E4M3") if algorithms & set(_TILES) else []:
        tiled = tensors[fp8.scale_of(tensors, name)].spec.ndim == tensors[name].spec.ndim + 2
        tile = _TILES["FP8_PB_WO"] if tiled and "FP8_PB_WO" in algorithms else None
        weights[name] = fp8.weight(tensors, name, tile, dtype)
    return weights


def _algorithms(settings: Settings) -> set[str]:
    def checked(layer: Settings, *more: str) -> str:
        name = setting({"quant_algo": None} | layer, "quant_algo", [*_NVFP4, *_TILES, *more])
        refuse_unknown(layer, [*_OPTIONS, "quantization"])
        for option in _OF_AWQ:
            setting(layer, option, [False, None])
        if name in _NVFP4:
            setting(layer, "group_size", [16, None])
        return name

    if (algorithm := checked(settings, "MIXED_PRECISION")) != "MIXED_PRECISION":
        return {algorithm}
    found = set()
    layers = expect(settings.get("quantized_layers") or {}, dict, "quantized_layers")
    for name, layer in layers.items():
        with prefix_errors(name):
            found.add(checked(expect(layer, dict, "A layer's settings")))
    return found or {*_NVFP4, *_TILES}


def _having(tensors: Tensors, code: str) -> list[str]:
    return [name for name, stored in tensors.items() if stored.spec.dtype == DTYPES[code]]


def _nvfp4(tensors: Tensors, name: str, dtype: np.dtype) -> Stored:
    """Reads an NVFP4 weight. The scales' shape tells if stacked experts are (experts, in, out)."""
    packed, scale = tensors[name].spec.shape, fp8.scale_of(tensors, name)
    if len(packed) < 2:
        raise ValueError(f"{name} has shape {packed}, but only matrices are supported.")
    axis = -2 if len(packed) > 2 and tensors[scale].spec.shape[-1:] == packed[-1:] else -1
    shape = list(packed)
    shape[axis] *= 2
    spec, stack = abstract(tuple(shape), get_scheme("nvfp4"), axis, dtype), packed[:-2]
    found = tensors.peek(f"{scale}_2", "F32").shape
    shared = set(found) <= {1} or found == (*stack, 1, 1)
    outer = tensors.take(f"{scale}_2", found if shared else stack, "F32")
    return stored_weight(
        spec,
        data=tensors.take(name, packed, "U8"),
        scales=tensors.take(scale, spec.scales.shape, "F8_E4M3"),
        tensor_scale=lambda: np.resize(outer(), stack),
    )
