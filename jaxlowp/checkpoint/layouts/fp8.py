"""DeepSeek-V3's FP8 in tiles."""

from typing import Any

import numpy as np

from jaxlowp.checkpoint.layouts.common import FLOAT_SCALES, Tensors, quantized, setting
from jaxlowp.checkpoint.reading import DTYPES, Stored, expect
from jaxlowp.quant.array import abstract
from jaxlowp.quant.scheme import Scheme


def read(tensors: Tensors, settings: dict[str, Any], dtype: np.dtype) -> dict[str, Stored]:
    setting(settings, "fmt", ["e4m3", None])
    setting(settings, "scale_fmt", [None, "float", "ue8m0"])
    tile = tuple(expect(settings.get("weight_block_size"), list, "weight_block_size"))
    weights = {}
    for name in list(tensors):
        if name.endswith(".weight") and tensors[name].spec.dtype == DTYPES["F8_E4M3"]:
            scale = f"{name}_scale_inv"  # despite the name, it multiplies
            kinds = *FLOAT_SCALES, "F8_E8M0"
            scheme = Scheme("e4m3", tile, scale_format=tensors.peek(scale, *kinds).dtype)
            spec = abstract(tensors.matrix(name, "F8_E4M3"), scheme, -1, dtype)
            weights[name] = quantized(
                spec,
                data=tensors.take(name, spec.shape, "F8_E4M3"),
                scales=tensors.take(scale, spec.scales.shape, *kinds),
            )
    return weights
