import gfloat
import numpy as np
import pytest
from gfloat.formats import format_info_p3109
from gfloat.types import Domain, Signedness

import jaxlowp as lp

import oracle
from helpers import assert_same, jitted

MODES = {
    "nearest_even": gfloat.RoundMode.TiesToEven,
    "nearest_away": gfloat.RoundMode.TiesToAway,
    "toward_zero": gfloat.RoundMode.TowardZero,
    "up": gfloat.RoundMode.TowardPositive,
    "down": gfloat.RoundMode.TowardNegative,
}


@np.errstate(all="ignore")
def check(fmt, info, saturate):
    codes = np.arange(1 << fmt.bits, dtype=np.int32)
    values = gfloat.decode_ndarray(info, codes)
    x = oracle.edges(values)
    x = x[(x >= 0) | info.is_signed & (x < 0)]

    def run(x, codes):
        return lp.decode(codes, fmt), [
            lp.encode(x, fmt, rounding=m, saturate=saturate) for m in MODES
        ]

    decoded, results = jitted(lambda args: run(*args), (x, codes))
    assert_same(decoded, values)
    for mode, got in zip(MODES.values(), results, strict=True):
        clamps = saturate or fmt.saturating or not fmt.nan
        want = gfloat.round_ndarray(info, x.astype(np.float64), mode, sat=clamps)
        np.testing.assert_array_equal(values[got], want)


@pytest.mark.parametrize("kind", ["se", "sf", "ue", "uf"])
@pytest.mark.parametrize(
    ("bits", "precision"), [(3, 1), (4, 2), (8, 1), (8, 4), (8, 7), (9, 5), (12, 6)]
)
@pytest.mark.sampled(1)
def test_p3109(bits, precision, kind):
    sign = Signedness.Signed if kind[0] == "s" else Signedness.Unsigned
    domain = Domain.Extended if kind[1] == "e" else Domain.Finite
    info = format_info_p3109(bits, precision, sign, domain)
    check(lp.get_format(f"Binary{bits}p{precision}{kind}"), info, saturate=False)


@pytest.mark.parametrize("seed", range(16))
@pytest.mark.sampled(4)
def test_random_formats(seed):
    rng = np.random.default_rng(seed)
    e, m = int(rng.integers(2, 8)), int(rng.integers(1, 9))
    # Every third format lies at one end of float32's range.
    bias = [int(rng.integers(0, 2**e)), 150 - m, 2**e - 128][seed % 3 if seed > 8 else 0]
    nan = ["ieee", "all_ones", "negative_zero", None][seed % 4]
    infinity = nan == "ieee" or (nan is not None and bool(rng.integers(2)))
    signed = nan == "negative_zero" or bool(rng.integers(4))
    info = gfloat.FormatInfo(
        "random",
        e + m + signed,
        m + 1,
        bias=bias,
        is_signed=signed,
        domain=Domain.Extended if infinity else Domain.Finite,
        has_nz=signed and nan != "negative_zero",
        num_high_nans={"ieee": 2**m - 1, "all_ones": 1}.get(nan, 0),
        has_subnormals=True,
        is_twos_complement=False,
    )
    fmt = lp.FloatFormat(e, m, bias=bias, signed=signed, infinity=infinity, nan=nan)
    check(fmt, info, saturate=bool(rng.integers(2)))
