"""Tables, posits and fixed point against exact fractions, and floats against the reference."""

import itertools
import math
import operator
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxlowp as lp
from jaxlowp.analysis.verify import cases, reference

import exact
import oracle
from helpers import MODES, assert_same, jitted, normal, run_sharded

TABLES = {
    "binary": [-0.8, 0.8],
    "ternary": [-1, 0, 1],
    "negative": [-5, -3, -1e-3],
    "extreme": [-3e38, -1e-45, 3e-45, 1e-40, 1e-20, 1, 3.4e38],
    "learned": np.sort(normal(27)),
    "long": np.sort(normal(300)),
    "crowded": 1 + np.arange(100) * 2.0**-23,
}
ARITHMETIC = [operator.add, operator.sub, operator.mul, operator.truediv]


def in_every_mode(x, fmt):
    return [lp.encode(x, fmt, rounding=mode) for mode in MODES]


def around(values, kind):
    x = oracle.edges(np.array(values, np.float64), kind)
    return np.unique(np.r_[x[np.isfinite(x)], kind(1e-44), kind(-1e-44)])


@pytest.mark.parametrize("kind", [np.float32, np.float64])
@pytest.mark.parametrize("name", TABLES)
@pytest.mark.sampled(2)
def test_tables(name, kind):
    fmt, values = lp.TableFormat(name, TABLES[name]), np.float32(TABLES[name])
    x, fractions = around(values, kind), [Fraction(float(v)) for v in values]
    for mode, got in zip(MODES, in_every_mode(x, fmt), strict=True):
        assert got.tolist() == [exact.position(Fraction(v), fractions, mode) for v in x.tolist()]
    codes, last = np.arange(1 << fmt.bits), len(values) - 1
    assert_same(jitted(lp.decode, codes, fmt), values[codes.clip(0, last)])
    assert lp.encode(kind([-np.inf, np.inf, np.nan, -np.nan]), fmt).tolist() == [0, *[last] * 3]


@pytest.mark.parametrize("kind", [np.float32, np.float64])
@pytest.mark.parametrize(("bits", "es"), [(3, 0), (3, 6), (5, 1), (8, 0), (8, 2), (9, 4), (12, 3)])
@pytest.mark.sampled(2)
def test_posits(bits, es, kind):
    fmt, finer = lp.posit(bits, es), np.array(exact.posits(bits + 1, es), np.float64)
    x = around(np.r_[-finer, 0, finer], kind)
    for mode, got in zip(MODES, in_every_mode(x, fmt), strict=True):
        assert got.tolist() == [exact.posit_code(v, bits, mode, es) for v in x.tolist()]
    codes, nar = np.arange(1 << bits), 1 << (bits - 1)
    assert_same(jitted(lp.decode, codes, fmt), [exact.posit_value(c, bits, es) for c in codes])
    special = kind([np.inf, -np.inf, np.nan, -0.0])
    assert lp.encode(special, fmt).tolist() == [nar, nar, nar, 0]
    assert lp.encode(special, fmt, saturate=True).tolist() == [nar - 1, nar + 1, nar, 0]


@pytest.mark.parametrize("op", ARITHMETIC)
@pytest.mark.slow
def test_every_pair_of_posit8(op):
    a, b = np.indices((256, 256), np.uint8).reshape(2, -1)
    got = jitted(lambda c: op(*(lp.Minifloat.from_codes(x, "posit8") for x in c)).codes, (a, b))

    def right(a, b):
        if 128 in (a, b) or (op is operator.truediv and not b):
            return 128
        result = op(exact.posit_value(a, 8), exact.posit_value(b, 8))
        return exact.posit_code(result, 8, "nearest_even")

    assert got.tolist() == list(map(right, a.tolist(), b.tolist()))


def test_a_quotient_just_beside_a_tables_midpoint():
    third = np.float32(1 / 3)
    low = np.nextafter(third, np.float32(0))
    # Their midpoints agree with 1/3 in over 25 bits, on either side of it.
    for tiny, goes_up in [(low * 2 - np.float32(2 / 3), True), (2.0**-30, False)]:
        values = np.float32([tiny - 2.0**-25 * (not goes_up) / 2, 2 / 3, 1, 3])
        fractions = [Fraction(float(v)) for v in values]
        a, b = (lp.Minifloat.from_values(v, lp.TableFormat("t", values)) for v in (1, 3))
        assert (a / b).codes == exact.position(Fraction(1, 3), fractions, "nearest_even") == goes_up


