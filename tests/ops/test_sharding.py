import jax
import numpy as np
import pytest
from jax import NamedSharding, P

import jaxlowp as lp
from jaxlowp.backends.cpu import Cpu
from jaxlowp.backends.gpu import Gpu
from jaxlowp.backends.tpu import Tpu

from helpers import assert_same, assert_trees_equal, normal, round_trip, run_sharded


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@pytest.mark.parametrize("spec", [P("d", None), P(None, "d")], ids=["rows", "columns"])
@pytest.mark.parametrize("name", ["mxfp4:mse", "mxfp6_e2m3", "nvfp4", "int8", "nf4", "fp8_block"])
@pytest.mark.sampled(1)
def test_arrays_stay_sharded(make_mesh, kind, spec, name):
    axis = -2 if name == "nf4" else -1

    def both(x):
        return lp.dequantize(lp.quantize(x, name, axis=axis))

    x, mesh = normal(512, 512), make_mesh(kind)
    want = round_trip(x, name, axis=axis)
    sharded = jax.device_put(x, NamedSharding(mesh, spec))
    with jax.set_mesh(mesh):
        spans_shards = name == "nvfp4" or (name == "int8" and spec[1])
        got, collectives = run_sharded(both, sharded)
    assert collectives == ({"all-reduce"} if spans_shards else set())
    assert got.sharding.is_equivalent_to(sharded.sharding, 2)
    assert_same(got, want)


@pytest.mark.slow
def test_shards_that_cut_a_block(make_mesh):
    x = normal(4, 80)
    auto, explicit = (
        jax.device_put(x, NamedSharding(make_mesh(kind), P(None, "d")))
        for kind in ("Auto", "Explicit")
    )
    assert_same(round_trip(auto, "mxfp4"), round_trip(x, "mxfp4"))
    with pytest.raises(ValueError, match="would cut a block"):
        lp.quantize(explicit, "mxfp4")


@pytest.mark.slow
def test_shard_map_shares_a_tensor_scale(make_mesh):
    def per_shard(x):
        shared = jax.lax.pmax(lp.quantize(x, "nvfp4").tensor_scale, "d")
        return lp.quantize(x, "nvfp4", tensor_scale=shared)

    x = normal(8, 64)
    want = lp.quantize(x, "nvfp4")
    specs = lp.partition_specs(want, P("d"))
    mapped = jax.shard_map(per_shard, mesh=make_mesh(), in_specs=P("d"), out_specs=specs)
    assert_trees_equal(jax.jit(mapped)(x), want)


@pytest.mark.slow
def test_partition_specs_place_a_tree(make_mesh):
    mesh = make_mesh()
    params = {"a": normal(4, 8, 128), "b": normal(8, 64), "bias": normal(8)}
    tree = lp.quantize_tree(params, {"a$": "nvfp4", "b": "int8"})
    specs = {"a": P("d"), "b": P(None, "d"), "bias": P()}
    shardings = lp.partition_specs(tree, {k: NamedSharding(mesh, s) for k, s in specs.items()})
    placed = jax.device_put(tree, shardings)
    assert placed["a"].tensor_scale.sharding.spec == P("d")
    assert not run_sharded(lp.dequantize_tree, placed)[1]
    with pytest.raises(ValueError, match=r"a: .*would cut a block"):
        lp.partition_specs({"a": lp.quantize(normal(4, 64), "mxfp4")}, shardings["b"].data)


@pytest.mark.parametrize(
    ("kind", "spec"), [("Auto", P("d")), ("Auto", P(None, "d")), ("Explicit", P(None, "d"))]
)
@pytest.mark.sampled(1)
def test_matmul_gathers_no_weights(make_mesh, kind, spec):
    x, q, mesh = normal(2, 1024), lp.quantize(normal(1024, 512), "mxfp4", axis=0), make_mesh(kind)
    want = x @ np.asarray(q)
    q = jax.device_put(q, lp.partition_specs(q, NamedSharding(mesh, spec)))
    with jax.set_mesh(mesh), jax.default_matmul_precision("highest"):
        got, collectives = run_sharded(lp.matmul, x, q)
    assert collectives <= {"all-reduce"}
    np.testing.assert_allclose(got, want, atol=1e-3)


