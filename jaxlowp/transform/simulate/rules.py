"""The table from each primitive to the way in which `simulate` computes and rounds it."""

import functools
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
from jaxlowp.codec.stochastic import Seed
from jaxlowp.formats import holds
from jaxlowp.formats.names import BFLOAT16, FLOAT32
from jaxlowp.ops.rounded import apply_operator, convert_exactly, round_to_target
from jaxlowp.program.sites import Site
from jaxlowp.transform.core.boxes import Value
from jaxlowp.transform.core.notes import Note, Opaque, TooNarrow

# With these constants, infinity becomes the result, so it must be rounded.
_WINNING = {("max", np.inf), ("min", -np.inf)}
_FLOAT32 = np.dtype(np.float32)


class Rounder(NamedTuple):
    """What a rule needs: the target, a source of seeds if it is stochastic, and the log."""

    target: Target
    next_seed: Callable[[], Seed | None]
    notes: list[Note]

    def round(self, x: Value) -> Value:
        if not is_inexact_type(aval := jax.typeof(x)):
            return x
        return round_to_target(x, self.target, self.next_seed(), aval.dtype)

    def result(self, eqn: JaxprEqn, x: jax.Array) -> jax.Array:
        """An equation's result, from one in float32."""
        return round_to_target(x, self.target, self.next_seed(), self.checked_dtype(eqn))

    def checked_dtype(self, eqn: JaxprEqn) -> np.dtype:
        if not dtype_holds(dtype := result_types(eqn)[0].dtype, self.target.format):
            self.notes.append(TooNarrow(f"{dtype.name} {operation_name(eqn)}", Site.of(eqn)))
        return dtype


# A rule that returns None lets the equation run as it is.
Rule = Callable[[Rounder, JaxprEqn, list[Value]], Sequence[Value] | None]


def _as_written(rounder: Rounder, eqn: JaxprEqn, inputs: list[Value]) -> Sequence[Value] | None:
    if not any(map(is_inexact_type, result_types(eqn))):
        return None
    return list(map(rounder.round, bind_equation(eqn, *inputs)))


def unknown(rounder: Rounder, eqn: JaxprEqn, inputs: list[Value]) -> Sequence[Value] | None:
    if outputs := _as_written(rounder, eqn, inputs):
        rounder.notes.append(Opaque.at(eqn))
    return outputs


def _for_real_floats(rule: Rule) -> Rule:
    """Leaves integers and complex numbers to `_as_written`."""

    @functools.wraps(rule)
    def guarded(rounder: Rounder, eqn: JaxprEqn, inputs: list[Value]) -> Sequence[Value] | None:
        is_real = is_float(result_types(eqn)[0].dtype) and not any(map(jnp.iscomplexobj, inputs))
        return (rule if is_real else _as_written)(rounder, eqn, inputs)

    return guarded


@_for_real_floats
def _in_float32(rounder: Rounder, eqn: JaxprEqn, inputs: list[Value]) -> Sequence[Value]:
    def wide(x: Value) -> Value:
        dtype = jax.typeof(x).dtype
        return convert_exactly(x, _FLOAT32) if is_float(dtype) and dtype.itemsize < 4 else x

    changes = {}
    if eqn.primitive.name in PRODUCTS:
        # By default, TPUs and GPUs would round float32 operands to fewer bits.
        precision = None if holds(BFLOAT16, rounder.target.format) else (lax.Precision.HIGHEST,) * 2
        dtype = max(result_types(eqn)[0].dtype, _FLOAT32, key=lambda d: d.itemsize)
        changes = {"precision": precision, "preferred_element_type": dtype}
    return [rounder.result(eqn, bind_equation(eqn, *map(wide, inputs), **changes)[0])]


@_for_real_floats
def _exactly(rounder: Rounder, eqn: JaxprEqn, inputs: list[Value]) -> Sequence[Value] | None:
    """Rounds the exact result, which takes one of the `OPERATORS`."""
    name, dtype = eqn.primitive.name.removesuffix("_any"), rounder.checked_dtype(eqn)
    match 2 if name == "square" else eqn.params.get("y"):
        case 2:
            name, inputs = "mul", inputs * 2
        case -1:
            name, inputs = "div", [np.ones((), dtype), *inputs]
    if name not in OPERATORS:
        return _in_float32(rounder, eqn, inputs)
    operands = [convert_exactly(x, dtype) for x in inputs]
    return [apply_operator(name, operands, rounder.target, rounder.next_seed())]


@_for_real_floats
def _sign_change(rounder: Rounder, eqn: JaxprEqn, inputs: list[Value]) -> Sequence[Value] | None:
    return None if rounder.target.format.is_symmetric else _in_float32(rounder, eqn, inputs)


@_for_real_floats
def _cast(rounder: Rounder, eqn: JaxprEqn, inputs: list[Value]) -> Sequence[Value]:
    x, dtype = jnp.asarray(inputs[0]), result_types(eqn)[0].dtype
    if not is_float(x.dtype):
        return [round_to_target(x, rounder.target, rounder.next_seed(), dtype)]
    x = convert_exactly(x, dtype)
    return [x if dtype_holds(dtype, rounder.target.format) else rounder.round(x)]


def _comparison(rounder: Rounder, eqn: JaxprEqn, inputs: list[Value]) -> Sequence[Value] | None:
    name, dtype = operation_name(eqn), operand_types(eqn)[0].dtype
    if not is_float(dtype):
        return None
    # In `isinf`, and as the start of a maximum, infinity need not be in the format.
    for position, constant in enumerate(literals(eqn)):
        is_kept = constant is not None and (name, float(constant)) not in _WINNING
        if is_kept and np.isinf(float(constant)):
            inputs[position] = constant
    if rounder.target.format.least_positive >= FLOAT32.smallest_normal:
        return bind_equation(eqn, *inputs)
    return [apply_operator(name, [jnp.asarray(x, dtype) for x in inputs], rounder.target, None)]


# These round at most once by themselves, so there is nothing in them to look into.
_SINGLE_STEPS = {"iota", "bitcast_convert_type", "reduce_precision", "nextafter", "rng_uniform"}
_SINGLE_STEPS |= {"get", "swap", "addupdate", "freeze", "empty", "empty2", "scatter-mul"}

# A later line overrides an earlier one. Any other primitive is `unknown`.
RULES: dict[str, Rule] = {
    **dict.fromkeys(REARRANGING | SELECTING, lambda *_: None),
    **dict.fromkeys(_SINGLE_STEPS | UNORDERED_SUMS, _as_written),
    **dict.fromkeys(ELEMENTWISE | SUMS | PRODUCTS, _in_float32),
    **dict.fromkeys(("reduce_prod", "cumprod", "cumlogsumexp"), _in_float32),
    **dict.fromkeys((*OPERATORS, "add_any", "square", "integer_pow"), _exactly),
    **dict.fromkeys(("neg", "abs"), _sign_change),
    **dict.fromkeys(COMPARISONS, _comparison),
    "convert_element_type": _cast,
}
