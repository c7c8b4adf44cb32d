"""`simulate` against float64, in which each operation on two floats is exact enough."""

import warnings

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax import lax

import jaxlowp as lp
from jaxlowp.codec import arithmetic, short_floats
from jaxlowp.codec.number import from_float32
from jaxlowp.codec.rounding import to_float32

import oracle
from helpers import MODES, assert_close, assert_same, compilations, normal, random_floats

pytestmark = pytest.mark.filterwarnings("ignore:.*includes a pmap")
KEY = jax.random.key(0)
WIDTHS = {"bfloat16": (8, 7), "tf32": (8, 10), "float32": (8, 23), "e7m22": (7, 22)}


def half(x):
    return np.asarray(x).astype(np.float16).astype(np.float32)


@np.errstate(all="ignore")
def rounded(x, name, mode="nearest_even", saturate=False):
    if name not in WIDTHS:
        return oracle.rounded(x, name, mode, saturate)
    exponent_bits, mantissa_bits = WIDTHS[name]
    bias = 2 ** (exponent_bits - 1) - 1
    step = 2.0 ** (np.maximum(np.frexp(x)[1] - 1, 1 - bias) - mantissa_bits)
    y, top = oracle.whole(x / step, mode) * step, (2 - 2.0**-mantissa_bits) * 2.0**bias
    inward = {"toward_zero": True, "odd": True, "up": x < 0, "down": x > 0}.get(mode, False)
    beyond = np.where(saturate | inward & np.isfinite(x), top, np.inf)
    return np.where(abs(y) > top, np.copysign(beyond, x), y)


@np.errstate(all="ignore")
def exact_sum(a, b, mode="nearest_even"):
    """Rounded to odd in float64, by Knuth's two-sum."""
    total = a + b
    error = (a - (total - (total - a))) + (b - (total - a))
    moves = np.isfinite(total) & (error != 0) & (total.view(np.int64) % 2 == 0)
    total = np.where(moves, np.nextafter(total, np.copysign(np.inf, error)), total)
    return np.where((total == 0) & (mode == "down"), -(-a - b), total)


@np.errstate(all="ignore")
def operands(name, saturate, size=20_000):
    """Any two, neighbours that cancel, pairs with tiny results, and all pairs of special values."""
    rng, info = np.random.default_rng(0), lp.FloatFormat(*WIDTHS[name]) if name in WIDTHS else None
    info = info or lp.get_format(name)
    least, top = getattr(info, "smallest_subnormal", 1.0), info.max
    sizes = 2.0 ** rng.uniform(np.log2(least) - 1, np.log2(top) + 0.5, (2, size))
    a, b = sizes * rng.choice([-1, 1], (2, size))
    near = a * rng.choice([-1, 1], size) * (1 + 2.0 ** rng.uniform(-25, 4, size))
    tiny = least * 2.0 ** rng.uniform(-2, 26, size)
    special = [0.0, -0.0, 1, -1, 2, 3, np.inf, -np.inf, np.nan, least, -3 * least, top, -top]
    x, y = (v.ravel() for v in np.meshgrid(special, special))
    pairs = np.r_[a, a, a, tiny * a, x], np.r_[b, near, tiny / a, a, y]
    return [rounded(v, name, saturate=saturate) for v in pairs]


def check_operators(name, mode, saturate=False):
    a, b = operands(name, saturate)
    fmt = lp.FloatFormat(*WIDTHS[name]) if name in WIDTHS else name

    def program(a, b):
        return a + b, a - b, a * b, a / b, jnp.sqrt(a), a**2, a + 0.0, jnp.maximum(a, b), a < b

    *got, less = jax.jit(lp.simulate(program, fmt, rounding=mode, saturate=saturate))(
        np.float32(a), np.float32(b)
    )
    with np.errstate(all="ignore"):
        exact = [exact_sum(a, b, mode), exact_sum(a, -b, mode), a * b, a / b, np.sqrt(a), a * a]
    for result, want in zip(got, [*exact, exact_sum(a, np.zeros_like(a), mode)], strict=False):
        assert_same(result, rounded(want, name, mode, saturate))
    np.testing.assert_array_equal(got[-1], np.maximum(a, b))
    np.testing.assert_array_equal(less, a < b)


@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_operators_round_to_nearest(name):
    check_operators(name, "nearest_even")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "mode", "saturate"),
    [
        *((name, mode, False) for name in ("bfloat16", "float32") for mode in MODES[1:]),
        *((name, "nearest_even", False) for name in ("tf32", "float32", "e7m22", "int4")),
        *((n, "nearest_even", False) for n in ("float8_e4m3fn", "float8_e5m2", "float4_e2m1fn")),
        *((name, "nearest_even", True) for name in ("bfloat16", "float16", "float8_e4m3fn")),
        ("float8_e4m3fnuz", "nearest_even", False),
        ("float16", "down", False),
        ("float8_e4m3fn", "up", True),
    ],
)
def test_operators_round_the_exact_result_once(name, mode, saturate):
    check_operators(name, mode, saturate)


