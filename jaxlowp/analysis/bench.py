"""Times each operation on the attached device: as a kernel, as XLA, and in plain bfloat16."""

import concurrent.futures
import dataclasses
import functools
import os
import platform
import re
import time
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxlowp._display import Table, progress_bar
from jaxlowp._jax.compat import versions
from jaxlowp._jax.lowering import has_kernel
from jaxlowp._types import Key, Tree
from jaxlowp.backends.kernels import trial
from jaxlowp.ops.choose import without_kernels
from jaxlowp.ops.convert import encode
from jaxlowp.ops.products.api import matmul
from jaxlowp.ops.quantize import dequantize, quantize

SCHEMES = "mxfp4", "nvfp4", "int4", "mxfp8", "int8"
FEW = 8  # rows, as in generating text
# One program makes the call on several sets of arguments, and is launched several times. That
# hides the cost of a launch, and keeps a weight from staying in the cache.
_SETS, _LAUNCHES, _ROUNDS = 8, 8, 3


class TimedCall(NamedTuple):
    """A function, and one that makes its arguments from a key."""

    fn: Callable
    make: Callable[[Key], tuple]
    donate: tuple[int, ...] = ()  # arguments, which the results in the same places replace


class Comparison(NamedTuple):
    name: str
    ours: TimedCall
    baseline_name: str
    baseline: TimedCall


class Timing(NamedTuple):
    """Seconds for a call. If it takes a kernel, that is what jaxlowp chooses."""

    xla: float
    kernel: float | None

    @property
    def chosen(self) -> float:
        return self.xla if self.kernel is None else self.kernel


@dataclasses.dataclass(frozen=True)
class CallFactory:
    """Builds calls on a square bfloat16 weight, which `prepare` converts to their operand."""

    size: int

    def normal(self, key: Key, rows: int | None = None) -> jax.Array:
        return jax.random.normal(key, (rows or self.size, self.size), jnp.bfloat16)

    def alone(self, fn: Callable, prepare: Callable = lambda w: w) -> TimedCall:
        return TimedCall(fn, lambda key: (prepare(self.normal(key)),))

    def product(self, rows: int, fn: Callable, prepare: Callable = lambda w: w) -> TimedCall:
        return TimedCall(fn, lambda key: (self.normal(key, rows), prepare(self.normal(key))))


def operations(size: int) -> Iterator[Comparison]:
    """Yields what `bench` times. Conversions are compared with plain narrowing and widening."""
    on, half = CallFactory(size), size // 2
    narrow = "narrowing", on.alone(lambda w: (w.view(jnp.uint16) >> 8).astype(jnp.uint8))
    widen = "widening", on.alone(lambda c: c.astype(jnp.uint16) << 8, narrow[1].fn)
    few, many = (("bfloat16", on.product(rows, jnp.matmul)) for rows in (FEW, half))
    yield Comparison("encode e4m3", on.alone(lambda w: encode(w, "e4m3")), *narrow)
    for scheme in SCHEMES:
        for axis in (-2, -1):
            name = f"{scheme}, axis {axis}"
            pack = functools.partial(quantize, scheme=scheme, axis=axis)
            times: Callable = matmul if axis == -2 else lambda x, q: x @ q.T
            yield Comparison(f"quantize {name}", on.alone(pack), *narrow)
            yield Comparison(f"dequantize {name}", on.alone(dequantize, pack), *widen)
            yield Comparison(f"{FEW} rows @ {name}", on.product(FEW, times, pack), *few)
            if axis == -2 and scheme in ("mxfp4", "int8"):
                yield Comparison(f"{half} rows @ {name}", on.product(half, times, pack), *many)
    for scheme in ("int8", "fp8"):
        pack = functools.partial(quantize, scheme=scheme, axis=0)
        both = on.product(half, lambda x, q: quantize(x, q.scheme) @ q, pack)
        yield Comparison(f"{half} {scheme} rows @ {scheme}", both, *many)


def matching(rows: Iterable[Comparison], pattern: str) -> list[Comparison]:
    try:
        found = [row for row in rows if re.search(pattern, row.name)]
    except re.error as error:
        raise ValueError(f"pattern {pattern!r} is not a regular expression: {error}.") from None
    if not found:
        raise ValueError(f"pattern {pattern!r} matches no operation; try 'quantize' or 'mxfp4'.")
    return found


