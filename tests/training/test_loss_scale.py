import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import NamedSharding, P

import jaxlowp as lp

from helpers import assert_same, assert_trees_equal, normal

INF = np.inf


def make_step(tx, guard=False, **extra):
    def step(carry, factor):
        params, state = carry

        def loss(p):
            return factor * sum((x.astype(jnp.float32) ** 2).sum() for x in jax.tree.leaves(p))

        _, grads = lp.scaled_value_and_grad(loss, state)(params)
        updates, state = tx.update(grads, state, params, **extra)
        new = lp.apply_updates(params, updates), state
        return lp.unless_skipped(state, new, carry) if guard else new, lp.loss_scale_stats(state)

    return step


def run(tx, params, factors, **options):
    return jax.lax.scan(make_step(tx, **options), (params, tx.init(params)), jnp.float32(factors))


def feed(tx, grads, param=1.0):
    """Runs a scalar parameter through the given unscaled gradients, outside jit."""
    param = jnp.float32(param)
    state = tx.init(param)
    for grad in grads:
        updates, state = tx.update(lp.scale_loss(grad, state), state, param)
        param = optax.apply_updates(param, updates)
    return param


@pytest.mark.parametrize("seed", range(3))
def test_the_schedule_follows_a_plain_model(seed):
    rng = np.random.default_rng(seed)
    bad, interval = rng.random(300) < [0.05, 0.3, 0.6][seed], int(rng.integers(1, 6))
    options = {"growth_factor": 1.7, "backoff_factor": 0.3, "min_scale": 0.5, "max_scale": 900}
    tx = lp.dynamic_loss_scale(growth_interval=interval, **options)
    _, got = run(tx, 0.0 * jnp.ones(1), np.where(bad, INF, 1))
    scale, clean, streak, want = np.float32(900), 0, 0, []
    for i, skipped in enumerate(bad):
        clean, streak = (0, streak + 1) if skipped else (clean + 1, 0)
        if skipped:
            scale = max(scale * np.float32(0.3), np.float32(0.5))
        elif clean == interval:
            scale, clean = min(scale * np.float32(1.7), np.float32(900)), 0
        window = bad[max(i - 99, 0) : i + 1]
        want.append(
            [scale, skipped, len(window), window.sum(), window.mean(), bad[: i + 1].sum(), streak]
        )
    assert_same(np.stack(got, 1), np.float32(want))


OPTIMIZERS = {
    "adamw": lambda: optax.chain(
        optax.clip_by_global_norm(1.0), optax.adamw(optax.linear_schedule(0.1, 0, 6))
    ),
    "multi_steps": lambda: optax.MultiSteps(optax.adam(0.1), 2),
    "injected": lambda: optax.inject_hyperparams(optax.adam)(optax.linear_schedule(0.1, 0, 6)),
    "partition": lambda: optax.partition(
        {"a": optax.adam(0.1), "b": optax.set_to_zero()}, {"w": "a", "frozen": "b"}
    ),
    "quantized": lambda: lp.quantize_state(optax.adam(0.1), "mxfp8"),
}


@pytest.mark.usefixtures("standard_promotion")
@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("wraps", [True, False], ids=["wrapping", "flat"])
@pytest.mark.sampled(3)
def test_overflowing_steps_leave_no_trace(name, wraps):
    inner, params = OPTIMIZERS[name](), {"w": normal(5000), "frozen": normal(3)}
    if wraps:
        tx = optax.chain(lp.dynamic_loss_scale(inner))
    else:
        inner = inner.gradient_transformation() if name == "multi_steps" else inner
        tx = optax.chain(lp.dynamic_loss_scale(), inner)
    # Equal lengths, so that both runs are one compiled program.
    train = jax.jit(lambda factors: run(tx, params, factors, guard=not wraps)[0][0])
    got, want = (
        train(np.float32([INF, 1, np.nan, 2, 3, 4])),
        train(np.float32([1, 2, 3, 4, INF, INF])),
    )
    assert_trees_equal(got, want)

    plain, state = params, inner.init(params)
    update = jax.jit(inner.update)
    for factor in (1, 2, 3, 4):
        updates, state = update(jax.tree.map(lambda p, f=factor: 2 * f * p, plain), state, plain)
        plain = optax.apply_updates(plain, updates)
    np.testing.assert_allclose(got["w"], plain["w"], atol=1e-5)


@pytest.mark.usefixtures("standard_promotion")
def test_endless_nan_is_never_applied():
    (params, _), stats = run(lp.dynamic_loss_scale(optax.adam(0.1)), jnp.ones(3), [np.nan] * 170)
    assert params.tolist() == [1, 1, 1]
    assert (stats.scale[-1], stats.consecutive_skipped[-1], stats.overflow_rate[-1]) == (1, 170, 1)


