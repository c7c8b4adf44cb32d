"""The rules of `simulate`: which results are rounded, and from what."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jaxlowp._jax import calls, origins
from jaxlowp._jax.jaxprs import (
    AnyJaxpr,
    bind_equation,
    is_inexact_type,
    literals,
    operand_types,
    operation_name,
    result_types,
    source_line,
    walk,
)
from jaxlowp._jax.names import ELEMENTWISE, PRODUCTS, REARRANGING, SELECTING, SUMS, UNORDERED_SUMS
from jaxlowp.backends.xla import Xla, computed_once
from jaxlowp.codec.dtypes import is_float
from jaxlowp.codec.operations import COMPARISONS, OPERATORS, Target, dtype_holds
from jaxlowp.codec.stochastic import Seed, fold_in, next_seed
from jaxlowp.formats import BFLOAT16, FLOAT32, FloatFormat, holds, least_positive
from jaxlowp.ops.convert import straight_through
from jaxlowp.ops.products.primitive import product_p
from jaxlowp.ops.ranges import MASK_MAGNITUDE
from jaxlowp.ops.rounded import apply_operator, convert_exactly, round_to_target
from jaxlowp.transform.interpreter import Interpreter
from jaxlowp.transform.notes import Changed, Opaque, TooNarrow, Unordered
from jaxlowp.transform.rules.accumulate import Accumulator, accumulated, governs
from jaxlowp.transform.rules.autocast import FULL_PRECISION, expand_narrowed, narrowed_p
from jaxlowp.transform.values import Value

# These are computed in float32 or wider, whatever their dtype.
_WIDENED = ELEMENTWISE | SUMS | PRODUCTS | {"reduce_prod", "cumprod", "cumlogsumexp"}
# These round at most once by themselves, so there is nothing in them to look into.
_SINGLE_STEPS = {"iota", "bitcast_convert_type", "reduce_precision", "nextafter", "rng_uniform"}
_SINGLE_STEPS |= {"get", "swap", "addupdate", "freeze", "empty", "convert_element_type"}
_SINGLE_STEPS |= {"scatter-mul", "empty2"}
_KNOWN = _WIDENED | _SINGLE_STEPS | UNORDERED_SUMS
_ANY_REGION, _OURS = "constant", "jaxlowp"
# With these constants, infinity becomes the result, so it must be rounded.
_WINNING = {("max", np.inf), ("min", -np.inf)}
_FLOAT32 = np.dtype(np.float32)


@dataclasses.dataclass
class _Unrounded:
    """A constant, or a value in a region that is not simulated. Other regions read it rounded."""

    value: Value
    region: Hashable
    round: Callable[[], Value]

    def read_by(self, region: Hashable | None) -> Value:
        return (
            self.value
            if region is not None and self.region in (region, _ANY_REGION)
            else self._rounded
        )

    @functools.cached_property
    def _rounded(self) -> Value:
        return self.round()


@dataclasses.dataclass(frozen=True)
class Simulate(Interpreter):
    """Keeps every float a value of the format.

    To round stochastically, its state is the last seed that it used.

    Attributes:
        target: What results are rounded to, if anything.
        accumulator: What adds terms, if not float32.
        only_products: Whether only matmuls use the accumulator. A quantizer's own sums must stay
            float32.
    """

    target: Target | None
    accumulator: Accumulator | None
    only_products: bool = False

    def box_argument(self, x: Value) -> Value:
        return self._nearest(x, jax.typeof(x))

    def run(self, jaxpr: AnyJaxpr, inputs: Sequence[Value]) -> list[Value]:
        if self.target is None:
            return super().run(jaxpr, inputs)

        def constant(x: Value, aval: Any) -> _Unrounded:
            return _Unrounded(x, _ANY_REGION, lambda: self._nearest(self._clamp_masks(x), aval))

        def step(eqn: JaxprEqn, given: list[Value]) -> Sequence[Value]:
            region = _unsimulated_region(eqn)
            inputs = [_read(x, region) for x in given]
            if region is None:
                return self.equation(eqn, inputs)
            outputs = dataclasses.replace(self, target=None).equation(eqn, inputs)
            if region == _OURS and any(
                map(_is_product, [eqn, *calls.equations(calls.inner_jaxprs(eqn))])
            ):
                return list(map(self._round, outputs))  # only a quantizer's scales stay exact
            return [_Unrounded(y, region, functools.partial(self._round, y)) for y in outputs]

        return [_read(x, None) for x in walk(jaxpr, inputs, step, constant)]

    def equation(self, eqn: JaxprEqn, inputs: list[Value]) -> Sequence[Value]:
        if not self.only_products and origins.is_in_our_numerics(eqn):
            return dataclasses.replace(self, target=None, only_products=True).equation(eqn, inputs)
        return super().equation(eqn, inputs)

    def applies_to(self, eqn: JaxprEqn, inputs: list[Value]) -> bool:
        if self.target is not None:
            return True
        if self.accumulator is None or _is_full_precision_or_random(eqn):
            return False
        inside = calls.equations(calls.inner_jaxprs(eqn), skip=_is_full_precision_or_random)
        return self._adds_terms(eqn) or any(map(self._adds_terms, inside))

    def enter(self, eqn: JaxprEqn, call: calls.HigherOrder, inputs: list[Value]) -> Sequence[Value]:
        own = self
        if not isinstance(call, calls.Call | calls.CustomDerivative) and (seed := self._seed()):
            # With a sequence of its own, control flow leaves this one the same on every shard.
            own = self.with_state(fold_in(seed, jnp.uint32(0)))
        if not isinstance(call, calls.CustomDerivative | calls.CustomVmap):
            return Interpreter.enter(own, eqn, call, inputs)
        if eqn.effects:  # which running it twice would repeat
            self.notes.append(Opaque(operation_name(eqn), source_line(eqn)))
            return list(map(self._round, bind_equation(eqn, *inputs)))
        values = own.run(call.body, [lax.stop_gradient(x) if _is_inexact(x) else x for x in inputs])
        pairs = zip(bind_equation(eqn, *inputs), values, strict=True)
        return [straight_through(x, y) if _is_inexact(y) else y for x, y in pairs]

    def apply(self, eqn: JaxprEqn, inputs: list[Value]) -> Sequence[Value] | None:
        name = operation_name(eqn)
        if eqn.primitive is narrowed_p:
            return [self.call(functools.partial(expand_narrowed, **eqn.params), *inputs)]
        if eqn.primitive is product_p:
            return [self.call(functools.partial(eqn.params["impl"], Xla()), *inputs)]
        if self.accumulator is not None and governs(self.accumulator, eqn):
            self.notes.append(Changed())
            fmt = self.target and self.target.format
            sums = accumulated(
                eqn, list(map(jnp.asarray, inputs)), self.accumulator, fmt, self._seed()
            )
            return [self._result(eqn, sums)]
        if self.accumulator is not None and self._adds_terms(eqn):
            self.notes.append(Unordered(name, source_line(eqn)))
        if self.target is None:
            return None
        if name in COMPARISONS and is_float(operand_types(eqn)[0].dtype):
            return self._compare(eqn, inputs, self.target)
        if name in (REARRANGING | SELECTING) or not any(map(is_inexact_type, result_types(eqn))):
            return None
        self.notes.append(Changed())
        return self._arithmetic(eqn, inputs, self.target)

    def _arithmetic(self, eqn: JaxprEqn, inputs: list[Value], target: Target) -> Sequence[Value]:
        name, dtype = operation_name(eqn), getattr(result_types(eqn)[0], "dtype", None)
        is_real = dtype is not None and is_float(dtype) and not any(map(_is_complex, inputs))
        if is_real and name == "convert_element_type":
            return [self._cast(eqn, jnp.asarray(inputs[0]), target)]
        if is_real and name in ("neg", "abs") and _is_symmetric(target):
            return bind_equation(eqn, *inputs)
        if is_real and (exact := _as_operator(eqn, inputs)):
            self._check_dtype(eqn)
            return [apply_operator(*exact, target, self._seed())]
        if is_real and name in _WIDENED:
            return [self._result(eqn, _in_float32(eqn, inputs, target))]
        if name not in _KNOWN:
            self.notes.append(Opaque(name, source_line(eqn)))
        return list(map(self._round, bind_equation(eqn, *inputs)))

    def _cast(self, eqn: JaxprEqn, x: jax.Array, target: Target) -> jax.Array:
        dtype = result_types(eqn)[0].dtype
        if not is_float(x.dtype):
            return round_to_target(x, target, self._seed(), dtype)
        if dtype_holds(dtype, target.format):
            return convert_exactly(x, dtype)
        return self._round(convert_exactly(x, dtype))

    def _compare(self, eqn: JaxprEqn, inputs: list[Value], target: Target) -> Sequence[Value]:
        name = operation_name(eqn)
        # In `isinf`, and as the start of a maximum, infinity need not be in the format.
        for position, constant in enumerate(literals(eqn)):
            is_kept = constant is not None and (name, float(constant)) not in _WINNING
            if is_kept and np.isinf(float(constant)):
                inputs[position] = constant
        if least_positive(target.format) >= FLOAT32.smallest_normal:
            return bind_equation(eqn, *inputs)
        dtype = operand_types(eqn)[0].dtype
        return [apply_operator(name, [jnp.asarray(x, dtype) for x in inputs], target, None)]

    def _adds_terms(self, eqn: JaxprEqn) -> bool:
        """Whether it has sums that the accumulator ought to add."""
        sums_too = isinstance(self.accumulator, Target) and not self.only_products
        adds = _is_product(eqn) or (sums_too and eqn.primitive.name in (SUMS | UNORDERED_SUMS))
        return adds and any(map(is_inexact_type, result_types(eqn)))

    def _seed(self) -> Seed | None:
        # As an operand and not a constant, it lets like operations share their compiled code.
        self.state.value = self.state.value and computed_once(next_seed(self.state.value))
        return self.state.value

    def _round(self, x: Value) -> Value:
        if self.target is None or not _is_inexact(x):
            return x
        return round_to_target(x, self.target, self._seed(), jax.typeof(x).dtype)

    def _result(self, eqn: JaxprEqn, x: jax.Array) -> jax.Array:
        """An equation's result, from one in float32."""
        dtype = result_types(eqn)[0].dtype
        if self.target is None:
            return convert_exactly(x, dtype)
        self._check_dtype(eqn)
        return round_to_target(x, self.target, self._seed(), dtype)

    def _check_dtype(self, eqn: JaxprEqn) -> None:
        dtype = result_types(eqn)[0].dtype
        if self.target is not None and not dtype_holds(dtype, self.target.format):
            self.notes.append(TooNarrow(f"{dtype.name} {operation_name(eqn)}", source_line(eqn)))

    def _nearest(self, x: Value, aval: Any) -> Value:
        if self.target is None or not is_inexact_type(aval):
            return x
        self.notes.append(Changed())
        nearest = self.target._replace(mode="nearest_even")
        return round_to_target(jnp.asarray(x, aval.dtype), nearest, None, aval.dtype)

    def _clamp_masks(self, constant: Value) -> Value:
        """Clamps a mask's huge constant if the format has no infinity, or it would round to NaN."""
        assert self.target is not None
        fmt = self.target.format
        if not _is_inexact(constant) or _is_complex(constant) or getattr(fmt, "infinity", False):
            return constant
        constant = jnp.asarray(constant)
        x = convert_exactly(constant, _FLOAT32)
        edge = jnp.copysign(np.float32(fmt.max), x).astype(constant.dtype)
        return jnp.where(abs(x) > MASK_MAGNITUDE, edge, constant)


