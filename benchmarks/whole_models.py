"""A stock Flax transformer run from packed weights, beside qwix.

python benchmarks/whole_models.py                   # timed on the attached device
.ci/offline python benchmarks/whole_models.py v5e   # its compiler's estimates; or h100
"""

import argparse
import importlib.util
import os
import tempfile
import time

import jax
import jax.numpy as jnp

import jaxlowp as lp
from jaxlowp._display import Table
from jaxlowp.analysis.verify import device_name

import chips
import hlo
import timing
from transformer import Transformer

IDS, KEY = jnp.arange(8).reshape(1, 8), jax.random.key(0)


def ways(model):
    """Each way to run it: a name, the function, and what makes its parameters of the float ones."""
    yield "float", model.apply, lambda params: params
    for scheme in ("mxfp4", "int8"):

        def pack(params, scheme=scheme):
            return lp.quantize_model(model.apply, params, IDS, scheme)

        yield f"{scheme}, quantized", lp.quantized(model.apply), pack
        yield f"{scheme}, dequantize_tree", lambda p, x: model.apply(lp.dequantize_tree(p), x), pack
        if importlib.util.find_spec("qwix"):
            yield f"{scheme}, qwix", *with_qwix(model, scheme)


def with_qwix(model, scheme):
    import qwix

    rule = qwix.QuantizationRule(weight_qtype=scheme, tile_size=32 if scheme == "mxfp4" else None)
    changed = qwix.quantize_model(model, qwix.PtqProvider([rule]))
    like = jax.eval_shape(changed.init, KEY, IDS)["params"]
    return changed.apply, lambda p: {"params": qwix.quantize_params(p["params"], like)}


def mebibytes(memory):
    return [f"{n / 2**20:.1f}" for n in (memory.argument_size_in_bytes, memory.temp_size_in_bytes)]


def timed(model):
    params = jax.jit(model.init)(KEY, IDS)
    jobs = {}
    for name, fn, pack in ways(model):
        small = jax.block_until_ready(jax.jit(pack)(params))
        jax.clear_caches()
        jobs[name] = timing.Job(fn, small, IDS)
    for (name, job), result in zip(jobs.items(), timing.race(*jobs.values()), strict=True):
        speed = IDS.size / result.seconds
        yield [
            name,
            *mebibytes(job.fn.memory_analysis()),
            f"{job.compile_seconds:.1f}",
            f"{speed:.0f}",
        ]


def estimated(model, chip, dumps):
    params = jax.eval_shape(model.init, KEY, IDS)
    for name, fn, pack in ways(model):
        small = jax.eval_shape(pack, params)
        jax.clear_caches()
        start = time.perf_counter()
        traced, compiled = chips.compile_for(chip, fn, small, IDS)
        seconds = time.perf_counter() - start
        cost = hlo.cycles(traced, compiled, dumps) if chip == "v5e" else hlo.bytes_moved(compiled)
        yield [name, *mebibytes(compiled.memory_analysis()), f"{seconds:.1f}", f"{cost / 1e6:.3g}"]


def main(dumps):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("chip", nargs="?", choices=["v5e", "h100"])
    chip = parser.parse_args().chip
    model = Transformer(8192, 1024, 8, 8, jnp.bfloat16 if chip else jnp.float32)
    columns = ["weights", "MiB", "temporary MiB", "compile s"]
    if chip is None:
        print(Table(device_name(), [*columns, "tokens a second"], list(timed(model))))
        return
    os.environ["LIBTPU_INIT_ARGS"] = hlo.dump_flags(dumps)
    unit = "millions of estimated cycles" if chip == "v5e" else "megabytes moved"
    print(
        Table(
            f"{chip}, jax {jax.__version__}", [*columns, unit], list(estimated(model, chip, dumps))
        )
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(folder)
