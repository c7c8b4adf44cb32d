"""The rules of `autocast(activations=True)`: what follows a product stays narrow too."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from jaxlowp._jax.jaxprs import (
    bind_equation,
    literals,
    operand_types,
    operation_name,
    result_types,
)
from jaxlowp._jax.names import RESHAPES, SLICES
from jaxlowp._types import ArrayType
from jaxlowp.codec.dtypes import is_float
from jaxlowp.ops.convert import straight_through
from jaxlowp.ops.ranges import MASK
from jaxlowp.program.sites import is_transposed
from jaxlowp.transform.autocast.interpreter import Autocast, is_product
from jaxlowp.transform.core.boxes import ArrayBox, Value, is_box, unwrap

_ADDITIVE = {"add", "add_any", "sub", "max", "min", "select_n"}
_ELEMENTWISE = _ADDITIVE | {"mul", "div", "neg", "abs", "sqrt", "rsqrt", "exp", "exp2", "expm1"}
_ELEMENTWISE |= {"tanh", "logistic", "erf", "erfc", "sin", "cos"}
# These stay float32. The backward pass recomputes them, so only their narrow input is saved.
_POWERS_AND_LOGARITHMS = {"square", "integer_pow", "pow", "log", "log1p"}
# These round nothing, and their gradients sum nothing.
_MOVES = RESHAPES | SLICES | {"rev"}
_MOVES |= {"concatenate", "stack", "copy", "name", "stop_gradient", "reduce_window_max"}
_MOVES |= {"sharding_constraint", "ppermute", "all_to_all"}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Narrow(ArrayBox):
    """An activation that is held in 16 bits, although the program's type for it is `dtype`."""

    dtype: np.dtype = dataclasses.field(metadata={"static": True})
    holds_tangents = True

    @property
    def type(self) -> ArrayType:
        return jax.typeof(self.array).update(dtype=self.dtype)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Wide(ArrayBox):
    """An argument, a loop's carry or an update of one. It stays wide, to keep small updates."""

    holds_tangents = True


