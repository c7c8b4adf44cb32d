"""Which lines of a function need their precision."""

import dataclasses
import linecache
import math
import numbers
import re
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

from jaxlowp._checks import check_choice
from jaxlowp._display import Table, Tabular, progress_bar
from jaxlowp._frameworks.recognize import is_users_file
from jaxlowp._types import Tree
from jaxlowp._warnings import warn
from jaxlowp.codec.dtypes import is_float
from jaxlowp.formats.names import FormatLike
from jaxlowp.ops.hosts import gather_to_host
from jaxlowp.program import skipping
from jaxlowp.program.graph import Node
from jaxlowp.program.sites import Site, is_line, short_place
from jaxlowp.program.tracing import Invocation, is_array
from jaxlowp.transform.core.notes import Switched, of_kind
from jaxlowp.transform.core.wrapper import transformed
from jaxlowp.transform.simulate.settings import Settings

_MOST_LINES = 10  # of the printed table
_LONGEST_SOURCE = 70  # characters
_OPTIONS = "rounding", "saturate", "accumulate", "key", "skip"
Positions = frozenset[int]  # of switches


@dataclasses.dataclass(frozen=True, repr=False)
class BlameReport(Tabular):
    """What `blame` found. It prints its worst lines, in a terminal or a notebook.

    Attributes:
        error: The error with every site rounded, which is `simulate`'s.
        rows: A dict for each site, worst first. It has `where` it is, its layer's `scope`, the
            line's `source` text, and the `error` when it alone is rounded.
        skip: With a tolerance, patterns with which `simulate` meets it on these inputs.
        remaining_error: The error with those skipped.
        runs: How many times the function ran.
    """

    error: float
    rows: list[dict[str, Any]]
    skip: tuple[str, ...]
    remaining_error: float
    runs: int

    def table(self) -> Table:
        cells = [
            [
                short_place(row["where"]),
                row["scope"],
                _shortened(row["source"]),
                f"{row['error']:.3g}",
            ]
            for row in self.rows[:_MOST_LINES]
        ]
        title = (
            f"Error {self.error:.3g}: the worst {len(cells)} of {len(self.rows)} sites, each alone"
        )
        advice = f"With skip={list(self.skip)}, the error is {self.remaining_error:.3g}."
        return Table(
            title, ["where", "scope", "source", "error"], cells, 3, [advice] if self.skip else []
        )


def blame(
    fn: Callable,
    fmt: FormatLike | None = None,
    *,
    tolerance: float | None = None,
    metric: Callable[[Tree, Tree], Any] | None = None,
    **options: Any,
) -> Callable[..., BlameReport]:
    """Makes a function that ranks the lines of `fn` by the error that rounding them causes.

    A site is a line of a layer, or an argument. One program is compiled, in which each site's
    rounding can be switched off, and it runs about once for each. The right result is the one with
    nothing rounded. NaN is the worst error, and so is a run that raises, as a solver's may. An
    infinity or a NaN that the right result also has is no error. Changes to an NNX model are
    dropped.

    Args:
        fn: A function that JAX can trace, or a model.
        fmt: A format or its name, as for `simulate`.
        tolerance: If given, it also finds a small set of sites to skip, with which the error is no
            greater. That holds for the inputs given, so `vmap` the function to cover several.
        metric: The error of a result, as `metric(got, right)`. By default it is the norm of the
            difference over that of the right result, in all its floats.
        **options: `rounding`, `saturate`, `accumulate`, `key` and `skip`, as for `simulate`.

    Examples:
        >>> def gap(times):
        ...     return times["end"] - times["start"]
        >>> report = lp.blame(gap, "float16", tolerance=0.01)({"start": 1000.0, "end": 1000.125})
        >>> report.error, report.rows[0]["where"], report.skip
        (1.0, 'argument 0/end', ('^argument 0/end$',))
    """
    for name in options:
        check_choice("option", name, _OPTIONS)
    patterns = skipping.as_patterns(options.pop("skip", ()))
    settings = Settings.of(fmt, **options)
    if not (tolerance is None or (isinstance(tolerance, numbers.Real) and tolerance >= 0)):
        raise ValueError(f"tolerance must be a number that is 0 or more, not {tolerance!r}.")
    if not (metric is None or callable(metric)):
        raise TypeError(f"metric must be a function of two results, not {metric!r}.")

    def run(call: Invocation) -> BlameReport:
        if isinstance(jax.jit(lambda: 0)(), jax.core.Tracer) or any(
            isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(call)
        ):
            raise TypeError(
                "blame's report cannot be made under jit, vmap or grad. Put them inside it, "
                "as in blame(jax.grad(loss), ...)."
            )
        return _report(_Program(settings, call, patterns, metric or _relative_error), tolerance)

    return transformed(fn, run)


