"""Peak memory and time of converting and loading synthetic checkpoints. Needs Linux."""

import argparse
import json
import pathlib
import shutil
import subprocess
import sys
import tempfile
import time

import ml_dtypes
import numpy as np
import safetensors.numpy

import jaxlowp as lp
from jaxlowp._display import Table, byte_size
from jaxlowp.llm import llama
from jaxlowp.llm.config import read_config

import smollm

WORK = {
    "quantize": "main(['quantize', folder, '--scheme', 'nvfp4', '-o', folder + '/out'])",
    "load in NVFP4": "lp.load_pretrained(folder, rules='nvfp4')",
    "load as it is": "lp.load_pretrained(folder)",
}
CALIBRATE = (
    "main(['quantize', folder, '--scheme', 'mxfp4', '-o', folder + '/out', "
    "'--tokens', '2048', '--calibrate', folder + '/text'])"
)
# ru_maxrss would start from this process's own peak.
SCRIPT = """
import re, sys
import jaxlowp as lp
from jaxlowp.cli import main
folder = sys.argv[1]
assert {} != 2
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def peaks(folder, weight, count):
    """Writes `count` layers of one weight, and does each piece of work in a new process."""
    shards = {f"layers.{i}.proj.weight": f"{i}.safetensors" for i in range(count)}
    for name, shard in shards.items():
        safetensors.numpy.save_file({name: weight}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    yield byte_size(count * weight.nbytes)
    yield from (peak(work, folder) for work in WORK.values())


def peak(work, folder):
    command = [sys.executable, "-c", SCRIPT.format(work), folder]
    return byte_size(1024 * int(subprocess.check_output(command).split()[-1]))


def calibration_peak(folder, depth):
    """Of a random model with SmolLM2's tokenizer, and its layers at some depth."""
    source, rng = smollm.load().path, np.random.default_rng(0)
    settings = json.loads((source / "config.json").read_text()) | {"num_hidden_layers": depth}
    weights = {
        name: (rng.standard_normal(shape, np.float32) / 32).astype(ml_dtypes.bfloat16)
        for name, shape in llama.shapes(read_config(settings)).items()
        if name != llama.HEAD
    }
    lp.save_pretrained(folder, weights, settings)
    shutil.copyfile(source / "tokenizer.json", folder / "tokenizer.json")
    (folder / "text").write_text(" ".join(map(str, range(2000))))
    return [depth, byte_size(sum(w.nbytes for w in weights.values())), peak(CALIBRATE, folder)]


def seconds(folder, count):
    """To write and to load many small tensors, in two schemes."""
    forms = [lp.quantize(np.ones((2, 32), np.float32), scheme) for scheme in ("mxfp4", "fp8")]
    picks = np.random.default_rng(0).integers(2, size=count)
    weights = {f"l.{i // 200}.e.{i % 200}.w.weight": forms[pick] for i, pick in enumerate(picks)}
    for work in (
        lambda: lp.save_pretrained(folder, weights, {}),
        lambda: lp.load_pretrained(folder),
    ):
        start = time.perf_counter()
        work()
        yield time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gigabytes", nargs="*", type=float, default=[0.1, 2, 6])
    weight = np.random.default_rng(0).standard_normal((4096, 8192), np.float32)
    weight, rows = weight.astype(ml_dtypes.bfloat16), []
    for size in parser.parse_args().gigabytes:
        with tempfile.TemporaryDirectory() as folder:
            count = round(size * 1e9 / weight.nbytes) or 1
            rows.append(list(peaks(pathlib.Path(folder), weight, count)))
    print(Table(f"Peak memory, with tensors of {byte_size(weight.nbytes)}", ["model", *WORK], rows))
    with tempfile.TemporaryDirectory() as folder:
        _, few, many = (list(seconds(folder, count)) for count in (10, 2000, 20000))
    rows = [
        [name, f"{a:.2f}", f"{b:.2f}", f"{b / a:.1f}×"]
        for name, a, b in zip(["save_pretrained", "load_pretrained"], few, many, strict=True)
    ]
    print(Table("Seconds, by the number of tensors", ["work", "2,000", "20,000", "ratio"], rows))
    rows = []
    for depth in (4, 32):
        with tempfile.TemporaryDirectory() as folder:
            rows.append(calibration_peak(pathlib.Path(folder), depth))
    print(Table("Calibrating on 2,048 tokens of text", ["layers", "model", "peak memory"], rows))


if __name__ == "__main__":
    main()
