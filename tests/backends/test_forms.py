"""Runs each backend's implementations here, with kernels interpreted, against the oracle."""

import importlib.util

import jax
import ml_dtypes
import numpy as np
import optax
import pytest

import jaxlowp as lp
from jaxlowp._jax.lowering import has_kernel
from jaxlowp.backends.cpu import Cpu
from jaxlowp.backends.gpu import Gpu
from jaxlowp.backends.tpu import Tpu
from jaxlowp.backends.xla import Xla

import oracle
from helpers import ASYMMETRIC, PRESETS, assert_same, assert_trees_equal, normal

BF16 = ml_dtypes.bfloat16
PLATFORM = jax.default_backend()
KERNELS = {
    "tpu kernels": Tpu(True, interpret=PLATFORM != "tpu"),
    "gpu kernels": Gpu(True, interpret=PLATFORM != "gpu"),
}
if importlib.util.find_spec("jax.experimental.pallas.triton") is None:
    del KERNELS["gpu kernels"]
BACKENDS = {
    "cpu": Cpu(True, shares_code=True),
    "xla": Xla(),
    "tpu": Tpu(False),
    "gpu": Gpu(False, few_rows=8),
    **KERNELS,
}


@pytest.fixture(params=BACKENDS)
def backend(request, use_backend):
    if request.param == "cpu" and PLATFORM != "cpu":
        pytest.skip("relies on a CPU's exact division")
    use_backend(BACKENDS[request.param])
    return request.param


def run(fn, *args):
    """The result under jit, and whether a kernel took part."""
    lowered = jax.jit(fn).lower(*args)
    return jax.device_get(lowered.compile()(*args)), has_kernel(lowered)


def awkward(length, width, axis, dtype=np.float32):
    """A matrix with `length` along the axis: lines of every magnitude, and each special value."""
    x = normal(width, length) * np.float32(2) ** np.linspace(-140, 124, width, dtype="f4")[:, None]
    x[60:64], x[64, ::3], x[65] = 0, -0.0, np.round(normal(length) * 8) / 4
    x[66, 0], x[67, -1], x[68, 40], x[69, :2] = np.nan, np.inf, -np.inf, (3.38e38, -3.38e38)
    return np.ascontiguousarray(np.moveaxis(x, -1, axis)).astype(dtype)


def assert_quantized_as_the_oracle(q, values, x, name, axis):
    codes, scales, want = oracle.quantized(np.moveaxis(x, axis, -1), name)
    assert_same(np.moveaxis(values, axis, -1), want)
    assert_same(oracle.scale_values(np.moveaxis(q.scales, axis, -1), name), scales)
    valid = ~np.isnan(want.astype("f4"))
    stored = oracle.element_values(np.moveaxis(q.data, axis, -1), name)[..., : x.shape[axis]]
    assert_same(stored[valid], codes[valid])


# Whole tiles, tiles over the edges, and a last block that is short.
@pytest.mark.parametrize(
    ("name", "length", "width", "axis", "dtype"),
    [
        ("mxfp4", 2112, 136, -2, BF16),
        ("mxfp4", 290, 260, -1, np.float32),
        ("mxfp4", 256, 130, -1, BF16),
        ("mxfp8_e4m3", 288, 128, -1, BF16),
        ("nvfp4", 272, 130, -2, np.float32),
        ("nvfp4", 256, 128, -1, BF16),
        ("int4", 384, 129, -2, np.float32),
        ("int4", 300, 128, -1, BF16),
        ("int8", 260, 128, -2, np.float32),
    ],
)
@pytest.mark.sampled(3)
def test_the_bits(backend, name, length, width, axis, dtype):
    def both(x):
        q = lp.quantize(x, name, axis=axis)
        return q, lp.dequantize(q)

    x = awkward(length, width, axis, dtype)
    (q, values), used_kernel = run(both, x)
    assert_quantized_as_the_oracle(q, values, x, name, axis)
    whole = length % {"int4": 128}.get(name, 32) == 0
    on_a_gpu = backend == "gpu kernels" and whole and name != "nvfp4"
    assert used_kernel == (name != "int8" and (backend == "tpu kernels" or on_a_gpu))


