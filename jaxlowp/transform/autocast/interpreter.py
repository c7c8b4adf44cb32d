"""The rules of `autocast`: which matmuls read 16 bits, and the primitive that casts for them."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir

from jaxlowp._jax import calls
from jaxlowp._jax.compat import INLINE
from jaxlowp._jax.jaxprs import (
    AnyJaxpr,
    bind_equation,
    operand_types,
    result_types,
)
from jaxlowp._jax.names import PRODUCTS
from jaxlowp._types import Array, ArrayType, Tree
from jaxlowp.codec.dtypes import is_float
from jaxlowp.ops.products.primitive import ProductInputs, bind_product, product_p, product_tangent
from jaxlowp.program.origins import is_in_linear_algebra
from jaxlowp.program.selection import full_precision_call
from jaxlowp.program.tracing import Invocation, Traced
from jaxlowp.quant.array import is_quantized
from jaxlowp.transform.autocast.gathered import Gathered, from_narrow_p, with_narrow_copies
from jaxlowp.transform.core.boxes import Value, unwrap
from jaxlowp.transform.core.interpreter import Interpreter
from jaxlowp.transform.core.notes import Changed

_HIGHEST = {"highest", "float32", "f32_f32_f32", "f64_f64_f64"}
_HIGHEST |= {"bf16_bf16_f32_x6", "bf16_bf16_f32_x9"}  # These are as exact as float32.


@dataclasses.dataclass(frozen=True)
class Autocast(Interpreter):
    """Narrows the operands of products, and nothing else.

    Attributes:
        dtype: The dtype that matmuls read.
        always: Whether to narrow every matmul, as in the derivative of one that was narrowed.
        result: If not None, the dtype that their results are rounded to.
        by_default: The matmuls that have the highest precision only through JAX's configuration.
    """

    dtype: np.dtype
    always: bool = False
    result: np.dtype | None = None
    by_default: set[JaxprEqn] = dataclasses.field(default_factory=set, compare=False)

    def trace(self, call: Invocation) -> Traced:
        traced = super().trace(call)
        if not self.always and _is_highest(jax.config.jax_default_matmul_precision):
            # An equation does not say where its precision came from. A second trace does.
            with jax.default_matmul_precision("default"):
                other = super().trace(call)
            pairs = zip(_products(traced.jaxpr), _products(other.jaxpr), strict=False)
            self.by_default.update(own for own, plain in pairs if not _asks_for_highest(plain))
        return traced

    def leaves_alone(self, eqn: JaxprEqn) -> bool:
        if self.always:
            return False
        if full_precision_call(eqn) or is_in_linear_algebra(eqn):
            return True
        # Narrowing an outer product saves nothing, and ruins the angles of a rotary embedding.
        return is_product(eqn) and (
            _contraction_size(eqn) in (0, 1)
            or (_asks_for_highest(eqn) and eqn not in self.by_default)
        )

    def would_change(self, eqn: JaxprEqn) -> bool:
        if self.leaves_alone(eqn):
            return False
        inside = calls.equations(calls.inner_jaxprs(eqn), skip=self.leaves_alone)
        return _multiplies(eqn) or any(map(_multiplies, inside))

    def applies_to(self, eqn: JaxprEqn, inputs: list[Value]) -> bool:
        return self.would_change(eqn)

    def apply(self, eqn: JaxprEqn, inputs: list[Value]) -> Sequence[Value] | None:
        if not is_product(eqn):
            return None
        own = result_types(eqn)[0].dtype
        return [self.narrowed(eqn, inputs, self.result or own).astype(own)]

    def narrowed(self, eqn: JaxprEqn, inputs: list[Value], result: np.dtype) -> jax.Array:
        def operand(position: int, x: Value) -> Value:
            if isinstance(x, Gathered) and position in _float_operands(eqn):
                return from_narrow_p.bind(x.array, x.narrow)
            return unwrap(x)

        self.notes.append(Changed())
        operands = map(operand, range(len(inputs)), inputs)
        return narrowed_p.bind(*operands, eqn=eqn, dtype=self.dtype, result=result)

    def run_unchanged(self, eqn: JaxprEqn, inputs: list[Value]) -> Sequence[Value]:
        outputs = super().run_unchanged(eqn, inputs)
        if self.always or self.linear:
            return outputs
        return with_narrow_copies(eqn, inputs, outputs, self.dtype)

    def unbox(self, x: Value, eqn: JaxprEqn | None) -> Value:
        return unwrap(x)

    def for_custom_rule(self, x: Value, eqn: JaxprEqn) -> Value:
        return x.array if isinstance(x, Gathered) else x

    def remat_policy(self, policy: Callable | None) -> Callable | None:
        def saves(primitive: Primitive, *types: ArrayType, **params: Any) -> Any:
            assert policy is not None
            if primitive is narrowed_p:
                primitive, params = params["eqn"].primitive, params["eqn"].params
            return policy(primitive, *types, **params)

        return policy and saves


def narrow_products(
    fn: Callable, dtype: np.dtype, *args: Tree, result: np.dtype | None = None
) -> Tree:
    """`fn(*args)`, with every product narrowed."""
    return Autocast(dtype, always=True, result=result).call(fn, *args)


def is_product(eqn: JaxprEqn) -> bool:
    """Whether it is a product or a convolution that has floats to narrow."""
    if eqn.primitive.name not in PRODUCTS:
        return eqn.primitive is product_p
    dtypes = [aval.dtype for aval in operand_types(eqn)[:2]]
    return all(is_float(dtype) and dtype.itemsize >= 2 for dtype in dtypes)


def _multiplies(eqn: JaxprEqn) -> bool:
    return is_product(eqn) or calls.is_foreign_product(eqn)


def _products(jaxpr: AnyJaxpr) -> Iterator[JaxprEqn]:
    return filter(is_product, calls.equations([jaxpr]))


def _contraction_size(eqn: JaxprEqn) -> int:
    params, types = eqn.params, operand_types(eqn)
    match eqn.primitive.name:
        case "dot_general":
            right, axes = types[1], params["dimension_numbers"][0][1]
        case "ragged_dot_general":
            right, axes = (
                types[1],
                params["ragged_dot_dimension_numbers"].dot_dimension_numbers[0][1],
            )
        case "conv_general_dilated":
            right, axes = types[1], params["dimension_numbers"].rhs_spec[1:]
        case _:
            right, axes = (
                params["structure"].unflatten(types).q,
                params["config"].axes.contracting[1],
            )
    return math.prod(right.shape[axis] for axis in axes)


def _asks_for_highest(eqn: JaxprEqn) -> bool:
    own = eqn.params["config"].precision if eqn.primitive is product_p else eqn.params["precision"]
    return any(map(_is_highest, own if type(own) is tuple else [own]))


def _is_highest(precision: Any) -> bool:
    return str(getattr(precision, "name", precision)).lower() in _HIGHEST


_bind_product = jax.jit(bind_product, static_argnames=("config", "sharding"), inline=INLINE)


def expand_narrowed(
    *inputs: jax.Array, eqn: JaxprEqn, dtype: np.dtype, result: np.dtype
) -> jax.Array:
    """What the primitive computes: a plain matmul, with casts before and after it."""
    params = eqn.params
    if eqn.primitive is product_p:
        x, q, *_ = params["structure"].unflatten(inputs)
        operands = ProductInputs(x.astype(dtype), q.astype(dtype))
        return _bind_product(operands, params["config"], params["sharding"]).astype(result)
    a, b = (lax.convert_element_type(x, dtype) for x in inputs[:2])
    # An algorithm would round the operands to a dtype of its own.
    precision = params["precision"] if type(params["precision"]) is tuple else None
    wide = np.dtype(np.float64 if dtype == np.float64 else np.float32)
    (total,) = bind_equation(
        eqn, a, b, *inputs[2:], precision=precision, preferred_element_type=wide
    )
    return total.astype(result)


def _run_unchanged(eqn: JaxprEqn, result: np.dtype, *inputs: Array) -> jax.Array:
    pairs = zip(inputs, operand_types(eqn), strict=True)
    return bind_equation(eqn, *(jnp.asarray(x, aval.dtype) for x, aval in pairs))[0].astype(result)


def _float_operands(eqn: JaxprEqn) -> list[int]:
    if eqn.primitive is not product_p:
        return [0, 1]
    return [] if is_quantized(eqn.params["structure"].unflatten(eqn.invars).x) else [0]


def _jvp(inputs: Sequence[Value], tangents: Sequence[Any], **params: Any) -> tuple:
    eqn, dtype, result = params["eqn"], params["dtype"], params["result"]
    # The backward pass then saves the narrow operands.
    floats = _float_operands(eqn)
    inputs = [jnp.asarray(x, dtype) if i in floats else x for i, x in enumerate(inputs)]
    tangents = [None if type(t) is ad.Zero else t for t in tangents]
    multiply = functools.partial(narrowed_p.bind, **params)
    if eqn.primitive is product_p:
        rule = functools.partial(product_tangent, **eqn.params)
        tangent = narrow_products(rule, dtype, inputs, tangents, result=result)
        terms = [] if tangent is None else [tangent.astype(result)]
    else:
        live = [i for i in floats if tangents[i] is not None]
        terms = [multiply(*inputs[:i], tangents[i], *inputs[i + 1 :]) for i in live]
    zero = ad.Zero(_result_type(**params).to_tangent_aval())
    return multiply(*inputs), functools.reduce(lax.add, terms) if terms else zero


def _transpose(
    gradient: Any, *inputs: Value, eqn: JaxprEqn, dtype: np.dtype, result: np.dtype
) -> list[jax.Array | None]:
    (position,) = (i for i, x in enumerate(inputs) if ad.is_undefined_primal(x))
    like = inputs[position].aval

    dtypes = [aval.dtype for aval in operand_types(eqn)]

    def back(gradient: jax.Array, before: tuple, after: tuple) -> jax.Array:
        def product(x: jax.Array) -> jax.Array:
            if eqn.primitive.name != "dot_general" or dtypes[position].itemsize <= dtype.itemsize:
                return _run_unchanged(eqn, result, *before, x, *after)
            # Cast there and back on an Explicit mesh, the saved operand would be gathered again.
            return bind_equation(eqn, *before, x.astype(dtypes[position]), *after)[0].astype(result)

        return jax.linear_transpose(product, like)(gradient)[0]

    others = inputs[:position], inputs[position + 1 :]
    found = narrow_products(back, dtype, ad.instantiate_zeros(gradient), *others, result=like.dtype)
    return [found if i == position else None for i in range(len(inputs))]


def _batch(
    inputs: Sequence[jax.Array],
    axes: Sequence[int | None],
    *,
    eqn: JaxprEqn,
    dtype: np.dtype,
    result: np.dtype,
) -> tuple:
    mapped = jax.vmap(functools.partial(_run_unchanged, eqn, result), tuple(axes))
    return narrow_products(mapped, dtype, *inputs, result=result), 0


def _result_type(*_: ArrayType, eqn: JaxprEqn, dtype: np.dtype, result: np.dtype) -> ArrayType:
    return result_types(eqn)[0].update(dtype=result)


# The product `eqn`, reading `dtype`. A primitive, so that the backward products are cast too.
narrowed_p = Primitive("jaxlowp_narrowed")
narrowed_p.def_impl(expand_narrowed)
narrowed_p.def_abstract_eval(_result_type)
mlir.register_lowering(
    narrowed_p, mlir.lower_fun(expand_narrowed, multiple_results=False), cacheable=False
)
ad.primitive_jvps[narrowed_p] = _jvp
ad.primitive_transposes[narrowed_p] = _transpose
batching.primitive_batchers[narrowed_p] = _batch
