"""What the real compiler for a TPU v5e or an H100 expects our calls to cost. Nothing is timed.

.ci/offline python benchmarks/estimates.py v5e   # with jax[tpu] installed
.ci/offline python benchmarks/estimates.py h100  # with jax[cuda12]
"""

import argparse
import functools
import os
import re
import tempfile

import jax

from jaxlowp._display import Table

import chips
import hlo
import workloads


def main(dumps):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("chip", choices=["v5e", "h100"])
    parser.add_argument("pattern", nargs="?", default="", help="only the rows that match it")
    args = parser.parse_args()
    os.environ["LIBTPU_INIT_ARGS"], on_tpu = hlo.dump_flags(dumps), args.chip == "v5e"

    @functools.cache
    def estimate(call):
        inputs = jax.eval_shape(call.make, jax.random.key(0))
        traced, compiled = chips.compile_for(args.chip, call.fn, *inputs, donate=call.donate)
        cost = hlo.cycles(traced, compiled, dumps) if on_tpu else hlo.bytes_moved(compiled)
        return cost, compiled.memory_analysis()

    def cells(row):
        (ours, memory), (base, base_memory) = estimate(row.ours), estimate(row.baseline)
        theirs = f"{estimate(row.qwix)[0] / base:.2f}×" if row.qwix else ""
        sizes = [
            f"{m.argument_size_in_bytes / 2**20:.0f} + {m.temp_size_in_bytes / 2**20:.0f}"
            for m in (memory, base_memory)
        ]
        costs = f"{ours / 1e6:.3g}", f"{base / 1e6:.3g}", f"{ours / base:.2f}×"
        return [row.name, row.baseline_name, *costs, theirs, *sizes]

    rows = [*workloads.operations(), *workloads.models()]
    unit = "millions of estimated cycles" if on_tpu else "megabytes moved"
    title = f"{chips.devices(args.chip)[0].device_kind}, jax {jax.__version__}: {unit}"
    columns = ["work", "baseline", "ours", "its", "ratio", "qwix", "MiB", "its MiB"]
    print(
        Table(title, columns, [cells(r) for r in rows if re.search(args.pattern, r.name)], labels=2)
    )
    print("Memory is the arguments plus the temporaries.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(folder)
