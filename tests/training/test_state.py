import dataclasses

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import optax
import pytest

import jaxlowp as lp
from jaxlowp.backends.gpu import Gpu

from helpers import assert_trees_equal, normal


def all_updates(tx, grads):
    def step(state, grad):
        return tx.update(grad, state)[::-1]

    return np.asarray(jax.lax.scan(step, tx.init(grads[0]), grads)[1], np.float64)


@pytest.mark.parametrize("scheme", ["mxfp8", "int8"])
def test_8_bit_adamw_holds_at_most_27_percent(scheme):
    params = {"w": normal(256, 128), "thin": normal(512, 3), "b": normal(128), "s": np.float32(1)}
    small, full = (
        sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(jax.eval_shape(tx.init, params)))
        for tx in (lp.quantize_state(optax.adamw(0.1), scheme), optax.adamw(0.1))
    )
    assert small <= 0.27 * full


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["mxfp8", "int8", "int4", "nvfp4"])
def test_the_second_moment_rises_and_falls_under_a_decay_of_0_999(scheme):
    size = np.repeat(np.float32([1, 4, 0.5]), 1500)[:, None]
    grads, rms = size * normal(4500, 256), optax.scale_by_rms(0.999, initial_scale=1.0)
    ratio = all_updates(rms, grads) / all_updates(lp.quantize_state(rms, scheme), grads)
    drift = (ratio**2).mean(1)[[1499, 2999, 4499]]
    np.testing.assert_allclose(drift, 1, atol=0.1 if "8" in scheme else 0.5)


@pytest.mark.usefixtures("standard_promotion")
@pytest.mark.parametrize("scheme", ["mxfp8", "int8"])
@pytest.mark.sampled(1)
def test_tiny_gradients_beside_large_ones_take_no_giant_steps(scheme):
    grads = normal(300, 256) * np.tile(np.logspace(0, -5, 32, dtype=np.float32), 8)
    grads[100:][np.random.default_rng(0).random((200, 256)) < 0.5] = 0
    updates = all_updates(lp.quantize_state(optax.scale_by_adam(eps=1e-20), scheme), grads)
    assert np.abs(updates).max() < 3


@pytest.mark.usefixtures("standard_promotion")
def test_bfloat16_parameters_get_float32_arithmetic():
    tx, params = lp.quantize_state(optax.adam(0.1), "mxfp8"), jnp.ones(64, jnp.bfloat16)
    updates, state = tx.update(params, tx.init(params), params)
    assert (updates.dtype, state.inner_state[0].nu.dtype) == (jnp.bfloat16, jnp.float32)


@pytest.mark.parametrize("element", ["float8_e4m3fn", "float8_e5m2"])
@pytest.mark.sampled(1)
def test_every_code_of_the_state_is_read_exactly_under_every_scale(element):
    codes, scales = np.indices((256, 256), np.uint8)[::-1]
    tx = lp.quantize_state(optax.trace(1.0), lp.get_scheme("mxfp8", element=element))
    zeros = np.zeros(codes.shape, np.float32)
    state = tx.init(zeros)
    trace = dataclasses.replace(state.inner_state.trace, data=codes, scales=scales[:, :8])
    read, _ = jax.jit(tx.update)(zeros, state._replace(inner_state=optax.TraceState(trace)))
    with np.errstate(all="ignore"):
        factors = codes.view(getattr(ml_dtypes, element)), scales.view(ml_dtypes.float8_e8m0fnu)
        want = np.multiply(*(x.astype("f8") for x in factors)).astype("f4")
    np.testing.assert_array_equal(read, np.where(np.abs(want) < 2.0**-126, 0, want))


