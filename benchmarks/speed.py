"""Speed on the default device, as ratios beside baselines in the same run.

On a CPU, set MALLOC_MMAP_THRESHOLD_=1048576 for `growth` and `--against`, so that outputs of all
sizes pay for fresh pages alike.
"""

import argparse
import functools
import itertools
import json
import logging
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

import jaxlowp as lp
from jaxlowp._display import Table
from jaxlowp.analysis.verify import device_name
from jaxlowp.formats.names import FORMATS
from jaxlowp.quant.scheme import PRESETS

from timing import SECONDS, Job, Results, race

KEY = jax.random.key(0)


@functools.cache
def normal(*shape):
    return jnp.asarray(np.random.default_rng(0).standard_normal(shape, np.float32))


def narrow(x):
    return (x.view(jnp.uint32) >> 24).astype(jnp.uint8)


def widen(codes):
    return (codes.astype(jnp.uint32) << 24).view(jnp.float32)


def encoding(x, fmt, **options):
    return Job(lambda x: lp.encode(x, fmt, **options), x)


def quantizing(x, scheme):
    return Job(lambda x: lp.quantize(x, scheme), x)


def codecs(x):
    results, floor, wide = Results("Codecs"), Job(narrow, x), Job(widen, narrow(x))
    for name, fmt in FORMATS.items():
        if fmt.bits <= 8:
            results.add(f"encode {name}", encoding(x, fmt), "narrowing", floor)
    for name, fmt in FORMATS.items():
        job = Job(lambda codes, fmt=fmt: lp.decode(codes, fmt), lp.encode(x, fmt))
        results.add(f"decode {name}", job, "widening", wide)

    scale = jnp.float32(0.3)
    job = Job(lambda x, s: lp.encode(x, "e4m3", scale=s), x, scale)
    divided = Job(lambda x, s: (x / s).astype(jnp.float8_e4m3fn), x, scale)
    results.add("encode e4m3 with a scale", job, "divide, astype", divided)
    job = Job(lambda codes, s: lp.decode(codes, "e4m3", scale=s), narrow(x), scale)
    results.add("decode e4m3 with a scale", job, "widening", wide)

    def add_and_shift(x, bits):
        """The usual trick, which spoils some NaNs."""
        return ((x.view(jnp.uint32) + (bits & 0xFFFF)) >> 16).astype(jnp.uint16)

    job = Job(lambda x, key: lp.encode(x, "bfloat16", rounding="stochastic", key=key), x, KEY)
    drawn = Job(lambda x, key: add_and_shift(x, jax.random.bits(key, x.shape)), x, KEY)
    results.add("stochastic bfloat16", job, "draw bits, add, shift", drawn)
    ready = Job(add_and_shift, x, jax.random.bits(KEY, x.shape))
    results.add("the same", job, "add ready bits, shift", ready)
    return results.table()


def schemes(x):
    results, wide = Results("Schemes"), Job(widen, narrow(x))
    for name in PRESETS:
        results.add(f"quantize {name}", quantizing(x, name), "narrowing", Job(narrow, x))
    for name in PRESETS:
        job = Job(lp.dequantize, lp.quantize(x, name))
        results.add(f"dequantize {name}", job, "widening", wide)
    return results.table()


def products(w):
    results = Results("MXFP4 products")
    columns, rows = (lp.quantize(w, "mxfp4", axis=axis) for axis in (0, 1))
    vector, batch = normal(len(w)), normal(512, len(w))
    for name, product, x, q in [
        ("vector @ q", lambda x, w: x @ w, vector, columns),
        ("q @ vector", lambda x, w: w @ x, vector, rows),
        ("vector @ q.T", lambda x, w: x @ w.T, vector, rows),
        ("batch of 512 @ q", lambda x, w: x @ w, batch, columns),
    ]:
        dense = Job(lambda x, q, product=product: product(x, lp.dequantize(q)), x, q)
        timing = results.add(name, Job(product, x, q), "dequantize, dot", dense)
        results.rows[-1][0] += f" (temporaries {timing.temporary_bytes / w.nbytes:.0%} of float32)"
    return results.table()


def vectors(w):
    results, vector = Results("A few rows times 4-bit weights"), normal(len(w))
    for axis, product in [(-2, lambda x, w: x @ w), (-1, lambda x, w: w @ x)]:
        for name in ("mxfp4", "nvfp4", "int4"):
            job = Job(product, vector, lp.quantize(w, name, axis=axis))
            results.add(f"{name} along axis {axis}", job, "float32", Job(product, vector, w))
    for name, rows in itertools.product(("mxfp4", "nvfp4", "int4"), (2, 4, 8)):
        x = normal(rows, len(w))
        job = Job(lp.matmul, x, lp.quantize(w, name, axis=-2))
        results.add(f"{rows} rows, {name} along axis -2", job, "float32", Job(jnp.matmul, x, w))
    return results.table()