def _read(x: Value, region: Hashable | None) -> Value:
    return x.read_by(region) if isinstance(x, _Unrounded) else x


def _unsimulated_region(eqn: JaxprEqn) -> Hashable | None:
    if (entry := origins.scope_entry(eqn, FULL_PRECISION)) is not None:
        return entry
    if origins.is_in_our_numerics(eqn):
        return _OURS
    return "random" if origins.is_random_draw(eqn) else None


def _is_full_precision_or_random(eqn: JaxprEqn) -> bool:
    return _unsimulated_region(eqn) not in (None, _OURS)


def _is_inexact(x: Value) -> bool:
    return is_inexact_type(jax.typeof(x))


def _is_complex(x: Value) -> bool:
    return _is_inexact(x) and not is_float(jax.typeof(x).dtype)


def _is_product(eqn: JaxprEqn) -> bool:
    is_ours = eqn.primitive in (narrowed_p, product_p)
    return is_ours or eqn.primitive.name in PRODUCTS or calls.is_foreign_product(eqn)


def _is_symmetric(target: Target) -> bool:
    fmt = target.format
    return isinstance(fmt, FloatFormat) and fmt.signed and fmt.nan != "negative_zero"


def _as_operator(eqn: JaxprEqn, inputs: list[Value]) -> tuple[str, list[jax.Array]] | None:
    """The equation as one of the operators that round their exact result."""
    name, dtype = eqn.primitive.name, result_types(eqn)[0].dtype
    power = {"square": 2, "integer_pow": eqn.params.get("y")}.get(name)
    if power == 2:
        name, inputs = "mul", inputs * 2
    elif power == -1:
        name, inputs = "div", [np.ones((), dtype), *inputs]
    if (name := name.removesuffix("_any")) not in OPERATORS:
        return None
    return name, [convert_exactly(x, dtype) for x in inputs]


def _in_float32(eqn: JaxprEqn, inputs: list[Value], target: Target) -> jax.Array:
    def wide(x: Value) -> Value:
        dtype = jax.typeof(x).dtype
        return convert_exactly(x, _FLOAT32) if is_float(dtype) and dtype.itemsize < 4 else x

    inputs, changes = list(map(wide, inputs)), {}
    if eqn.primitive.name in PRODUCTS:
        # By default, TPUs and GPUs would round float32 operands to fewer bits.
        precision = None if holds(BFLOAT16, target.format) else (lax.Precision.HIGHEST,) * 2
        dtype = max(result_types(eqn)[0].dtype, _FLOAT32, key=lambda d: d.itemsize)
        changes = {"precision": precision, "preferred_element_type": dtype}
    return bind_equation(eqn, *inputs, **changes)[0]
