"""Reading a jaxpr: the one loop over its equations, and how to run one as it stands."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

from jaxlowp._types import ArrayType

T = TypeVar("T")
Program = Jaxpr | ClosedJaxpr

CALLS = {"jit", "pjit", "closed_call", "core_call"}
PRODUCTS = {"dot_general", "ragged_dot_general", "conv_general_dilated"}
REMATS = {"remat2", "checkpoint"}
CUSTOM_DERIVATIVES = {"custom_jvp_call", "custom_vjp_call"}


def opened(program: Program) -> Jaxpr:
    return getattr(program, "jaxpr", program)


def walk(
    program: Program,
    inputs: Sequence[T],
    step: Callable[[JaxprEqn, list[T]], Sequence[T]],
    constant: Callable[[Any, Any], T] = lambda value, _: value,
) -> list[T]:
    """Gives each equation to `step`. `constant(value, type)` makes a value of a constant."""
    jaxpr = opened(program)
    values = dict(zip(jaxpr.invars, inputs, strict=True))
    for var, value in zip(jaxpr.constvars, getattr(program, "consts", ()), strict=True):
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


def bind(eqn: JaxprEqn, *inputs: Any, **changes: Any) -> list[Any]:
    params = eqn.primitive.get_bind_params(eqn.params | changes)
    functions, params = params if isinstance(params, tuple) else ((), params)
    result = eqn.primitive.bind(*functions, *inputs, **params)
    return list(result) if eqn.primitive.multiple_results else [result]


def body(eqn: JaxprEqn) -> Program:
    """What a call, a scan or a `shard_map` runs."""
    return eqn.params["jaxpr" if "jaxpr" in eqn.params else "call_jaxpr"]


def contains(eqn: JaxprEqn, test: Callable[[JaxprEqn], bool]) -> bool:
    """Whether `test` holds for an equation, or for any inside it."""
    params = [*eqn.params.values(), *eqn.params.get("branches", ())]
    inner = (opened(p) for p in params if isinstance(p, Jaxpr | ClosedJaxpr))
    return test(eqn) or any(contains(e, test) for jaxpr in inner for e in jaxpr.eqns)


def scan_inputs(eqn: JaxprEqn, inputs: list[T]) -> tuple[list[T], ...]:
    """Those that all steps share, those that are carried, and those that are stacked."""

    # The parameters that say this differ between JAX versions; the ranks do not.
    def unstacked(outside: Any, inside: Any) -> int:
        return sum(a.aval.ndim == b.aval.ndim for a, b in zip(outside, inside, strict=True))

    inner = opened(body(eqn))
    carried, whole = unstacked(eqn.outvars, inner.outvars), unstacked(eqn.invars, inner.invars)
    return inputs[: whole - carried], inputs[whole - carried : whole], inputs[whole:]


def operand_types(eqn: JaxprEqn) -> list[ArrayType]:
    return [cast(ArrayType, var.aval) for var in eqn.invars]


def result_types(eqn: JaxprEqn) -> list[ArrayType]:
    return [cast(ArrayType, var.aval) for var in eqn.outvars]


def describe(eqn: JaxprEqn) -> str:
    """The operation, and the line of the user's code that made it."""
    return f"{eqn.primitive.name} at {source_info_util.summarize(eqn.source_info)}"


def forwarded(program: Program) -> list[int | None]:
    """For each result, the place of the input that it is, also through calls and scans."""

    def step(eqn: JaxprEqn, inputs: list[int | None]) -> list[int | None]:
        if eqn.primitive.name in (CALLS | REMATS):
            return walk(body(eqn), inputs, step, lambda *_: None)
        if eqn.primitive.name != "scan":
            return [None] * len(eqn.outvars)
        shared, carry, _ = scan_inputs(eqn, inputs)
        places, skipped = forwarded(body(eqn)), len(shared + carry)
        carry = [x if places[i] == len(shared) + i else None for i, x in enumerate(carry)]
        return carry + [
            inputs[i] if i is not None and i >= skipped else None for i in places[len(carry) :]
        ]

    return walk(program, range(len(opened(program).invars)), step, lambda *_: None)