@pytest.mark.slow
def test_matmul_in_shard_map(make_mesh):
    x, q = normal(2, 512), lp.quantize(normal(512, 2048), "mxfp4", axis=0)
    specs = {"in_specs": (P(), lp.partition_specs(q, P(None, "d"))), "out_specs": P(None, "d")}
    with jax.default_matmul_precision("highest"):
        got = jax.jit(jax.shard_map(lp.matmul, mesh=make_mesh(), **specs))(x, q)
    np.testing.assert_allclose(got, x @ np.asarray(q), atol=1e-3)


@pytest.mark.parametrize("backend", [Cpu(False), Tpu(False), Gpu(False)], ids=str)
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@pytest.mark.parametrize("name", ["mxfp4", "int8"])
@pytest.mark.slow
def test_a_sharded_product_and_its_gradient(make_mesh, use_backend, backend, kind, name):
    def both(x, w):
        q = lp.quantize(w, name)
        y, pull_back = jax.vjp(lambda x: jax.vmap(lambda row: row @ q.T)(x), x)
        return y, *pull_back(y)

    x, w, mesh = normal(4, 128), normal(64, 128, seed=1) / 8, make_mesh(kind)
    values = round_trip(w, name)
    use_backend(backend)
    with jax.set_mesh(mesh):
        y, dx = jax.jit(both)(jax.device_put(x, P()), jax.device_put(w, P("d")))
    np.testing.assert_allclose(y, x @ values.T, atol=1e-4)
    np.testing.assert_allclose(dx, x @ values.T @ values, atol=1e-4)


@pytest.mark.slow
def test_an_explicit_sum_takes_out_sharding(make_mesh):
    x, q, mesh = normal(4, 128), lp.quantize(normal(128, 8), "mxfp4", axis=0), make_mesh("Explicit")
    want, numbers = x @ np.asarray(q), (((1,), (0,)), ((), ()))
    with jax.set_mesh(mesh):
        x, q = jax.device_put((x, q), (P(None, "d"), lp.partition_specs(q, P("d"))))
        got = lp.dot_general(x, q, numbers, out_sharding=P("d"))
    assert got.sharding.spec[0] == "d"
    np.testing.assert_allclose(got, want, atol=1e-4)


@pytest.mark.slow
def test_gradients_in_shard_map_are_summed_over_the_shards(make_mesh):
    x, w = np.round(normal(2, 64)), np.round(normal(64, 128, seed=1))
    dot = lp.quantized_dot_general("mxfp8")
    for product in (
        lambda x, w: x @ lp.quantize(w, "mxfp8", axis=0),
        lambda x, w: dot(x, w, (((1,), (0,)), ((), ()))),
    ):
        mapped = jax.shard_map(
            product, mesh=make_mesh(), in_specs=(P(), P(None, "d")), out_specs=P(None, "d")
        )
        got = jax.jit(jax.grad(lambda x, w, f=mapped: f(x, w).sum()))(x, w)
        np.testing.assert_array_equal(got, np.ones((2, 128)) @ w.T)


def test_only_a_program_for_one_device_keeps_calls_from_being_inlined(make_mesh):
    """XLA's partitioner crashes on them, and only lowering shows whether it will run."""
    if not hasattr(jax, "Inline") or jax.default_backend() != "cpu":
        pytest.skip("no such calls")
    x, rows = normal(8, 64), jax.NamedSharding(make_mesh(), jax.P("d"))
    fn = lp.simulate(lambda x: x * x, "e4m3", rounding="up")
    assert "xla_late" in jax.jit(fn).lower(x).as_text()
    assert "xla_late" not in jax.jit(fn, out_shardings=rows).lower(x).as_text()
    assert "xla_late" not in jax.export.export(jax.jit(fn))(x).mlir_module()
