"""Arrays that compute in a small format."""

import dataclasses
import functools
import math
import numbers
import operator
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import Any, NamedTuple, NoReturn, Self

import jax
import jax.numpy as jnp
import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from jaxlowp._checks import check_choice
from jaxlowp._types import ArrayLike, DTypeLike
from jaxlowp.codec import arithmetic, reductions
from jaxlowp.codec.arrays import decode, encode_input, to_int
from jaxlowp.codec.codes import code_dtype, from_codes, to_codes
from jaxlowp.codec.dtypes import as_dtype, is_float
from jaxlowp.codec.fractions import Operator, result_table, results_for_codes, to_odd_double
from jaxlowp.codec.inputs import Input, as_input, integer_array, to_number
from jaxlowp.codec.number import Number, from_float32, normalize, pick
from jaxlowp.codec.operations import Target, exact_result
from jaxlowp.codec.rounding import DETERMINISTIC, DeterministicMode, to_float32
from jaxlowp.codec.scatters import At
from jaxlowp.formats import Format
from jaxlowp.formats.names import FormatLike, get_format

Axis = int | tuple[int, ...] | None

_NAMES: dict[Operator, str] = {
    operator.add: "add",
    operator.sub: "sub",
    operator.mul: "mul",
    operator.truediv: "div",
}


class Fields(NamedTuple):
    """The bit fields of codes. An unsigned format's sign is 0."""

    sign: jax.Array
    exponent: jax.Array
    mantissa: jax.Array


def _binary(op: Operator, reflected: bool = False) -> Callable[["Minifloat", object], "Minifloat"]:
    def method(self: "Minifloat", other: object) -> "Minifloat":
        other = self._operand(other)
        if op is operator.pow and isinstance(other, np.float32) and np.isfinite(other):
            if other == 2 and not reflected:
                return self * self
            if self.format.bits <= 16:  # a device's power is not correctly rounded
                other = Fraction(float(other))
        if isinstance(other, Fraction):
            return dataclasses.replace(self, codes=_with_fraction(self, other, op, reflected))
        return _compute(self, _constant(other), op, reflected)

    return method


def _comparison(op: Operator) -> Callable[["Minifloat", Any], Any]:
    def method(self: "Minifloat", other: object) -> Any:
        if not (isinstance(other, numbers.Real) or hasattr(other, "shape")):
            return NotImplemented
        other = _checked_operand(self, other)
        other = as_input(to_odd_double(other)) if isinstance(other, Fraction) else other
        return _compare(self, other, op)

    return method


def _rearranging(name: str) -> Callable[..., "Minifloat"]:
    def method(self: "Minifloat", *args: Any, **kwargs: Any) -> "Minifloat":
        return dataclasses.replace(self, codes=getattr(self.codes, name)(*args, **kwargs))

    method.__name__, method.__doc__ = name, f"As `jax.Array.{name}`. Every code stays as it is."
    return method