@pytest.mark.parametrize(
    ("bits", "point", "signed"),
    [(1, 1, False), (2, 5, True), (8, 4, True), (8, -3, False), (9, 64, True), (16, 0, False)]
    + [(24, 20, signed) for signed in (True, False)],
)
@pytest.mark.sampled(2)
def test_fixed_point(bits, point, signed):
    fmt, low = lp.fixed_point(bits, point, signed=signed), -(signed << (bits - 1))
    high = low + 2**bits - 1
    steps = np.unique(np.r_[low : low + 40, -40:40, high - 40 : high + 1].clip(low, high))
    for kind in np.float32, np.float64:
        x = around(steps * 2.0**-point, kind)
        x = x[np.abs(np.frexp(x)[1]) < 200]  # so that the oracle's product is exact
        for mode, got in zip(MODES, in_every_mode(x, fmt), strict=True):
            want = oracle.whole(x.astype(np.float64) * 2.0**point, mode).clip(low, high)
            np.testing.assert_array_equal(got, want % 2**bits)
    assert_same(jitted(lp.decode, steps % 2**bits, fmt), steps * 2.0**-point)
    assert lp.round_to([np.nan, np.inf, -np.inf], fmt).tolist() == [0, fmt.max, fmt.min]


def floats_with(e, m):
    flags = itertools.product(*[(True, False)] * 5, ["ieee", "all_ones", "negative_zero", None])
    for *switches, nan in flags:
        names = "signed", "infinity", "zero", "subnormals", "saturating"
        try:
            yield lp.FloatFormat(
                e, m, nan=nan, bias=2 ** (e - 1), **dict(zip(names, switches, strict=True))
            )
        except ValueError:
            continue


@pytest.mark.parametrize("m", [0, 1, 2, 3, 4, 5, 6, 7, 8, 11, 15, 21, 22, 23])
@pytest.mark.parametrize("e", range(1, 9))
@pytest.mark.slow
@np.errstate(all="ignore")
def test_every_kind_of_special_value_in_a_width(e, m):
    for number, fmt in enumerate(floats_with(e, m)):
        top, step = fmt.max, fmt.least_positive
        near = np.r_[top * (1 + np.arange(-4, 9) * fmt.eps / 8), step * np.arange(9) / 4, 1e300]
        near = np.r_[near, step * (1 - np.arange(1, 5) * fmt.eps / 8), np.inf, np.nan]
        x = cases._with_neighbours(np.r_[near, -near])
        for mode, saturate in [("nearest_even", False), (MODES[number % 6], number % 5 == 0)]:
            with jax.disable_jit():  # each operation then compiles once for all formats
                codes = lp.encode(jnp.asarray(x), fmt, rounding=mode, saturate=saturate)
                values = lp.decode(codes, fmt)
            assert_same(values, reference.decoded(np.asarray(codes), fmt))
            assert_same(values, reference.rounded(x, fmt, mode, saturate))


def test_nan_in_the_place_of_minus_zero_in_nine_bits():
    fmt = lp.FloatFormat(4, 4, bias=8, infinity=False, nan="negative_zero")
    assert lp.encode(np.float32([np.nan, 1e9, -np.inf, -0.0]), fmt).tolist() == [256, 256, 256, 0]


def test_without_subnormals_it_rounds_and_then_flushes():
    fmt, least = lp.FloatFormat(5, 10, subnormals=False), 2.0**-14
    x = np.float32([1 - 2.0**-12, 1 - 2.0**-11, -0.75, 1.5]) * least
    assert_same(jitted(lp.round_to, x, fmt), [least, 0, -0.0, 1.5 * least])
    assert_same(lp.decode(np.uint16([1, 0x83FF, 0x400]), fmt), [0, -0.0, least])
    assert lp.simulate(jnp.subtract, fmt)(np.float32(1.5 * least), np.float32(least)) == 0


OWN = {
    "table": lp.TableFormat("table", TABLES["learned"]),
    "long table": lp.TableFormat("long", TABLES["long"]),
    "posit": lp.posit(8),
    "fixed": lp.fixed_point(12, 7),
    "flushing": lp.FloatFormat(4, 0, nan="all_ones", subnormals=False),
}


