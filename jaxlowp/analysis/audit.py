"""Where a function's numbers leave the range of a format."""

import dataclasses
import functools
import math
import os
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxlowp._display import Table, Tabular
from jaxlowp._types import Tree
from jaxlowp.analysis.layers import layer_scopes
from jaxlowp.analysis.nonfinite import History
from jaxlowp.formats import FloatFormat, FormatLike, get_format
from jaxlowp.ops.hosts import gather_to_host
from jaxlowp.quant.paths import leaves_with_paths
from jaxlowp.transform.dataflow import Graph, Node
from jaxlowp.transform.notes import Note, warn_of_opaque_calls
from jaxlowp.transform.rules.audit import Audit, Statistics
from jaxlowp.transform.tracing import call_with_args, is_array, trace, with_floats_as_arrays, wraps

Row = dict[str, Any]

_MOST_LINES = 10  # of the printed table
_SHARES = "overflow", "underflow", "subnormal"


@dataclasses.dataclass(frozen=True, repr=False)
class AuditReport(Tabular):
    """What an audited function returns. It prints its worst lines, in a terminal or a notebook.

    Attributes:
        format: The format that the values were compared with.
        rows: A dict for each float operation that ran, over all iterations of a loop, in the
            program's order. It has the `operation`, `where` it is in the user's code, the layer's
            `scope`, whether it is part of a `backward` pass, the `largest` and `smallest` finite
            nonzero magnitudes (0 if there are none), and the shares of its values that in the
            format would `overflow`, `underflow` to zero, or be `subnormal`.
        first_nonfinite: The row in which a NaN or infinity that reaches the result began, or None.
            That may be an argument, which then has a row too.
        loss_scale: The largest power of two that keeps the backward pass within the format, as a
            factor on any scale that the function already applies. None without a backward pass.
    """

    format: FloatFormat
    rows: list[Row]
    first_nonfinite: Row | None
    loss_scale: float | None

    def table(self) -> Table:
        worst: dict[tuple, Row] = {}  # for each line of each layer and pass
        for row in sorted(self.rows, key=self._rank):
            worst.setdefault((row["where"], row["scope"], row["backward"]), row)
        cells = [
            [
                *(short_place(row["where"]), row["scope"], row["operation"]),
                *("backward" if row["backward"] else "forward", f"{row['largest']:.3g}"),
                *(f"{row['smallest']:.3g}", *(_percent(row[share]) for share in _SHARES)),
            ]
            for row in list(worst.values())[:_MOST_LINES]
        ]
        columns = ["where", "scope", "operation", "pass", "largest", "smallest", *_SHARES]
        title = (
            f"Range in {self.format.name}: the worst {len(cells)} of {len(self.rows)} operations"
        )
        return Table(title, columns, cells, labels=4, notes=self._findings())

    def _rank(self, row: Row) -> tuple:
        # An overflow is inherited by what follows it, so the first matters most.
        overflows = row["overflow"] > 0
        losses = () if overflows else (-row["underflow"], -row["subnormal"], -row["largest"])
        return row is not self.first_nonfinite, not overflows, *losses

    def _findings(self) -> list[str]:
        counts = (sum(row[share] > 0 for row in self.rows) for share in _SHARES[:2])
        found = ["Operations that overflow: {}. Operations that underflow: {}.".format(*counts)]
        if row := self.first_nonfinite:
            layer = f" ({row['scope']})" if row["scope"] else ""
            place = f"{row['operation']} at {short_place(row['where'])}{layer}"
            found.append(f"A NaN or infinity reaches the result. It began in {place}.")
        if self.loss_scale is not None:
            found.append(
                f"The largest loss scale that fits is 2**{math.log2(self.loss_scale):.0f}."
            )
        return found


def short_place(where: str) -> str:
    """A `file:line` without its folders."""
    return os.path.basename(where) if where.rpartition(":")[2].isdigit() else where


def _percent(share: float) -> str:
    return "<0.1%" if 0 < share < 0.001 else f"{share:.1%}" if share else "0"


