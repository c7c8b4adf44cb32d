import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxlowp as lp
from jaxlowp.calibration import weights
from jaxlowp.calibration.model import Calibrator, Sample

from helpers import assert_trees_equal, at_one_address, normal, sqnr

pytestmark = pytest.mark.filterwarnings("ignore:.*a table that is also")
# Whole numbers make every Gram matrix exact, so results can be compared bit for bit.
X = np.round(normal(2, 48, 8) @ normal(2, 8, 32, seed=1))
W = normal(32, 32, seed=2)


def by_gptq(w, x, axis):
    return lp.gptq(w, x.T @ x, "mxfp4", axis=axis, samples=len(x))


def calibrate(fn, w, batches=(X[0],), rules="mxfp4"):
    return lp.quantize_calibrated(fn, {"w": w}, batches, rules)["w"]


@jax.custom_vjp
def custom_product(x, w):
    return x @ w


custom_product.defvjp(lambda x, w: (x @ w, None), lambda _, g: (g, None))


@pytest.mark.parametrize(
    ("fn", "axis"),
    [
        (lambda w, x: jax.jit(jax.checkpoint(jnp.matmul))(x, w), 0),
        (lambda w, x: custom_product(x, w.T), 1),
        (lambda w, x: w.astype(jnp.bfloat16) @ x.astype(jnp.bfloat16).T, 1),
        (lambda w, x: jnp.einsum("bti,ihd->bthd", x.reshape(4, 12, 32), w.reshape(32, 4, 8)), 0),
        (lambda w, x: jnp.einsum("thd,hdo->to", x.reshape(48, 4, 8), w.reshape(4, 8, 32)), 0),
        (lambda w, x: [x @ part for part in jnp.split(w, 2, axis=1)], 0),
        (lambda w, x: (w[jnp.arange(3)], x[:5] @ w.T, x[5:] @ w.T), 1),
        (lambda w, x: jax.lax.map(lambda part: part @ w, x.reshape(3, 16, 32)), 0),
    ],
    ids=["remat", "custom", "left", "heads out", "heads in", "split", "shared", "scan constant"],
)
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*a table that is also")
def test_it_finds_the_gram_matrix_and_the_axis(fn, axis):
    got = calibrate(lambda p, x: fn(p["w"], x), W, rules={"w": "mxfp4"})
    assert_trees_equal(got, by_gptq(W, X[0], axis))


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.slow
def test_joined_and_scaled_weights_are_followed(axis):
    def fn(p, x):
        return jnp.concatenate([x, 2 * x][: 2 - axis], 1) @ (2 * jnp.concatenate(p, axis))

    got = lp.quantize_calibrated(fn, [W, W.T], [X[0]], "mxfp4")
    assert_trees_equal(got[0], by_gptq(W, X[0], 0))
    assert sqnr(X[0] @ W.T, X[0] @ got[1]) > sqnr(X[0] @ W.T, X[0] @ by_gptq(W.T, X[0], 0)) - 3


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
@pytest.mark.sampled(1)
def test_each_stacked_layer_gets_its_own_gram_matrix(fn):
    w = np.stack([W, W.T])
    want = jax.tree.map(lambda *x: jnp.stack(x), *(by_gptq(w[i], X[i], 0) for i in range(2)))
    assert_trees_equal(calibrate(lambda p, x: fn(p["w"], x), w, [X]), want)


@pytest.mark.slow
def test_a_reversed_scan_stacks_its_results_in_the_order_of_its_inputs():
    def fn(p, x):
        _, (y, x) = jax.lax.scan(lambda _, x: (None, (x @ p["a"], -x)), None, x, reverse=True)
        return y, x[0] @ p["b"]

    got = lp.quantize_calibrated(fn, {"a": W, "b": W}, [X], "mxfp4")
    assert_trees_equal(got["b"], by_gptq(W, X[0], 0))


@pytest.mark.slow
def test_the_peak_of_an_input_is_its_largest_magnitude_in_any_batch():
    """NVFP4's activation scale is made from it."""
    batches = [Sample(x, x) for x in (X[0], -abs(3 * X[1]), X[1])]
    result = Calibrator(lambda p, x: x @ p["w"], False)({"w": W}, batches, "mxfp4")
    assert result.peaks == {"w": 3 * abs(X[1]).max()}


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
        (lambda p, x: jax.lax.cond(x[0, 0] > 0, jnp.matmul, jnp.matmul, x, p["w"]), "mxfp4"),
        (lambda p, x: x[:, :16] @ p["w"].reshape(16, 64), "mxfp4"),
        (lambda p, x: x @ p["w"], {"w": ("mxfp4", -1)}),
        (lambda p, x: x @ p["w"], "fp8_block"),
    ],
)
def test_a_leaf_that_cannot_be_followed_is_rounded_to_nearest(fn, rules):
    with pytest.warns(UserWarning, match="Rounded to nearest: w"):
        got = calibrate(fn, W, rules=rules)
    assert_trees_equal(got, lp.quantize_model(fn, {"w": W}, normal(4, len(W)), rules)["w"])


def test_a_leaf_that_reaches_no_product_stays_float():
    with pytest.warns(UserWarning, match="changed nothing. These stay float: w .stopped by tanh"):
        assert_trees_equal(calibrate(lambda p, x: x @ jnp.tanh(p["w"]), W, rules="mxfp4"), W)


@pytest.mark.usefixtures("standard_promotion")
@pytest.mark.parametrize("library", ["nnx", "equinox"])
@pytest.mark.slow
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


