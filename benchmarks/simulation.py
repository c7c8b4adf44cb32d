"""`simulate` and `audit` on a stock transformer, and an elementwise program beside other tools."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxlowp as lp
from jaxlowp._display import Table
from jaxlowp.analysis.audit.interpreter import collect_statistics
from jaxlowp.program.tracing import Invocation

from timing import Job, installed, race
from transformer import Transformer

MODEL, BATCH, SIZE, ROUNDS = Transformer(256, 256, 4, 4), (8, 128), 2**22, 7
COLUMNS = ["work", "ms", "time", "compile", "temporaries"]


def ratios(name, ours, baseline):
    pairs = zip(ours, baseline, strict=True)
    return [name, f"{1000 * ours.seconds:.1f}", *(f"{a / b:.2f}×" if b else "" for a, b in pairs)]


def audit_job(fn, *args):
    """The time is that of the whole call, with the work on the host."""
    job = Job(
        lambda *args: collect_statistics(Invocation(args, {}, fn), lp.get_format("float16"))[0],
        *args,
    )
    job.fn = lp.audit(fn)
    return job


def transformer():
    ids, key = np.random.default_rng(0).integers(256, size=BATCH, dtype=np.int32), jax.random.key(0)
    args = jax.jit(MODEL.init)(key, ids), ids
    settings = {name: {"fmt": name} for name in ("float16", "bfloat16", "e4m3")}
    settings["bfloat16, toward zero"] = {"fmt": "bfloat16", "rounding": "toward_zero"}
    settings["bfloat16, stochastic"] = {"fmt": "bfloat16", "rounding": "stochastic", "key": key}
    plain = Job(MODEL.apply, *args)
    jobs = {f"simulate {n}": Job(lp.simulate(MODEL.apply, **s), *args) for n, s in settings.items()}
    jobs["audit"] = audit_job(MODEL.apply, *args)
    baseline, *others = race(plain, *jobs.values(), rounds=ROUNDS)
    rows = [ratios(name, timing, baseline) for name, timing in zip(jobs, others, strict=True)]
    gradient = jax.grad(lambda params, ids: jnp.mean(MODEL.apply(params, ids) ** 2))
    pair = race(audit_job(gradient, *args), Job(gradient, *args), rounds=ROUNDS)
    return Table("A transformer, over float32", COLUMNS, [*rows, ratios("audit of grad", *pair)])


def program(x, y, rounded=lambda v: v):
    """Each of its constants is exact in the formats that are timed."""
    x, y = rounded(x), rounded(y)
    z = rounded(rounded(rounded(x * x) - rounded(y * 0.25)) / rounded(abs(y) + 1.5))
    for c in (0.75, -1.875, 0.125):
        z = rounded(rounded(z * x) + c)
    return z


def elementwise(name):
    fmt, host = lp.get_format(name), np.random.default_rng(0).standard_normal((2, SIZE), np.float32)
    args = [jnp.asarray(x) for x in host]
    jobs = {"jaxlowp": Job(lp.simulate(program, fmt), *args)}
    if installed("gfloat"):
        import gfloat
        import gfloat.formats

        info = getattr(gfloat.formats, f"format_info_{'binary16' if name == 'float16' else name}")
        rounded = functools.partial(gfloat.round_ndarray, info)
        jobs["gfloat, jitted"] = Job(functools.partial(program, rounded=rounded), *args)
    if installed("pychop"):
        import pychop

        pychop.backend("jax")
        chop = functools.partial(program, rounded=pychop.Chop(fmt.exponent_bits, fmt.mantissa_bits))
        jobs["pychop, jitted"] = Job(chop, *args)
    timings = race(*jobs.values(), rounds=ROUNDS)
    rows = [ratios(n, t, timings[0])[:4] for n, t in zip(jobs, timings, strict=True)]
    return Table(f"11 operations on 2^22 values in {name}, over jaxlowp", COLUMNS[:4], rows)


if __name__ == "__main__":
    print(transformer(), elementwise("float16"), elementwise("bfloat16"), sep="\n\n")
