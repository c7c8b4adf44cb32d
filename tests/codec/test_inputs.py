from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxlowp as lp

import oracle
from helpers import MODES, assert_same, jitted, random_floats

INTEGER_DTYPES = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]


def in_all_modes(x, name):
    return [lp.round_to(x, name, rounding=mode) for mode in MODES]


@pytest.mark.parametrize("name", ["bfloat16", "float16", "float8_e4m3fnuz", oracle.E8M0, "int4"])
@pytest.mark.sampled(1)
def test_doubles_are_rounded_once(x64, name):
    grid = np.arange(-9.0, 9) if name == "int4" else oracle.values(name)
    x = np.r_[oracle.edges(grid, np.float64), 1e300, -1e300, 1e-300, 2.0**128]
    for mode, got in zip(MODES, jitted(in_all_modes, x, name), strict=True):
        assert got.dtype == np.float64
        assert_same(got, oracle.rounded(x, name, mode))


def integers(dtype):
    """Around each power of two, and around bfloat16's ties."""
    info = np.iinfo(dtype)
    near = [(m << k >> 8) + d for k in range(65) for m in (256, 257, 259) for d in (-1, 0, 1)]
    return [v for v in (*near, *(-v for v in near)) if info.min <= v <= info.max]


@pytest.mark.parametrize("dtype", ["int16", "int32", "uint32", "int64", "uint64"])
@pytest.mark.sampled(1)
def test_integers_are_rounded_once(x64, dtype):
    exact = [oracle.stand_in(Fraction(v)) for v in integers(dtype)]
    results = jitted(in_all_modes, np.array(integers(dtype), dtype), "bfloat16")
    for mode, got in zip(MODES, results, strict=True):
        assert_same(got, oracle.rounded(exact, "bfloat16", mode))


def test_host_values_are_rounded_once_without_x64():
    assert lp.round_to(1 + 2.0**-8 + 2.0**-40, "bfloat16") == 1.0078125
    assert lp.round_to(np.int32(2**24 + 2**16 + 1), "bfloat16") == 16908288
    assert lp.round_to(2**60 + 2**52 + 1, "bfloat16") == 2.0**60 + 2.0**53
    assert lp.encode(np.int32(-(2**31)), "bfloat16") == 0xCF00
    assert lp.round_to(np.array([1e-300], ">f8"), "e4m3", rounding="up") == 2.0**-9
    assert jax.jit(lambda: lp.round_to(1 + 2.0**-8 + 2.0**-40, "bfloat16"))() == 1.0078125


@pytest.mark.parametrize("dtype", INTEGER_DTYPES)
@np.errstate(all="ignore")
@pytest.mark.sampled(2)
def test_to_int(x64, dtype):
    info = np.iinfo(dtype)
    doubles = oracle.edges(np.array(integers(dtype), np.float64), np.float64)
    for x in (doubles, np.r_[doubles.astype(np.float32), random_floats(512)]):
        results = jitted(lambda x: [lp.to_int(x, dtype, rounding=mode) for mode in MODES], x)
        nan = np.uint64(1 << 63).astype(dtype).item() if info.bits == 64 else 0
        for mode, got in zip(MODES, results, strict=True):
            whole = oracle.whole(x.astype(np.float64), mode).tolist()
            want = [int(min(max(v, info.min), info.max)) if v == v else nan for v in whole]
            assert (got.dtype, got.tolist()) == (dtype, want)


def test_to_int_from_bfloat16():
    assert lp.to_int(jnp.bfloat16(-1), np.int32) == -1
