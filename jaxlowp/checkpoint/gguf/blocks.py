"""Moves codes and scales between GGUF's blocks and a `QuantizedArray`, and changes no value."""

import dataclasses
import functools
from collections.abc import Callable

import ml_dtypes
import numpy as np

from jaxlowp._types import Leaf
from jaxlowp.checkpoint.gguf.header import block_size, gguf_package
from jaxlowp.quant.array import QuantizedArray, is_quantized
from jaxlowp.quant.scheme import Scheme, get_scheme

PLAIN_DTYPES = {
    "BF16": np.dtype(ml_dtypes.bfloat16),
    **{f"F{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
}
# A block of these is its scale, any offset, any fifth bits, and then its codes.
_SIMPLE = "Q8_0", "Q5_0", "Q5_1", "Q4_0", "Q4_1", "IQ4_NL", "MXFP4"
WRITTEN = (*_SIMPLE, "NVFP4")
_BIAS = {"Q4_0": 8, "Q5_0": 16}  # GGUF adds it to a signed code, which flips the top bit
_E4M3_NAN = 0x7F

Parts = tuple[np.ndarray, np.ndarray, np.ndarray | None]  # codes, scales and offsets


def scheme_of(kind: str) -> Scheme | None:
    """The scheme that holds a GGUF type packed. A K type's scales are exact in float32."""
    if kind in ("Q4_K", "Q5_K"):
        return Scheme(f"uint{kind[1]}", 32, zero_point="float")
    if kind == "Q6_K":
        return Scheme("int6", 16, signed_scales=True)
    return get_scheme(kind) if kind in WRITTEN else None


def kind_of(scheme: Scheme) -> str:
    """The GGUF type that holds a scheme, whichever rule chose its scales."""
    if (kind := scheme.name.partition(":")[0].upper()) not in WRITTEN:
        names = ", ".join(WRITTEN).lower()
        raise ValueError(f"GGUF cannot hold {scheme.name}. It holds {names}.")
    return kind


def _planes(data: np.ndarray, bits: int, run: int) -> np.ndarray:
    """The fields in each run of bytes: every byte's lowest, then every byte's next, and so on."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    fields = (data.reshape(len(data), -1, 1, run) >> shifts) & ((1 << bits) - 1)
    return fields.reshape(len(data), -1)


def _nibbles(codes: np.ndarray, run: int) -> np.ndarray:
    """Undoes `_planes` for the low four bits."""
    pairs = codes.reshape(len(codes), -1, 2, run)
    return ((pairs[:, :, 0] & 15) | (pairs[:, :, 1] << 4)).reshape(len(codes), -1)


def _bit_stream(codes: np.ndarray, bits: int) -> np.ndarray:
    """As `jaxlowp.pack`, on the host. Eight codes fill `bits` bytes."""
    if bits == 8:
        return codes
    groups, words = codes.reshape(-1, 8), np.zeros(codes.size // 8, "<u8")
    for i in range(8):
        words |= groups[:, i].astype(words.dtype) << (bits * i)
    return words[:, None].view(np.uint8)[:, :bits]


def _half(data: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(data).view(np.float16).astype(np.float32)


def _simple(kind: str, blocks: np.ndarray) -> Parts:
    if kind == "Q8_0":
        return blocks[:, 2:], blocks[:, :2], None
    codes = _planes(blocks[:, -16:], 4, 16)
    if kind.startswith("Q5"):
        codes |= np.unpackbits(blocks[:, -20:-16], 1, bitorder="little") << 4
    scales = blocks[:, : 1 if kind == "MXFP4" else 2]
    return codes ^ _BIAS.get(kind, 0), scales, blocks[:, 2:4] if kind.endswith("_1") else None


def _nvfp4(blocks: np.ndarray) -> Parts:
    """Splits NVFP4 blocks. GGUF's scales have no sign, and the code of NaN stands for zero."""
    scales = np.where(blocks[:, :4] == _E4M3_NAN, 0, blocks[:, :4] & 0x7F)
    return _planes(blocks[:, 4:], 4, 8), scales, None


def _q4_k(blocks: np.ndarray) -> Parts:
    """Splits Q4_K blocks. Each 32 values have 6-bit factors for the scale and for the offset."""

    def factors(first: np.ndarray, low_bits: np.ndarray) -> np.ndarray:
        return np.concatenate([first & 63, low_bits | ((first >> 6) << 4)], 1)

    scales = _half(blocks[:, :2]) * factors(blocks[:, 4:8], blocks[:, 12:16] & 15)
    offsets = -_half(blocks[:, 2:4]) * factors(blocks[:, 8:12], blocks[:, 12:16] >> 4)
    return _planes(blocks[:, -128:], 4, 32), scales, offsets


def _q5_k(blocks: np.ndarray) -> Parts:
    codes, scales, offsets = _q4_k(blocks)
    return codes | (_planes(blocks[:, 16:48], 1, 32) << 4), scales, offsets


def _q6_k(blocks: np.ndarray) -> Parts:
    codes = _planes(blocks[:, :128], 4, 64) | (_planes(blocks[:, 128:192], 2, 32) << 4)
    return codes ^ 32, _half(blocks[:, 208:]) * blocks[:, 192:208].view(np.int8), None


_PARTS: dict[str, Callable[[np.ndarray], Parts]] = {
    **{kind: functools.partial(_simple, kind) for kind in _SIMPLE},
    **{"NVFP4": _nvfp4, "Q4_K": _q4_k, "Q5_K": _q5_k, "Q6_K": _q6_k},
}


def can_decode(kind: str) -> bool:
    try:
        from_rows(kind, np.zeros((1, block_size(kind)[1]), np.uint8), None)
    except NotImplementedError:
        return False
    return True


def from_rows(kind: str, rows: np.ndarray, spec: Leaf) -> Leaf:
    """An array from its bytes. If `spec` is quantized, it fills in all but the tensor scale."""
    if kind in PLAIN_DTYPES:
        return rows.view(PLAIN_DTYPES[kind])
    if not is_quantized(spec):
        return gguf_package().quants.dequantize(rows, gguf_package().GGMLQuantizationType[kind])
    with np.errstate(invalid="ignore"):  # an infinite scale may meet a factor of zero
        codes, scales, offsets = _PARTS[kind](rows.reshape(-1, block_size(kind)[1]))
    parts = {"data": _bit_stream(codes, spec.scheme.element.bits), "scales": scales}
    parts |= {} if offsets is None else {"zero_points": offsets}
    leaves: dict[str, Leaf] = {
        name: np.ascontiguousarray(x).view(like.dtype).reshape(like.shape)
        for name, x in parts.items()
        for like in [getattr(spec, name)]
    }
    return dataclasses.replace(spec, **leaves)


def to_rows(q: QuantizedArray) -> np.ndarray:
    """The bytes of a matrix whose blocks run along its rows, without its tensor scale."""
    kind = kind_of(q.scheme)
    codes = np.asarray(q.codes).reshape(-1, block_size(kind)[0]) ^ _BIAS.get(kind, 0)
    floats = [np.ascontiguousarray(x) for x in (q.scales, q.zero_points) if x is not None]
    fields = [x.view(np.uint8).reshape(len(codes), -1) for x in floats]
    if kind.startswith("Q5"):
        fields.append(np.packbits(codes >> 4, 1, bitorder="little"))
    fields.append(codes if kind == "Q8_0" else _nibbles(codes, 8 if kind == "NVFP4" else 16))
    return np.concatenate(fields, 1).reshape(q.shape[0], -1)
