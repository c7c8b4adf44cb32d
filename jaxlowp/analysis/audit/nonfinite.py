"""Follows a NaN or infinity back from a result to the operation where it began."""

from collections.abc import Iterator

import numpy as np

from jaxlowp.analysis.audit.interpreter import NEVER
from jaxlowp.ops import ranges
from jaxlowp.program.graph import Node, sources

_NAN, _PLUS, _MINUS, _FROM_FIRST, _FROM_OTHERS, _MADE_PLUS, _MADE_MINUS = range(len(ranges.FLAGS))
Time = tuple[int, int]  # the audit's clock, and the row


class History:
    """When each operation first gave each kind of value that is not finite."""

    def __init__(self, first_seen: np.ndarray) -> None:
        self._first_seen = first_seen.tolist()

    def origin(self, results: list[Node]) -> Node | None:
        """Where the first such value that reaches a result began. A mask's -inf is none."""
        found = [self._origin(node, kind) for node in results for kind in self._kinds(node)]
        return min(filter(None, found), key=self._earliest, default=None)

    def makes_infinity(self, node: Node) -> bool:
        """Whether the operation created an infinity, as overflow does, and did not inherit it."""
        kinds = [kind for kind in self._kinds(node) if kind != _NAN]
        uncaused = any(not any(self._causes(node, kind)) for kind in kinds)
        return uncaused and not _is_given_infinity(node)

    def _makes(self, node: Node, kind: int) -> bool:
        """Whether some finite operands gave it this infinity, as soon as it had any."""
        made = {_PLUS: _MADE_PLUS, _MINUS: _MADE_MINUS}.get(kind)
        return made is not None and self._time(node, made) <= self._time(node, kind)

    def _kinds(self, node: Node) -> list[int]:
        return [kind for kind in (_NAN, _PLUS, _MINUS) if self._time(node, kind)[0] != NEVER]

    def _time(self, node: Node, kind: int) -> Time:
        assert node.row is not None
        return self._first_seen[node.row][kind], node.row

    def _earliest(self, node: Node) -> Time:
        return min(self._time(node, kind) for kind in (_NAN, _PLUS, _MINUS))

    def _origin(self, node: Node, kind: int) -> Node | None:
        """Searches depth first. It only goes back in time, so it cannot cycle through a loop."""
        waiting: list[tuple[Node, int, Node | None]] = [(node, kind, None)]
        seen, last_to_blame = set(), None
        while waiting:
            node, kind, blamed = waiting.pop()
            if (node, kind) in seen:
                continue
            seen.add((node, kind))
            blamed = node if kind != _MINUS and node.operation != "result" else blamed
            causes = list(self._causes(node, kind))
            is_mask = kind == _MINUS and _is_given_infinity(node) and not self._makes(node, kind)
            if not causes and not is_mask:
                return node
            if not causes:
                last_to_blame = last_to_blame or blamed  # it turned a mask into NaN or +inf
            waiting += [(*cause, blamed) for cause in causes]
        return last_to_blame

    def _causes(self, node: Node, kind: int) -> Iterator[tuple[Node, int]]:
        """Yields the operands' earlier values that can explain this one, the likeliest last."""
        if self._makes(node, kind):
            return
        operands, now = node.operands, self._time(node, kind)
        if node.operation == "select_n":
            taken = [self._time(node, case) <= now for case in (_FROM_FIRST, _FROM_OTHERS)]
            operands = (operands[1:2] if taken[0] else []) + (operands[2:] if taken[1] else [])
        earlier = [
            (time, operand, own)
            for operand in sources(operands)
            if operand.row is not None
            for own in self._kinds(operand)
            if (time := self._time(operand, own)) < now and (own != _NAN or kind == _NAN)
        ]
        nans = [cause for cause in earlier if cause[2] == _NAN]
        for _, operand, own in sorted(nans or earlier, key=lambda cause: cause[0], reverse=True):
            yield operand, own


def _is_given_infinity(node: Node) -> bool:
    """Whether its infinity may come from an argument or a constant, and not from arithmetic."""
    return node.operation == "argument" or any(x.is_infinite for x in sources(node.operands))
