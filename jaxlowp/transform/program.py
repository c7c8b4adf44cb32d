"""A traced function as a flat program, with the products that its weights enter."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jaxlowp._types import Array, ArrayType, Tree
from jaxlowp.transform import jaxprs
from jaxlowp.transform.moves import as_moves, move_array
from jaxlowp.transform.plan import Plan, Step, Stop, segments

_CALLS = jaxprs.CALLS | jaxprs.REMATS | jaxprs.CUSTOM_DERIVATIVES


class Product(NamedTuple):
    """A product, ragged product or convolution with part of a weight as one operand.

    Attributes:
        step: Its place in the program.
        side: Which operand the weight is.
        leaf: The weight's key.
        coordinates: For each axis of the weight, where along it each element of the operand lies.
        eqn: The operation.
    """

    step: int
    side: int
    leaf: int
    coordinates: list[np.ndarray]
    eqn: JaxprEqn


class Program:
    """`fn(weights, rest)` as a flat list of steps, with the calls that weights enter unrolled."""

    def __init__(self, fn: Callable, weights: dict[int, jax.Array], rest: Tree) -> None:
        self.steps: list[Step] = []
        self.products: list[Product] = []
        count = len(jax.tree.leaves((weights, rest)))
        self._numbers = itertools.count(count)
        self._constants: dict[int, Array] = {}
        self._appliers: dict[int, Callable] = {}
        # For each value that only rearranges a weight: which weight, and its coordinates.
        self._views = {
            n: (i, _coordinates(weights[i].shape)) for n, i in enumerate(sorted(weights))
        }
        self._results = self._inline(jax.make_jaxpr(fn)(weights, rest), range(count))

    def _constant(self, value: Array) -> int:
        self._constants[number := next(self._numbers)] = value
        return number

    def _emit(self, apply: Callable, inputs: Sequence[int], count: int = 1) -> tuple[int, ...]:
        outputs = tuple(itertools.islice(self._numbers, count))
        self.steps.append(Step(apply, tuple(inputs), outputs))
        return outputs

    def _inline(self, closed: jaxprs.Program, inputs: Sequence[int]) -> list[int]:
        def constant(value: Array, kind: ArrayType) -> int:
            return self._constant(
                value if isinstance(value, jax.Array) else np.asarray(value, kind.dtype)
            )

        return jaxprs.walk(closed, inputs, self._equation, constant)

    def _equation(self, eqn: JaxprEqn, inputs: list[int]) -> Sequence[int]:
        name, followed = eqn.primitive.name, any(i in self._views for i in inputs)
        if followed and name in _CALLS:
            return self._inline(jaxprs.body(eqn), inputs)
        if followed and name == "scan" and eqn.params["length"]:
            return self._unroll(eqn, inputs)
        if name == "optimization_barrier":
            return inputs
        apply = self._appliers.setdefault(id(eqn), functools.partial(jaxprs.bind, eqn))
        is_scalar = all(getattr(v.aval, "shape", None) == () for v in eqn.outvars)
        if is_scalar and not eqn.effects and all(i in self._constants for i in inputs):
            # These are loop counters and the like, which may select a layer.
            return [self._constant(x) for x in apply(*(self._constants[i] for i in inputs))]

        outputs = self._emit(apply, inputs, len(eqn.outvars))
        if name in jaxprs.PRODUCTS:
            self.products += [
                Product(len(self.steps) - 1, side, *self._views[i], eqn)
                for side, i in enumerate(inputs)
                if i in self._views
            ]
        elif followed and all(i in self._constants for i in inputs[1:]):
            leaf, coordinates = self._views[inputs[0]]
            plans = as_moves(eqn, [self._constants[i] for i in inputs[1:]]) or []
            for output, moves in zip(outputs, plans, strict=False):
                self._views[output] = leaf, [move_array(x, moves) for x in coordinates]
        return outputs

    def _unroll(self, eqn: JaxprEqn, inputs: list[int]) -> list[int]:
        shared, carry, stacked = jaxprs.scan_inputs(eqn, inputs)
        body, carried = jaxprs.body(eqn), len(carry)
        direction, results = -1 if eqn.params["reverse"] else 1, []
        for i in range(eqn.params["length"])[::direction]:
            outputs = self._inline(body, shared + carry + [self._layer(x, i) for x in stacked])
            carry = outputs[:carried]
            results.append(outputs[carried:])
        return carry + [self._emit(_stack, ys)[0] for ys in zip(*results[::direction], strict=True)]

    def _layer(self, stacked: int, i: int) -> int:
        if stacked in self._constants:
            return self._constant(self._constants[stacked][i])
        (layer,) = self._emit(_index, [stacked, self._constant(np.array(i, np.int32))])
        if stacked in self._views:
            leaf, coordinates = self._views[stacked]
            self._views[layer] = leaf, [x[i] for x in coordinates]
        return layer

    def plan(self, products: Sequence[Product], finishes: bool) -> Plan:
        """Cuts the program at each product, and if it `finishes`, at its end. Drops all else."""
        stops = []
        for product in products:
            others = list(self.steps[product.step].inputs)
            stops.append(Stop(product.step, others.pop(product.side), others))
        stops += [Stop(len(self.steps), None, self._results)] * finishes
        return Plan(segments(self.steps, stops), self._constants)


def _index(x: jax.Array, i: jax.Array) -> list[jax.Array]:
    return [lax.dynamic_index_in_dim(x, i, keepdims=False)]


def _stack(*parts: jax.Array) -> list[jax.Array]:
    return [jnp.stack(parts)]


def _coordinates(shape: tuple[int, ...]) -> list[np.ndarray]:
    """As views, they take no memory until a reshape has to copy them."""
    return [np.broadcast_to(x, shape) for x in np.indices(shape, np.int32, sparse=True)]
