import logging

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import jaxlowp as lp

from helpers import assert_same, assert_trees_equal, jitted, normal, round_trip, sqnr

KEY = jax.random.key(0)


def test_rules():
    w = normal(32, 64)
    params = {"embed": w, "mlp": [{"kernel": w, "bias": w[0]}, w], "ids": np.ones((2, 2), "i4")}
    tree = jitted(lp.quantize_tree, params, {"embed": None, "^mlp/1$": ("int8", 0), ".*": "mxfp4"})
    assert_trees_equal(tree["mlp"][0]["kernel"], lp.quantize(w, "mxfp4", axis=0))
    assert_trees_equal(tree["mlp"][1], lp.quantize(w, "int8", axis=0))
    back = lp.dequantize_tree(tree)
    assert_trees_equal(
        [back["embed"], back["ids"], back["mlp"][0]["bias"]], [w, params["ids"], w[0]]
    )
    assert lp.quantize_tree(tree, {"kernel": "int4"})["mlp"][0]["kernel"].scheme.name == "mxfp4"
    assert lp.quantize_tree({"kernel": w}, "mxfp4", axis=-1)["kernel"].axis == -1


def test_rules_that_do_nothing_warn_and_errors_name_the_leaf():
    params = {"layer": {"w": normal(2, 32)}}
    with pytest.warns(UserWarning, match="'kernel' matches nothing.*layer/w"):
        lp.quantize_tree(params, {"kernel": "mxfp4"})
    with pytest.warns(UserWarning, match="earlier rule"):
        lp.quantize_tree(params, {".*": "mxfp4", "layer": None})
    with pytest.raises(ValueError, match="layer/w: axis"):
        lp.quantize_tree(params, "mxfp4", axis=2)
    with pytest.raises(ValueError, match="not a regular expression"):
        lp.quantize_tree(params, {"*.w": "mxfp4"})


def test_each_leaf_gets_its_own_random_bits():
    a, b = lp.quantize_tree([normal(2, 32)] * 2, "mxfp4", rounding="stochastic", key=KEY)
    assert (a.data != b.data).any()


@pytest.mark.slow
def test_it_compiles_once_a_shape(caplog):
    params = [normal(3 + i % 7, 33) for i in range(300)]
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        lp.quantize_tree(params, "mxfp4")
    assert sum(message.startswith("Compiling") for message in caplog.messages) == 7


def test_fake_quantize():
    w, t = normal(32, 64), normal(32, 64, seed=1)
    y, tangent = jax.jvp(lambda w: lp.fake_quantize(w, "nvfp4", axis=0), (w,), (t,))
    assert_same(y, round_trip(w, "nvfp4", axis=0))
    assert_same(tangent, t)
    tree, cotangent = {"kernel": w, "bias": w[0]}, {"kernel": t, "bias": t[0]}
    out, pull_back = jax.vjp(lambda p: lp.fake_quantize(p, "nvfp4"), tree)
    assert_trees_equal(out, {"kernel": y, "bias": w[0]})
    assert_trees_equal(pull_back(cotangent)[0], cotangent)


@pytest.mark.usefixtures("standard_promotion")
class TestLibraries:
    x = normal(4, 64)

    def test_nnx(self):
        model = nnx.Sequential(nnx.Linear(64, 32, rngs=nnx.Rngs(0)), nnx.relu)
        graph, state = nnx.split(model)
        small = lp.quantize_tree(state, {"^layers/0/kernel$": "mxfp8"})
        assert jax.tree.leaves(small)[1].shape == (64, 32)
        assert jax.tree.leaves(small)[2].shape == (2, 32)  # blocks run along the input axis
        y = jax.jit(lambda s, x: nnx.merge(graph, lp.dequantize_tree(s))(x))(small, self.x)
        assert 25 < sqnr(model(self.x), y) < 40

    def test_linen(self):
        model = nn.Dense(
            32, kernel_init=nn.with_partitioning(nn.initializers.normal(), (None, None))
        )
        params = model.init(KEY, self.x)
        small = lp.quantize_tree(params, {"^params/kernel$": "mxfp8"})
        assert small["params"]["kernel"].value.axis == -2
        assert (
            25
            < sqnr(model.apply(params, self.x), model.apply(lp.dequantize_tree(small), self.x))
            < 40
        )

    def test_equinox(self):
        model = eqx.nn.MLP(64, 8, 32, 1, key=KEY)
        small = lp.quantize_tree(model, {r"layers/\d+/weight": "mxfp8"})
        assert isinstance(small.layers[1].weight, lp.QuantizedArray)
        y = eqx.filter_jit(lambda m, x: jax.vmap(m)(x))(small, self.x)
        assert 25 < sqnr(jax.vmap(model)(self.x), y) < 40

    def test_orbax(self, tmp_path):
        tree = {"w": lp.quantize(self.x, "nvfp4"), "b": jnp.ones(3)}
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(tmp_path / "c", tree)
            checkpointer.wait_until_finished()
            assert_trees_equal(checkpointer.restore(tmp_path / "c", tree), tree)


def test_a_bare_scheme_passes_over_stacked_norms_and_biases():
    spared = ["bias", "q_proj.bias", "LayerNorm_0/scale", "input_layernorm.weight", "ln_f/g"]
    weights = ["kernel", "norm_proj/kernel", "upscale", "denormalize/w"]
    params = dict.fromkeys(spared + weights, normal(32, 32))
    for rules, changed in ("int8", weights), ({".*": "int8"}, params):
        new = lp.quantize_tree(params, rules)
        assert {name for name in new if isinstance(new[name], lp.QuantizedArray)} == set(changed)
