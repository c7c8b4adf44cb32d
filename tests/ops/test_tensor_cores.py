"""Against a model in exact fractions, and the V100's results that Fasi et al. (2021) published."""

import functools
import math
from fractions import Fraction

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxlowp as lp

from helpers import assert_close, assert_same, normal

E4M3, E5M2, BF16 = jnp.float8_e4m3fn, jnp.float8_e5m2, jnp.bfloat16
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def on(chip):
    return jax.jit(functools.partial(lp.tensor_core_matmul, chip=chip))


def exponent(x, least):
    return max(math.frexp(x)[1] - 1, least)


def cut(x, power):
    return math.trunc(x / Fraction(2) ** power) * Fraction(2) ** power


def dot(row, column, total, products, bits, least):
    lows = [ml_dtypes.finfo(x.dtype).minexp for x in (row, column)]
    pairs = [
        [cut(Fraction(x), exponent(x, low) - 10) for x, low in zip(pair, lows, strict=True)]
        for pair in zip(row.tolist(), column.tolist(), strict=True)
    ]
    for start in range(0, len(pairs), products):
        terms = [(Fraction(total), exponent(total, -126))] + [
            (x * y, exponent(x, lows[0]) + exponent(y, lows[1]))
            for x, y in pairs[start : start + products]
        ]
        top = max([e for term, e in terms if term] + [least])
        total = sum(cut(term, top - bits) for term, _ in terms)
        total = cut(total, max(exponent(total, -999) - min(bits, 23), -149))
        if abs(total) >= 2**128:
            return math.copysign(math.inf, total)
    return float(total)


def operand(dtype, seed):
    """Rows that are ordinary, spread out, subnormal, near overflow, tiny, sparse, or all large."""
    rng, info = np.random.default_rng(seed), ml_dtypes.finfo(dtype)
    x = rng.uniform(-1, 1, (9, 70))
    x[1] *= 2.0 ** rng.integers(-9, 8, 70)
    x[2] *= 2 * float(info.smallest_normal)
    x[3] *= min(float(info.max), 2.0**63.5)
    x[4] *= max(float(info.smallest_normal) * 16, 2.0**-68)
    x[5] *= rng.random(70) < 0.2
    x[6], x[7] = 2 - float(info.eps), float(info.eps) - 2
    x[8] = 0
    return x.astype(dtype)


@pytest.mark.parametrize(
    ("chip", "left", "right", "parameters"),
    [
        ("h100", BF16, BF16, (16, 25, -133)),
        ("ada", E4M3, E5M2, (16, 13, -132)),
        slow("v100", "f2", "f2", (4, 23, -999)),
        slow("a100", "f4", "f4", (4, 24, -132)),
        slow("ada", BF16, BF16, (8, 24, -132)),
        slow("h100", E4M3, E4M3, (32, 13, -133)),
        slow("b200", "f2", "f2", (16, 25, -133)),
        slow("b200", "f4", "f4", (8, 25, -133)),
        slow(lp.Chip("wide", bfloat16=(7, 28)), BF16, BF16, (7, 28, -999)),
    ],
)
@pytest.mark.sampled(1)
def test_against_fractions(chip, left, right, parameters):
    a, b = operand(np.dtype(left), 0), operand(np.dtype(right), 1)
    c = normal(9, 9) * np.float32([0, 1, 1e-40, 1e30, 0, 1e-39, 0, 1, 0])
    c[6, 6:8] = 1.99, -1.99  # with the largest products, the sum passes 31 bits
    want = [[dot(a[i], b[j], float(c[i, j]), *parameters) for j in range(9)] for i in range(9)]
    assert_same(on(chip)(a, b.T, c), want)


@pytest.mark.parametrize(
    ("products", "start", "want"),
    [
        ([1, 0, 0, 0], -1 + 2.0**-24, 2.0**-23),
        ([2.0**-24] * 4, 1 - 2.0**-24, 1 + 2.0**-23),
        ([2.0**-24] * 4, 1, 1),
        ([2, 3 * 2.0**-24, 0, 0], 0, 2),
    ],
)
def test_published_v100_results(products, start, want):
    assert on("v100")(np.float16(products), np.ones(4, "f2"), np.float32(start)) == want


@pytest.mark.parametrize(
    ("chip", "last_bit"), [("h100", -133 - 25), ("a100", -132 - 24)], ids=["h100", "a100"]
)
@pytest.mark.slow
def test_tiny_terms_are_aligned_to_the_least_exponent(chip, last_bit):
    """A negative term that is kept takes the truncated sum one subnormal down."""
    a = np.array([[2.0**-70, -(2.0 ** (power + 70))] for power in (last_bit, last_bit - 1)], BF16)
    got = on(chip)(a, np.full((2, 1), 2.0**-70, BF16))
    assert_same(got, [[2.0**-140 - 2.0**-149], [2.0**-140]])


