"""Training steps that would run and learn the wrong thing, and right ones that look like them."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from optax import adam, chain, sgd

import jaxlowp as lp
from jaxlowp.training import misuse

pytestmark = pytest.mark.usefixtures("standard_promotion")
PARAMS = {"a": np.ones((2, 32), "f4"), "b": np.ones(2, "f4")}
FLAT, WRAPPING = lp.dynamic_loss_scale(), lp.dynamic_loss_scale(adam(0.1))
CLIP = optax.clip_by_global_norm(1.0)


def parts(a, b):
    return optax.partition({"a": a, "b": b}, {"a": "a", "b": "b"})


def warns(words):
    return pytest.warns(lp.JaxlowpWarning, match=words) if words else contextlib.nullcontext()


REFUSED = {
    "chain": chain(adam(0.1), FLAT),
    "nested": chain(chain(CLIP, chain(sgd(0.1, 0.9))), chain(chain(FLAT), CLIP)),
    "named": optax.named_chain(("z", adam(0.1)), ("a", FLAT)),
    "injected": chain(optax.inject_hyperparams(adam)(0.1), FLAT),
    "all injected": optax.inject_hyperparams(lambda rate: chain(adam(rate), FLAT))(0.1),
    "masked": chain(optax.masked(adam(0.1), {"a": True, "b": False}), FLAT),
    "after a partition": chain(parts(adam(0.1), CLIP), FLAT),
    "in a partition": parts(WRAPPING, adam(0.1)),
    "8-bit": chain(lp.quantize_state(adam(0.1), "mxfp8"), FLAT),
    "MultiSteps": optax.MultiSteps(WRAPPING, 2),
    "MultiSteps, deeper": optax.apply_if_finite(optax.MultiSteps(chain(FLAT, adam(0.1)), 2), 1),
}


@pytest.mark.parametrize("name", REFUSED)
def test_an_optimizer_that_would_get_scaled_gradients_is_refused(name):
    state = jax.eval_shape(REFUSED[name].init, PARAMS)
    for call in (lambda s: lp.scale_loss(1.0, s), lambda s: lp.scaled_value_and_grad(abs, s)(1.0)):
        with pytest.raises(ValueError, match="MultiSteps" if "Multi" in name else "first"):
            jax.eval_shape(call, state)


@pytest.mark.parametrize(
    ("tx", "words"),
    [
        (chain(CLIP, WRAPPING), "elements before"),
        (chain(optax.zero_nans(), FLAT, adam(0.1)), "elements before"),
        (chain(optax.inject_hyperparams(optax.clip)(1.0), WRAPPING), "elements before"),
        (optax.apply_if_finite(WRAPPING, 3), "apply_if_finite"),
        (optax.masked(WRAPPING, {"a": True, "b": False}), "masked"),
        (parts(WRAPPING, sgd(0.1)), "other parts"),
        (chain(FLAT, sgd(1.0), optax.scale_by_backtracking_linesearch(2)), "line search"),
        (parts(WRAPPING, optax.set_to_zero()), None),
        (chain(chain(FLAT, CLIP), adam(0.1)), None),
        (optax.named_chain(("z", FLAT), ("a", adam(0.1))), None),
        (lp.dynamic_loss_scale(optax.MultiSteps(chain(CLIP, adam(0.1)), 2)), None),
    ],
)
def test_anything_else_that_gets_scaled_gradients_is_warned_of(tx, words):
    state = jax.eval_shape(tx.init, PARAMS)
    with warns(words):
        jax.eval_shape(lp.scale_loss, 1.0, state)


def test_the_place_is_checked_inside_flaxs_containers():
    layer = nnx.Linear(2, 2, rngs=nnx.Rngs(0))

    def holders(tx):
        optimizer = nnx.Optimizer(layer, tx, wrt=nnx.Param)
        return optimizer, optimizer.opt_state, TrainState.create(apply_fn=abs, params=PARAMS, tx=tx)

    for right, wrong in zip(
        holders(chain(FLAT, adam(0.1))), holders(REFUSED["chain"]), strict=True
    ):
        assert lp.scale_loss(1.0, right) == 65536
        with pytest.raises(ValueError, match="first"):
            lp.scale_loss(1.0, wrong)


@pytest.mark.parametrize("make", [adam, optax.adagrad, optax.adan, optax.adafactor])
def test_a_bfloat16_second_moment_outside_the_scaler(make):
    state = jax.eval_shape(chain(FLAT, make(0.1)).init, jnp.ones(2, jnp.bfloat16))
    with warns("second moment"):
        jax.eval_shape(lp.scale_loss, 1.0, state)


@pytest.mark.parametrize(
    ("run", "words"),
    [
        (lambda f: jax.jit(f)(1.0), "constant"),
        (lambda f: jax.jit(f).lower(1.0), "constant"),
        (lambda f: nnx.jit(f)(1.0), "constant"),
        (lambda f: jax.pmap(f)(jnp.ones(1)), "constant"),
        (lambda f: jax.jit(lambda x: jax.lax.map(f, x))(jnp.ones(1)), "constant"),
        (lambda f: f(1.0), None),
        (lambda f: jax.lax.map(f, jnp.ones(1)), None),
        (lambda f: jax.vmap(jax.checkpoint(f))(jnp.ones(1)), None),
        (lambda f: jax.eval_shape(f, 1.0), None),
        (lambda f: jax.jit(f).eval_shape(1.0), None),
        (lambda f: jax.make_jaxpr(f)(1.0), None),
        (lambda f: jax.disable_jit()(jax.jit(f))(1.0), None),
        (lambda f: lp.audit(f)(1.0), None),
    ],
)
def test_a_scale_that_is_closed_over(run, words):
    state = FLAT.init(1.0)
    with warns(words):
        run(jax.grad(lambda w: lp.scale_loss(w * w, state)))


@pytest.mark.parametrize(
    ("run", "words"),
    [
        (lambda s: FLAT.update(1.0, s), "ever scaled"),
        (lambda s: jax.jit(lambda s: FLAT.update(1.0, s))(s), "ever scaled"),
        (lambda s: jax.lax.map(lambda g: FLAT.update(g, s)[0], jnp.ones(1)), "ever scaled"),
        (lambda s: FLAT.update(jax.jit(lambda s: lp.scale_loss(1.0, s))(s), s), None),
        (lambda s: FLAT.update(lp.loss_scale_stats(s).scale, s), None),
        (lambda s: FLAT.update(np.inf, s), None),
        (lambda s: jax.eval_shape(lambda s: FLAT.update(1.0, s), s), None),
        (lambda s: jax.jit(lambda s: FLAT.update(1.0, s)).lower(s), None),
        (lambda s: (tx := lp.dynamic_loss_scale(max_scale=1)).update(1.0, tx.init(1.0)), None),
    ],
)
def test_a_loss_that_was_never_scaled(monkeypatch, run, words):
    monkeypatch.setattr(misuse, "_scale_was_read", False)
    with warns(words):
        run(FLAT.init(1.0))


class Opaque(nnx.Module, pytree=False):
    def __init__(self):
        self.layers = [nnx.Linear(32, 32, rngs=nnx.Rngs(0))]

    def __call__(self, x):
        return self.layers[0](x).sum()


def call(model, x):
    return model(x)


X = np.ones((2, 32), "f4")
ON_MODELS = {
    "init": lambda m: lp.scaled_training(call, sgd(0.1)).init(m),
    "step": lambda m: lp.scaled_training(call, sgd(0.1)).step(m, FLAT.init(()), X),
    "gradient": lambda m: lp.scaled_value_and_grad(call, FLAT.init(()))(m, X),
    "apply_updates": lambda m: lp.apply_updates(m, None),
    "quantize_state": lambda m: lp.quantize_state(sgd(0.1), "mxfp8").init(m),
    "Policy": lp.Policy("float16").cast_to_compute,
    "quantize_tree": lambda m: lp.quantize_tree({"inner": [m]}, "int8"),
    "dequantize_tree": lp.dequantize_tree,
    "quantize_model": lambda m: lp.quantize_model(call, m, X, "int8"),
    "quantization_aware": lambda m: lp.quantization_aware(call, "int8")(m, X),
    "quantization_aware model": lambda m: lp.quantization_aware(m, "int8")(X),
    "calibration": lambda m: lp.quantize_calibrated(call, m, [X], "int8"),
    "sensitivity": lambda m: lp.sensitivity(call, m, [X], "int8"),
    "explain": lambda m: lp.explain(call, m, X),
    "compare": lp.compare,
    "nonfinite_leaves": lp.nonfinite_leaves,
    "save": lambda m: lp.save("model", m),
}


@pytest.mark.parametrize("name", ON_MODELS)
def test_a_module_that_is_no_pytree_is_refused(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for model in (Opaque(), nnx.Sequential(Opaque())):
        with pytest.raises(TypeError, match=r"nnx\.split"):
            ON_MODELS[name](model)


def test_such_a_module_runs_as_an_argument_and_trains_when_split():
    graph, params = nnx.split(model := Opaque())
    assert lp.audit(call)(model, X).rows
    np.testing.assert_allclose(lp.autocast(call, "float16")(model, X), model(X), rtol=1e-2)
    init, step = lp.scaled_training(lambda p: nnx.merge(graph, p)(X), sgd(0.25))
    assert (jax.jit(step)(params, init(params))[0]["layers"][0]["bias"][...] == -0.5).all()
