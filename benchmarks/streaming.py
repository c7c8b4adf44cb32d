"""Peak memory of `jaxlowp quantize` on synthetic checkpoints of growing size. Needs Linux."""

import argparse
import json
import pathlib
import subprocess
import sys
import tempfile
import time

import ml_dtypes
import numpy as np
import safetensors.numpy

from jaxlowp._display import Table, byte_size

# ru_maxrss would start from this process's own peak.
COMMAND = """
import re, sys
from jaxlowp.cli import main
status = main(sys.argv[1:])
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
sys.exit(status)
"""


def measure(folder, weight, count):
    """Writes `count` layers of one weight, and converts them."""
    shards = {f"layers.{i}.proj.weight": f"{i}.safetensors" for i in range(count)}
    for name, shard in shards.items():
        safetensors.numpy.save_file({name: weight}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    words = ["quantize", folder, "--scheme", "nvfp4", "-o", folder / "out"]
    start = time.perf_counter()
    out = subprocess.run([sys.executable, "-c", COMMAND, *words], capture_output=True, check=True)
    peak, seconds = 1024 * int(out.stdout.split()[-1]), time.perf_counter() - start
    return [byte_size(count * weight.nbytes), byte_size(peak), f"{seconds:.0f}"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gigabytes", nargs="*", type=float, default=[0.1, 2, 6])
    weight = (
        np.random.default_rng(0)
        .standard_normal((4096, 8192), np.float32)
        .astype(ml_dtypes.bfloat16)
    )
    rows = []
    for size in parser.parse_args().gigabytes:
        with tempfile.TemporaryDirectory() as folder:
            rows.append(
                measure(pathlib.Path(folder), weight, round(size * 1e9 / weight.nbytes) or 1)
            )
    print(
        Table(f"Tensors of {byte_size(weight.nbytes)}", ["model", "peak memory", "seconds"], rows)
    )
