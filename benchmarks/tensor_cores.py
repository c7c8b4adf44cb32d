"""The time and memory of `tensor_core_matmul`, beside the float32 product of the same size.

Times are the processor's, over all cores.

python benchmarks/tensor_cores.py
"""

import functools
import time

import jax.numpy as jnp
import numpy as np

import jaxlowp as lp
from jaxlowp._display import Table

from timing import Job, race

SIZE = 512
MODES = [
    ("v100", "float16"),
    ("a100", "bfloat16"),
    ("a100", "float32"),
    ("ada", "float8_e4m3fn"),
    ("h100", "bfloat16"),
    ("h100", "float32"),
    ("h100", "float8_e4m3fn"),
]

if __name__ == "__main__":
    wide = [jnp.asarray(x) for x in np.random.default_rng(0).standard_normal((2, SIZE, SIZE), "f4")]
    plain, rows = Job(jnp.matmul, *wide), []
    for chip, dtype in MODES:
        a, b = (x.astype(dtype) for x in wide)
        job = Job(functools.partial(lp.tensor_core_matmul, chip=chip), a, b)
        ours, theirs = race(job, plain, clock=time.process_time)
        times = [f"{1000 * t.seconds:.1f}" for t in (ours, theirs)]
        ratios = ours.seconds / theirs.seconds, ours.temporary_bytes / (a.nbytes + b.nbytes)
        rows.append(
            [chip, dtype, *times, *(f"{r:.1f}×" for r in ratios), f"{ours.compile_seconds:.2f}"]
        )
    columns = ["chip", "operands", "ms", "float32 ms", "time", "temporaries", "compile s"]
    print(Table(f"A product of {SIZE} × {SIZE} matrices", columns, rows, labels=2))