def test_known_faults():
    assert feed(lp.dynamic_loss_scale(optax.sgd(0.25), growth_interval=1), [1.0, 1.0]) == 0.5
    assert (
        feed(lp.dynamic_loss_scale(optax.sgd(lambda step: 0.5 ** step.astype("f4"))), [INF, 1.0])
        == 0
    )
    with jax.numpy_dtype_promotion("standard"):
        accumulating = lp.dynamic_loss_scale(optax.MultiSteps(optax.sgd(0.25), 2))
        assert feed(accumulating, [INF, 1.0, 1.0, 1.0, 1.0, 1.0]) == 0.5


@pytest.mark.parametrize("inner", [None, optax.identity()], ids=["flat", "wrapping"])
def test_huge_gradients_are_exact_and_one_bad_element_is_seen(inner):
    tx = lp.dynamic_loss_scale(inner, init_scale=4)
    update, grads = jax.jit(lambda g: tx.update(g, tx.init(g))), np.full((64, 1024), 3e38, "f4")
    assert_same(update(grads)[0], grads / 4)
    for bad in (np.nan, -INF):
        grads[37, 555] = bad
        updates, state = update(grads)
        assert lp.loss_scale_stats(state).skipped
        assert not updates.any()


def test_a_gradient_that_overflows_on_unscaling_is_skipped():
    tx = lp.dynamic_loss_scale(init_scale=0.25, min_scale=0.25)
    assert lp.loss_scale_stats(tx.update(jnp.float32(3e38), tx.init(0.0))[1]).skipped


@pytest.mark.usefixtures("standard_promotion")
@pytest.mark.parametrize(("dtype", "wide"), [("float16", "float32"), ("bfloat16", "bfloat16")])
@pytest.mark.sampled(1)
def test_dtypes(dtype, wide):
    tx, params = lp.dynamic_loss_scale(optax.adam(0.1), init_scale=8), jnp.ones(4, dtype)
    (new, state), _ = run(tx, params, [1, INF, 1])
    assert (new.dtype, state.inner_state[0].nu.dtype) == (dtype, "float32")
    assert (
        lp.dynamic_loss_scale().update(params, lp.dynamic_loss_scale().init(params))[0].dtype
        == wide
    )
    abstract = tx.init(jax.ShapeDtypeStruct((4,), dtype))
    assert abstract.inner_state[0].nu.dtype == "float32"
    assert tx.update(params, state, params)[0].dtype == wide


@pytest.mark.parametrize("inner", [None, optax.identity()], ids=["flat", "wrapping"])
def test_unusual_leaves(inner):
    tx = lp.dynamic_loss_scale(inner, init_scale=2)
    update = jax.jit(lambda g: tx.update(g, tx.init(g), g))
    grads = {"none": None, "int": jnp.int32(3), "masked": optax.MaskedNode(), "empty": jnp.ones(0)}
    updates, _ = update(grads | {"complex": jnp.complex64(2 + 4j)})
    assert (updates["complex"], updates["int"], updates["none"]) == (1 + 2j, 3, None)
    updates, state = update(grads | {"complex": jnp.complex64(complex(1, INF))})
    assert (updates["complex"], lp.loss_scale_stats(state).skipped) == (0, True)
    assert not lp.loss_scale_stats(update({})[1]).skipped

    @jax.jit
    def with_float0(params):
        grads = jax.grad(lambda p: p[0] * 2, allow_int=True)(params)
        return lp.apply_updates(params, tx.update(grads, tx.init(params), params)[0])

    assert with_float0((1.0, 7)) == (2, 7)


def test_extra_arguments_aux_and_argnums():
    def update(updates, state, params=None, *, value, **_):
        return updates * value, state

    inner = optax.GradientTransformationExtraArgs(lambda params: (), update)
    tx = optax.chain(lp.dynamic_loss_scale(inner, init_scale=4))
    state = tx.init(1.0)
    out, grads = lp.scaled_value_and_grad(lambda a, b: (a * b, "aux"), state, True, 1)(3.0, 5.0)
    assert (out, grads) == ((15, "aux"), 12)
    assert jax.jit(tx.update)(grads, state, value=2.0)[0] == 6


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_the_gradient_among_the_extra_arguments_is_known_by_its_value(transform):
    def update(updates, state, params=None, *, grad, other):
        return jax.tree.map(lambda a, b: a + 100 * b.astype(a.dtype), grad, other), state

    tx = lp.dynamic_loss_scale(
        optax.GradientTransformationExtraArgs(lambda _: (), update), init_scale=4
    )

    def given(scaled, grad, other):
        trees = [{"w": jnp.float16(x), "none": None} for x in (scaled, grad, other)]
        updates, _ = transform(tx.update)(trees[0], tx.init(()), grad=trees[1], other=trees[2])
        return updates["w"].tolist()

    assert given([4, 8], [4, 8], [4, 3]) == [401, 302]
    assert given([4, 8], [1, 2], [4, 8]) == [101, 202]  # this `grad` was unscaled already
    assert given(4, 4, 4) == 401