def _reduction(reduce: Callable[..., jax.Array], doc: str) -> Callable[..., "Minifloat"]:
    def method(self: "Minifloat", axis: Axis = None, *, keepdims: bool = False) -> "Minifloat":
        axes = normalize_axis_tuple(range(self.ndim) if axis is None else axis, self.ndim)
        codes = reduce(self.codes, self._target, axes)
        return dataclasses.replace(self, codes=jnp.expand_dims(codes, axes) if keepdims else codes)

    method.__doc__ = doc
    return method


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Minifloat:
    """An array of any format, whose operations round once to that format, in its mode.

    `+ - * / @`, sums and means round the exact result. `**` rounds float64's result if the other
    operand is a Python number and the format has up to 16 bits, and otherwise float32's. Any other
    `jnp` function takes a `Minifloat` through `simulate`.

    The other operand is a `Minifloat` with the same settings, or a Python number, taken exactly.
    NaN, infinity, signed zero and comparisons follow IEEE 754, and overflow is as in `encode`.
    It holds integer codes, so differentiating through it is an error: use `round_to`. Under `jit`,
    a format of more than 16 bits refuses arithmetic with a number that float32 cannot hold.

    Attributes:
        codes: The bit patterns, as uint8, uint16 or uint32.
        format: The format.
        rounding: The deterministic mode of every operation.
        saturate: Whether overflow and infinite results give ±max.

    Examples:
        >>> x = lp.Minifloat.from_values([1.0, 3.0], "e4m3", rounding="up")
        >>> x / 3 + 0.001
        Minifloat([0.375, 1.125], float8_e4m3fn, rounding='up')
        >>> float(x @ x), lp.simulate(jnp.sqrt)(x).tolist()
        (10.0, [1.0, 1.75])
    """

    codes: jax.Array
    format: Format = dataclasses.field(metadata={"static": True})
    rounding: DeterministicMode = dataclasses.field(metadata={"static": True})
    saturate: bool = dataclasses.field(metadata={"static": True})

    __array_priority__ = 1000  # so that NumPy defers to the reflected operators

    @classmethod
    def from_codes(
        cls,
        codes: ArrayLike,
        fmt: FormatLike,
        *,
        rounding: DeterministicMode = "nearest_even",
        saturate: bool = False,
    ) -> "Minifloat":
        """Wraps bit patterns, ignoring any bits above the format's width."""
        fmt = get_format(fmt)
        codes = jnp.asarray(integer_array(codes, "codes").astype(code_dtype(fmt.bits)))
        mode = check_choice("deterministic rounding mode", rounding, DETERMINISTIC)
        return cls(codes & codes.dtype.type((1 << fmt.bits) - 1), fmt, mode, bool(saturate))

    @classmethod
    def from_values(
        cls,
        x: ArrayLike | Self,
        fmt: FormatLike,
        *,
        rounding: DeterministicMode = "nearest_even",
        saturate: bool = False,
    ) -> "Minifloat":
        """Rounds numbers, or another `Minifloat`, as `encode` does."""
        mode = check_choice("deterministic rounding mode", rounding, DETERMINISTIC)
        x = x.astype(jnp.float32) if isinstance(x, Minifloat) else x
        codes = encode_input(_constant(as_input(x)), get_format(fmt), mode, bool(saturate))
        return cls.from_codes(codes, fmt, rounding=mode, saturate=saturate)

    @property
    def shape(self) -> tuple[int, ...]:
        """The array's shape."""
        return self.codes.shape

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return self.codes.ndim

    @property
    def size(self) -> int:
        """The number of values."""
        return self.codes.size

    @property
    def nbytes(self) -> int:
        """The bytes of the codes, which are one, two or four a value."""
        return self.size * self.codes.dtype.itemsize

    @property
    def T(self) -> "Minifloat":
        """The array with its axes reversed."""
        return self.transpose()

    @property
    def mT(self) -> "Minifloat":
        """The array with its last two axes swapped."""
        return dataclasses.replace(self, codes=self.codes.mT)

    reshape, transpose, swapaxes = map(_rearranging, ("reshape", "transpose", "swapaxes"))
    ravel, flatten, squeeze = map(_rearranging, ("ravel", "flatten", "squeeze"))

    sum = _reduction(reductions.total, "The exact sum, rounded once.")
    mean = _reduction(reductions.mean, "The exact mean, rounded once. That of nothing is NaN.")
    prod = _reduction(reductions.product, "The product to float32's precision, rounded once.")
    max = _reduction(functools.partial(reductions.extreme, lowest=False), "The greatest, or NaN.")
    min = _reduction(functools.partial(reductions.extreme, lowest=True), "The least, or NaN.")

    def cumsum(self, axis: int | None = None) -> "Minifloat":
        """Each exact partial sum, rounded once. Without an axis, the array is flattened."""
        codes = self.codes.ravel() if axis is None else self.codes
        axes = (normalize_axis_index(axis or 0, codes.ndim),)
        return dataclasses.replace(self, codes=reductions.cumsum(codes, self._target, axes))

    def argmax(self, axis: int | None = None, *, keepdims: bool = False) -> jax.Array:
        """The index of the first greatest value, or of the first NaN."""
        return reductions.position(self.codes, self._target, axis, keepdims, lowest=False)

    def argmin(self, axis: int | None = None, *, keepdims: bool = False) -> jax.Array:
        """The index of the first least value, or of the first NaN."""
        return reductions.position(self.codes, self._target, axis, keepdims, lowest=True)

    @property
    def at(self) -> At:
        """Indexed updates, as for a JAX array.

        There are `get`, `set`, `add`, `subtract`, `multiply`, `divide`, `power`, `min` and `max`.
        Each rounds once. Where an index repeats, `multiply`, `divide` and `power` round each time.

        Examples:
            >>> lp.Minifloat.from_values([1, 8], "e5m2").at[jnp.array([1, 1])].add(1).tolist()
            [1.0, 10.0]
        """
        return At(self)

    @property
    def _target(self) -> Target:
        return Target(self.format, self.rounding, self.saturate)

    def _operand(self, other: object) -> Any:
        """Checks the other operand of arithmetic, which must also round alike."""
        other = _checked_operand(self, other)
        for setting in ("rounding", "saturate") if isinstance(other, Minifloat) else ():
            if getattr(self, setting) != getattr(other, setting):
                raise ValueError(
                    f"The operands differ in {setting}: "
                    f"{getattr(self, setting)!r} and {getattr(other, setting)!r}."
                )
        return other

    def item(self) -> float:
        """The only value, as a Python float."""
        return np.asarray(self).item()

    def block_until_ready(self) -> Self:
        """Waits until the codes are computed, and returns the array."""
        return jax.block_until_ready(self)

    def tolist(self) -> Any:
        """The exact values, as Python floats in nested lists."""
        return np.asarray(self).tolist()

    @property
    def fields(self) -> Fields:
        """The sign, biased exponent and stored mantissa of each code of a float format."""
        if not self.format.is_float:
            raise TypeError(f"{self.format.name} has no exponent and mantissa of fixed widths.")
        e, m = self.format.exponent_bits, self.format.mantissa_bits
        rest = self.codes >> m
        return Fields(rest >> e, rest & ((1 << e) - 1), self.codes & ((1 << m) - 1))

    def astype(self, dtype: DTypeLike) -> jax.Array:
        """The values as a JAX array: exact in float32, and truncated by `to_int` in an integer."""
        if is_float(as_dtype(dtype)):
            return decode(self.codes, self.format, dtype=dtype)
        return to_int(decode(self.codes, self.format), dtype, rounding="toward_zero")

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("A Minifloat cannot be viewed as floats without a copy.")
        return np.array(self.astype(jnp.float32), dtype)

    def __float__(self) -> float:
        return float(np.asarray(self))

    def __int__(self) -> int:
        return int(float(self))

    def __format__(self, spec: str) -> str:
        return format(np.asarray(self), spec) if spec else str(self)

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __len__(self) -> int:
        return len(self.codes)

    def __iter__(self) -> Iterator["Minifloat"]:
        return (self[i] for i in range(len(self)))

    def __getitem__(self, index: Any) -> "Minifloat":
        return dataclasses.replace(self, codes=self.codes[index])

    def __matmul__(self, other: "Minifloat") -> "Minifloat":
        if not isinstance(other := self._operand(other), Minifloat):
            raise TypeError("@ needs two arrays. To multiply by a number, use *.")
        jax.eval_shape(jnp.matmul, self.codes, other.codes)  # for its errors about shapes
        return dataclasses.replace(
            self, codes=reductions.matmul(self.codes, other.codes, self._target)
        )

    __rmatmul__ = __matmul__  # the other operand is then no Minifloat, and is refused

    def __pos__(self) -> Self:
        return self

    def __neg__(self) -> "Minifloat":
        return _with_sign(self, flip=True)

    def __abs__(self) -> "Minifloat":
        return _with_sign(self, flip=False)

    __add__, __radd__ = _binary(operator.add), _binary(operator.add, True)
    __sub__, __rsub__ = _binary(operator.sub), _binary(operator.sub, True)
    __mul__, __rmul__ = _binary(operator.mul), _binary(operator.mul, True)
    __truediv__, __rtruediv__ = _binary(operator.truediv), _binary(operator.truediv, True)
    __pow__, __rpow__ = _binary(operator.pow), _binary(operator.pow, True)
    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)

    def __repr__(self) -> str:
        values = f"codes={self.codes!r}"
        if isinstance(self.codes, jax.Array) and not isinstance(self.codes, jax.core.Tracer):
            with jax.ensure_compile_time_eval():
                values = np.array2string(np.asarray(self), separator=", ", prefix="Minifloat(")
        settings = "" if self.rounding == "nearest_even" else f", rounding={self.rounding!r}"
        settings += ", saturate=True" if self.saturate else ""
        return f"Minifloat({values}, {self.format.name}{settings})"


