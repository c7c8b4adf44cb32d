"""Functions with a custom derivative: the interpreter runs both the function and its rule."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import JaxprEqn

from jaxlowp._types import Leaf
from jaxlowp.transform.jaxprs import bind, body
from jaxlowp.transform.weights import Value, decode, is_weight


def call(
    eqn: JaxprEqn, inputs: list[Value], run: Callable, forward: Callable, linear: Callable
) -> list[Value]:
    """`run` interprets a jaxpr. `forward` and `linear` interpret a function, the latter a rule."""
    leaves, structure = jax.tree.flatten(inputs)
    places = _differentiable(inputs, eqn.params["num_consts"])

    def floats(values: list[Value]) -> list[Value]:
        return [decode(x, eqn) for x in values]

    def primal(*leaves: Leaf) -> list[Value]:
        return floats(run(body(eqn), jax.tree.unflatten(structure, leaves)))

    def original(inputs: list[Value], varied: dict[int, Value]) -> list[Value]:
        return bind(eqn, *(varied.get(i, x) for i, x in enumerate(inputs)))

    def push(inputs: list[Value], tangents: dict[int, Any]) -> Value:
        varied = {i: inputs[i] for i in tangents}
        return jax.jvp(functools.partial(original, inputs), [varied], [tangents])[1]

    def jvp(leaves: tuple, tangents: tuple) -> tuple:
        live = {i: tangents[n] for n, i in places.items() if type(tangents[n]) is not SymbolicZero}
        return rebuilt(*leaves), floats(linear(push, jax.tree.unflatten(structure, leaves), live))

    def fwd(*primals: Any) -> tuple:
        live = [i for n, i in places.items() if primals[n].perturbed]

        def pull(inputs: list[Value]) -> tuple:
            return jax.vjp(functools.partial(original, inputs), {i: inputs[i] for i in live})

        outputs, pullback = forward(pull, jax.tree.unflatten(structure, [p.value for p in primals]))
        return floats(outputs), pullback

    count = len(leaves)  # the rules run later, and must hold no tracer

    def bwd(pullback: Callable, gradients: list[Any]) -> tuple:
        (back,) = linear(lambda f, g: f(g), pullback, list(map(_instantiate, gradients)))
        return tuple(decode(back.get(places.get(n)), eqn) for n in range(count))

    rebuilt: Any
    if eqn.primitive.name == "custom_jvp_call":
        (rebuilt := jax.custom_jvp(primal)).defjvp(jvp, symbolic_zeros=True)
    else:
        (rebuilt := jax.custom_vjp(primal)).defvjp(fwd, bwd, symbolic_zeros=True)
    return rebuilt(*leaves)


def _differentiable(inputs: list[Value], constants: int) -> dict[int, int]:
    """From the place of each leaf that can have a gradient to that of its input."""
    places, start = {}, 0
    for i, x in enumerate(inputs):
        floats = x.floats if is_weight(x) else x  # a weight's first leaf
        is_float = floats is not None and jnp.issubdtype(jax.typeof(floats).dtype, jnp.inexact)
        if is_float and i >= constants:
            places[start] = i
        start += len(jax.tree.leaves(x))
    return places


def _instantiate(gradient: Any) -> Value:
    if type(gradient) is not SymbolicZero:
        return gradient
    if gradient.dtype == jax.dtypes.float0:
        return np.zeros(gradient.shape, gradient.dtype)
    return jax.interpreters.ad.instantiate_zeros(jax.interpreters.ad.Zero(gradient.aval))
