"""The interpreter of `simulate`: which parts of a program are rounded, and with which seeds."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jaxlowp._jax import calls
from jaxlowp._jax.jaxprs import (
    AnyJaxpr,
    bind_equation,
    is_inexact_type,
    operation_name,
    result_types,
    walk,
)
from jaxlowp._jax.names import PRODUCTS, SUMS, UNORDERED_SUMS
from jaxlowp.backends.xla import Xla, computed_once
from jaxlowp.codec.dtypes import is_float
from jaxlowp.codec.operations import Target
from jaxlowp.codec.stochastic import Seed, fold_in, next_seed
from jaxlowp.formats import Format
from jaxlowp.ops.convert import straight_through
from jaxlowp.ops.products.primitive import product_p
from jaxlowp.ops.ranges import is_mask
from jaxlowp.ops.rounded import convert_exactly, round_to_target
from jaxlowp.program import origins
from jaxlowp.program.selection import full_precision_call
from jaxlowp.transform.autocast.primitive import narrowed_p
from jaxlowp.transform.core.boxes import Value
from jaxlowp.transform.core.interpreter import Interpreter
from jaxlowp.transform.core.notes import Changed, Opaque, Unordered
from jaxlowp.transform.simulate.accumulate import Accumulator, accumulated, governs
from jaxlowp.transform.simulate.rules import RULES, Rounder, unknown

_ANY_REGION, _OURS = "constant", "jaxlowp"


@dataclasses.dataclass
class _Unrounded:
    """A constant, or a value in a region that is not simulated. Other regions read it rounded."""

    value: Value
    region: Hashable
    round: Callable[[], Value]

    def read_by(self, region: Hashable | None) -> Value:
        is_exact = region is not None and self.region in (region, _ANY_REGION)
        return self.value if is_exact else self._rounded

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

    def round_argument(self, x: Value) -> Value:
        return self._nearest(x, jax.typeof(x))

    def run(self, jaxpr: AnyJaxpr, inputs: Sequence[Value]) -> list[Value]:
        if (target := self.target) is None:
            return super().run(jaxpr, inputs)

        def constant(x: Value, aval: Any) -> _Unrounded:
            clamped = functools.partial(_clamp_masks, x, aval, target.format)
            return _Unrounded(x, _ANY_REGION, lambda: self._nearest(clamped(), aval))

        def step(eqn: JaxprEqn, given: list[Value]) -> Sequence[Value]:
            region = _unsimulated_region(eqn)
            inputs = [_read(x, region) for x in given]
            if region is None:
                return self.equation(eqn, inputs)
            outputs = dataclasses.replace(self, target=None).equation(eqn, inputs)
            inside = calls.equations(calls.inner_jaxprs(eqn))
            if region == _OURS and (_is_product(eqn) or any(map(_is_product, inside))):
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
            self.notes.append(Opaque.at(eqn))
            return list(map(self._round, bind_equation(eqn, *inputs)))
        values = own.run(call.body, [lax.stop_gradient(x) if _is_inexact(x) else x for x in inputs])
        pairs = zip(bind_equation(eqn, *inputs), values, strict=True)
        return [straight_through(x, y) if _is_inexact(y) else y for x, y in pairs]

    def apply(self, eqn: JaxprEqn, inputs: list[Value]) -> Sequence[Value] | None:
        name = operation_name(eqn)
        if eqn.primitive is narrowed_p:
            if not (matmul := eqn.params["matmul"]).gradients:
                return [self.call(matmul.expand, *inputs)]
            # A scaled gradient is no value of the program, and need not fit the format.
            return [
                self._round(dataclasses.replace(self, target=None).call(matmul.expand, *inputs))
            ]
        if eqn.primitive is product_p:
            return [self.call(functools.partial(eqn.params["impl"], Xla()), *inputs)]
        if self.accumulator is not None and governs(self.accumulator, eqn):
            self.notes.append(Changed())
            arrays, fmt = list(map(jnp.asarray, inputs)), self.target and self.target.format
            sums = accumulated(eqn, arrays, self.accumulator, fmt, self._seed())
            if self.target is None:
                return [convert_exactly(sums, result_types(eqn)[0].dtype)]
            return [self._rounder.result(eqn, sums)]
        if self.accumulator is not None and self._adds_terms(eqn):
            self.notes.append(Unordered.at(eqn))
        if self.target is None:
            return None
        if (outputs := RULES.get(name, unknown)(self._rounder, eqn, inputs)) is not None:
            self.notes.append(Changed())
        return outputs

    def _adds_terms(self, eqn: JaxprEqn) -> bool:
        """Whether it has sums that the accumulator ought to add."""
        sums_too = isinstance(self.accumulator, Target) and not self.only_products
        adds = _is_product(eqn) or (sums_too and eqn.primitive.name in (SUMS | UNORDERED_SUMS))
        return adds and any(map(is_inexact_type, result_types(eqn)))

    def _seed(self) -> Seed | None:
        # As an operand and not a constant, it lets like operations share their compiled code.
        self.state.value = self.state.value and computed_once(next_seed(self.state.value))
        return self.state.value

    @property
    def _rounder(self) -> Rounder:
        assert self.target is not None
        return Rounder(self.target, self._seed, self.notes)

    def _round(self, x: Value) -> Value:
        return x if self.target is None else self._rounder.round(x)

    def _nearest(self, x: Value, aval: Any) -> Value:
        if self.target is None or not is_inexact_type(aval):
            return x
        self.notes.append(Changed())
        nearest = self.target._replace(mode="nearest_even")
        return round_to_target(jnp.asarray(x, aval.dtype), nearest, None, aval.dtype)


def _clamp_masks(constant: Value, aval: Any, fmt: Format) -> Value:
    """Saturates what only means "very large", and infinity if the format would make it NaN."""
    if not is_inexact_type(aval) or not is_float(aval.dtype):
        return constant
    xp: Any = jnp if isinstance(constant, jax.Array) else np
    x = xp.asarray(constant, aval.dtype)
    wide = x.astype(np.float32) if x.dtype.itemsize < 4 else x
    clamps = is_mask(x) | (xp.isinf(wide) & (not fmt.has_infinity))
    return xp.where(clamps, xp.clip(wide, fmt.min, fmt.max).astype(x.dtype), x)


def _read(x: Value, region: Hashable | None) -> Value:
    return x.read_by(region) if isinstance(x, _Unrounded) else x


def _unsimulated_region(eqn: JaxprEqn) -> Hashable | None:
    if (entry := full_precision_call(eqn)) is not None:
        return entry
    if origins.is_in_our_numerics(eqn):
        return _OURS
    return "random" if origins.is_random_draw(eqn) else None


def _is_full_precision_or_random(eqn: JaxprEqn) -> bool:
    return _unsimulated_region(eqn) not in (None, _OURS)


def _is_inexact(x: Value) -> bool:
    return is_inexact_type(jax.typeof(x))


def _is_product(eqn: JaxprEqn) -> bool:
    is_ours = eqn.primitive in (narrowed_p, product_p)
    return is_ours or eqn.primitive.name in PRODUCTS or calls.is_foreign_product(eqn)
