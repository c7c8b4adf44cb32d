"""Reads jaxprs: a loop over their equations, and a way to run one equation."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

from jaxlowp._types import ArrayType, Tree

T = TypeVar("T")
AnyJaxpr = Jaxpr | ClosedJaxpr


@dataclasses.dataclass(frozen=True)
class Operation:
    """An equation that equals any other with the same effect, so that jit can be cached on it."""

    key: Hashable
    eqn: JaxprEqn = dataclasses.field(compare=False, repr=False)

    @classmethod
    def of(cls, eqn: JaxprEqn) -> "Operation":
        params = tuple(sorted(eqn.params.items()))
        return cls((eqn.primitive, params, *operand_types(eqn), *result_types(eqn)), eqn)


def open_jaxpr(jaxpr: AnyJaxpr) -> Jaxpr:
    return getattr(jaxpr, "jaxpr", jaxpr)


def walk(
    jaxpr: Any,
    inputs: Sequence[T],
    step: Callable[[JaxprEqn, list[T]], Sequence[T]],
    constant: Callable[[Any, Any], T] = lambda value, _: value,
) -> list[T]:
    """Evaluates a jaxpr, or a `Stretch` of one, by calling `step(eqn, inputs)` for each equation.

    `constant(value, aval)` converts each constant and literal to the kind of value that `step`
    takes.
    """
    consts, jaxpr = getattr(jaxpr, "consts", ()), open_jaxpr(jaxpr)
    values = dict(zip(jaxpr.invars, inputs, strict=True))
    for var, value in zip(jaxpr.constvars, consts, strict=True):
        values[var] = constant(value, var.aval)
    # Outside jit, a value that is kept past its last use holds memory.
    last_use = {v: eqn for eqn in jaxpr.eqns for v in eqn.invars if not isinstance(v, Literal)}
    results = {v for v in jaxpr.outvars if not isinstance(v, Literal)}

    def read(var: Var | Literal) -> T:
        return constant(var.val, var.aval) if isinstance(var, Literal) else values[var]

    for eqn in jaxpr.eqns:
        names = source_info_util.current_name_stack() + eqn.source_info.name_stack
        with source_info_util.user_context(eqn.source_info.traceback, name_stack=names):
            outputs = step(eqn, [read(v) for v in eqn.invars])
        values.update(zip(eqn.outvars, outputs, strict=True))
        for v in eqn.invars:
            if not isinstance(v, Literal) and last_use[v] is eqn and v not in results:
                values.pop(v, None)
    return [read(v) for v in jaxpr.outvars]


def bind_equation(eqn: JaxprEqn, *inputs: Any, **changes: Any) -> list[Any]:
    """Runs an equation on other inputs, and with any of its parameters changed."""
    params = eqn.primitive.get_bind_params(eqn.params | changes)
    functions, params = params if isinstance(params, tuple) else ((), params)
    result = eqn.primitive.bind(*functions, *inputs, **params)
    return list(result) if eqn.primitive.multiple_results else [result]


def with_param_of(eqn: JaxprEqn, param: str, rebuilt: Callable[[], Tree]) -> Tree:
    """Calls `rebuilt`, and copies `eqn`'s value of `param` to the same primitive in the result.

    This preserves parameters that JAX's public functions do not accept.
    """
    if not eqn.params.get(param):
        return rebuilt()

    def step(new: JaxprEqn, inputs: list[Any]) -> list[Any]:
        changes = {param: eqn.params[param]} if new.primitive is eqn.primitive else {}
        return bind_equation(new, *inputs, **changes)

    jaxpr, result = jax.make_jaxpr(rebuilt, return_shape=True)()
    return jax.tree.unflatten(jax.tree.structure(result), walk(jaxpr, [], step))


def operand_types(eqn: JaxprEqn) -> list[ArrayType]:
    return [cast(ArrayType, var.aval) for var in eqn.invars]


def result_types(eqn: JaxprEqn) -> list[ArrayType]:
    return [cast(ArrayType, var.aval) for var in eqn.outvars]


def literals(eqn: JaxprEqn) -> list[Any]:
    """The value of each operand that is a literal, and None for the others."""
    return [var.val if isinstance(var, Literal) else None for var in eqn.invars]


def operation_name(eqn: JaxprEqn) -> str:
    """The primitive's name, or for `jax.experimental.hijax`, which has only one, the class name."""
    if eqn.primitive.name == "call_hi_primitive":
        return type(eqn.params["_prim"]).__name__
    return eqn.primitive.name


def is_inexact_type(aval: Any) -> bool:
    """Whether a type is that of an array of floats or complex numbers."""
    return isinstance(aval, jax.core.ShapedArray) and jnp.issubdtype(aval.dtype, jnp.inexact)


def is_mutable(aval: Any) -> bool:
    """Whether a type is that of a `jax.Ref`."""
    return hasattr(aval, "inner_aval")
