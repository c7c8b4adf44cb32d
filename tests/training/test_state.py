import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxlowp as lp

from helpers import normal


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


@pytest.mark.parametrize("scheme", ["mxfp8", "int8", "int4", "nvfp4"])
def test_the_second_moment_rises_and_falls_under_a_decay_of_0_999(scheme):
    size = np.repeat(np.float32([1, 4, 0.5]), 1500)[:, None]
    grads, rms = size * normal(4500, 256), optax.scale_by_rms(0.999, initial_scale=1.0)
    ratio = all_updates(rms, grads) / all_updates(lp.quantize_state(rms, scheme), grads)
    drift = (ratio**2).mean(1)[[1499, 2999, 4499]]
    np.testing.assert_allclose(drift, 1, atol=0.1 if "8" in scheme else 0.5)


@pytest.mark.usefixtures("standard_promotion")
@pytest.mark.parametrize("scheme", ["mxfp8", "int8"])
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


def test_schemes_that_cannot_work_are_refused():
    for scheme, message in [("mxfp8:floor", "rceil"), (lp.Scheme("uint8", 32), "negative")]:
        with pytest.raises(ValueError, match=message):
            lp.quantize_state(optax.adam(0.1), scheme)