def gain(fn, w, x, fresh, scheme="mxfp4", **options):
    """How many decibels calibration is ahead of rounding to nearest, on fresh inputs."""
    q = lp.quantize_calibrated(fn, w, [x], scheme, **options)
    forms = q, lp.quantize(w, scheme, axis=q.axis)
    ours, nearest = (sqnr(fn(w, fresh), fn(lp.dequantize(v), fresh)) for v in forms)
    return ours - nearest


@pytest.mark.parametrize("rank", [0, 4, 64])
@pytest.mark.parametrize("rows", [1, 8, 32, 128])
@pytest.mark.slow
def test_few_samples_do_no_harm(rows, rank):
    mix = normal(rank, 128, seed=3) / max(rank, 1) ** 0.5
    x, fresh = (normal(n, 128, seed=n) + normal(n, rank, seed=n + 1) @ mix for n in (rows, 999))
    assert gain(lambda w, x: x @ w, normal(128, 64, seed=5), x, fresh, "nvfp4") > -0.1


@pytest.mark.parametrize("bad", [np.nan, np.inf, 1e30])
def test_spoiled_rows_are_left_out_and_named(bad):
    x = np.concatenate([X[0], X[1, :2]])
    x[-2:, 3] = bad
    with pytest.warns(UserWarning, match="NaN, infinity or overflow .* of w"):
        assert_trees_equal(calibrate(lambda p, x: x @ p["w"], W, [x]), by_gptq(W, X[0], 0))


@pytest.mark.parametrize(
    "fn",
    [
        lambda w, x: x @ w,
        lambda w, x: x.reshape(-1, 32) @ w,
        lambda w, x: jax.vmap(jax.vmap(lambda v: w.T @ v))(x),
    ],
    ids=["plain", "flattened", "vmap"],
)
def test_padding_does_not_count(fn):
    mask = np.arange(48) < np.array([[40], [11]])
    x = np.where(mask[..., None], X, np.nan)
    assert_trees_equal(
        lp.quantize_calibrated(fn, W, [x], "mxfp4", masks=[mask]), by_gptq(W, X[mask], 0)
    )


def test_masks_that_do_not_fit():
    with pytest.warns(UserWarning, match="masks do not fit"):
        lp.quantize_calibrated(lambda w, x: x @ w, W, [X], "mxfp4", masks=[np.ones((2, 7))])
    with pytest.raises(ValueError, match="2 batches, but 1 masks"):
        lp.quantize_calibrated(None, W, X, "mxfp4", masks=[np.ones(48)])


@pytest.mark.parametrize(
    ("layout", "shape", "options", "axis"),
    [
        (("NWC", "WIO", "NWC"), (3, 32, 8), {"rhs_dilation": (2,)}, -2),
        (("NWC", "OIW", "NCW"), (8, 32, 2), {"lhs_dilation": (2,)}, -2),
        (("NWC", "WOI", "NWC"), (3, 8, 16), {"feature_group_count": 2}, -1),
    ],
)
@pytest.mark.slow
def test_convolutions(layout, shape, options, axis):
    def fn(w, x):
        return jax.lax.conv_general_dilated(
            x, w, (3,), [(1, 2)], dimension_numbers=layout, **options
        )

    x, fresh = (normal(4, 300, 4, seed=seed) @ normal(4, 32) for seed in (1, 2))
    assert lp.quantize_calibrated(fn, normal(*shape), [x], "mxfp4").axis == axis
    assert gain(fn, normal(*shape), x, fresh) > 5


def test_each_routed_expert_learns_from_its_own_rows():
    w, rows = np.stack([W, W.T, -W]), np.concatenate([X[0], X[1, :9], X[1, 9:12]])
    with pytest.warns(UserWarning, match="for want of any input: w"):
        q = calibrate(lambda p, x: jax.lax.ragged_dot(x, p["w"], np.int32([48, 0, 9])), w, [rows])
    want = by_gptq(w[0], X[0], 0), lp.quantize(w[1], "mxfp4", axis=0), by_gptq(w[2], X[1, :9], 0)
    np.testing.assert_array_equal(lp.dequantize(q), np.stack(want))


@pytest.mark.slow
def test_siblings_can_share_a_tensor_scale():
    def fn(p, x):
        return x @ p["q_proj"], x @ p["k_proj"]

    params = {"q_proj": W, "k_proj": W / 3}
    tree = lp.quantize_calibrated(fn, params, [X[0]], "nvfp4", share_tensor_scales=True)
    assert tree["k_proj"].tensor_scale == lp.quantize(W, "nvfp4", axis=0).tensor_scale
    assert sqnr(X[0] @ W / 3, X[0] @ tree["k_proj"]) > 25


@pytest.mark.slow
def test_a_weight_is_not_taken_for_an_earlier_one_at_its_address():
    """As a CPU's large products do before JAX 0.8.2."""
    x, drift = normal(512, 512), normal(512, 512, seed=1)
    for w in at_one_address(normal(512, 512, seed=2), normal(512, 512, seed=3)):
        moved = weights._target(w, np.eye(512, dtype="f4"), drift, np.float32(1))
        np.testing.assert_allclose(moved, w + drift @ w / 2.02, atol=1e-3)

    calibrate = Calibrator(
        lambda p, x: x @ p["a"] @ p["b"], share_tensor_scales=False, returns_next_batch=True
    )
    for w in at_one_address(normal(512, 512, seed=2), normal(512, 512, seed=3)):
        params = {"a": jax.device_put(w), "b": W.repeat(16, 0)}
        (out,) = calibrate(params, [Sample(x, x)], {"b": "int8"}).outputs
        assert sqnr(x @ w @ params["b"], out.exact) > 80
