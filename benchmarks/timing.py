"""Times functions side by side, and prints each as a ratio to its baseline."""

import importlib.util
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

    def run(self, clock=time.perf_counter):
        start = clock()
        result = jax.block_until_ready(self.fn(*self.args))
        seconds = clock() - start
        if self.carries:
            self.args = result, *self.args[1:]
        return seconds


def race(*jobs, rounds=ROUNDS, clock=time.perf_counter):
    """Each job's best time. They take turns, so that a busy spell slows all alike."""
    best = map(min, zip(*([job.run(clock) for job in jobs] for _ in range(rounds)), strict=True))
    return [
        Timing(s, j.compile_seconds, j.temporary_bytes) for s, j in zip(best, jobs, strict=True)
    ]


class Results:
    """A table of ratios, each from a race against its baseline."""

    def __init__(self, title):
        self.title, self.rows = title, []

    def add(self, work, job, baseline_name, baseline):
        ours, theirs = race(job, baseline)
        SECONDS[work] = ours.seconds
        times = [f"{1000 * t.seconds:.1f}" for t in (ours, theirs)]
        ratio = f"{ours.seconds / theirs.seconds:.3g}×"
        self.rows.append([work, baseline_name, *times, ratio, f"{ours.compile_seconds:.2f}"])
        return ours

    def table(self):
        columns = ["work", "baseline", "ms", "baseline ms", "time", "compile s"]
        return Table(self.title, columns, self.rows, labels=2)


def installed(package):
    found = importlib.util.find_spec(package) is not None
    if not found:
        print(f"({package} is not installed, so its figures are left out)")
    return found
