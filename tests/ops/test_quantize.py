import math
from fractions import Fraction

import jax
import ml_dtypes
import numpy as np
import pytest

import jaxlowp as lp

import oracle
from helpers import (
    ASYMMETRIC,
    MX,
    PRESETS,
    assert_same,
    assert_trees_equal,
    jitted,
    normal,
    round_trip,
    sqnr,
)

RULES = ["floor", "ceil", "even", "rceil"]
CUSTOM = [
    ASYMMETRIC,
    lp.Scheme("int4", 32, zero_point=True),
    lp.Scheme("e5m2", "tensor"),
    lp.Scheme("e2m3", (8, 16), scale_format="e8m0"),
    lp.Scheme("nf4", 16, scale_format="e4m3", tensor_scale="divide"),
]
SHAPE = (40, 136)


def name_of(scheme):
    return lp.get_scheme(scheme).name


def mx_exponent(a, rule, info):
    """The rules as their authors state them, in exact arithmetic."""

    def floor_log2(v):
        k = v.numerator.bit_length() - v.denominator.bit_length()
        return k - (Fraction(2) ** k > v)

    if a == 0:
        return -127
    top = Fraction(float(info.max))
    step = Fraction(2) ** (floor_log2(a) - info.nmant)
    return max(
        -127,
        {
            "floor": floor_log2(a) - floor_log2(top),
            "ceil": -floor_log2(1 / a) - floor_log2(top),
            "even": floor_log2(round(a / step) * step) - floor_log2(top),
            "rceil": -floor_log2(top / a),
        }[rule],
    )


@pytest.mark.parametrize("name", MX)
@pytest.mark.sampled(1)
def test_mx_rules(name):
    element = lp.get_scheme(name).element.name
    tops = np.outer(2.0 ** np.r_[-149:-118, -3:4, 126], [1, 1.5, 1.75, 1.875, 1.9375]).astype("f4")
    tops = np.stack([tops, np.nextafter(tops, 0), np.nextafter(tops, np.inf)]).reshape(-1, 1)
    x = tops * np.c_[np.ones_like(tops), np.clip(normal(len(tops), 31) / 3, -1, 1)]
    results = jitted(lambda x: [lp.quantize(x, f"{name}:{rule}") for rule in RULES], x)
    info = ml_dtypes.finfo(oracle.dtype(element))
    for rule, q in zip(RULES, results, strict=True):
        exponents = np.array([[mx_exponent(Fraction(float(a)), rule, info)] for a in tops[:, 0]])
        assert_same(q.scales, exponents + 127)
        want = oracle.rounded(x / 2.0**exponents, element, saturate=True)
        assert_same(oracle.values(element)[np.asarray(q.codes)], want)


@pytest.mark.parametrize("name", [*MX, "mxint8"])
@pytest.mark.sampled(1)
def test_every_mx_code_at_every_scale(name):
    values = np.arange(256, dtype=np.uint8).view(np.int8) / 64
    values = values if name == "mxint8" else oracle.values(lp.get_scheme(name).element.name)
    codes = np.tile(np.arange(256) % len(values), (256, 1))
    q = lp.QuantizedArray.from_codes(codes, np.indices((256, 8))[0], name)
    with np.errstate(all="ignore"):
        want = values[codes] * oracle.values(oracle.E8M0)[:, None]
        for dtype in (np.float32, ml_dtypes.bfloat16):
            assert_same(lp.dequantize(q, dtype), want.astype(np.float32).astype(dtype))


def test_floor_reads_the_exponent_exactly():
    assert lp.quantize(np.float32([[2.7], [7.9999995]]), "mxfp4:floor").scales.tolist() == [
        [126],
        [127],
    ]


def test_nvfp4_follows_torchaos_order_of_operations():
    x = (normal(64, 16, 16) * np.exp(normal(64, 16, 1, seed=1) * 4)).astype(np.float32)
    top = np.abs(x).max(-1, keepdims=True)
    tensor = top.max() / np.float32(2688)
    scales = oracle.rounded(np.clip(top / np.float32(6) / tensor, 2.0**-9, 448), "float8_e4m3fn")
    scales = scales.astype(np.float32)
    elements = oracle.rounded(x * (np.float32(1) / tensor / scales), "float4_e2m1fn")
    q = lp.quantize(x.reshape(64, 256), "nvfp4")
    assert q.tensor_scale == tensor
    assert_same(q, (elements.astype(np.float32) * (tensor * scales)).reshape(64, 256))


