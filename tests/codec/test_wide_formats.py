"""Formats of more than 16 bits, whose codes are too many to list."""

import operator
from fractions import Fraction

import jax
import numpy as np
import pytest

import jaxlowp as lp

import oracle
from helpers import MODES, assert_same, jitted, random_floats


@np.errstate(all="ignore")
def rounded(x, e, m, mode):
    """To IEEE 754's format of those widths."""
    bias = 2 ** (e - 1) - 1
    step = 2.0 ** (np.maximum(np.frexp(x)[1] - 1, 1 - bias) - m)
    y, top = oracle.whole(x / step, mode) * step, (2 - 2.0**-m) * 2.0**bias
    inward = {"toward_zero": True, "odd": True, "up": x < 0, "down": x > 0}.get(mode, False)
    return np.where(abs(y) > top, np.copysign(np.where(inward & np.isfinite(x), top, np.inf), x), y)


@np.errstate(invalid="ignore")
def around_values(e, m):
    """Doubles at, between and just beside values and midpoints, in all binades and beyond them."""
    rng, bias = np.random.default_rng(m), 2 ** (e - 1) - 1
    steps = np.r_[0, 1, 2, 2**m - 1, 2**m, 2 ** (m + 1) - 1, rng.integers(2 ** (m + 1), size=4)]
    offsets = [0, 2.0**-28, 0.25, 0.5 - 2.0**-28, 0.5, 0.5 + 2.0**-28, 1 - 2.0**-28]
    x = np.outer(np.add.outer(steps, offsets), 2.0 ** np.arange(-bias - m - 3, bias - m + 3))
    return np.r_[x.ravel(), -x.ravel(), np.inf, -np.inf, np.nan, random_floats(999)]


@pytest.mark.parametrize(
    ("e", "m"),
    [(8, 23), *(pytest.param(*w, marks=pytest.mark.slow) for w in [(8, 10), (8, 22), (5, 23)])],
)
@np.errstate(all="ignore")
def test_doubles_and_singles_round_once(e, m):
    fmt, doubles = lp.FloatFormat(e, m), around_values(e, m)
    singles = doubles.astype(np.float32)
    results = jitted(lambda x: [lp.round_to(x, fmt, rounding=mode) for mode in MODES], singles)
    for mode, got in zip(MODES, results, strict=True):
        assert_same(got, rounded(singles.astype(np.float64), e, m, mode))
        assert_same(lp.round_to(doubles, fmt, rounding=mode), rounded(doubles, e, m, mode))


def test_codes_are_the_top_of_float32():
    x = random_floats(4096)
    x = x[~np.isnan(x)]
    assert lp.get_format("TF32") == lp.FloatFormat(8, 10)
    for fmt, dropped in [("float32", 0), ("tf32", 13)]:
        codes = jitted(lp.encode, x, fmt, rounding="toward_zero")
        assert codes.dtype == np.uint32
        np.testing.assert_array_equal(codes, x.view(np.uint32) >> dropped)
        assert_same(jitted(lp.decode, codes, fmt), (codes << dropped).view(np.float32))
    assert lp.cast(0.1, "float32", rounding="down") == np.nextafter(np.float32(0.1), 0)


def test_stochastic_rounding_reads_the_bits_beyond_float32():
    bits = np.arange(256, dtype=np.uint8)
    got = lp.round_to(
        np.full(256, 1 + 2.0**-25), "float32", rounding="stochastic", random_bits=bits
    )
    assert_same(got, np.where(bits < 192, 1, 1 + 2.0**-23))


def test_a_minifloat_of_32_bits_keeps_its_sign():
    fmt = lp.FloatFormat(8, 23)
    assert lp.Minifloat.from_codes(0xBF800001, fmt).fields == (1, 127, 1)
    assert (-lp.Minifloat.from_values(1.5, fmt)).codes == np.uint32(0xBFC00000)


@pytest.mark.slow
@pytest.mark.parametrize(("m", "mode"), [(23, "nearest_even"), (23, "up"), (22, "nearest_away")])
def test_minifloats_round_once(m, mode):
    rng, fmt = np.random.default_rng(0), lp.FloatFormat(8, m)
    pairs = rng.uniform(-2, 2, (2, 1000)) * 2.0 ** rng.integers(-15, 15, (2, 1000))
    pairs[:, ::4] *= 2.0**-66
    pairs[0, 1::4] *= 2.0**-120
    a, b = rounded(pairs, 8, m, "odd")
    ops = [operator.add, operator.sub, operator.mul, operator.truediv]
    x, y = (lp.Minifloat.from_values(v, fmt, rounding=mode) for v in (a, b))
    for op, got in zip(ops, jax.jit(lambda x, y: [f(x, y) for f in ops])(x, y), strict=True):
        for result, others in [(got, b), (op(x, 0.1), np.full_like(b, 0.1))]:
            exact = [oracle.stand_in(op(*map(Fraction, p))) for p in zip(a, others, strict=True)]
            assert_same(result, rounded(np.array(exact), 8, m, mode))


def test_comparisons_see_the_last_bit_and_beyond():
    values = np.array([1, 1 + 2.0**-23, 1 + 2.0**-22, 1 + 3 * 2.0**-23, -1 - 2.0**-23, -0.0])
    x = lp.Minifloat.from_values(values, "float32")
    for other in (1 + 2.0**-23, 1 + 2.0**-23 + 2.0**-50, -1 - 2.0**-24, 0):
        np.testing.assert_array_equal(x < other, values < other)
        np.testing.assert_array_equal(x == other, values == other)


def test_what_needs_a_narrow_format_says_so():
    with pytest.raises(ValueError, match=r"too many codes to take 0\.1 exactly"):
        jax.jit(lambda x: x * 0.1)(lp.Minifloat.from_values(1.0, "tf32"))
    with pytest.raises(ValueError, match="elements have up to 16 bits, but tf32 has 19"):
        lp.Scheme("tf32", 32)
    with pytest.raises(ValueError, match="scales are float32 or have up to 16 bits"):
        lp.Scheme("int4", 32, scale_format="tf32")
    assert lp.Scheme("int4", 32, scale_format=lp.FloatFormat(8, 23)) == lp.Scheme("int4", 32)
