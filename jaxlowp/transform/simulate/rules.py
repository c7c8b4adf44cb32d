"""The table from each primitive to the way in which `simulate` computes and rounds it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jaxlowp._jax.jaxprs import (
    bind_equation,
    is_inexact_type,
    literals,
    operand_types,
    operation_name,
    result_types,
)
from jaxlowp._jax.names import ELEMENTWISE, PRODUCTS, REARRANGING, SELECTING, SUMS, UNORDERED_SUMS
from jaxlowp.codec.dtypes import is_float
from jaxlowp.codec.operations import COMPARISONS, OPERATORS, Target, dtype_holds
from jaxlowp.codec.rounding import Mode
from jaxlowp.codec.stochastic import Seed, fold_in
from jaxlowp.formats import holds
from jaxlowp.formats.names import BFLOAT16, FLOAT32
from jaxlowp.ops.rounded import (
    apply_operator,
    apply_to_subnormals,
    convert_exactly,
    round_to_target,
    step_toward,
)
from jaxlowp.program import origins
from jaxlowp.program.sites import Site
from jaxlowp.transform.core.boxes import Value
from jaxlowp.transform.core.notes import Note, Opaque, TooNarrow
from jaxlowp.transform.simulate.constants import as_constant, within_range

# With these constants, infinity becomes the result, so it must be rounded.
_WINNING = {("max", np.inf), ("min", -np.inf)}
_FLOAT32 = np.dtype(np.float32)
HIGHEST = (lax.Precision.HIGHEST,) * 2


class Rounder(NamedTuple):
    """What a rule needs.

    Attributes:
        target: What it rounds to.
        seed: The equation's seed, if it rounds stochastically.
        notes: The interpreter's log.
        switch: Picks between the simulated value and the one as written, which it is given unrun.
        meets_wide_values: Whether operands may come unrounded from an equation that was skipped.
    """

    target: Target
    seed: Seed | None
    notes: list[Note]
    switch: Callable[[Callable[[], Value], Callable[[], Value]], Value]
    meets_wide_values: bool

    def round(self, x: Value, position: int = 0) -> Value:
        """Rounds an equation's result at this position, unless it is switched off."""
        if not is_inexact_type(aval := jax.typeof(x)):
            return x
        seed = fold_in(self.seed, jnp.uint32(position)) if self.seed and position else self.seed
        return self.switch(lambda: round_to_target(x, self.target, seed, aval.dtype), lambda: x)

    def result(self, eqn: JaxprEqn, x: jax.Array) -> jax.Array:
        """An equation's result, from one in float32."""
        return round_to_target(x, self.target, self.seed, self.checked_dtype(eqn))

    def in_mode(self, x: Value, mode: Mode) -> jax.Array:
        return round_to_target(x, self.target._replace(mode=mode), None, jax.typeof(x).dtype)

    def checked_dtype(self, eqn: JaxprEqn) -> np.dtype:
        if not dtype_holds(dtype := result_types(eqn)[0].dtype, self.target.format):
            self.notes.append(TooNarrow(f"{dtype.name} {operation_name(eqn)}", Site.of(eqn)))
        return dtype


# A rule that returns None lets the equation run as it is.
Rule = Callable[[Rounder, JaxprEqn, list[Value]], Sequence[Value] | None]
Formula = Callable[[Rounder, JaxprEqn, list[Value]], Value]


def as_written(eqn: JaxprEqn, inputs: Sequence[Value]) -> list[Value]:
    """Runs an equation unrounded. A matmul does so on any device, whatever it asks for."""
    changes = {"precision": HIGHEST} if eqn.primitive.name in PRODUCTS else {}
    return bind_equation(eqn, *inputs, **changes)


def round_results(rounder: Rounder, eqn: JaxprEqn, inputs: list[Value]) -> Sequence[Value] | None:
    if not any(map(is_inexact_type, result_types(eqn))):
        return None
    return [rounder.round(y, i) for i, y in enumerate(bind_equation(eqn, *inputs))]