@pytest.mark.parametrize(
    ("name", "block", "reach", "element"),
    [
        ("int8", 256, 127, "int8_sym"),
        ("int4", 128, 7.5, "int4"),
        ("fp8", 256, 448, "float8_e4m3fn"),
    ],
)
@pytest.mark.sampled(1)
def test_float_scales(name, block, reach, element):
    x = normal(32, 256).reshape(32, -1, block)
    scales = np.abs(x).max(-1, keepdims=True) / np.float32(reach)
    for mode in ("nearest_even", "down"):
        want = oracle.rounded(x / scales, element, mode, True).astype(np.float32) * scales
        assert_same(round_trip(x.reshape(32, 256), name, rounding=mode), want.reshape(32, 256))


def test_zero_points_use_the_whole_range():
    x = normal(*SHAPE) + 2
    q = lp.quantize(x, ASYMMETRIC)
    assert (np.asarray(q.codes)[:, :16].max(1) == 15).all()
    assert sqnr(x, q) > sqnr(x, round_trip(x, lp.Scheme("int4", 16))) + 4


@pytest.mark.slow
@pytest.mark.parametrize("scheme", [*PRESETS, *CUSTOM[1:]], ids=name_of)
def test_error_does_not_depend_on_magnitude(scheme):
    x = normal(*SHAPE)
    usual = sqnr(x, round_trip(x, scheme))
    assert usual > {"int8": 40, "mxint8": 38, "fp8": 31, "nvfp4": 20}.get(scheme, 17.5)
    for sigma in (2.0**-90, 2.0**-9, 2.0**100):
        assert abs(sqnr(x * sigma, round_trip(x * sigma, scheme)) - usual) < 0.01


@pytest.mark.parametrize("scheme", [*PRESETS, *CUSTOM], ids=name_of)
@pytest.mark.sampled(4)
def test_extremes_stay_finite(scheme):
    assert not round_trip(np.zeros(SHAPE, np.float32), scheme).any()
    for top in (1e-37, 1e-45, np.finfo(np.float32).max):
        x = np.resize(np.float32([top, 0, -top]), SHAPE)
        assert np.isfinite(round_trip(x, scheme)).all()


@pytest.mark.parametrize(
    "scheme", ["mxfp4:ceil", "mxfp8", "mxint8", "nvfp4", "int8", "int4", "nf4"]
)
@pytest.mark.sampled(2)
def test_float16(scheme):
    x = np.resize(np.float16([65504, -65504, 1]), SHAPE)
    y = round_trip(x, scheme)
    assert y.dtype == np.float16
    assert (np.abs(y[x != 1]) > 48000).all()
    assert np.isfinite(y).all()
    small = (normal(*SHAPE) / 512).astype(np.float16)
    assert sqnr(small, round_trip(small, scheme)) > (40 if scheme == "int8" else 15)


@pytest.mark.parametrize(
    "scheme", ["mxfp4", "mxfp8_e5m2", "nvfp4", "int4", "nf4", ASYMMETRIC], ids=name_of
)
@pytest.mark.parametrize("bad", [np.nan, -np.inf])
def test_a_bad_value_spoils_its_own_block_alone(scheme, bad):
    x = normal(*SHAPE)
    x[3, 0] = 0
    want = round_trip(x, scheme).copy()
    x[3, 0], want[3, : lp.get_scheme(scheme).block] = bad, np.nan
    assert_same(round_trip(x, scheme), want)


@pytest.mark.parametrize("scheme", ["mxfp6_e3m2", "int4", "int8"])
@pytest.mark.sampled(1)
def test_any_axis_equals_the_last_axis(scheme):
    x = normal(37, 3, 45)
    want = round_trip(x.transpose(1, 2, 0), scheme).transpose(2, 0, 1)
    assert_same(round_trip(x, scheme, axis=0), want)


def test_short_blocks_do_not_cross_rows():
    x = normal(2, 48) * np.float32([[1], [1e6]])
    assert lp.quantize(x, "mxfp4").scales.shape == (2, 2)
    assert_same(round_trip(x, "mxfp4")[0], round_trip(x[0], "mxfp4"))


def test_edge_tiles_are_short():
    x = normal(136, 264)
    tops = [[np.abs(x[i : i + 128, j : j + 128]).max() for j in (0, 128, 256)] for i in (0, 128)]
    assert_same(lp.quantize(x, "fp8_block").scales, np.float32(tops) / np.float32(448))


