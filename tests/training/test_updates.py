import jax
import jax.numpy as jnp
import numpy as np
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