@pytest.mark.parametrize("mapped", ["jit", "vmap", "shard_map"])
@pytest.mark.sampled(1)
def test_tiny_state_is_kept_positive_only_in_a_block_without_negatives(mapped, make_mesh):
    grads = np.full((4, 32), 1e-12, np.float32)
    grads[:, 0], grads[:, 1], grads[::2, 2], grads[1::2, 2] = 1, 0, -0.0, -1e-12
    tx = lp.quantize_state(optax.trace(0.0), "mxfp8")

    def stored(grads):
        return lp.dequantize(tx.update(grads, tx.init(grads))[1].inner_state.trace)

    if mapped == "shard_map":
        stored = jax.shard_map(stored, mesh=make_mesh(), in_specs=jax.P("d"), out_specs=jax.P("d"))
    trace = np.asarray(jax.jit(jax.vmap(stored) if mapped == "vmap" else stored)(grads))
    np.testing.assert_array_equal(trace > 0, [grads[0] > 0, grads[1] == 1] * 2)


def test_schemes_that_cannot_work_are_refused():
    for scheme, message in [("mxfp8:floor", "rceil"), (lp.Scheme("uint8", 32), "negative")]:
        with pytest.raises(ValueError, match=message):
            lp.quantize_state(optax.adam(0.1), scheme)


