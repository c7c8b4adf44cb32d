"""Follows weights through a traced function, and runs it from one of their products to the next.

This is the only module that reads jaxprs.
"""

import collections
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Literal

_CALLS = {
    "jit",
    "pjit",
    "closed_call",
    "remat2",
    "checkpoint",
    "custom_jvp_call",
    "custom_vjp_call",
}
_IDENTITIES = {
    "copy",
    "name",
    "stop_gradient",
    "sharding_constraint",
    "reshard",
    "reduce_precision",
}


class Step(NamedTuple):
    """One operation of a flat program, on numbered values."""

    apply: Callable[..., Sequence[Any]]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


class Product(NamedTuple):
    """A `dot_general` with part of a weight as one operand.

    Attributes:
        step: Its place in the program.
        side: Which operand the weight is.
        leaf: The weight's key.
        coordinates: For each axis of the weight, where along it each element of the operand lies.
        dimensions: The product's dimension numbers.
    """

    step: int
    side: int
    leaf: int
    coordinates: list[np.ndarray]
    dimensions: Any


class Program:
    """`fn(weights, rest)` as a flat list of steps, with the calls that weights enter unrolled."""

    def __init__(self, fn: Callable, weights: dict[int, jax.Array], rest: Any) -> None:
        self.steps: list[Step] = []
        self.products: list[Product] = []
        count = len(jax.tree.leaves((weights, rest)))
        self._numbers = itertools.count(count)
        self._constants: dict[int, Any] = {}
        self._appliers: dict[int, Callable] = {}
        # For each value that only rearranges a weight: which weight, and its coordinates.
        self._views = {
            n: (i, _coordinates(weights[i].shape)) for n, i in enumerate(sorted(weights))
        }
        self._inline(jax.make_jaxpr(fn)(weights, rest), range(count))

    def _constant(self, value: Any) -> int:
        self._constants[number := next(self._numbers)] = value
        return number

    def _emit(self, apply: Callable, inputs: Sequence[int], count: int = 1) -> tuple[int, ...]:
        outputs = tuple(itertools.islice(self._numbers, count))
        self.steps.append(Step(apply, tuple(inputs), outputs))
        return outputs

    def _inline(self, closed: Any, inputs: Sequence[int]) -> list[int]:
        jaxpr = getattr(closed, "jaxpr", closed)
        names = dict(zip(jaxpr.invars, inputs, strict=True))
        consts = map(self._constant, getattr(closed, "consts", ()))
        names.update(zip(jaxpr.constvars, consts, strict=True))

        def number(v: Any) -> int:
            aval = v.aval
            if isinstance(v, Literal):
                return self._constant(np.asarray(v.val, aval.dtype))
            return names[v]

        for eqn in jaxpr.eqns:
            outputs = self._equation(eqn, [number(v) for v in eqn.invars])
            names.update(zip(eqn.outvars, outputs, strict=True))
        return [number(v) for v in jaxpr.outvars]

    def _equation(self, eqn: Any, inputs: list[int]) -> Sequence[int]:
        name, followed = eqn.primitive.name, any(i in self._views for i in inputs)
        if followed and name in _CALLS:
            return self._inline(eqn.params.get("jaxpr") or eqn.params["call_jaxpr"], inputs)
        if followed and name == "scan" and eqn.params["length"]:
            return self._unroll(eqn, inputs)
        if name == "optimization_barrier":
            return inputs
        apply = self._appliers.setdefault(id(eqn), functools.partial(_bind, eqn))
        is_scalar = all(getattr(v.aval, "shape", None) == () for v in eqn.outvars)
        if is_scalar and not eqn.effects and all(i in self._constants for i in inputs):
            # These are loop counters and the like, which may select a layer.
            return [self._constant(x) for x in apply(*(self._constants[i] for i in inputs))]

        outputs = self._emit(apply, inputs, len(eqn.outvars))
        if name == "dot_general":
            dimensions = eqn.params["dimension_numbers"]
            self.products += [
                Product(len(self.steps) - 1, side, *self._views[i], dimensions)
                for side, i in enumerate(inputs)
                if i in self._views
            ]
        elif followed and all(i in self._constants for i in inputs[1:]):
            (leaf, coordinates), rest = (
                self._views[inputs[0]],
                [self._constants[i] for i in inputs[1:]],
            )
            moved = [_rearrange(eqn, x, rest) for x in coordinates]
            for output, *parts in zip(outputs, *moved, strict=False):
                self._views[output] = leaf, parts
        return outputs

    def _unroll(self, eqn: Any, inputs: list[int]) -> list[int]:
        body = eqn.params["jaxpr"]
        inner = getattr(body, "jaxpr", body)

        # The parameters that say this differ between JAX versions; the ranks do not.
        def unstacked(outside: Any, inside: Any) -> int:
            return sum(a.aval.ndim == b.aval.ndim for a, b in zip(outside, inside, strict=True))

        carried, whole = unstacked(eqn.outvars, inner.outvars), unstacked(eqn.invars, inner.invars)
        shared, carry = inputs[: whole - carried], inputs[whole - carried : whole]
        direction, results = -1 if eqn.params["reverse"] else 1, []
        for i in range(eqn.params["length"])[::direction]:
            outputs = self._inline(
                body, shared + carry + [self._layer(x, i) for x in inputs[whole:]]
            )
            carry = outputs[:carried]
            results.append(outputs[carried:])
        return carry + [self._emit(_stack, ys)[0] for ys in zip(*results[::direction], strict=True)]

    def _layer(self, stacked: int, i: int) -> int:
        if stacked in self._constants:
            return self._constant(self._constants[stacked][i])
        (layer,) = self._emit(_index, [stacked, self._constant(np.int32(i))])
        if stacked in self._views:
            leaf, coordinates = self._views[stacked]
            self._views[layer] = leaf, [x[i] for x in coordinates]
        return layer

    def plan(self, stops: Sequence[Product]) -> "Plan":
        """Cuts the program at each of the products, and drops what none of them needs."""
        jit = functools.cache(lambda *code: jax.jit(functools.partial(_execute, *code)))
        live: set[int] = set()
        segments = []
        starts = [0, *(stop.step for stop in stops)]
        for stop, start in reversed(list(zip(stops, starts, strict=False))):
            operands = self.steps[stop.step].inputs
            weight, other = operands[stop.side], operands[1 - stop.side]
            kept = live = live | {other}
            steps: list[Step] = []
            for step in reversed(self.steps[start : stop.step]):
                if not live.isdisjoint(step.outputs):
                    live = live - set(step.outputs) | set(step.inputs)
                    steps.insert(0, step)
            segments.append(Segment(*_compile(steps, kept, jit), kept, weight, other))
        return Plan(segments[::-1], self._constants)


