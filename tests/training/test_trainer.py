import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import P

import jaxlowp as lp

from helpers import normal

pytestmark = pytest.mark.usefixtures("standard_promotion")
X = normal(8, 3)


def loss(w, x):
    return ((x @ w - 1) ** 2).mean()


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.chain(optax.sgd(2.0), optax.contrib.reduce_on_plateau(0.25, patience=1)),
        optax.polyak_sgd(),
        optax.chain(optax.sgd(9.0), optax.scale_by_backtracking_linesearch(20, store_grad=True)),
        pytest.param(optax.lbfgs(), marks=pytest.mark.slow),
    ],
    ids=["plateau", "polyak", "backtracking", "lbfgs"],
)
def test_optimizers_that_read_the_loss_run_as_without_scaling(optimizer):
    @jax.jit
    def plain(w, state, x):
        value, grad = jax.value_and_grad(loss)(w, x)
        extra = {"value": value, "grad": grad, "value_fn": lambda w: loss(w, x)}
        updates, state = optimizer.update(grad, state, w, **extra)
        return w + updates, state

    init, step = lp.scaled_training(lambda w, x: (loss(w, x), None), optimizer, has_aux=True)
    step, w = jax.jit(step), np.zeros(3, "f4")
    got, want = (w, init(w)), (w, optimizer.init(w))
    for _ in range(4):
        got, want = step(*step(*got, X * np.inf)[:2], X)[:2], plain(*want, X)
    np.testing.assert_allclose(got[0], want[0], rtol=1e-4)


def on_replicas(how, mesh, fn, w, x):
    """`fn(w, x)` for each of four shards of `x`, stacked."""
    shards, copies = x.reshape(4, -1, 3), np.stack([w] * 4)
    if how == "pmap":
        return jax.pmap(fn, "d")(copies, shards)
    stacked = how == "stacked"

    def local(w, x):
        return jax.tree.map(lambda y: y[None], fn(w[0] if stacked else w, x))

    specs = {"in_specs": (P("d") if stacked else P(), P("d")), "out_specs": P("d")}
    mapped = jax.shard_map(local, mesh=mesh, check_vma=how != "unchecked", **specs)
    return jax.jit(mapped)(copies if stacked else w, x)


@pytest.mark.parametrize("how", ["pmap", "replicated", "stacked", "unchecked"])
@pytest.mark.parametrize("averages_itself", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_replicas_take_the_step_of_the_whole_batch(make_mesh, how, averages_itself):
    own = (lambda w, x: jax.lax.pmean(loss(w, x), "d")) if averages_itself else loss
    optimizer = optax.chain(optax.sgd(0.5, 0.9), optax.contrib.reduce_on_plateau())
    init, step = lp.scaled_training(own, optimizer, average_over="d")

    def train(w, x):
        spoiled = jnp.where(jax.lax.axis_index("d") == 2, np.inf, x)
        w, state, value = step(*step(w, init(w), spoiled)[:2], x)
        return w, value, optax.tree.get(state, "best_value"), lp.loss_scale_stats(state).scale

    w = normal(3, seed=1)
    errors = X @ w - 1
    want = w - X.T @ errors / 8, (errors**2).mean(), (errors**2).mean(), 32768
    for got, right in zip(on_replicas(how, make_mesh(), train, w, X), want, strict=True):
        np.testing.assert_array_equal(got, np.stack([np.asarray(got)[0]] * 4))
        np.testing.assert_allclose(np.asarray(got)[0], right, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["pmap", "replicated", "stacked", "unchecked"])
def test_replicas_round_alike(make_mesh, how):
    rounding = lp.stochastic_updates(jax.random.key(0))
    init, step = lp.scaled_training(loss, optax.chain(optax.sgd(0.1), rounding), average_over="d")
    args = lambda w, x: step(w, init(w), x)[0], normal(3, 64).astype(jnp.bfloat16), X
    if how == "stacked":
        with pytest.raises(ValueError, match="drift apart"):
            on_replicas(how, make_mesh(), *args)
    else:
        got = np.asarray(on_replicas(how, make_mesh(), *args))
        assert (got == got[0]).all()


@pytest.mark.parametrize("how", ["pmap", "replicated", "stacked", "unchecked"])
@pytest.mark.sampled(1)
def test_replicas_round_alike_by_default(make_mesh, how):
    init, step = lp.scaled_training(slope, optax.sgd(2.0**-10), average_over="d")
    args = lambda w, x: step(w, init(w))[0], np.ones(1024, jnp.bfloat16), X
    got = np.asarray(on_replicas(how, make_mesh(), *args), "f4")
    assert (got == got[0]).all()
    assert 0.2 < (got < 1).mean() < 0.3


def slope(w):
    return sum(x.astype(jnp.float32).sum() for x in jax.tree.leaves(w))


ROUNDED = optax.chain(optax.sgd(2.0**-13), lp.stochastic_updates(jax.random.key(0)))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("partly", [False, True], ids=["plain", "partly rounded"])
@pytest.mark.sampled(2)
def test_every_16_bit_parameter_moves_though_the_scaler_stands_still(dtype, partly):
    optimizer = optax.sgd(2.0**-13)
    if partly:
        optimizer = optax.partition({"a": optimizer, "b": ROUNDED}, ["a", "b"])
    init, step = lp.scaled_training(slope, optimizer, max_scale=1, growth_interval=1)
    w = [jnp.ones(256, dtype)] * 2
    w, _ = jax.lax.fori_loop(0, 2048, lambda _, carry: step(*carry)[:2], (w, init(w)))
    got = np.float32(w)
    # With bits that repeat, most would stay at 1. Fresh ones give a deviation of 0.031 at most.
    np.testing.assert_allclose(got, 0.75, atol=0.15)
    np.testing.assert_allclose(got.mean(1), 0.75, atol=0.008)
    assert (got[0] != got[1]).any()


def test_the_optimizers_own_rounding_is_kept():
    (init, step), w = lp.scaled_training(slope, ROUNDED), jnp.ones(1024, jnp.bfloat16)
    want = optax.apply_updates(w, ROUNDED.update(w, ROUNDED.init(w), w)[0])
    np.testing.assert_array_equal(jax.jit(step)(w, init(w))[0], want)


@pytest.mark.slow
def test_a_replicated_nnx_model_stays_replicated(make_mesh):
    model = nnx.BatchNorm(3, momentum=0.5, rngs=nnx.Rngs(0))
    optimizer = optax.chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(4))
    init, step = lp.scaled_training(
        lambda m, x: ((m(x) - 1) ** 2).mean(), optimizer, average_over="d"
    )
    specs = {"in_specs": (P(), P(), P("d")), "out_specs": P()}
    new, _, _ = jax.jit(jax.shard_map(step, mesh=make_mesh(), **specs))(model, init(model), X)
    np.testing.assert_allclose(new.mean[...], X.mean(0) / 2, rtol=1e-5)
    np.testing.assert_allclose(new.bias[...], 2 / 3, rtol=1e-4)
