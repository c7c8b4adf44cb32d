"""Schemes with a Hadamard transform, and scales that several axes share."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg

import jaxlowp as lp

from helpers import assert_close, assert_trees_equal, normal, round_trip, sqnr

SCHEME = lp.get_scheme("q8_0", hadamard=32)


def transformed(x, size, axis):
    x = np.moveaxis(x.astype(np.float64), axis, -1)
    y = x.reshape(-1, size) @ scipy.linalg.hadamard(size) / np.sqrt(size)
    return np.moveaxis(y.reshape(x.shape), -1, axis).astype(np.float32)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(("name", "size"), [("int8", 64), ("mxfp4", 16), ("q4_1", 32), ("fp8", 2)])
@pytest.mark.sampled(1)
def test_the_codes_are_those_of_sylvesters_transform(name, size, axis):
    x, scheme = normal(64, 128), lp.get_scheme(name, hadamard=size)
    q = jax.jit(lambda x: lp.quantize(x, scheme, axis=axis))(x)
    rotated = transformed(x, size, axis)
    assert np.mean(q.codes != lp.quantize(rotated, name, axis=axis).codes) < 1e-3  # near ties
    want = transformed(round_trip(rotated, name, axis=axis), size, axis)
    assert_close(q.dequantize(), want, 1e-3)
    assert_trees_equal(lp.quantize(x, scheme, axis=axis), q)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("left", [None, "int8", SCHEME], ids=["float", "int8", "rotated"])
@pytest.mark.sampled(1)
def test_products_and_views_stand_for_the_original_values(axis, left):
    x, q = normal(4, 64), lp.quantize(normal(64, 96, seed=1), SCHEME, axis=axis)
    x, w = x if left is None else lp.quantize(x, left), np.asarray(q)
    assert_close(jax.jit(lp.matmul)(x, q), np.asarray(x) @ w)
    assert_close([q[3:9], q[:, 40:], np.asarray(q.T)], [w[3:9], w[:, 40:], w.T])


def test_it_spreads_outliers_of_activations():
    x, w = normal(16, 64), normal(64, 32, seed=1)
    x[:, 7] *= 100
    run = jax.jit(lp.quantized(jnp.dot, activations="int8"))
    schemes = "int8", lp.get_scheme("int8", hadamard=64)
    plain, rotated = (sqnr(x @ w, run(x, lp.quantize(w, s, axis=0))) for s in schemes)
    assert rotated > plain + 6


@pytest.mark.slow
def test_gradients_pass_straight_through():
    x, w = normal(8, 64), normal(64, 32, seed=1)
    aware = lp.quantization_aware(lambda w, x: (x @ w).sum(), lp.Recipe(SCHEME))
    want = (
        np.broadcast_to(x.sum(0)[:, None], w.shape),
        np.ones((8, 32), "f4") @ round_trip(w, SCHEME, axis=0).T,
    )
    assert_close(jax.jit(jax.grad(aware, (0, 1)))(w, x), want)


def test_sizes_that_do_not_fit_are_refused():
    with pytest.raises(ValueError, match="32"):
        lp.quantize(normal(4, 48), SCHEME)
    with pytest.raises(ValueError, match="power of"):
        lp.get_scheme("int8", hadamard=24)


def test_scales_that_axes_share():
    x = normal(4, 8, 6)
    q = jax.jit(lambda x: lp.quantize(x, "int8", axis=(1, 0)))(x)
    scale = np.abs(x).max((0, 1), keepdims=True) / np.float32(127)
    assert_close((q.scales, q.dequantize()), (scale, np.round(x / scale) * scale), 1e-6)
    assert_close(q[2], np.asarray(q)[2])


def test_both_are_saved(tmp_path):
    tree = [lp.quantize(normal(4, 64), SCHEME), lp.quantize(normal(4, 8, 6), "int8", axis=(1, 0))]
    lp.save(tmp_path / "tree", tree)
    assert_trees_equal(lp.load(tmp_path / "tree"), tree)
