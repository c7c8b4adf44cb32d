"""bitsandbytes' NF4: a flattened weight, whose scales may be quantized in turn."""

import math
from collections.abc import Callable

import numpy as np

from jaxlowp._checks import check_integer, prefix_errors
from jaxlowp._types import Settings
from jaxlowp.checkpoint.documents import expect, parse_json, setting
from jaxlowp.checkpoint.layouts.common import (
    FLOAT_DTYPES,
    FLOAT_SCALES,
    Tensors,
    fields,
    stored_weight,
)
from jaxlowp.checkpoint.layouts.options import refuse_unknown
from jaxlowp.checkpoint.reading import Stored
from jaxlowp.codec.arrays import decode
from jaxlowp.quant.array import abstract
from jaxlowp.quant.scheme import get_scheme

_STATE = ".quant_state.bitsandbytes__nf4"
_OPTIONS = (
    *("load_in_4bit", "_load_in_4bit", "load_in_8bit", "_load_in_8bit", "bnb_4bit_quant_type"),
    *("bnb_4bit_compute_dtype", "bnb_4bit_quant_storage", "bnb_4bit_use_double_quant"),
    *("llm_int8_enable_fp32_cpu_offload", "llm_int8_has_fp16_weight", "llm_int8_skip_modules"),
    "llm_int8_threshold",
)
_OF_A_WEIGHT = (
    *("quant_type", "blocksize", "shape"),
    *("nested_blocksize", "nested_dtype", "nested_offset"),
)


def read(tensors: Tensors, settings: Settings, dtype: np.dtype) -> dict[str, Stored]:
    refuse_unknown(settings, _OPTIONS)
    setting(settings, "load_in_8bit", [False, None])
    setting(settings, "bnb_4bit_quant_type", ["nf4"])
    weights = {}
    for name in tensors.stems(_STATE):
        with prefix_errors(name):
            weights[name] = _weight(tensors, name)
    return weights


def _weight(tensors: Tensors, name: str) -> Stored:
    state = parse_json(tensors.pop(name + _STATE).read().tobytes())
    refuse_unknown(state, _OF_A_WEIGHT)
    setting(state, "quant_type", ["nf4"])
    shape = tuple(check_integer("shape", n, 1) for n in expect(state.get("shape"), list, "shape"))
    size, block = math.prod(shape), check_integer("blocksize", state.get("blocksize"), 1)
    table = tensors.take(f"{name}.quant_map", (16,), "F32")()
    if not np.allclose(table, decode(np.arange(16, dtype=np.uint8), "nf4"), rtol=0, atol=1e-7):
        raise ValueError("Its quant_map is not NF4's.")
    stored = tensors.peek(name, "U8", *FLOAT_SCALES)  # FSDP wants the bytes to look like floats
    if stored.size * stored.dtype.itemsize != (size + 1) // 2 or not shape:
        raise ValueError(f"{stored.dtype}{list(stored.shape)} cannot hold shape {shape}.")
    packed, scales = tensors.pop(name).read, _scales(tensors, name, -(-size // block), state)
    # Blocks run on from row to row. Shorter ones that do not can repeat their scales.
    unit = math.gcd(block, shape[-1])
    dtype = FLOAT_DTYPES[setting(state, "dtype", list(FLOAT_DTYPES))]
    spec = abstract(shape, get_scheme("nf4", block=unit), -1, dtype)

    def data() -> np.ndarray:
        codes = fields(packed().reshape(-1), 4).reshape(-1, 2)[:, ::-1].ravel()  # high nibble first
        rows = np.pad(codes[:size].reshape(-1, shape[-1]), [(0, 0), (0, shape[-1] % 2)])
        return (rows[:, ::2] | (rows[:, 1::2] << 4)).reshape(spec.data.shape)

    return stored_weight(
        spec,
        data=data,
        scales=lambda: scales()[np.arange(0, size, unit) // block].reshape(spec.scales.shape),
    )


def _scales(tensors: Tensors, name: str, count: int, state: Settings) -> Callable:
    if "nested_blocksize" not in state:
        return tensors.take(f"{name}.absmax", (count,), "F32")
    block = check_integer("nested_blocksize", state["nested_blocksize"], 1)
    offset = np.float32(expect(state.get("nested_offset"), int | float, "nested_offset"))
    codes = tensors.take(f"{name}.absmax", (count,), "U8")
    table = tensors.take(f"{name}.nested_quant_map", (256,), "F32")
    outer = tensors.take(f"{name}.nested_absmax", (-(-count // block),), "F32")
    return lambda: table()[codes()] * outer()[np.arange(count) // block] + offset