@pytest.mark.parametrize("name", OWN)
@pytest.mark.sampled(1)
def test_stochastic_rounding_is_unbiased(name):
    fmt, bits = OWN[name], (np.arange(4096, dtype=np.uint32) << 20) + (1 << 19)
    values = np.unique(reference.values(fmt)[np.isfinite(reference.values(fmt))])
    for low, high in [values[:2], values[-2:], values[len(values) * 2 // 3 :][:2]]:
        for share in 0, 0.25, 0.875, 1:
            x = np.full(4096, low + share * (high - low), np.float32)
            got = np.asarray(lp.round_to(x, fmt, rounding="stochastic", random_bits=bits))
            assert set(got.tolist()) <= {low, high}
            assert abs((got == high).mean() - share) <= (1e-3 if 0 < share < 1 else 0)
    beyond = np.float32([-3e38, 3e38])
    got = lp.round_to(beyond, fmt, rounding="stochastic", saturate=True, key=jax.random.key(0))
    assert got.tolist() == [fmt.min, fmt.max]


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@pytest.mark.parametrize("name", OWN)
@pytest.mark.sampled(1)
def test_sharded_and_mapped(name, kind, make_mesh):
    def rounded(x):
        return lp.round_to(x, OWN[name])

    x, mesh = normal(8, 16), make_mesh(kind)
    want = rounded(x)
    assert_same(jax.vmap(rounded)(x), want)
    with jax.set_mesh(mesh):
        sharded = jax.device_put(x, jax.P("d"))
        for fn in (
            rounded,
            jax.vmap(rounded),
            jax.shard_map(rounded, in_specs=jax.P("d"), out_specs=jax.P("d")),
        ):
            got, collectives = run_sharded(fn, sharded)
            assert_same(got, want)
            assert not collectives


@pytest.mark.parametrize("name", OWN)
@pytest.mark.sampled(1)
def test_verify_takes_a_users_format(name):
    result = lp.verify(OWN[name])
    assert result, result


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: lp.TableFormat("mine", [1.0]), "mine.*2 to 65,536"),
        (lambda: lp.TableFormat("mine", range(65537)), "mine.*2 to 65,536"),
        (lambda: lp.TableFormat("mine", [[0, 1]]), "mine.*shape"),
        (lambda: lp.TableFormat("mine", [1, 1 + 1e-9]), "mine.*ascend"),
        (lambda: lp.TableFormat("mine", [-0.0, 0.0]), "mine.*ascend"),
        (lambda: lp.TableFormat("mine", [0, 1e60]), "mine.*not finite"),
        (lambda: lp.TableFormat("mine", [0, math.nan]), "mine.*not finite"),
        (lambda: lp.posit(32), "posit32.*3 to 16"),
        (lambda: lp.posit(16, 4), "posit16_es4.*beyond float32"),
        (lambda: lp.fixed_point(32, 16), "fixed32_16.*2 to 24"),
        (lambda: lp.get_format("binary16p4se"), "binary16p4se.*float32"),
        (lambda: lp.get_format("binary8p8se"), "binary8p8se.*precision"),
        (lambda: lp.FloatFormat(1, 3, subnormals=False), "no room"),
        (lambda: lp.Scheme(lp.TableFormat("mine", [-2, -1]), 32), "mine has no positive"),
        (lambda: lp.Scheme(lp.TableFormat("mine", [0, 1e-40, 1]), 32), "mine has values under"),
        (lambda: lp.Scheme("e2m1", 32, scale_format="posit8"), "posit8"),
        (lambda: lp.Scheme("posit8", 32, zero_point=True), "posit8"),
    ],
)
def test_what_is_impossible_is_refused_by_name(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.parametrize(
    ("fmt", "x", "shares"),
    [
        (lp.fixed_point(8, 4), [8, -8, 0.03, 1], (0.25, 0.25)),
        (lp.fixed_point(8, 4, signed=False), [8, -8, 0.04, 1], (0.25, 0)),
        (lp.posit(8), [1e8, -1e8, 1e-9, 1e-6], (0.5, 0.25)),
        (lp.TableFormat("t", [-1, -0.25, 0, 1]), [0.4, -0.2, -0.1, 2], (0.25, 0.5)),
        (lp.FloatFormat(4, 3, subnormals=False), [0.015, 0.0155, 1, 1], (0, 0.25)),
    ],
    ids=str,
)
@pytest.mark.sampled(1)
def test_audit(fmt, x, shares):
    row = lp.audit(lambda x, y: x * y, fmt)(np.float32(x), np.float32(1)).rows[-1]
    assert (row["overflow"], row["underflow"]) == shares
