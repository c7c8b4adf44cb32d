import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxlowp as lp

from helpers import ASYMMETRIC, assert_close, normal

X, W, STACK, IDS = (
    normal(4, 64),
    normal(64, 64, seed=1),
    normal(3, 64, 64, seed=2),
    np.int32([2, 0]),
)


def decodes(fn, *args):
    return [text for row in lp.explain(fn, *args).rows for text in row["decodes"]]


def check(fn, q, *args):
    assert_close(jax.jit(lp.quantized(fn))(q, *args), jax.jit(fn)(lp.dequantize_tree(q), *args))


def carried(w, x):
    def step(_, carry):
        return jnp.tanh(carry[0] @ carry[1]), jax.jit(lambda w: w)(carry[1])

    x, w = lax.fori_loop(0, (x[0, 0] > -9).astype(int) + 1, step, (x, w))
    return x @ w


def stopping_apart(w, x):
    return jax.vmap(lambda v: lax.while_loop(lambda v: v @ v < 1e4, lambda v: v @ w, v))(
        x * jnp.array([[1e-3], [1e3], [1], [0.1]])
    )


MATRIX = {
    "left": lambda w, x: w.T @ x.T,
    "cast": lambda w, x: x @ w.astype(jnp.bfloat16).astype(jnp.float32),
    "heads in": lambda w, x: jnp.einsum("bd,dhk->hbk", x, w.reshape(64, 4, 16)),
    "heads out": lambda w, x: jnp.einsum("bkh,hkd->bd", x.reshape(4, 16, 4), w.reshape(4, 16, 64)),
    "split": lambda w, x: [x @ part for part in jnp.split(w, [5, 40], axis=1)],
    "rows": lambda w, x: x[:, :40] @ w[16:56],
    "strided": lambda w, x: x @ lax.slice(w, (0, 1), (64, 64), (1, 3)),
    "broadcast": lambda w, x: x.reshape(2, 2, 64) @ jnp.broadcast_to(w, (2, 64, 64)),
    "joined": lambda w, x: x @ jnp.concatenate([w[:, 8:], w[:, :8], w], 1),
    "joined rows": lambda w, x: x @ jnp.concatenate([w[32:], w[:32]]),
    "scaled": lambda w, x: (x @ (-w * x[0, 0] / 3), (2 * w)[IDS]),
    "both": lambda w, x: w.T @ w,
    "lookups": lambda w, x: (w[IDS], jnp.take(w, IDS, 1), w[x.argmax() % 64]),
    "cond": lambda w, x: lax.cond(x[0, 0] > 0, lambda: x @ w, lambda: x @ w.T),
    "platform": lambda w, x: lax.platform_dependent(x, tpu=lambda x: -x, default=lambda x: x @ w),
    "carried": carried,
    "vmapped while": stopping_apart,
    "barrier": lambda w, x: jnp.matmul(*lax.optimization_barrier((x, w))),
    "inner gradient": lambda w, x: jax.grad(jax.checkpoint(lambda x: jnp.sin(x @ w / 8).sum()))(x),
}
STACKED = {
    "scan": lambda w, x: lax.scan(lambda x, w: (x @ w / 8, x), x, w, reverse=True),
    "index": lambda w, x: lax.fori_loop(0, 3, lambda i, x: x @ w[i] / 8, x),
    "unstack": lambda w, x: [x @ layer for layer in w],
    "gathered": lambda w, x: jnp.einsum("bd,bdf->bf", x[:2], jnp.take(w, IDS, 0)),
    "stacked": lambda w, x: lax.map(lambda w: x @ w, 2 * jnp.stack([w[2], w[0]])),
    "scanned out": lambda w, x: x @ lax.map(lambda w: w.T, w)[1],
}


