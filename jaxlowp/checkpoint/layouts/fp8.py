"""FP8 with a scale for each matrix, row or tile: DeepSeek's, Mistral's and their relatives."""

import jax
import numpy as np

from jaxlowp._checks import prefix_errors
from jaxlowp._types import Json, Settings
from jaxlowp.checkpoint.documents import expect, setting
from jaxlowp.checkpoint.layouts.common import FLOAT_SCALES, Tensors, stored_weight
from jaxlowp.checkpoint.layouts.gptq import SHARED_OPTIONS
from jaxlowp.checkpoint.layouts.options import refuse_unknown, refuse_unknown_overrides
from jaxlowp.checkpoint.reading import DTYPES, Stored
from jaxlowp.quant.array import abstract
from jaxlowp.quant.scheme import Block, Scheme

_CODES = {DTYPES[code]: code for code in ("F8_E4M3", "F8_E5M2")}
_FORMATS = ["e4m3", "e4m3fn", "fp8_e4m3", "float8_e4m3fn", "e5m2", "float8_e5m2", None]
_FIXED: dict[str, list[Json]] = {
    **{name: [*_FORMATS, "fp8"] for name in ("fmt", "format", "checkpoint_format")},
    **{name: ["fp8", None] for name in ("method", "expert_dtype", "store_dtype")},
    "weight_scale_method": ["tensor", "row", "block", None],
    "bits": [8, None],
    "group_size": [-1, None],
    "use_mxfp8": [False, None],
}
_OPTIONS = (
    *SHARED_OPTIONS,
    *_FIXED,
    *("scale_fmt", "weight_block_size", "weight_scale_semantics", "dynamic"),
    *("weight_per_tensor", "is_checkpoint_fp8_serialized", "export"),
)


def read(tensors: Tensors, settings: Settings, dtype: np.dtype) -> dict[str, Stored]:
    refuse_unknown(settings, _OPTIONS)
    refuse_unknown_overrides(settings, "dynamic", ["fmt", "format", "weight_scale_method"])
    for name, values in _FIXED.items():
        setting(settings, name, values)
    powers = setting(settings, "scale_fmt", [None, "float", "ue8m0"]) == "ue8m0"
    tile = settings.get("weight_block_size")
    tile = tile if tile is None else tuple(expect(tile, list, "weight_block_size"))
    names = [name for name, stored in tensors.items() if stored.spec.dtype in _CODES]
    if _scales_divide(settings):
        for name in names:
            _invert(tensors, scale_of(tensors, name))
    return {name: weight(tensors, name, tile, dtype, powers) for name in names}


def _scales_divide(settings: Settings) -> bool:
    """Whether the scales divide. GPTQModel's may, under the name that DeepSeek's multiply by."""
    if settings.get("weight_scale_method") and not settings.get("weight_scale_semantics"):
        raise ValueError("weight_scale_semantics is missing: its scales could multiply or divide.")
    return setting(settings, "weight_scale_semantics", [None, "multiplier", "inverse"]) == "inverse"


def _invert(tensors: Tensors, name: str) -> None:
    shape, stored = tensors.peek(name, *FLOAT_SCALES).shape, tensors[name]

    def read() -> np.ndarray:
        with np.errstate(divide="ignore", over="ignore"):
            return np.asarray(1 / stored.read().astype(np.float32))

    tensors[name] = Stored(jax.ShapeDtypeStruct(shape, np.float32), read)


def scale_of(tensors: Tensors, name: str) -> str:
    """The name of a weight's scale. By default even `scale_inv` multiplies."""
    names = [f"{name}_scale_inv", f"{name}_scale", f"{name}_weight_scale"]
    if name.endswith(".weight"):
        names += [f"{name.removesuffix('weight')}{end}" for end in ("qscale_weight", "scale")]
    found = [other for other in names if other in tensors]
    if len(found) > 1:
        raise ValueError(f"{name} has two scales, {found[0]} and {found[1]}.")
    if not found:
        raise ValueError(f"The scale of {name} is missing: there is no {' or '.join(names[:2])}.")
    return found[0]


def weight(
    tensors: Tensors, name: str, tile: Json, dtype: np.dtype, powers: bool = False
) -> Stored:
    """A matrix or a stack of them. With `powers`, scales may be the bytes of E8M0."""
    codes, scale = tensors[name].spec, scale_of(tensors, name)
    if codes.ndim < 2:
        raise ValueError(f"{name} has shape {codes.shape}, but only matrices are supported.")
    kinds = *FLOAT_SCALES, "F8_E8M0", *(["U8"] if powers else [])
    found = tensors.peek(scale, *kinds)
    with prefix_errors(name):
        block, axis, stored = _blocks(codes.shape, found.shape, tile)
    fmt = "e8m0" if found.dtype == np.uint8 else found.dtype
    spec = abstract(codes.shape, Scheme(codes.dtype, block, scale_format=fmt), axis, dtype)
    shape = spec.scales.shape
    scales = tensors.take(scale, shape if stored is None else stored, *kinds)
    return stored_weight(
        spec,
        data=tensors.take(name, codes.shape, _CODES[codes.dtype]),
        scales=lambda: np.resize(scales(), shape),  # which repeats one scale for a whole stack
    )


def _blocks(
    shape: tuple[int, ...], scales: tuple[int, ...], tile: Json
) -> tuple[Block, int, tuple[int, ...] | None]:
    """The block, its axis, and the shape of the stored scales if that differs from ours."""
    *stack, rows, columns = shape
    if tile is not None and len(scales) >= len(shape):
        spaced = len(scales) == len(shape) + 2 and scales[-3] == scales[-1] == 1  # ModelOpt's tiles
        grid = abstract(shape, Scheme("e4m3", tile), -1, DTYPES["F32"]).scales.shape
        return tile, -1, (*grid[:-1], 1, grid[-1], 1) if spaced else None
    if set(scales) <= {1} or scales in [(*stack, *[1] * n) for n in range(3)]:
        return "tensor", -1, scales
    if tile is not None:
        return tile, -1, None
    if stack and scales == (*stack, rows) == (*stack, columns):  # experts may be (in, out)
        raise ValueError(f"Its scales of shape {scales} could be for the rows or for the columns.")
    if stack and scales in ((*stack, 1, columns), (*stack, columns)):
        return "axis", -2, scales
    return "axis", -1, scales if scales == (*stack, rows) else None
