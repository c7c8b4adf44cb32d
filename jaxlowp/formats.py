"""Number formats as data: frozen records, their limits and their names. No JAX here."""

import dataclasses
import math
from collections.abc import Collection
from typing import Any, ClassVar, Literal, get_args

import numpy as np

from jaxlowp._checks import check_choice, check_integer

NanKind = Literal["ieee", "all_ones", "negative_zero"]


class _Questions:
    """What other code asks of a format, instead of testing its class. These are the usual answers.

    Every format also has `name`, `bits`, `min`, `max`, `has_zero` and `least_positive`.

    Attributes:
        is_float: Whether a code is a sign, an exponent and a mantissa, each of a fixed width.
        is_integer: Whether a code is its own value, in two's complement.
        is_symmetric: Whether the negation of every value is one too, be it -0 or a NaN.
        grid: `(m, e)` if the values in range are the multiples of `2**e` with up to `m` bits after
            the leading one. Otherwise None, and only encoding finds a number's neighbours.
    """

    is_float: ClassVar[Literal[False]] = False
    is_integer: ClassVar[Literal[False]] = False
    is_symmetric = has_infinity = has_nan = False
    grid: ClassVar[tuple[int, int] | None] = None

    @property
    def smallest_normal(self: Any) -> float:
        """Least positive value with full precision."""
        return self.least_positive

    def bit_fields(self: Any, code: int) -> str:
        """A code in binary, with spaces between its fields."""
        return f"{code:0{self.bits}b}"

    def __repr__(self: Any) -> str:
        return f"<{type(self).__name__} {self.name}>"


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class FloatFormat(_Questions):
    """A binary float whose values all fit in float32.

    Args:
        exponent_bits: Width of the exponent field, from 1 to 8.
        mantissa_bits: Width of the stored mantissa, without the implicit bit, up to 23.
        bias: Exponent bias. The default is IEEE 754's, `2**(exponent_bits - 1) - 1`.
        signed: Whether there is a sign bit.
        infinity: Whether the code after the largest finite one is infinity.
        nan: Which codes are NaN. `"ieee"`: the top exponent with a nonzero mantissa.
            `"all_ones"`: the highest magnitude alone. `"negative_zero"`: the code of -0, which
            the format then lacks. `None`: no NaN.
        zero: Whether the lowest exponent holds zero and the subnormals. In E8M0 it does not.
        name: A label for messages. It plays no part in equality.

    Examples:
        >>> fmt = lp.FloatFormat(3, 2, infinity=False, nan=None)
        >>> fmt.bits, fmt.max, fmt == lp.get_format("e3m2")
        (6, 28.0, True)
    """

    exponent_bits: int
    mantissa_bits: int
    bias: int
    signed: bool
    infinity: bool
    nan: NanKind | None
    zero: bool
    name: str = dataclasses.field(compare=False)

    is_float: ClassVar[Literal[True]] = True  # type: ignore[assignment]
    is_symmetric = property(lambda self: self.signed and self.nan != "negative_zero")
    has_infinity = property(lambda self: self.infinity)
    has_nan = property(lambda self: self.nan is not None)
    has_zero = property(lambda self: self.zero)
    grid = property(lambda self: (self.mantissa_bits, self.min_exponent - self.mantissa_bits))

    def __init__(
        self,
        exponent_bits: int,
        mantissa_bits: int,
        *,
        bias: int | None = None,
        signed: bool = True,
        infinity: bool = True,
        nan: NanKind | None = "ieee",
        zero: bool = True,
        name: str | None = None,
    ) -> None:
        e = check_integer("exponent_bits", exponent_bits, 1, 8)
        m = check_integer("mantissa_bits", mantissa_bits, 0, 23)
        bias = 2 ** (e - 1) - 1 if bias is None else check_integer("bias", bias, -256, 256)
        kind = None if nan is None else check_choice("nan", nan, get_args(NanKind))
        name = name or f"float{e + m + bool(signed)}_e{e}m{m}b{bias}"
        values = e, m, bias, bool(signed), bool(infinity), kind, bool(zero), name
        for field, value in zip(dataclasses.fields(self), values, strict=True):
            object.__setattr__(self, field.name, value)
        if reason := self._flaw():
            raise ValueError(f"Impossible format {name}: {reason}.")

    def _flaw(self) -> str | None:
        if self.nan == "ieee" and not (self.infinity and self.mantissa_bits):
            return "nan='ieee' needs infinity=True and a mantissa bit; try nan='all_ones' or None"
        if self.nan == "negative_zero" and not (self.signed and self.zero):
            return "nan='negative_zero' needs a sign and a zero"
        if self.max_code < 1:
            return "its special values leave no room for numbers"
        if self.max >= 2.0**128:
            return f"its largest value, {self.max:.3g}, is beyond float32; raise the bias"
        if self.min_exponent - self.mantissa_bits < -149:
            return "its finest step is below float32's 2**-149; lower the bias"
        return None

    @property
    def bits(self) -> int:
        """Width of a code."""
        return self.signed + self.exponent_bits + self.mantissa_bits

    @property
    def magnitude_mask(self) -> int:
        """The bits of a code other than its sign."""
        return (1 << (self.exponent_bits + self.mantissa_bits)) - 1

    @property
    def max_code(self) -> int:
        """Code of the largest finite value."""
        nans = {"ieee": 2**self.mantissa_bits - 1, "all_ones": 1}.get(self.nan or "", 0)
        return self.magnitude_mask - nans - self.infinity

    @property
    def min_exponent(self) -> int:
        """Exponent of the smallest normal value."""
        return self.zero - self.bias

    def magnitude(self, code: int) -> float:
        """The value of a code without its sign bit, read as if no code were special."""
        exponent, mantissa = divmod(code, 1 << self.mantissa_bits)
        if exponent or not self.zero:
            mantissa += 1 << self.mantissa_bits
        return math.ldexp(mantissa, max(exponent, self.zero) - self.bias - self.mantissa_bits)

    @property
    def max(self) -> float:
        """Largest finite value."""
        return self.magnitude(self.max_code)

    @property
    def min(self) -> float:
        """Lowest finite value."""
        return -self.max if self.signed else self.magnitude(0)

    @property
    def eps(self) -> float:
        """Step between values, relative to the power of two below them."""
        return 2.0**-self.mantissa_bits

    @property
    def smallest_normal(self) -> float:
        """Least positive value with full precision."""
        return 2.0**self.min_exponent

    @property
    def smallest_subnormal(self) -> float:
        """Least positive value."""
        return self.magnitude(int(self.zero))

    least_positive = smallest_subnormal

    def bit_fields(self, code: int) -> str:
        """A code in binary, with spaces between its sign, exponent and mantissa."""
        bits, end = super().bit_fields(code), self.bits - self.mantissa_bits
        return f"{bits[: self.signed]} {bits[self.signed : end]} {bits[end:]}".strip()


