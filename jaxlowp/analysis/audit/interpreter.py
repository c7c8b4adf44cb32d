"""Runs each operation unchanged, and keeps statistics of its result."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from jaxlowp._jax import calls
from jaxlowp._jax.compat import jit_drops_carries, manual_axes, vary
from jaxlowp._jax.jaxprs import (
    AnyJaxpr,
    bind_equation,
    is_inexact_type,
    operand_types,
    operation_name,
    walk,
)
from jaxlowp._jax.names import ELEMENTWISE
from jaxlowp.analysis.audit.quantizers import Losses, find_quantizers, run_watching
from jaxlowp.codec.number import bits_of, float_of
from jaxlowp.formats import Format
from jaxlowp.ops.primitives import compiled_once
from jaxlowp.ops.ranges import COUNTS, FLAGS, NO_SIZE, value_range
from jaxlowp.program import origins
from jaxlowp.program.graph import Entered, Graph, Node, Steps, is_narrowing
from jaxlowp.program.layers import named_graph
from jaxlowp.program.sites import Site
from jaxlowp.program.tracing import Invocation, is_array
from jaxlowp.quant.array import is_quantized
from jaxlowp.quant.recipe import Role
from jaxlowp.transform.autocast.primitive import narrowed_p
from jaxlowp.transform.core.boxes import Value
from jaxlowp.transform.core.interpreter import Interpreter
from jaxlowp.transform.core.notes import Note, Opaque

NEVER = np.iinfo(np.int32).max


class Statistics(NamedTuple):
    """A row for each node of a `Graph`, over all the times that it ran.

    Attributes:
        clock: Counts the stretches of straight-line code that have run.
        largest: As in `Range`.
        smallest: As in `Range`.
        masked_largest: As in `Range`.
        first_seen: The time at which each of the `FLAGS` was first set, or `NEVER`.
        counts: Of all values, and then the counts of `Range`.
        losses: These have a row for each quantizer instead.
    """

    clock: jax.Array
    largest: jax.Array
    smallest: jax.Array
    masked_largest: jax.Array
    first_seen: jax.Array
    counts: jax.Array
    losses: Losses

    @classmethod
    def empty(cls, rows: int, quantizers: int) -> "Statistics":
        starts = ((), 0), (rows, 0), (rows, NO_SIZE), (rows, 0), ((rows, len(FLAGS)), NEVER)
        integers = [jnp.full(shape, start, jnp.int32) for shape, start in starts]
        counts = jnp.zeros((rows, 1 + COUNTS), jnp.float32)
        return cls._make([*integers, counts, Losses.empty(quantizers)])


class Kind(NamedTuple):
    """A node's dtype, that of the array that was measured, and whether it is elementwise."""

    dtype: np.dtype
    measured: np.dtype
    is_elementwise: bool


@dataclasses.dataclass(frozen=True)
class Audit(Interpreter):
    """Measures every operation in a `Graph`. Its state is the `Statistics`.

    Attributes:
        format: The format that values are compared with.
        steps: The part of the graph for the jaxpr that is being run.
        quantizers: For each node that has any, their rows among the losses.
        pending: A row, size and measurements for each result that the state does not yet include.
        kinds: What was measured of each node.
    """

    format: Format
    steps: Steps
    quantizers: dict[Node, list[int]]
    pending: list[tuple[int, int, jax.Array]] = dataclasses.field(default_factory=list)
    kinds: dict[Node, Kind] = dataclasses.field(default_factory=dict)

    def run(self, jaxpr: AnyJaxpr, inputs: Sequence[Value]) -> list[Value]:
        outputs = super().run(jaxpr, inputs)
        self.flush()
        return outputs

    def applies_to(self, eqn: JaxprEqn, inputs: list[Value]) -> bool:
        step = self.steps.get(eqn)
        return isinstance(step, Entered) or (
            step is not None and (step.row is not None or step in self.quantizers)
        )

    def enter(self, eqn: JaxprEqn, call: calls.HigherOrder, inputs: list[Value]) -> Sequence[Value]:
        return self.apply(eqn, inputs)

    def apply(self, eqn: JaxprEqn, inputs: list[Value]) -> Sequence[Value]:
        if isinstance(step := self.steps[eqn], Entered):
            return self._enter(eqn, step, inputs)
        if calls.is_opaque(eqn) and calls.as_call(eqn) is None:
            self.notes.append(Opaque(operation_name(eqn), step.site))
        rows = iter(self.quantizers.get(step, ()))

        def record(new: Losses) -> None:
            old = self.state.value
            new = jax.tree.map(lambda x: vary(x, manual_axes(old.clock)), new)
            self.state.value = old._replace(losses=old.losses.including(next(rows), new))

        watched = step in self.quantizers
        outputs = run_watching(eqn, inputs, record) if watched else bind_equation(eqn, *inputs)
        exact = inputs[0] if is_narrowing(eqn) else None
        is_elementwise = eqn.primitive.name in ELEMENTWISE and not any(
            map(jnp.iscomplexobj, inputs)
        )
        operands = [x for x in inputs if is_inexact_type(jax.typeof(x))] if is_elementwise else []
        case = inputs[0] if eqn.primitive.name == "select_n" else None
        for output in outputs:
            self.record(step, output, exact, case, operands)
        return outputs

    def _enter(self, eqn: JaxprEqn, entered: Entered, inputs: list[Value]) -> Sequence[Value]:
        call, inside = entered.call, dataclasses.replace(self, steps=entered.steps)
        # Nothing differentiates or maps an audit, so custom rules need not be kept.
        is_plain = isinstance(call, calls.Call) and not any(call.in_shardings + call.out_shardings)
        if is_plain or isinstance(call, calls.CustomDerivative | calls.CustomVmap):
            return walk(call.body, inputs, inside.equation)
        if isinstance(call, calls.Scan) and jit_drops_carries():
            self.notes.append(Opaque("scan under jax_scan3", Site.of(eqn)))
        self.flush()
        return inside.rebuild(eqn, call, inputs)

    def record(
        self,
        node: Node,
        x: Value,
        exact: Value = None,
        case: Value = None,
        operands: Sequence[Value] = (),
    ) -> None:
        if not is_inexact_type(aval := jax.typeof(x)) or not aval.size:
            return
        assert node.row is not None
        for part in (x.real, x.imag) if jnp.iscomplexobj(x) else (x,):
            measured = jax.typeof(part if exact is None else exact).dtype
            self.kinds[node] = Kind(aval.dtype, measured, bool(operands))
            found = _measured(part, exact, case, operands, self.format)
            self.pending.append((node.row, aval.size, found))

    def flush(self) -> None:
        """Adds the pending measurements to the state. One update for many compiles faster."""
        if not self.pending:
            return
        old = self.state.value
        positions, sizes, measured = zip(*self.pending, strict=True)
        self.pending.clear()
        rows, varying = np.array(positions, np.int32), manual_axes(old.clock)
        table = jnp.concatenate([vary(x, varying) for x in measured])
        largest, smallest, masked_largest, flags = jnp.unstack(table[:, :-COUNTS], axis=1)
        counts = float_of(table[:, -COUNTS:])
        is_set = (flags[:, None] & np.array([FLAGS], np.int32)) != 0
        totals = vary(jnp.asarray(np.array(sizes, np.float32)), varying)
        self.state.value = Statistics(
            jnp.minimum(old.clock + 1, NEVER - 1),
            old.largest.at[rows].max(largest),
            old.smallest.at[rows].min(smallest),
            old.masked_largest.at[rows].max(masked_largest),
            old.first_seen.at[rows].min(jnp.where(is_set, old.clock, NEVER)),
            old.counts.at[rows].add(jnp.concatenate([totals[:, None], counts], 1)),
            old.losses,
        )

    def state_in_shard(self, state: Statistics, axes: frozenset[str]) -> Statistics:
        fresh = state._replace(
            counts=state.counts * 0, losses=Losses.empty(len(state.losses.count))
        )
        return jax.tree.map(lambda x: vary(x, axes), fresh)

    def merged_state(self, states: Statistics) -> Statistics:
        clock, largest, smallest, masked, first_seen, counts, losses = states
        old = self.state.value
        losses = jax.tree.map(lambda *xs: jnp.stack(xs), old.losses, losses.merged()).merged()
        extremes = largest.max(0), smallest.min(0), masked.max(0), first_seen.min(0)
        return Statistics(clock.max(0), *extremes, old.counts + counts.sum(0), losses)


