import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxlowp as lp

from helpers import assert_trees_equal

KEY = jax.random.key(0)


@pytest.mark.parametrize(("dtype", "update"), [("bfloat16", 1e-3), ("float16", 1e-4)])
def test_small_updates_add_up_only_with_a_key(dtype, update):
    def step(params, key):
        stochastic = lp.apply_updates(params[:2], [update, update], key=key)
        return [*stochastic, lp.apply_updates(params[2], update)], None

    (a, b, plain), _ = jax.lax.scan(step, [jnp.ones(256, dtype)] * 3, jax.random.split(KEY, 1000))
    assert np.asarray(a, float).mean() - 1 == pytest.approx(1000 * update, rel=0.03)
    assert (a != b).any()
    assert (plain == 1).all()


def test_other_leaves():
    params = {"f": jnp.float32(1), "i": jnp.int32(2), "frozen": jnp.bfloat16(3)}
    new = lp.apply_updates(params, {"f": 2.0**-20, "i": 1, "frozen": None}, key=KEY)
    assert_trees_equal(new, params | {"f": jnp.float32(1 + 2.0**-20), "i": jnp.int32(3)})


WRAPPERS = {
    "alone": lambda tx: tx,
    "scaler": lambda tx: lp.dynamic_loss_scale(tx, init_scale=1, max_scale=1),
    "8-bit state": lambda tx: lp.quantize_state(tx, "mxfp8"),
    "partition": lambda tx: lp.dynamic_loss_scale(
        optax.partition({"on": tx, "off": optax.set_to_zero()}, ["on", "off"]), init_scale=1
    ),
}


@pytest.mark.usefixtures("standard_promotion")
@pytest.mark.parametrize("wrap", WRAPPERS)
@pytest.mark.parametrize(("dtype", "update"), [("bfloat16", 1e-3), ("float16", 1e-4)])
@pytest.mark.sampled(2)
def test_stochastic_updates_add_up_under_optax(dtype, update, wrap):
    tx = WRAPPERS[wrap](optax.chain(optax.sgd(update), lp.stochastic_updates(KEY)))
    params = [jnp.ones(512, dtype)] * 2

    def step(carry, _):
        updates, state = tx.update([-params[0], 0 * params[0]], carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    ((moved, still), _), _ = jax.lax.scan(step, (params, tx.init(params)), length=1000)
    assert np.asarray(moved, float).mean() - 1 == pytest.approx(1000 * update, rel=0.03)
    assert (still == 1).all()


def test_stochastic_updates_keep_special_values_and_need_parameters():
    tx, params = lp.stochastic_updates(KEY), jnp.float16([np.inf, np.nan, 65504, 1])
    updates, _ = tx.update(jnp.float32([0, 0, 1e5, np.nan]), tx.init(params), params)
    got = np.asarray(params, np.float32) + updates
    np.testing.assert_array_equal(got, [np.inf, np.nan, np.inf, np.nan])
    with pytest.raises(ValueError, match="needs the parameters"):
        tx.update(params, tx.init(params))
