"""Integer elements whose codes straddle bytes."""

import jax
import numpy as np
import pytest

import jaxlowp as lp

from helpers import assert_close, assert_same, assert_trees_equal, normal


def round_trip(x, bits):
    """Rows of 32 values, each under a float32 scale."""
    half = 2 ** (bits - 1)
    scale = np.abs(x).max(-1, keepdims=True) / np.float32(half - 0.5)
    steps = np.clip(np.rint(x / scale), -half, half - 1) + np.float32(0)
    return steps.astype(int), steps * scale


@pytest.mark.parametrize(
    ("bits", "axis"),
    [(5, 1), *(pytest.param(*case, marks=pytest.mark.slow) for case in [(3, 0), (6, 1), (7, 1)])],
)
def test_codes_are_packed_and_work_everywhere(bits, axis, tmp_path):
    w, x = normal(6, 64), normal(2, 64, seed=1)
    steps, want = (v.reshape(w.shape) for v in round_trip(w.reshape(-1, 32), bits))

    def oriented(v):
        return v if axis else v.T

    @jax.jit
    def run(w, x, ids):
        q = lp.quantize(oriented(w), lp.Scheme(f"int{bits}", 32), axis=axis)
        rows = oriented(q)
        return q, lp.dequantize(rows), x @ rows.T, rows[ids], rows.T[ids]

    ids = np.array([5, 1, 2])
    q, decoded, product, rows, columns = run(w, x, ids)
    stream = (steps[..., None] >> np.arange(bits) & 1).reshape(len(w), -1)
    assert_trees_equal(oriented(q.data), np.packbits(stream, -1, bitorder="little"))
    assert q.bits_per_value == bits + 1
    assert_same(decoded, want)
    assert_same(rows, want[ids])
    assert_same(columns, want.T[ids])
    assert_close(product, x @ want.T)
    lp.save(tmp_path / "w.safetensors", {"w": q})
    assert_trees_equal(lp.load(tmp_path / "w.safetensors"), {"w": q})
