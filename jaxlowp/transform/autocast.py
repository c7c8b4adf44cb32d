"""Products and convolutions in 16 bits, with everything else as the program has it."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir

from jaxlowp._types import Array, ArrayType, DTypeLike
from jaxlowp.codec.dtypes import compute_dtype, is_float
from jaxlowp.ops.product_rules import PRODUCT, bind_product
from jaxlowp.quant.array import is_quantized
from jaxlowp.transform.interpreter import Interpreter
from jaxlowp.transform.jaxprs import PRODUCTS, bind, contains, operand_types, result_types
from jaxlowp.transform.tracing import wraps
from jaxlowp.transform.weights import Value

_LEAVE_ALONE = "jaxlowp_full_precision"


def autocast(fn: Callable, dtype: DTypeLike) -> Callable:
    """Makes the products and convolutions in `fn` read `dtype`, in the backward pass too.

    They accumulate in float32, and all else keeps the dtype that the program gave it. So
    parameters, gradients, norms and softmax stay in float32. An operand past the range of `dtype`
    becomes infinity, which a loss scaler sees; NaN and zero stay as they are.

    Args:
        fn: A function that JAX can trace. Leaves that are no arrays pass through.
        dtype: Usually float16 or bfloat16.

    Examples:
        >>> lp.autocast(jnp.dot, "bfloat16")(jnp.array([1.001]), jnp.array([3.0]))
        Array(3., dtype=float32)
    """
    rules = Autocast(compute_dtype(dtype, "dtype"))
    return wraps(fn)(lambda *args, **kwargs: rules.call(lambda a, k: fn(*a, **k), args, kwargs))


def full_precision(fn: Callable) -> Callable:
    """Marks a function for `autocast` to leave alone. It changes no value.

    Examples:
        >>> exact = lp.full_precision(jnp.dot)
        >>> lp.autocast(exact, "bfloat16")(jnp.array([1.001]), jnp.array([2.0]))
        Array(2.002, dtype=float32)
    """

    @wraps(fn)
    def marked(*args: Any, **kwargs: Any) -> Any:
        with jax.named_scope(_LEAVE_ALONE):
            return fn(*args, **kwargs)

    return marked


@dataclasses.dataclass(frozen=True)
class Autocast(Interpreter):
    dtype: np.dtype

    def concerns(self, eqn: JaxprEqn, inputs: list[Value]) -> bool:
        return _LEAVE_ALONE not in str(eqn.source_info.name_stack) and contains(eqn, _is_product)

    def apply(self, eqn: JaxprEqn, inputs: list[Value]) -> Sequence[Value]:
        if not _is_product(eqn):
            return bind(eqn, *inputs)  # a kernel or a solver, with products of its own
        return [NARROWED.bind(*inputs, eqn=eqn, dtype=self.dtype)]

    def policy(self, policy: Callable | None) -> Callable | None:
        def saves(primitive: Primitive, *types: ArrayType, **params: Any) -> Any:
            assert policy is not None
            if primitive is NARROWED:
                primitive, params = params["eqn"].primitive, params["eqn"].params
            return policy(primitive, *types, **params)

        return policy and saves


def _is_product(eqn: JaxprEqn) -> bool:
    if eqn.primitive.name not in PRODUCTS:
        return eqn.primitive is PRODUCT
    dtypes = [kind.dtype for kind in operand_types(eqn)[:2]]
    return all(is_float(dtype) and dtype.itemsize >= 2 for dtype in dtypes)


def _compute(*inputs: jax.Array, eqn: JaxprEqn, dtype: np.dtype) -> jax.Array:
    params, result = eqn.params, result_types(eqn)[0].dtype
    if eqn.primitive is PRODUCT:
        x, q = params["operands"].unflatten(inputs)
        return bind_product(x.astype(dtype), q.astype(dtype), params["product"], params["sharding"])
    a, b = (lax.convert_element_type(x, dtype) for x in inputs[:2])
    # An algorithm would round the operands to a dtype of its own.
    precision = params["precision"] if type(params["precision"]) is tuple else None
    wide = np.dtype(np.float64 if dtype == np.float64 else np.float32)
    (total,) = bind(eqn, a, b, *inputs[2:], precision=precision, preferred_element_type=wide)
    return total.astype(result)


def _as_written(eqn: JaxprEqn, *inputs: Array) -> jax.Array:
    pairs = zip(inputs, operand_types(eqn), strict=True)
    return bind(eqn, *(jnp.asarray(x, kind.dtype) for x, kind in pairs))[0]


def _floats(eqn: JaxprEqn) -> list[int]:
    """The operands in which a product is linear."""
    if eqn.primitive is not PRODUCT:
        return [0, 1]
    return [] if is_quantized(eqn.params["operands"].unflatten(eqn.invars)[0]) else [0]


def _jvp(
    inputs: Sequence[Value], tangents: Sequence[Any], *, eqn: JaxprEqn, dtype: np.dtype
) -> tuple:
    # The backward pass then saves the narrow operands.
    floats = _floats(eqn)
    inputs = [jnp.asarray(x, dtype) if i in floats else x for i, x in enumerate(inputs)]
    multiply = functools.partial(NARROWED.bind, eqn=eqn, dtype=dtype)
    terms = [
        multiply(*inputs[:i], tangents[i], *inputs[i + 1 :])
        for i in floats
        if type(tangents[i]) is not ad.Zero
    ]
    zero = ad.Zero(result_types(eqn)[0].to_tangent_aval())
    return multiply(*inputs), functools.reduce(lax.add, terms) if terms else zero


def _transpose(
    gradient: Any, *inputs: Value, eqn: JaxprEqn, dtype: np.dtype
) -> list[jax.Array | None]:
    (place,) = (i for i, x in enumerate(inputs) if ad.is_undefined_primal(x))
    like = inputs[place].aval

    def back(gradient: jax.Array, before: tuple, after: tuple) -> jax.Array:
        transposed = jax.linear_transpose(lambda x: _as_written(eqn, *before, x, *after), like)
        return transposed(gradient)[0]

    others = inputs[:place], inputs[place + 1 :]
    result = Autocast(dtype).call(back, ad.instantiate_zeros(gradient), *others)
    return [result if i == place else None for i in range(len(inputs))]


def _map(
    inputs: Sequence[jax.Array], axes: Sequence[int | None], *, eqn: JaxprEqn, dtype: np.dtype
) -> tuple:
    mapped = jax.vmap(functools.partial(_as_written, eqn), tuple(axes))
    return Autocast(dtype).call(mapped, *inputs), 0


# The product `eqn`, reading `dtype`. Casts round a plain product would not reach its gradient.
NARROWED = Primitive("jaxlowp_narrowed")
NARROWED.def_impl(_compute)
NARROWED.def_abstract_eval(lambda *_, eqn, dtype: result_types(eqn)[0])
mlir.register_lowering(NARROWED, mlir.lower_fun(_compute, multiple_results=False), cacheable=False)
ad.primitive_jvps[NARROWED] = _jvp
ad.primitive_transposes[NARROWED] = _transpose
batching.primitive_batchers[NARROWED] = _map