class _Program:
    """A function that is compiled with a switch for each distinct site, and its error under any."""

    def __init__(
        self, settings: Settings, call: Invocation, patterns: tuple, metric: Callable
    ) -> None:
        simulation = settings.prepare(call)
        self._traced, self._metric, self.patterns = simulation.traced, metric, patterns
        graph = skipping.graph_of(simulation.call, self._traced)
        skipping.warn_of_unused(patterns, graph)
        positions: dict[Site, int] = {}

        def switch(node: Node) -> skipping.Skipped:
            if any(skipping.matches(pattern, node.site) for pattern in patterns):
                return True
            site = Site(
                node.site.where or "jax", owner=node.site.layer, parameters=node.site.parameters
            )
            return skipping.Switch(positions.setdefault(site, len(positions)))

        arguments = list(map(switch, graph.arguments))
        selection = skipping.selection_of(graph.steps, switch, skipping.Switch(-1))
        used: set[int] = set()

        def switched(switches: jax.Array, inputs: list) -> list:
            outputs, notes = simulation.run(inputs, selection, arguments, switches)
            used.update(note.position for note in of_kind(notes, Switched))
            return outputs

        self._run, self._count = jax.jit(switched), len(positions)
        self._right, self.errors = self._result(Positions()), dict[Positions, float]()
        self.sites = {position: site for site, position in positions.items() if position in used}
        self.advance: Callable[[], None] = lambda: None

    def _result(self, rounded: Positions) -> Tree:
        switches = np.isin(np.arange(self._count + 1), list(rounded))
        switches[-1] = bool(rounded)  # for a constant that the function returns
        outputs = self._run(switches, list(self._traced.inputs.values()))
        return self._traced.preview(jax.block_until_ready(outputs))

    def error(self, rounded: Iterable[int]) -> float:
        if (key := Positions(rounded)) not in self.errors:
            try:
                got = self._result(key)
            except (jax.errors.JaxRuntimeError, ValueError):  # from a callback that checks values
                self.errors[key] = math.nan
            else:
                self.errors[key] = float(np.max(self._metric(got, self._right)))
            self.advance()
        return self.errors[key]

    def matching(self, pattern: str) -> Positions:
        (parsed,) = skipping.as_patterns(pattern)
        return Positions(i for i, site in self.sites.items() if skipping.matches(parsed, site))


def _report(program: _Program, tolerance: float | None) -> BlameReport:
    groups: dict[tuple[str, str], list[int]] = {}
    for position, site in program.sites.items():
        groups.setdefault((site.where, site.layer), []).append(position)
    searching = 0 if tolerance is None else 4 * len(groups).bit_length()
    with progress_bar("Blaming", len(groups) + 1 + searching) as program.advance:
        total = program.error(program.sites)
        errors = {place: program.error(positions) for place, positions in groups.items()}
        places = sorted(
            errors, key=lambda place: -np.nan_to_num(errors[place], nan=np.inf, posinf=1e308)
        )
        found, remaining = list[str](), total
        if tolerance is not None and not total <= tolerance:
            candidates = dict.fromkeys(_pattern(program, *place) for place in places)
            found, remaining = _small_set(program, list(candidates), tolerance)
    rows = [
        {"where": w, "scope": s, "source": _source(w), "error": errors[w, s]} for w, s in places
    ]
    skip = (*(getattr(p, "pattern", p) for p in program.patterns), *found)
    return BlameReport(total, rows, skip, remaining, len(program.errors) + 1)


def _pattern(program: _Program, where: str, layer: str) -> str:
    """Of the patterns for a site's line and for its layer, the user's own that selects less."""
    if not is_line(where):
        own = _exactly(where)
    elif program.matching(short_place(where)) == program.matching(where):
        own = short_place(where)
    else:
        own = where
    is_argument = any(where in site.parameters for site in program.sites.values())
    if is_argument or not layer:
        return own
    if not is_users_file(where):
        return _exactly(layer)
    return min(own, _exactly(layer), key=lambda pattern: len(program.matching(pattern)))


def _exactly(name: str) -> str:
    return "^" + re.escape(name).replace("\\ ", " ") + "$"


def _small_set(
    program: _Program, candidates: list[str], tolerance: float
) -> tuple[list[str], float]:
    """Skips the worst sites until the tolerance is met, and then drops those that it can."""
    selected = {pattern: program.matching(pattern) for pattern in candidates}

    def error(patterns: list[str]) -> float:
        return program.error(set(program.sites).difference(*map(selected.get, patterns)))  # type: ignore[arg-type]

    count = 1
    while count < len(candidates) and not error(candidates[:count]) <= tolerance:
        count *= 2
    kept = candidates[:count]
    if not error(kept) <= tolerance:
        warn(f"No set of sites meets the tolerance: unrounded, the error is {error(kept):.3g}.")
        return kept, error(kept)
    # Dropping runs of patterns, from the least guilty, takes few runs where few matter.
    size = len(kept)
    while size := size // 2:
        for end in range(len(kept), 0, -size):
            if error(fewer := kept[: max(end - size, 0)] + kept[end:]) <= tolerance:
                kept = fewer
    return kept, error(kept)


def _relative_error(got: Tree, right: Tree) -> float:
    pairs = [
        (a, b)
        for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(right), strict=True)
        if is_array(b) and not jax.dtypes.issubdtype(b.dtype, jax.dtypes.prng_key)
    ]
    floats = [(a, b) for a, b in pairs if is_float(b.dtype) or b.dtype.kind == "c"]
    differences, sizes = [0.0], [0.0]
    with np.errstate(all="ignore"):
        for pair in floats or pairs:
            a, b = (
                np.asarray(gather_to_host(x), complex if x.dtype.kind == "c" else float)
                for x in pair
            )
            agree = (a == b) | (np.isnan(a) & np.isnan(b))
            differences.append(float(np.linalg.norm(np.where(agree, 0, a - b).ravel())))
            sizes.append(float(np.linalg.norm(b[np.isfinite(b)])))
    difference, size = float(np.linalg.norm(differences)), float(np.linalg.norm(sizes))
    return difference / size if size else difference


def _source(where: str) -> str:
    file, _, line = where.rpartition(":")
    return linecache.getline(file, int(line)).strip() if is_line(where) else ""


def _shortened(text: str) -> str:
    return text if len(text) <= _LONGEST_SOURCE else text[: _LONGEST_SOURCE - 1] + "…"
