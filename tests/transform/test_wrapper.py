"""Every transformation takes the same functions, and keeps what they do to a model."""

import dataclasses
import functools

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxlowp as lp

from helpers import assert_close, compilations, normal

pytestmark = [
    pytest.mark.usefixtures("standard_promotion"),
    pytest.mark.filterwarnings("ignore:Using .Module.sow"),
]
X = jnp.asarray(normal(8, 64) + 1)
WRAPPERS = {
    "autocast": lambda fn: lp.autocast(fn, "float16"),
    "simulate": lambda fn: lp.simulate(fn, "float16"),
    "quantized": lambda fn: lp.quantized(fn, activations="int8"),
    "quantization_aware": lambda fn: lp.quantization_aware(fn, "int8"),
}


class Router(nnx.Module):
    def __init__(self):
        self.gate = nnx.Linear(64, 4, rngs=nnx.Rngs(0))
        self.norm = nnx.BatchNorm(4, momentum=0.5, rngs=nnx.Rngs(0))

    def __call__(self, x, factor=1):
        self.gate.sow(nnx.Intermediate, "balance", (logits := self.gate(x)).var() * factor)
        return self.norm(logits)


@pytest.mark.parametrize("name", WRAPPERS)
@pytest.mark.parametrize(
    "part",
    [lambda m: m, lambda m: m.__call__, lambda m: functools.partial(m, factor=2)],
    ids=["model", "method", "partial"],
)
@pytest.mark.sampled(2)
def test_a_model_is_a_function_and_keeps_what_it_sows(name, part):
    plain, model = Router(), lp.quantize_tree(Router(), "int8") if name == "quantized" else Router()
    for calls in (1, 2):
        got, want = WRAPPERS[name](part(model))(X), part(plain)(X)
        assert 0 < abs(got - want).max() < 0.1
        assert len(jax.tree.leaves(model.gate.balance)) == calls
    for kind in (nnx.BatchStat, nnx.Intermediate):
        assert_close(nnx.state(model, kind), nnx.state(plain, kind), 0.02)


def test_a_sown_loss_has_a_gradient_and_can_be_popped():
    def gradient(wrap):
        def loss(model):
            wrap(lambda m: m(X))(model)
            return sum(jax.tree.leaves(nnx.pop(model, nnx.Intermediate)))

        return nnx.jit(nnx.grad(loss))(Router())["gate"]["kernel"][...]

    assert_close(gradient(WRAPPERS["autocast"]), gradient(lambda fn: fn), 2e-3)
    model = Router()
    model(X)
    WRAPPERS["autocast"](lambda m: (m(X), nnx.pop(m, nnx.Intermediate))[0])(model)
    assert not hasattr(model.gate, "balance")


def test_sown_values_in_training():
    model, state = Router(), lp.dynamic_loss_scale().init(())
    lp.scaled_value_and_grad(lambda m: m(X).sum(), state)(model)
    assert_close(jax.tree.leaves(model.gate.balance), [model.gate(X).var()])
    init, step = lp.scaled_training(lambda m: m(X).sum(), optax.sgd(0.1))
    with pytest.raises(ValueError, match=r"nnx\.pop"):
        jax.eval_shape(step, Router(), init(Router()))


def test_a_shared_layer_that_sows_is_refused():
    router = Router()
    with pytest.raises(ValueError, match="holds twice"):
        WRAPPERS["autocast"](lambda a, b: a(X) + b(X))(router, router)


def test_an_equinox_model_has_its_own_parameters():
    layer = eqx.nn.Linear(64, 4, key=jax.random.key(0))
    want = lp.quantization_aware(lambda m, x: m(x), "int8")(layer, X[0])
    np.testing.assert_array_equal(lp.quantization_aware(layer, "int8")(X[0]), want)


def test_it_fails_loudly_if_flax_hides_the_running_module(monkeypatch):
    monkeypatch.delattr(nn.module, "_context")
    with pytest.raises(AttributeError, match="_context"):
        WRAPPERS["autocast"](jnp.dot)(X, X.T)


@pytest.mark.parametrize("rows", [31, 32])
def test_a_gradient_of_the_weights_shape_is_no_update(rows):
    def fn(w, x):
        return (w * w).sum(), jax.grad(lambda x: (x @ w).sum())(x)

    w = jnp.asarray(normal(32, 32))
    got, _ = lp.quantization_aware(fn, lp.Recipe("mxfp4"))(w, normal(rows, 32))
    assert_close(got, np.square(lp.quantize(w, "mxfp4", axis=0)).sum())


class Plain:
    factor = 1.0


@dataclasses.dataclass(frozen=True)
class Frozen:
    factor: float


def test_an_audit_sees_a_plain_object_change():
    audited, settings, x = lp.audit(lambda s, x: x * s.factor), Plain(), np.ones(1, "f4")
    for settings.factor in (1.0, 1e6):
        assert audited(settings, x).operations[0]["largest"] == settings.factor
    assert [audited(Frozen(v), x).operations[0]["largest"] for v in (2.0, 3.0)] == [2, 3]
    with compilations() as seen:
        audited(Frozen(2.0), x)
    assert not seen
