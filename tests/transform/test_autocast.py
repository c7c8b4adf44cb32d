import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.experimental import sparse
from jax.scipy import linalg

import jaxlowp as lp

from helpers import assert_close, normal

X, W = normal(32, 64), normal(64, 64, seed=1)


def gradients(fn):
    return jax.jit(jax.value_and_grad(lambda w, x: jnp.sin(fn(w, x) / 8).sum(), (0, 1)))(W, X)


def narrowed(x):
    return np.asarray(x).astype(np.float16).astype(np.float32)


def test_autocast_rounds_operands_and_nothing_else():
    g, fn = 300 * normal(32, 64, seed=2), lp.autocast(jnp.matmul, jnp.float16)
    y, pull_back = jax.vjp(jax.jit(fn), 300 * X, 300 * W)  # all results overflow float16
    x, w = narrowed(300 * X), narrowed(300 * W)
    assert_close((y, *pull_back(g)), (x @ w, narrowed(g) @ w.T, x.T @ narrowed(g)), 1e-6)
    assert_close(jax.vmap(fn, (0, None))(300 * X, 300 * W), y, 1e-6)
    assert_close(jax.jvp(fn, (x, w), (X, W))[1], narrowed(X) @ w + x @ narrowed(W), 1e-6)
    assert not np.isfinite(jax.jit(fn)(1e5 * X, W)).any()


def test_autocast_saves_narrow_operands():
    pull_back = jax.vjp(lp.autocast(jnp.matmul, "bf16"), X, W)[1]
    assert {x.dtype for x in jax.tree.leaves(pull_back)} == {jnp.dtype(jnp.bfloat16)}


def test_autocast_keeps_a_remat_policy():
    def count(policy):
        fn = jax.checkpoint(lambda w, x: jnp.sin(x @ w).sum(), policy=policy)
        return (
            jax.jit(jax.value_and_grad(lp.autocast(fn, "f16")))
            .lower(W, X)
            .as_text()
            .count("dot_general")
        )

    assert count(jax.checkpoint_policies.dots_saveable) == count(None) - 1


@pytest.mark.filterwarnings("ignore:autocast changed nothing")
def test_autocast_leaves_integers_and_marked_parts():
    whole = np.int32(100 * X)
    np.testing.assert_array_equal(lp.autocast(jnp.inner, "bf16")(whole, whole), whole @ whole.T)

    def fn(w, x):
        return lax.map(lambda x: lp.full_precision(jax.jit(jnp.dot))(x, w), x[None])

    assert_close(gradients(lp.autocast(fn, "bf16")), gradients(fn), 1e-6)
    q = lp.quantize(W, "int8", axis=0)
    assert_close(lp.autocast(lp.quantized(fn), "bf16")(q, X), fn(np.asarray(q), X))
    with pytest.raises(ValueError, match="Unknown dtype 'int8'"):
        lp.autocast(fn, jnp.int8)


@pytest.mark.parametrize("inside", [True, False])
@pytest.mark.parametrize("trains", [True, False])
@pytest.mark.sampled(1)
def test_autocast_composes_in_either_order(trains, inside):
    def fn(w, x):
        return jnp.dot(x, w)

    def quantized(fn):
        return lp.quantization_aware(fn, lp.Recipe("mxfp4")) if trains else lp.quantized(fn)

    both = quantized(lp.autocast(fn, "f16")) if inside else lp.autocast(quantized(fn), "f16")
    q, g = lp.quantize(W, "mxfp4", axis=0), normal(32, 64, seed=2)
    y, pull_back = jax.vjp(lambda x: jax.jit(both)(W if trains else q, x), X)
    w = np.asarray(q)
    assert_close((y, *pull_back(g)), (narrowed(X) @ w, narrowed(g) @ w.T), 1e-6)
    if trains:
        assert_close(jax.vjp(lambda w: both(w, X), W)[1](g), (narrowed(X).T @ narrowed(g),), 1e-6)


def beside_a_product(fn):
    """Also returns whether an ordinary product was narrowed."""
    return lambda *args: (fn(*args), (jnp.full(2, 1.001) @ jnp.ones(2)) == 2)


