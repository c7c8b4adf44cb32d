"""What the patterns of `skip=` select in a program."""

import dataclasses
import os
import re
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from jax.extend.core import JaxprEqn

from jaxlowp._jax import calls
from jaxlowp._jax.names import PRODUCTS
from jaxlowp._warnings import warn
from jaxlowp.program import origins
from jaxlowp.program.graph import Entered, Graph, Node, Steps
from jaxlowp.program.layers import named_graph
from jaxlowp.program.sites import Site, is_line
from jaxlowp.program.tracing import Invocation, Traced
from jaxlowp.quant.paths import regular_expression

Patterns = str | re.Pattern | Iterable[str | re.Pattern]


class Switch(NamedTuple):
    """The position of the run-time flag that says whether an equation is transformed."""

    position: int


Skipped = bool | Switch


def as_patterns(skip: Patterns) -> tuple[str | re.Pattern, ...]:
    """Each `file:line` as it is, and the others compiled."""
    listed = [skip] if isinstance(skip, str) or not isinstance(skip, Iterable) else skip
    return tuple(
        text if isinstance(text, str) and is_line(text) else regular_expression(text, "skip")
        for text in listed
    )


def matches(pattern: str | re.Pattern, site: Site) -> bool:
    if isinstance(pattern, str):
        return (os.sep + site.where).endswith(os.sep + pattern)
    paths = [path.partition("/")[2] for path in site.parameters]  # without the argument's name
    # Where no line made it, only the whole name of the library selects it.
    names = filter(None, (site.layer, *site.parameters, *paths))
    return any(map(pattern.search, names)) or pattern.pattern == f"^{site.where or 'jax'}$"


@dataclasses.dataclass(frozen=True)
class Selection:
    """Says of each equation in one jaxpr whether it is skipped.

    A custom derivative is traced later, so its equations are new. They are skipped if all of the
    call's matmuls are, or if their own lines or scopes match.

    Attributes:
        patterns: What new equations are matched with.
        outer: The site of the call that runs this jaxpr.
        inherited: If not None, the answer for every new equation.
        own: The answer for that call itself, which reads and returns constants.
        answers: The values of `known`, in order, so that equal selections share a compilation.
        known: The answer for each equation, or the call that it makes and the selection in that.
    """

    patterns: tuple[str | re.Pattern, ...] = ()
    outer: Site = Site()  # noqa: RUF009
    inherited: Skipped | None = None
    own: Skipped = False
    answers: tuple = ()
    known: Mapping = dataclasses.field(default_factory=dict, compare=False)

    def skips(self, eqn: JaxprEqn) -> Skipped:
        if (found := self.known.get(eqn)) is not None:
            return found.selection.own if isinstance(found, _Inside) else found
        if self.inherited is not None:
            return self.inherited
        site = Site.of(eqn).within(self.outer)
        return any(matches(pattern, site) for pattern in self.patterns)

    def call_in(self, eqn: JaxprEqn) -> calls.HigherOrder | None:
        """The call whose equations this knows. Reading it again may trace new ones."""
        return found.call if isinstance(found := self.known.get(eqn), _Inside) else None

    def inside(self, eqn: JaxprEqn) -> "Selection":
        if isinstance(found := self.known.get(eqn), _Inside):
            return found.selection
        own = self.skips(eqn)
        is_whole = found is not None or self.inherited is not None or origins.is_array_function(eqn)
        return Selection(
            self.patterns, Site.of(eqn).within(self.outer), own if is_whole else None, own
        )


class _Inside(NamedTuple):
    call: calls.HigherOrder
    selection: Selection


def graph_of(call: Invocation, traced: Traced) -> Graph:
    return named_graph(
        call,
        traced,
        lambda eqn: None if origins.is_one_operation(eqn) else origins.call_or_solver(eqn),
    )


def selection_of(
    steps: Steps,
    answer: Callable[[Node], Skipped],
    own: Skipped = False,
    patterns: tuple[str | re.Pattern, ...] = (),
    outer: Site = Site(),  # noqa: B008
) -> Selection:
    known: dict[JaxprEqn, Skipped | _Inside] = {}
    for eqn, step in steps.items():
        if not isinstance(step, Entered):
            known[eqn] = answer(step)
            continue
        inside = selection_of(step.steps, answer, answer(step.node), patterns, step.node.site)
        if origins.is_array_function(eqn) or isinstance(inside.own, Switch):
            inside = dataclasses.replace(inside, inherited=inside.own)
        elif (matmuls := list(_matmuls(step.steps))) and all(map(answer, matmuls)):
            inside = dataclasses.replace(inside, inherited=True)
        known[eqn] = _Inside(step.call, inside)
    answers = tuple(x.selection if isinstance(x, _Inside) else x for x in known.values())
    return Selection(patterns, outer, None, own, answers, known)


def _matmuls(steps: Steps) -> Iterable[Node]:
    for step in steps.values():
        if isinstance(step, Entered):
            yield from _matmuls(step.steps)
        elif step.operation in PRODUCTS:
            yield step


def warn_of_unused(patterns: tuple[str | re.Pattern, ...], graph: Graph) -> None:
    for pattern in patterns:
        if not any(matches(pattern, node.site) for node in graph.nodes):
            layers = list(
                dict.fromkeys(filter(None, (n.site.layer or n.site.parameter for n in graph.nodes)))
            )
            warn(
                f"skip={getattr(pattern, 'pattern', pattern)!r} matches no layer, parameter or "
                f"line that has floats. The first names are {layers[:3]}."
            )


def select(
    call: Invocation, traced: Traced, patterns: tuple[str | re.Pattern, ...]
) -> tuple[Selection | None, list[Skipped]]:
    """The selection of some patterns, if there are any, and whether each argument is skipped."""
    if not patterns:
        return None, [False] * len(traced.inputs)
    graph = graph_of(call, traced)
    warn_of_unused(patterns, graph)

    def answer(node: Node) -> bool:
        return any(matches(pattern, node.site) for pattern in patterns)

    return selection_of(graph.steps, answer, False, patterns), list(map(answer, graph.arguments))