def growth(x):
    rows = []
    large = jnp.tile(x, (10, 1))
    a, b = race(Job(narrow, x), Job(narrow, large), rounds=7)
    rows.append(["narrowing (the baseline)", f"{b.seconds / a.seconds:.1f}×", ""])
    for scheme in ("mxfp4", "nvfp4", "int8"):
        a, b = race(quantizing(x, scheme), quantizing(large, scheme), rounds=7)
        sizes = [t.temporary_bytes + lp.quantize(v, scheme).nbytes for t, v in ((a, x), (b, large))]
        rows.append(
            [f"quantize {scheme}", f"{b.seconds / a.seconds:.1f}×", f"{sizes[1] / sizes[0]:.1f}×"]
        )

    compiles = []
    handler = logging.Handler()
    handler.emit = lambda record: compiles.append(record.getMessage().startswith("Compiling"))
    logger, leaves = logging.getLogger("jax"), [normal(64 + i % 7, 96) for i in range(300)]
    handlers, logger.handlers, logger.propagate = logger.handlers, [handler], False
    with jax.log_compiles():
        lp.quantize_tree(leaves, "mxfp4")
    logger.handlers = handlers
    print(f"quantize_tree on 300 leaves of 7 shapes: {sum(compiles)} compilations")
    return Table("A tensor ten times as large", ["work", "time", "memory"], rows)


def scaler(x):
    def step(tx):
        def apply(carry, grads):
            updates, state = tx.update(grads, carry[1], carry[0])
            return optax.apply_updates(carry[0], updates), state

        grads = lp.scale_loss(x[: len(x) // 2], lp.dynamic_loss_scale().init(()))
        return Job(apply, (grads + 1, tx.init(grads)), grads, carries=True)

    results, adamw = Results("An AdamW step on half as many parameters, donated"), optax.adamw(1e-3)
    flat, guarded = optax.chain(lp.dynamic_loss_scale(), adamw), optax.apply_if_finite(adamw, 9)
    results.add("flat scaler", step(flat), "AdamW", step(adamw))
    wrapping = step(lp.dynamic_loss_scale(adamw))
    results.add("wrapping scaler", wrapping, "apply_if_finite", step(guarded))
    for scheme in ("mxfp8", "int8"):
        results.add(f"{scheme} state", step(lp.quantize_state(adamw, scheme)), "AdamW", step(adamw))
    return results.table()


def bandwidth(x):
    """Counts each input and output once, so a second pass over the input lowers the share."""
    copy, rows = Job(lambda x: lax.bitcast_convert_type(x, jnp.int32) + 1, x), []
    pairs = [(n, lp.encode, functools.partial(lp.decode, fmt=n)) for n in FORMATS]
    for name, pack, unpack in pairs + [(n, lp.quantize, lp.dequantize) for n in PRESETS]:
        small = pack(x, name)
        jobs = Job(lambda x, f=pack, name=name: f(x, name), x), Job(unpack, small)
        base, *timings = race(copy, *jobs, rounds=7)
        rate = 2 * x.nbytes / base.seconds
        shares = [f"{(x.nbytes + small.nbytes) / t.seconds / rate:.0%}" for t in timings]
        rows.append([f"{pack.__name__} {name}", *shares, f"{rate / 1e9:.1f}"])
    columns = ["work", "there", "back", "copy GB/s"]
    return Table("Share of the copy bandwidth", columns, rows)


SECTIONS = {f.__name__: f for f in (codecs, schemes, products, vectors, growth, scaler, bandwidth)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; default: all")
    parser.add_argument("--size", type=int, default=4096, help="the side of the matrix")
    parser.add_argument("--save", type=pathlib.Path, help="write the times to a JSON file")
    parser.add_argument("--against", type=pathlib.Path, help="compare with a saved run")
    args = parser.parse_args()
    for name in itertools.filterfalse(SECTIONS.get, args.sections):
        parser.error(f"there is no section {name!r}")
    print(f"{device_name()}, {args.size} × {args.size} float32\n")
    for name in args.sections or SECTIONS:
        print(SECTIONS[name](normal(args.size, args.size)), end="\n\n", flush=True)
    if args.save:
        args.save.write_text(json.dumps(SECONDS))
    if args.against:
        saved = json.loads(args.against.read_text())
        ratios = sorted((SECONDS[work] / saved[work], work) for work in SECONDS.keys() & saved)
        rows = [[work, f"{ratio:.2f}×"] for ratio, work in ratios[:-6:-1]]
        print(Table(f"The slowest beside {args.against}", ["work", "time"], rows))
