"""A program as a graph of its float operations, with separate nodes for each call of a function."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from jaxlowp._jax import calls
from jaxlowp._jax.jaxprs import (
    AnyJaxpr,
    is_inexact_type,
    is_mutable,
    operand_types,
    operation_name,
    result_types,
    walk,
)
from jaxlowp._jax.names import REARRANGING
from jaxlowp.codec.dtypes import is_float
from jaxlowp.ops.ranges import is_mask
from jaxlowp.program.origins import is_array_function, is_in_mean, is_one_operation, is_plumbing
from jaxlowp.program.sites import Site


@dataclasses.dataclass(eq=False)
class Node:
    """A value, and those that it is made from.

    Attributes:
        operands: For an operation, in its order. Loops make cycles.
        row: Its index in the table of statistics. A node without one only forwards its operands.
        operation: The primitive's name, or else "argument" or "result".
        site: Where it stands.
        value: If it is a constant of floats that the host has, that array.
        constants: Those that it is the first to read.
    """

    operands: list["Node"] = dataclasses.field(default_factory=list, repr=False)
    row: int | None = None
    operation: str = ""
    site: Site = Site()  # noqa: RUF009
    value: np.ndarray | None = None
    constants: list[np.ndarray] = dataclasses.field(default_factory=list)

    @property
    def is_infinite(self) -> bool:
        return self.value is not None and bool(np.isinf(self.value).any())

    @property
    def is_mask(self) -> bool:
        return self.value is not None and bool(is_mask(self.value.real).any())


class Entered(NamedTuple):
    call: calls.HigherOrder
    steps: "Steps"
    node: Node


# The equations that touch floats and the calls to enter, in one jaxpr.
Steps = dict[JaxprEqn, Node | Entered]


class Graph:
    """A jaxpr's graph. `rows` lists its arguments, operations and results, in program order.

    `nodes` also has the calls, and the equations that only move or compare floats.

    `call_of` gives the call to enter for an equation, or None to take it as one operation.
    """

    def __init__(
        self, jaxpr: AnyJaxpr, call_of: Callable[[JaxprEqn], calls.HigherOrder | None]
    ) -> None:
        self._call_of, self.rows, self.steps = call_of, list[Node](), Steps()
        self.nodes, self._read = list[Node](), set[Node]()
        self.arguments = [self._row("argument", Site(), []) for _ in jaxpr.in_avals]
        outputs = self._walk(self.steps, Site(), False, jaxpr, self.arguments)
        self.results = [self._row("result", Site(), [node]) for node in outputs]

    def _row(self, name: str, site: Site, operands: list[Node]) -> Node:
        self.rows.append(Node(operands, len(self.rows), name, site))
        self.nodes.append(self.rows[-1])
        return self.rows[-1]

    def _node(self, eqn: JaxprEqn, site: Site) -> Node:
        self.nodes.append(Node([], None, _name(eqn), site))
        return self.nodes[-1]

    def _note_constants(self, node: Node, eqn: JaxprEqn, inputs: list[Node]) -> None:
        new = [x for x in inputs if x.value is not None and x not in self._read]
        self._read.update(new)
        if new and not (is_one_operation(eqn) or is_in_mean(eqn)):  # whose constants stay exact
            node.constants += [x.value for x in new if x.value is not None]

    def _walk(
        self, steps: Steps, outer: Site, shared: bool, jaxpr: AnyJaxpr, inputs: Sequence[Node]
    ) -> list[Node]:
        """A `shared` jaxpr, like that of `jnp.where`, has its first caller's frames."""
        return walk(jaxpr, inputs, functools.partial(self._step, steps, outer, shared), _constant)

    def _step(
        self, steps: Steps, outer: Site, shared: bool, eqn: JaxprEqn, inputs: list[Node]
    ) -> list[Node]:
        site = outer if shared else Site.of(eqn).within(outer)
        if call := self._call_of(eqn):
            entered = steps.get(eqn) or steps.setdefault(
                eqn, Entered(call, {}, self._node(eqn, site))
            )
            assert isinstance(entered, Entered)
            inside = entered.steps, site, shared or is_array_function(eqn)
            return _connect_call(entered.call, functools.partial(self._walk, *inside), inputs)
        for node, aval in zip(inputs, operand_types(eqn), strict=True):
            if is_mutable(aval):  # A mutable array may now hold any of the other operands.
                node.operands.extend(inputs)
        avals = result_types(eqn)
        if _only_moves(eqn) or not any(map(is_inexact_type, avals)):
            if eqn not in steps and any(map(is_inexact_type, avals + operand_types(eqn))):
                steps[eqn] = node = self._node(eqn, site)
                self._note_constants(node, eqn, inputs)
            carries = [is_inexact_type(aval) or is_mutable(aval) for aval in avals]
            # A barrier forwards each input to its own output.
            apart = len(inputs) == len(avals) > 1
            return [Node(([inputs[i]] if apart else inputs) * c) for i, c in enumerate(carries)]
        if eqn not in steps:  # two branches may share a jaxpr
            steps[eqn] = self._row(_name(eqn), site, [Node() for _ in inputs])
        row = steps[eqn]
        assert isinstance(row, Node)
        self._note_constants(row, eqn, inputs)
        for operand, given in zip(row.operands, inputs, strict=True):
            operand.operands.append(given)
        return [row if is_inexact_type(aval) else Node() for aval in avals]


def _name(eqn: JaxprEqn) -> str:
    is_jit = eqn.primitive.name in ("jit", "pjit", "closed_call", "core_call")
    return eqn.params.get("name", "call").lstrip("_") if is_jit else operation_name(eqn)


def _constant(value: Any, aval: Any) -> Node:
    is_known = is_inexact_type(aval) and not isinstance(value, jax.core.Tracer)
    is_known = is_known and getattr(value, "is_fully_addressable", True)
    return Node(value=np.asarray(value, aval.dtype) if is_known else None)


def is_narrowing(eqn: JaxprEqn) -> bool:
    """Whether it casts floats to a dtype that may not hold them."""
    if eqn.primitive.name != "convert_element_type":
        return False
    old, new = operand_types(eqn)[0].dtype, result_types(eqn)[0].dtype
    return is_float(old) and is_float(new) and old != new and new.itemsize <= old.itemsize


def _only_moves(eqn: JaxprEqn) -> bool:
    if eqn.primitive.name == "convert_element_type":
        return is_inexact_type(operand_types(eqn)[0]) and not is_narrowing(eqn)
    return operation_name(eqn) in REARRANGING or is_plumbing(eqn)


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
