import itertools

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import jaxlowp as lp

import oracle
from helpers import MODES, assert_same, jitted, normal, random_floats

SETTINGS = list(itertools.product(MODES, (False, True)))


def table(name):
    if name not in oracle.INTEGERS:
        return oracle.values(name)
    codes = np.arange(1 << int(name.removesuffix("_sym")[-1]))
    return np.where(codes > oracle.INTEGERS[name][1], codes - len(codes), codes).astype(float)


@pytest.mark.parametrize("name", [*oracle.FLOATS, *oracle.INTEGERS])
@pytest.mark.sampled(8)
def test_every_code_and_midpoint_in_every_mode(name):
    values = table(name)
    x = np.r_[oracle.edges(values), random_floats(4096)]
    results = jitted(lambda x: [lp.encode(x, name, rounding=m, saturate=s) for m, s in SETTINGS], x)
    for (mode, saturate), codes in zip(SETTINGS, results, strict=True):
        assert_same(values[codes], oracle.rounded(x, name, mode, saturate))
    assert results[0].dtype == (np.uint16 if len(values) > 256 else np.uint8)
    assert_same(jitted(lp.decode, np.arange(len(values), dtype=np.int32), name), values)
    if name in oracle.FLOATS:
        x, codes = x[x > 2.0**-126], results[0][x > 2.0**-126]  # ml_dtypes 0.6 errs below that
        with np.errstate(over="ignore"):
            assert_same(values[codes], x.astype(oracle.dtype(name)))


@pytest.mark.parametrize("source", ["float16", "bfloat16", "float8_e5m2", "float8_e8m0fnu"])
@pytest.mark.sampled(1)
def test_narrow_inputs(source):
    with np.errstate(invalid="ignore"):
        x = oracle.values(source).astype(oracle.dtype(source))
    cases = list(itertools.product(["float16", "float8_e4m3fn", oracle.E8M0, "int4"], MODES[::3]))
    results = jitted(lambda x: [lp.encode(x, name, rounding=mode) for name, mode in cases], x)
    for (name, mode), codes in zip(cases, results, strict=True):
        assert_same(table(name)[codes], oracle.rounded(x, name, mode))


@pytest.mark.parametrize(
    ("x", "name", "options", "want"),
    [
        ([1.0625001, 464, 465], "e4m3", {}, [1.125, 448, np.nan]),
        ([464, 465, -np.inf], "e4m3", {"saturate": True}, [448, 448, -448]),
        ([0.25, 1.25, 2.5, 5, -7, -np.nan], "e2m1", {}, [0, 1, 2, 4, -6, 6]),
        ([2.7, np.nan], "int8", {}, [3, 0]),
        ([2.0**-130, 1.25 * 2.0**-127, 1.5, 3], "e8m0", {}, [2.0**-127, 2.0**-127, 2, 4]),
        ([37.5], "e2m1", {"scale": 15.0}, [30]),
    ],
)
def test_known_faults(x, name, options, want):
    got = jitted(lp.round_to, np.tile(np.float32(x), 4096), name, **options)
    assert_same(got, np.tile(want, 4096))


@pytest.mark.parametrize("mode", MODES)
def test_nan_keeps_its_sign_and_payload_and_turns_quiet(mode):
    x = np.uint32([0x7F800001, 0xFFFFFFFF, 0x7FA40000]).view(np.float32)
    assert lp.encode(x, "bfloat16", rounding=mode).tolist() == [0x7FC0, 0xFFFF, 0x7FE4]
    assert lp.encode(x, "float16", rounding=mode).tolist() == [0x7E00, 0xFFFF, 0x7F20]


def test_decode_leaves_signalling_nans_and_ignores_high_bits():
    assert np.asarray(lp.decode(np.uint16(0x7C01), "float16")).view(np.uint32) == 0x7F802000
    assert lp.decode(np.int8([-1, 0x17]), "e2m1").tolist() == [-6, 6]
    assert lp.decode(np.uint8([0x7E]), "e4m3", dtype=jnp.bfloat16).dtype == jnp.bfloat16


