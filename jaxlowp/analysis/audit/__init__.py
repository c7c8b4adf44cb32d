"""Where a function's numbers leave the range of a format."""

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxlowp._display import Table, Tabular
from jaxlowp._types import Leaf
from jaxlowp._warnings import warn
from jaxlowp.analysis.audit.interpreter import Program, Statistics, collect_statistics
from jaxlowp.analysis.audit.rows import Row, findings
from jaxlowp.formats import Format
from jaxlowp.formats.names import FormatLike, get_format
from jaxlowp.ops.hosts import gather_to_host
from jaxlowp.program.sites import OURS, short_place
from jaxlowp.program.tracing import Invocation, is_array
from jaxlowp.transform.core.notes import warn_of_opaque_calls
from jaxlowp.transform.core.wrapper import transformed

_MOST_LINES = 10  # of the printed table
_SHARES = "overflow", "underflow", "subnormal"


@dataclasses.dataclass(frozen=True, repr=False)
class AuditReport(Tabular):
    """What an audited function returns. It prints its worst lines, in a terminal or a notebook.

    Attributes:
        format: The format that the values were compared with.
        rows: A dict for each float argument, constant and operation that ran, over all iterations
            of a loop, in the program's order. It has the `operation`, its `dtype`, `where` it is in
            the user's code, the layer's `scope`, any `parameter` that it reads, whether it is part
            of a `backward` pass, the `largest` and `smallest` finite nonzero magnitudes (0 if there
            are none), and the shares of its values that in the format would `overflow`, `underflow`
            to zero, or be `subnormal`. Under a recipe, each quantized operand has a row whose
            operation is `"quantize"`, with its `operand` and `sqnr_db`. There, `underflow` is the
            share that its scheme rounds to zero.
        first_nonfinite: The row in which a NaN or infinity that reaches the result began, or None.
        loss_scale: The largest power of two that keeps the backward pass within the format, as a
            factor on any scale that the function already applies. None without a backward pass.
    """

    format: Format
    rows: list[Row]
    first_nonfinite: Row | None
    loss_scale: float | None

    @property
    def operations(self) -> list[Row]:
        """The rows other than those of arguments and constants."""
        return [row for row in self.rows if row["operation"] not in ("argument", "constant")]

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
        shown = f"the worst {len(cells)} of {len(self.rows)} rows"
        title = f"Range in {self.format.name}: {shown}"
        return Table(title, columns, cells, labels=4, notes=self._findings())

    def _rank(self, row: Row) -> tuple:
        # An overflow is inherited by what follows it, so the first matters most.
        overflows = row["overflow"] > 0
        losses = () if overflows else (-row["underflow"], -row["subnormal"], -row["largest"])
        is_real = overflows and float(jnp.finfo(row["dtype"]).max) <= self.format.max
        return (
            row is not self.first_nonfinite,
            row["where"] == OURS,
            not is_real,
            not overflows,
            *losses,
        )

    def _findings(self) -> list[str]:
        counts = (sum(row[share] > 0 for row in self.rows) for share in _SHARES[:2])
        found = ["Rows that overflow: {}. Rows that underflow: {}.".format(*counts)]
        if row := self.first_nonfinite:
            layer = f" ({row['scope']})" if row["scope"] else ""
            place = f"{row['operation']} at {short_place(row['where'])}{layer}"
            found.append(f"A NaN or infinity reaches the result. It began in {place}.")
        for operand in ("weights", "activations", "gradients"):
            if own := [row for row in self.rows if row.get("operand") == operand]:
                row = min(own, key=lambda row: row["sqnr_db"])
                place = " ".join(filter(None, (short_place(row["where"]), row["scope"])))
                found.append(
                    f"The worst quantized {operand} keep {row['sqnr_db']:.1f} dB, at {place}."
                )
        if self.loss_scale is not None:
            exponent = math.log2(self.loss_scale)
            found.append(f"The largest loss scale that fits is 2**{exponent:.0f}.")
        return found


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
        fmt: A format or its name. In one that clamps, what lies past its ends counts as overflow.

    Returns:
        A function of `fn`'s arguments. Like a jitted one, it compiles on its first call. Given a
        plain object, which may have changed since, it compiles on each.

    Examples:
        >>> report = lp.audit(lambda x: jnp.sqrt(x * x))(jnp.array([1.0, 300.0]))
        >>> [(row["operation"], row["largest"], row["overflow"]) for row in report.rows]
        [('argument', 300.0, 0.0), ('mul', 90000.0, 0.5), ('sqrt', 300.0, 0.0)]
    """
    chosen = get_format(fmt)

    def collect(structure: Any, others: tuple, arrays: list) -> tuple[Statistics, Program]:
        given = iter(arrays)
        leaves = [other[1] if other else next(given) for other in others]
        return collect_statistics(structure.unflatten(leaves), chosen)

    cached = jax.jit(collect, static_argnums=(0, 1))

    def run(call: Invocation) -> AuditReport:
        leaves, structure = jax.tree.flatten(call.with_floats_as_arrays())
        others = tuple(None if is_array(x) else (type(x), x) for x in leaves)
        if all(is_array(x) or _is_immutable(x) for x in leaves):
            compiled: Callable = functools.partial(cached, structure, others)
        else:
            compiled = jax.jit(functools.partial(collect, structure, others))
        statistics, program = compiled(list(filter(is_array, leaves)))
        if isinstance(statistics.clock, jax.core.Tracer):
            raise TypeError(
                "An audit's report cannot be made under jit, vmap or grad. Put them inside it, "
                "as in audit(jax.grad(loss))."
            )
        warn_of_opaque_calls(program.notes, "audit", "it sees only their results")
        report = AuditReport(
            chosen, *findings(jax.tree.map(gather_to_host, statistics), program, chosen)
        )
        if not report.operations:
            warn("audit found no operation on floats.")
        return report

    return transformed(fn, run)


def _is_immutable(leaf: Leaf) -> bool:
    """Whether a compiled audit can be cached on it: it is a function, or hashes by its value."""
    if isinstance(leaf, type | functools.partial) or inspect.isroutine(inspect.unwrap(leaf)):
        return True
    try:
        return hash(leaf) != object.__hash__(leaf)
    except TypeError:
        return False