@pytest.mark.parametrize("scheme", ["mxfp4", pytest.param("nvfp4", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", [*MATRIX, *STACKED])
@pytest.mark.sampled(8)
def test_a_weight_stays_packed(name, scheme):
    fn, w = (MATRIX[name], W) if name in MATRIX else (STACKED[name], STACK)
    q = lp.quantize(w, scheme, axis=-2)
    check(fn, q, X)
    assert not decodes(fn, q, X)


@pytest.mark.parametrize(
    "cast",
    [
        lambda w: w.astype(jnp.bfloat16).astype(jnp.float32),
        lambda w: w.astype(jnp.bfloat16).astype(jnp.float16).astype(jnp.float32),
        lambda w: (w * 1.1).astype(jnp.bfloat16).astype(jnp.float32),
    ],
)
def test_a_cast_and_back_rounds_the_weight(cast):
    q = lp.quantize(W, "int8", axis=0)
    want = X @ np.asarray(cast(jnp.asarray(np.asarray(q))))
    assert_close(lp.quantized(lambda w, x: x @ cast(w))(q, X), want)


def test_weights_in_two_schemes_are_decoded_to_be_joined():
    def fn(ws, x):
        return x @ jnp.concatenate(ws, 1)

    qs = [lp.quantize(W, scheme, axis=0) for scheme in ("int8", "mxfp4")]
    check(fn, qs, X)
    assert all("for concatenate" in text for text in decodes(fn, qs, X)[:2] or [""])


@pytest.mark.parametrize("scheme", ["int8", "fp8_block", ASYMMETRIC], ids=str)
@pytest.mark.sampled(1)
def test_other_kinds_of_scheme(scheme):
    def fn(w, x):
        names = "left", "heads out", "rows", "lookups", "joined", "joined rows"
        return [MATRIX[name](w[1], x) for name in names]

    check(fn, lp.quantize(STACK, scheme, axis=-2), X)


@pytest.mark.parametrize(
    ("fn", "cause"),
    [
        (lambda w, x: x @ jnp.tanh(w), "tanh"),
        (lambda w, x: x[:, :8] @ w[3:11], "slice"),
        (lambda w, x: x @ w.astype(jnp.float8_e5m2).astype(jnp.float32), "convert_element_type"),
        (lambda w, x: x @ lax.reduce_precision(w, 5, 0), "reduce_precision"),
        (lambda w, x: lax.scan(lambda _, row: (None, x @ row), None, w)[1], "scan"),
        (lambda w, x: lax.fori_loop(0, 2, lambda _, w: w.T, w) @ x.T, "scan"),
        (lambda w, x: w[IDS, IDS], "gather"),
        (lambda w, x: w.T, "a result"),
    ],
)
@pytest.mark.filterwarnings("ignore:These are decoded whole")
@pytest.mark.sampled(2)
def test_other_uses_decode_and_are_listed(fn, cause):
    q = lp.quantize(W, "nvfp4", axis=0)
    check(fn, q, X)
    (text,) = decodes(fn, q, X)
    assert text.startswith(f"[64, 64] for {cause}")
    assert "test_quantized.py" in text or cause == "a result"


@pytest.mark.parametrize("options", [{}, {"fill_value": 2.0}, {"mode": "clip"}], ids=str)
@pytest.mark.parametrize("w", [W, STACK], ids=["rows", "matrices"])
@pytest.mark.sampled(1)
def test_ids_out_of_range(w, options):
    fn, q = functools.partial(jnp.take, axis=0, **options), lp.quantize(w, "mxfp4")
    ids = np.int32([[1, -1], [70, -70]])
    np.testing.assert_array_equal(jax.jit(lp.quantized(fn))(q, ids), fn(np.asarray(q), ids))


def test_unsigned_ids_do_not_wrap():
    def fn(w, i):
        return jnp.take(w, i[None], 0, mode="clip"), lax.dynamic_index_in_dim(w, i)

    check(fn, lp.quantize(W, "mxfp4"), np.uint32(2**31 + 5))


@pytest.mark.parametrize("sizes", [[3, 0, 8], [0, 0, 11], [1, 2, 3], [0, 0, 0], [9, 9, 9]], ids=str)
@pytest.mark.slow
def test_routed_experts_and_their_gradient(sizes):
    def fn(w, x, sizes):
        y, pull_back = jax.vjp(lambda x: lax.ragged_dot(x, w, sizes), x)
        return y, pull_back(jnp.cos(y / 8))

    q, x, sizes = lp.quantize(STACK, "mxfp4", axis=1), normal(11, 64), np.int32(sizes)
    check(fn, q, x, sizes)

    def loss(ragged_dot, w):
        return jax.jit(jax.grad(lambda x, s: jnp.sin(ragged_dot(x, w, s) / 8).sum()))(x, sizes)

    assert_close(loss(lp.quantized(lax.ragged_dot), q), loss(lax.ragged_dot, np.asarray(q)))


@pytest.mark.slow
def test_rows_past_the_last_expert_are_zero_even_if_it_holds_nan():
    q = lp.quantize(np.full((2, 32, 2), np.nan, "f4"), "mxfp4", axis=1)
    got = jax.jit(lp.quantized(lax.ragged_dot))(normal(6, 32), q, np.int32([1, 2]))
    np.testing.assert_array_equal(got, [[np.nan] * 2] * 3 + [[0, 0]] * 3)


@jax.custom_vjp
def doubling(x, w):
    return x @ w


doubling.defvjp(lambda x, w: (x @ w, (x, w)), lambda r, g: (2 * g @ r[1].T, 3 * r[0].T @ g))


@jax.custom_jvp
def tripling(x, w):
    return x @ w


tripling.defjvp(lambda p, t: (tripling(*p), 3 * t[0] @ p[1] + 5 * p[0] @ t[1]))


@pytest.mark.parametrize("product", [doubling, tripling])
@pytest.mark.parametrize(
    "outer", [lambda f: f, jax.jit, jax.checkpoint], ids=["eager", "jit", "remat"]
)
@pytest.mark.slow
def test_custom_derivatives_keep_their_rules(product, outer):
    def fn(w, x):
        return lax.scan(lambda x, _: (jnp.tanh(product(x, w) / 8), None), x, length=2)[0].sum()

    q = lp.quantize(W, "mxfp4", axis=0)
    want = jax.grad(fn, (0, 1))(np.asarray(q), X)
    assert_close(jax.grad(outer(lp.quantized(fn)), 1)(q, X), want[1])
    assert_close(jax.grad(outer(lp.quantization_aware(fn, lp.Recipe("mxfp4"))), (0, 1))(W, X), want)
    assert_close(jax.grad(outer(lp.autocast(fn, "f16")), (0, 1))(np.asarray(q), X), want, 3e-3)
    assert not decodes(fn, q, X)


def test_any_argument_and_other_leaves():
    def fn(x, act, *, weights, mode):
        return {"y": act(x @ weights[0]) if mode == "on" else x, "mode": mode, "w": weights[0]}

    q = lp.quantize(W, "mxfp4", axis=0)
    out = lp.quantized(fn)(X, jnp.tanh, weights=[q, 3], mode="on")
    assert_close(out["y"], np.tanh(X @ np.asarray(q)))
    assert out["mode"] == "on"
    assert out["w"] is q


def test_vmap_over_weights_and_a_symbolic_batch():
    fn, q = lp.quantized(lambda w, x: jnp.dot(x, w)), lp.quantize(STACK, "nvfp4", axis=1)
    assert_close(jax.vmap(fn, (0, None))(q, X), X @ np.asarray(q))
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 64"), np.float32)
    exported = jax.export.export(jax.jit(fn))(q, rows)
    assert_close(exported.call(q, X), np.dot(X, np.asarray(q)))


@pytest.mark.parametrize("scheme", ["int8", "mxfp8", "nvfp4"])
@pytest.mark.parametrize("name", ["left", "heads in", "heads out"])
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Activations in nvfp4")
def test_activations_are_quantized_along_the_contraction(name, scheme):
    fn, q = MATRIX[name], lp.quantize(W, "int8", axis=0)
    # "heads out" reads x in another order than the weight's.
    order = np.arange(64).reshape(16, 4).T.ravel() if name == "heads out" else np.arange(64)
    low = np.asarray(lp.quantize(X[:, order], scheme))[:, np.argsort(order)]
    run = lp.quantized(fn, activations=scheme)
    assert_close(jax.jit(run)(q, X), fn(np.asarray(q), low))
    got, want = (
        jax.grad(lambda x, f=f, w=w: f(w, x).sum())(X) for f, w in [(run, q), (fn, np.asarray(q))]
    )
    assert_close(got, want)


@pytest.mark.filterwarnings("ignore:Activations in nvfp4")
@pytest.mark.slow
def test_activations_share_one_tensor_scale_across_all_leading_axes():
    q, run = lp.quantize(W, "int8", axis=0), lp.quantized(jnp.dot, activations="nvfp4")
    want = np.asarray(lp.quantize(X, "nvfp4")) @ np.asarray(q)
    assert_close(jax.jit(run)(X.reshape(2, 2, 64), q), want.reshape(2, 2, 64))


@pytest.mark.parametrize("fn", [jnp.dot, lambda x, w: lax.ragged_dot(x, w[None], np.int32([4]))])
def test_int8_activations_reach_the_integer_product(fn):
    run = jax.jit(lp.quantized(fn, activations="int8"))
    text = run.trace(X, lp.quantize(W, "int8", axis=0)).lower(lowering_platforms=("tpu",)).as_text()
    (product,) = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    assert product.count("xi8>") == 2


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="activations: Unknown scheme 'int9'"):
        lp.quantized(jnp.dot, activations="int9")
    with pytest.raises(TypeError, match="fn must be a function, not dict"):
        lp.quantized({})
    with pytest.warns(UserWarning, match="activations has no effect"):
        lp.quantized(jnp.dot, activations="int8")(X, W)


@pytest.mark.parametrize(
    "use",
    [
        jnp.asarray,
        jnp.sum,
        jax.nn.relu,
        lambda q: jnp.einsum("ab,bc", X, q),
        lambda q: lax.dot(X, q),
        lambda q: X[0] * q,
        lambda q: q.reshape(-1),
    ],
)
def test_without_it_the_error_names_it(use):
    with pytest.raises((TypeError, AttributeError), match=r"jaxlowp\.quantized"):
        jax.jit(use)(lp.quantize(W, "mxfp4"))