def test_nf4_in_every_mode():
    grid = np.asarray(lp.decode(np.arange(16), "nf4"), np.float64)
    assert (grid[[0, 7, 15]].tolist(), grid[8]) == ([-1, 0, 1], np.float32(0.0795803))
    for x in (oracle.edges(grid), oracle.edges(grid, np.float64)):
        x = x[~np.isnan(x)]
        inside = np.clip(x, -1, 1).astype(np.float64)[:, None]
        low, high = (grid <= inside).sum(1) - 1, (grid < inside).sum(1)
        side = np.sign(2 * inside[:, 0] - (grid[low] + grid[high]))
        goes_up = [
            (side > 0) | (side == 0) & (low % 2 == 1),
            (side > 0) | (side == 0) & (x > 0),
            *(x < 0, True, False, high % 2 == 1),
        ]
        for mode, up in zip(MODES, goes_up, strict=True):
            assert_same(lp.encode(x, "nf4", rounding=mode), np.where(up, high, low))
    assert lp.encode(np.float32(-np.nan), "nf4") == 15


def test_round_to_keeps_a_dtype_that_holds_the_format():
    for dtype, name, want in [
        ("float16", "e4m3", "float16"),
        ("bfloat16", "int8", "bfloat16"),
        ("float16", "bfloat16", "float32"),
        ("bfloat16", "nf4", "float32"),
        ("int32", "e4m3", "float32"),
    ]:
        assert lp.round_to(jnp.ones(2, dtype), name).dtype == want


def test_cast():
    x = np.float32([1.01, -1e9])
    y = lp.cast(x, "e4m3", rounding="up", saturate=True)
    assert (y.dtype, np.asarray(y).astype(float).tolist()) == (jnp.float8_e4m3fn, [1.125, -448])
    assert np.asarray(lp.cast(x, "e2m1")).dtype == ml_dtypes.float4_e2m1fn
    assert np.asarray(lp.cast(x, "int4_sym")).astype(int).tolist() == [1, -7]
    with pytest.raises(TypeError, match=r"encode.*round_to"):
        lp.cast(x, "e2m3")


def test_gradients():
    x, t = normal(8) * 1000, normal(8, seed=1)
    assert_same(jax.jvp(lambda x: lp.round_to(x, "e2m1"), (x,), (t,))[1], t)
    assert_same(jax.vjp(lambda x: lp.round_to(x, "int4", scale=3.0), x)[1](t)[0], t)
    ours, theirs = (lambda x: lp.cast(x, "bf16", rounding="up")), (lambda x: x.astype(jnp.bfloat16))
    assert_same(jax.jvp(ours, (x,), (t,))[1], jax.jvp(theirs, (x,), (t,))[1])
    assert_same(jax.vjp(ours, x)[1](theirs(t))[0], jax.vjp(theirs, x)[1](theirs(t))[0])


def test_vmap_scan_and_empty_arrays():
    x = normal(3, 5)
    want = lp.encode(x, "e3m2", scale=x[:, :1])
    assert_same(jax.vmap(lambda x: lp.encode(x, "e3m2", scale=x[0]))(x), want)
    assert_same(jax.lax.map(lambda x: lp.encode(x, "e3m2", scale=x[0]), x), want)
    assert lp.round_to(np.zeros((0, 3), np.float32), "e4m3").shape == (0, 3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: lp.encode(1j, "e4m3"), "complex"),
        (lambda: lp.encode("1", "e4m3"), "real numbers"),
        (lambda: lp.encode(1.0, "e4m3", rounding="nearest"), "Did you mean 'nearest_"),
        (lambda: lp.encode(1.0, "e4m3", rounding="stochastic"), "key or random_bits"),
        (lambda: lp.encode(1.0, "e4m3", key=jax.random.key(0)), "only used by"),
        (lambda: lp.encode(1.0, "e4m3", rounding="stochastic", key=0), "random key"),
        (lambda: lp.encode(np.ones(3), "e4m3", scale=np.ones(2)), "broadcast"),
        (lambda: lp.decode(np.ones(3), "e4m3"), "integers"),
        (lambda: lp.decode(1, "e4m3", dtype=np.int32), "float dtype"),
        (lambda: lp.to_int(1.0, "int64"), "jax_enable_x64"),
        (lambda: lp.to_int(1.0, "int8", rounding="stochastic"), "deterministic"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
