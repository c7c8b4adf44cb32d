"""Runs each operation unchanged, and keeps statistics of its result."""

import dataclasses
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
from jaxlowp.codec.number import INF
from jaxlowp.formats import Format
from jaxlowp.ops.ranges import FLAGS, Range, value_range
from jaxlowp.program import origins
from jaxlowp.program.graph import Entered, Graph, Node, Steps, is_narrowing
from jaxlowp.program.layers import assign_layers
from jaxlowp.program.sites import Site
from jaxlowp.program.tracing import Invocation, is_array
from jaxlowp.quant.paths import visible_leaves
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
        counts: Of all values, and then the five counts of `Range`.
    """

    clock: jax.Array
    largest: jax.Array
    smallest: jax.Array
    masked_largest: jax.Array
    first_seen: jax.Array
    counts: jax.Array

    @classmethod
    def empty(cls, rows: int) -> "Statistics":
        starts = ((), 0), (rows, 0), (rows, INF), (rows, 0), ((rows, len(FLAGS)), NEVER)
        integers = (jnp.full(shape, start, jnp.int32) for shape, start in starts)
        return cls(*integers, jnp.zeros((rows, 6), jnp.float32))  # type: ignore[call-arg]


@dataclasses.dataclass(frozen=True)
class Audit(Interpreter):
    """Measures every operation in a `Graph`. Its state is the `Statistics`.

    Attributes:
        format: The format that values are compared with.
        steps: The part of the graph for the jaxpr that is being run.
        pending: A row, size and range for each result that the state does not yet include.
    """

    format: Format
    steps: Steps
    pending: list[tuple[int, int, Range]] = dataclasses.field(default_factory=list)

    def run(self, jaxpr: AnyJaxpr, inputs: Sequence[Value]) -> list[Value]:
        outputs = super().run(jaxpr, inputs)
        self.flush()
        return outputs

    def applies_to(self, eqn: JaxprEqn, inputs: list[Value]) -> bool:
        return eqn in self.steps

    def enter(self, eqn: JaxprEqn, call: calls.HigherOrder, inputs: list[Value]) -> Sequence[Value]:
        return self.apply(eqn, inputs)

    def apply(self, eqn: JaxprEqn, inputs: list[Value]) -> Sequence[Value]:
        if isinstance(step := self.steps[eqn], Entered):
            return self._enter(eqn, step, inputs)
        if calls.is_opaque(eqn) and calls.as_call(eqn) is None:
            self.notes.append(Opaque(operation_name(eqn), step.site))
        outputs = bind_equation(eqn, *inputs)
        exact = inputs[0] if is_narrowing(eqn) else None
        case = inputs[0] if eqn.primitive.name == "select_n" else None
        for output in outputs:
            self.record(step, output, exact, case)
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

    def record(self, node: Node, x: Value, exact: Value = None, case: Value = None) -> None:
        if not is_inexact_type(aval := jax.typeof(x)) or not aval.size:
            return
        assert node.row is not None
        for part in (x.real, x.imag) if jnp.iscomplexobj(x) else (x,):
            self.pending.append((node.row, aval.size, value_range(part, exact, case, self.format)))

    def flush(self) -> None:
        """Adds the pending measurements to the state. One update for many compiles faster."""
        if not self.pending:
            return
        old = self.state.value
        positions, sizes, ranges = zip(*self.pending, strict=True)
        self.pending.clear()
        rows, varying = np.array(positions, np.int32), manual_axes(old.clock)
        with jax.numpy_dtype_promotion("standard"):
            new = jax.tree.map(lambda *xs: jnp.stack([vary(x, varying) for x in xs]), *ranges)
        is_set = (new.flags[:, None] & np.array([FLAGS], np.int32)) != 0
        totals = vary(jnp.asarray(np.array(sizes, np.float32)), varying)
        self.state.value = Statistics(
            jnp.minimum(old.clock + 1, NEVER - 1),
            old.largest.at[rows].max(new.largest),
            old.smallest.at[rows].min(new.smallest),
            old.masked_largest.at[rows].max(new.masked_largest),
            old.first_seen.at[rows].min(jnp.where(is_set, old.clock, NEVER)),
            old.counts.at[rows].add(
                jnp.stack([totals, *(x.astype(jnp.float32) for x in new[4:])], 1)
            ),
        )

    def state_in_shard(self, state: Statistics, axes: frozenset[str]) -> Statistics:
        return jax.tree.map(lambda x: vary(x, axes), state._replace(counts=state.counts * 0))

    def merged_state(self, states: Statistics) -> Statistics:
        clock, largest, smallest, masked, first_seen, counts = states
        extremes = largest.max(0), smallest.min(0), masked.max(0), first_seen.min(0)
        return Statistics(clock.max(0), *extremes, self.state.value.counts + counts.sum(0))


@jax.tree_util.register_static
@dataclasses.dataclass(eq=False)
class Program:
    """What tracing found out. As static data in a jit's result, it survives cache hits."""

    graph: Graph
    notes: list[Note]


def collect_statistics(call: Invocation, fmt: Format) -> tuple[Statistics, Program]:
    """The part of an audit that is compiled."""
    traced = call.trace()
    graph, inputs = Graph(traced.jaxpr, _call_to_enter), list(traced.inputs.values())
    interpreter = Audit(fmt, graph.steps).with_state(Statistics.empty(len(graph.rows)))
    for node, x in zip(graph.arguments, inputs, strict=True):
        interpreter.record(node, x)
    outputs = interpreter.run(traced.jaxpr, inputs)
    for node, x in zip(graph.results, outputs, strict=True):
        interpreter.record(node, x)
    interpreter.flush()

    # The leaves of a quantized array share its path.
    named = [(name, path) for name, path, x in call.named_leaves() for _ in _arrays(x)]
    paths, nodes, _ = visible_leaves(traced.results(outputs))
    results = [path for path, x in zip(paths, nodes, strict=True) for _ in _arrays(x)]
    results += [()] * (len(outputs) - len(results))  # changes to an NNX module have no path
    names = ["/".join((name, *path)) for name, path in named]
    assign_layers(graph, names, [path for _, path in named], results)
    return interpreter.state.value, Program(graph, interpreter.notes)


def _arrays(x: Value) -> list[jax.Array]:
    return list(filter(is_array, jax.tree.leaves(x)))


def _call_to_enter(eqn: JaxprEqn) -> calls.HigherOrder | None:
    """A random draw, one of our conversions or a matmul of a scaled gradient is one operation."""
    if eqn.primitive is narrowed_p and not eqn.params["matmul"].gradients:
        with eqn.ctx.manager:
            return calls.Call(jax.make_jaxpr(eqn.params["matmul"].expand)(*operand_types(eqn)))
    if origins.is_random_draw(eqn) or origins.is_in_our_numerics(eqn):
        return None
    return calls.as_call(eqn)
