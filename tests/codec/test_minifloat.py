import functools
import operator
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxlowp as lp

import oracle
from helpers import MODES, assert_same, jitted

ARITHMETIC = [operator.add, operator.sub, operator.mul, operator.truediv]
COMPARISONS = [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge]
fraction = functools.cache(Fraction)


@np.errstate(all="ignore")
def exact(op, a, b):
    a, b = np.broadcast_arrays(a, b)
    result = op(a, b)  # right wherever an operand is special, or the result is zero
    plain = np.isfinite(a) & np.isfinite(b) & (a != 0) & (b != 0) & (result != 0)
    # Each pair of magnitudes is worked out once, and the signs follow.
    signs, x, y = np.sign(a[plain]), np.abs(a[plain]), b[plain] * np.sign(a[plain])
    if op in ARITHMETIC[2:]:
        signs, y = np.sign(y), np.abs(y)
    pairs, back = np.unique(x + 1j * y, return_inverse=True)
    sizes = [oracle.stand_in(op(fraction(p.real), fraction(p.imag))) for p in pairs.tolist()]
    result[plain] = signs * np.array(sizes)[back]
    return result


@pytest.mark.parametrize("name", oracle.FLOATS)
@pytest.mark.slow
def test_arithmetic_on_all_pairs_against_fractions(name):
    values = oracle.values(name)
    if len(values) <= 256:
        a, b = np.indices((len(values),) * 2, np.uint8).reshape(2, -1)
    else:
        a, b = np.random.default_rng(0).integers(1 << 16, size=(2, 1 << 14), dtype=np.uint16)
        b[::2] = b[::2] & 0x83FF | a[::2] & 0x7C00  # near enough to cancel

    def run(codes):
        pairs = [[lp.Minifloat.from_codes(c, name, rounding=m) for c in codes] for m in MODES]
        results = [jnp.stack([op(*pair).codes for pair in pairs]) for op in ARITHMETIC]
        return results, [op(*pairs[0]) for op in COMPARISONS]

    results, comparisons = jitted(run, (a, b))
    x, y = values[a], values[b]
    for op, got in zip(COMPARISONS, comparisons, strict=True):
        np.testing.assert_array_equal(got, op(x, y))
    for op, by_mode in zip(ARITHMETIC, results, strict=True):
        true = exact(op, x, y)
        for mode, got in zip(MODES, by_mode, strict=True):
            want = true
            if mode == "down" and op in ARITHMETIC[:2]:
                with np.errstate(invalid="ignore"):
                    want = np.where(true == 0, -op(-x, -y), true)  # then 1 - 1 is -0
            assert_same(values[got], oracle.rounded(want, name, mode))


@pytest.mark.parametrize("scalar", [3, 0.1, 1 + 2.0**-50, -1e-60, 2**40 + 1])
@pytest.mark.sampled(1)
def test_python_numbers_are_taken_exactly(scalar):
    name = "float8_e5m2"
    x, values = lp.Minifloat.from_codes(np.arange(256), name, rounding="up"), oracle.values(name)
    for op in ARITHMETIC:
        assert_same(op(x, scalar), oracle.rounded(exact(op, values, scalar), name, "up"))
        assert_same(op(scalar, x), oracle.rounded(exact(op, scalar, values), name, "up"))
    np.testing.assert_array_equal(x < scalar, values < scalar)
    np.testing.assert_array_equal(x == scalar, values == scalar)


def test_as_an_array():
    x = lp.Minifloat.from_values([[1.5, -0.0, -np.inf]], "e5m2")
    assert repr(x[0]) == "Minifloat([ 1.5, -0. , -inf], float8_e5m2)"
    assert [f.tolist() for f in x[0].fields] == [[0, 1, 1], [15, 0, 31], [2, 0, 0]]
    assert_same(-x, [[-1.5, 0, np.inf]])
    assert_same(abs(x), [[1.5, 0, np.inf]])
    assert_same(jax.jit(lambda x, s: x * s + 0.1)(x, 2.0), [[3, 0.09375, -np.inf]])
    assert (x.astype(jnp.int8).tolist(), float(x[0, 0]), x.shape) == ([[1, 0, -128]], 1.5, (1, 3))
    assert_same(lp.Minifloat.from_values(448, "e4m3", saturate=True) * 2, 448)


def test_mixing_is_refused():
    x = lp.Minifloat.from_values(1.0, "e5m2")
    for other in (lp.Minifloat.from_values(1.0, "e4m3"), jnp.ones(2), np.ones(2)):
        with pytest.raises(TypeError, match="Cannot mix"):
            other + x
    with pytest.raises(ValueError, match="differ in rounding"):
        x * lp.Minifloat.from_values(1.0, "e5m2", rounding="up")


def test_rearranging_follows_numpy():
    values = np.arange(6, dtype="f4").reshape(2, 1, 3)
    x = lp.Minifloat.from_values(values, "e3m2", rounding="up")

    def moves(a):
        flat = [a.ravel(), a.flatten(), a.reshape(-1), a.reshape((3, 2), order="F")]
        return [*flat, a.T, a.mT, a.transpose(1, 2, 0), a.swapaxes(0, 2), a.squeeze(axis=1)]

    for got, want in zip(jax.jit(moves)(x), moves(values), strict=True):
        assert (got.tolist(), got.format, got.rounding) == (want.tolist(), x.format, "up")
    assert (x.ndim, x.size, x.nbytes) == (3, 6, 6)
    assert x.block_until_ready() is x


def test_a_gradient_is_refused_unless_it_was_stopped():
    def rounded(x):
        return lp.Minifloat.from_values(x, "e4m3").astype(jnp.float32)

    def scaled(x):
        return (lp.Minifloat.from_values(2.0, "e4m3") * x).astype(jnp.float32)

    for fn in (rounded, jax.jit(rounded), scaled):
        for derivative in (jax.grad, jax.jacfwd):
            with pytest.raises(TypeError, match="round_to"):
                derivative(fn)(1.1)
    assert jax.grad(jax.jit(lambda x: x * rounded(jax.lax.stop_gradient(x))))(1.1) == 1.125
    assert jax.grad(jax.jit(lambda w, x: w * rounded(x)))(3.0, 1.1) == 1.125
