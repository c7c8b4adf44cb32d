"""The rules of `autocast(activations=True)`.

A matmul's result is rounded to 16 bits. The work between matmuls stays wide, and runs under remat,
so that the backward pass saves only those narrow results.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Primitive, Var

from jaxlowp._jax import calls
from jaxlowp._jax.jaxprs import (
    AnyJaxpr,
    is_mutable,
    open_jaxpr,
    operand_types,
    operation_name,
    result_types,
    walk,
)
from jaxlowp._jax.names import PRODUCTS, REARRANGING, SLICES, UNORDERED_SUMS
from jaxlowp._jax.stretches import Stretch, in_stretches
from jaxlowp._types import ArrayType
from jaxlowp._warnings import warn
from jaxlowp.program.origins import is_in_linear_algebra
from jaxlowp.program.sites import Site
from jaxlowp.transform.autocast.interpreter import Autocast
from jaxlowp.transform.autocast.matmuls import is_product
from jaxlowp.transform.core.boxes import ArrayBox, Value, is_box

_MOVES = REARRANGING | SLICES | {"convert_element_type"}
_COSTLY = ("jaxlowp_", "random_", "threefry", "rng_", "fft", "sort", "top_k", "approx_top_k")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Narrow(ArrayBox):
    """An activation that is held in 16 bits, although the program's type for it is `dtype`.

    Gradients flow to `wide` if there is one, and are summed in its dtype. Nothing reads its values.
    """

    wide: jax.Array | None
    dtype: np.dtype = dataclasses.field(metadata={"static": True})

    @property
    def type(self) -> ArrayType:
        return jax.typeof(self.array).update(dtype=self.dtype)


@dataclasses.dataclass(frozen=True)
class NarrowActivations(Autocast):
    def run(self, jaxpr: AnyJaxpr, inputs: Sequence[Value]) -> list[Value]:
        if self.linear:
            return super().run(jaxpr, inputs)
        activations = {
            v for v, x in zip(open_jaxpr(jaxpr).invars, inputs, strict=True) if _is_narrow(x)
        }

        def recomputes(eqn: JaxprEqn) -> bool:
            # What only moves a weight stays outside, so that the weight's gradient stays wide.
            reads = any(isinstance(v, Var) and v in activations for v in eqn.invars)
            if reads or operation_name(eqn) not in _MOVES:
                activations.update(eqn.outvars)
                return _is_cheap(eqn)
            return False

        return super().run(in_stretches(jaxpr, recomputes), inputs)

    def equation(self, eqn: JaxprEqn | Stretch, inputs: list[Value]) -> Sequence[Value]:
        if not isinstance(eqn, Stretch):
            return super().equation(eqn, inputs)

        def run(inputs: list[Value]) -> list[Value]:
            outputs = zip(walk(eqn, inputs, self.equation), eqn.readers, strict=True)
            return [self._for_readers(y, readers) for y, readers in outputs]

        # A loop's backward pass is another loop, so XLA cannot merge it with the forward one.
        return jax.checkpoint(run, prevent_cse=not self.looping, policy=_saves)(inputs)

    def _for_readers(self, y: Value, readers: list[JaxprEqn | None]) -> Value:
        """Narrows what only matmuls read, so that its gradient crosses in 16 bits too."""
        if is_box(y) or self.casts.scales_gradients or not all(map(self._is_narrowed, readers)):
            return y
        aval = jax.typeof(y)
        return Narrow(y.astype(self.casts.dtype), None, aval.dtype) if self._narrows(aval) else y

    def _is_narrowed(self, eqn: JaxprEqn | None) -> bool:
        if eqn is None or eqn.primitive.name not in PRODUCTS or not is_product(eqn):
            return False
        return not (self.leaves_alone(eqn) or self.is_skipped(eqn) or self._in_backward_pass(eqn))

    def _in_backward_pass(self, eqn: JaxprEqn) -> bool:
        """A gradient that the function itself takes goes on to an optimizer, and stays wide."""
        site = Site.of(eqn)
        return self.linear or ((self.backward or site.transposed) and not site.recomputed)

    def _narrows(self, aval: ArrayType) -> bool:
        return aval.dtype.kind == "f" and aval.dtype.itemsize > self.casts.dtype.itemsize

    def apply(self, eqn: JaxprEqn, inputs: list[Value]) -> Sequence[Value] | None:
        if not is_product(eqn):
            return None
        like, dtype = result_types(eqn)[0], self.casts.dtype
        if not self._narrows(like) or self._in_backward_pass(eqn):
            return super().apply(eqn, inputs)
        if self.casts.scales_gradients:  # a gradient in float16 would vanish before it is scaled
            y = self.narrowed(eqn, inputs, like.dtype)
            return [Narrow(y.astype(dtype), y, like.dtype)]
        y = self.narrowed(eqn, inputs, dtype)
        return [Narrow(y, y.astype(like.dtype), like.dtype)]

    def operand(self, x: Value, eqn: JaxprEqn, position: int) -> Value:
        is_plain = _is_narrow(x) and x.wide is None and eqn.primitive.name in PRODUCTS
        return x.array if is_plain else super().operand(x, eqn, position)

    def unbox(self, x: Value, eqn: JaxprEqn | None) -> Value:
        if not _is_narrow(x):
            return super().unbox(x, eqn)
        return x.array.astype(x.dtype) if x.wide is None else _widen(x.array, x.wide)


def _is_narrow(x: Value) -> bool:
    return isinstance(x, Narrow)


def _is_cheap(eqn: JaxprEqn) -> bool:
    """Whether it can be repeated at the cost of a pass over memory, with no loop or collective."""
    name, call = eqn.primitive.name, calls.as_call(eqn)
    if eqn.effects or any(map(is_mutable, operand_types(eqn))) or is_in_linear_algebra(eqn):
        return False
    if call:
        is_plain = isinstance(call, calls.Call | calls.CustomDerivative)
        return is_plain and all(map(_is_cheap, calls.equations(call.jaxprs)))
    is_collective = "axis_name" in eqn.params or (name in UNORDERED_SUMS and "axes" in eqn.params)
    return not (
        name in PRODUCTS or name.startswith(_COSTLY) or is_collective or calls.is_opaque(eqn)
    )


def _saves(primitive: Primitive, *_: Any, **params: Any) -> bool:
    """A reduction's result is small, and computing it again would take another pass."""
    return primitive.name in ("reduce_sum", "reduce_max", "reduce_min")


@jax.custom_jvp
def _widen(narrow: jax.Array, wide: jax.Array) -> jax.Array:
    """The values of `narrow`, with the tangent of `wide`."""
    return narrow.astype(wide.dtype)


@_widen.defjvp
def _widen_jvp(primals: tuple, tangents: tuple) -> tuple:
    # It must not read `wide`, or the backward pass would save that.
    narrow, wide = primals
    narrow = _warns_if_differentiated(narrow) if narrow.dtype == np.float16 else narrow
    return narrow.astype(wide.dtype), tangents[1]


@jax.custom_jvp
def _warns_if_differentiated(x: jax.Array) -> jax.Array:
    return x


@_warns_if_differentiated.defjvp
def _warn(primals: tuple, tangents: tuple) -> tuple:
    warn(
        "A second derivative passes through float16 activations, where it cannot be scaled and "
        "may vanish. Use activations=False, or bfloat16."
    )
    return primals[0], tangents[0]