@dataclasses.dataclass(frozen=True)
class NarrowActivations(Autocast):
    """Also narrows each elementwise operation that has a narrow operand of its result's shape."""

    def applies_to(self, eqn: JaxprEqn, inputs: list[Value]) -> bool:
        narrow = any(isinstance(x, Narrow) for x in inputs)
        return (narrow and not self.leaves_alone(eqn)) or super().applies_to(eqn, inputs)

    def box_argument(self, x: Value) -> Value:
        return Wide(x) if self._can_narrow(jax.typeof(x)) else x

    def unbox(self, x: Value, eqn: JaxprEqn | None) -> Value:
        return x.array.astype(x.dtype) if isinstance(x, Narrow) else unwrap(x)

    def as_carry(self, x: Value, eqn: JaxprEqn) -> Value:
        return self.box_argument(self.unbox(x, eqn))

    def run_unchanged(self, eqn: JaxprEqn, inputs: list[Value]) -> Sequence[Value]:
        outputs = super().run_unchanged(eqn, inputs)
        pairs = zip(outputs, result_types(eqn), strict=True)
        return [
            self.box_argument(unwrap(y)) if _stays_wide(eqn, inputs, like) else y
            for y, like in pairs
        ]

    def apply(self, eqn: JaxprEqn, inputs: list[Value]) -> Sequence[Value] | None:
        if not eqn.outvars:
            return None
        name, like = operation_name(eqn), result_types(eqn)[0]
        if is_product(eqn):
            # A gradient that the function itself takes goes on to an optimizer.
            narrows = self._can_narrow(like) and not is_transposed(eqn)
            y = self.narrowed(eqn, inputs, self.dtype if narrows else like.dtype)
            return [Narrow(y, like.dtype) if narrows else y]
        if not self._can_narrow(like) or _stays_wide(eqn, inputs, like):
            return None
        floats = [x for x, aval in zip(inputs, operand_types(eqn), strict=True) if _is_float(aval)]
        if _only_moves(eqn) and all(isinstance(x, Narrow) for x in floats):
            if name == "convert_element_type":
                return inputs
            return [Narrow(y, like.dtype) for y in bind_equation(eqn, *map(unwrap, inputs))]
        if name in _POWERS_AND_LOGARITHMS or (name == "mul" and eqn.invars[0] is eqn.invars[1]):
            return self._recomputed(functools.partial(self.run_unchanged, eqn), inputs)
        if name not in _ELEMENTWISE or not any(_is_narrow(x, like) for x in inputs):
            return None
        if not all(self._holds(name, *pair) for pair in zip(inputs, literals(eqn), strict=True)):
            return None
        return [Narrow(self._elementwise(eqn, inputs), like.dtype)]

    def _can_narrow(self, aval: ArrayType) -> bool:
        return _is_float(aval) and aval.dtype.itemsize > self.dtype.itemsize

    @property
    def _has_short_range(self) -> bool:
        return jnp.finfo(self.dtype).nexp < jnp.finfo(np.float32).nexp

    def _holds(self, name: str, x: Value, literal: Any) -> bool:
        """Whether a scalar survives narrowing. An epsilon of 1e-8 is zero in float16."""
        if literal is None or np.ndim(literal):
            is_scalar = not is_box(x) and not jnp.ndim(x) and _is_float(jax.typeof(x))
            return not (is_scalar and name in _ADDITIVE and self._has_short_range)
        size, limits = abs(float(literal)), jnp.finfo(self.dtype)
        return not 0 < size < np.inf or float(limits.tiny) <= size <= float(limits.max)

    def _elementwise(self, eqn: JaxprEqn, inputs: list[Value]) -> jax.Array:
        name, like, constants = operation_name(eqn), result_types(eqn)[0], literals(eqn)

        def narrow(position: int, x: Value) -> Value:
            if _is_narrow(x, like) or not _is_float(operand_types(eqn)[position]):
                return unwrap(x)
            if constants[position] is not None:
                return np.asarray(constants[position], np.float64).astype(self.dtype)
            x = self.unbox(x, eqn)
            if name in _ADDITIVE and not self.linear:
                x = self._finite_masks(x, -1 if (name, position) == ("sub", 1) else 1)
            # Repeated before it is cast, so that its gradient is summed in float32.
            return jnp.broadcast_to(x, like.shape).astype(self.dtype)

        def run(inputs: list[Value]) -> jax.Array:
            return bind_equation(eqn, *map(narrow, range(len(inputs)), inputs))[0]

        pairs = zip(inputs, constants, strict=True)
        mixed = not all(_is_narrow(x, like) or constant is not None for x, constant in pairs)
        divides = name == "div" and constants[1] is None
        if self._has_short_range and (divides or (name == "mul" and mixed)):
            # A sum or its reciprocal can be out of range where the result is not.
            return self._recomputed(
                lambda x: self.run_unchanged(eqn, x)[0].astype(self.dtype), inputs
            )
        saves_operands = name in ("mul", "div", "max", "min")
        return self._recomputed(run, inputs) if mixed and saves_operands else run(inputs)

    def _finite_masks(self, x: jax.Array, sign: int) -> jax.Array:
        """Keeps a mask's large constant finite, or a row that is all masked would give NaN."""
        floor = float(jnp.finfo(self.dtype).min) / 2
        is_mask = (sign * x <= min(MASK, floor)) & jnp.isfinite(x)
        return straight_through(x, jnp.where(is_mask, sign * floor, x))

    def _recomputed(self, fn: Any, inputs: list[Value]) -> Any:
        """Calls `fn` under remat, so that the backward pass saves no wider copy of the inputs."""
        return fn(inputs) if self.linear else jax.checkpoint(fn, prevent_cse=False)(inputs)


def _is_float(aval: Any) -> bool:
    return isinstance(aval, jax.core.ShapedArray) and is_float(aval.dtype)


def _is_narrow(x: Value, like: ArrayType) -> bool:
    return isinstance(x, Narrow) and x.array.shape == like.shape


def _only_moves(eqn: JaxprEqn) -> bool:
    if operation_name(eqn) not in ("broadcast_in_dim", "convert_element_type"):
        return operation_name(eqn) in _MOVES
    old, new = operand_types(eqn)[0], result_types(eqn)[0]
    return (old.size, old.dtype) == (new.size, new.dtype)


def _stays_wide(eqn: JaxprEqn, inputs: list[Value], like: ArrayType) -> bool:
    """Whether the result updates a `Wide` value, or is multiplied by one such as a loss scale."""
    sizes = [getattr(like, "size", None), *([1] if operation_name(eqn) in _ELEMENTWISE else [])]
    return any(isinstance(x, Wide) and x.type.size in sizes for x in inputs)
