"""Signed scales and float zero points, against NumPy that follows GGUF's definitions."""

import json
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors import safe_open

import jaxlowp as lp

from helpers import assert_same, assert_trees_equal, jitted, normal, round_trip, sqnr

IQ4_NL = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]
LEVELS = {"q4_0": np.arange(-8, 8), "q5_0": np.arange(-16, 16), "iq4_nl": np.array(IQ4_NL)}
X = normal(128, 64)


def block_errors(x, y):
    return np.square(x.astype(float) - y).reshape(-1, 32).sum(1)


@pytest.mark.parametrize("name", LEVELS)
@pytest.mark.sampled(1)
def test_the_largest_value_takes_the_lowest_level(name):
    levels, blocks = LEVELS[name].astype("f4"), X.reshape(-1, 32)
    peaks = np.take_along_axis(blocks, np.abs(blocks).argmax(1)[:, None], 1)
    scales = (peaks / levels[0]).astype("f2")
    nearest = np.abs((blocks / scales)[..., None] - levels).argmin(-1)
    q = jitted(lp.quantize, X, name)
    assert_same(q.scales.view("f2").reshape(-1, 1), scales)
    assert_same(q, (levels[nearest] * scales).reshape(X.shape))
    assert q.bits_per_value == np.log2(len(levels)) + 0.5


def test_a_float_zero_point_is_the_lowest_value():
    x = np.tile(np.arange(16, dtype="f4") * 0.25 - 1.125, (2, 2))
    q = jitted(lp.quantize, x, "q4_1")
    assert_same(q.zero_points.view("f2"), [[-1.125]] * 2)
    assert_same(q, x)
    assert q.bits_per_value == 5


@pytest.mark.slow
@pytest.mark.parametrize(("name", "gain"), [("q4_0", 0.4), ("iq4_nl", 0.4), ("q4_1", 0.1)])
def test_the_search_makes_no_block_worse(name, gain):
    plain, searched = round_trip(X, name), round_trip(X, f"{name}:mse")
    assert (block_errors(X, searched) <= block_errors(X, plain)).all()
    assert sqnr(X, searched) > sqnr(X, plain) + gain


@pytest.mark.slow
@pytest.mark.parametrize("name", ["q4_0", "iq4_nl"])
def test_up_is_up_under_a_negative_scale(name):
    inside = np.abs(X) < 0.8 * np.abs(X).reshape(-1, 32).max(1).repeat(32).reshape(X.shape)
    low, high = (np.asarray(jitted(lp.quantize, X, name, rounding=m)) for m in ("down", "up"))
    assert ((low <= X) & (high >= X))[inside].all()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["q4_0", "iq4_nl:mse", "q5_1"])
def test_zero_nan_and_the_ends_of_float16(name):
    x = X[:5, :32].astype("f2")
    x[0], x[1, 3], x[2, 3], x[3] = 0, np.nan, -np.inf, np.resize([65504, -65504], 32)
    y = round_trip(x, name).astype("f4")
    assert not y[0].any()
    assert np.isnan(y[1:3]).all()
    np.testing.assert_allclose(y[3], x[3].astype("f4"), rtol=0.15)
    assert sqnr(x[4], y[4]) > 18


@pytest.mark.slow
@pytest.mark.parametrize("block", [32, "axis"])
def test_float_zero_points_reach_products_lookups_and_updates(block):
    scheme, count = lp.Scheme("uint5", block, zero_point="float"), 2 if block == 32 else 1
    codes = np.random.default_rng(0).integers(32, size=X.shape)
    scales, offsets = (normal(128, count, seed=s).astype("f2").astype("f4") for s in (1, 2))
    want = codes.astype("f4") * scales.repeat(64 // count, 1) + offsets.repeat(64 // count, 1)
    q = lp.QuantizedArray.from_codes(codes, scales, scheme, zero_points=offsets)

    @jax.jit
    def uses(q, x, ids):
        halves = lp.quantized(lambda w, x: x[:, :32] @ jnp.split(w, 2, 1)[1].T)
        return x @ q.T, q @ q.T, halves(q, x), q[ids], q.at[3].set(x[0])

    product, square, half, rows, updated = uses(q, X[:2], np.array([5, 0]))
    np.testing.assert_allclose(product, X[:2] @ want.T, atol=1e-3)
    np.testing.assert_allclose(square, want @ want.T, atol=0.05)
    np.testing.assert_allclose(half, X[:2, :32] @ want[:, 32:].T, atol=1e-3)
    assert_same(rows, want[[5, 0]])
    want[3] = round_trip(X[:1], scheme)[0]
    assert_same(updated, want)


@pytest.mark.parametrize(("name", "version"), [("q8_0", 1), ("q4_0", 2), ("q4_1", 2)])
def test_a_file_has_the_oldest_version_that_holds_it(tmp_path, name, version):
    lp.save(path := tmp_path / "w.safetensors", q := jitted(lp.quantize, X, name))
    assert_trees_equal(lp.load(path), q)
    with safe_open(path, "np") as file:
        text = file.metadata()["jaxlowp"]
    assert json.loads(text)["version"] == version
    assert ("signed_scales" in text) == (name == "q4_0")


def test_a_pickle_from_before_signed_scales():
    old = lp.Scheme("int4", 128)
    del vars(old)["signed_scales"]
    assert pickle.loads(pickle.dumps(old)).name == "int4"


@pytest.mark.parametrize("name", ["q4_1", "q5_0", "iq4_nl"])
@pytest.mark.sampled(1)
def test_compressed_tensors_refuses_what_it_cannot_hold(tmp_path, name):
    with pytest.raises(ValueError, match=f"cannot hold {name}"):
        lp.save_pretrained(tmp_path, {"a.weight": jitted(lp.quantize, X, name)}, {})


@pytest.mark.parametrize(
    ("element", "options", "message"),
    [
        ("e2m1", {"signed_scales": True}, "further below zero"),
        ("int4", {"signed_scales": True, "zero_point": True}, "no zero_point"),
        ("int4", {"signed_scales": True, "scale_format": "e8m0"}, "signed scale_format"),
        ("int4", {"zero_point": "float"}, "unsigned elements"),
        ("uint4", {"zero_point": "flaot"}, "Did you mean 'float'"),
        ("iq4_nl", {"scale_format": "e8m0"}, "has no zero"),
    ],
)
def test_impossible_schemes(element, options, message):
    with pytest.raises(ValueError, match=message):
        lp.Scheme(element, 32, **options)