@jax.custom_jvp
def _without_derivative(x: jax.Array) -> jax.Array:
    return x


@_without_derivative.defjvp
def _refuse_derivative(primals: tuple, tangents: tuple) -> NoReturn:
    raise TypeError(
        "A Minifloat holds integer codes, so no gradient passes through it. Use jaxlowp.round_to, "
        "whose gradient passes straight through, or apply jax.lax.stop_gradient to the input."
    )


def _constant(x: Any) -> Any:
    """`x`, which raises if it is differentiated. Its gradient would silently be zero."""
    return _without_derivative(x) if isinstance(x, jax.core.Tracer) and is_float(x.dtype) else x


def _checked_operand(x: Minifloat, other: object) -> Any:
    """Checks the other operand. A number that float32 cannot hold becomes a Fraction."""
    if isinstance(other, Minifloat):
        if other.format != x.format:
            raise TypeError(
                f"Cannot mix {x.format.name} and {other.format.name}; "
                "convert one with Minifloat.from_values."
            )
        return other
    if isinstance(other, jax.Array) and other.weak_type and not other.shape:
        return other  # a Python number that went through jit
    if not isinstance(other, numbers.Real):
        raise TypeError(
            f"Cannot mix {x.format.name} and {type(other).__name__}; "
            "convert it with Minifloat.from_values."
        )
    value: Any = other.item() if isinstance(other, np.generic) else other
    if not abs(value) < math.inf or (abs(value) < 3e38 and float(np.float32(value)) == value):
        return np.float32(value)
    return Fraction(value)


