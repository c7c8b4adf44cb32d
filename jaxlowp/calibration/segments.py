"""Runs a flattened program in segments, pausing before each matmul for calibration."""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax

from jaxlowp._jax.compat import outermost_jit
from jaxlowp._types import Array, Tree


class Step(NamedTuple):
    """One operation of a flat program, on numbered values."""

    apply: Callable[..., Sequence[Array]]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


class Pause(NamedTuple):
    """The step before which a run pauses, its weight, and the other values that it reads."""

    step: int
    weight: int | None
    others: list[int]


class Segment(NamedTuple):
    """The steps up to a pause, and the values that stay live after them."""

    fn: Callable
    inputs: list[int]
    outputs: list[int]
    kept: set[int]
    pause: Pause


class Plan(NamedTuple):
    segments: list[Segment]
    constants: dict[int, Array]


class Run:
    """One execution of a plan, which pauses before each product."""

    def __init__(self, plan: Plan, arguments: Tree) -> None:
        self._segments = iter(plan.segments)
        inputs = dict(enumerate(jax.tree.leaves(arguments)))
        self._values = collections.ChainMap(inputs, plan.constants)

    def advance(self) -> list[Array]:
        """Runs to the next pause, and returns the operands besides the weight, or the results."""
        self._at = at = next(self._segments)
        own = self._values.maps[0]
        own.update(zip(at.outputs, at.fn(*(self._values[i] for i in at.inputs)), strict=True))
        self._values.maps[0] = {i: x for i, x in own.items() if i in at.kept}
        return [self._values[i] for i in at.pause.others]

    def replace_weight(self, operand: jax.Array) -> None:
        if (weight := self._at.pause.weight) is not None and weight in self._at.kept:
            old = self._values[weight]
            self._values[weight] = operand.astype(old.dtype).reshape(old.shape)


def segments(steps: list[Step], pauses: list[Pause]) -> list[Segment]:
    """Cuts the steps at each pause, and drops those that no later pause needs."""
    jit = functools.cache(lambda *code: outermost_jit(functools.partial(_execute, *code)))
    live, found = set[int](), []
    starts = [0, *(pause.step for pause in pauses)]
    for pause, start in reversed(list(zip(pauses, starts, strict=False))):
        kept = live = live | set(pause.others)
        needed: list[Step] = []
        for step in reversed(steps[start : pause.step]):
            if not live.isdisjoint(step.outputs):
                live = (live - set(step.outputs)) | set(step.inputs)
                needed.insert(0, step)
        found.append(Segment(*_compile(needed, kept, jit), kept, pause))
    return found[::-1]


def _compile(steps: list[Step], kept: set[int], jit: Callable) -> tuple[Callable, list, list]:
    """Renumbers the values, so that the layers of a scan share one compilation."""
    made = dict.fromkeys(i for step in steps for i in step.outputs)
    inputs = list(dict.fromkeys(i for step in steps for i in step.inputs if i not in made))
    outputs = [i for i in made if i in kept]
    local = {number: position for position, number in enumerate([*inputs, *made])}
    code = tuple((step.apply, tuple(local[i] for i in step.inputs)) for step in steps)
    return jit(code, tuple(local[i] for i in outputs)), inputs, outputs


def _execute(code: tuple, outputs: tuple[int, ...], *inputs: Array) -> list[Array]:
    values = list(inputs)
    for apply, operands in code:
        values += apply(*(values[i] for i in operands))
    return [values[i] for i in outputs]