def train(tx, params, grads, steps):
    def step(carry, _):
        updates, state = tx.update(grads, carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    return jax.lax.scan(step, (params, tx.init(params)), length=steps)[0]


def stored(state):
    """The paths of the quantized leaves."""
    leaves = jax.tree.leaves_with_path(state, lambda x: isinstance(x, lp.QuantizedArray))
    return [jax.tree_util.keystr(p) for p, x in leaves if isinstance(x, lp.QuantizedArray)]


@pytest.mark.usefixtures("standard_promotion")
@pytest.mark.parametrize("shape", [(64, 48), (96, 20), (32, 2, 40)])
@pytest.mark.sampled(1)
def test_a_rare_row_learns_beside_a_common_one(shape):
    grads = np.full(shape, 1e-4, np.float32)
    grads[0] = 1
    params, _ = train(lp.quantize_state(optax.adam(1e-3), "mxfp8"), 0 * grads, grads, 200)
    assert float(params[1].mean()) == pytest.approx(-0.2, rel=0.1)


@pytest.mark.usefixtures("standard_promotion")
@pytest.mark.slow
def test_copies_of_the_parameters_and_skipped_paths_stay_float():
    params = jnp.asarray(normal(8, 64))
    free = lp.quantize_state(optax.contrib.schedule_free_adamw(0.1), "mxfp8")
    assert stored(free.init(params)) == [".inner_state.base_optimizer_state[0].nu"]
    np.testing.assert_allclose(train(free, params, 0 * params, 2)[0], params, atol=1e-6)
    chain = optax.chain(optax.trace(0.9), optax.ema(0.9))
    assert stored(lp.quantize_state(chain, "int8", skip="ema").init(params)) == [
        ".inner_state[0].trace"
    ]
    with pytest.warns(UserWarning, match="emma"):
        lp.quantize_state(chain, "int8", skip=["emma"]).init(params)


def test_an_explicit_mesh_gets_blocks_that_fit_its_shards(make_mesh):
    tx = lp.quantize_state(optax.trace(0.5), "mxfp8")
    with jax.set_mesh(make_mesh("Explicit")):
        params = {
            "w": jax.device_put(np.ones((128, 24), "f4"), jax.P(None, "d")),
            "b": jax.device_put(np.ones(64, "f4"), jax.P("d")),
            "tiny": jax.device_put(np.ones(12, "f4"), jax.P("d")),
        }
        with pytest.warns(UserWarning, match="stay float.*trace/tiny"):
            state = tx.init(params)
        _, state = jax.jit(tx.update)(params, state)
        updates, state = jax.jit(tx.update)(params, state)
    trace = state.inner_state.trace
    assert (trace["w"].axis, trace["b"].scheme.block) == (-2, 16)
    assert trace["w"].data.sharding.spec == jax.P(None, "d")
    assert all((np.asarray(x) == 1.5).all() for x in updates.values())


@pytest.mark.usefixtures("standard_promotion")
def test_state_that_was_stored_along_another_axis_resumes(tmp_path):
    params, tx = jnp.ones((64, 48)), lp.quantize_state(optax.trace(0.5), "mxfp8")
    like = tx.init(params)
    old = like._replace(inner_state=optax.TraceState(lp.quantize(params, "mxfp8", axis=0)))
    lp.save(tmp_path / "state", old)
    updates, state = tx.update(params, lp.load(tmp_path / "state", like=like))
    assert (updates == 1.5).all()
    assert (like.inner_state.trace.axis, state.inner_state.trace.axis) == (-1, -2)


def stored_trace(values, scheme):
    """What the next step reads, after a state of `values` was stored."""
    tx = lp.quantize_state(optax.trace(1.0), scheme)

    def run(x):
        return tx.update(jnp.zeros_like(x), tx.update(x, tx.init(x))[1])[0]

    return np.asarray(jax.jit(run)(values), np.float64)


@pytest.mark.parametrize(("scheme", "steps"), [("int8", 127), (lp.Scheme("int4", 40), 7)])
@pytest.mark.sampled(1)
def test_integer_state_takes_a_neighbouring_square_without_bias(scheme, steps):
    row = np.float32([1, *np.linspace(-1, 1, 39) ** 5]) * 3e-9
    got, unit = stored_trace(np.tile(row, (4096, 1)), scheme), 3e-9 / steps**2
    roots = np.sqrt(np.abs(row) / unit)
    assert (np.abs(np.sqrt(np.abs(got) / unit) - roots) < 1.001).all()
    assert (np.abs(got.mean(0) - row) <= 0.035 * (2 * roots + 1) * unit).all()


def test_int8_state_keeps_zeros_and_tiny_moments_and_spoils_only_one_row():
    values = np.full((4, 70), 1e-20, np.float32)
    values[:, 0], values[:, 1], values[1], values[2, 69], values[3, 0] = 1, 0, 0, np.inf, 1e38
    got = stored_trace(values, "int8")
    assert np.isnan(got[2]).all()
    np.testing.assert_array_equal(got[[0, 1, 3]] > 0, values[[0, 1, 3]] > 0)
    values[1, 69] = -1  # now it is no second moment, and must have no bias
    assert not stored_trace(values, "int8")[0, 1:].any()


def test_the_leaves_share_one_loop_and_keep_their_own_random_bits():
    tx, x = lp.quantize_state(optax.trace(0.0), "mxfp8"), normal(64)
    step = jax.jit(lambda grads: tx.update(grads, tx.init(grads))[1].inner_state.trace)
    compiled = step.lower([x] * 5).compile()
    assert compiled.as_text().count(" while(") <= 4
    for i, q in enumerate(compiled([x] * 5)):
        key = jax.random.fold_in(jax.random.fold_in(jax.random.key(0), 1), i)
        want = lp.quantize(x, q.scheme, rounding="stochastic", key=key)
        np.testing.assert_array_equal(q.data, want.data)


def test_the_key_chooses_the_random_bits():
    x, key = normal(64), jax.random.key(5)
    tx = lp.quantize_state(optax.trace(0.0), "mxfp8", key=key)
    q = jax.jit(tx.update)(x, tx.init(x))[1].inner_state.trace
    for_this_leaf = jax.random.fold_in(jax.random.fold_in(key, 1), 0)
    want = lp.quantize(x, q.scheme, rounding="stochastic", key=for_this_leaf)
    np.testing.assert_array_equal(q.data, want.data)


@pytest.mark.parametrize("scheme", ["mxfp8", "int8"])
@pytest.mark.sampled(1)
def test_a_gpu_recomputes_the_same_state(scheme, use_backend):
    tx, grads = lp.quantize_state(optax.trace(0.5), scheme), normal(8, 70) ** 9
    grads[1], grads[2, 0] = np.abs(grads[1]), np.inf
    state = tx.update(normal(8, 70, seed=1) * (grads < 0), tx.init(grads))[1]
    want = jax.jit(tx.update)(grads, state)
    use_backend(Gpu(False))
    assert_trees_equal(jax.jit(tx.update)(grads, state), want)


def test_a_gpu_repeats_no_callback(use_backend):
    calls, grads = [], normal(32)
    log = optax.stateless(lambda g, _: jax.debug.callback(calls.append, g) or g)
    tx = lp.quantize_state(optax.chain(log, optax.trace(0.5)), "mxfp8")
    use_backend(Gpu(False))
    jax.block_until_ready(jax.jit(tx.update)(grads, jax.jit(tx.init)(grads)))
    jax.effects_barrier()
    assert len(calls) == 1


@pytest.mark.usefixtures("standard_promotion")
@pytest.mark.parametrize("scheme", ["mxfp8", "int8"])
@pytest.mark.sampled(1)
def test_a_skipped_step_keeps_every_bit_and_needs_no_cond(scheme):
    tx = lp.dynamic_loss_scale(lp.quantize_state(optax.adamw(0.1), scheme))
    params, update = jnp.asarray(normal(4, 64)), jax.jit(tx.update)
    lp.scale_loss(jnp.float32(1), state := tx.init(params))
    _, state = update(params, state, params)
    updates, new = update(params.at[1, 1].set(np.nan), state, params)
    assert not updates.any()
    assert_trees_equal(new.inner_state, state.inner_state)
    assert (state.inner_state.steps, new.total_skipped) == (1, 1)
    lowered = update.trace(params, state, params).lower(lowering_platforms=("tpu",))
    assert "stablehlo.case" not in lowered.as_text()


def test_the_compiler_is_left_no_state_to_compute():
    """Folded state would be a constant, or a broadcast of one."""
    init = jax.jit(lp.quantize_state(optax.trace(0.5), "mxfp8").init)
    assert " reduce(" in init.lower(jnp.ones((4, 64))).compile().as_text()
    assert not lp.dequantize(init(jnp.ones((4, 64))).inner_state.trace).any()


def tracker(new_state):
    """Keeps two arrays, which start from zeros."""
    return optax.GradientTransformationExtraArgs(
        lambda p: (jnp.zeros_like(p), jnp.zeros_like(p)),
        lambda g, state, p, **extra: (g, new_state(g, p, *state, **extra)),
    )


@pytest.mark.usefixtures("standard_promotion")
@pytest.mark.parametrize(
    ("new_state", "quantized"),
    [
        (lambda g, p, a, b: (a + p, b + g), [1]),
        (lambda g, p, a, b: (a + p, b + a), []),
        (lambda g, p, a, b: (a + g, b + a + p), [0, 1]),
        (lambda g, p, a, b: (jnp.where(jnp.isfinite(g), a + p, a), b + g + p), [1]),
        (lambda g, p, a, b: jax.lax.cond(g.sum() > 0, lambda: (p, g), lambda: (a, b)), [1]),
        (lambda g, p, a, b, *, decay, value: (decay * a + p, b + g * value), [1]),
        (lambda g, p, a, b, *, obj_fn: (a + p, b + jax.grad(obj_fn)(p)), [1]),
    ],
    ids=["average", "its average", "through state", "guarded", "cond", "extra", "function"],
)
def test_state_that_follows_only_the_parameters_stays_float(new_state, quantized):
    tx = lp.quantize_state(optax.chain(tracker(new_state)), "mxfp8")
    state = jax.eval_shape(tx.init, jnp.ones(64))
    assert stored(state) == [f".inner_state[0][{i}]" for i in quantized]


def test_an_update_that_cannot_be_traced_is_reported():
    inner = tracker(lambda g, p, a, b: (a + p, jax.lax.pmean(g, "replicas")))
    with pytest.warns(lp.JaxlowpWarning, match="cannot tell.*replicas"):
        jax.eval_shape(lp.quantize_state(inner, "mxfp8").init, jnp.ones(64))
    state = jax.eval_shape(lp.quantize_state(inner, "mxfp8", skip="0").init, jnp.ones(64))
    assert stored(state) == [".inner_state[1]"]


@pytest.mark.slow
def test_an_average_that_was_stored_quantized_goes_on(tmp_path):
    params = jnp.ones(64)
    tx = lp.quantize_state(tracker(lambda g, p, a, b: (a + p, b + g)), "mxfp8")
    like = tx.init(params)
    lp.save(tmp_path / "s", like._replace(inner_state=(like.inner_state[1],) * 2))
    _, state = tx.update(params, lp.load(tmp_path / "s", like=like), params)
    assert (lp.dequantize(state.inner_state[0]) == 1).all()
