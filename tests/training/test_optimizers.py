"""With 8-bit state, every optimizer of optax tracks its float32 run."""

import inspect

import jax
import numpy as np
import optax
import pytest

import jaxlowp as lp

from helpers import normal

pytestmark = pytest.mark.usefixtures("standard_promotion")
START, X, Y = {"w": normal(64, 32) / 8}, normal(96, 64, seed=1), normal(96, 32, seed=2)
ARGUMENTS = {
    "learning_rate": 0.01,
    "base_optimizer": optax.adam(0.01),
    "optimizer": optax.adam(0.01),
    "adv_optimizer": optax.sgd(0.01),
    "l2_norm_clip": 1.0,
    "noise_multiplier": 0.01,
    "seed": 0,
    "key": 0,
}


# These only change gradients, or are a part of an optimizer that is tested whole.
PARTS = ("scale_by_", "normalize", "reduce_on_plateau", "differentially_private", "split_real")


def optimizers():
    """Every function of `optax.contrib` that makes a transformation, and optax's aliases."""
    for module in (optax, optax.contrib):
        for name, make in vars(module).items():
            if not inspect.isfunction(make) or name.startswith(PARTS):
                continue
            returned = str(inspect.signature(make).return_annotation)
            makes_one = "Transformation" in returned or name in ("dog", "dowg")
            if make.__module__.endswith(".alias") or (module is optax.contrib and makes_one):
                yield pytest.param(make, id=name)


def build(make):
    parameters = inspect.signature(make).parameters.values()
    needed = [p.name for p in parameters if p.default is p.empty or p.name in ("key", "momentum")]
    given = {n: (ARGUMENTS | {"momentum": 0.9})[n] for n in needed}
    return optax.with_extra_args_support(make(**given))


def loss(params):
    return ((X @ params["w"] - Y) ** 2).mean()


def trained(tx, name, scale=1.0):
    def step(carry, _):
        params, state = carry
        value, grads = jax.value_and_grad(loss)(params)
        grads = jax.tree.map(lambda g: scale * g, grads)
        extra = {"lbfgs": {"grad": grads, "value_fn": loss}, "sophia": {"obj_fn": loss}}
        extra = {} if name == "sam" else {"value": value, **extra.get(name, {})}
        updates, state = tx.update(grads, state, params, **extra)
        return (optax.apply_updates(params, updates), state), None

    return jax.jit(lambda p: jax.lax.scan(step, (p, tx.init(p)), length=40)[0])(START)


@pytest.mark.filterwarnings("ignore:The state of L-BFGS")
@pytest.mark.parametrize("make", list(optimizers()))
@pytest.mark.sampled(1)
def test_alone_and_inside_the_scaler(make):
    name, small = make.__name__, lp.quantize_state(build(make), "mxfp8")
    want = trained(build(make), name)[0]["w"]
    for tx, scale in [(small, 1), (lp.dynamic_loss_scale(small, init_scale=4), 4)]:
        got = trained(tx, name, scale)[0]["w"]
        # A step's rounding is 2% of a moment, and the steps' errors add up.
        assert np.linalg.norm(got - want) < 0.2 * np.linalg.norm(want - START["w"])


@pytest.mark.slow
def test_a_line_search_keeps_exact_state_and_gets_unscaled_gradients():
    tx = lp.dynamic_loss_scale(lp.quantize_state(optax.lbfgs(), "mxfp8"), init_scale=1024)
    with pytest.warns(UserWarning, match="L-BFGS"):
        got = trained(tx, "lbfgs", 1024)[0]
    np.testing.assert_allclose(got["w"], trained(optax.lbfgs(), "lbfgs")[0]["w"], atol=1e-4)
