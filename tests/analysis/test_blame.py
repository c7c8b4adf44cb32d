import diffrax
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxlowp as lp

import models
from helpers import compilations, normal

pytestmark = pytest.mark.usefixtures("standard_promotion")


def line(fn, offset):
    return f"test_blame.py:{fn.__code__.co_firstlineno + offset}"


def error(got, right):
    a, b = (
        np.concatenate([np.ravel(x) for x in jax.tree.leaves(t)], dtype="f8") for t in (got, right)
    )
    return np.linalg.norm(a - b) / np.linalg.norm(b)


def lossy(x):
    y = jnp.sin(x)
    far = y + 200  # "<b>" is text
    return 3 * (far - 200)


@jax.custom_vjp
def with_rule(x):
    return lossy(x)


with_rule.defvjp(lambda x: (lossy(x), x), lambda x, g: (g * x,))
WAYS = {
    "plain": lossy,
    "jit": jax.jit(lossy),
    "remat": jax.checkpoint(lossy),
    "custom": with_rule,
    "scan": lambda x: jax.lax.scan(lambda x, _: (lossy(x) / 3, None), x, length=2)[0],
    "while": lambda x: jax.lax.while_loop(
        lambda s: s[0] < 1, lambda s: (s[0] + 1, lossy(s[1])), (0, x)
    )[1],
    "cond": lambda x: jax.lax.cond(x[0] < 9, lossy, jnp.cos, x),
    "gradient": jax.grad(lambda x: (lossy(x) ** 2).sum()),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.sampled(2)
def test_it_finds_the_line(way):
    fn, x = WAYS[way], normal(64)
    with compilations() as compiled:
        report = lp.blame(fn, "bfloat16", tolerance=0.03)(x)
    assert len(compiled) <= 2
    assert report.rows[0]["where"].endswith(line(lossy, 2))
    assert report.skip == (line(lossy, 2),)
    right = jax.jit(fn)(x)
    for skip, want in [((), report.error), (report.skip, report.remaining_error)]:
        got = jax.jit(lp.simulate(fn, "bfloat16", skip=skip))(x)
        assert error(got, right) == pytest.approx(want, rel=1e-3)
    assert report.error > 0.1 > 0.03 > report.remaining_error > 1e-4


def test_the_report_prints_source_as_text():
    report = lp.blame(lossy, "bfloat16")(normal(8))
    assert 'far = y + 200  # "<b>" is text' in str(report)
    assert "&lt;b&gt;" in report._repr_html_()
    assert report.skip == ()


@pytest.mark.slow
def test_stochastic_rounding_draws_the_same_bits_whatever_is_skipped():
    options, x = {"rounding": "stochastic", "key": jax.random.key(0)}, normal(64)
    report = lp.blame(lossy, "bfloat16", tolerance=0.03, **options)(x)
    for skip, want in [((), report.error), (report.skip, report.remaining_error)]:
        got = lp.simulate(lossy, "bfloat16", skip=skip, **options)(x)
        assert error(got, lossy(x)) == pytest.approx(want, rel=1e-3)


def test_nan_is_the_worst_error():
    def overflows(x):
        y = jnp.sin(x) + 100
        z = y * 1000
        return z - z + y

    report = lp.blame(overflows, "float16", tolerance=0.01)(normal(4))
    assert np.isnan([report.error, report.rows[0]["error"]]).all()
    assert report.skip == (line(overflows, 2),)


@pytest.mark.parametrize("kind", ["linen", "stacked_nnx", "equinox"])
@pytest.mark.slow
def test_stock_models(kind):
    fn, params, ids = getattr(models, kind)()
    total = lp.blame(fn, "bfloat16")(params, ids)
    report = lp.blame(fn, "bfloat16", tolerance=total.error / 2)(params, ids)
    assert len({row["scope"] for row in report.rows}) > 2
    got = lp.simulate(fn, "bfloat16", skip=report.skip)(params, ids)
    assert 0 < error(got, fn(params, ids)) <= total.error * 0.51


@pytest.mark.slow
def test_the_layer_that_overflows():
    model, x = nn.Sequential([nn.Dense(16), nn.LayerNorm(), nn.Dense(4)]), 400 * normal(8, 16)
    report = lp.blame(model.apply, "float16", tolerance=0.01)(model.init(jax.random.key(0), x), x)
    assert report.skip == ("^Sequential/layers_1$",)


def decay(y):
    term, control = diffrax.ODETerm(lambda t, y, _: -y), diffrax.PIDController(1e-2, 1e-3)
    solution = diffrax.diffeqsolve(term, diffrax.Tsit5(), 0, 1, 0.1, y, stepsize_controller=control)
    return solution.ys, solution.stats["num_steps"]


@pytest.mark.slow
def test_a_diffrax_solver():
    y = jnp.array([1.0, 2.0])
    got, steps = jax.jit(lp.simulate(decay, "float16"))(y)
    assert steps <= decay(y)[1] + 1
    report = lp.blame(decay, "float16", tolerance=error(got, decay(y)[0]) / 4)(y)
    assert "diffrax" in "".join(row["where"] for row in report.rows[:5])
    assert 0 < len(report.skip) < len(report.rows) / 2
    assert report.remaining_error <= report.error / 4


def test_on_a_tpu_it_names_the_matmul():
    def gram(x):
        sums = x @ x.T
        return (sums - sums.mean()) @ jnp.ones((16, 2))

    report = lp.blame(gram, accumulate="tpu", tolerance=0.01)(normal(16, 8) / 10 + 30)
    assert (len(report.rows), report.skip) == (2, (line(gram, 1),))


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (lambda: lp.blame(lossy, "bf16", tolerance=-1), "tolerance"),
        (lambda: lp.blame(lossy, "bf16", metric=3), "metric"),
        (lambda: lp.blame(lossy, "bf16", roundng="up"), "Did you mean 'rounding'"),
        (lambda: jax.jit(lp.blame(lossy, "bf16"))(1.0), "inside it"),
        (lambda: lp.simulate(lossy, "bf16", skip="("), "not a regular expression"),
    ],
)
def test_bad_arguments(run, message):
    with pytest.raises((TypeError, ValueError), match=message):
        run()