def unknown(rounder: Rounder, eqn: JaxprEqn, inputs: list[Value]) -> Sequence[Value] | None:
    if origins.is_plumbing(eqn):
        return None
    if outputs := round_results(rounder, eqn, inputs):
        rounder.notes.append(Opaque.at(eqn))
    return outputs


def _for_real_floats(formula: Formula) -> Rule:
    """Makes a rule of a formula for one result. Integers and complex numbers run as written."""

    def rule(rounder: Rounder, eqn: JaxprEqn, inputs: list[Value]) -> Sequence[Value] | None:
        if not is_float(result_types(eqn)[0].dtype) or any(map(jnp.iscomplexobj, inputs)):
            return round_results(rounder, eqn, inputs)
        return [
            rounder.switch(
                lambda: formula(rounder, eqn, inputs), lambda: as_written(eqn, inputs)[0]
            )
        ]

    return rule


def in_float32(rounder: Rounder, eqn: JaxprEqn, inputs: list[Value]) -> Value:
    """Sums are float32's even in a float64 program. Other functions keep that precision."""
    name, changes = eqn.primitive.name, {}

    def operand(x: Value) -> Value:
        dtype = jax.typeof(x).dtype
        converts = is_float(dtype) and (dtype.itemsize < 4 or name in (SUMS | PRODUCTS))
        return convert_exactly(x, _FLOAT32) if converts else x

    if name in PRODUCTS:
        # By default, TPUs and GPUs would round float32 operands to fewer bits.
        fits = holds(BFLOAT16, rounder.target.format) and not rounder.meets_wide_values
        changes = {"precision": None if fits else HIGHEST, "preferred_element_type": _FLOAT32}
    return rounder.result(eqn, bind_equation(eqn, *map(operand, inputs), **changes)[0])


def _exactly(rounder: Rounder, eqn: JaxprEqn, inputs: list[Value]) -> Value:
    """Rounds the exact result, which takes one of the `OPERATORS`."""
    name, dtype = eqn.primitive.name.removesuffix("_any"), rounder.checked_dtype(eqn)
    operands = inputs
    match 2 if name == "square" else eqn.params.get("y"):
        case 2:
            name, operands = "mul", inputs * 2
        case -1:
            name, operands = "div", [np.ones((), dtype), *inputs]
    # The exact operators read only float32's bits.
    if name not in OPERATORS or (rounder.meets_wide_values and dtype == np.float64):
        return in_float32(rounder, eqn, inputs)
    operands = [convert_exactly(x, dtype) for x in operands]
    return apply_operator(name, operands, rounder.target, rounder.seed)


def _sign_change(rounder: Rounder, eqn: JaxprEqn, inputs: list[Value]) -> Sequence[Value] | None:
    is_exact = rounder.target.format.is_symmetric and not jnp.iscomplexobj(inputs[0])
    return None if is_exact else _for_real_floats(in_float32)(rounder, eqn, inputs)


def _cast(rounder: Rounder, eqn: JaxprEqn, inputs: list[Value]) -> Value:
    x, dtype = jnp.asarray(inputs[0]), result_types(eqn)[0].dtype
    if is_float(x.dtype):
        x = convert_exactly(x, dtype)
        if dtype_holds(dtype, rounder.target.format):
            return x
    return round_to_target(x, rounder.target, rounder.seed, dtype)


def _has_subnormals(rounder: Rounder, dtype: np.dtype) -> bool:
    """Whether values may be ones that XLA takes for zero."""
    return rounder.target.format.least_positive < FLOAT32.smallest_normal and dtype.itemsize < 8


def _comparison(rounder: Rounder, eqn: JaxprEqn, inputs: list[Value]) -> Sequence[Value] | None:
    name, dtype = operation_name(eqn), operand_types(eqn)[0].dtype
    if not is_float(dtype):
        return None
    # In `isinf`, and as the start of a maximum, infinity need not be in the format.
    for position, constant in enumerate(literals(eqn)):
        is_kept = constant is not None and (name, float(constant)) not in _WINNING
        if is_kept and np.isinf(float(constant)):
            inputs[position] = constant
    if not _has_subnormals(rounder, dtype):
        return bind_equation(eqn, *inputs)
    return [apply_operator(name, [jnp.asarray(x, dtype) for x in inputs], rounder.target, None)]