@functools.partial(jax.jit, static_argnames="fmt")
def _measured(x: Value, exact: Value, case: Value, operands: Value, fmt: Format) -> jax.Array:
    arrays = {"x": x, "exact": exact, "case": case, "operands": operands}
    return compiled_once(_as_row, arrays, fmt=fmt)


def _as_row(x: Value, exact: Value, case: Value, operands: Value, fmt: Format) -> jax.Array:
    """A `Range` as one row of int32, with each count as the bits of a float32."""
    found = value_range(x, exact, case, operands, fmt)
    counts = bits_of(jnp.stack(found[-COUNTS:]).astype(jnp.float32))
    return jnp.concatenate([jnp.stack(found[:-COUNTS]), counts])[None]


@jax.tree_util.register_static
@dataclasses.dataclass(eq=False)
class Program:
    """What tracing found out. As static data in a jit's result, it survives cache hits."""

    graph: Graph
    kinds: dict[Node, Kind]
    scales: set[Node]  # the arguments that belong to quantized arrays
    quantizers: list[tuple[Node, Role]]
    notes: list[Note]


def collect_statistics(call: Invocation, fmt: Format) -> tuple[Statistics, Program]:
    """The part of an audit that is compiled."""
    traced = call.trace()
    graph, inputs = named_graph(call, traced, _call_to_enter), list(traced.inputs.values())
    quantizers, rows = list(find_quantizers(graph.steps)), dict[Node, list[int]]()
    for row, (node, _) in enumerate(quantizers):
        rows.setdefault(node, []).append(row)
    start = Statistics.empty(len(graph.rows), len(quantizers))
    interpreter = Audit(fmt, graph.steps, rows).with_state(start)
    for node, x in zip(graph.arguments, inputs, strict=True):
        interpreter.record(node, x)
    outputs = interpreter.run(traced.jaxpr, inputs)
    for node, x in zip(graph.results, outputs, strict=True):
        interpreter.record(node, x)
    interpreter.flush()

    leaves = jax.tree.leaves(call, is_quantized)
    packed = [is_quantized(x) for x in leaves for leaf in jax.tree.leaves(x) if is_array(leaf)]
    scales = {node for node, is_scale in zip(graph.arguments, packed, strict=True) if is_scale}
    return interpreter.state.value, Program(
        graph, interpreter.kinds, scales, quantizers, interpreter.notes
    )


def _call_to_enter(eqn: JaxprEqn) -> calls.HigherOrder | None:
    """A random draw, one of our conversions or a matmul of a scaled gradient is one operation."""
    if eqn.primitive is narrowed_p and not eqn.params["matmul"].gradients:
        with eqn.ctx.manager:
            return calls.Call(jax.make_jaxpr(eqn.params["matmul"].expand)(*operand_types(eqn)))
    return None if origins.is_one_operation(eqn) else origins.call_or_solver(eqn)