@pytest.mark.parametrize("name", [*PRESETS, ASYMMETRIC, "mxfp4:mse", "q4_0", "q4_1"], ids=str)
@pytest.mark.slow
def test_all_backends_agree_on_every_scheme(use_backend, name):
    axis = -1 - len(str(name)) % 2
    x = np.stack([awkward(256, 128, axis), awkward(256, 128, axis)[::-1] / 3])

    def both(x, key):
        q = lp.quantize(x, name, axis=axis, rounding="stochastic", key=key)
        return q, lp.dequantize(q)

    (want, values), _ = run(both, x, jax.random.key(3))
    for backend in [BACKENDS["tpu"], *KERNELS.values()]:
        use_backend(backend)
        (q, got), _ = run(both, x, jax.random.key(3))
        assert_trees_equal(q, want)
        assert_same(got, values)


@pytest.mark.parametrize("name", ["mxfp4", "mxfp8_e4m3", "mxfp8_e5m2", "mxfp6_e2m3", "mxfp6_e3m2"])
@pytest.mark.slow
def test_every_code_under_every_scale(backend, name):
    table = oracle.values(lp.get_scheme(name).element.name)
    codes = np.tile(np.arange(256) % len(table), (256, 1))
    q = lp.QuantizedArray.from_codes(codes, np.indices((256, 8))[0], name, dtype=BF16)
    with np.errstate(all="ignore"):
        want = (table[codes] * oracle.values(oracle.E8M0)[:, None]).astype("f4").astype(BF16)
    assert_same(run(lp.dequantize, q)[0], want)


@pytest.mark.slow
def test_optimizer_state_never_rounds_a_second_moment_to_zero(backend):
    grads = normal(128, 256) * np.tile(np.logspace(0, -9, 32, dtype=np.float32), 8)
    grads[0] = 0
    tx = lp.quantize_state(optax.scale_by_rms(), "mxfp8")
    (_, state), used_kernel = run(tx.update, grads, tx.init(grads))
    np.testing.assert_array_equal(np.asarray(state.inner_state.nu) > 0, grads != 0)
    assert used_kernel == (backend == "tpu kernels")


def whole_numbers(*shape):
    """Exact in bfloat16, and so are their products' sums in float32."""
    return np.round(normal(*shape, seed=5) * 2)


@pytest.mark.parametrize(
    ("name", "rows", "shape", "axis", "dtype"),
    [
        ("mxfp4", 3, (2350, 130), -2, BF16),
        ("mxfp4", 20, (2, 136, 2304), -1, np.float32),
        ("nvfp4", 1, (2, 272, 128), -2, BF16),
        ("mxfp8_e5m2", 8, (128, 256), -1, BF16),
        ("nf4", 2, (256, 200), -2, BF16),
        ("int4", 5, (130, 320), -1, BF16),
        ("int4", 3, (2, 130, 384), -1, np.float32),
        ("fp8_block", 5, (300, 260), -1, BF16),
        (ASYMMETRIC, 4, (256, 128), -2, BF16),
        ("iq4_nl", 2, (128, 288), -1, BF16),
        ("q4_1", 3, (288, 130), -2, np.float32),
    ],
    ids=str,
)
@pytest.mark.sampled(3)
def test_products(backend, name, rows, shape, axis, dtype):
    w, stack, contracting = normal(*shape), shape[:-2], len(shape) + axis
    np.moveaxis(w, axis, -1)[..., -1, -1] = np.nan
    q = lp.quantize(w.astype(dtype), name, axis=axis)
    x = whole_numbers(*stack, rows, shape[axis]).astype(dtype)
    x[..., 1:2, 3] = np.inf
    batch = tuple(range(len(stack)))
    numbers = ((len(stack) + 1,), (contracting,)), (batch, batch)
    got, used_kernel = run(lambda x, q: lp.dot_general(x, q, numbers, None, "float32"), x, q)
    # At the default precision, a TPU reads float32 as bfloat16.
    read = np.asarray(q).astype(BF16 if used_kernel and backend == "tpu kernels" else dtype)
    with np.errstate(invalid="ignore"):
        want = x.astype("f8") @ np.moveaxis(read.astype("f8"), axis, -2)
    np.testing.assert_allclose(got, want, atol=1e-3)
    kernels = ["gpu kernels"] if name in ("iq4_nl", "q4_1") else KERNELS
    assert used_kernel == (backend in kernels)