def test_special_values():
    inf, nan, big = np.inf, np.nan, 2.0**127
    signalling = np.uint32(0x7F800001).view("f4")  # truncation alone would make it infinity
    cases = [
        ([inf, 1, 0, 0, 1], [-2, 1, 1, 1, 1], 0, -inf),
        ([inf, 1, 0, 0, 1], [0, 1, 1, 1, 1], 0, nan),
        ([inf, 1, 0, 0, -inf], [1, 1, 1, 1, 1], 0, nan),
        ([1, 1, 0, 0, 1], [1, 1, 1, 1, 1], -inf, -inf),
        ([1, 1, 0, 0, 1], [1, 1, 1, 1, 1], nan, nan),
        ([signalling, 1, 0, 0, 1], [1, 1, 1, 1, 1], 0, nan),
        ([big, big, 0, 0, 0], [4, -4, 1, 1, 1], 0, 0),  # products themselves never overflow
        ([big, big, 0, 0, big], [1, 1, 1, 1, -1], 0, inf),
        ([-0.0] * 5, [1, 1, 1, 1, 1], -0.0, 0),
    ]
    a, b, c, want = (np.float32(part) for part in zip(*cases, strict=True))
    assert_same(jax.vmap(on("a100"))(a, b, c), want)


@pytest.mark.slow
def test_shapes_follow_matmul():
    # Small integers, whose sums are exact on any chip.
    for a, b, c in [((2, 1, 3, 5), (4, 5, 2), (2,)), ((5,), (4, 5, 2), (4, 1)), ((3, 0), (0,), ())]:
        x, y, z = (np.rint(4 * normal(*s)).astype("f2") for s in (a, b, c))
        assert_same(lp.tensor_core_matmul(x, y, z, chip="V100"), x @ y + z + 0.0)


def test_derivatives_are_the_plain_ones():
    args = normal(3, 6).astype("f2"), normal(6, 2).astype("f2"), normal(2)

    def grads(product):
        weights = normal(3, 2, seed=1)
        return jax.jit(jax.grad(lambda args: (product(*args) * weights).sum()))(args)

    assert_close(
        grads(on("v100")), grads(lambda a, b, c: a.astype("f4") @ b.astype("f4") + c[None])
    )


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_sharding_changes_no_bit(make_mesh, kind):
    mesh, product = make_mesh(kind), on("v100")
    a, b = normal(8, 24).astype("f2"), normal(24, 4, seed=1).astype("f2")
    want = product(a, b)
    for specs in [(P("d"), P()), (P(None, "d"), P("d"))]:
        got = product(*jax.device_put((a, b), tuple(NamedSharding(mesh, s) for s in specs)))
        assert_same(got, want)
    rows = jax.device_put(a, NamedSharding(mesh, P("d")))
    mapped = jax.shard_map(product, mesh=mesh, in_specs=(P("d"), P()), out_specs=P("d"))
    assert_same(jax.jit(mapped)(rows, b), want)


@pytest.mark.parametrize(
    ("dtypes", "shapes", "chip", "message"),
    [
        ((E4M3, E4M3), [(2, 2)] * 3, "b200", "of the b200 multiplies float8_e4m3fn"),
        (("f4", "f4"), [(2, 2)] * 3, "v100", "of the v100 multiplies float32.*: float16"),
        (("f2", BF16), [(2, 2)] * 3, "h100", "cannot multiply float16 by bfloat16"),
        (("i1", "i1"), [(2, 2)] * 3, "h100", "cannot multiply int8"),
        (("f2", "f2"), [(2, 2)] * 3, "h200", "Unknown chip.*v100, a100, ada, h100, b200"),
        (("f2", "f2"), [(2, 3), (2, 3), ()], "h100", "no matrix product"),
        (("f2", "f2"), [(1, 2), (2, 2), (3, 2)], "h100", "does not broadcast"),
    ],
)
def test_refusals(dtypes, shapes, chip, message):
    args = [np.ones(shape, dtype) for shape, dtype in zip(shapes, (*dtypes, "f4"), strict=True)]
    with pytest.raises((TypeError, ValueError), match=message):
        lp.tensor_core_matmul(*args, chip=chip)


def test_a_chip_checks_its_instructions():
    assert hash(lp.Chip("a", fp8=[8, 13])) == hash(lp.Chip("a", fp8=(8, 13)))
    with pytest.raises(ValueError, match="fraction bits of fp8 must be from 0 to 28"):
        lp.Chip("a", fp8=(8, 29))
    with pytest.raises(TypeError, match=r"tf32 must be \(products, fraction_bits\)"):
        lp.Chip("a", tf32=8)
