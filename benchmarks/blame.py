"""`blame` on a diffrax solver and a stock Flax transformer, beside one call of `simulate`."""

import time

import diffrax
import jax
import jax.numpy as jnp
import numpy as np

import jaxlowp as lp
from jaxlowp._display import Table

from transformer import Transformer


def predators_and_prey(y):
    def rates(t, y, _):
        return jnp.stack([y[0] * (1.5 - y[1]), y[1] * (y[0] - 3)])

    control = diffrax.PIDController(1e-2, 1e-3)
    term, solver = diffrax.ODETerm(rates), diffrax.Tsit5()
    return diffrax.diffeqsolve(term, solver, 0, 4, 0.1, y, stepsize_controller=control).ys


def seconds(fn, *args):
    jax.clear_caches()
    start = time.perf_counter()
    result = jax.block_until_ready(fn(*args))
    return time.perf_counter() - start, result


def row(name, fn, fmt, *args):
    """The tolerance is a quarter of the error with everything rounded."""
    right = jax.jit(fn)(*args)
    once, got = seconds(jax.jit(lp.simulate(fn, fmt)), *args)
    tolerance = float(jnp.linalg.norm(got - right) / jnp.linalg.norm(right)) / 4
    compiling = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, took, **_: compiling.append(took) if "backend_compile" in event else None
    )
    total, report = seconds(lp.blame(fn, fmt, tolerance=tolerance), *args)
    print(report, end="\n\n")
    counts = len(report.rows), len(report.skip), report.runs
    return [name, fmt, *counts, f"{max(compiling):.1f}", f"{total:.1f}", f"{total / once:.2f}×"]


if __name__ == "__main__":
    model, ids = Transformer(256, 64, 2, 4), np.random.default_rng(0).integers(256, size=(2, 32))
    params = jax.jit(model.init)(jax.random.key(0), ids)
    rows = [
        row("diffrax's Tsit5", predators_and_prey, "float16", jnp.array([1.0, 1.0])),
        row("a Flax transformer", model.apply, "bfloat16", params, ids),
    ]
    columns = ["function", "format", "sites", "skip", "runs", "XLA s", "all s", "over simulate"]
    print(Table("blame, and simulate's first call", columns, rows, labels=2))