def _exact_function(rounder: Rounder, eqn: JaxprEqn, inputs: list[Value]) -> Value:
    """`floor`, `ceil`, `sign` and `rem`, whose results are exact, also for subnormals."""
    if not _has_subnormals(rounder, result_types(eqn)[0].dtype):
        return in_float32(rounder, eqn, inputs)
    operands = [convert_exactly(jnp.asarray(x), _FLOAT32) for x in inputs]
    return rounder.result(eqn, apply_to_subnormals(eqn.primitive.name, operands))


def _next_after(rounder: Rounder, eqn: JaxprEqn, inputs: list[Value]) -> Value:
    x, y = jnp.broadcast_arrays(*(jnp.asarray(v, result_types(eqn)[0].dtype) for v in inputs))
    return step_toward(x, y, rounder.target._replace(mode="up"))


def _gather(rounder: Rounder, eqn: JaxprEqn, inputs: list[Value]) -> Sequence[Value] | None:
    """What it puts where an index is out of range is a constant."""
    fill, dtype, fmt = eqn.params["fill_value"], result_types(eqn)[0].dtype, rounder.target.format
    fill = np.nan if fill is None else fill
    is_held = (fill != fill and fmt.has_nan) or (fill == 0 and fmt.has_zero)
    if eqn.params["mode"] != lax.GatherScatterMode.FILL_OR_DROP or is_held or not is_float(dtype):
        return None
    (y,) = bind_equation(eqn, *inputs)
    (inside,) = bind_equation(eqn, jnp.ones_like(inputs[0], bool), inputs[1], fill_value=False)
    value = within_range(as_constant(fill, jax.typeof(np.zeros((), dtype)), fmt), fmt)
    return [
        rounder.switch(
            lambda: jnp.where(inside, y, rounder.in_mode(value, "nearest_even")), lambda: y
        )
    ]


def _scatter(rounder: Rounder, eqn: JaxprEqn, inputs: list[Value]) -> Sequence[Value] | None:
    """With a function, as from `.at[].apply`, it computes."""
    return None if eqn.params["update_jaxpr"] is None else round_results(rounder, eqn, inputs)


def _moves(rounder: Rounder, eqn: JaxprEqn, inputs: list[Value]) -> None:
    return None


def may_round(eqn: JaxprEqn) -> bool:
    is_float_result = any(map(is_inexact_type, result_types(eqn)))
    return is_float_result and RULES.get(operation_name(eqn)) not in (_moves, _comparison)


# These round at most once by themselves, so there is nothing in them to look into.
_SINGLE_STEPS = {"iota", "bitcast_convert_type", "reduce_precision", "rng_uniform"}
_SINGLE_STEPS |= {"get", "swap", "addupdate", "freeze", "empty", "empty2", "scatter-mul"}

# A later line overrides an earlier one. Any other primitive is `unknown`.
RULES: dict[str, Rule] = {
    **dict.fromkeys(REARRANGING | SELECTING, _moves),
    **dict.fromkeys(_SINGLE_STEPS | UNORDERED_SUMS, round_results),
    **dict.fromkeys(ELEMENTWISE | SUMS | PRODUCTS, _for_real_floats(in_float32)),
    **dict.fromkeys(("reduce_prod", "cumprod", "cumlogsumexp"), _for_real_floats(in_float32)),
    **dict.fromkeys((*OPERATORS, "add_any", "square", "integer_pow"), _for_real_floats(_exactly)),
    **dict.fromkeys(("floor", "ceil", "sign", "rem"), _for_real_floats(_exact_function)),
    **dict.fromkeys(("neg", "abs"), _sign_change),
    **dict.fromkeys(COMPARISONS, _comparison),
    "convert_element_type": _for_real_floats(_cast),
    "nextafter": _for_real_floats(_next_after),
    "gather": _gather,
    "scatter": _scatter,
}