@dataclasses.dataclass(frozen=True, repr=False)
class IntFormat(_Questions):
    """The integers from `min` to `max`, in two's complement."""

    name: str
    bits: int
    min: int
    max: int

    is_integer: ClassVar[Literal[True]] = True  # type: ignore[assignment]
    has_zero, least_positive, grid = True, 1.0, (23, 0)


@dataclasses.dataclass(frozen=True, repr=False)
class TableFormat(_Questions):
    """Ascending values, with each one's position as its code.

    They are multiples of 2**-27 of the power of two that bounds them.
    """

    name: str
    values: tuple[float, ...]

    has_zero = property(lambda self: 0 in self.values)
    least_positive = property(lambda self: min(value for value in self.values if value > 0))

    @property
    def bits(self) -> int:
        """Width of a code."""
        return (len(self.values) - 1).bit_length()

    @property
    def max(self) -> float:
        """Largest value."""
        return self.values[-1]

    @property
    def min(self) -> float:
        """Lowest value."""
        return self.values[0]


Format = FloatFormat | IntFormat | TableFormat
FormatLike = Format | str | np.dtype | type


def _finite(name: str, e: int, m: int, nan: NanKind | None, **options: Any) -> FloatFormat:
    return FloatFormat(e, m, name=name, infinity=False, nan=nan, **options)


def _integers(bits: int) -> list[IntFormat]:
    half = 1 << (bits - 1)
    return [
        IntFormat(f"int{bits}", bits, -half, half - 1),
        IntFormat(f"int{bits}_sym", bits, 1 - half, half - 1),
        IntFormat(f"uint{bits}", bits, 0, 2 * half - 1),
    ]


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
    *(fmt for bits in range(8, 1, -1) for fmt in _integers(bits)),
    TableFormat("nf4", _NF4),
    TableFormat("iq4_nl", tuple(map(float, _IQ4_NL))),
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
    and `smallest_subnormal`. A format passes through unchanged.

    Examples:
        >>> lp.get_format("E4M3").max, lp.get_format(jnp.bfloat16).eps
        (448.0, 0.0078125)
    """
    if isinstance(spec, Format):
        return spec
    name = full_name(spec)
    if name in ALIASES.values() and name not in FORMATS:
        raise ValueError(f"{name} is no format: those have up to 32 bits.")
    spelled = name if isinstance(spec, np.dtype | type) else spec
    return FORMATS[full_name(check_choice("format", spelled, names_of(FORMATS)))]


def holds(wide: FloatFormat, narrow: Format) -> bool:
    """Whether every value of `narrow`, special ones included, is a value of `wide`."""
    if narrow.grid is None:
        return wide == FLOAT32
    if narrow.max > wide.max or narrow.min < wide.min:
        return False
    if narrow.is_integer:
        precise = max(narrow.max, -narrow.min) <= (2 << wide.mantissa_bits)
        return precise and wide.zero and wide.smallest_subnormal <= 1

    def specials(fmt: Format) -> tuple[bool, ...]:
        return fmt.has_infinity, fmt.has_nan, fmt.has_zero, fmt.has_zero and fmt.is_symmetric

    kept = all(a <= b for a, b in zip(specials(narrow), specials(wide), strict=True))
    return kept and narrow.grid[0] <= wide.grid[0] and narrow.grid[1] >= wide.grid[1]
