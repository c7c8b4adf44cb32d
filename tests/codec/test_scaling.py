import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxlowp as lp
from jaxlowp.backends.xla import Xla
from jaxlowp.codec import arithmetic
from jaxlowp.ops import choose

import oracle
from helpers import assert_same, assert_trees_equal, normal, random_floats

SPECIALS = np.float32([0, -0.0, 1, -3, np.inf, -np.inf, np.nan, 1e-45, 1e-39, 3e38, 2, 2.0**127])


@pytest.fixture(params=["cpu", -2, 2])
def division(request, monkeypatch):
    """Runs the accelerators' branches too, with an estimate that is 2 ulp off as a GPU's can be."""
    if request.param != "cpu":

        def estimate(x):
            return ((1 / x.astype(jnp.float32)).view(jnp.int32) + request.param).view(jnp.float32)

        monkeypatch.setattr(arithmetic, "_reciprocal", estimate)
        monkeypatch.setattr(choose, "backend_for", lambda *_: Xla())
        monkeypatch.setattr(jax.lax, "platform_dependent", lambda *a, default, **_: default(*a))
    jax.clear_caches()
    yield
    jax.clear_caches()


@np.errstate(all="ignore")
@pytest.mark.sampled(1)
def test_the_quotient_is_float32s(division):
    for name in ("float16", "bfloat16"):
        edges = oracle.edges(oracle.values(name))
        scale = np.exp(normal(len(edges)) * 8)
        a, b = (v.ravel() for v in np.meshgrid(SPECIALS, SPECIALS))
        x = np.r_[edges * scale, random_floats(1 << 16), a]
        scale = np.r_[scale, random_floats(1 << 16, seed=1), b]
        for mode in ("nearest_even", "up"):
            codes = np.asarray(lp.encode(x, name, scale=scale, rounding=mode))
            assert_same(oracle.values(name)[codes], oracle.rounded(x / scale, name, mode))

    x = normal(64, 1024)
    scales = np.abs(x).max(1, keepdims=True) / np.float32(127)
    x[:, 1:200] = np.nextafter((np.arange(-99, 100) + 0.5).astype("f4") * scales, x[:, 1:200])
    scales = np.abs(x).max(1, keepdims=True) / np.float32(127)
    q = lp.quantize(x, "int8")
    assert_trees_equal((q.scales, q.codes), (scales, np.rint(x / scales).astype("i1").view("u1")))


@np.errstate(all="ignore")
@pytest.mark.parametrize("name", ["float8_e5m2", "bfloat16"])
def test_the_product_is_float32s(name):
    values = oracle.values(name).astype(np.float32)
    codes = np.resize(np.arange(len(values), dtype=np.int32), 1 << 17)
    scale = np.r_[np.repeat(SPECIALS, 256), random_floats(len(codes) - 256 * len(SPECIALS))]
    assert_same(lp.decode(codes, name, scale=scale), values[codes] * scale)
    for one in SPECIALS:
        assert_same(lp.decode(codes, name, scale=one), values[codes] * one)


def test_a_broadcast_scale_is_not_a_reciprocal():
    x = np.full((64, 128), 37.5, np.float32)
    for scale in (np.float32(15), np.full((64, 1), 15, np.float32)):
        assert (np.asarray(lp.encode(x, "e2m1", scale=scale)) == 4).all()
