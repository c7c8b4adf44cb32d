"""Turns quantized weights into the tensors and settings of the compressed-tensors layout."""

import math
from collections.abc import Collection

import numpy as np

from jaxlowp._types import Settings
from jaxlowp.checkpoint.layouts.common import FLOAT_DTYPES
from jaxlowp.checkpoint.layouts.compressed_tensors import MICROSCALED, packs_zero_points, to_words
from jaxlowp.checkpoint.reading import DTYPES
from jaxlowp.formats.names import get_format
from jaxlowp.quant.array import QuantizedArray, stored_scaling, unshared
from jaxlowp.quant.scheme import Block, Scheme

_LEAST_GROUP = 16
LEAST_FAST_GROUP = 32  # vLLM's Marlin kernel takes groups of 32, 64 or 128, or whole rows


def layout_of(scheme: Scheme) -> str:
    """The layout's name for the way it stores a scheme."""
    if scheme.hadamard:
        raise ValueError(f"compressed-tensors cannot hold {scheme.name}, as it has a transform.")
    parts = scheme.element, scheme.block, scheme.scale_format, bool(scheme.tensor_scale)
    for name, known in MICROSCALED.items():
        if parts == (known.element, known.block, known.scale_format, bool(known.tensor_scale)):
            return name
    has_float_scales = _scale_dtype(scheme) is not None and not scheme.tensor_scale
    if has_float_scales and scheme.zero_point != "float":
        fills_words = scheme.element.is_integer and 8 % scheme.element.bits == 0
        if fills_words and (scheme.element.min < 0 or scheme.zero_point):
            return "pack-quantized"
        if scheme.element == get_format("e4m3"):
            return "float-quantized"
    raise ValueError(
        f"compressed-tensors cannot hold {scheme.name}. "
        "It holds nvfp4, mxfp4, mxfp8, fp8, fp8_block, int8 and int4."
    )


def _scale_dtype(scheme: Scheme) -> np.dtype | None:
    return FLOAT_DTYPES.get(getattr(scheme.scale_format, "name", "float32"))


def usable_block(scheme: Scheme, width: int, widths: Collection[int] = ()) -> Block | None:
    """The nearest block size that divides a row, as the layout requires, or None.

    It prefers one that divides all `widths`, as transformers decodes a whole model with one.
    A width that needs groups too small for fast kernels is left out of that.
    """
    if not isinstance(scheme.block, int):
        return scheme.block
    if layout_of(scheme) in MICROSCALED:
        return None if width % scheme.block else scheme.block
    least = min(scheme.block, LEAST_FAST_GROUP)
    own, *others = (math.gcd(scheme.block, w) for w in (width, *widths))
    for size in (math.gcd(own, *(other for other in others if other >= least)), own):
        if size >= least:
            return size
    if width < scheme.block:
        return "axis"
    return own if own >= _LEAST_GROUP else None


def encode_weight(
    name: str, q: QuantizedArray, widths: Collection[int]
) -> tuple[Settings, dict[str, np.ndarray]]:
    """The weight's config group, without targets, and its tensors."""
    q = unshared(q)
    scheme, bits, layout = q.scheme, q.scheme.element.bits, layout_of(q.scheme)
    if not name.endswith(".weight") or q.ndim != 2 or q.axis != -1:
        raise ValueError(
            "A quantized weight must be a matrix named <module>.weight, blocked along axis -1, "
            f"but this is {q}."
        )
    if (block := usable_block(scheme, q.shape[1], widths)) is None:
        raise ValueError(f"Blocks of {scheme.block} do not divide rows of {q.shape[1]}.")
    scaling = stored_scaling(q).map_blocks(np.asarray)
    if isinstance(block, int) and isinstance(scheme.block, int) and block != scheme.block:
        columns = np.arange(0, q.shape[1], block) // scheme.block  # smaller groups repeat a scale
        scaling = scaling.map_blocks(lambda x: x[:, columns])
    scales, _, zero_points = scaling

    args = {"num_bits": bits, "type": "float", "symmetric": not scheme.zero_point, "dynamic": False}
    if isinstance(block, str):
        args["strategy"] = "channel" if block == "axis" else "tensor"
        scales = scales if block == "axis" else scales.reshape(1)
    elif isinstance(block, tuple):
        args |= {"strategy": "block", "block_structure": block}
    else:
        args["strategy"] = "tensor_group" if scheme.tensor_scale else "group"
        args["group_size"] = block

    if layout in MICROSCALED:
        scales = scales.view(DTYPES["F8_E4M3" if scheme.tensor_scale else "U8"])
        args["scale_dtype"] = f"torch.{scales.dtype.name}"
    else:
        scales = scales.view(_scale_dtype(scheme))
    tensors = {"_scale": scales}
    if layout == "pack-quantized":
        args["type"] = "int"
        tensors |= _integer_tensors(q, zero_points)
    elif bits == 4:
        tensors["_packed"] = np.asarray(q.data)
    else:
        tensors[""] = np.asarray(q.data).view(DTYPES["F8_E4M3"])
    if scheme.tensor_scale:
        scale = np.asarray(q.tensor_scale).reshape(1)
        tensors["_global_scale"] = scale if scheme.tensor_scale == "divide" else 1 / scale
    return {"format": layout, "weights": args}, {name + end: x for end, x in tensors.items()}


def _integer_tensors(q: QuantizedArray, zero_points: np.ndarray | None) -> dict[str, np.ndarray]:
    bits = q.scheme.element.bits
    # Unsigned codes and their zero points both move down by half the range.
    flip = np.uint8(0 if q.scheme.element.min < 0 else 1 << (bits - 1))
    tensors = {"_packed": to_words(q.codes ^ flip, bits), "_shape": np.array(q.shape, np.int64)}
    if zero_points is None:
        return tensors
    if packs_zero_points(q.scheme):
        return tensors | {"_zero_point": to_words((zero_points ^ flip).T, bits).T}
    signed = ((zero_points ^ flip) << (8 - bits)).view(np.int8) >> (8 - bits)
    return tensors | {"_zero_point": signed.reshape(1) if q.scheme.block == "tensor" else signed}