def _number(x: Minifloat | Input) -> Number:
    return normalize(from_codes(x.codes, x.format) if isinstance(x, Minifloat) else to_number(x))


@functools.partial(jax.jit, static_argnames=("op", "reflected"))
def _compute(x: Minifloat, other: Minifloat | Input, op: Operator, reflected: bool) -> Minifloat:
    a, b = _number(x), arithmetic.to_nearest(_number(other))
    a, b = (b, a) if reflected else (a, b)
    if op is operator.pow:
        n = from_float32(to_float32(a) ** to_float32(b))
    else:
        n = exact_result(_NAMES[op], a, b, x._target)
    return dataclasses.replace(x, codes=reductions.rounded(n, x._target))


@functools.partial(jax.jit, static_argnames="op")
def _compare(x: Minifloat, other: Minifloat | Input, op: Operator) -> jax.Array:
    a, b = _number(x), _number(other)
    # Each order is -1, 0 or 1. Only the other operand can have a tail.
    by_tail = 0 if b.tail is None else pick(b.tail != 0, -1, 0)
    by_size = pick(a.magnitude == b.magnitude, by_tail, pick(a.magnitude < b.magnitude, -1, 1))
    order = pick(a.negative == b.negative, by_size, pick(a.is_zero & b.is_zero, 0, 1))
    order = pick(a.negative, -order, order)
    return jnp.where(a.is_nan | b.is_nan, op is operator.ne, op(order, 0))


@functools.partial(jax.jit, static_argnames="flip")
def _with_sign(x: Minifloat, flip: bool) -> Minifloat:
    n = _number(x)
    n = n._replace(negative=~n.negative & flip)
    codes = to_codes(n, x.format, saturate=x.saturate and flip and x.format.min >= 0)
    return dataclasses.replace(x, codes=codes)


def _with_fraction(x: Minifloat, other: Fraction, op: Operator, reflected: bool) -> jax.Array:
    """The codes of a result with a number too precise for the device, worked out on the host."""
    settings = op, reflected, other, x._target
    if x.format.bits <= 16:
        return jnp.asarray(result_table(*settings))[x.codes.astype(jnp.int32)]
    if isinstance(x.codes, jax.core.Tracer):
        raise ValueError(
            f"Under a transformation, {x.format.name} has too many codes to take "
            f"{to_odd_double(other)!r} exactly. Round it first, with Minifloat.from_values."
        )
    distinct, places = np.unique(x.codes, return_inverse=True)
    return jnp.asarray(results_for_codes(distinct, *settings)[places].reshape(x.shape))
