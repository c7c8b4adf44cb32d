"""The built-in formats, and the names by which formats and dtypes are asked for."""

import re
from collections.abc import Collection
from typing import Any

import numpy as np

from jaxlowp._checks import check_choice
from jaxlowp.formats import FloatFormat, Format, IntFormat, NanKind, TableFormat, fixed_point, posit

FormatLike = Format | str | np.dtype | type


def _finite(name: str, e: int, m: int, nan: NanKind | None, **options: Any) -> FloatFormat:
    return FloatFormat(e, m, name=name, infinity=False, nan=nan, **options)


def _integers(bits: int) -> list[Format]:
    top = (1 << (bits - 1)) - 1
    symmetric = IntFormat(f"int{bits}_sym", bits, -top, top)
    return [fixed_point(bits, 0), symmetric, fixed_point(bits, 0, signed=False)]


def _p3109(name: str) -> FloatFormat | None:
    """IEEE P3109 names a float by its width, its precision, its sign and its domain."""
    if not (parts := re.fullmatch(r"binary([0-9]{1,2})p([0-9]{1,2})([su])([ef])", name)):
        return None
    bits, precision, signed = int(parts[1]), int(parts[2]), parts[3] == "s"
    exponent_bits, extended = bits - precision + (not signed), parts[4] == "e"
    if bits < 3 or precision < 1 or exponent_bits < 1:
        raise ValueError(
            f"Impossible format {name}: P3109's have 3 bits or more, and a precision from 1 to the "
            "number of bits beside the sign."
        )
    if exponent_bits > 8:
        raise ValueError(f"Impossible format {name}: its range is beyond float32's.")
    return FloatFormat(
        exponent_bits,
        precision - 1,
        bias=1 << (exponent_bits - 1),
        signed=signed,
        infinity=extended,
        nan="negative_zero" if signed else "all_ones",
        name=name,
        saturating=not extended,
    )


FLOAT32 = FloatFormat(8, 23, name="float32")
FLOAT16 = FloatFormat(5, 10, name="float16")
BFLOAT16 = FloatFormat(8, 7, name="bfloat16")
E8M0 = _finite("float8_e8m0fnu", 8, 0, "all_ones", signed=False, zero=False)

# NormalFloat4, from QLoRA (Dettmers et al., 2023), as bitsandbytes stores it in float32.
_NF4 = (
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453,
    -0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0,
    0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
)  # fmt: skip

# The non-linear levels of llama.cpp's IQ4_NL, by Iwan Kawrakow. None of them is zero.
_IQ4_NL = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)

_BUILT_IN: list[Format] = [
    FLOAT32,
    FloatFormat(8, 10, name="tf32"),
    FLOAT16,
    BFLOAT16,
    FloatFormat(3, 4, name="float8_e3m4"),
    FloatFormat(4, 3, name="float8_e4m3"),
    _finite("float8_e4m3fn", 4, 3, "all_ones"),
    _finite("float8_e4m3fnuz", 4, 3, "negative_zero", bias=8),
    _finite("float8_e4m3b11fnuz", 4, 3, "negative_zero", bias=11),
    FloatFormat(5, 2, name="float8_e5m2"),
    _finite("float8_e5m2fnuz", 5, 2, "negative_zero", bias=16),
    _finite("float8_e5m3fnu", 5, 3, "all_ones", signed=False),
    E8M0,
    _finite("float6_e2m3fn", 2, 3, None),
    _finite("float6_e3m2fn", 3, 2, None),
    _finite("float4_e2m1fn", 2, 1, None),
    *filter(None, map(_p3109, ["binary8p3se", "binary8p4se"])),
    posit(16),
    posit(8),
    fixed_point(16, 0),
    fixed_point(16, 0, signed=False),
    *(fmt for bits in range(8, 1, -1) for fmt in _integers(bits)),
    TableFormat("nf4", _NF4),
    TableFormat("iq4_nl", _IQ4_NL),
]
FORMATS = {fmt.name: fmt for fmt in _BUILT_IN}
FLOATS = {fmt.name: fmt for fmt in _BUILT_IN if fmt.is_float}
# The other names of formats and dtypes, wherever one is asked for.
ALIASES = {
    "f16": "float16",
    "fp16": "float16",
    "bf16": "bfloat16",
    "e4m3": "float8_e4m3fn",
    "e5m2": "float8_e5m2",
    "e2m3": "float6_e2m3fn",
    "e3m2": "float6_e3m2fn",
    "e2m1": "float4_e2m1fn",
    "e8m0": "float8_e8m0fnu",
    "f32": "float32",
    "fp32": "float32",
    "full": "float32",
    "f64": "float64",
    "fp64": "float64",
}


def full_name(spec: object) -> str:
    """The name of a format or a dtype, from itself or from any of its names in any letter case."""
    if isinstance(spec, str):
        return ALIASES.get(name := spec.strip().lower(), name)
    return np.dtype(spec).name if isinstance(spec, type) else getattr(spec, "name", repr(spec))


def names_of(names: Collection[str]) -> list[str]:
    """The aliases of some full names, and those names."""
    return [*(alias for alias, name in ALIASES.items() if name in names), *names]


def get_format(spec: FormatLike) -> Format:
    """Looks up a format by name or alias, in any letter case, or by dtype.

    Every format has `name`, `bits`, `max` and `min`. Floats also have `eps`, `smallest_normal`
    and `smallest_subnormal`. A format passes through unchanged. All of IEEE P3109's names that
    fit float32 are known, such as `binary8p4se`.

    Examples:
        >>> lp.get_format("E4M3").max, lp.get_format(jnp.bfloat16).eps
        (448.0, 0.0078125)
    """
    if isinstance(spec, Format):
        return spec
    name = full_name(spec)
    if name in ALIASES.values() and name not in FORMATS:
        raise ValueError(f"{name} is no format: those have up to 32 bits.")
    if standard := _p3109(name):
        return standard
    spelled = name if isinstance(spec, np.dtype | type) else spec
    return FORMATS[full_name(check_choice("format", spelled, names_of(FORMATS)))]
