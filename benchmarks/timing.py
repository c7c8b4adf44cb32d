"""Times functions side by side, and prints each as a ratio to its baseline."""

import time
from typing import NamedTuple

import jax

from jaxlowp._display import Table

ROUNDS = 15
SECONDS = {}  # the time of each piece of work so far


class Timing(NamedTuple):
    seconds: float
    compile_seconds: float
    temporary_bytes: int


class Job:
    """A jitted call. With `carries`, its first argument is donated and replaced by its result."""

    def __init__(self, fn, *args, carries=False, on_host=False):
        self.args, self.carries, self.compile_seconds, self.temporary_bytes = args, carries, 0, 0
        self.fn = fn
        if not on_host:
            start = time.perf_counter()
            self.fn = jax.jit(fn, donate_argnums=(0,) * carries).lower(*args).compile()
            self.compile_seconds = time.perf_counter() - start
            self.temporary_bytes = self.fn.memory_analysis().temp_size_in_bytes

    def run(self):
        start = time.perf_counter()
        result = jax.block_until_ready(self.fn(*self.args))
        seconds = time.perf_counter() - start
        if self.carries:
            self.args = result, *self.args[1:]
        return seconds


def race(*jobs, rounds=ROUNDS):
    """Each job's best time. They take turns, so that a busy spell slows all alike."""
    best = map(min, zip(*([job.run() for job in jobs] for _ in range(rounds)), strict=True))
    return [
        Timing(s, j.compile_seconds, j.temporary_bytes) for s, j in zip(best, jobs, strict=True)
    ]


class Results:
    """A table of ratios. Each row has either a least speed-up or a greatest slow-down as target."""

    def __init__(self, title):
        self.title, self.rows = title, []

    def add(self, work, job, baseline_name, baseline, *, faster=None, within=None, rounds=ROUNDS):
        ours, theirs = race(job, baseline, rounds=rounds)
        SECONDS[work] = ours.seconds
        ratio = ours.seconds / theirs.seconds
        as_speed = faster is not None or (within is None and ratio < 1)
        result = f"{1 / ratio:.2f}× as fast" if as_speed else f"{ratio:.2f}× the time"
        target = ""
        if faster or within:
            met = ratio <= (within or 1 / faster)
            target = f"{faster or within}×{'' if met else ' MISSED'}"
        times = [f"{1000 * t.seconds:.1f}" for t in (ours, theirs)]
        self.rows.append(
            [work, baseline_name, *times, result, target, f"{ours.compile_seconds:.2f}"]
        )
        return ours

    def table(self):
        columns = ["work", "baseline", "ms", "baseline ms", "ratio", "target", "compile s"]
        return Table(self.title, columns, self.rows, labels=2)
