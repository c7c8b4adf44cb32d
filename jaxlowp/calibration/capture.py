"""Flattens a function into steps, and finds the matmuls of its weights."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Primitive

from jaxlowp._jax import calls
from jaxlowp._jax.jaxprs import bind_equation, is_mutable, operand_types, result_types, walk
from jaxlowp._types import Array, ArrayType, Tree
from jaxlowp.calibration.segments import Pause, Plan, Step, segments
from jaxlowp.quant.contraction import Contraction
from jaxlowp.transform.core.boxes import Value
from jaxlowp.transform.weights.box import Weight, is_weight
from jaxlowp.transform.weights.follow import WeightFollower


class CapturedProduct(NamedTuple):
    """A product, ragged product or convolution with part of a weight as one operand.

    Attributes:
        step: Its place among the steps.
        side: Which operand the weight is.
        leaf: The weight's key.
        coordinates: For each axis of the weight, the index along it of each element of the operand.
        eqn: The operation.
    """

    step: int
    side: int
    leaf: int
    coordinates: list[np.ndarray]
    eqn: JaxprEqn


class FlatProgram:
    """`fn(weights, rest)` as steps on numbered values. Loops over weights are unrolled."""

    def __init__(self, fn: Callable, weights: dict[int, jax.Array], rest: Tree) -> None:
        self.steps: list[Step] = []
        self.products: list[CapturedProduct] = []
        self._constants: dict[int, Array] = {}
        self._functions: dict[Any, Callable] = {}
        jaxpr, leaves = jax.make_jaxpr(fn)(weights, rest), jax.tree.leaves((weights, rest))

        def flattened(*leaves: jax.Array) -> list[jax.Array]:
            followed = [_located(key, x) for key, x in zip(sorted(weights), leaves, strict=False)]
            return Capture().run_unboxed(None, jaxpr, *followed, *leaves[len(followed) :])

        self._numbers = itertools.count(len(leaves))
        flat = jax.make_jaxpr(flattened)(*leaves)
        self._results = walk(flat, range(len(leaves)), self._add_step, self._add_constant)

    def _add_constant(self, value: Array, aval: ArrayType) -> int:
        number = next(self._numbers)
        is_array = isinstance(value, jax.Array)
        self._constants[number] = value if is_array else np.asarray(value, aval.dtype)
        return number

    def _add_step(self, eqn: JaxprEqn, inputs: list[int]) -> Sequence[int]:
        # The same function for the same operation lets the layers of a scan share a compilation.
        if eqn.primitive is _step_p:
            key, fn = eqn.params["eqn"], functools.partial(_run, eqn.params["eqn"])
            for side, (leaf, *coordinates) in eqn.params["weights"].by_side.items():
                position = len(self.steps), side, int(leaf.flat[0])
                self.products.append(CapturedProduct(*position, coordinates, key))
        else:
            key, fn = (eqn.primitive, *eqn.params.items()), functools.partial(bind_equation, eqn)
        outputs = tuple(itertools.islice(self._numbers, len(eqn.outvars)))
        self.steps.append(Step(self._functions.setdefault(key, fn), tuple(inputs), outputs))
        return outputs

    def plan(self, products: Sequence[CapturedProduct], run_to_end: bool) -> Plan:
        """Cuts the program before each product, and drops the steps that no pause needs."""
        pauses = []
        for product in products:
            others = list(self.steps[product.step].inputs)
            pauses.append(Pause(product.step, others.pop(product.side), others))
        if run_to_end:
            pauses.append(Pause(len(self.steps), None, self._results))
        return Plan(segments(self.steps, pauses), self._constants)


@dataclasses.dataclass(eq=False)
class _Cell:
    """Stands for a mutable array, so that each step is a pure function of its inputs."""

    value: Value


@dataclasses.dataclass(eq=False)
class _Weights:
    """The coordinates of each operand of a step that is a weight."""

    by_side: dict[int, tuple[np.ndarray, ...]] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Capture(WeightFollower):
    """Inlines the calls and unrolls the scans that weights enter. Other equations become steps."""

    def enter(self, eqn: JaxprEqn, call: calls.HigherOrder, inputs: list[Value]) -> Sequence[Value]:
        match call:
            case calls.Call() | calls.Remat() | calls.CustomDerivative() | calls.CustomVmap():
                return self.run(call.body, inputs)
            case calls.Scan() if call.length:
                return self._unrolled(eqn, call, inputs)
        return self.run_unchanged(eqn, inputs)

    def apply(self, eqn: JaxprEqn, inputs: list[Value]) -> Sequence[Value] | None:
        if eqn.primitive.name == "optimization_barrier":
            return inputs
        # With NumPy's indices, the moves stay known while this is traced.
        return super().apply(eqn, [np.asarray(x) if _is_index(x) else x for x in inputs])

    def run_unchanged(self, eqn: JaxprEqn, inputs: list[Value]) -> Sequence[Value]:
        inputs = [self.unbox(x, eqn) for x in inputs]
        if eqn.primitive.name == "new_ref":
            return [_Cell(inputs[0])]
        cells = [x for x in inputs if isinstance(x, _Cell)]
        values = [x.value if isinstance(x, _Cell) else x for x in inputs]
        is_scalar = all(getattr(aval, "shape", None) == () for aval in _step_types(eqn=eqn))
        if is_scalar and (cells or not eqn.effects) and all(map(_is_known, values)):
            with jax.ensure_compile_time_eval():  # loop counters, which may select a layer
                outputs = _run(eqn, *values)
        else:
            outputs = _step_p.bind(*values, eqn=eqn, weights=_Weights())
        for cell, value in zip(cells, outputs[len(eqn.outvars) :], strict=True):
            cell.value = value
        return outputs[: len(eqn.outvars)]

    def product(self, eqn: JaxprEqn, inputs: list[Value]) -> Sequence[Value] | None:
        located = {
            side: x.coordinates
            for side, x in enumerate(inputs)
            if is_weight(x) and x.coordinates is not None and x.type.size
        }
        for side, (leaves, *_) in located.items():
            if (leaves != leaves.flat[0]).any():
                return self._by_leaf(eqn, inputs, side, leaves)
        values = [self.unbox(x, eqn) for x in inputs]
        return _step_p.bind(*values, eqn=eqn, weights=_Weights(located))

    def _by_leaf(
        self, eqn: JaxprEqn, inputs: list[Value], side: int, leaves: np.ndarray
    ) -> Sequence[Value] | None:
        """Splits a matmul with concatenated weights in two, where the first leaf ends."""
        if eqn.primitive.name != "dot_general":
            return None
        boundary = np.argwhere(leaves != leaves.flat[0])[0]
        axis, cut = next((a, int(i)) for a, i in enumerate(boundary) if i)
        axes = Contraction.of(eqn.params["dimension_numbers"], *operand_types(eqn))
        own, other = (axes.batch[s] + axes.contracting[s] for s in (side, 1 - side))
        cut_axes = {side: axis} | ({1 - side: other[own.index(axis)]} if axis in own else {})

        def product(*operands: jax.Array) -> list[jax.Array]:
            parts = [
                jnp.split(x, [cut], cut_axes[s]) if s in cut_axes else [x, x]
                for s, x in enumerate(operands)
            ]
            results = [bind_equation(eqn, a, b)[0] for a, b in zip(*parts, strict=True)]
            if axis in axes.contracting[side]:
                return [lax.add(*results)]
            kept = axes.batch[side] + axes.free(side)
            positions = (*range(len(axes.batch[side])), *axes.result_axes(side))
            return [lax.concatenate(results, positions[kept.index(axis)])]

        return self.call(product, *inputs)

    def _unrolled(self, eqn: JaxprEqn, call: calls.Scan, inputs: list[Value]) -> list[Value]:
        shared, carry, stacked = call.split(inputs)
        direction, results = -1 if call.reverse else 1, []
        for i in range(call.length)[::direction]:
            outputs = self.run(call.body, call.join(shared, carry, [_layer(x, i) for x in stacked]))
            carry = outputs[: call.carried]
            results.append([self.unbox(x, eqn) for x in outputs[call.carried :]])
        return carry + [jnp.stack(ys) for ys in zip(*results[::direction], strict=True)]


def _located(key: int, x: jax.Array) -> Weight:
    """A `Weight` with coordinates, as views that take no memory until a reshape copies them."""
    grids = np.array(key, np.int32), *np.indices(x.shape, np.int32, sparse=True)
    return Weight.of(key, x).replace(coordinates=tuple(np.broadcast_to(g, x.shape) for g in grids))


def _layer(x: Value, i: int) -> Value:
    if is_weight(x):
        coordinates = x.coordinates and tuple(grid[i] for grid in x.coordinates)
        return x.replace(floats=_layer(x.floats, i), coordinates=coordinates)
    if _is_known(x):
        with jax.ensure_compile_time_eval():
            return x[i]
    return lax.dynamic_index_in_dim(x, np.uint32(i), keepdims=False)


def _is_known(x: Value) -> bool:
    return not isinstance(x, jax.core.Tracer)


def _is_index(x: Value) -> bool:
    return isinstance(x, jax.Array) and _is_known(x) and jnp.issubdtype(x.dtype, jnp.integer)


def _run(eqn: JaxprEqn, *values: Array) -> list[Array]:
    """The equation's results, and then what each of its mutable operands holds."""
    mutable = list(map(is_mutable, operand_types(eqn)))
    inputs = [jax.new_ref(x) if is_ref else x for x, is_ref in zip(values, mutable, strict=True)]
    return bind_equation(eqn, *inputs) + [ref[...] for ref in itertools.compress(inputs, mutable)]


def _step_types(*_: ArrayType, eqn: JaxprEqn, **__: Any) -> list[ArrayType]:
    mutable: list[Any] = list(filter(is_mutable, operand_types(eqn)))
    return result_types(eqn) + [aval.inner_aval for aval in mutable]


# Marks an equation of the user's program in the flat one. `FlatProgram` runs it.
_step_p = Primitive("jaxlowp_step")
_step_p.multiple_results = True
_step_p.def_abstract_eval(_step_types)
