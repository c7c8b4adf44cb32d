"""NVIDIA ModelOpt's NVFP4."""

from typing import Any

import numpy as np

from jaxlowp.checkpoint.layouts.common import Tensors, quantized, setting
from jaxlowp.checkpoint.reading import Stored
from jaxlowp.quant.array import abstract
from jaxlowp.quant.scheme import get_scheme


def read(tensors: Tensors, settings: dict[str, Any], dtype: np.dtype) -> dict[str, Stored]:
    setting({"quant_algo": None} | settings, "quant_algo", ["NVFP4"])
    setting(settings, "group_size", [16, None])
    weights = {}
    for name in list(tensors):
        if name.endswith(".weight") and tensors[name].spec.dtype == np.uint8:
            rows, width = tensors.matrix(name, "U8")
            spec = abstract((rows, 2 * width), get_scheme("nvfp4"), -1, dtype)
            weights[name] = quantized(
                spec,
                data=tensors.take(name, spec.data.shape, "U8"),
                scales=tensors.take(f"{name}_scale", spec.scales.shape, "F8_E4M3"),
                tensor_scale=tensors.take(f"{name}_scale_2", (), "F32"),
            )
    return weights