@pytest.mark.parametrize("ulps", [-3, 3])
def test_roots_and_quotients_survive_a_devices_estimates(monkeypatch, ulps):
    def off(fn):
        return lambda *x: (fn(*x).view(jnp.int32) + ulps).view(jnp.float32)

    x = abs(random_floats(50_000))
    monkeypatch.setattr(arithmetic.lax, "sqrt", off(lax.sqrt))
    root = jax.jit(lambda x: to_float32(arithmetic.square_root(from_float32(x))))(x)
    with np.errstate(invalid="ignore"):
        assert_same(root, np.sqrt(x))

    a, b = half(normal(2, 50_000) * [[1e-4], [3]])
    a[a == 0], fmt = 1, lp.get_format("float16")
    monkeypatch.setattr(short_floats.lax, "div", off(lax.div))
    quotient = jax.jit(lambda a, b: short_floats.divide(a, b, fmt))(a, b)
    assert_same(half(quotient), half(a.astype("f8") / b))


def test_a_program_equals_numpys_float16():
    def program(xp, x, y):
        z = xp.where(x > y, x * y - 0.3, x / (abs(y) + 0.1))
        return xp.concatenate([z[::2] * 0.7, xp.maximum(-z, x)[1::2]]) + 1e-3

    x, y = normal(2, 5000) * np.float32([[1e-3], [30]])
    got = jax.jit(lp.simulate(lambda x, y: program(jnp, x, y), "float16"))(x, y)
    assert got.dtype == np.float32
    assert_same(got, program(np, x.astype("f2"), y.astype("f2")))


@pytest.mark.parametrize("name", ["int4", "float8_e4m3fnuz"])
def test_a_change_of_sign_stays_in_a_format_that_is_not_symmetric(name):
    x = np.float32([-8, -1, 0, 7])  # int4 has no 8, and neither has -0
    got = jax.jit(lp.simulate(lambda x: (-x, abs(x)), name))(x)
    top = 7 if name == "int4" else 8
    assert_same(got, [[top, 1, 0, -7], [top, 1, 0, 7]])


def test_integer_powers():
    x, powers = np.float32([3, -0.375, 7]), (-2, -1, 2, 3)
    got = jax.jit(lp.simulate(lambda x: [x**n for n in powers], "float16"))(x)
    assert_same(got, [half(np.float64(x) ** n) for n in powers])


def test_arguments_and_constants_go_to_the_nearest_value_in_any_mode():
    table = np.float32([1.001, 2.001])
    run = lp.simulate(lambda x: (x, jnp.asarray(table), jnp.full(2, 1.001)), "bf16", rounding="up")
    assert np.array(jax.jit(run)(table)).tolist() == [[1, 2], [1, 2], [1, 1]]


def test_python_floats_are_rounded_too():
    assert lp.simulate(lambda a, b: a + b["c"], "float16")(2048.0, b={"c": 1.0}) == 2048


def test_an_integer_is_left_alone_and_rounds_once_to_a_float():
    run = lp.simulate(lambda n: (n * 3, n.astype(jnp.float32)), "bfloat16")
    assert [int(x) for x in run(np.int32(2**24 + 2**16 + 1))] == [50528259, 16908288]


def test_other_functions_round_float32s_result_whatever_the_dtype():
    x = oracle.rounded(normal(5000), "float8_e4m3fn")
    want = oracle.rounded(jnp.tanh(np.float32(x)), "float8_e4m3fn", "up")
    for dtype in (np.float32, ml_dtypes.bfloat16):
        got = jax.jit(lp.simulate(jnp.tanh, "e4m3", rounding="up"))(x.astype(dtype))
        assert got.dtype == dtype
        assert_same(got, want)


def test_float64_rounds_once(x64):
    got = lp.simulate(lambda x: x * 3, "bfloat16")(jnp.float64(1 + 2**-8 + 2**-40))
    assert (got.dtype, got) == (np.float64, 3.03125)


def test_a_format_without_infinity_keeps_masks_and_tests_working():
    def fn(x):
        return jax.nn.softmax(jnp.where(x > 0, x, -jnp.inf)), jnp.isinf(x * 448)

    shares, infinite = jax.jit(lp.simulate(fn, "e4m3"))(np.float32([1, 1, -1]))
    assert (shares.tolist(), infinite.any()) == ([0.5, 0.5, 0], False)


