"""Flax's own ways to shard an optimizer's state divide 8-bit state too."""

import contextlib

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxlowp as lp

pytestmark = pytest.mark.usefixtures("standard_promotion")
SPECS = [("d", None), (None, "d")]


def share_of_one_device(tree):
    arrays = [x for x in jax.tree.leaves(tree) if x.ndim]
    return sum(x.addressable_shards[0].data.nbytes for x in arrays) / sum(x.nbytes for x in arrays)


@pytest.mark.parametrize("scheme", ["mxfp8", "int8"])
@pytest.mark.parametrize("names", SPECS, ids=str)
@pytest.mark.parametrize("width", [256, 48])
@pytest.mark.parametrize("jitted", [False, True])
@pytest.mark.sampled(1)
def test_nnx_optimizer(jitted, width, names, scheme, make_mesh):
    tx = lp.quantize_state(optax.sgd(1.0, momentum=0.5), scheme)

    def make():
        init = nnx.with_partitioning(nnx.initializers.zeros, names)
        model = nnx.Linear(32, width, kernel_init=init, use_bias=False, rngs=nnx.Rngs(0))
        return model, nnx.Optimizer(model, tx, wrt=nnx.Param)

    step = nnx.jit(lambda m, o: o.update(m, nnx.grad(lambda m: m.kernel[...].sum())(m)))
    with jax.set_mesh(make_mesh()):
        model, optimizer = (nnx.jit(make) if jitted else make)()
        state = nnx.state(optimizer)
        assert share_of_one_device(state) < 0.32
        placed = jax.lax.with_sharding_constraint(state, nnx.get_partition_spec(state))
        assert share_of_one_device(placed) < 0.32
        for _ in range(2):
            step(model, optimizer)
        assert share_of_one_device(nnx.state(optimizer)) < 0.32
        np.testing.assert_allclose(model.kernel[...], -2.5, rtol=0.01)
    trace = nnx.to_pure_dict(state)["opt_state"]["inner_state"][0]["trace"]
    assert set(trace["kernel"]["value"]) == {"data", "scales"}


@pytest.mark.parametrize("scheme", ["mxfp8", "int8"])
@pytest.mark.parametrize("names", [*SPECS, ("embed", "mlp")], ids=str)
@pytest.mark.parametrize("knows_mesh", [False, True])
@pytest.mark.sampled(1)
def test_linen_get_sharding(knows_mesh, names, scheme, make_mesh):
    mesh, tx = make_mesh(), lp.quantize_state(optax.trace(0.5), scheme)
    rules, box = [("embed", None), ("mlp", "d")], nn.LogicallyPartitioned
    params = {"w": (box if "mlp" in names else nn.Partitioned)(np.ones((32, 64), "f4"), names)}
    with jax.set_mesh(mesh) if knows_mesh else contextlib.nullcontext():
        shapes = jax.eval_shape(tx.init, params)
        if "mlp" in names:
            shardings = nn.logical_to_mesh_sharding(nn.get_partition_spec(shapes), mesh, rules)
        else:
            shardings = nn.get_sharding(shapes, mesh)
        state = jax.jit(tx.init, out_shardings=shardings)(params)
        for _ in range(2):
            updates, state = jax.jit(tx.update, out_shardings=(None, shardings))(params, state)
    assert share_of_one_device(state) == 0.25
    np.testing.assert_allclose(updates["w"].value, 1.5, rtol=0.01)


def test_linen_blocks_stay_whole_along_an_axis_that_the_rules_replicate():
    params = nn.LogicallyPartitioned(jnp.ones((32, 64)), ("mlp", "embed"))
    with nn.logical_axis_rules([("embed", None)]):
        state = jax.eval_shape(lp.quantize_state(optax.trace(0.5), "int8").init, params)
    assert state.inner_state.trace.value.scales.shape == (32, 1)
