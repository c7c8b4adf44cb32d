"""GPTQ's own layout: integers with zero points, stored as (in, out) in 32-bit words."""

from collections.abc import Callable

import jax
import numpy as np

from jaxlowp._checks import check_integer, prefix_errors
from jaxlowp._types import Json, Settings
from jaxlowp._warnings import warn
from jaxlowp.checkpoint.documents import setting
from jaxlowp.checkpoint.layouts.common import FLOAT_SCALES, Tensors, fields, stored_weight
from jaxlowp.checkpoint.layouts.options import refuse_unknown, refuse_unknown_overrides
from jaxlowp.checkpoint.reading import Stored
from jaxlowp.quant.array import QuantizedArray, abstract
from jaxlowp.quant.scheme import Block, Scheme

# GPTQModel and AutoRound write these whatever the layout. The tensors show what the first five say.
SHARED_OPTIONS = "bits", "group_size", "sym", "desc_act", "pack_dtype", "method", "format"
_OF_A_MODULE = "bits", "group_size", "sym", "desc_act", "data_type", "v2", "v2_alpha"
_FIXED: dict[str, list[Json]] = {
    "method": ["gptq", None],
    "format": ["gptq", "gptq_v2", None],
    "data_type": ["int", "int_sym", "int_asym", None],
    "packing_format": ["auto_gptq", "auto_round:auto_gptq", None],
    **{name: [None, False, {}] for name in ("is_marlin_format", "rotation", "adapter")},
}
_OVERRIDES = "dynamic", "extra_config"
_OPTIONS = *SHARED_OPTIONS, *_OF_A_MODULE, *_FIXED, *_OVERRIDES, "checkpoint_format", "backend"


def read(tensors: Tensors, settings: Settings, dtype: np.dtype) -> dict[str, Stored]:
    refuse_unknown(settings, _OPTIONS)
    for name, values in _FIXED.items():
        setting(settings, name, values)
    named = {"checkpoint_format": settings.get("format", "gptq")} | settings
    offset = setting(named, "checkpoint_format", ["gptq", "gptq_v2"]) == "gptq"
    # Such a checkpoint has other settings for some modules, and only their tensors' shapes say so.
    varied = refuse_unknown_overrides(settings, "dynamic", _OF_A_MODULE)
    refuse_unknown_overrides(settings, "extra_config", _OF_A_MODULE)
    weights, scattered = {}, []
    for module in tensors.stems(".qweight"):
        with prefix_errors(module):
            own = _own_settings(tensors, module) if varied else {}
            weights[f"{module}.weight"] = stored = _weight(tensors, module, settings | own, offset)
        if not isinstance(stored.spec, QuantizedArray):
            scattered.append(module)
    if scattered:
        warn(
            f"desc_act scatters the groups of {len(scattered)} weights, such as {scattered[0]}, "
            "so they are decoded to floats."
        )
    return weights


def grouped_spec(
    tensors: Tensors, module: str, shape: tuple[int, int], bits: int, size: Json
) -> tuple[QuantizedArray, Callable[[], np.ndarray]]:
    """What the weight will be, as (out, in), and the reader of its scales."""
    dtype = tensors.peek(f"{module}.scales", *FLOAT_SCALES).dtype  # the libraries compute in it
    block: Block = "axis" if size == -1 else check_integer("group_size", size, 1)
    scheme = Scheme(f"uint{bits}", block, scale_format=dtype, zero_point=True)
    spec = abstract(shape, scheme, -1, dtype)
    scales = tensors.take(f"{module}.scales", spec.scales.shape[::-1], *FLOAT_SCALES)
    return spec, lambda: scales().T


def _own_settings(tensors: Tensors, module: str) -> Settings:
    places = tensors.peek(f"{module}.g_idx", "I32", "I64").size
    words, _ = tensors.matrix(f"{module}.qweight", "I32")
    groups, _ = tensors.matrix(f"{module}.scales", *FLOAT_SCALES)
    return {"bits": 32 * words // max(places, 1), "group_size": -(-places // max(groups, 1))}


def _weight(tensors: Tensors, module: str, settings: Settings, offset: bool) -> Stored:
    bits = setting({"bits": None} | settings, "bits", [4, 8, 2])
    count, rows = tensors.matrix(f"{module}.qweight", "I32")
    width, size = count * 32 // bits, settings.get("group_size", -1)
    spec, scales = grouped_spec(tensors, module, (rows, width), bits, size)
    words, groups = tensors.take(f"{module}.qweight", (count, rows), "I32"), spec.scales.shape[1]
    zeros = tensors.take(f"{module}.qzeros", (groups, -(-rows * bits // 32)), "I32")
    # GPTQModel subtracts these ones from whole words, so a zero borrows from its neighbour.
    ones = np.uint32(offset * (2**32 - 1) // (2**bits - 1))
    stored = stored_weight(
        spec,
        data=lambda: np.ascontiguousarray(words().T),
        scales=scales,
        zero_points=lambda: fields(zeros().view(np.uint32) + ones, bits)[:, :rows].T,
    )
    in_order = np.arange(width) // (width if size == -1 else size)
    if f"{module}.g_idx" not in tensors and not settings.get("desc_act"):
        return stored
    places = tensors.take(f"{module}.g_idx", (width,), "I32", "I64")()
    if ((places < 0) | (places >= groups)).any():
        raise ValueError(f"g_idx must name groups from 0 to {groups - 1}.")
    return stored if (places == in_order).all() else _decoded(stored, places)


def _decoded(stored: Stored, places: np.ndarray) -> Stored:
    """Decodes a weight with scattered groups, since a block must be a run of neighbours."""
    spec = stored.spec

    def read() -> np.ndarray:
        q = stored.read()
        steps = fields(q.data, q.scheme.element.bits) - q.zero_points[:, places].astype(np.float32)
        return (steps * q.scales.view(spec.dtype)[:, places].astype(np.float32)).astype(spec.dtype)

    return Stored(jax.ShapeDtypeStruct(spec.shape, spec.dtype), read)