def test_each_part_in_full_precision_has_its_result_rounded():
    small = np.float32([1e-4])
    grow, shrink = lp.full_precision(lambda x: x + small), lp.full_precision(lambda x: x - 1)
    both = lp.full_precision(lambda x: shrink(grow(x)))
    apart, together = lp.simulate(lambda x: (shrink(grow(x)), both(x)), "bfloat16")(jnp.ones(1))
    assert_same(apart, [0])
    assert_same(together, oracle.rounded(np.float32(1) + small - 1, "bfloat16"))


@pytest.mark.slow
def test_a_draw_and_our_own_numerics_run_as_written():
    x, q = normal(8, 64), lp.quantize(normal(64, 8, seed=1) / 999, "int8", axis=0)

    def fn(x, q):
        return (
            jax.random.normal(KEY, (5000,)),
            lp.fake_quantize(x, "nvfp4"),
            x @ q,
            lp.dequantize(q),
        )

    got = jax.jit(lp.simulate(fn, "e5m2"))(x, q)
    want = jax.jit(fn)(np.float32(oracle.rounded(x, "float8_e5m2")), q)
    for a, b in zip(got, want, strict=True):
        assert_same(a, oracle.rounded(b, "float8_e5m2"))


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["mxfp4", "nvfp4", "int8"])
def test_a_packed_model(scheme):
    def fn(w, ids):
        return jnp.tanh(w[ids]) @ w.T + w[:1, :8]

    q, ids = lp.quantize(normal(8, 64), scheme), np.arange(3)
    with warnings.catch_warnings(action="ignore"):
        got = jax.jit(lp.simulate(lp.quantized(fn), "float16"))(q, ids)
    assert_same(got, half(got))
    assert_close(got, fn(np.asarray(q), ids), 2e-3)


def step(x):
    return x * 1.1 + 0.01


def thrice(x):
    return step(step(step(x)))


def with_rule(kind):
    fn = kind(thrice)
    if kind is jax.custom_jvp:
        fn.defjvp(lambda p, t: (fn(*p), 2 * t[0]))
    else:
        fn.defvjp(lambda x: (fn(x), None), lambda _, g: (2 * g,))
    return fn


CALLS = {
    "jit": jax.jit(thrice),
    "remat": jax.checkpoint(thrice),
    "scan": lambda x: lax.scan(lambda x, _: (step(x), None), x, length=3)[0],
    "while": lambda x: lax.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, step(s[1])), (0, x))[
        1
    ],
    "cond": lambda x: lax.cond(x[0] < 99, thrice, jnp.negative, x),
    "vmap": jax.vmap(thrice),
    "custom_jvp": with_rule(jax.custom_jvp),
    "custom_vjp": with_rule(jax.custom_vjp),
    "pmap": lambda x: jax.pmap(thrice)(x.reshape(4, -1)).ravel(),
}


@pytest.mark.parametrize("name", CALLS)
def test_control_flow(name, make_mesh):
    x = normal(64)
    assert_same(jax.jit(lp.simulate(CALLS[name], "float16"))(x), thrice(x.astype("f2")))


@pytest.mark.slow
@pytest.mark.parametrize("name", CALLS)
def test_stochastic_rounding_in_control_flow(name, make_mesh):
    def run(x, key):
        twice = lp.simulate(
            lambda x: [CALLS[name](x) for _ in "ab"], "bf16", rounding="stochastic", key=key
        )
        return twice(x)

    a, b = jax.jit(run)(jnp.ones(4096), KEY)
    assert (a != b).any()
    if name != "vmap":  # where a scalar's bits are shared, as those of a closed-over key are
        low, shift = oracle.rounded([1.1, 0.01], "bfloat16")
        assert a.mean() == pytest.approx(low**3 + shift * (1 + low + low**2), abs=5e-4)


@pytest.mark.slow
def test_the_code_after_a_branch_does_not_repeat_its_random_bits():
    def nudge(x):
        return x + 2.0**-8  # midway between two values of bfloat16

    def fn(taken, x):
        return lax.cond(taken, nudge, nudge, x), nudge(x)

    run = jax.jit(lp.simulate(fn, "bfloat16", rounding="stochastic", key=KEY))
    inside, after = run(np.True_, np.ones(4096, "f4"))
    assert np.mean(np.equal(inside, after)) == pytest.approx(0.5, abs=0.04)


