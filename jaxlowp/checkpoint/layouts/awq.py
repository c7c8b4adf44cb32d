"""AWQ's GEMM layout: as GPTQ's, but packed along the outputs, and in an order of its own."""

import numpy as np

from jaxlowp._checks import prefix_errors
from jaxlowp._types import Json, Settings
from jaxlowp.checkpoint.documents import setting
from jaxlowp.checkpoint.layouts.common import Tensors, fields, stored_weight
from jaxlowp.checkpoint.layouts.gptq import SHARED_OPTIONS, grouped_spec
from jaxlowp.checkpoint.layouts.options import refuse_unknown, refuse_unknown_overrides
from jaxlowp.checkpoint.reading import Stored

_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # the nibble of a word that holds each of its eight outputs
_OPTIONS = (
    *SHARED_OPTIONS,
    *("w_bit", "q_group_size", "zero_point", "checkpoint_format", "backend", "data_type"),
    *("packing_format", "dynamic", "extra_config"),
)


def read(tensors: Tensors, settings: Settings, dtype: np.dtype) -> dict[str, Stored]:
    refuse_unknown(settings, _OPTIONS)
    for name in ("dynamic", "extra_config"):  # a module of other sizes fails by its shapes
        refuse_unknown_overrides(settings, name, ("bits", "group_size", "sym", "data_type"))
    setting(settings, "method", ["awq", None])
    setting(settings, "data_type", ["int", "int_sym", "int_asym", None])
    setting(settings, "packing_format", ["auto_awq", "auto_round:auto_awq", None])
    if settings.get("backend") == "llm-awq":  # other backends are kernels for the same layout
        raise ValueError("backend='llm-awq' is not supported: it packs weights in another order.")
    for name in ("version", "format", "checkpoint_format"):
        setting(settings, name, ["gemm", "GEMM", None])
    for name in ("bits", "w_bit"):
        setting(settings, name, [4])
    size, weights = settings.get("group_size", settings.get("q_group_size", 128)), {}
    for module in tensors.stems(".qweight"):
        with prefix_errors(module):
            weights[f"{module}.weight"] = _weight(tensors, module, size)
    return weights


def _weight(tensors: Tensors, module: str, size: Json) -> Stored:
    width, count = tensors.matrix(f"{module}.qweight", "I32")
    spec, scales = grouped_spec(tensors, module, (8 * count, width), 4, size)
    words = tensors.take(f"{module}.qweight", (width, count), "I32")
    zeros = tensors.take(f"{module}.qzeros", (spec.scales.shape[1], count), "I32")

    def data() -> np.ndarray:
        codes = np.pad(_by_output(words()), [(0, 0), (0, width % 2)])
        return codes[:, ::2] | (codes[:, 1::2] << 4)

    return stored_weight(spec, data=data, scales=scales, zero_points=lambda: _by_output(zeros()))


def _by_output(words: np.ndarray) -> np.ndarray:
    return fields(words, 4).reshape(*words.shape, 8)[..., _PLACES].reshape(len(words), -1).T