@pytest.mark.parametrize("shape", [(0, 4), (4, 0), (1,)])
@pytest.mark.parametrize("scheme", ["nvfp4", "fp8_block"])
@pytest.mark.sampled(2)
def test_degenerate_shapes(scheme, shape):
    np.testing.assert_allclose(round_trip(np.ones(shape, "f4"), scheme), np.ones(shape), 1e-6)


def test_a_given_tensor_scale_is_kept():
    x = normal(*SHAPE)
    q = lp.quantize(x, "nvfp4", tensor_scale=0.01)
    assert q.tensor_scale == np.float32(0.01)
    assert sqnr(x, q) > 20
    assert np.isnan(round_trip(x, "nvfp4", tensor_scale=np.array(-0.01))).all()
    with pytest.raises(ValueError, match="positive"):
        lp.quantize(x, "nvfp4", tensor_scale=0)


@pytest.mark.parametrize("name", ["mxfp4", "int8"])
@pytest.mark.sampled(1)
def test_float64(x64, name):
    x = normal(4, 32)
    y = round_trip(jax.numpy.asarray(x, "float64"), name)
    assert y.dtype == np.float64
    assert_same(y, round_trip(x, name))
    assert lp.decode(1, "bf16", dtype="float64").item() == 2.0**-133


@pytest.mark.parametrize("name", ["mxfp4", "nvfp4", "int4", "nf4"])
@pytest.mark.slow
def test_mse_is_never_worse_in_any_block(name):
    x, block = normal(64, 256) ** 3, lp.get_scheme(name).block
    plain, searched = (
        ((round_trip(x, s).astype(float) - x) ** 2).reshape(-1, block).sum(1)
        for s in (name, f"{name}:mse")
    )
    assert (searched <= plain).all()
    assert searched.sum() < plain.sum()
    if name == "nvfp4":
        x = normal(64, 256)
        assert sqnr(x, round_trip(x, "nvfp4:mse")) > sqnr(x, round_trip(x, name)) + 1


def test_rceil_never_clips():
    x = normal(*SHAPE)
    for name in ("nvfp4", "int4"):
        y = round_trip(np.abs(x), f"{name}:rceil", rounding="up")
        assert (y >= np.abs(x) * (1 - 1e-6)).all()


@pytest.mark.parametrize("name", ["mxfp4:rceil", "int8"])
@pytest.mark.sampled(1)
def test_stochastic_quantization_is_unbiased(name):
    x = np.tile(normal(32), (1 << 14, 1))
    y = round_trip(x, name, rounding="stochastic", key=jax.random.key(0)).astype(float)
    assert (np.abs(y.mean(0) - x[0]) <= 5 * y.std(0) / math.sqrt(len(x)) + 1e-6).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: lp.quantize(normal(4), "mxpf4"), r"Did you mean 'mxfp4'\?.*nvfp4"),
        (lambda: lp.quantize(normal(4), "mxfp4", axis=1), r"axis.*\(4,\)"),
        (lambda: lp.quantize(np.float32(1), "mxfp4"), "scalar"),
        (lambda: lp.quantize(np.arange(4), "mxfp4"), "floats"),
        (lambda: lp.quantize(normal(4) * 1j, "mxfp4"), "complex"),
        (lambda: lp.quantize(normal(4), "mxfp4", tensor_scale=1.0), "takes no tensor_scale"),
        (lambda: lp.quantize(normal(2, 2, 2), "fp8_block", axis=0), "last two axes"),
        (lambda: lp.get_scheme("int8", scale_rule="floor"), "needs E8M0"),
        (lambda: lp.get_scheme("int8", blocks=4), "Did you mean 'block'"),
        (lambda: lp.Scheme("e4m3", 32, zero_point=True), "integer elements"),
        (lambda: lp.Scheme("e4m3", 0), "block"),
        (lambda: lp.dequantize(normal(4)), "QuantizedArray"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.parametrize("scheme", ["q4_1", "q5_1"])
def test_an_offset_is_added_to_the_rounded_input(scheme):
    """A compiler could fuse the caller's multiplication with that addition."""
    a, b = normal(256, 256), normal(256, 256, seed=1)
    fused = jax.jit(lambda a, b: lp.quantize(a * b, scheme, rounding="down"))(a, b)
    assert_trees_equal(fused, lp.quantize(a * b, scheme, rounding="down"))
