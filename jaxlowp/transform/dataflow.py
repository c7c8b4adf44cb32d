"""A program as a graph of its float operations, with separate nodes for each call of a function."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from jaxlowp._jax import calls, origins
from jaxlowp._jax.jaxprs import (
    AnyJaxpr,
    is_backward,
    is_inexact_type,
    is_mutable,
    operand_types,
    operation_name,
    result_types,
    walk,
)
from jaxlowp._jax.names import REARRANGING
from jaxlowp.codec.dtypes import is_float
from jaxlowp.transform.rules.autocast import expand_narrowed, narrowed_p


class Location(NamedTuple):
    """Where an equation is in the user's program."""

    line: str = ""
    framework_line: str = ""
    scopes: tuple[str, ...] = ()
    backward: bool = False
    recomputed: bool = False
    layer: str = ""
    in_array_function: bool = False

    def of(self, eqn: JaxprEqn) -> "Location":
        """The location of an equation inside the call that is at this location."""
        if self.in_array_function:
            return self
        line, framework_line = origins.source_lines(eqn)
        return Location(
            line or self.line,
            framework_line or self.framework_line,
            (*self.scopes, *origins.scopes(eqn)),
            self.backward or is_backward(eqn),
            self.recomputed or origins.is_recomputed(eqn),
            origins.framework_layer(eqn) or self.layer,
            origins.is_array_function(eqn),
        )


@dataclasses.dataclass(eq=False)
class Node:
    """A value, and those that it is made from.

    Attributes:
        operands: For an operation, in its order. Loops make cycles.
        row: Its index in the table of statistics. A node without one only forwards its operands.
        operation: The primitive's name, or else "argument" or "result".
        location: Where it stands.
        is_infinite: Whether it is a constant that holds an infinity.
    """

    operands: list["Node"] = dataclasses.field(default_factory=list, repr=False)
    row: int | None = None
    operation: str = ""
    location: Location = Location()  # noqa: RUF009
    is_infinite: bool = False


class Entered(NamedTuple):
    call: calls.HigherOrder
    steps: "Steps"


# The equations to measure and the calls to enter, in one jaxpr.
Steps = dict[JaxprEqn, Node | Entered]


class Graph:
    """A jaxpr's graph. `rows` lists its arguments, operations and results, in program order."""

    def __init__(self, jaxpr: AnyJaxpr) -> None:
        self.rows: list[Node] = []
        self.steps: Steps = {}
        self.arguments = [self._row("argument", Location(), []) for _ in jaxpr.in_avals]
        outputs = self._walk(self.steps, Location(), jaxpr, self.arguments)
        self.results = [self._row("result", Location(), [node]) for node in outputs]

    def _row(self, name: str, location: Location, operands: list[Node]) -> Node:
        self.rows.append(Node(operands, len(self.rows), name, location))
        return self.rows[-1]

    def _walk(
        self, steps: Steps, at: Location, jaxpr: AnyJaxpr, inputs: Sequence[Node]
    ) -> list[Node]:
        return walk(jaxpr, inputs, functools.partial(self._step, steps, at), _constant)

    def _step(self, steps: Steps, at: Location, eqn: JaxprEqn, inputs: list[Node]) -> list[Node]:
        if call := _call(eqn):
            entered = steps.setdefault(eqn, Entered(call, {}))
            assert isinstance(entered, Entered)
            return _connect_call(
                entered.call, functools.partial(self._walk, entered.steps, at.of(eqn)), inputs
            )
        for node, aval in zip(inputs, operand_types(eqn), strict=True):
            if is_mutable(aval):  # A mutable array may now hold any of the other operands.
                node.operands.extend(inputs)
        avals = result_types(eqn)
        if _only_moves(eqn) or not any(map(is_inexact_type, avals)):
            carries = [is_inexact_type(aval) or is_mutable(aval) for aval in avals]
            # A barrier forwards each input to its own output.
            apart = len(inputs) == len(avals) > 1
            return [Node(([inputs[i]] if apart else inputs) * c) for i, c in enumerate(carries)]
        if eqn not in steps:  # two branches may share a jaxpr
            steps[eqn] = self._row(_name(eqn), at.of(eqn), [Node() for _ in inputs])
        row = steps[eqn]
        assert isinstance(row, Node)
        for operand, given in zip(row.operands, inputs, strict=True):
            operand.operands.append(given)
        return [row if is_inexact_type(aval) else Node() for aval in avals]


def _name(eqn: JaxprEqn) -> str:
    is_jit = isinstance(calls.as_call(eqn), calls.Call)
    return eqn.params.get("name", "call").lstrip("_") if is_jit else operation_name(eqn)


def _constant(value: Any, aval: Any) -> Node:
    return Node(is_infinite=is_inexact_type(aval) and bool(np.isinf(np.asarray(value)).any()))


def is_narrowing(eqn: JaxprEqn) -> bool:
    """Whether it casts floats to a dtype that may not hold them."""
    if eqn.primitive.name != "convert_element_type":
        return False
    old, new = operand_types(eqn)[0].dtype, result_types(eqn)[0].dtype
    return is_float(old) and is_float(new) and old != new and new.itemsize <= old.itemsize


def _only_moves(eqn: JaxprEqn) -> bool:
    if eqn.primitive.name == "convert_element_type":
        return is_inexact_type(operand_types(eqn)[0]) and not is_narrowing(eqn)
    return operation_name(eqn) in REARRANGING


def _call(eqn: JaxprEqn) -> calls.HigherOrder | None:
    """The call to enter, or None. A random draw or one of our conversions is one operation."""
    if eqn.primitive is narrowed_p:
        expand = functools.partial(expand_narrowed, **eqn.params)
        with eqn.ctx.manager:
            return calls.Call(jax.make_jaxpr(expand)(*operand_types(eqn)))
    if origins.is_random_draw(eqn) or origins.is_in_our_numerics(eqn):
        return None
    return calls.as_call(eqn)


def _connect_call(
    call: calls.HigherOrder, run: Callable[[AnyJaxpr, list[Node]], list[Node]], inputs: list[Node]
) -> list[Node]:
    match call:
        case calls.Cond():
            branches = [run(jaxpr, inputs[1:]) for jaxpr in call.jaxprs]
            return [Node(list(nodes)) for nodes in zip(*branches, strict=True)]
        case calls.Scan():
            shared, start, stacked = call.split(inputs)
            carry = [Node([node]) for node in start]
            outputs = run(call.body, call.join(shared, carry, stacked))
        case calls.While():
            for_test, for_body, start = call.split(inputs)
            carry = [Node([node]) for node in start]
            run(call.test, for_test + carry)
            outputs = run(call.body, for_body + carry)
        case _:
            return run(call.body, inputs)
    for node, output in zip(carry, outputs, strict=False):
        node.operands.append(output)
    return carry + outputs[len(carry) :]


def sources(nodes: Iterable[Node]) -> Iterator[Node]:
    """Follows forwarding nodes back, and yields the rows and constants that they come from."""
    seen, waiting = set(), list(nodes)
    while waiting:
        if (node := waiting.pop()) in seen:
            continue
        seen.add(node)
        if node.row is None and node.operands:
            waiting.extend(node.operands)
        else:
            yield node
