"""The rules of `audit`: run each operation unchanged, and keep statistics of its result."""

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
    operation_name,
    source_line,
    walk,
)
from jaxlowp.codec.number import INF
from jaxlowp.formats import FloatFormat
from jaxlowp.ops.ranges import FLAGS, Range, value_range
from jaxlowp.transform.dataflow import Entered, Node, Steps, is_narrowing
from jaxlowp.transform.interpreter import Interpreter
from jaxlowp.transform.notes import Opaque
from jaxlowp.transform.values import Value

NEVER = np.iinfo(np.int32).max


class Statistics(NamedTuple):
    """A row for each node of a `Graph`, over all the times that it ran.

    Attributes:
        clock: Counts the stretches of straight-line code that have run.
        largest: As in `Range`.
        smallest: As in `Range`.
        first_seen: The time at which each of the `FLAGS` was first set, or `NEVER`.
        counts: Of all values, and then the four counts of `Range`.
    """

    clock: jax.Array
    largest: jax.Array
    smallest: jax.Array
    first_seen: jax.Array
    counts: jax.Array

    @classmethod
    def empty(cls, rows: int) -> "Statistics":
        starts = ((), 0), (rows, 0), (rows, INF), ((rows, len(FLAGS)), NEVER)
        integers = (jnp.full(shape, start, jnp.int32) for shape, start in starts)
        return cls(*integers, jnp.zeros((rows, 5), jnp.float32))  # type: ignore[call-arg]


@dataclasses.dataclass(frozen=True)
class Audit(Interpreter):
    """Measures every operation in a `Graph`. Its state is the `Statistics`.

    Attributes:
        format: The format that values are compared with.
        steps: The part of the graph for the jaxpr that is being run.
        pending: A row, size and range for each result that the state does not yet include.
    """

    format: FloatFormat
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
            self.notes.append(Opaque(operation_name(eqn), step.location.line))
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
            self.notes.append(Opaque("scan under jax_scan3", source_line(eqn)))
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
            old.first_seen.at[rows].min(jnp.where(is_set, old.clock, NEVER)),
            old.counts.at[rows].add(
                jnp.stack([totals, *(x.astype(jnp.float32) for x in new[3:])], 1)
            ),
        )

    def state_in_shard(self, state: Statistics, axes: frozenset[str]) -> Statistics:
        return jax.tree.map(lambda x: vary(x, axes), state._replace(counts=state.counts * 0))

    def merged_state(self, states: Statistics) -> Statistics:
        clock, largest, smallest, first_seen, counts = states
        total = self.state.value.counts + counts.sum(0)
        return Statistics(clock.max(0), largest.max(0), smallest.min(0), first_seen.min(0), total)
