import jax
import numpy as np
import optax
import pytest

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
