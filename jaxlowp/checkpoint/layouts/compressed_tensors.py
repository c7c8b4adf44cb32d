"""The compressed-tensors layout, which transformers and vLLM read."""

from collections.abc import Callable, Collection

import numpy as np

from jaxlowp._checks import check_integer, prefix_errors
from jaxlowp._types import Array, Settings
from jaxlowp.checkpoint.documents import expect, setting
from jaxlowp.checkpoint.layouts.common import FLOAT_SCALES, Tensors, stored_weight
from jaxlowp.checkpoint.layouts.groups import Groups
from jaxlowp.checkpoint.layouts.options import refuse_unknown
from jaxlowp.checkpoint.reading import Stored
from jaxlowp.codec.packing import packed_size
from jaxlowp.ops.packing import pack_along, unpack_along
from jaxlowp.quant.array import QuantizedArray, abstract
from jaxlowp.quant.scheme import Block, Scheme, get_scheme

MICROSCALED = {
    "nvfp4-pack-quantized": get_scheme("nvfp4", tensor_scale="divide"),
    "mxfp4-pack-quantized": get_scheme("mxfp4"),
    "mxfp8-quantized": get_scheme("mxfp8"),
}
_FORMATS = ["pack-quantized", "naive-quantized", "float-quantized", "int-quantized", *MICROSCALED]
_OPTIONS = (
    *("config_groups", "format", "quantization_status"),
    *("transform_config", "sparsity_config", "moe_sparsity_config"),
)
_OF_WEIGHTS = (
    *("num_bits", "type", "symmetric", "group_size", "strategy", "block_structure"),
    *("dynamic", "actorder", "zp_dtype"),
)


def config_groups(settings: Settings, more: Collection[str] = ()) -> list[Settings]:
    """The config groups that quantize weights. `more` lists other options that they may have."""
    groups = []
    for name, group in expect(settings.get("config_groups") or {}, dict, "config_groups").items():
        with prefix_errors(name):
            refuse_unknown(expect(group, dict, "A config group"), ["weights", "format", *more])
            if group.get("weights"):
                refuse_unknown(expect(group["weights"], dict, "weights"), _OF_WEIGHTS)
                groups.append({k: v for k, v in group.items() if v is not None})
    return groups


def read(tensors: Tensors, settings: Settings, dtype: np.dtype) -> dict[str, Stored]:
    refuse_unknown(settings, _OPTIONS)
    setting(settings, "quantization_status", ["compressed", "frozen"])
    setting(settings, "transform_config", [None, {}])
    for name in ("sparsity_config", "moe_sparsity_config"):
        with prefix_errors(name):
            setting(expect(settings.get(name) or {}, dict, name), "format", ["dense"])
    groups = [{"format": settings.get("format")} | group for group in config_groups(settings)]
    for group in groups:
        setting(group, "format", _FORMATS)
    weights, targets = {}, Groups(groups)
    for module in dict.fromkeys(tensors.stems(".weight_packed") + tensors.stems(".weight_scale")):
        with prefix_errors(module):
            weights[f"{module}.weight"] = _weight(tensors, module, targets.group(module), dtype)
    return weights


def _block(args: Settings) -> Block:
    size = args.get("group_size", 0)
    implied = "tensor" if size == 0 else "channel" if size == -1 else "group"
    strategies = ["tensor", "channel", "group", "tensor_group", "block"]
    match setting({"strategy": implied} | args, "strategy", strategies):
        case "tensor":
            return "tensor"
        case "channel":
            return "axis"
        case "block":
            return expect(args.get("block_structure"), list, "block_structure")
    return check_integer("group_size", size, 1)