@pytest.mark.parametrize("name", ["mxfp4", "mxfp8_e4m3", "mxfp8_e5m2", "mxint8", "nf4"])
@pytest.mark.slow
def test_a_product_reads_every_code(backend, name):
    scheme = lp.get_scheme(name)
    codes = np.zeros((256, 256), np.uint8)
    codes[np.arange(256), np.arange(256)[::-1]] = np.arange(256) % 2**scheme.element.bits
    scales = np.full((256, 256 // scheme.block), 0.25 if name == "nf4" else 125)
    q = lp.QuantizedArray.from_codes(codes, scales, name, dtype=BF16)
    got, _ = run(lambda x, q: x @ q.T, np.ones(256, BF16), q)
    np.testing.assert_array_equal(
        got.astype("f4"), np.asarray(q, "f4").sum(1).astype(BF16).astype("f4")
    )


@pytest.mark.slow
def test_a_few_rows_read_float16_subnormals(use_backend):
    q = lp.quantize((normal(256, 128) * 5e-5).astype("f2"), "int4", axis=0)
    want, x = np.asarray(q, "f4")[:3], np.eye(3, 256, dtype="f4")
    use_backend(BACKENDS["gpu"])
    np.testing.assert_array_equal(run(lp.matmul, x, q)[0], want)


@pytest.mark.slow
def test_many_rows_and_the_gradient(backend):
    x, g = whole_numbers(1100, 288).astype(BF16), whole_numbers(1100, 520).astype(BF16)
    q = lp.quantize(normal(288, 520).astype(BF16), "mxfp4", axis=0)

    def both(x, q, g):
        y, pull_back = jax.vjp(lambda x: x @ q, x)
        return y, *pull_back(g)

    (y, dx), used_kernel = run(both, x, q, g)
    w = np.asarray(q, "f8")
    np.testing.assert_array_equal(y, (x.astype("f8") @ w).astype(BF16))
    np.testing.assert_array_equal(dx, (g.astype("f8") @ w.T).astype(BF16))
    assert used_kernel == (backend == "tpu kernels")


@pytest.mark.parametrize(
    "names", [("int8", "int8"), ("fp8", "fp8"), ("fp8", "int8"), ("mxfp8", "int4")]
)
@pytest.mark.slow
def test_two_quantized_operands(backend, names):
    x = normal(20, 256).astype(BF16)
    x[3, 5] = np.nan
    a, b = lp.quantize(x, names[0]), lp.quantize(normal(256, 128).astype(BF16), names[1], axis=0)
    got, _ = run(lambda a, b: lp.dot_general(a, b, (((1,), (0,)), ((), ())), None, "f4"), a, b)
    # Scales on the output leave the values unrounded.
    left = lp.dequantize(a, None if names[0] == "mxfp8" else "f4")
    right = lp.dequantize(b, None if names[1] == "int4" else "f4")
    np.testing.assert_allclose(got, np.asarray(left, "f8") @ np.asarray(right, "f8"), atol=2e-3)


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.slow
def test_kernels_under_vmap(use_backend, name):
    w, x = normal(2, 256, 128).astype(BF16), whole_numbers(2, 3, 256).astype(BF16)
    want = jax.device_get(lp.quantize(w, "mxfp4", axis=1))
    values = np.asarray(want)
    use_backend(KERNELS[name])

    def layer(x, w):
        q = lp.quantize(w, "mxfp4", axis=0)
        return q, lp.dequantize(q), jax.vmap(lambda row: row @ q)(x)

    (q, decoded, y), used_kernel = run(jax.vmap(layer), x, w)
    assert used_kernel
    assert_trees_equal((q, decoded), (want, values))
    np.testing.assert_array_equal(y, (x.astype("f8") @ values.astype("f8")).astype(BF16))