def time_calls(calls: Iterable[TimedCall], progress: bool = True) -> dict[TimedCall, Timing]:
    """Compiles all, and only then times each, so that compiling disturbs no timing."""
    distinct = list(dict.fromkeys(calls))
    # A CPU takes so long over each call that launching it does not count.
    sets, launches = (1, 1) if jax.default_backend() == "cpu" else (_SETS, _LAUNCHES)
    timings = {}
    with progress_bar("Timing", 2 * len(distinct), progress) as advance:
        with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
            jobs = [[pool.submit(p.compile) for p in _lowered(c, sets, advance)] for c in distinct]
        for call, compiling in zip(distinct, jobs, strict=True):
            make, *programs = (job.result() for job in compiling)
            xla, *kernel = (_seconds(call, make, p, sets, launches) for p in programs)
            timings[call] = Timing(xla, kernel[0] if kernel else None)
            advance()
    return timings


def _lowered(call: TimedCall, sets: int, advance: Callable[[], None]) -> list[jax.stages.Lowered]:
    """Lowers `call.make`, the call without kernels, and the call with them if it uses any."""

    def lower() -> jax.stages.Lowered:
        def program(*args: Tree) -> Tree:  # a new function each time, which JAX has not cached
            return [fn(*one) for one in zip(*args, strict=True)]

        return jax.jit(program, donate_argnums=call.donate).lower(*([x] * sets for x in inputs))

    fn, key = jax.jit(call.fn), jax.random.key(0)
    with without_kernels():
        make, inputs = jax.jit(call.make).lower(key), jax.eval_shape(call.make, key)
        programs = [make, lower()]
    if has_kernel(chosen := lower()):
        programs.append(chosen)
    advance()
    return programs


def _seconds(call: TimedCall, make: Callable, program: Callable, sets: int, launches: int) -> float:
    made = [make(jax.random.key(seed)) for seed in range(sets)]
    args, times = [list(column) for column in zip(*made, strict=True)], []
    for _ in range(1 + _ROUNDS):
        start = time.perf_counter()
        for _ in range(launches):
            results = program(*args)
            for i in call.donate:
                args[i] = [result[i] for result in results]
        jax.block_until_ready(results)
        times.append((time.perf_counter() - start) / (launches * sets))
    return min(times[1:])  # the first round warms up


def report(rows: list[Comparison], timings: dict[TimedCall, Timing], title: str) -> str:
    """Markdown for a bug report."""

    def cells(row: Comparison) -> list[str]:
        ours, base = timings[row.ours], timings[row.baseline].chosen
        times = ["" if t is None else f"{t * 1e6:,.0f}" for t in (ours.kernel, ours.xla, base)]
        chosen = "XLA" if ours.kernel is None else "kernel"
        return [row.name, chosen, row.baseline_name, *times, f"{ours.chosen / base:.2f}×"]

    device = jax.local_devices()[0]
    columns = ["work", "chosen", "baseline", "kernel µs", "XLA µs", "baseline µs", "ratio"]
    lines = [
        f"{device.device_kind} ({device.platform}), one of {jax.device_count()} devices",
        f"{versions(device)}, Python {platform.python_version()}",
        f"{trial.SWITCH}={os.environ.get(trial.SWITCH) or 1}",
        str(Table(title, columns, list(map(cells, rows)), labels=3)),
        *(f"The {f.kernel} failed its trial: {f.cause}" for f in trial.failures()),
    ]
    return "\n".join(["```", *lines, "```"])


def bench(pattern: str = "", size: int | None = None) -> str:
    """The report for the operations that match. By default a CPU gets a smaller weight."""
    if size is None:
        size = 2048 if jax.default_backend() == "cpu" else 8192
    if size < 2:
        raise ValueError(f"size must be at least 2, not {size}.")
    rows = matching(operations(size), pattern)
    timings = time_calls(call for row in rows for call in (row.ours, row.baseline))
    return report(rows, timings, f"A {size} × {size} bfloat16 weight")