PLACES, RATES = np.arange(4096, 4104, dtype="f4"), np.float32(1e4 ** -(np.arange(16) / 16))
SQUARE = normal(6, 6) / 3
LEFT_ALONE = {
    "outer": (lambda t, r: jnp.einsum("i,j->ij", t, r), PLACES, RATES),
    "one element": (lambda t, r: t[:, None] @ r[None], PLACES, RATES),
    "batched": (lambda t, r: jnp.einsum("bi,bj->bij", t[None], r[None]), PLACES, RATES),
    "convolution": (lambda t, r: jnp.convolve(t, r[1:2]), PLACES, RATES),
    "highest": (lambda x, w: jnp.dot(x, w, precision="highest"), X, W),
    "algorithm": (lambda x, w: jnp.dot(x, w, precision="F32_F32_F32"), X, W),
    "three passes": (lambda x, w: jnp.dot(x, w, precision="BF16_BF16_F32_X3"), X, W),
    "packed": (lambda x, q: lp.matmul(x, q, precision="highest"), X, lp.quantize(W, "int8")),
    "pinv": (jnp.linalg.pinv, SQUARE),
    "lstsq": (lambda a, b: jnp.linalg.lstsq(a, b)[0], SQUARE, SQUARE.T),
    "expm": (linalg.expm, SQUARE),
    "solve": (jnp.linalg.solve, SQUARE, SQUARE.T),
    "matrix_power": (lambda a: jnp.linalg.matrix_power(a, 5), SQUARE),
    "polyfit": (lambda a: jnp.polyfit(a[0], a[1], 2), SQUARE),
    "eigh gradient": (jax.grad(lambda a: jnp.linalg.eigh(a)[1][0, 0] ** 2), SQUARE),
    "pinv gradient": (jax.grad(lambda a: jnp.linalg.pinv(a).sum()), SQUARE),
}


@pytest.mark.usefixtures("standard_promotion")
@pytest.mark.parametrize("name", LEFT_ALONE)
@pytest.mark.sampled(3)
def test_what_is_left_alone(name):
    fn, *args = LEFT_ALONE[name]
    got, narrows = jax.jit(lp.autocast(beside_a_product(fn), "bfloat16"))(*args)
    assert narrows
    assert_close(got, jax.jit(fn)(*args), 1e-5)


def test_plain_products_of_linalg_are_narrowed():
    for fn in (jnp.linalg.matmul, lambda x, w: jnp.linalg.multi_dot([x, w])):
        assert_close(jax.jit(lp.autocast(fn, "f16"))(X, W), narrowed(X) @ narrowed(W), 1e-6)


def test_a_default_of_highest_precision_is_not_the_products_own():
    def fn(x, w):
        return jax.jit(jnp.dot)(x, w), jnp.dot(x, w, precision="highest")

    with jax.default_matmul_precision("highest"):
        got = jax.jit(lp.autocast(fn, "f16"))(X, W)
    assert_close(got, (narrowed(X) @ narrowed(W), X @ W), 1e-6)


def test_a_batch_of_one_has_a_narrow_backward_pass():
    x, g = X[:1], normal(1, 64, seed=2)
    got = jax.vjp(lambda w: lp.autocast(jnp.matmul, "f16")(x, w), W)[1](g)
    assert_close(got, (narrowed(x).T @ narrowed(g),), 1e-6)


def narrow(fn, dtype):
    return jax.jit(lp.autocast(fn, dtype, activations=True))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.sampled(1)
def test_activations_round_the_matmuls_result_and_save_only_that(dtype):
    def after(y, b):
        return jnp.square(jax.nn.gelu(y + b[None]) * 0.999).T.sum(0)

    x, w = (np.float32(np.round(4 * v)) for v in (X, W))  # so that the sums are exact
    fn = lp.autocast(lambda w, b, x: after(x @ w, b), dtype, activations=True)
    got, pull_back = jax.vjp(jax.jit(fn), w, W[0], 16 * x)
    want, on_floats = jax.vjp(after, np.float32((16 * x @ w).astype(dtype)), W[0])
    assert_close(got, want, 1e-6)
    assert_close(pull_back(X[:, 0])[1], on_floats(X[:, 0])[1], 1e-5)
    saved = jax.tree.leaves(pull_back)
    assert sum(v.nbytes for v in saved if v.size > 64) == 2 * (w.size + 2 * x.size)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.sampled(1)
