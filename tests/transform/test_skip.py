import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxlowp as lp

from helpers import assert_close, compilations, normal

pytestmark = pytest.mark.usefixtures("standard_promotion")
WRAPPERS = {
    "simulate": lp.simulate,
    "autocast": lp.autocast,
    "activations": lambda *args, **options: lp.autocast(*args, activations=True, **options),
}


def two(p, x):
    first = x @ p["router"][0]
    return first, x @ p["expert"]


class Linen(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(8, name="router")(x), nn.Dense(8, name="expert")(x)


class Nnx(nnx.Module):
    def __init__(self):
        self.router, self.expert = (nnx.Linear(32, 8, rngs=nnx.Rngs(i)) for i in (0, 1))

    def __call__(self, x):
        return self.router(x), self.expert(x)


def in_scan(p, x):
    return jax.lax.scan(lambda _, x: (None, two(p, x)), None, x[None])[1]


PARAMS = {"router": normal(2, 32, 8), "expert": normal(32, 8, seed=1)}
LINE = f"test_skip.py:{two.__code__.co_firstlineno + 1}"
PROGRAMS = {
    "parameter": lambda x: (two, PARAMS, "^router"),
    "line": lambda x: (jax.jit(two), PARAMS, [LINE, "router"]),
    "scan": lambda x: (in_scan, PARAMS, "router"),
    "remat": lambda x: (jax.checkpoint(two), PARAMS, "router"),
    "linen": lambda x: (Linen().apply, Linen().init(jax.random.key(0), x), "router"),
    "nnx": lambda x: (lambda model, x: model(x), Nnx(), "router"),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("program", PROGRAMS)
@pytest.mark.sampled(3)
def test_only_what_is_named_is_spared(program, wrapper):
    x = np.asarray(lp.round_to(normal(4, 32), "bf16"))
    fn, params, skip = PROGRAMS[program](x)
    got, right = jax.jit(WRAPPERS[wrapper](fn, "bfloat16", skip=skip))(params, x), fn(params, x)
    assert_close(got[0], right[0], 1e-6)
    assert 1e-4 < np.abs(got[1] - right[1]).max() < 0.2


def test_a_line_is_spared_in_a_custom_derivative_and_its_gradient():
    @jax.custom_vjp
    def times(x, w):
        return x @ w

    times.defvjp(lambda x, w: (x @ w, (x, w)), lambda r, g: (g @ r[1].T, r[0].T @ g))

    def loss(p, x):
        return jnp.sin(times(x, p["w"])).sum()

    p, x = {"w": normal(32, 8)}, normal(4, 32)
    got = jax.value_and_grad(lp.autocast(loss, "bfloat16", skip="^w$"))(p, x)
    assert_close(got, jax.value_and_grad(loss)(p, x), 1e-6)


def test_a_skipped_result_stays_wide_in_a_carry():
    def clock(start):
        return jax.lax.fori_loop(0, 64, lambda _, t: t + 2.0**-14, start)

    assert lp.simulate(clock, "float16")(1.0) == 1
    here = f"test_skip.py:{clock.__code__.co_firstlineno + 1}"
    assert lp.simulate(clock, "float16", skip=here)(1.0) == 1 + 2.0**-8


def test_a_skipped_float64_keeps_its_digits(x64):
    gap = lp.simulate(lambda t: t["end"] - t["start"], "float32", skip="end")
    assert gap({"start": np.float64(1), "end": np.float64(1 + 2.0**-40)}) == 2.0**-40


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("pattern", ["rooter", "skip.py:1", LINE.removeprefix("test_")])
def test_a_pattern_that_matches_nothing(wrapper, pattern):
    with pytest.warns(lp.JaxlowpWarning, match=f"{pattern}' matches no"):
        jax.eval_shape(WRAPPERS[wrapper](two, "bfloat16", skip=pattern), PARAMS, normal(4, 32))


def test_eager_calls_compile_once():
    fn, x = lp.simulate(jax.jit(two), "bfloat16", skip="router"), normal(4, 32)
    fn(PARAMS, x)
    with compilations() as compiled:
        fn(PARAMS, x)
    assert not compiled
