"""In each library's own loop, a run with overflowing steps ends where one without them ends."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from flax.training.train_state import TrainState

import jaxlowp as lp

from helpers import assert_close, assert_trees_equal, normal

pytestmark = pytest.mark.usefixtures("standard_promotion")
KEY = jax.random.key(0)
CLEAN = [normal(8, 32, seed=i) for i in range(3)]
SPOILED = [CLEAN[0], CLEAN[0] * np.inf, *CLEAN[1:]]


def scaler(inner=None):
    return lp.dynamic_loss_scale(inner or optax.adam(0.01), init_scale=64)


def assert_skips_leave_no_trace(train):
    assert_trees_equal(train(SPOILED), train(CLEAN))
    moved = zip(*(jax.tree.leaves(train(batches)) for batches in (CLEAN, CLEAN[:1])), strict=True)
    assert any((a != b).any() for a, b in moved)


@pytest.mark.slow
def test_nnx_with_dropout_and_batch_norm():
    @nnx.jit
    def step(model, optimizer, x):
        before = nnx.to_pure_dict(nnx.state(model, nnx.Not(nnx.Param)))
        grads = nnx.grad(lambda m: lp.scale_loss((m(x) ** 3).mean(), optimizer.opt_state))(model)
        optimizer.update(model, grads)
        after = nnx.state(model, nnx.Not(nnx.Param))
        kept = lp.unless_skipped(optimizer.opt_state, nnx.to_pure_dict(after), before)
        nnx.replace_by_pure_dict(after, kept)
        nnx.update(model, after)

    def train(batches):
        rngs = nnx.Rngs(0)
        model = nnx.Sequential(
            nnx.Linear(32, 8, rngs=rngs), nnx.BatchNorm(8, rngs=rngs), nnx.Dropout(0.2, rngs=rngs)
        )
        optimizer = nnx.Optimizer(model, scaler(), wrt=nnx.Param)
        for x in batches:
            step(model, optimizer, x)
        assert lp.loss_scale_stats(optimizer.opt_state).total_skipped == (batches is SPOILED)
        return nnx.to_pure_dict(nnx.state(model, (nnx.Param, nnx.BatchStat)))

    assert_skips_leave_no_trace(train)


MODEL = nn.Dense(8, dtype=jnp.float16)


@jax.jit
def linen_step(state, x):
    def loss(params):
        return (state.apply_fn(params, x).astype(jnp.float32) ** 2).mean()

    return state.apply_gradients(
        grads=lp.scaled_value_and_grad(loss, state.opt_state)(state.params)[1]
    )


def linen_train(batches, state):
    for x in batches:
        state = linen_step(state, x)
    return state


def linen_state(tx):
    return TrainState.create(apply_fn=MODEL.apply, params=MODEL.init(KEY, CLEAN[0]), tx=tx)


def test_linen_train_state():
    start = linen_state(scaler())
    assert_skips_leave_no_trace(lambda batches: linen_train(batches, start).params)


@pytest.mark.slow
def test_resuming_from_orbax_continues_bit_for_bit(tmp_path):
    start = linen_state(scaler(lp.quantize_state(optax.adam(0.01), "mxfp8")))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "c", linen_train(SPOILED[:2], start))
        checkpointer.wait_until_finished()
        resumed = checkpointer.restore(tmp_path / "c", linen_train(CLEAN[:1], start))
    assert_trees_equal(linen_train(SPOILED[2:], resumed), linen_train(SPOILED, start))


def test_equinox():
    tx, policy = scaler(), lp.Policy("float16")

    @eqx.filter_jit
    def step(model, state, x):
        def loss(model):
            y = jax.vmap(policy.cast_to_compute(model))(policy.cast_to_compute(x))
            return lp.scale_loss((policy.cast_to_output(y) ** 2).mean(), state)

        updates, state = tx.update(eqx.filter_grad(loss)(model), state, model)
        return lp.apply_updates(model, updates), state

    def train(batches):
        model = eqx.nn.MLP(32, 2, 8, 1, key=KEY)
        state = tx.init(eqx.filter(model, eqx.is_inexact_array))
        for x in batches:
            model, state = step(model, state, x)
        return eqx.filter(model, eqx.is_array)

    assert_skips_leave_no_trace(train)


@pytest.mark.slow
def test_flax_layers_take_the_quantized_dot_general():
    x, dot = CLEAN[0], lp.quantized_dot_general("mxfp8")
    linen, layer = (
        nn.Dense(4, dot_general=dot),
        nnx.Linear(32, 4, dot_general=dot, rngs=nnx.Rngs(0)),
    )
    params = linen.init(KEY, x)
    for y, w in [
        (linen.apply(params, x), params["params"]["kernel"]),
        (layer(x), layer.kernel[...]),
    ]:
        want = lp.fake_quantize(x, "mxfp8") @ lp.fake_quantize(w, "mxfp8", axis=0)
        np.testing.assert_allclose(y, want, atol=1e-5)
    grads = nnx.grad(lambda m: m(x).sum())(layer)
    np.testing.assert_allclose(
        grads["kernel"][:, 0], lp.fake_quantize(x, "mxfp8", axis=0).sum(0), atol=1e-5
    )


def nnx_model():
    rngs = nnx.Rngs(0)
    layers = (
        nnx.Linear(32, 64, rngs=rngs),
        nnx.BatchNorm(64, rngs=rngs),
        nnx.Linear(64, 2, rngs=rngs),
    )
    return nnx.Sequential(*layers)


def cubed(model, x):
    return (model(x) ** 3).mean()


@pytest.mark.slow
def test_nnx_optimizer_holds_8_bit_state():
    def train(tx):
        model = nnx.Linear(32, 64, rngs=nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        step = nnx.jit(lambda m, o, x: o.update(m, nnx.grad(cubed)(m, x)))
        for x in CLEAN:
            step(model, optimizer, x)
        return model.kernel[...], sum(x.nbytes for x in jax.tree.leaves(nnx.state(optimizer)))

    want, full = train(optax.adam(0.01))
    got, small = train(lp.quantize_state(optax.adam(0.01), "mxfp8"))
    assert small < 0.27 * full
    assert jnp.abs(got - want).mean() < 5e-4


def test_scaled_training_of_an_nnx_model():
    half = lp.autocast(cubed, "float16")
    init, step = lp.scaled_training(half, optax.sgd(0.1), min_scale=64, max_scale=64)
    step = jax.jit(step)

    def train(batches):
        state = init(model := nnx_model())
        for x in batches:
            model, state, _ = step(model, state, x)
        return nnx.to_pure_dict(nnx.state(model))

    assert_skips_leave_no_trace(train)
    plain = nnx_model()
    nnx.Optimizer(plain, optax.sgd(0.1), wrt=nnx.Param).update(
        plain, nnx.grad(cubed)(plain, CLEAN[0])
    )
    assert_close(train(CLEAN[:1]), nnx.to_pure_dict(nnx.state(plain)), 1e-3)


@pytest.mark.slow
def test_scaled_training_leaves_a_quantized_equinox_layer_frozen():
    model = lp.quantize_tree(eqx.nn.MLP(32, 2, 32, 1, key=KEY), {"layers/0": "nf4"})
    loss = lp.quantized(lambda model, x: cubed(jax.vmap(model), x))
    init, step = lp.scaled_training(loss, optax.adamw(0.1, weight_decay=0.5))
    new, _, _ = eqx.filter_jit(step)(model, init(model), CLEAN[0])
    assert_trees_equal(new.layers[0].weight, model.layers[0].weight)
    assert (new.layers[1].weight != model.layers[1].weight).all()
    with pytest.raises(ValueError, match="adds its own"):
        lp.scaled_training(loss, scaler()).init(model)


@pytest.mark.parametrize("inside", [False, True], ids=["argument", "in_params"])
@pytest.mark.sampled(1)
def test_scaled_training_keeps_equinox_state_through_a_skipped_step(inside):
    model, first = eqx.nn.make_with_state(eqx.nn.BatchNorm)(32, "batch", mode="ema")

    def loss(model, state, x):
        y, state = jax.vmap(model, (0, None), (0, None), "batch")(x, state)
        return (y**3).mean(), {"state": state}

    fn = (lambda params, x: loss(*params, x)) if inside else loss
    init, step = lp.scaled_training(fn, optax.adamw(0.1, weight_decay=0.5), has_aux=True)
    step, state = eqx.filter_jit(step), first
    opt_state = init((model, state) if inside else model)
    for x in SPOILED[:3]:
        if inside:
            (model, same), opt_state, (_, aux) = step((model, state), opt_state, x)
            assert_trees_equal(same, state)
        else:
            model, opt_state, (_, aux) = step(model, opt_state, state, x)
        state = aux["state"]
    assert lp.loss_scale_stats(opt_state).total_skipped == 1
    for x in CLEAN[:2]:
        first = loss(model, first, x)[1]["state"]
    for got, want in zip(*map(jax.tree.leaves, (state, first)), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-5)


def test_equinox_states_of_one_layout_are_paired_in_order():
    counter = eqx.nn.StateIndex(jnp.float32(0))

    def run(returned):
        def loss(w, *states):
            return w * np.inf, [state.set(counter, np.float32(9)) for state in states[:returned]]

        states = [eqx.nn.State(counter).set(counter, np.float32(n)) for n in (1, 2)]
        init, step = lp.scaled_training(loss, optax.sgd(0.1), has_aux=True)
        return [state.get(counter) for state in step(1.0, init(1.0), *states)[2][1]]

    assert run(2) == [1, 2]
    with pytest.warns(UserWarning, match="cannot restore"):
        run(1)
