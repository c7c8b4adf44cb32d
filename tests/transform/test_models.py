import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxlowp as lp

from helpers import assert_close, normal, round_trip

X, W, IDS = normal(32, 64), normal(64, 64, seed=1), np.int32([2, 0])
NUMBERS = (((1,), (0,)), ((), ()))


def convolve(layout):
    numbers = "NHWC", layout, "NHWC"

    def fn(w, x):
        groups = 64 // w.shape[layout.index("I")]
        image = x.reshape(2, 4, 4, 64)
        return lax.conv_general_dilated(image, w, (1, 1), "SAME", None, None, numbers, groups)

    return fn


@pytest.mark.parametrize(
    ("fn", "shape", "axis"),
    [
        (lambda w, x: jnp.einsum("bd,hdk->bhk", x, w), (2, 64, 8), -2),
        (lambda w, x: jnp.einsum("bhk,hkd->bd", x.reshape(32, 2, 32), w), (2, 32, 8), -2),
        (lambda w, x: x @ w.reshape(64, 8), (2, 32, 8), -2),
        (lambda w, x: x @ w.reshape(16, 64).T, (2, 8, 64), -1),
        (lambda w, x: x @ w[:, 0], (64, 1, 8), -3),
        (lambda w, x: lax.map(lambda w: w.T @ x.T, w), (3, 64, 8), -2),
        (lambda w, x: w[IDS], (8, 64), -1),
        (lambda w, x: w[:, IDS], (64, 8), -2),
        (lambda w, x: w[x.argmax()], (8, 64), -1),
        (lambda w, x: (w[IDS], x @ w), (64, 64), -2),
        (convolve("HWIO"), (3, 3, 64, 8), -2),
        (convolve("OIHW"), (8, 64, 3, 3), -3),
        (convolve("HWIO"), (3, 3, 1, 64), -3),
        (convolve("HWIO"), (1, 1, 1, 64), None),
        (lambda w, x: lax.fori_loop(0, 3, lambda i, x: x + w[i][None], x), (3, 64), None),
        (lambda w, x: lax.map(lambda w: jnp.einsum("bd,d->bd", x, w), w), (3, 64), None),
        (lambda w, x: x + w[:32], (64, 64), None),
        (lambda w, x: x, (64, 64), None),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_axis_follows_the_use(fn, shape, axis):
    w, x = jax.ShapeDtypeStruct(shape, np.float32), jax.ShapeDtypeStruct(X.shape, np.float32)
    got = jax.eval_shape(lambda w: lp.quantize_model(fn, w, x, "mxfp4"), w)
    assert getattr(got, "axis", None) == axis


@pytest.mark.slow
def test_rules_and_options():
    def fn(p, x):
        return [jnp.dot(x, w) for w in p.values()]

    params = dict.fromkeys("abc", W) | {"d": lp.quantize(W, "nf4")}
    rules, key = {"a": None, "b": ("int8", -1), ".*": "mxfp4"}, jax.random.key(1)
    got = lp.quantize_model(fn, params, X, rules, rounding="stochastic", key=key)
    want = lp.quantize_tree(params, rules, axis=0, rounding="stochastic", key=key)
    assert got["a"] is W
    assert got["d"] is params["d"]
    for name in "bc":
        np.testing.assert_array_equal(got[name].data, want[name].data)


def test_explain_prints_each_leaf():
    def fn(p, x):
        return x @ p["w"] + p["w"].mean() + p["[table]"][IDS].sum()

    text = str(lp.explain(fn, {"w": lp.quantize(W, "mxfp4", axis=0), "[table]": W, "b": X[0]}, X))
    title, _, _, table, w = (" ".join(line.split()) for line in text.splitlines())
    assert title == "2 leaves, 1 of them decoded"
    assert table == "[table] [64, 64] float32 32.00 lookup"
    assert w.startswith("w [64, 64] mxfp4 -2 4.25 product float32 @ mxfp4 in float32 [64, 64] for")


def gradients(fn, w=W):
    return jax.jit(jax.value_and_grad(lambda w, x: jnp.sin(fn(w, x) / 8).sum(), (0, 1)))(w, X)


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.sampled(1)
def test_gradients_pass_straight_through(side):
    def fn(w, x):
        return x @ w if side == "right" else (w.T @ x.T).T

    def by_hand(w, x):
        return lp.fake_quantize(x, "mxfp8") @ lp.fake_quantize(w, "mxfp4", axis=0)

    aware = lp.quantization_aware(fn, lp.Recipe("mxfp4", "mxfp8"))
    assert_close(gradients(aware), gradients(by_hand))
    assert_close(jax.jvp(aware, (W, X), (W.T, -X)), jax.jvp(by_hand, (W, X), (W.T, -X)))
    assert_close(jax.vmap(aware, (None, 0))(W, X), by_hand(W, X))


def convolve_channels_first(w, x):
    return lax.conv_general_dilated(x, w, (1,), "VALID", dimension_numbers=("NCW", "WIO", "CWN"))


def route(w, x):
    return lax.ragged_dot(x, w, np.int32([2, 4]))


@pytest.mark.parametrize(
    ("fn", "shape", "features"),
    [(convolve_channels_first, (3, 32, 4), 0), (route, (6, 32), 1)],
    ids=["convolution", "ragged"],
)
@pytest.mark.slow
def test_other_products_quantize_inputs_and_gradients_along_their_features(fn, shape, features):
    def passes(fn, w, x, g):
        y, pull_back = jax.vjp(fn, w, x)
        return y, *pull_back(g)

    w, x = normal(2, 32, 32), normal(*shape, seed=1)
    g = normal(*jax.eval_shape(fn, w, x).shape, seed=2)
    aware = lp.quantization_aware(fn, lp.Recipe("mxfp8", "mxfp4", "mxfp4"))
    operands = round_trip(w, "mxfp8", axis=1), round_trip(x, "mxfp4", axis=1)
    want = passes(fn, *operands, round_trip(g, "mxfp4", axis=features))
    assert_close(jax.jit(passes, static_argnums=0)(aware, w, x, g), want, 1e-6)


@pytest.mark.parametrize("preset", ["mxfp8", "nvfp4"])
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Activations in nvfp4")
def test_a_preset_is_that_of_quantized_dot_general(preset):
    aware, dot = lp.quantization_aware(lambda w, x: x @ w, preset), lp.quantized_dot_general(preset)
    assert_close(gradients(aware), gradients(lambda w, x: dot(x, w, NUMBERS)))


def test_rules_choose_the_weights():
    def fn(p, x, *, scale):
        return (x @ p["a"] @ p["b"] @ p["c"] + p["b"][:1]) * scale

    rules = {"a": None, "b": lp.Recipe("mxfp4"), "c": lp.Recipe(activations="int8")}
    b = lp.fake_quantize(W, "mxfp4", axis=0)
    want = 2 * (lp.fake_quantize(X @ W @ b, "int8") @ W + b[:1])
    assert_close(lp.quantization_aware(fn, rules)(dict.fromkeys("abc", W), X, scale=2), want, 1e-3)
    with pytest.raises(ValueError, match="Rule 'a': Unknown preset 'int4'"):
        lp.quantization_aware(fn, {"a": "int4"})
    with pytest.warns(UserWarning, match="'z' matches nothing"):
        lp.quantization_aware(fn, {"z": "mxfp8", "a": "mxfp8"})(dict.fromkeys("abc", W), X, scale=2)
