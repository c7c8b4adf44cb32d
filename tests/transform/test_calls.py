"""Each kind of call is entered, or named in a warning. Nothing here needs Flax."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import pallas as pl

import jaxlowp as lp
from jaxlowp.calibration.capture import FlatProgram
from jaxlowp.calibration.segments import Run

from helpers import assert_close, compilations, flag_set, normal

pytestmark = pytest.mark.filterwarnings("ignore:.*includes a pmap")
X, W = normal(4, 64), normal(64, 64, seed=1)
Q = lp.quantize(W, "mxfp4", axis=0)


def product(w, x):
    return x @ w


@jax.custom_batching.custom_vmap
def with_vmap_rule(w, x):
    return x @ w


@with_vmap_rule.def_vmap
def _(size, mapped, w, x):
    return 2 * jax.vmap(product, [0 if m else None for m in mapped])(w, x), True


def with_jvp_rule(w, x):
    fn = jax.custom_jvp(product)
    fn.defjvp(lambda p, t: (fn(*p), t[1] @ p[0] + p[1] @ t[0]))
    return fn(w, x)


def with_vjp_rule(w, x):
    fn = jax.custom_vjp(product)
    fn.defvjp(lambda w, x: (x @ w, (w, x)), lambda r, g: (r[1].T @ g, g @ r[0].T))
    return fn(w, x)


def named(w, x):
    return jax.checkpoint(lambda w: x @ checkpoint_name(w, "w"))(w)


def scanned(w, x):
    return lax.scan(lambda y, w: (y + x @ w / 2, None), jnp.zeros_like(x), jnp.stack([w, w]))[0]


def check(fn):
    half = np.float32(X.astype("f2")) @ np.float32(W.astype("f2"))
    assert_close(lp.autocast(fn, "float16")(W, X), half, 1e-6)
    assert_close(lp.autocast(fn, "float16", activations=True)(W, X), half, 1e-3)
    simulated = lp.simulate(fn, "float16")(W, X)
    assert_close(simulated, half, 1e-3)
    assert (simulated == np.float32(np.asarray(simulated, "f2"))).all()
    q = lp.quantize_model(fn, W, X, "mxfp4")
    assert not lp.explain(fn, q, X).rows[0]["decodes"]
    low = np.asarray(lp.quantize(X, "mxfp8"))
    assert_close(lp.quantized(fn, activations="mxfp8")(q, X), low @ np.asarray(Q))
    assert_close(lp.quantization_aware(fn, lp.Recipe("mxfp4"))(W, X), X @ np.asarray(Q))


@pytest.mark.parametrize(
    "fn",
    [
        lax.composite(product, name="user.product"),
        with_vmap_rule,
        lambda w, x: jax.pmap(product, in_axes=(None, 0))(w, x),
        lambda w, x: jax.pmap(lambda w: x @ w, in_axes=1, out_axes=1)(w.reshape(64, 4, 16)).reshape(
            4, 64
        ),
    ],
    ids=["composite", "custom_vmap", "pmap", "pmap over the weight"],
)
@pytest.mark.sampled(2)
def test_a_call_is_entered(fn, make_mesh):
    check(fn)


def test_a_vmap_rule_is_kept_and_transformed():
    run = jax.vmap(lp.quantized(with_vmap_rule, activations="mxfp8"), (None, 0))
    assert_close(run(Q, X), 2 * np.asarray(lp.quantize(X, "mxfp8")) @ np.asarray(Q))


@pytest.mark.parametrize(
    ("flag", "fn"),
    [
        ("jax_remat3", named),
        ("jax_scan3", scanned),
        ("jax_custom_jvp3", with_jvp_rule),
        ("jax_custom_vjp3", with_vjp_rule),
    ],
)
@pytest.mark.slow
def test_the_coming_defaults(flag, fn):
    if flag not in jax.config.values:
        pytest.skip("this JAX has no such flag")
    with flag_set(flag, True):
        assert "call_hi_primitive" in {e.primitive.name for e in jax.make_jaxpr(fn)(W, X).eqns}
        check(fn)
        flat = FlatProgram(lambda w, x: fn(w[0], x), {0: W}, X)
        assert len(flat.products) == (2 if fn is scanned else 1)
        run = Run(flat.plan([], run_to_end=True), (W, X))
        assert_close(run.advance(), [X @ W])
        if flag == "jax_scan3":  # which JAX cannot differentiate in reverse either
            with pytest.warns(UserWarning, match="audit cannot look into.*jax_scan3"):
                lp.audit(fn)(W, X)
        else:
            assert "dot_general" in [row["operation"] for row in lp.audit(fn)(W, X).rows]
            aware = lp.quantization_aware(fn, lp.Recipe("mxfp4"))
            got, want = (
                jax.grad(lambda w, x, f=f: f(w, x).sum(), (0, 1))(w, X)
                for f, w in [(aware, W), (product, np.asarray(Q))]
            )
            assert_close(got, want)


@pytest.mark.slow
def test_our_own_loops_under_jax_scan3():
    if "jax_scan3" not in jax.config.values:
        pytest.skip("this JAX has no such flag")
    w, x = normal(512, 512), normal(2, 512, seed=1)

    def run():
        q = lp.quantize(w, "mxfp4:mse", axis=0)
        return x @ q, np.asarray(q), lp.gptq(W, X.T @ X, "mxfp4", axis=0).codes

    with flag_set("jax_scan3", False):
        want = run()
    with flag_set("jax_scan3", True):
        assert_close(run(), want)


def kernel(w, x):
    def body(w, x, out):
        out[...] = x[...] @ w[...]

    return pl.pallas_call(body, jax.ShapeDtypeStruct(x.shape, x.dtype), interpret=True)(w, x)


def solver(w, x):
    return jax.scipy.sparse.linalg.cg(lambda v: v + v @ w @ w.T, x, maxiter=2)[0]


def exported(w, x):
    return jax.export.export(jax.jit(product))(W, X).call(w, x)


@pytest.mark.parametrize(
    ("hidden", "name"),
    [(kernel, "pallas_call"), (solver, "custom_linear_solve"), (exported, "call_exported")],
)
def test_a_call_that_cannot_be_entered_is_named(hidden, name):
    def fn(w, x):
        return jax.jit(hidden)(w, x @ w)

    runs = (
        (lp.autocast(fn, "f16"), W),
        (lp.quantized(fn), Q),
        (lp.quantization_aware(fn, "int8"), W),
    )
    for run, w in runs * 2:  # the second time, the inner jit is remembered
        with pytest.warns(UserWarning, match=rf"{name} at .*test_calls\.py:\d+") as seen:
            jax.eval_shape(lambda w, run=run: run(w, X), w)
        assert [note.filename for note in seen] == [__file__]


def layers(ws, x):
    return lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, ws)[0]


def step(x, w):
    return jnp.tanh(x @ w), None


def routed(ws, x):
    return lax.ragged_dot(x, ws, jnp.array([1, 3]))


STACK = np.stack([W, W.T])
PACKED = lp.quantize(STACK, "mxfp4", axis=1)
JITTED = jax.jit(layers)
EAGER = {
    "jit": (lp.quantized(JITTED), PACKED),
    "scan": (lp.quantized(lambda ws, x: lax.scan(step, x, ws)[0]), PACKED),
    "ragged": (lp.quantized(routed), PACKED),
    "gradient": (jax.grad(lambda w, x: lp.quantized(JITTED)(w, x).sum(), 1), PACKED),
    "training": (lp.quantization_aware(JITTED, "int8"), STACK),
    "autocast": (lp.autocast(JITTED, "bf16", activations=True), STACK),
    "both": (lp.autocast(lp.quantized(lambda ws, x: x @ ws[0]), "bf16"), PACKED),
}


@pytest.mark.parametrize("name", EAGER)
@pytest.mark.slow
def test_eager_calls_compile_once(name):
    fn, ws = EAGER[name]
    fn(ws, X)
    with compilations() as seen:
        fn(ws, X + 1)
    assert not seen


def test_what_was_compiled_goes_with_the_function():
    fn = jax.jit(lambda ws, x: layers(ws, x))
    lp.quantized(fn)(PACKED, X)
    body = weakref.ref(fn.trace(jnp.asarray(STACK), jnp.asarray(X)).jaxpr.jaxpr)
    del fn
    jax.clear_caches()
    gc.collect()
    assert body() is None
