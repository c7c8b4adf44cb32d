"""Interprets functions with a custom derivative or vmap rule, and interprets that rule too."""

import dataclasses
import functools
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import JaxprEqn
from jax.interpreters import ad

from jaxlowp._jax import calls
from jaxlowp._jax.jaxprs import bind_equation
from jaxlowp._types import Leaf
from jaxlowp.transform.core.boxes import Value, is_box

# An `Interpreter`, which cannot be imported here as it imports this file.
AnyInterpreter: TypeAlias = Any


def with_derivative(
    interpreter: AnyInterpreter, eqn: JaxprEqn, call: calls.CustomDerivative, inputs: list[Value]
) -> list[Value]:
    inputs = [interpreter.for_custom_rule(x, eqn) for x in inputs]
    leaves, structure = jax.tree.flatten(inputs)
    positions = _differentiable(inputs, call.constants)
    linear, backward = (
        dataclasses.replace(interpreter, linear=True),
        interpreter.backward_rule(inputs),
    )
    # JAX calls the rules below later, so they must not close over a tracer.
    count, dtypes = len(leaves), {n: jax.typeof(leaves[n]).dtype for n in positions}

    def unboxed(values: list[Value]) -> list[Value]:
        return [interpreter.unbox(x, eqn) for x in values]

    def primal(*leaves: Leaf) -> list[Value]:
        return unboxed(interpreter.run(call.body, jax.tree.unflatten(structure, leaves)))

    def original(inputs: list[Value], varied: dict[int, Value]) -> list[Value]:
        return bind_equation(eqn, *(varied.get(i, x) for i, x in enumerate(inputs)))

    def push(inputs: list[Value], tangents: dict[int, Any]) -> Value:
        varied = {i: inputs[i] for i in tangents}
        return jax.jvp(functools.partial(original, inputs), [varied], [tangents])[1]

    def jvp(leaves: tuple, tangents: tuple) -> tuple:
        live = {
            i: tangents[n] for n, i in positions.items() if type(tangents[n]) is not SymbolicZero
        }
        outputs = rebuilt(*leaves)
        return outputs, unboxed(linear.call(push, jax.tree.unflatten(structure, leaves), live))

    def fwd(*primals: Any) -> tuple:
        live = [i for n, i in positions.items() if primals[n].perturbed]

        def pull(inputs: list[Value]) -> tuple:
            return jax.vjp(functools.partial(original, inputs), {i: inputs[i] for i in live})

        inputs = jax.tree.unflatten(structure, [p.value for p in primals])
        outputs, pullback = interpreter.call(pull, inputs)
        return unboxed(outputs), pullback

    def bwd(pullback: Any, gradients: list[Any]) -> tuple:
        (back,) = backward(pullback, list(map(_instantiate, gradients)))
        found = {
            n: _cast(interpreter.unbox(back[i], eqn), dtypes[n])
            for n, i in positions.items()
            if i in back
        }
        return tuple(map(found.get, range(count)))

    rebuilt: Any
    if call.has_jvp:
        (rebuilt := jax.custom_jvp(primal)).defjvp(jvp, symbolic_zeros=True)
    else:
        (rebuilt := jax.custom_vjp(primal)).defvjp(fwd, bwd, symbolic_zeros=True)
    return rebuilt(*leaves)


def with_vmap(
    interpreter: AnyInterpreter, eqn: JaxprEqn, call: calls.CustomVmap, inputs: list[Value]
) -> list[Value]:
    @jax.custom_batching.custom_vmap
    def rebuilt(*inputs: Value) -> list[Value]:
        return interpreter.run_unboxed(eqn, call.body, *inputs)

    @rebuilt.def_vmap
    def rule(size: int, batched: list[Any], *inputs: Value) -> tuple[list[Value], list[bool]]:
        def evenly(x: Value, flags: Any) -> Value:
            """Broadcasts the unbatched leaves of a box, since all of them need the new axis."""
            return jax.tree.map(lambda v, has: v if has else lax.broadcast(v, (size,)), x, flags)

        axes = [0 if any(jax.tree.leaves(flags)) else None for flags in batched]
        given = [
            x if axis is None else evenly(x, flags)
            for x, flags, axis in zip(inputs, batched, axes, strict=True)
        ]
        outputs = interpreter.call(
            jax.vmap(functools.partial(bind_equation, eqn), tuple(axes)), *given
        )
        return [interpreter.unbox(x, eqn) for x in outputs], [True] * len(outputs)

    return rebuilt(*(interpreter.for_custom_rule(x, eqn) for x in inputs))


def _differentiable(inputs: list[Value], constants: int) -> dict[int, int]:
    """Maps the index of each leaf that can have a gradient to the index of its input."""
    positions, start = {}, 0
    for i, x in enumerate(inputs):
        leaf = x.differentiable if is_box(x) else x
        is_float = leaf is not None and jnp.issubdtype(jax.typeof(leaf).dtype, jnp.inexact)
        if is_float and i >= constants:
            positions[start] = i
        start += len(jax.tree.leaves(x))
    return positions


def _cast(x: Value, dtype: np.dtype) -> Value:
    return x if jax.typeof(x).dtype == dtype else lax.convert_element_type(x, dtype)


def _instantiate(gradient: Any) -> Value:
    if type(gradient) is not SymbolicZero:
        return gradient
    if gradient.dtype == jax.dtypes.float0:
        return np.zeros(gradient.shape, gradient.dtype)
    return ad.instantiate_zeros(ad.Zero(gradient.aval))
