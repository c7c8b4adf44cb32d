import by_hand
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax

import jaxlowp as lp

from helpers import assert_close, normal, run_sharded

PARAMS = {
    "table": normal(16, 64),
    "up": normal(2, 64, 128, seed=1) / 8,
    "down": normal(2, 128, 64, seed=2) / 11,
}
SPECS = {"table": P(), "up": P(None, None, "d"), "down": P(None, "d")}
IDS = np.int32([[1, 5], [7, 2], [0, 3], [9, 9]])


def model(params, ids, finish):
    def layer(x, p):
        hidden = jnp.einsum("btd,dhk->bthk", x, p[0].reshape(64, -1, 16))
        return finish(jnp.tanh(hidden), p[1].reshape(-1, 16, 64)), None

    x = lax.scan(layer, params["table"][ids], (params["up"], params["down"]))[0]
    return x @ params["table"].T


def parallel(kind, mesh):
    def contract(h, w, **options):
        return jnp.einsum("bthk,hkd->btd", h, w, **options)

    def fn(params, ids):
        if kind == "Explicit":
            return model(params, ids, lambda h, w: contract(h, w, out_sharding=P()))
        if kind == "shard_map":
            return model(params, ids, lambda h, w: lax.psum(contract(h, w), "d"))
        heads = jax.NamedSharding(mesh, P("d"))
        return model(params, ids, lambda h, w: contract(h, lax.with_sharding_constraint(w, heads)))

    return (
        jax.shard_map(fn, mesh=mesh, in_specs=(SPECS, P()), out_specs=P())
        if kind == "shard_map"
        else fn
    )


def plain(params, ids):
    return model(params, ids, lambda h, w: jnp.einsum("bthk,hkd->btd", h, w))


def gradient(fn):
    return jax.jit(jax.value_and_grad(lambda p: (fn(p, IDS) ** 2).mean()))


@pytest.mark.parametrize("kind", ["Auto", "Explicit", "shard_map"])
@pytest.mark.slow
def test_tensor_parallel(make_mesh, kind):
    floats = lp.dequantize_tree(
        jax.jit(lambda p: lp.quantize_model(plain, p, IDS, "nvfp4"))(PARAMS)
    )
    want, (loss, grads) = jax.jit(plain)(floats, IDS), gradient(plain)(floats)
    mesh = make_mesh("Explicit" if kind == "Explicit" else "Auto")
    with jax.set_mesh(mesh):
        fn, params = parallel(kind, mesh), jax.device_put(PARAMS, SPECS)
        small = jax.jit(lambda p: lp.quantize_model(fn, p, IDS, "nvfp4"))(params)
        got, collectives = run_sharded(lp.quantized(fn), small, IDS)
        assert not any(row["decodes"] for row in lp.explain(fn, small, IDS).rows)
        assert collectives == {"all-reduce"}
        assert_close(got, want)
        assert_close(gradient(lp.quantization_aware(fn, lp.Recipe("nvfp4")))(params), (loss, grads))
        assert_close(
            gradient(lp.autocast(fn, "f16"))(
                floats if kind == "Auto" else jax.device_put(floats, SPECS)
            ),
            (loss, grads),
            5e-3,
        )


@pytest.fixture(scope="module")
def trained_by_hand():
    # As 2.625 is 6 * 448 / 2**10, all shards have one tensor scale, a power of two. Sums are then
    # exact in any order, so that no value rounds the other way on a mesh.
    params = {name: np.clip(w / w.std(), -2.625, 2.625) / 8 for name, w in PARAMS.items()}
    dense = by_hand.dense("nvfp4", "mxfp8", "mxfp8")

    def fn(p, ids):
        def layer(x, p):
            return dense(jnp.tanh(dense(x, p[0])), p[1]), None

        x = lp.fake_quantize(p["table"], "nvfp4")[ids]
        return dense(lax.scan(layer, x, (p["up"], p["down"]))[0], p["table"].T)

    return params, gradient(fn)(params)


@pytest.mark.parametrize("kind", ["Auto", "Explicit", "shard_map"])
@pytest.mark.slow
def test_tensor_parallel_with_quantized_gradients(make_mesh, trained_by_hand, kind):
    (params, want), mesh = trained_by_hand, make_mesh("Explicit" if kind == "Explicit" else "Auto")
    with jax.set_mesh(mesh):
        aware = lp.quantization_aware(
            parallel(kind, mesh), {".*": lp.Recipe("nvfp4", "mxfp8", "mxfp8")}
        )
        assert_close(gradient(aware)(jax.device_put(params, SPECS)), want)


@pytest.mark.parametrize("kind", ["Explicit", "inside", "outside"])
@pytest.mark.sampled(1)
def test_data_parallel(make_mesh, kind):
    def fn(p, ids):
        options = {"out_sharding": P("d")} if kind == "Explicit" else {}
        x = p["table"].at[ids].get(**options)
        return jnp.tanh(x @ p["up"][1])

    def mapped(fn):
        return jax.shard_map(fn, in_specs=(P(), P("d")), out_specs=P("d"))

    small = lp.quantize_tree(PARAMS, {"table": "mxfp4", "up": ("nvfp4", -2)})
    floats = jax.device_get(lp.dequantize_tree(small))
    run = lp.quantized(mapped(fn) if kind == "inside" else fn)
    with jax.set_mesh(make_mesh("Explicit" if kind == "Explicit" else "Auto")):
        arguments = jax.device_put(small, P()), jax.device_put(IDS, P("d"))
        got, collectives = run_sharded(mapped(run) if kind == "outside" else run, *arguments)
    assert not collectives
    assert_close(got, np.tanh(floats["table"][IDS] @ floats["up"][1]))


@pytest.mark.parametrize("rows", [64, 12])
@pytest.mark.slow
def test_shards_that_would_cut_blocks(make_mesh, rows):
    specs = {"in_specs": (P("d"), P(None, "d")), "out_specs": P(), "mesh": make_mesh()}
    fn = jax.shard_map(lambda w, x: lax.psum(x @ w, "d"), **specs)
    q, x = lp.quantize(normal(rows, 8), "mxfp4", axis=0), normal(2, rows)
    assert_close(jax.jit(lp.quantized(fn))(q, x), x @ np.asarray(q))
    assert bool(lp.explain(fn, q, x).rows[0]["decodes"]) == (rows == 12)


@pytest.mark.slow
def test_weights_are_gathered_packed(make_mesh):
    specs = {"in_specs": P("d"), "out_specs": P("d"), "mesh": make_mesh()}
    fn = jax.shard_map(lambda w, x: x @ lax.all_gather(w, "d", tiled=True), **specs)
    x = normal(4, 64)
    q = lp.quantize_model(fn, normal(64, 8), x, "nvfp4")
    assert_close(jax.jit(lp.quantized(fn))(q, x), x @ np.asarray(q))
    assert not lp.explain(fn, q, x).rows[0]["decodes"]


@pytest.mark.slow
def test_an_inner_jit_keeps_its_shardings(make_mesh):
    rows = jax.NamedSharding(make_mesh(), P("d"))
    fn, q = jax.jit(jnp.dot, out_shardings=rows), lp.quantize(normal(64, 8), "mxfp4", axis=0)
    assert jax.jit(lp.quantized(fn))(normal(4, 64), q).sharding == rows
