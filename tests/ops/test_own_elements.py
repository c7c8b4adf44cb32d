"""Users' formats as the elements of a scheme."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxlowp as lp

from helpers import assert_close, assert_same, assert_trees_equal, normal, read_header, sqnr

LOGARITHMIC = 2.0 ** (np.arange(-127, 0) / 8)
# Each element, and the least SQNR that it must reach on normal data.
ELEMENTS = {
    "binary": (lp.TableFormat("binary", [-0.8, 0.8]), -6),
    "ternary": (lp.TableFormat("ternary", [-1, 0, 1]), 0),
    "lopsided": (lp.TableFormat("lopsided", [-1, -0.5, 0, 0.5, 1, 2, 4, 8]), 3),
    "logarithmic": (lp.TableFormat("log", np.r_[-LOGARITHMIC[::-1], 0, LOGARITHMIC]), 30),
    "posit6": (lp.posit(6), 18),
    "posit8": ("posit8", 30),
    "posit16": ("posit16", 75),
    "fixed": (lp.fixed_point(5, 2), 22),
    "int16": ("int16", 85),
    "flushing": (lp.FloatFormat(4, 3, subnormals=False), 30),
    "p3109": ("binary5p3sf", 20),
}


@pytest.mark.parametrize("scale", ["float32", "bfloat16", "e8m0"])
@pytest.mark.parametrize("name", ELEMENTS)
@pytest.mark.sampled(2)
def test_round_trip_product_and_file(name, scale, tmp_path):
    fmt, least = lp.get_format(ELEMENTS[name][0]), ELEMENTS[name][1]
    if scale == "e8m0" and not fmt.has_zero:
        with pytest.raises(ValueError, match="no zero"):
            lp.Scheme(fmt, 32, scale_format=scale)
        return
    scheme, w, x = lp.Scheme(fmt, 32, scale_format=scale), normal(64, 24), normal(3, 64, seed=1)
    w[:32, 0], w[40, 1] = 0, 0
    q = jax.jit(lambda w: lp.quantize(w, scheme, axis=0))(w)
    y, bits = np.asarray(q), lp.get_format(scale).bits
    assert q.bits_per_value == fmt.bits + bits / 32
    assert sqnr(w, y) > (least if scale == "float32" else min(least, 45) - 4)
    assert not y[:32, 0].any()
    assert (y[40, 1] == 0) == fmt.has_zero
    # Each element is the format's own rounding of the quotient by its scale.
    scales = q.scales if scale == "float32" else lp.decode(q.scales, scale)
    if not (fmt.is_integer and scale == "e8m0"):
        want = lp.round_to(w, fmt, scale=jnp.repeat(scales, 32, 0), saturate=True)
        np.testing.assert_array_equal(y[:, 1:], want[:, 1:])
    assert_close(x @ q, x @ y)
    lp.save(tmp_path / "q", {"w": q})
    assert '"version": 3' in read_header(tmp_path / "q")[0]["__metadata__"]["jaxlowp"]
    for like in None, {"w": q}:
        assert_trees_equal(lp.load(tmp_path / "q", like), {"w": q})


def test_the_search_finds_the_mean_magnitude_for_one_bit():
    w = normal(8, 256)
    q = lp.quantize(w, lp.Scheme(ELEMENTS["binary"][0], "axis", scale_rule="mse"))
    np.testing.assert_allclose(np.abs(q)[:, 0], np.abs(w).mean(1), rtol=0.06)


def test_wide_zero_points():
    w = normal(4, 64)
    assert sqnr(w, lp.quantize(w, lp.Scheme("uint16", 32, zero_point=True))) > 90


@pytest.mark.parametrize("name", ["ternary", "lopsided", "posit6", "fixed"])
@pytest.mark.slow
def test_calibration(name):
    scheme, w = lp.Scheme(ELEMENTS[name][0], 32), jnp.asarray(normal(64, 32))
    x = normal(256, 8, seed=1) @ normal(8, 64, seed=2) + 0.1 * normal(256, 64, seed=3)
    tuned = lp.quantize_calibrated(lambda p, x: x @ p["w"], {"w": w}, [x], scheme)["w"]
    assert sqnr(x @ w, x @ tuned) > sqnr(x @ w, x @ lp.quantize(w, scheme, axis=0)) + 3


@pytest.mark.parametrize("name", ["logarithmic", "flushing", "posit8"])
@pytest.mark.slow
def test_a_positive_moment_stays_positive(name):
    tx = lp.quantize_state(optax.trace(0.9), lp.Scheme(ELEMENTS[name][0], 32))
    g = jnp.full((64, 64), 1e-12).at[:, ::32].set(1)
    (stored,) = [
        x
        for x in jax.tree.leaves(tx.update(g, tx.init(g))[1], lambda x: hasattr(x, "scheme"))
        if hasattr(x, "scheme")
    ]
    assert (np.asarray(stored) > 0).all()


def test_a_template_with_another_table_of_the_same_name_is_refused(tmp_path):
    a, b = (lp.Scheme(lp.TableFormat("t", [-1, mid, 1]), 32) for mid in (0, 0.5))
    lp.save(tmp_path / "q", lp.quantize(np.ones((1, 32), "f4"), a))
    with pytest.raises(ValueError, match="another format of that name"):
        lp.load(tmp_path / "q", lp.quantize(np.ones((1, 32), "f4"), b))


def test_save_refuses_what_load_cannot_read(tmp_path):
    lp.save(tmp_path / "m", 1)
    wrong = lp.Minifloat(jnp.zeros(2, jnp.int32), lp.posit(8), "up", False)
    with pytest.raises(ValueError, match="Nothing was saved"):
        lp.save(tmp_path / "m", wrong)
    assert lp.load(tmp_path / "m") == 1


def test_minifloats_in_files(tmp_path):
    m = lp.Minifloat.from_values([1, -2.3], lp.fixed_point(10, 4), rounding="odd", saturate=True)
    lp.save(tmp_path / "m", {"m": m, "n": [m[0]]})
    nearest = lp.Minifloat.from_values([0, 0], m.format)
    for like in None, jax.eval_shape(lambda: {"m": nearest, "n": [m[0]]}):
        assert_trees_equal(lp.load(tmp_path / "m", like), {"m": m, "n": [m[0]]})
    with pytest.raises(ValueError, match=r"fixed10_4.*posit16"):
        lp.load(tmp_path / "m", {"m": lp.Minifloat.from_values([0, 0], "posit16"), "n": [m[0]]})
    assert_same(lp.load_pretrained(tmp_path / "m")["m/codes"], m.codes)
    # Versions 1 and 2 held only the codes, under this path.
    lp.save(tmp_path / "old", {"m": {"codes": m.codes}})
    assert_trees_equal(lp.load(tmp_path / "old", {"m": m}), {"m": m})