def audit(fn: Callable, fmt: FormatLike = "float16") -> Callable[..., AuditReport]:
    """Makes a function that runs `fn`, and reports where its numbers leave a format's range.

    `fn` runs as written, compiled, and only statistics are kept: its result and its changes to an
    NNX module are dropped. So run it in float32 to see what float16 would lose, or under `autocast`
    to see what it does lose. Audit `jax.grad(loss)` or a training step to include the backward
    pass. Zeros, NaN and a mask's -inf count toward no share. An infinity counts as overflow in the
    operation that made it.

    Args:
        fn: A function that JAX can trace, or an NNX or Equinox model.
        fmt: A float format or its name.

    Returns:
        A function of `fn`'s arguments. Like a jitted one, it compiles on its first call.

    Examples:
        >>> report = lp.audit(lambda x: jnp.sqrt(x * x))(jnp.array([1.0, 300.0]))
        >>> [(row["operation"], row["largest"], row["overflow"]) for row in report.rows]
        [('mul', 90000.0, 0.5), ('sqrt', 300.0, 0.0)]
    """
    chosen = get_format(fmt)
    if not (isinstance(chosen, FloatFormat) and chosen.zero):
        raise ValueError(f"audit needs a float format that has a zero, not {chosen.name}.")

    @functools.partial(jax.jit, static_argnums=(0, 1))
    def compiled(structure: Any, others: tuple, arrays: list) -> tuple[Statistics, _TraceInfo]:
        given = iter(arrays)
        fn, args, kwargs = structure.unflatten([x.leaf if x else next(given) for x in others])
        return collect_statistics(fn, args, kwargs, chosen)

    @wraps(fn)
    def audited(*args: Any, **kwargs: Any) -> AuditReport:
        # A model's own parameters are arguments too, and then name its layers.
        leaves, structure = jax.tree.flatten((fn, *with_floats_as_arrays((args, kwargs))))
        others = tuple(None if is_array(x) else _Static(x) for x in leaves)
        statistics, program = compiled(structure, others, list(filter(is_array, leaves)))
        if isinstance(statistics.clock, jax.core.Tracer):
            raise TypeError(
                "An audit's report cannot be made under jit, vmap or grad. Put them inside it, "
                "as in audit(jax.grad(loss))."
            )
        warn_of_opaque_calls(program.notes, "audit", "it sees only their results", stacklevel=4)
        report = _report(jax.tree.map(gather_to_host, statistics), program, chosen)
        if not report.rows:
            warnings.warn("audit found no operation on floats.", stacklevel=2)
        return report

    return audited


class _Static:
    """Wraps a leaf that is not an array as a static argument. Most compare by identity."""

    def __init__(self, leaf: Any) -> None:
        self.leaf = leaf
        self._key = type(leaf), leaf if isinstance(leaf, int | float | str) else id(leaf)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Static) and self._key == other._key


@jax.tree_util.register_static
@dataclasses.dataclass(eq=False)
class _TraceInfo:
    """What tracing found out. As static data in the jit's result, it survives cache hits."""

    graph: Graph
    scopes: list[str]
    names: dict[Node, str]  # of the arguments
    notes: list[Note]


def collect_statistics(
    fn: Callable, args: tuple, kwargs: dict, fmt: FloatFormat
) -> tuple[Statistics, _TraceInfo]:
    """The part of an audit that is compiled."""
    traced = trace(call_with_args, (fn, args, kwargs), {})
    graph = Graph(traced.jaxpr)
    rules = Audit(fmt, graph.steps).with_state(Statistics.empty(len(graph.rows)))
    for node, x in zip(graph.arguments, traced.inputs, strict=True):
        rules.record(node, x)
    outputs = rules.run(traced.jaxpr, traced.inputs)
    for node, x in zip(graph.results, outputs, strict=True):
        rules.record(node, x)
    rules.flush()

    trees = (
        {"fn": fn} | {f"argument {i}": x for i, x in enumerate(args)} | dict(sorted(kwargs.items()))
    )
    named = [(name, path) for name, tree in trees.items() for path in _array_paths(tree)]
    # Results that are changes to an NNX module come last, and have no path.
    results = (_array_paths(traced.results(outputs)) + [()] * len(outputs))[: len(outputs)]
    scopes = layer_scopes(graph, [path for _, path in named], results)
    names = ["/".join((name, *path)) for name, path in named]
    return rules.state.value, _TraceInfo(
        graph, scopes, dict(zip(graph.arguments, names, strict=True)), rules.notes
    )


def _array_paths(tree: Tree) -> list[tuple[str, ...]]:
    """The path of each array in a tree. The leaves of a quantized array share its path."""
    paths, nodes, _ = leaves_with_paths(tree)
    pairs = zip(paths, nodes, strict=True)
    return [path for path, node in pairs for leaf in jax.tree.leaves(node) if is_array(leaf)]


def _report(statistics: Statistics, program: _TraceInfo, fmt: FloatFormat) -> AuditReport:
    graph, history = program.graph, History(np.asarray(statistics.first_seen))
    origin, counts = history.origin(graph.results), statistics.counts.tolist()
    largest, smallest = (np.asarray(x).view(np.float32).tolist() for x in statistics[1:3])
    rows, has_overflowed = {}, False
    for i, node in enumerate(graph.rows):
        total, overflow, infinite, underflow, below_normal = counts[i]
        if node is not origin and (not total or node.operation in ("argument", "result")):
            continue
        backward = node.location.backward and not node.location.recomputed
        if infinite and history.makes_infinity(node):
            overflow, has_overflowed = overflow + infinite, has_overflowed or backward
        rows[node] = {
            "operation": node.operation,
            "where": program.names.get(node) or node.location.line or node.location.framework_line,
            "scope": program.scopes[i],
            "backward": backward,
            "largest": largest[i],
            "smallest": smallest[i] if largest[i] else 0.0,
            "overflow": overflow / total,
            "underflow": underflow / total,
            "subnormal": (below_normal - underflow) / total,
        }
    top = max((row["largest"] for row in rows.values() if row["backward"]), default=0)
    scale = 2.0 ** (math.frexp(fmt.max / top)[1] - 1) if top else None
    # An infinity has no known size, so we only know that a scale of 1 is too large.
    scale = min(scale or 1, 0.5) if has_overflowed else scale
    return AuditReport(fmt, list(rows.values()), rows[origin] if origin else None, scale)