def _weight(tensors: Tensors, module: str, group: Settings, dtype: np.dtype) -> Stored:
    name, layout = f"{module}.weight", group["format"]
    args = {k: v for k, v in group["weights"].items() if v is not None}
    setting(args, "dynamic", [False])
    setting(args, "actorder", [False, "weight", "static"])
    kind = setting(args, "type", ["int", "float"])
    if layout in MICROSCALED:
        scheme = MICROSCALED[layout]
        needed = {"type": "float", "num_bits": scheme.element.bits, "group_size": scheme.block}
        for key, value in (needed | {"symmetric": True}).items():
            setting(args, key, [value])
        scale_dtypes: tuple[str, ...] = ("F8_E4M3",) if scheme.tensor_scale else ("U8",)
    else:
        in_words = layout == "pack-quantized"
        setting(args, "type", ["int"] if in_words else [kind])
        bits = setting(args, "num_bits", [8, 4, 2] if in_words else [8])
        symmetric = setting(args, "symmetric", [True, False] if kind == "int" else [True])
        scale_dtypes = FLOAT_SCALES
        dtype = tensors.peek(f"{name}_scale", *scale_dtypes).dtype  # the reader computes in it
        element = f"int{bits}" if kind == "int" else "e4m3"
        scheme = Scheme(element, _block(args), scale_format=dtype, zero_point=not symmetric)

    if layout == "pack-quantized":
        shape = tensors.take(f"{name}_shape", (2,), "I64", "I32")().tolist()
        shape = tuple(check_integer("weight_shape", n, 0) for n in shape)
        spec = abstract(shape, scheme, -1, dtype)
        readers = {"data": _take_words(tensors, f"{name}_packed", spec.shape, scheme.element.bits)}
    else:
        per_byte = 8 // scheme.element.bits
        source = f"{name}_packed" if per_byte == 2 else name
        code = "U8" if per_byte == 2 else "I8" if kind == "int" else "F8_E4M3"
        rows, width = tensors.matrix(source, code)
        spec = abstract((rows, width * per_byte), scheme, -1, dtype)
        readers = {"data": tensors.take(source, (rows, width), code)}
    readers["scales"] = tensors.take(f"{name}_scale", spec.scales.shape, *scale_dtypes)
    if scheme.tensor_scale:
        readers["tensor_scale"] = tensors.take(f"{name}_global_scale", (), "F32")
    if scheme.zero_point:
        packed = layout == "pack-quantized" and packs_zero_points(scheme)
        readers["zero_points"] = _take_zero_points(tensors, f"{name}_zero_point", spec, packed)
    return stored_weight(spec, **readers)


def packs_zero_points(scheme: Scheme) -> bool:
    return scheme.block == "axis" or isinstance(scheme.block, int)


def _flip_signs(data: np.ndarray, bits: int) -> np.ndarray:
    """Converts packed integers between two's complement and the library's offset binary."""
    return data ^ np.uint8(sum(1 << position for position in range(bits - 1, 8, bits)))


def to_words(codes: Array, bits: int) -> np.ndarray:
    """Rows of codes as the library's int32 bit stream."""
    offset = np.asarray(codes) ^ np.uint8(1 << (bits - 1))
    padded = np.pad(offset, [(0, 0), (0, -offset.shape[1] % (32 // bits))])
    return np.asarray(pack_along(padded, bits, -1), order="C").view(np.int32)


def _take_words(
    tensors: Tensors, name: str, shape: tuple[int, ...], bits: int
) -> Callable[[], np.ndarray]:
    words = tensors.take(name, (shape[0], -(-shape[1] * bits // 32)), "I32")
    return lambda: _flip_signs(words().view(np.uint8), bits)[:, : packed_size(shape[1], bits)]


def _take_zero_points(
    tensors: Tensors, name: str, spec: QuantizedArray, packed: bool
) -> Callable[[], np.ndarray]:
    (rows, columns), bits = spec.scales.shape, spec.scheme.element.bits
    if not packed:
        points = tensors.take(name, (rows, columns), "I8")
        return lambda: points().view(np.uint8) & ((1 << bits) - 1)
    words = tensors.take(name, (-(-rows * bits // 32), columns), "I32")  # packed down the columns

    def read() -> np.ndarray:
        data = _flip_signs(np.ascontiguousarray(words().T).view(np.uint8), bits)
        return np.asarray(unpack_along(data, bits, rows, -1)).T

    return read
