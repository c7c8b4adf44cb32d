import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxlowp as lp

from helpers import assert_trees_equal, normal, sqnr

pytestmark = pytest.mark.filterwarnings("error:Rounded to nearest")
# Whole numbers make every Gram matrix exact, so results can be compared bit for bit.
X = np.round(normal(2, 48, 8) @ normal(2, 8, 32, seed=1))
W = normal(32, 32, seed=2)


def by_gptq(w, x, axis):
    return lp.gptq(w, x.T @ x, "mxfp4", axis=axis)


def calibrate(fn, w, batches=(X[0],), rules="mxfp4"):
    return lp.quantize_calibrated(fn, {"w": w}, batches, rules)["w"]


@jax.custom_vjp
def custom_product(x, w):
    return x @ w


custom_product.defvjp(lambda x, w: (x @ w, None), lambda _, g: (g, None))


@jax.custom_jvp
def custom_transpose(w):
    return w.T


custom_transpose.defjvps(lambda t, *_: t.T)


@pytest.mark.parametrize(
    ("fn", "axis"),
    [
        (lambda w, x: jax.jit(jax.checkpoint(jnp.matmul))(x, w), 0),
        (lambda w, x: custom_product(x, custom_transpose(w)), 1),
        (lambda w, x: w.astype(jnp.bfloat16) @ x.astype(jnp.bfloat16).T, 1),
        (lambda w, x: jnp.einsum("bti,ihd->bthd", x.reshape(4, 12, 32), w.reshape(32, 4, 8)), 0),
        (lambda w, x: jnp.einsum("thd,hdo->to", x.reshape(48, 4, 8), w.reshape(4, 8, 32)), 0),
        (lambda w, x: [x @ part for part in jnp.split(w, 2, axis=1)], 0),
        (lambda w, x: (w[jnp.arange(3)], x[:5] @ w.T, x[5:] @ w.T), 1),
        (lambda w, x: jax.lax.map(lambda part: part @ w, x.reshape(3, 16, 32)), 0),
    ],
    ids=["remat", "custom", "left", "heads out", "heads in", "split", "shared", "scan constant"],
)
def test_it_finds_the_gram_matrix_and_the_axis(fn, axis):
    assert_trees_equal(calibrate(lambda p, x: fn(p["w"], x), W), by_gptq(W, X[0], axis))


def test_batches_of_any_shape_add_up():
    batches = ({"x": x} for x in (X[0, :7], X[0, 7:14], X[0, 14:]))
    assert_trees_equal(calibrate(lambda p, b: b["x"] @ p["w"], W, batches), by_gptq(W, X[0], 0))


@pytest.mark.parametrize(
    "fn",
    [
        lambda w, x: jax.lax.scan(lambda _, wx: (None, wx[1] @ wx[0]), None, (w, x), reverse=True),
        lambda w, x: jax.lax.fori_loop(0, 2, lambda i, y: y + x[i] @ w[i], x[0]),
        lambda w, x: [x[i] @ w[i] for i in range(2)],
        lambda w, x: jax.vmap(jnp.matmul)(x, w),
    ],
    ids=["scan", "fori_loop", "unrolled", "vmap"],
)
def test_each_stacked_layer_gets_its_own_gram_matrix(fn):
    w = np.stack([W, W.T])
    want = jax.tree.map(lambda *x: jnp.stack(x), *(by_gptq(w[i], X[i], 0) for i in range(2)))
    assert_trees_equal(calibrate(lambda p, x: fn(p["w"], x), w, [X]), want)


def test_later_layers_make_up_for_earlier_ones():
    def fn(p, x):
        return jax.lax.scan(lambda x, w: (x @ w, None), x, p["w"])[0]

    x, w = normal(256, 32), normal(4, 32, 32, seed=1) * np.linspace(0.1, 1, 32, dtype="f4")
    inputs = [fn({"w": w[:i]}, x) for i in range(4)]
    apart = np.stack([by_gptq(w[i], inputs[i], 0) for i in range(4)])
    together = lp.dequantize(calibrate(fn, w, [x]))
    assert (
        sqnr(fn({"w": w}, x), fn({"w": together}, x))
        > sqnr(fn({"w": w}, x), fn({"w": apart}, x)) + 1
    )


@pytest.mark.parametrize(
    ("fn", "rules"),
    [
        (lambda p, x: x @ jnp.tanh(p["w"]), "mxfp4"),
        (lambda p, x: jax.lax.cond(x[0, 0] > 0, jnp.matmul, jnp.matmul, x, p["w"]), "mxfp4"),
        (lambda p, x: x[:, :16] @ p["w"].reshape(16, 64), "mxfp4"),
        (lambda p, x: x @ p["w"], {"w": ("mxfp4", -1)}),
        (lambda p, x: x @ p["w"], "fp8_block"),
    ],
)
def test_a_leaf_that_cannot_be_followed_is_rounded_to_nearest(fn, rules):
    with pytest.warns(UserWarning, match="Rounded to nearest: w"):
        assert_trees_equal(calibrate(fn, W, rules=rules), lp.quantize_tree({"w": W}, rules)["w"])


@pytest.mark.usefixtures("standard_promotion")
@pytest.mark.parametrize("library", ["nnx", "equinox"])
def test_stock_models(library):
    if library == "nnx":
        rngs = nnx.Rngs(0)
        layers = nnx.Linear(32, 32, rngs=rngs), nnx.relu, nnx.Linear(32, 32, rngs=rngs)
        graph, params = nnx.split(nnx.Sequential(*layers))
    else:
        params = eqx.nn.MLP(32, 32, 32, 1, key=jax.random.key(0))

    def fn(params, x):
        return nnx.merge(graph, params)(x) if library == "nnx" else jax.vmap(params)(x)

    trees = lp.quantize_calibrated(fn, params, [X[0]], "mxfp4"), lp.quantize_tree(params, "mxfp4")
    calibrated, nearest = (sqnr(fn(params, X[0]), fn(lp.dequantize_tree(t), X[0])) for t in trees)
    assert calibrated > nearest + 4


def test_no_batches():
    with pytest.raises(ValueError, match="batches is empty"):
        calibrate(None, W, [])