def test_the_scalers_own_settings_can_be_injected():
    tx = optax.inject_hyperparams(lp.dynamic_loss_scale)(optax.sgd(0.1), backoff_factor=0.25)
    assert run(tx, jnp.ones(2), [INF])[1].scale == 16384


def test_vmap_over_models_skips_each_on_its_own():
    tx = lp.dynamic_loss_scale(optax.sgd(0.25))
    (params, state), _ = jax.vmap(lambda f: run(tx, jnp.ones(()), f))(jnp.float32([[1], [INF]]))
    assert (params.tolist(), lp.loss_scale_stats(state).skipped.tolist()) == (
        [0.5, 1],
        [False, True],
    )


@pytest.mark.usefixtures("standard_promotion")
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@pytest.mark.parametrize("name", ["adamw", "quantized"])
@pytest.mark.slow
def test_sharded_and_donated_state_keeps_its_form(make_mesh, kind, name):
    mesh, tx = make_mesh(kind), lp.dynamic_loss_scale(OPTIMIZERS[name]())
    step = jax.jit(make_step(tx), donate_argnums=0)
    with jax.set_mesh(mesh):
        params = jax.device_put(normal(8, 256), NamedSharding(mesh, P("d")))
        carry = params, tx.init(params)
        before = [(x.dtype, x.sharding.shard_shape(x.shape)) for x in jax.tree.leaves(carry)]
        for factor in (1, INF):
            carry, _ = step(carry, np.float32(factor))
            after = [(x.dtype, x.sharding.shard_shape(x.shape)) for x in jax.tree.leaves(carry)]
            assert after == before


@pytest.mark.parametrize("inner", [None, optax.trace(0.5)], ids=["flat", "wrapping"])
def test_every_shard_skips_together(make_mesh, inner):
    tx = lp.dynamic_loss_scale(inner, init_scale=1, axis_name="d")

    def per_shard(grads):
        updates, state = tx.update(grads, tx.init(grads), grads)
        return updates, lp.loss_scale_stats(state).skipped

    step = jax.jit(
        jax.shard_map(per_shard, mesh=make_mesh(), in_specs=P("d"), out_specs=(P("d"), P()))
    )
    assert jax.tree.map(lambda x: x.tolist(), step(np.float32([1, 2, INF, 4]))) == ([0] * 4, True)
    assert step(np.float32([1, 2, 3, 4]))[0].tolist() == [1, 2, 3, 4]


def test_nonfinite_leaves():
    tree = {
        "a": [jnp.ones(2), jnp.bfloat16(INF)],
        "z": complex(0, 1) * jnp.float32(np.nan).astype("c8"),
        "i": 1,
    }
    assert lp.nonfinite_leaves(tree) == ["a/1", "z"]
    with pytest.raises(TypeError, match="return the tree from jit"):
        jax.jit(lp.nonfinite_leaves)(tree)


@pytest.mark.parametrize(
    "bad",
    [
        {"min_scale": 8, "max_scale": 4},
        {"init_scale": np.nan},
        {"max_scale": 1e39},
        {"growth_interval": 2.5},
        {"growth_factor": 0.5},
        {"backoff_factor": 0},
        {"min_scale": "1"},
        {"inner": 1024.0},
    ],
)
def test_bad_settings_are_named(bad):
    with pytest.raises((ValueError, TypeError), match=next(iter(bad))):
        lp.dynamic_loss_scale(**bad)


def test_the_state_must_hold_one_scaler():
    with pytest.raises(ValueError, match="no loss scaler"):
        lp.scale_loss(1.0, optax.adam(0.1).init(1.0))
    with pytest.raises(ValueError, match="2 loss scalers"):
        lp.scale_loss(1.0, lp.dynamic_loss_scale(lp.dynamic_loss_scale()).init(1.0))


def test_lookahead_ends_where_it_does_without_the_scaler():
    def train(tx, scale, gradients):
        params = optax.LookaheadParams.init_synced(jnp.ones(2))
        state = tx.init(params)
        for g in gradients:
            updates, state = tx.update(jnp.full(2, g * scale), state, params)
            params = optax.apply_updates(params, updates)
        return params

    ahead = optax.lookahead(optax.sgd(0.25), 2, 0.5)
    scaled = lp.dynamic_loss_scale(ahead, init_scale=4, min_scale=4)
    with jax.numpy_dtype_promotion("standard"):
        want = train(ahead, 1, [1.0, 2.0, 3.0])
        np.testing.assert_array_equal(train(scaled, 4, [1.0, np.inf, 2.0, 3.0]), want)


