"""Which backend a program gets, and exported programs, which get no kernel."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import export

import jaxlowp as lp
from jaxlowp._jax import lowering
from jaxlowp._jax.compat import GPU_KERNELS
from jaxlowp.backends import gpu_rows
from jaxlowp.ops import choose

import chips
from helpers import assert_trees_equal, normal


def attach(monkeypatch, *kinds):
    devices = [types.SimpleNamespace(device_kind=kind) for kind in kinds]
    monkeypatch.setattr(choose, "_devices", lambda: devices)


@pytest.mark.parametrize(
    ("platform", "kinds", "kernels"),
    [
        ("tpu", ["TPU v5 lite"], True),
        ("tpu", ["TPU v2"], False),
        ("tpu", ["cpu"], False),
        ("cuda", ["NVIDIA H100 80GB HBM3"], GPU_KERNELS),
        ("cuda", ["NVIDIA A100-SXM4-40GB"], GPU_KERNELS),
        ("cuda", ["GRID A100-40C"], False),
        ("cuda", ["NVIDIA A100-SXM4-80GB MIG 3g.40gb"], GPU_KERNELS),
        ("cuda", ["NVIDIA L4-24Q"], False),
        ("cuda", ["NVIDIA H100-3-40C MIG 3g.40gb"], False),
        ("cuda", ["A100-PCIE-40GB"], False),
        ("cuda", ["NVIDIA L40S"], False),
        ("cuda", ["NVIDIA L4", "Tesla T4"], False),
    ],
)
def test_kernels_need_a_known_device_and_whole_operands(monkeypatch, platform, kinds, kernels):
    attach(monkeypatch, *kinds)
    assert choose.backend_for(platform, unsharded=True).kernels == kernels
    assert not choose.backend_for(platform, unsharded=False).kernels
    assert not choose.backend_for(platform, unsharded=True, exported=True).kernels
    monkeypatch.setenv("JAXLOWP_KERNELS", " Off")
    assert not choose.backend_for(platform, unsharded=True).kernels
    monkeypatch.setenv("JAXLOWP_KERNELS", "maybe")
    with pytest.raises(ValueError, match="JAXLOWP_KERNELS"):
        choose.backend_for(platform, unsharded=True)


@pytest.mark.parametrize("attached", ["cpu", "tpu"])
def test_only_a_described_tpu_gets_the_format_of_an_export(monkeypatch, attached):
    def spy(ctx):
        with monkeypatch.context() as patch:
            patch.setattr(jax, "__version_info__", (0, 12, 2))
            patch.setattr(jax, "default_backend", lambda: attached)
            exported.append(lowering.is_exported(lowering.for_any_libtpu(ctx)))
        return ctx

    exported, q = [], lp.quantize(normal(2, 2), "int8")
    monkeypatch.setattr("jaxlowp.ops.primitives.for_any_libtpu", spy)
    jax.jit(lambda q: lp.dequantize(q)).trace(q).lower(lowering_platforms=("tpu",))
    assert exported == [attached == "cpu"]


def served(fn, *args):
    platforms = ["cpu", "cuda", "tpu"]
    return export.deserialize(export.export(jax.jit(fn), platforms=platforms)(*args).serialize())


@pytest.mark.parametrize("kind", ["cpu", "TPU v5 lite", "NVIDIA H100 80GB HBM3"])
@pytest.mark.slow
def test_export_with_a_symbolic_batch(monkeypatch, kind):
    def model(x, small, square):
        key = jax.random.key(0)
        rows = lp.quantize(x @ small.T, "int8", rounding="stochastic", key=key)
        return rows @ square, lp.quantize(x, "nvfp4"), lp.fake_quantize(x, "mxfp4")

    custom = lp.Scheme(lp.FloatFormat(2, 1, bias=0, infinity=False, nan=None), 32)
    weights = lp.quantize(normal(512, 512), custom), lp.quantize(normal(512, 8), "int8", axis=0)
    want = jax.jit(model)(normal(3, 512), *weights)
    attach(monkeypatch, kind)
    jax.clear_caches()
    program = served(model, jax.ShapeDtypeStruct(export.symbolic_shape("b, 512"), "f4"), *weights)
    jax.clear_caches()
    got = program.call(normal(3, 512), *weights)
    assert_trees_equal(got[1:], want[1:])
    np.testing.assert_allclose(got[0], want[0], atol=0.01 * np.abs(want[0]).max())


def test_exporting_on_an_accelerator_leaves_the_kernels_out(monkeypatch):
    x, q = normal(8, 512), lp.quantize(normal(512, 512), "mxfp4", axis=0)
    attach(monkeypatch, "TPU v5 lite")
    jax.clear_caches()
    assert lowering.has_kernel(chips.lower_for_v5e(lp.matmul, x, q))
    assert "custom_call" not in served(lp.matmul, x, q).mlir_module()
    jax.clear_caches()


@pytest.mark.slow
def test_our_states_and_minifloats_serialize():
    tx = lp.dynamic_loss_scale(lp.quantize_state(optax.trace(0.9), "mxfp8"))
    export.register_namedtuple_serialization(optax.TraceState, serialized_name="optax.TraceState")

    def step(grads, state, small):
        updates, state = tx.update(grads, state)
        return updates, state, lp.loss_scale_stats(state), small + small

    grads = jnp.asarray(normal(4, 64))
    args = grads, tx.init(grads), lp.Minifloat.from_values([1.5], "e3m2", rounding="up")
    assert_trees_equal(served(step, *args).call(*args), jax.jit(step)(*args))


def test_the_most_rows_follow_the_card():
    kinds = "Tesla T4", "NVIDIA A100-SXM4-40GB", "NVIDIA H100 80GB HBM3", "NVIDIA L4", "NVIDIA L40S"
    assert list(map(gpu_rows.most_rows, kinds)) == [14, 5, 11, 16, 5]
    assert not choose.backend_for("cuda", unsharded=False).few_rows
