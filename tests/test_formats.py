import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import jaxlowp as lp

import oracle


@pytest.mark.parametrize("name", oracle.FLOATS)
def test_limits_equal_ml_dtypes(name):
    fmt, info = lp.get_format(oracle.dtype(name)), ml_dtypes.finfo(oracle.dtype(name))
    assert fmt.name == name
    for limit in ("bits", "max", "min", "eps", "smallest_normal", "smallest_subnormal"):
        assert getattr(fmt, limit) == float(getattr(info, limit)), limit


@pytest.mark.parametrize("name", oracle.INTEGERS)
def test_integer_limits(name):
    assert (lp.get_format(name).min, lp.get_format(name).max) == oracle.INTEGERS[name]


def test_spellings():
    for spec in ("E4M3", " float8_E4M3fn ", jnp.float8_e4m3fn, lp.get_format("e4m3")):
        assert lp.get_format(spec).name == "float8_e4m3fn"
    assert lp.get_format(np.float16) == lp.get_format("FP16") == lp.FloatFormat(5, 10)


def test_an_unknown_name_suggests_the_nearest_and_lists_all():
    with pytest.raises(ValueError, match=r"Did you mean 'bfloat16'\?.*e4m3.*nf4"):
        lp.get_format("bfloat61")
    with pytest.raises(TypeError, match="format"):
        lp.get_format(8)


@pytest.mark.parametrize(
    ("widths", "options", "reason"),
    [
        ((8, 24), {}, "mantissa_bits must be from 0 to 23"),
        ((9, 2), {}, "exponent_bits"),
        ((4, 0), {}, "mantissa bit"),
        ((8, 3), {"bias": 100}, "beyond float32"),
        ((4, 3), {"bias": 150}, "below float32"),
        ((4, 3), {"signed": False, "nan": "negative_zero"}, "needs a sign"),
        ((1, 0), {"nan": "all_ones"}, "no room"),
    ],
)
def test_impossible_formats(widths, options, reason):
    with pytest.raises(ValueError, match=reason):
        lp.FloatFormat(*widths, **options)


@pytest.mark.parametrize(
    ("alias", "name"),
    [("f16", "float16"), (" FP16", "float16"), ("bf16", "bfloat16"), ("F32", "float32")],
)
def test_a_name_means_the_same_wherever_one_is_taken(alias, name):
    q, small = lp.quantize(np.ones(4, "f4"), "int8"), lp.Minifloat.from_values(1, "e4m3")
    arrays = lp.decode(q.codes, "int8", dtype=alias), lp.dequantize(q, alias), q.astype(alias)
    assert {x.dtype.name for x in (*arrays, small.astype(alias))} == {name}
    assert lp.Policy(alias) == lp.Policy(name)
    assert lp.get_scheme("int4", scale_format=alias) == lp.get_scheme("int4", scale_format=name)
    assert lp.get_format(alias).name == name


def test_float64_is_no_format():
    with pytest.raises(ValueError, match="float64 is no format"):
        lp.get_format("f64")