def test_two_optimizers_share_one_scale():
    tx = lp.dynamic_loss_scale(optax.sgd(1.0), init_scale=8, growth_interval=2)
    states, scales = [tx.init(0.0), tx.init(0.0)], []
    for i, gradient in enumerate([np.inf, 1.0, 1.0, 1.0]):
        state = lp.share_loss_scale(states[1 - i % 2], states[i % 2])
        scales.append(float(lp.loss_scale_stats(state).scale))
        update, states[i % 2] = tx.update(gradient * scales[-1], state)
        assert update == (-1 if i else 0)
    assert scales == [8, 4, 4, 8]
    assert [lp.loss_scale_stats(s).total_skipped for s in states] == [1, 0]


@pytest.mark.usefixtures("standard_promotion")
@pytest.mark.parametrize("apply", [lp.apply_updates, optax.apply_updates])
@pytest.mark.sampled(1)
def test_weight_decay_leaves_quantized_parameters_alone(apply):
    params = {"base": lp.quantize(jnp.ones((64, 4)), "nvfp4", axis=0), "x": jnp.ones(64)}
    tx = lp.dynamic_loss_scale(optax.adamw(0.1, weight_decay=0.5), init_scale=4)
    state = tx.init(params)
    _, grads = lp.scaled_value_and_grad(lambda p: (p["x"] @ p["base"]).sum(), state)(params)
    new = apply(params, tx.update(grads, state, params)[0])
    np.testing.assert_array_equal(lp.dequantize(new["base"]), 1)
    np.testing.assert_allclose(new["x"], 0.85, rtol=1e-5)


@pytest.mark.usefixtures("standard_promotion")
@pytest.mark.parametrize("adam", [optax.adam, optax.inject_hyperparams(optax.adam)])
def test_the_second_moment_of_bfloat16_parameters_decays(adam):
    tx, params = lp.dynamic_loss_scale(adam(0.0), max_scale=4), jnp.full(2, 0.5, jnp.bfloat16)
    (_, state), _ = run(tx, params, [1] * 1000 + [0] * 5000)
    np.testing.assert_allclose(optax.tree.get(state, "nu"), (1 - 0.999**1000) * 0.999**5000, 1e-3)


@pytest.mark.usefixtures("standard_promotion")
def test_a_stored_bfloat16_state_goes_on(tmp_path):
    inner, params = optax.MultiSteps(optax.adam(0.25), 2), jnp.ones(2, jnp.bfloat16)
    tx = lp.dynamic_loss_scale(inner, init_scale=4)
    like = params, tx.init(params)
    narrow = params, like[1]._replace(inner_state=inner.init(params))
    with pytest.warns(UserWarning, match="second moment"):
        narrow, _ = jax.lax.scan(make_step(tx), narrow, jnp.ones(2))
    assert_same(narrow[0], [0.75, 0.75])
    lp.save(tmp_path / "run", narrow)
    want = jax.tree.map(lambda x, wide: x.astype(wide.dtype), narrow, like)
    assert_trees_equal(lp.load(tmp_path / "run", like=like), want)
    with pytest.raises(ValueError, match=r"is bfloat16\[2\] in the file"):
        lp.load(tmp_path / "run", like=(jnp.ones(2), like[1]))


@pytest.mark.usefixtures("standard_promotion")
def test_a_parameter_named_nu_is_no_second_moment():
    tx, params = lp.dynamic_loss_scale(optax.adam(0.25, mu_dtype=jnp.bfloat16)), {"nu": jnp.ones(1)}
    state = tx.init(params)
    grads = {"nu": lp.scale_loss(jnp.ones(1), state)}
    np.testing.assert_allclose(tx.update(grads, state, params)[0]["nu"], -0.25, 1e-4)


def test_a_stored_state_with_entries_for_quantized_arrays_keeps_its_structure():
    params = {"frozen": lp.quantize(jnp.ones((2, 32)), "int8"), "w": jnp.ones(2)}
    inner = optax.sgd(0.5, momentum=0.5)
    tx = lp.dynamic_loss_scale(inner, init_scale=4)

    def floats(tree):
        return jax.tree.map(lambda x: x if x.dtype == np.float32 else None, tree)

    old = tx.init(params)._replace(inner_state=inner.init(floats(params)))
    grads = floats(jax.tree.map(jnp.zeros_like, params)) | {"w": lp.scale_loss(params["w"], old)}
    updates, new = jax.jit(tx.update)(grads, old, floats(params))
    assert jax.tree.structure(new) == jax.tree.structure(old)
    assert_same(lp.apply_updates(params, updates)["w"], [0.5, 0.5])