def test_stochastic_bits_are_fresh_in_each_turn_and_term():
    def climb(x):
        turns = lax.fori_loop(0, 1024, lambda _, x: x + 2.0**-10, x)
        return turns, jnp.full((1024, 512), 2.0**-10).at[0].set(1).sum(0)

    run = lp.simulate(climb, "bfloat16", rounding="stochastic", accumulate="bfloat16", key=KEY)
    for got in jax.jit(run)(jnp.ones(512)):
        assert got.mean() == pytest.approx(2, abs=0.02)
        assert 0.05 < got.std() < 0.15  # with the same bits each time, it would be 2.6


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@pytest.mark.slow
def test_meshes(make_mesh, kind):
    mesh, x, w = make_mesh(kind), normal(8, 16), normal(16, 4, seed=1)

    def fn(x, w):
        return jnp.tanh(x @ w).sum(0), jnp.cumsum(x * 0.3, 1)

    settings = [{}, {"accumulate": "float16", "rounding": "stochastic", "key": KEY}]
    for options in [*settings, {"accumulate": "a100"}]:
        run = jax.jit(lp.simulate(fn, "float16", **options))
        want = jax.device_get(run(x, w))
        with jax.set_mesh(mesh):
            got = run(jax.device_put(x, jax.P("d")), w)
        jax.tree.map(assert_same, got, want)


@pytest.mark.slow
def test_shards_get_their_own_bits(make_mesh):
    def shard(x):
        y = lax.while_loop(lambda y: y[0] < 2, lambda y: y * 1.1, x)
        return y, lax.psum(x.sum(), "d") / 3

    fn = jax.shard_map(
        shard, mesh=make_mesh(), in_specs=jax.P("d"), out_specs=(jax.P("d"), jax.P())
    )
    got, total = jax.jit(lp.simulate(fn, "bf16", rounding="stochastic", key=KEY))(jnp.ones(256))
    assert len({tuple(part) for part in got.reshape(4, -1).tolist()}) == 4
    assert total in (85, 85.5)


def test_gradients():
    def loss(w):
        return (jnp.sin(w) * w / 3).sum()

    w = normal(64)
    x = half(w)
    through = jax.jit(jax.grad(lp.simulate(loss, "float16")))(w)
    assert_close(through, (np.cos(x) * x + half(jnp.sin(x))) / 3, 1e-6)
    third = np.float16(1) / np.float16(3)
    by_hand = np.float16(jnp.sin(x)) * third + (third * x.astype("f2")) * np.float16(jnp.cos(x))
    assert_same(jax.jit(lp.simulate(jax.grad(loss), "float16"))(w), by_hand)


@pytest.mark.parametrize("name", ["custom_jvp", "custom_vjp"])
def test_a_custom_derivative_is_kept(name):
    gradient = jax.grad(lambda x: lp.simulate(CALLS[name], "float16")(x).sum())(normal(4))
    assert gradient.tolist() == [2] * 4


def test_eager_calls_compile_once():
    fn = jax.jit(CALLS["scan"])
    lp.simulate(fn, "float16", rounding="stochastic", key=KEY)(normal(4))
    other = jax.random.key(1)
    with compilations() as seen:
        lp.simulate(fn, "float16", rounding="stochastic", key=other)(normal(4))
    assert not seen


@pytest.mark.parametrize(
    ("fn", "name"),
    [(jnp.fft.rfft, "fft"), (jnp.linalg.cholesky, "cholesky")],
)
def test_what_it_cannot_look_into_is_rounded_and_named(fn, name):
    x = half(np.eye(4) * 3 + 0.1)
    with pytest.warns(UserWarning, match=f"cannot look into.*{name} at .*test_simulate.py"):
        got = lp.simulate(lambda x: fn(x), "float16")(x)
    for part in (jnp.real, jnp.imag):
        assert_same(part(got), half(part(fn(x))))


@pytest.mark.parametrize(
    ("options", "x", "message"),
    [
        ({}, 1.0, "neither fmt nor accumulate"),
        ({"fmt": "bf16"}, 1, "no floats"),
        ({"accumulate": "h100"}, 1.0, "no sum or product"),
        ({"fmt": "float16"}, jnp.bfloat16(1), "cannot hold.*bfloat16 add"),
    ],
)
def test_it_says_what_it_did_not_do(options, x, message):
    with pytest.warns(UserWarning, match=message):
        lp.simulate(lambda x: x + x, **options)(jnp.asarray(x))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"accumulate": "h10"}, "Did you mean 'h100'"),
        ({"fmt": "e4m3", "rounding": "stochastic"}, "needs .*a key"),
        ({"fmt": "e4m3", "key": KEY}, "only used by"),
        ({"fmt": "e4m3", "saturate": "no"}, "True or False"),
    ],
)
def test_bad_settings(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        lp.simulate(jnp.sin, **options)
