"""The trial, on the CPU. Most kernels here are stand-ins, which compile quickly."""

import concurrent.futures
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.experimental import pallas as pl

import jaxlowp as lp
from jaxlowp.backends.gpu import Gpu
from jaxlowp.backends.kernels import samples, trial
from jaxlowp.backends.tpu import Tpu
from jaxlowp.backends.xla import Xla
from jaxlowp.ops import choose

import chips
from helpers import normal

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(jax.default_backend() != "cpu", reason="the faults are a CPU's"),
]

DEVICE = jax.local_devices()[0]
W, X = normal(256, 128), np.round(normal(4, 256) * 2)
Q = lp.quantize(W, "mxint8", axis=0)
VALUES = np.asarray(Q)


@pytest.fixture(autouse=True)
def fresh(monkeypatch):
    for name, value in {"_compiled": {}, "_failures": {}}.items():
        monkeypatch.setattr(trial, name, value)
    monkeypatch.setattr(samples, "_LENGTH", 256)
    monkeypatch.setattr(samples, "_BLOCKS", 0)
    monkeypatch.setattr(samples, "_WIDTH", 130)


@pytest.fixture
def use_kernel(monkeypatch, use_backend):
    """Gives a TPU's backend XLA's result, and then a fault, for a kernel. Returns its calls."""

    def use(name, fault=lambda result: result):
        def kernel(self, *args, **static):
            calls.append(args[0].shape)
            if name != "product":
                return fault(getattr(Xla(), name)(*args, **static))
            return fault(args[0]) @ Xla().dequantize(args[1], static["dtype"])

        calls = []
        monkeypatch.setattr(Tpu, f"{name}_kernel", kernel)
        use_backend(Tpu(True, device=DEVICE))
        return calls

    return use


def untraceable(x):
    raise NotImplementedError("no such primitive")


def unlowerable(x):
    """A CPU can only interpret Pallas."""

    def copy(source, target):
        target[...] = source[...]

    return pl.pallas_call(copy, jax.ShapeDtypeStruct(x.shape, x.dtype))(x)


def uncompilable(x):
    return jax.ffi.ffi_call("no_such_target", jax.ShapeDtypeStruct(x.shape, x.dtype))(x)


def wrong_at_the_edge(x):
    return x.at[..., -1, -1].set(0)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (untraceable, r"\(256, 128\).* NotImplementedError: no such primitive"),
        (unlowerable, "compiling .*interpret"),
        (uncompilable, "compiling .*no_such_target"),
        (wrong_at_the_edge, "2 of .* differ"),
        (lambda x: jnp.where(jnp.isnan(x), 0, x), "is 0.0, not nan"),
    ],
)
@pytest.mark.sampled(1)
def test_a_faulty_kernel_warns_once_and_xla_takes_over(use_kernel, fault, cause):
    use_kernel("dequantize", fault)
    facts = f"dequantize kernel .*mxint8.* on cpu .*jaxlowp {lp.__version__}, jax {jax.__version__}"
    with pytest.warns(UserWarning, match=f"{facts}.*{cause}") as caught:
        np.testing.assert_array_equal(lp.dequantize(Q), VALUES)
    assert len(caught) == 1
    jax.jit(lp.dequantize).lower(jax.tree.map(lambda x: np.tile(x, 2), Q))


def test_one_wrong_code_fails(use_kernel):
    def flip(q):
        return dataclasses.replace(q, data=q.data.at[..., -1, -1].add(1))

    use_kernel("quantize", flip)
    with pytest.warns(UserWarning, match=r"quantize kernel.*result\.data"):
        np.testing.assert_array_equal(lp.quantize(W, "mxint8", axis=0).data, Q.data)


def test_a_product_that_drops_a_term_fails_under_grad_remat_and_scan(use_kernel):
    def model(x):
        return jax.lax.scan(jax.checkpoint(lambda c, row: (c + row @ Q, None)), W[0] * 0, x)[0]

    use_kernel("product", lambda x: x.at[..., -1].set(0))
    with pytest.warns(UserWarning, match="product kernel.*differ"):
        got, _ = jax.vjp(model, X)
    np.testing.assert_allclose(got, (X @ VALUES).sum(0), atol=1e-3)


