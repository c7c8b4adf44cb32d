"""Times the work of `estimates.py` on the attached GPU or TPU, beside its baselines and qwix."""

import argparse
import concurrent.futures
import re
import time

import jax

from jaxlowp._display import Table
from jaxlowp.analysis.verify import device_name

import workloads

# One program makes the call on several sets of arguments. That hides the cost of a launch, and
# keeps a weight from staying in the cache.
SETS, LAUNCHES, ROUNDS = 8, 8, 3


def compiled(call):
    inputs, fn = jax.eval_shape(call.make, jax.random.key(0)), jax.jit(call.fn)
    program = jax.jit(
        lambda *args: [fn(*one) for one in zip(*args, strict=True)], donate_argnums=call.donate
    )
    make = jax.jit(call.make).lower(jax.random.key(0)).compile()
    return make, program.lower(*([x] * SETS for x in inputs)).compile()


def seconds(call, make, program):
    sets = [make(jax.random.key(seed)) for seed in range(SETS)]
    args, times = [list(column) for column in zip(*sets, strict=True)], []
    for _ in range(1 + ROUNDS):
        start = time.perf_counter()
        for _ in range(LAUNCHES):
            results = program(*args)
            for i in call.donate:
                args[i] = [result[i] for result in results]
        jax.block_until_ready(results)
        times.append((time.perf_counter() - start) / (LAUNCHES * SETS))
    return min(times[1:])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="only the rows that match it")
    pattern = parser.parse_args().pattern
    rows = [r for r in (*workloads.operations(), *workloads.models()) if re.search(pattern, r.name)]
    calls = list({call for row in rows for call in (row.ours, row.baseline, row.qwix) if call})
    with concurrent.futures.ThreadPoolExecutor() as pool:
        programs = list(pool.map(compiled, calls))
    times = {call: seconds(call, *pair) for call, pair in zip(calls, programs, strict=True)}

    def cells(row):
        ours, base = times[row.ours], times[row.baseline]
        theirs = f"{times[row.qwix] / base:.2f}×" if row.qwix else ""
        return [
            row.name,
            row.baseline_name,
            f"{ours * 1e6:.0f}",
            f"{base * 1e6:.0f}",
            f"{ours / base:.2f}×",
            theirs,
        ]

    columns = ["work", "baseline", "µs", "its µs", "ratio", "qwix"]
    print(Table(device_name(), columns, list(map(cells, rows)), labels=2))


if __name__ == "__main__":
    main()
