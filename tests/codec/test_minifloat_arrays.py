"""Reductions, matmuls, powers and updates of `Minifloat`, against exact fractions."""

import math
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxlowp as lp

import exact
import oracle
from helpers import MODES, assert_same, run_sharded

NAMES = ["float8_e5m2", "float16", "bfloat16", "float4_e2m1fn", "int8"]


def sample(name, mode, *shape, seed=0):
    """Values of all sizes, whose sums need far more bits than float32 has."""
    rng, top = np.random.default_rng(seed), lp.get_format(name).max
    x = rng.standard_normal(shape) * top ** rng.uniform(-1 if top > 200 else 0, 0.45, shape)
    m = lp.Minifloat.from_values(x, name, rounding=mode)
    return m, np.vectorize(Fraction, [object])(np.asarray(m).astype(np.float64))


def assert_rounded(got, fractions, name, mode):
    want = oracle.rounded(np.vectorize(oracle.stand_in, [float])(fractions), name, mode)
    assert (got.format.name, got.rounding, got.shape) == (name, mode, want.shape)
    np.testing.assert_array_equal(np.asarray(got), want)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.sampled(1)
def test_sums_round_once(name, mode):
    m, x = sample(name, mode, 6, 3, 7)
    m, x = m.at[:, :, 1].set(-m[:, :, 0]), np.concatenate([x[..., :1], -x[..., :1], x[..., 2:]], 2)

    def reductions(a):
        return a.sum(), a.sum((0, -1), keepdims=True), a.mean(2), a.cumsum(1), a.max(0), a.min()

    for got, want in zip(jax.jit(reductions)(m), reductions(x), strict=True):
        assert_rounded(got, want, name, mode)
    np.testing.assert_array_equal([m.argmax(1), m.argmin(1)], [x.argmax(1), x.argmin(1)])


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.sampled(1)
def test_matmuls_round_once(name, mode):
    (a, x), (b, y) = sample(name, mode, 2, 5, 9), sample(name, mode, 9, 4, seed=1)
    assert_rounded(a[0] @ b, x[0] @ y, name, mode)
    assert_rounded(jax.vmap(lambda a: a @ b[:, 0])(a), x @ y[:, 0], name, mode)


def test_a_posits_dot_product_is_its_quires():
    a = lp.Minifloat.from_values([2.0**24, 3, -(2.0**24), 2.0**-24], "posit8")
    b = lp.Minifloat.from_values([2.0**24, 1.125, 2.0**24, -(2.0**-24)], "posit8")
    assert (a @ b).codes == exact.posit_code(
        Fraction(27, 8) - Fraction(1, 2**48), 8, "nearest_even"
    )


@pytest.mark.slow
@np.errstate(invalid="ignore")
def test_special_values_in_reductions():
    x = np.array([[np.inf, 1], [np.inf, -np.inf], [np.nan, 1], [-0.0, -0.0], [1, -1], [0, -np.inf]])
    m = lp.Minifloat.from_values(x, "e5m2")
    for name in "mean", "prod", "max", "min":
        np.testing.assert_array_equal(np.asarray(getattr(m, name)(1)), getattr(x, name)(1))
    assert_same(m.sum(1), x[:, 0] + x[:, 1])
    assert_same(m @ m[4], x[:, 0] - x[:, 1])
    assert_same(
        lp.Minifloat.from_values([[1, -1], [0, 0]], "e5m2", rounding="down").sum(1), [-0.0, 0]
    )
    assert_same([m[:0].sum(), m[:0].mean(), m[:0].prod()], [0, np.nan, 1])
    assert lp.Minifloat.from_values([3 * 2.0**99] * 3 + [2.0**-99] * 3, "bf16").prod() == 27


def test_powers():
    m = lp.Minifloat.from_codes(np.arange(256), "e5m2", rounding="up")
    with np.errstate(all="ignore"):
        x = np.asarray(m).astype(np.float64)
        pairs = [(m**2, x**2), (m**-3, x**-3), (m**0, x**0), (m[:124] ** 0.5, x[:124] ** 0.5)]
    for got, want in [*pairs, (2 ** m[60:78], 2 ** x[60:78]), (m[64] ** m[66], 8)]:
        assert_same(got, oracle.rounded(want, "float8_e5m2", "up"))
    assert float(m[1] ** 100) == 2.0**-16


def test_updates():
    m, twice = lp.Minifloat.from_values([8, -0.0, 3], "e5m2"), jnp.array([0, 0, 7])
    cases = [
        (m.at[1].set(1.125 + 2.0**-40), [8, 1.25, 3]),
        (m.at[twice].add(1), [10, -0.0, 3]),
        (m.at[2].subtract(0.25 + 2.0**-40), [8, -0.0, 2.5]),
        (m.at[::2].add(m[:2]), [16, -0.0, 3]),
        (m.at[twice].multiply(m), [-0.0, -0.0, 3]),
        (m.at[2].divide(0.1), [8, -0.0, 28]),
        (m.at[twice].min(m[::-1]), [-0.0, -0.0, 3]),
        (m.at[1:].max(2), [8, 2, 3]),
        (jax.jit(lambda m, i, v: m.at[i].add(v))(m, 2, 1.0), [8, -0.0, 4]),
    ]
    for got, want in cases:
        assert_same(got, want)
    with pytest.raises(TypeError, match="Cannot mix"):
        m.at[0].set(lp.Minifloat.from_values(1, "e4m3"))


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@pytest.mark.slow
def test_sharded(kind, make_mesh):
    (a, _), (b, _) = sample("float16", "up", 8, 4), sample("float16", "up", 4, 4)

    def work(a):
        return a @ b, a.mean(1), a.prod(1), a.max(1)

    want, specs = work(a), {"in_specs": jax.P("d"), "out_specs": jax.P("d")}
    with jax.set_mesh(make_mesh(kind)):
        for fn in work, jax.shard_map(work, **specs):
            got = run_sharded(fn, jax.device_put(a, jax.P("d")))[0]
            assert [x.tolist() for x in got] == [x.tolist() for x in want]


def test_any_function_through_simulate():
    m = lp.Minifloat.from_values([2, 9], "posit8", rounding="down")
    result = lp.simulate(lambda p, k: {"y": jnp.sqrt(p["x"]) * k, "i": p["x"].argmax()})(
        {"x": m}, 2
    )
    assert (result["y"].format, result["y"].rounding) == (m.format, "down")
    assert (result["y"].tolist(), result["i"]) == ([2.75, 6], 1)
    with pytest.raises(TypeError, match="Cannot mix"):
        lp.simulate(jnp.add)(m, lp.Minifloat.from_values(1, "e4m3"))


def test_formatting():
    m = lp.Minifloat.from_values([math.pi], "posit8")
    assert (f"{m[0]:6.3f}", f"{m}") == (" 3.250", "Minifloat([3.25], posit8)")
    assert (m.item(), int(m[0])) == (3.25, 3)
    assert m.format.bit_fields(int((-m).codes[0])) == "1 10 01 101"
    with pytest.raises(TypeError, match="posit8 has no exponent"):
        _ = m.fields
