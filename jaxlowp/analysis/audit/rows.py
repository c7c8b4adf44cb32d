"""Turns an audit's statistics into the rows of its report."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxlowp._jax.names import SELECTING
from jaxlowp.analysis.audit.interpreter import Program, Statistics
from jaxlowp.analysis.audit.nonfinite import History
from jaxlowp.analysis.audit.quantizers import Losses
from jaxlowp.formats import Format
from jaxlowp.ops.ranges import HostRange, host_range, is_mask, is_tiny, magnitude_in
from jaxlowp.program.graph import Node, sources
from jaxlowp.program.sites import Site

Row = dict[str, Any]

_PASSES_MASKS = SELECTING | {"add", "sub", "mul", "div", "convert_element_type", "result"}


def findings(
    statistics: Statistics, program: Program, fmt: Format
) -> tuple[list[Row], Row | None, float | None]:
    """The rows, the one in which a NaN or infinity began, and the loss scale."""
    history, graph = History(np.asarray(statistics.first_seen)), program.graph
    origin, counts = history.origin(graph.results), statistics.counts.tolist()
    extremes = np.stack(statistics[1:4], 1).tolist()
    rows, masks, has_overflowed = dict[Node, Row](), set[Node](), False
    for i, node in enumerate(graph.rows):
        total, overflow, masked_overflow, infinite, poles, underflow, below_normal = counts[i]
        if not total:
            continue
        kind = program.kinds[node]
        largest, smallest, masked = (magnitude_in(bits, kind.measured) for bits in extremes[i])
        if masked and _holds_masks(node, masks):
            masks.add(node)
        else:
            largest, overflow = max(largest, masked), overflow + masked_overflow
        if node is not origin and (node.operation == "result" or node in program.scales):
            continue
        # No scale cures a division by zero, and a branch that vmap discards is full of them.
        made = infinite + poles * (node is origin)
        if made and (kind.is_elementwise or history.makes_infinity(node)):
            overflow += made
            has_overflowed |= node.site.backward and infinite > 0
        found = HostRange(
            largest, smallest if largest else 0.0, total, overflow, underflow, below_normal
        )
        rows[node] = _row(node.operation, kind.dtype, node.site, found)
    top = max((row["largest"] for row in rows.values() if row["backward"]), default=0)
    scale = 2.0 ** (math.frexp(fmt.max)[1] - math.frexp(top)[1]) if top else None
    scale = scale and scale / (1 + (scale * top > fmt.max))
    # An infinity has no known size, so we only know that a scale of 1 is too large.
    scale = min(scale or 1, 0.5) if has_overflowed else scale
    listed = _in_order(graph.nodes, rows, _quantizer_rows(statistics.losses, program), origin, fmt)
    return list(listed), rows[origin] if origin else None, scale


def _quantizer_rows(losses: Losses, program: Program) -> dict[Node, list[Row]]:
    rows = dict[Node, list[Row]]()
    for (node, role), values in zip(program.quantizers, np.stack(losses, 1).tolist(), strict=True):
        if (own := Losses(*values)).count:
            smallest = own.smallest if own.largest else 0.0
            found = HostRange(own.largest, smallest, own.count, 0, own.flushed, own.flushed)
            row = _row("quantize", np.dtype(np.float32), node.site, found)
            extra = {"backward": role.backward, "operand": role.operand, "sqnr_db": own.sqnr_db}
            rows.setdefault(node, []).append(row | extra)
    return rows


def _in_order(
    nodes: list[Node],
    rows: dict[Node, Row],
    quantizers: dict[Node, list[Row]],
    origin: Node | None,
    fmt: Format,
) -> Iterator[Row]:
    # A parameter that overflows is named by the row of a reader that overflows too.
    named = {
        name
        for node, row in rows.items()
        if row["overflow"] and node.operation != "argument"
        for name in node.site.parameters
    }
    for node in nodes:
        ran = node in rows or node.row is None
        for value in node.constants if ran else ():
            x = np.stack([value.real, value.imag]) if np.iscomplexobj(value) else value
            if (found := host_range(x[~is_mask(x) & ~is_tiny(x)], fmt)).count:
                site = node.site._replace(
                    parameters=(), transposed=False
                )  # no loss scale reaches it
                yield _row("constant", value.dtype, site, found._replace(count=x.size))
        yield from quantizers.get(node, ())
        is_argument = node.operation == "argument" and node is not origin
        if node in rows and not (
            is_argument and rows[node]["overflow"] and node.site.parameter in named
        ):
            yield rows[node]


def _row(operation: str, dtype: np.dtype, site: Site, found: HostRange) -> Row:
    return {
        "operation": operation,
        "dtype": dtype.name,
        "where": site.where or site.parameter,
        "scope": site.layer,
        "parameter": site.parameter,
        "backward": site.backward,
        "largest": found.largest,
        "smallest": found.smallest,
        "overflow": found.overflow / found.count,
        "underflow": found.underflow / found.count,
        "subnormal": (found.below_normal - found.underflow) / found.count,
    }


def _holds_masks(node: Node, masks: set[Node]) -> bool:
    """Whether its very negative values come from a constant or an argument, and not arithmetic."""
    inherits = any(x.is_mask or x in masks for x in sources(node.operands))
    return node.operation == "argument" or (inherits and node.operation in _PASSES_MASKS)
