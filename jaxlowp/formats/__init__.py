"""Number formats as data: frozen records that answer questions about themselves. No JAX here."""

import bisect
import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any, ClassVar, Literal, get_args

import numpy as np

from jaxlowp._checks import check_choice, check_integer, prefix_errors

NanKind = Literal["ieee", "all_ones", "negative_zero"]
_LONGEST_TABLE = 1 << 16


class _Questions:
    """What other code asks of a format, instead of testing its class. These are the usual answers.

    Every format also has `name`, `bits`, `min`, `max`, `has_zero`, and `least_positive`, which is
    the least magnitude other than zero.

    Attributes:
        is_float: Whether a code is a sign, an exponent and a mantissa, each of a fixed width.
        is_integer: Whether a code is its own value, in two's complement.
        is_symmetric: Whether the negation of every value is one too, be it -0 or a NaN.
        grid: `(m, e)` if the values in range are the multiples of `2**e` with up to `m` bits after
            the leading one. Otherwise None, and only encoding finds a number's neighbours.
        splits_at_zero: Whether the tiniest numbers of the two signs have different nearest values.
        first_positive_code: The code of the first value above zero.
    """

    is_float: ClassVar[Literal[False]] = False
    is_integer: ClassVar[Literal[False]] = False
    is_symmetric = has_infinity = has_nan = splits_at_zero = False
    grid: ClassVar[tuple[int, int] | None] = None
    first_positive_code = 1

    @property
    def enclosing_grid(self: Any) -> tuple[int, int]:
        """The coarsest `grid` that has all of its values."""
        return self.grid

    @property
    def full_scale(self: Any) -> float:
        """The value that a block's largest is scaled to: the top of its most precise range."""
        return self.max

    @property
    def smallest_normal(self: Any) -> float:
        """Least positive value with full precision."""
        return self.least_positive

    def bit_fields(self: Any, code: int) -> str:
        """A code in binary, with spaces between its fields."""
        return f"{code:0{self.bits}b}"

    def __repr__(self: Any) -> str:
        return f"<{type(self).__name__} {self.name}>"

    def _refuse(self: Any, flaw: str | None) -> None:
        if flaw:
            raise ValueError(f"Impossible format {self.name}: {flaw}.")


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
        subnormals: If false, a result is rounded with an unbounded exponent, and then becomes zero
            if it is under the smallest normal, as on x86. The subnormals' codes read as zero.
        saturating: Whether every conversion saturates, as in P3109's finite formats.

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
    subnormals: bool = True  # older pickles lack these two
    saturating: bool = False

    is_float: ClassVar[Literal[True]] = True  # type: ignore[assignment]
    is_symmetric = property(lambda self: self.signed and self.nan != "negative_zero")
    has_infinity = property(lambda self: self.infinity)
    has_nan = property(lambda self: self.nan is not None)
    has_zero = property(lambda self: self.zero)
    grid = property(lambda self: (self.mantissa_bits, self.min_exponent - self.mantissa_bits))
    first_positive_code = property(lambda self: 1 if self.subnormals else 1 << self.mantissa_bits)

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
        subnormals: bool = True,
        saturating: bool = False,
    ) -> None:
        with prefix_errors(f"Impossible format {name or f'e{exponent_bits}m{mantissa_bits}'}"):
            e = check_integer("exponent_bits", exponent_bits, 1, 8)
            m = check_integer("mantissa_bits", mantissa_bits, 0, 23)
            bias = 2 ** (e - 1) - 1 if bias is None else check_integer("bias", bias, -256, 256)
            kind = None if nan is None else check_choice("nan", nan, get_args(NanKind))
        suffix = ("" if subnormals else "_ftz") + ("_sat" if saturating else "")
        name = name or f"float{e + m + bool(signed)}_e{e}m{m}b{bias}{suffix}"
        values = e, m, bias, bool(signed), bool(infinity), kind, bool(zero), name
        _set_fields(self, *values, bool(subnormals), bool(saturating))
        self._refuse(self._flaw())

    def _flaw(self) -> str | None:
        if self.nan == "ieee" and not (self.infinity and self.mantissa_bits):
            return "nan='ieee' needs infinity=True and a mantissa bit; try nan='all_ones' or None"
        if self.nan == "negative_zero" and not (self.signed and self.zero):
            return "nan='negative_zero' needs a sign and a zero"
        if not (self.zero or self.subnormals):
            return "without a zero it has no subnormals to leave out"
        if self.saturating and self.infinity:
            return "a saturating format cannot have an infinity"
        if self.max_code < self.first_positive_code:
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
        elif not self.subnormals:
            return 0.0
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
        return self.magnitude(self.first_positive_code if self.zero else 0)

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
    has_zero, least_positive, grid, fraction_bits = True, 1.0, (23, 0), 0
    enclosing_grid = property(lambda self: (_precision(max(self.max, -self.min)), 0))

    def __post_init__(self) -> None:
        with prefix_errors(f"Impossible format {self.name}"):
            count = 1 << check_integer("bits", self.bits, 1, 24)
            signed = check_integer("min", self.min, -count // 2, 0) < 0
            check_integer("max", self.max, 1, (count >> signed) - 1)


@dataclasses.dataclass(frozen=True, repr=False)
class FixedFormat(_Questions):
    """Integers in two's complement, times `2**-fraction_bits`. Make one with `fixed_point`."""

    bits: int
    fraction_bits: int
    signed: bool

    has_zero = True
    name = property(lambda self: f"{'u' * (not self.signed)}fixed{self.bits}_{self.fraction_bits}")
    least_positive = property(lambda self: 2.0**-self.fraction_bits)
    min = property(lambda self: -(self.signed << (self.bits - 1)) * self.least_positive)
    max = property(lambda self: ((1 << (self.bits - self.signed)) - 1) * self.least_positive)
    grid = property(lambda self: (23, -self.fraction_bits))
    enclosing_grid = property(lambda self: (self.bits - self.signed - 1, -self.fraction_bits))

    def __post_init__(self) -> None:
        with prefix_errors(f"Impossible format {self.name}"):
            bits = check_integer("bits", self.bits, 2 if self.signed else 1, 24)
            point = check_integer("fraction_bits", self.fraction_bits, -64, 64)
        _set_fields(self, bits, point, bool(self.signed))

    def bit_fields(self, code: int) -> str:
        """A code in binary, with a space at its point."""
        bits, point = super().bit_fields(code), max(self.bits - self.fraction_bits, 0)
        return f"{bits[:point]} {bits[point:]}".strip()


@dataclasses.dataclass(frozen=True, repr=False)
class PositFormat(_Questions):
    """A sign, a regime of varying length, an exponent and a fraction. Make one with `posit`."""

    bits: int
    exponent_bits: int

    has_zero = has_nan = splits_at_zero = True
    max_exponent = property(lambda self: (self.bits - 2) << self.exponent_bits)
    max = property(lambda self: 2.0**self.max_exponent)
    min = property(lambda self: -self.max)
    least_positive = property(lambda self: 1 / self.max)
    full_scale = property(lambda self: 2.0 ** (1 << self.exponent_bits))

    def __post_init__(self) -> None:
        with prefix_errors(f"Impossible format {self.name}"):
            bits = check_integer("bits", self.bits, 3, 16)
            _set_fields(self, bits, check_integer("exponent_bits", self.exponent_bits, 0, 6))
        if self.max_exponent > 126:
            self._refuse(f"its largest value, 2**{self.max_exponent}, is beyond float32")

    @property
    def name(self) -> str:
        """Such as `posit8`, or `posit8_es1` if it lacks the standard's two exponent bits."""
        return f"posit{self.bits}" + f"_es{self.exponent_bits}" * (self.exponent_bits != 2)

    @property
    def enclosing_grid(self) -> tuple[int, int]:
        """The coarsest `grid` that has all of its values."""
        return max(self.bits - 3 - self.exponent_bits, 0), -self.max_exponent

    def bit_fields(self, code: int) -> str:
        """The sign, and then the regime, exponent and fraction of the magnitude's code."""
        sign = code >> (self.bits - 1)
        bits = super().bit_fields(-code % (1 << self.bits) if sign else code)[1:]
        regime = len(bits) - len(bits.lstrip(bits[0])) + 1
        point = regime + self.exponent_bits
        return f"{sign} {bits[:regime]} {bits[regime:point]} {bits[point:]}".strip()


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class TableFormat(_Questions):
    """A format that lists its values. A code is a position in the list.

    Ties go to the even position. Numbers beyond the ends, infinities included, give the nearer end,
    and NaN gives the last value. So do codes past the last position.

    Args:
        name: A label for messages and files.
        values: 2 to 65,536 ascending, finite numbers. Each is taken as a float32.

    Examples:
        >>> ternary = lp.TableFormat("ternary", [-1, 0, 1])
        >>> ternary.bits, lp.round_to(jnp.array([-7.0, 0.3, 0.6]), ternary).tolist()
        (2, [-1.0, 0.0, 1.0])
    """

    name: str
    values: tuple[float, ...]

    bits = property(lambda self: (len(self.values) - 1).bit_length())
    min = property(lambda self: self.values[0])
    max = property(lambda self: self.values[-1])
    has_zero = property(lambda self: 0 in self.values)
    first_positive_code = property(lambda self: bisect.bisect_right(self.values, 0))

    def __init__(self, name: str, values: Sequence[float] | np.ndarray) -> None:
        if not isinstance(name, str):
            raise TypeError(f"A table's name comes first, as a string, not {name!r:.80}.")
        with prefix_errors(f"Impossible format {name}"), np.errstate(over="ignore"):
            if (given := np.asarray(values)).dtype.kind in "USc":
                raise TypeError(f"values must be real numbers, not {given.dtype}.")
            table = given.astype(np.float32).astype(np.float64) + 0.0  # -0 is 0
        _set_fields(self, name, tuple(table.ravel().tolist()))
        if table.ndim != 1 or not 2 <= table.size <= _LONGEST_TABLE:
            self._refuse(f"it needs a list of 2 to 65,536 values, but their shape is {table.shape}")
        for i in np.flatnonzero(~np.isfinite(table)):
            self._refuse(f"value {i}, {given[i]}, is not finite in float32")
        for i in np.flatnonzero(np.diff(table) <= 0):
            self._refuse(
                f"its values must ascend in float32, but {given[i + 1]} follows {given[i]}"
            )

    @property
    def least_positive(self) -> float:
        """The least magnitude other than zero."""
        return min(abs(value) for value in self._around_zero if value)

    @property
    def splits_at_zero(self) -> bool:  # type: ignore[override]
        """Whether zero lies halfway between two neighbours."""
        return any(a == -b for a, b in itertools.pairwise(self._around_zero))

    @property
    def _around_zero(self) -> tuple[float, ...]:
        return self.values[max(self.first_positive_code - 2, 0) : self.first_positive_code + 1]

    @property
    def enclosing_grid(self) -> tuple[int, int]:
        """The coarsest `grid` that has all of its values."""
        fractions, exponents = np.frexp([value for value in self.values if value])
        digits = np.ldexp(fractions, 24).astype(np.int64)
        widths = 25 - np.frexp(digits & -digits)[1]
        return int(widths.max()) - 1, int((exponents - widths).min())


Format = FloatFormat | IntFormat | FixedFormat | PositFormat | TableFormat


def _set_fields(record: Any, *values: object) -> None:
    for field, value in zip(dataclasses.fields(record), values, strict=True):
        object.__setattr__(record, field.name, value)


def _precision(largest: int) -> int:
    """The bits after the leading one that the integers up to `largest` need."""
    return max((largest - 1).bit_length() - 1, 0)


def posit(bits: int, exponent_bits: int = 2) -> PositFormat:
    """A posit of 3 to 16 bits, with the codes and the rounding of the 2022 standard.

    In every mode, a number other than zero never becomes zero, and a finite one never overflows.
    NaN and infinity become the code NaR, which decodes as NaN. There is no -0.

    Examples:
        >>> lp.round_to(jnp.array([3.14, 1e-30, 1e30]), lp.posit(8)).tolist()
        [3.25, 5.960464477539063e-08, 16777216.0]
    """
    return PositFormat(bits, exponent_bits)


def fixed_point(bits: int, fraction_bits: int, *, signed: bool = True) -> FixedFormat | IntFormat:
    """Fixed point of up to 24 bits in two's complement, with steps of `2**-fraction_bits`.

    Overflow and infinities give the nearer end. NaN and -0 give 0. With no fraction bits it is an
    integer format, such as `int8`.

    Examples:
        >>> lp.round_to(jnp.array([3.14, -100.0]), lp.fixed_point(8, 4)).tolist()
        [3.125, -8.0]
    """
    fmt = FixedFormat(bits, fraction_bits, signed)
    if fmt.fraction_bits:
        return fmt
    return IntFormat(f"{'' if signed else 'u'}int{fmt.bits}", fmt.bits, int(fmt.min), int(fmt.max))


def to_fields(fmt: Format) -> dict[str, Any]:
    """What defines a format, for a file. Defaults are left out, as older readers lack them."""
    fields = dataclasses.fields(fmt)
    return {f.name: value for f in fields if (value := getattr(fmt, f.name)) is not f.default}


def from_fields(fields: dict[str, Any]) -> Format:
    """Undoes `to_fields`. Each kind has a field that the later ones lack."""
    kinds = {"values": TableFormat, "min": IntFormat, "fraction_bits": FixedFormat}
    kinds |= {"mantissa_bits": FloatFormat}
    return next((kind for field, kind in kinds.items() if field in fields), PositFormat)(**fields)


def holds(wide: FloatFormat, narrow: Format) -> bool:
    """Whether every value of `narrow`, special ones included, is a value of `wide`."""
    if narrow.max > wide.max or narrow.min < wide.min:
        return False

    def specials(fmt: Format) -> tuple[bool, ...]:
        return fmt.has_infinity, fmt.has_nan, fmt.has_zero, fmt.has_zero and fmt.is_symmetric

    kept = all(a <= b for a, b in zip(specials(narrow), specials(wide), strict=True))
    precision, finest = narrow.enclosing_grid
    return kept and precision <= wide.grid[0] and finest >= wide.grid[1]
