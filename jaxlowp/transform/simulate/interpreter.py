"""The interpreter of `simulate`: which parts of a program are rounded, and with which seeds."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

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
    literals,
    operand_types,
    operation_name,
    result_types,
    walk,
)
from jaxlowp._jax.names import PRODUCTS, REARRANGING, SELECTING, SLICES, SUMS, UNORDERED_SUMS
from jaxlowp.backends.xla import Xla, computed_once
from jaxlowp.codec.operations import Target
from jaxlowp.codec.stochastic import Seed, fold_in, next_seed
from jaxlowp.ops.convert import straight_through
from jaxlowp.ops.products.primitive import product_p
from jaxlowp.ops.rounded import convert_exactly, round_to_target
from jaxlowp.program import origins
from jaxlowp.program.sites import Site
from jaxlowp.program.skipping import Skipped, Switch
from jaxlowp.transform.autocast.primitive import narrowed_p
from jaxlowp.transform.core.boxes import Value, unwrap
from jaxlowp.transform.core.interpreter import Interpreter
from jaxlowp.transform.core.notes import Changed, LostConstant, Opaque, Switched, Unordered
from jaxlowp.transform.simulate import regions
from jaxlowp.transform.simulate.accumulate import Accumulator, accumulated, governs
from jaxlowp.transform.simulate.chips import sums_in_float32
from jaxlowp.transform.simulate.constants import (
    Constant,
    Masked,
    as_constant,
    holds_mask,
    saturated,
    within_range,
)
from jaxlowp.transform.simulate.regions import Unrounded
from jaxlowp.transform.simulate.rules import (
    RULES,
    Rounder,
    as_written,
    may_round,
    round_results,
    unknown,
)
from jaxlowp.transform.simulate.sums import as_plain_sum

_SHIFTS_MASKS = {"add", "sub", "mul", "div"}
_PASSES_MASKS = REARRANGING | SELECTING | _SHIFTS_MASKS | {"convert_element_type", "neg"}


class State(NamedTuple):
    """The last seed that was used, and for `blame` whether each `Switch` is on."""

    seed: Seed | None
    switches: jax.Array | None = None


@dataclasses.dataclass(frozen=True)
class Simulate(Interpreter):
    """Keeps every float a value of the format, unless the equation that made it is skipped.

    Attributes:
        target: What results are rounded to, if anything.
        accumulator: What adds terms, if not float32.
        only_products: Whether only matmuls use the accumulator. A quantizer's own sums must stay
            float32.
    """

    target: Target | None
    accumulator: Accumulator | None
    only_products: bool = False

    def round_argument(self, x: Value, skipped: Skipped) -> Value:
        if self.target is None or not _is_inexact(x):
            return x
        return self._switch(skipped, lambda: self._nearest(x), lambda: x)

    def run(self, jaxpr: AnyJaxpr, inputs: Sequence[Value]) -> list[Value]:
        if self.target is None:
            return super().run(jaxpr, inputs)
        constant = functools.partial(as_constant, fmt=self.target.format)
        return [regions.read(x, None) for x in walk(jaxpr, inputs, self._step, constant)]

    def _step(self, eqn: JaxprEqn, given: list[Value]) -> Sequence[Value]:
        region = regions.region_of(eqn)
        inputs = [regions.read(x, region) for x in given]
        if region is not None:
            return self._in_region(eqn, region, given, list(map(unwrap, inputs)))
        floats = list(filter(_is_inexact, map(unwrap, inputs)))
        moves = operation_name(eqn) in (REARRANGING | SLICES)
        if moves and len(floats) == 1 and jnp.ndim(floats[0]):
            # It stays exact for its next reader, which may take it as a quantized array's scales.
            for x in (x for x in inputs if isinstance(x, Constant)):
                outputs = bind_equation(eqn, *map(unwrap, inputs))
                return [dataclasses.replace(x, array=y) if _is_inexact(y) else y for y in outputs]
        return self.equation(eqn, inputs)

    def _in_region(
        self, eqn: JaxprEqn, region: Hashable, given: list[Value], inputs: list[Value]
    ) -> Sequence[Value]:
        outputs = dataclasses.replace(self, target=None).equation(eqn, inputs)
        if region == regions.OURS and regions.gives_scales(eqn, given):
            return outputs
        rounder = self._rounder(eqn, any(map(_is_inexact, outputs)))
        if region == regions.OURS and any(map(_is_product, [eqn, *_inside(eqn)])):
            return [rounder.round(y, i) for i, y in enumerate(outputs)]

        def rounded(y: Value, position: int) -> Value:
            near = rounder.round(y, position)
            if eqn.params.get("name") != "_uniform":
                return near
            top = jnp.broadcast_to(jnp.asarray(inputs[-1], y.dtype), y.shape)  # it is never drawn
            return rounder.switch(
                lambda: jnp.where(near < top, near, rounder.in_mode(y, "down")), lambda: y
            )

        return [
            Unrounded(y, region, functools.partial(rounded, y, i)) for i, y in enumerate(outputs)
        ]

    def equation(self, eqn: JaxprEqn, inputs: list[Value]) -> Sequence[Value]:
        if not self.only_products and origins.is_in_our_numerics(eqn):
            own = dataclasses.replace(self, target=None, only_products=True)
            return own.equation(eqn, list(map(unwrap, inputs)))
        return super().equation(eqn, inputs)

    def applies_to(self, eqn: JaxprEqn, inputs: list[Value]) -> bool:
        if self.target is not None:
            return True
        if self.accumulator is None or regions.is_left_alone(eqn):
            return False
        call = self.call_in(eqn)
        inside = calls.equations(
            call.jaxprs if call else calls.inner_jaxprs(eqn), regions.is_left_alone
        )
        return any(self._adds_terms(e) or origins.is_solver(e) for e in (eqn, *inside))

    def call_in(self, eqn: JaxprEqn) -> calls.HigherOrder | None:
        return None if origins.is_special_function(eqn) else origins.call_or_solver(eqn)

    def enter(self, eqn: JaxprEqn, call: calls.HigherOrder, inputs: list[Value]) -> Sequence[Value]:
        own = self
        if not isinstance(call, calls.Call | calls.CustomDerivative) and (seed := self._seed()):
            # With a sequence of its own, control flow leaves this one the same on every shard.
            own = self.with_state(self.state.value._replace(seed=fold_in(seed, jnp.uint32(0))))
        if not isinstance(call, calls.CustomDerivative | calls.CustomVmap):
            return Interpreter.enter(own, eqn, call, inputs)
        if eqn.effects:  # which running it twice would repeat
            self.notes.append(Opaque.at(eqn))
            outputs = bind_equation(eqn, *(self.unbox(x, None) for x in inputs))
            return outputs if self.target is None else list(map(self._rounder(None).round, outputs))
        frozen = jax.tree.map(lambda x: lax.stop_gradient(x) if _is_traced_float(x) else x, inputs)
        values = own.run_unboxed(None, call.body, *frozen)
        if not any(map(_is_traced_float, jax.tree.leaves(inputs))):
            return values
        pairs = zip(bind_equation(eqn, *map(unwrap, inputs)), values, strict=True)
        return [straight_through(x, y) if _is_inexact(y) else y for x, y in pairs]

    def unbox(self, x: Value, eqn: JaxprEqn | None) -> Value:
        """Rounds a constant, unless what reads it is skipped."""
        if not isinstance(x, Constant) or (target := self.target) is None:
            return unwrap(x)

        def rounded() -> Value:
            if x.lost is not None and not (target.saturate and x.lost > 1):
                self.notes.append(LostConstant(f"{x.lost:.6g}", Site.of(eqn) if eqn else Site()))
            return self._nearest(within_range(x, target.format))

        return self._switch(self._skips(eqn), rounded, lambda: x.array)

    def apply(self, eqn: JaxprEqn, inputs: list[Value]) -> Sequence[Value] | None:
        if (expansion := self._expansion(eqn)) is not None:
            return self.within(eqn)._expand(eqn, expansion, inputs)
        is_long_mean = self._is_long_mean(eqn)
        arrays = [unwrap(x) if is_long_mean else self.unbox(x, eqn) for x in inputs]
        rounder = self._rounder(eqn, may_round(eqn))
        outputs = self._accumulate(eqn, arrays, rounder)
        if outputs is None and self.target is not None:
            if is_long_mean and eqn.primitive.name != "div":
                return bind_equation(eqn, *arrays)
            is_whole = is_long_mean or origins.is_special_function(eqn)
            rule = round_results if is_whole else RULES.get(operation_name(eqn), unknown)
            outputs = rule(rounder, eqn, list(arrays)) or bind_equation(eqn, *arrays)
            outputs = self._with_masks(eqn, inputs, arrays, outputs)
        return outputs

    def _expansion(self, eqn: JaxprEqn) -> Callable | None:
        """A function of simpler primitives that an equation stands for, if any."""
        if eqn.primitive is narrowed_p:
            return eqn.params["matmul"].expand
        if eqn.primitive is product_p:
            return functools.partial(eqn.params["impl"], Xla())
        return as_plain_sum(eqn)

    def _expand(self, eqn: JaxprEqn, fn: Callable, inputs: list[Value]) -> Sequence[Value]:
        if (
            self.target is None
            or eqn.primitive is not narrowed_p
            or not eqn.params["matmul"].gradients
        ):
            return [self.call(fn, *inputs)]
        # A scaled gradient is no value of the program, and need not fit the format.
        arrays = [self.unbox(x, None) for x in inputs]
        return [self._rounder(None).round(dataclasses.replace(self, target=None).call(fn, *arrays))]

    def _accumulate(
        self, eqn: JaxprEqn, arrays: list[Value], rounder: Rounder
    ) -> Sequence[Value] | None:
        if (accumulator := self.accumulator) is None or not self._adds_terms(eqn):
            return None
        is_governed = governs(accumulator, eqn)
        if not (is_governed and (isinstance(accumulator, Target) or sums_in_float32(eqn))):
            self.notes.append(Unordered.at(eqn))
        if not is_governed:
            return None

        def simulated() -> Value:
            operands, fmt = list(map(jnp.asarray, arrays)), self.target and self.target.format
            seed = rounder.seed if isinstance(accumulator, Target) else None
            sums = accumulated(eqn, operands, accumulator, fmt, seed)
            sums = as_written(eqn, arrays)[0] if sums is None else sums
            if self.target is None:
                return convert_exactly(sums, result_types(eqn)[0].dtype)
            return rounder.result(eqn, sums)

        return [rounder.switch(simulated, lambda: as_written(eqn, arrays)[0])]

    def _with_masks(
        self, eqn: JaxprEqn, inputs: list[Value], arrays: list[Value], outputs: Sequence[Value]
    ) -> Sequence[Value]:
        """Follows a constant that saturated, so that adding to it does not overflow either."""
        masks = [array for x, array in zip(inputs, arrays, strict=True) if holds_mask(x)]
        if not masks or operation_name(eqn) not in _PASSES_MASKS or jnp.iscomplexobj(outputs[0]):
            return outputs
        assert self.target is not None
        if operation_name(eqn) in _SHIFTS_MASKS:
            outputs = [
                saturated(outputs[0], bind_equation(eqn, *arrays)[0], masks, self.target.format)
            ]
        return [Masked(y) if _is_inexact(y) else y for y in outputs]

    def _is_long_mean(self, eqn: JaxprEqn) -> bool:
        """A mean of more values than the format can count is one operation, as in real 16 bits."""
        if self.target is None or not origins.is_in_mean(eqn):
            return False
        count = operand_types(eqn)[0].size // max(result_types(eqn)[0].size, 1)
        divisor = literals(eqn)[-1]
        return bool(
            np.abs(np.asarray(count if divisor is None else divisor)) > self.target.format.max
        )

    def _adds_terms(self, eqn: JaxprEqn) -> bool:
        """Whether it has sums that the accumulator ought to add."""
        sums_too = isinstance(self.accumulator, Target) and not self.only_products
        is_sum = eqn.primitive.name in (SUMS | UNORDERED_SUMS) or "add" in calls.combiner(eqn)
        return (_is_product(eqn) or (sums_too and is_sum)) and any(
            map(is_inexact_type, result_types(eqn))
        )

    def _seed(self) -> Seed | None:
        if (seed := self.state.value.seed) is None:
            return None
        self.state.value = self.state.value._replace(seed=next_seed(seed))
        # As an operand and not a constant, it lets like operations share their compiled code.
        return computed_once(self.state.value.seed)

    def _skips(self, eqn: JaxprEqn | None) -> Skipped:
        """Whether an equation is skipped. None stands for the call that runs this jaxpr."""
        if self.selection is None:
            return False
        is_own = eqn is None or (eqn not in self.selection.known and calls.as_call(eqn) is not None)
        return self.selection.own if is_own else self.selection.skips(eqn)  # type: ignore[arg-type]

    def _switch(
        self, skipped: Skipped, simulated: Callable[[], Value], plain: Callable[[], Value]
    ) -> Value:
        self.notes.append(Changed())
        if not isinstance(skipped, Switch):
            return plain() if skipped else simulated()
        self.notes.append(Switched(skipped.position))
        return jnp.where(self.state.value.switches[skipped.position], simulated(), plain())

    def _rounder(self, eqn: JaxprEqn | None, takes_seed: bool = True) -> Rounder:
        """Each equation takes its seed even if it is skipped, so that the others' stay the same."""
        switch = functools.partial(self._switch, self._skips(eqn))
        seed = self._seed() if takes_seed else None
        return Rounder(self.target, seed, self.notes, switch, self.selection is not None)  # type: ignore[arg-type]

    def _nearest(self, x: Value) -> Value:
        assert self.target is not None
        x = jnp.asarray(x)
        return round_to_target(x, self.target._replace(mode="nearest_even"), None, x.dtype)


def _inside(eqn: JaxprEqn) -> Sequence[JaxprEqn]:
    return list(calls.equations(calls.inner_jaxprs(eqn)))


def _is_inexact(x: Value) -> bool:
    return is_inexact_type(jax.typeof(x))


def _is_traced_float(x: Value) -> bool:
    return isinstance(x, jax.core.Tracer) and _is_inexact(x)


def _is_product(eqn: JaxprEqn) -> bool:
    is_ours = eqn.primitive in (narrowed_p, product_p)
    return is_ours or eqn.primitive.name in PRODUCTS or calls.is_foreign_product(eqn)
