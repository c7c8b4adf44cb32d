"""The rules of `autocast`: which matmuls read 16 bits, and which operands are gradients."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Primitive, Var
from jax.interpreters import ad, batching

from jaxlowp._jax import calls
from jaxlowp._jax.jaxprs import AnyJaxpr, bind_equation, operand_types, result_types
from jaxlowp._types import ArrayType, Tree
from jaxlowp.ops.products.backward import QUANTIZED_GRADIENT
from jaxlowp.ops.products.primitive import (
    contraction_size,
    product_p,
    product_tangent,
    seeing_our_matmuls,
)
from jaxlowp.program.origins import is_in_linear_algebra
from jaxlowp.program.selection import full_precision_call, scope_entry
from jaxlowp.program.sites import Site, is_transposed
from jaxlowp.program.tracing import Invocation, Traced
from jaxlowp.transform.autocast.gathered import WithNarrowCopy, from_narrow_p, with_narrow_copies
from jaxlowp.transform.autocast.matmuls import (
    asks_for_precision,
    float_operands,
    is_precise,
    is_product,
)
from jaxlowp.transform.autocast.primitive import Casts, NarrowMatmul, narrowed_p
from jaxlowp.transform.core.boxes import ArrayBox, Value, is_box, unwrap
from jaxlowp.transform.core.interpreter import Interpreter
from jaxlowp.transform.core.notes import Changed

_UNSCALED = Casts(np.dtype(jnp.bfloat16))  # for a quantized gradient, which no factor can reach


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Gradient(ArrayBox):
    """A gradient or a tangent, in the derivative of a matmul."""


@dataclasses.dataclass(frozen=True)
class Autocast(Interpreter):
    """Narrows the operands of products, and nothing else.

    Attributes:
        casts: How matmuls read their operands.
        always: Whether to narrow every matmul, as in the derivative of one that was narrowed.
        result: If not None, the dtype that their results are rounded to.
        backward: Whether it is inside a call of a backward pass that the function itself takes.
        by_default: The matmuls that have the highest precision only through JAX's configuration.
        forward_operands: What the matmuls of the forward pass have read, which is no gradient.
    """

    casts: Casts
    always: bool = False
    result: np.dtype | None = None
    backward: bool = False
    by_default: set[JaxprEqn] = dataclasses.field(default_factory=set, compare=False)
    forward_operands: set[Var] = dataclasses.field(default_factory=set, compare=False)

    def trace(self, call: Invocation) -> Traced:
        traced = super().trace(call)
        if not self.always and is_precise(jax.config.jax_default_matmul_precision):
            # An equation does not say where its precision came from. A second trace does.
            with jax.default_matmul_precision("default"):
                other = super().trace(call)
            pairs = zip(_products(traced.jaxpr), _products(other.jaxpr), strict=False)
            self.by_default.update(own for own, plain in pairs if not asks_for_precision(plain))
        return traced

    def leaves_alone(self, eqn: JaxprEqn) -> bool:
        if self.always:
            return False
        if full_precision_call(eqn) or is_in_linear_algebra(eqn):
            return True
        # Narrowing an outer product saves nothing, and ruins the angles of a rotary embedding.
        return is_product(eqn) and (
            contraction_size(eqn) in (0, 1)
            or (asks_for_precision(eqn) and eqn not in self.by_default)
        )

    def would_change(self, eqn: JaxprEqn) -> bool:
        if self.leaves_alone(eqn):
            return False
        inside = calls.equations(calls.inner_jaxprs(eqn), skip=self.leaves_alone)
        return _multiplies(eqn) or any(map(_multiplies, inside))

    def applies_to(self, eqn: JaxprEqn, inputs: list[Value]) -> bool:
        if not self.would_change(eqn):
            return False
        if self.is_skipped(eqn) and not calls.as_call(eqn):
            self.notes.append(Changed())  # as it was asked to
            return False
        return True

    def is_skipped(self, eqn: JaxprEqn) -> bool:
        return bool(self.selection and self.selection.skips(eqn))

    def equation(self, eqn: JaxprEqn, inputs: list[Value]) -> Sequence[Value]:
        own = self
        if self.casts.scales_gradients and scope_entry(eqn, QUANTIZED_GRADIENT):
            own = dataclasses.replace(self, casts=_UNSCALED)
        if not (self.always or self.backward) and is_transposed(eqn):
            own = dataclasses.replace(own, backward=True)
        return Interpreter.equation(own, eqn, inputs)

    def apply(self, eqn: JaxprEqn, inputs: list[Value]) -> Sequence[Value] | None:
        if not is_product(eqn):
            return None
        own = result_types(eqn)[0].dtype
        return [self.narrowed(eqn, inputs, self.result or own).astype(own)]

    def narrowed(self, eqn: JaxprEqn, inputs: list[Value], result: np.dtype) -> jax.Array:
        self.notes.append(Changed())
        gradients = self._gradients(eqn, inputs) if self.casts.scales_gradients else frozenset()
        casts = _UNSCALED if 0 in gradients and not float_operands(eqn) else self.casts
        matmul = NarrowMatmul(eqn, casts, result, gradients & frozenset(float_operands(eqn)))
        for side in float_operands(eqn):
            if self.always and isinstance(saved := inputs[side], WithNarrowCopy):
                return matmul.bind(*map(unwrap, inputs), saved.narrow, copy_of=side)
        return matmul.bind(*(self.operand(x, eqn, i) for i, x in enumerate(inputs)))

    def operand(self, x: Value, eqn: JaxprEqn, position: int) -> Value:
        if isinstance(x, WithNarrowCopy) and position in float_operands(eqn):
            return from_narrow_p.bind(x.array, x.narrow)
        return self.unbox(x, eqn)

    def _gradients(self, eqn: JaxprEqn, inputs: list[Value]) -> frozenset[int]:
        """Which operands may be gradients. To scale one that is none costs only time."""
        found = {side for side in (0, 1) if isinstance(inputs[side], Gradient)}
        variables = {side: v for side, v in enumerate(eqn.invars[:2]) if isinstance(v, Var)}
        if self.linear or (self.backward and not Site.of(eqn).recomputed):
            found |= {side for side, v in variables.items() if v not in self.forward_operands}
        elif not self.always:
            self.forward_operands.update(variables.values())
        return frozenset(found)

    def run_unchanged(self, eqn: JaxprEqn, inputs: list[Value]) -> Sequence[Value]:
        outputs = super().run_unchanged(eqn, inputs)
        if any(isinstance(x, Gradient) for x in inputs):
            return list(map(Gradient, outputs))
        if (self.always or self.linear) and not any(isinstance(x, WithNarrowCopy) for x in inputs):
            return outputs
        return with_narrow_copies(eqn, inputs, outputs, self.casts.dtype)

    def unbox(self, x: Value, eqn: JaxprEqn | None) -> Value:
        return unwrap(x)

    def for_custom_rule(self, x: Value, eqn: JaxprEqn) -> Value:
        return x if isinstance(x, Gradient) else self.unbox(x, eqn)

    def remat_policy(self, policy: Callable | None) -> Callable | None:
        def saves(primitive: Primitive, *types: ArrayType, **params: Any) -> Any:
            assert policy is not None
            if primitive is narrowed_p:
                primitive, params = params["matmul"].eqn.primitive, params["matmul"].eqn.params
            return seeing_our_matmuls(policy)(primitive, *types, **params)

        return policy and saves


def _multiplies(eqn: JaxprEqn) -> bool:
    return is_product(eqn) or calls.is_foreign_product(eqn)


def _products(jaxpr: AnyJaxpr) -> Iterator[JaxprEqn]:
    return filter(is_product, calls.equations([jaxpr]))


def narrow_products(
    fn: Callable, casts: Casts, *args: Tree, result: np.dtype | None = None
) -> Tree:
    """`fn(*args)`, with every product narrowed. The arguments may hold `Gradient`s."""
    outputs = Autocast(casts, always=True, result=result).call(fn, *args)
    return jax.tree.map(unwrap, outputs, is_leaf=is_box)


def _with_gradients_boxed(matmul: NarrowMatmul, inputs: Sequence[Value]) -> list[Value]:
    return [Gradient(x) if i in matmul.gradients else x for i, x in enumerate(inputs)]


def _jvp(inputs: Sequence[Value], tangents: Sequence[Any], *, matmul: NarrowMatmul) -> tuple:
    matmul, inputs = matmul.without_copy(inputs)
    eqn, casts, floats = matmul.eqn, matmul.casts, float_operands(matmul.eqn)
    tangents = [None if type(t) is ad.Zero else t for t in tangents[: len(inputs)]]
    # The backward pass then saves the narrow operands.
    narrow = {i: jnp.asarray(inputs[i], casts.dtype) for i in floats if i not in matmul.gradients}
    if not casts.keeps_wide:
        inputs, narrow = [narrow.get(i, x) for i, x in enumerate(inputs)], {}
    y = matmul.bind(*inputs)

    def term(side: int) -> jax.Array:
        operands = [*inputs[:side], tangents[side], *inputs[side + 1 :]]
        gradients = matmul.gradients | {side} if casts.scales_gradients else matmul.gradients
        if (other := 1 - side) in narrow and not matmul.mapped:
            copy = lax.stop_gradient(narrow[other])
            return matmul.bind(*operands, copy, gradients=gradients, copy_of=other)
        return matmul.bind(*operands, gradients=gradients)

    def packed_tangent(*both: Value) -> jax.Array | None:
        return product_tangent(both[: len(inputs)], both[len(inputs) :], **eqn.params)

    if eqn.primitive is product_p:
        given = *_with_gradients_boxed(matmul, inputs), *jax.tree.map(Gradient, tangents)
        rule = matmul.vmapped(packed_tangent, repeats=2)
        tangent = narrow_products(rule, casts, *given, result=matmul.result)
        terms = [] if tangent is None else [tangent.astype(matmul.result)]
    else:
        terms = [term(side) for side in floats if tangents[side] is not None]
    zero = ad.Zero(jax.typeof(y).to_tangent_aval())
    return y, functools.reduce(lax.add, terms) if terms else zero


def _transpose(gradient: Any, *given: Value, matmul: NarrowMatmul) -> list[jax.Array | None]:
    (position,) = (i for i, x in enumerate(given) if ad.is_undefined_primal(x))
    eqn, like = matmul.eqn, given[position].aval
    wide = operand_types(eqn)[position].dtype

    def product(*operands: jax.Array) -> jax.Array:
        if eqn.primitive.name != "dot_general" or wide.itemsize <= matmul.casts.dtype.itemsize:
            return matmul.as_written(*operands)
        # Cast there and back on an Explicit mesh, the saved operand would be gathered again.
        operands = tuple(x.astype(wide) if i == position else x for i, x in enumerate(operands))
        return bind_equation(eqn, *operands)[0].astype(matmul.result)

    def back(gradient: jax.Array, before: list, after: list) -> jax.Array:
        mapped = matmul.vmapped(product)
        return jax.linear_transpose(lambda x: mapped(*before, x, *after), like)(gradient)[0]

    boxed = _with_gradients_boxed(matmul, given)
    if (side := matmul.copy_of) is not None:
        boxed[side] = WithNarrowCopy(boxed[side], boxed.pop())
    others = boxed[:position], boxed[position + 1 :]
    boxed_gradient = Gradient(ad.instantiate_zeros(gradient))
    found = narrow_products(back, matmul.casts, boxed_gradient, *others, result=like.dtype)
    return [found if i == position else None for i in range(len(given))]


def _batch(
    inputs: Sequence[jax.Array], axes: Sequence[int | None], *, matmul: NarrowMatmul
) -> tuple:
    if matmul.copy_of is not None:
        plain = dataclasses.replace(matmul, copy_of=None)
        read = jax.vmap(lambda *x: plain.bind(*matmul.without_copy(x)[1]), tuple(axes))
        return read(*inputs), 0
    if matmul.gradients:
        return matmul.bind(*inputs, mapped=(*matmul.mapped, tuple(axes))), 0
    mapped = jax.vmap(matmul.as_written, tuple(axes))
    return narrow_products(mapped, matmul.casts, *inputs, result=matmul.result), 0


ad.primitive_jvps[narrowed_p] = _jvp
ad.primitive_transposes[narrowed_p] = _transpose
batching.primitive_batchers[narrowed_p] = _batch
