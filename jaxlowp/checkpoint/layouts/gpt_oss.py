"""The MXFP4 experts of gpt-oss, under transformers' names."""

import numpy as np

from jaxlowp._types import Settings
from jaxlowp.checkpoint.layouts.common import Tensors, stored_weight
from jaxlowp.checkpoint.layouts.options import refuse_unknown
from jaxlowp.checkpoint.reading import Stored
from jaxlowp.quant.array import abstract
from jaxlowp.quant.scheme import get_scheme


def read(tensors: Tensors, settings: Settings, dtype: np.dtype) -> dict[str, Stored]:
    refuse_unknown(settings, ())
    return {name: _experts(tensors, name, dtype) for name in tensors.stems("_blocks")}


def _experts(tensors: Tensors, name: str, dtype: np.dtype) -> Stored:
    """Reads experts that are stored as (experts, out, in), as the model's (experts, in, out)."""
    shape = tensors.peek(f"{name}_blocks", "U8").shape
    if len(shape) != 4:
        raise ValueError(f"{name}_blocks has shape {shape}, not (experts, out, blocks, 16).")
    experts, outputs, count = shape[:3]
    blocks = tensors.take(f"{name}_blocks", (*shape[:3], 16), "U8")
    scales = tensors.take(f"{name}_scales", shape[:3], "U8")
    return stored_weight(
        abstract((experts, 32 * count, outputs), get_scheme("mxfp4"), -2, dtype),
        data=lambda: blocks().reshape(experts, outputs, 16 * count).swapaxes(1, 2),
        scales=lambda: scales().swapaxes(1, 2),
    )