@pytest.mark.parametrize(
    ("dtype", "exponent_bits", "mantissa_bits"),
    [
        ("float32", 4, 3),
        ("float32", 8, 6),
        ("bfloat16", 8, 6),
        ("bfloat16", 5, 10),
        ("float16", 8, 7),
    ],
)
def test_a_product_that_narrows_its_activations_fails(dtype, exponent_bits, mantissa_bits):
    def difference(*bits):
        x, q = expected.args
        x = jax.lax.reduce_precision(x.astype("float32"), *bits)
        return trial._difference(np.asarray(x) @ np.asarray(q).astype("float32"), expected)

    weight = samples.WeightSample(Q.scheme, -2, jnp.dtype(dtype), short_block=False)
    with np.errstate(all="ignore"):
        expected = samples.Multiplying(weight, 13, weight.dtype, -2, W.dtype).expected(Xla())
        assert difference(8, 7 if dtype == "float32" else 23) is None
        assert "differ" in difference(exponent_bits, mantissa_bits)


def test_a_kind_is_compared_once_and_each_shape_is_compiled(use_kernel):
    calls = use_kernel("dequantize", lambda x: uncompilable(x) if x.shape[-1] > 256 else x)

    def lower(copies):
        q = jax.tree.map(lambda x: np.tile(x, copies), Q)
        return jax.jit(lambda q: lp.dequantize(q)).lower(q)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(lower, [1, 2, 1, 2]))
    assert sum(len(shape) == 3 for shape in calls) == 1
    with pytest.warns(UserWarning, match=r"\(256, 384\)"):
        lower(3).compile()


@pytest.mark.parametrize("place", ["shard_map", "vmap", "lowering"])
def test_it_runs_wherever_a_kernel_is_chosen(use_kernel, monkeypatch, make_mesh, place):
    use_kernel("dequantize", wrong_at_the_edge)
    fn, stack = lp.dequantize, jax.tree.map(lambda x: np.stack([x] * 4), Q)
    if place == "shard_map":
        fn = jax.shard_map(fn, mesh=make_mesh(), in_specs=P("d"), out_specs=P("d"))
    elif place == "vmap":
        fn = jax.vmap(fn)
    else:
        monkeypatch.setattr("jaxlowp.ops.primitives.likely_backend", lambda _: Xla())
    with pytest.warns(UserWarning, match="2 of .* differ"):
        np.testing.assert_array_equal(jax.jit(fn)(stack)[3], VALUES)


def test_settings_of_the_whole_process_fail_no_kernel(use_kernel):
    calls = use_kernel("dequantize")
    settings = {"jax_debug_nans": True, "jax_transfer_guard": "disallow"}
    before = {"jax_debug_nans": False, "jax_transfer_guard": None}
    try:
        for name, value in settings.items():
            jax.config.update(name, value)
        jax.eval_shape(lp.dequantize, Q)
    finally:
        for name, value in before.items():
            jax.config.update(name, value)
    assert len(calls) == 3


def test_with_several_processes_it_raises_each_time(use_kernel, monkeypatch):
    use_kernel("dequantize", untraceable)
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"(?s)no such primitive.*JAXLOWP_KERNELS=0"):
            lp.dequantize(Q)


def test_only_an_attached_device_holds_a_trial(monkeypatch, make_mesh):
    monkeypatch.setattr(trial, "passes", None)
    jax.clear_caches()
    assert "tpu_custom_call" in chips.lower_for_v5e(lp.dequantize, Q).as_text()
    monkeypatch.setattr("jaxlowp.backends.tpu.KINDS", "cpu")
    with jax.set_mesh(make_mesh()):  # which describes its devices too
        assert choose.backend_for("tpu", unsharded=True) == Tpu(True, device=DEVICE)


def test_our_gpu_kernels_pass():
    """The TPU's are in `test_tpu_kernels.py`."""
    pytest.importorskip("jax.experimental.pallas.triton")
    backend = Gpu(True, interpret=True, device=DEVICE)
    jax.eval_shape(
        lambda x, q: backend.run_kernel("product", x, q, contracting=-2, dtype=x.dtype), X[None], Q
    )
    assert trial._compiled
