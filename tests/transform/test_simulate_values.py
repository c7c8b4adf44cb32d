"""Functions and constants whose right value in a format is not the plain rounding of each step."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import lineax
import ml_dtypes
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify

import jaxlowp as lp

import oracle
from helpers import assert_same, normal, sqnr

pytestmark = pytest.mark.usefixtures("standard_promotion")


def run(fn, fmt, *args, **options):
    return jax.jit(lp.simulate(fn, fmt, **options))(*map(np.float32, args))


@pytest.mark.parametrize("fmt", ["e4m3", "float16", "bfloat16"])
@pytest.mark.parametrize("how", ["where", "bias"])
@pytest.mark.sampled(1)
def test_a_mask_survives_large_scores(fmt, how):
    allowed, low = np.array([[True, False], [False, False]]), float(np.finfo("f4").min)

    def attend(x):
        return jax.nn.softmax(jnp.where(allowed, x, -1e9) if how == "where" else x + ~allowed * low)

    got = run(attend, fmt, [[80, -80], [-64, -64]])
    assert got.tolist() == [[1, 0], [0.5, 0.5]]
    assert np.isnan(run(jnp.subtract, "e4m3", -448, 64))  # that is no mask


@pytest.mark.parametrize("fmt", ["float16", "bfloat16"])
@pytest.mark.slow
def test_two_attention_layers_with_a_padded_token(fmt):
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            mask = nn.make_attention_mask(*[jnp.arange(4) < 3] * 2)
            for _ in range(2):
                x = nn.MultiHeadDotProductAttention(2)(x, mask=mask)
            return x

    params = Model().init(jax.random.key(0), x := normal(4, 8))
    assert sqnr(Model().apply(params, x), jax.jit(lp.simulate(Model().apply, fmt))(params, x)) > 30


def test_a_mean_of_more_values_than_the_format_counts():
    assert run(jnp.mean, "float16", np.ones(100_000)) == 1
    assert run(lambda x: x.mean(1), "e4m3", np.full((1, 1000), 3)) == 3


def test_guards_and_other_constants():
    assert run(lambda x: x / jnp.maximum(x, jnp.finfo(x.dtype).tiny), "float16", 0) == 0
    for constant, shown in [
        (1e-30, "1e-30"),
        (101325.0, "101325"),
        (np.float32([1, 1e6]), "1e.06"),
    ]:
        with pytest.warns(lp.JaxlowpWarning, match=f"{shown} at .*test_simulate_values.py"):
            jax.eval_shape(
                lp.simulate(lambda x, c=constant: jnp.where(x > 0, x, c), "float16"), 1.0
            )
    jax.eval_shape(lp.simulate(lambda x: x * np.float32([1, 1e-30]), "float16"), 1.0)


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float8_e5m2fnuz"])
@pytest.mark.sampled(1)
def test_nextafter_and_spacing(name):
    x = np.unique(oracle.values(name)[np.isfinite(oracle.values(name))])
    np.testing.assert_array_equal(run(jnp.nextafter, name, x[:-1], x[-1]), x[1:])
    np.testing.assert_array_equal(run(jnp.nextafter, name, x[1:], x[0]), x[:-1])
    assert run(jnp.spacing, name, [1, -4]).tolist() == [(eps := lp.get_format(name).eps), -4 * eps]


def test_functions_that_know_their_dtype():
    assert run(jnp.hypot, "float16", [0, 300, 3e-6], [0, 400, 0]).tolist() == [
        0,
        500,
        np.float16(3e-6),
    ]
    assert_same(run(lambda x: jnp.ldexp(*jnp.frexp(x)), "e4m3", [448, 2.0**-9]), [448, 2.0**-9])


def test_exact_functions_of_subnormals():
    x = np.float32([1e-39, -1e-39, 7e-39, 3e38, 0, 1.5]).astype(ml_dtypes.bfloat16).astype("f8")
    for ours, right in [(jnp.floor, np.floor), (jnp.ceil, np.ceil), (jnp.sign, np.sign)]:
        assert_same(run(ours, "bfloat16", x), right(x))
    a, b = np.meshgrid(x, x[x != 0])
    assert_same(run(jnp.fmod, "bfloat16", a, b), np.fmod(a, b))


def test_every_result_is_a_value_of_the_format():
    assert run(lambda x: x.at[0].apply(jnp.exp), "float16", [12, 1]).tolist() == [np.inf, 1]
    assert run(lambda x: jnp.take(x, jnp.array([0, 9]), fill_value=0.7), "e2m1", [3]).tolist() == [
        3,
        0.5,
    ]
    draws = lp.simulate(lambda k: jax.random.uniform(k, (4096,), minval=2, maxval=4), "e4m3")
    assert np.unique(draws(jax.random.key(0))).tolist() == np.arange(2, 4, 0.25).tolist()


def test_float32_sums_are_float32s(x64):
    x = np.float64([2**24, 1, 1, 1, -(2**24)])
    assert lp.simulate(jnp.cumsum, "float32")(x[:2])[-1] == 2**24
    assert lp.simulate(lambda x: x @ x, "float32")(
        np.float64([2**12, 1 + 2.0**-12] * 2)
    ) == np.float32(2**25 + 2)
    assert lp.simulate(jnp.sum, "float32", rounding="up")(x) == 6
    options = {"rounding": "stochastic", "key": jax.random.key(0)}
    sums = lp.simulate(lambda x: x.sum(1), "float32", **options)(np.tile(x, (999, 1)))
    assert abs(sums.mean() - 3) < 0.2 < sums.std()


def test_scales_cross_calls_unrounded():
    w, x = normal(2, 64, 4) / 20, normal(2, 64, seed=1)
    q = lp.quantize(w, "int8", axis=-2)

    def scanned(q, x):
        return lax.scan(lambda _, layer: (None, x @ layer), None, q)[1]

    want = lp.simulate(scanned, "e4m3")(q, x)
    assert_same(lp.simulate(lambda x: jax.jit(scanned)(q, x), "e4m3")(x), want)
    made_inside = lp.simulate(lambda x: scanned(lp.quantize(w, "int8", axis=-2), x), "e4m3")
    assert_same(made_inside(x), want)


def test_generic_reductions_use_the_accumulator():
    def add(a, b):
        return a + b

    def sums(x):
        return lax.reduce(x, 0.0, add, (0,)), lax.reduce_window(x, 0.0, add, (300,), (1,), "VALID")[
            0
        ]

    assert run(sums, None, np.ones(300), accumulate="bfloat16") == (256, 256)
    with pytest.warns(lp.JaxlowpWarning, match="cannot give these sums"):
        run(
            lambda x: lax.reduce(x, 0.0, lambda a, b: abs(a) + b, (0,)),
            None,
            [1],
            accumulate="bf16",
        )


def test_the_inner_of_two_formats_applies():
    inner = lp.simulate(lambda x: jnp.exp(14 * x) / jnp.exp(13 * x), lp.FloatFormat(8, 18))
    assert run(inner, "float16", 1) == np.float16(np.e)


SOLVERS = {
    "cg": lambda a, b: jax.scipy.sparse.linalg.cg(a, b, maxiter=30)[0],
    "bicgstab": lambda a, b: jax.scipy.sparse.linalg.bicgstab(a, b, tol=0.01, maxiter=30)[0],
    "lineax": lambda a, b: (
        lineax.linear_solve(
            lineax.MatrixLinearOperator(a, lineax.positive_semidefinite_tag),
            b,
            lineax.CG(1e-2, 1e-2, max_steps=30),
            throw=False,
        ).value
    ),
}


@pytest.mark.parametrize("name", SOLVERS)
@pytest.mark.slow
def test_iterative_solvers_are_simulated(name):
    basis = np.linalg.qr(normal(16, 16))[0]
    a, b = (
        lp.round_to(np.float32(basis * np.geomspace(0.05, 10, 16) @ basis.T), "bf16"),
        np.ones(16, "f4"),
    )
    right = SOLVERS[name](a, b)
    assert (
        10
        < sqnr(right, run(SOLVERS[name], "bfloat16", a, b))
        < sqnr(right, lp.round_to(right, "bf16")) - 3
    )
    assert any(row["operation"] == "dot_general" for row in lp.audit(SOLVERS[name])(a, b).rows)


@pytest.mark.parametrize("fmt", ["float16", "e4m3", "bfloat16", "posit8"])
@pytest.mark.sampled(1)
def test_checkify_sees_no_nan_of_ours(fmt):
    def fn(x, y):
        return jnp.sqrt(x * y + x) / (1 + y) - x

    checked = checkify.checkify(lp.simulate(fn, fmt), checkify.float_checks)
    assert checked(jnp.array([0.0, 1.0]), jnp.array([0.0, 3.0]))[0].get() is None
    assert "nan" in checked(jnp.array([0.0, -1.0]), jnp.ones(2))[0].get()