def test_the_gradients_of_an_activation_are_summed_before_they_are_rounded(dtype):
    def loss(w):
        return optax.softmax_cross_entropy_with_integer_labels(jnp.eye(2) @ w, np.int32([0, 0]))[0]

    w = np.float32([[8, 0], [0, 0]])
    assert_close(jax.grad(narrow(loss, dtype))(w), jax.grad(loss)(w), 4e-3)


def masked_attention(how):
    def fn(w, x):
        scores, mask = x @ w, jnp.arange(32)[:, None] > jnp.arange(64)[None]  # row 0 sees nothing
        if how == "where":
            return jax.nn.softmax(jnp.where(mask, scores, jnp.finfo(jnp.float32).min))
        hidden = 1e30 * (1 - mask.astype(jnp.float32))
        return jax.nn.softmax(scores - hidden if how == "subtract" else scores + -hidden)

    return fn


def optimizer_step(w, x):
    grads = jax.grad(lambda w: (x @ w).mean())(w)
    return optax.apply_updates(w, optax.sgd(1e-2).update(grads, optax.sgd(1e-2).init(w))[0]) - w


STAYS_RIGHT = {
    "squares": lambda w, x: ((y := 3000 * x @ w) * y).mean() + (y**2).mean() + y.var(),
    "long sum": lambda w, x: jnp.tile(abs(x @ w), 100).sum(),
    "large divisor": lambda w, x: (y := abs(500 * x @ w)) / y.sum(0, keepdims=True),
    "large constant": lambda w, x: (x @ w) * 1e6 / 3e5,
    "epsilon": lambda w, x: jnp.log(jax.nn.relu(x @ w - 9) + 1e-10),
    "clipped": lambda w, x: jnp.log(jnp.clip(x @ w - 9, 1e-10)),
    "decay": lambda w, x: (x @ w) * 0.999 * 0.999 - (x @ w),
    "two masks": lambda w, x: jax.nn.softmax(x @ w - 1e9 - 1e9),
    "mask": masked_attention("where"),
    "added mask": masked_attention("add"),
    "subtracted mask": masked_attention("subtract"),
    "accumulator": lambda w, x: lax.fori_loop(0, 5000, lambda _, s: s + x[0] @ w, jnp.zeros(64)),
    "bias gradient": lambda w, x: jax.grad(lambda b: (jnp.tile(x, (200, 1)) @ w + b).sum())(w[:1]),
    "cache": lambda w, x: jnp.linspace(1, 1.001, 4096).reshape(64, 64).at[0].set(x[0] @ w)[1:] - 1,
    "optimizer": optimizer_step,
}


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", STAYS_RIGHT)
@pytest.mark.sampled(4)
def test_activations_neither_stall_nor_overflow(name, dtype):
    fn = STAYS_RIGHT[name]
    assert_close(narrow(fn, dtype)(W / 8, X), jax.jit(fn)(W / 8, X), 0.01)


def test_activations_must_be_a_flag():
    with pytest.raises(TypeError, match="activations must be True or False, not 'int8'"):
        lp.autocast(jnp.dot, "bf16", activations="int8")


def test_an_algorithm_with_more_bits_keeps_them():
    def narrows(precision):
        fn = lp.autocast(beside_a_product(lambda x: jnp.dot(x, x.T, precision=precision)), "f16")
        return "f32[32,32] = jaxlowp_narrow" in str(jax.make_jaxpr(fn)(X))

    assert narrows("TF32_TF32_F32")
    assert not narrows("TF32_TF32_F32_X3")
    assert not narrows(lax.DotAlgorithm(*[np.float32] * 3))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: sparse.csr_matmat(sparse.csr_fromdense(x, nse=9), x),
        lambda x: sparse.coo_matvec(sparse.coo_fromdense(x, nse=9), x[0]),
        lambda x: lax.linalg.symmetric_product(x, x),
    ],
)
def test_other_kinds_of_matmul_are_named(fn):
    with pytest.warns(lp.JaxlowpWarning, match="cannot look into these calls"):
        jax.eval_shape(lp.autocast(beside_a_product(fn), "bf16"), SQUARE)
