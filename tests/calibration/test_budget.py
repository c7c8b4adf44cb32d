import jax
import numpy as np
import pytest

import jaxlowp as lp

from helpers import normal, sqnr

SCHEMES = ["mxfp8", "mxfp4", "mxfp6_e2m3"]
PARAMS = {"a.w": normal(64, 64), "a_w": normal(64, 64, seed=1), "big": normal(128, 64, seed=2)}
X = normal(32, 64, seed=3)


def fn(p, x):
    return {"y": 20 * x @ p["a.w"] + x @ p["a_w"], "z": 4 * x @ p["big"].T, "n": x.argmax()}


@pytest.mark.parametrize(
    ("bits", "widths"),
    [(4.25, [4, 4, 4]), (4.9, [6, 4, 4]), (5.3, [8, 4, 4]), (6.25, [8, 4, 6]), (99, [8, 8, 8])],
)
@pytest.mark.slow
def test_bits_go_where_they_matter(bits, widths):
    tree = lp.quantize_tree(PARAMS, lp.choose_schemes(fn, PARAMS, [X], SCHEMES, bits=bits))
    assert [(q.scheme.element.bits, q.axis) for q in tree.values()] == list(
        zip(widths, [-2, -2, -1], strict=True)
    )
    assert 8 * sum(q.nbytes for q in tree.values()) <= bits * 4 * 64 * 64


@pytest.mark.slow
def test_a_scan_and_a_leaf_that_is_already_packed():
    def model(p, x):
        x = jax.lax.scan(lambda x, w: (x + 1e-2 * x @ w, None), x @ p["first"], p["stack"])[0]
        return x @ p["last"] + p["bias"]

    params = {"first": lp.quantize(normal(64, 64), "int8", axis=0), "stack": normal(2, 64, 64)}
    params |= {"last": normal(64, 64, seed=1), "bias": normal(1, 64)}
    rules = lp.choose_schemes(model, params, [X, X[:5]], ["int4", "int8"], bits=6)
    assert rules == {"^last$": ("int8", -2), "^stack$": ("int4", -2)}
    assert sqnr(model(params, X), lp.quantized(model)(lp.quantize_tree(params, rules), X)) > 30


@pytest.mark.slow
def test_two_small_gains_beat_a_larger_one_of_the_same_cost():
    def model(p, x):  # big has twice the values, and 1.45 times the squared error of either other
        return x @ p["a.w"], x @ p["a_w"], 0.85 * x @ p["big"].T

    rules = lp.choose_schemes(model, PARAMS, [X], ["mxfp4", "mxfp8"], bits=6.25)
    assert [scheme for scheme, _ in rules.values()] == ["mxfp8", "mxfp8", "mxfp4"]


def test_refusals():
    with pytest.raises(ValueError, match=r"smallest schemes take 4\.250"):
        lp.choose_schemes(fn, PARAMS, [X], SCHEMES, bits=4)
    with pytest.raises(ValueError, match="list of schemes"):
        lp.choose_schemes(fn, PARAMS, [X], "mxfp4", bits=5)
    with pytest.raises(ValueError, match=r"a\.w or its gradient holds NaN"):
        lp.choose_schemes(fn, PARAMS, [X * np.nan], SCHEMES, bits=5)
    with pytest.raises(ValueError, match="No float leaf"):
        lp.choose_schemes(lambda p, x: x, PARAMS, [X], SCHEMES, bits=5)