class Segment(NamedTuple):
    """The steps up to a product, the values that stay live after them, and its two operands."""

    fn: Callable
    inputs: list[int]
    outputs: list[int]
    kept: set[int]
    weight: int
    other: int


class Plan(NamedTuple):
    segments: list[Segment]
    constants: dict[int, Any]


class Run:
    """One execution of a plan, which pauses before each product."""

    def __init__(self, plan: Plan, arguments: Any) -> None:
        self._segments = iter(plan.segments)
        self._values = collections.ChainMap(
            dict(enumerate(jax.tree.leaves(arguments))), plan.constants
        )

    def advance(self) -> jax.Array:
        """Runs up to the next product, and returns the operand that is not the weight."""
        self._at = at = next(self._segments)
        own = self._values.maps[0]
        own.update(zip(at.outputs, at.fn(*(self._values[i] for i in at.inputs)), strict=True))
        self._values.maps[0] = {i: x for i, x in own.items() if i in at.kept}
        return self._values[at.other]

    def replace_weight(self, operand: jax.Array) -> None:
        if (weight := self._at.weight) in self._at.kept:
            self._values[weight] = operand.astype(self._values[weight].dtype)


def _bind(eqn: Any, *inputs: Any) -> Sequence[Any]:
    params = eqn.primitive.get_bind_params(eqn.params)
    functions, params = params if isinstance(params, tuple) else ((), params)
    result = eqn.primitive.bind(*functions, *inputs, **params)
    return result if eqn.primitive.multiple_results else [result]


def _index(x: jax.Array, i: jax.Array) -> list[jax.Array]:
    return [lax.dynamic_index_in_dim(x, i, keepdims=False)]


def _stack(*parts: jax.Array) -> list[jax.Array]:
    return [jnp.stack(parts)]


def _compile(steps: list[Step], kept: set[int], jit: Callable) -> tuple[Callable, list, list]:
    """Renumbers the values, so that the layers of a scan share one compilation."""
    made = dict.fromkeys(i for step in steps for i in step.outputs)
    inputs = list(dict.fromkeys(i for step in steps for i in step.inputs if i not in made))
    outputs = [i for i in made if i in kept]
    local = {number: place for place, number in enumerate([*inputs, *made])}
    code = tuple((step.apply, tuple(local[i] for i in step.inputs)) for step in steps)
    return jit(code, tuple(local[i] for i in outputs)), inputs, outputs


def _execute(code: tuple, outputs: tuple[int, ...], *inputs: Any) -> list[Any]:
    values = list(inputs)
    for apply, operands in code:
        values += apply(*(values[i] for i in operands))
    return [values[i] for i in outputs]


def _coordinates(shape: tuple[int, ...]) -> list[np.ndarray]:
    """As views, they take no memory until a reshape has to copy them."""
    return [np.broadcast_to(x, shape) for x in np.indices(shape, np.int32, sparse=True)]


def _rearrange(eqn: Any, x: np.ndarray, rest: list[Any]) -> Sequence[np.ndarray]:
    """What an equation makes of `x` if it only moves elements, and otherwise nothing."""
    params = eqn.params
    shape: Any = getattr(eqn.outvars[0].aval, "shape", None) if eqn.outvars else None
    match eqn.primitive.name:
        case name if name in _IDENTITIES or name == "device_put":
            return [x]
        case "convert_element_type" if jnp.issubdtype(params["new_dtype"], jnp.floating):
            return [x]
        case "transpose":
            return [x.transpose(params["permutation"])]
        case "reshape" | "squeeze":
            order = params["dimensions"] if eqn.primitive.name == "reshape" else None
            return [(x if order is None else x.transpose(order)).reshape(shape)]
        case "broadcast_in_dim":
            new = tuple(a for a in range(len(shape)) if a not in params["broadcast_dimensions"])
            return [np.broadcast_to(np.expand_dims(x, new), shape)]
        case "slice":
            strides = params["strides"] or [1] * x.ndim
            return [x[tuple(map(slice, params["start_indices"], params["limit_indices"], strides))]]
        case "dynamic_slice":
            starts = np.clip(np.array(rest, int), 0, np.subtract(x.shape, shape))
            return [
                x[tuple(slice(start, start + n) for start, n in zip(starts, shape, strict=True))]
            ]
        case "split":
            return np.split(x, np.cumsum(params["sizes"])[:-1], params["axis"])
        case "unstack":
            return list(np.moveaxis(x, params["axis"], 0))
    return []
