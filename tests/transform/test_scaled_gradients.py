"""In float16, a gradient's size changes none of its bits, however it is taken."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxlowp as lp

from helpers import assert_close, normal

X, W = jnp.asarray(normal(16, 32)), jnp.asarray(normal(32, 32, seed=1) / 6)
PACKED = lp.quantize(W, "mxfp4", axis=0)
TINY, HUGE = np.float32(2.0**-50), np.float32(2.0**40)


@jax.custom_vjp
def by_vjp(x, w):
    return x @ w


by_vjp.defvjp(lambda x, w: (x @ w, (x, w)), lambda saved, g: (g @ saved[1].T, saved[0].T @ g))
by_jvp = jax.custom_jvp(jnp.dot)
by_jvp.defjvps(lambda t, _, x, w: t @ w, lambda t, _, x, w: x @ t)


def under(recipe):
    return lambda x, w: lp.quantization_aware(lambda w, x: x @ w, recipe)(w, x)


LAYERS = {
    "dot": jnp.dot,
    "convolution": lambda x, w: lax.conv(x[..., None], w[..., None], (1,), "VALID")[..., 0],
    "ragged": lambda x, w: lax.ragged_dot(x, jnp.stack([w, -w]), np.int32([5, 11])),
    "packed": lambda x, w: (x @ w) @ PACKED,
    "custom_vjp": by_vjp,
    "custom_jvp": by_jvp,
    "mapped rule": jax.vmap(by_jvp, (0, None)),
    "loop": lambda x, w: lax.scan(jax.checkpoint(lambda x, w: (x @ w, None)), x, w[None])[0],
    "weights": under(lp.Recipe("mxfp4")),
    "recipe": under("mxfp8"),
    "only gradients": under(lp.Recipe(gradients="mxfp8")),
}


def loss_of(layer):
    return lambda w, x, size: jnp.sin(layer(jnp.tanh(layer(x, w)), w)).sum() * size


def half(fn, **options):
    return lp.autocast(fn, "float16", **options)


WAYS = {
    "outside": lambda loss: jax.grad(half(loss), (0, 1)),
    "inside": lambda loss: half(jax.grad(loss, (0, 1))),
    "activations": lambda loss: jax.grad(half(loss, activations=True), (0, 1)),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.sampled(2)
def test_the_size_changes_no_bit(name, way):
    loss = loss_of(LAYERS[name])
    grad = jax.jit(WAYS[way](loss))
    one, right = grad(W, X, np.float32(1)), jax.jit(jax.grad(loss, (0, 1)))(W, X, 1)
    # A quantizer turns a small difference in its input into a whole step.
    assert_close(one, right, 0.1 if name in ("recipe", "only gradients") else 5e-3)
    for size in (TINY, HUGE, np.float32(0)):
        for got, want in zip(grad(W, X, size), one, strict=True):
            np.testing.assert_array_equal(got, want * size)
    assert not np.isfinite(grad(W, X, np.float32(np.inf))[0]).any()


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", ["dot", "convolution", "packed", "loop"])
@pytest.mark.sampled(1)
def test_each_member_of_a_batch_has_its_own_scale(name, way):
    grad = jax.vmap(WAYS[way](loss_of(LAYERS[name])), (None, None, 0))
    sizes = np.float32([[1, TINY], [HUGE, 1]])
    got = np.asarray(jax.jit(jax.vmap(grad, (None, None, 1)))(W, X, sizes)[0])
    assert got[0, 0].any()
    np.testing.assert_array_equal(got, got[:1, :1] * sizes.T[..., None, None])


def penalty(loss):
    return jax.grad(lambda w, x, size: jnp.square(jax.grad(loss, 1)(w, x, 1.0)).sum() * size)


def each_examples_penalty(loss):
    each = jax.vmap(jax.grad(lambda w, x: loss(w, x, 1.0)), (None, 0))
    return jax.grad(lambda w, x, size: jnp.square(each(w, jnp.stack([x, -x]))).sum() * size)


def curvature(loss):
    return lambda w, x, size: jax.jvp(lambda w: jax.grad(loss)(w, x, 1.0), (w,), (w * size,))[1]


@pytest.mark.parametrize("second", [penalty, each_examples_penalty, curvature])
@pytest.mark.parametrize("name", ["dot", "packed", "loop", "weights"])
@pytest.mark.sampled(1)
def test_second_derivatives(name, second):
    loss = loss_of(LAYERS[name])
    got, right = (jax.jit(second(fn))(W, X, TINY) / TINY for fn in (half(loss), loss))
    assert_close(got, right, 1e-2)


def test_a_second_derivative_through_narrow_activations_is_warned_of():
    with pytest.warns(lp.JaxlowpWarning, match="second derivative"):
        jax.eval_shape(penalty(half(loss_of(jnp.dot), activations=True)), W, X, 1.0)


def test_an_infinity_spoils_only_its_own_row():
    g = np.full((16, 32), TINY)
    g[0, 0] = np.inf
    (got,) = jax.vjp(lambda x: half(jnp.dot)(x, W), X)[1](g)
    assert not np.isfinite(got[0]).any()
    assert_close(got[1:] / TINY, np.ones((15, 32)) @ W.T, 1e-3)


def test_without_scales_small_gradients_vanish():
    assert not jax.grad(half(loss_of(jnp.dot), scale_gradients=False))(W, X, TINY).any()


@pytest.mark.slow
def test_packed_weights_around_a_scaled_gradient():
    grad = half(jax.grad(loss_of(jnp.dot), 1))
    got = jax.jit(lp.quantized(grad))(PACKED, X, TINY)
    assert_close(got / TINY, jax.jit(grad)(lp.dequantize(PACKED), X, 1.0), 2e-3)


@pytest.mark.slow
def test_audit_and_simulate_see_no_scale():
    grad = jax.grad(half(loss_of(jnp.dot)))
    report = lp.audit(grad)(W, X, 1.0)
    assert report.loss_scale > 100
    assert_close(jax.jit(lp.simulate(grad, "float16"))(W, X, 1.0), grad(W, X, 1.0), 5e-3)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Auto", "Explicit", "by hand"])
def test_on_a_mesh(make_mesh, kind):
    loss = loss_of(jnp.dot)

    def by_hand(w, x, size):
        return lax.psum(loss(w, x, size), "d")

    want = jax.grad(loss)(W, X, 1.0)
    with jax.set_mesh(make_mesh("Auto" if kind == "by hand" else kind)):
        specs = {"in_specs": (jax.P(), jax.P("d"), jax.P()), "out_specs": jax.P()}
        fn = jax.shard_map(by_hand, **specs) if kind == "by hand" else loss
        args = jax.device_put(W, jax.P()), jax.device_put(X, jax.P("d")), TINY
        compiled = jax.jit(jax.grad(half(fn))).lower(*args).compile()
        got = np.asarray(compiled(*args))
    assert_close(got / TINY, want, 5e-3)
    maxima = re.findall(r"s32\[\][^=]* all-reduce", compiled.as_text())
    assert len(maxima) == (0 if kind == "by hand" else 2)


@pytest.mark.slow
def test_keras_fit(standard_promotion, monkeypatch, tmp_path):
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    keras = pytest.importorskip("keras")

    def moved(wrap):
        keras.utils.set_random_seed(0)
        layers = (
            keras.layers.Dense(32),
            keras.layers.BatchNormalization(),
            keras.layers.Dropout(0.1),
        )
        model = keras.Sequential([keras.Input((32,)), *layers, keras.layers.Dense(32)])
        start = model.get_weights()
        model.compile(keras.optimizers.SGD(1e9), "mse", loss_weights=1e-9)
        model.compute_loss_and_updates = wrap(model.compute_loss_and_updates)
        model.fit(np.asarray(X), np.asarray(X @ W), batch_size=8, verbose=0, shuffle=False)
        return np.concatenate(
            [(a - b).ravel() for a, b in zip(model.get_weights(), start, strict=True)]
        )

    got, right = moved(half), moved(lambda fn: fn)
    assert_close(got, right, 5e-3)
    assert (got != right).any()
