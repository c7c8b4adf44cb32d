"""A transformation says what it skipped, and says nothing when all is well."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxlowp as lp

from helpers import assert_close, normal

X, IDS = normal(4, 64), np.int32([2, 0])
PARAMS = {"w": normal(64, 64), "other": normal(64, 64, seed=1)}
MXFP4 = lp.Recipe("mxfp4")


def traced(fn, *args):
    return jax.eval_shape(lambda: fn(*args))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda w, p, x: w + p["other"] @ p["other"], "stopped by add at .*test_warnings.py"),
        (lambda w, p, x: (w[None] + (p["other"] @ p["other"])[None])[0], "stopped by add at"),
        (lambda w, p, x: (w[None] + p["other"][None])[0], "stopped by add at"),
        (lambda w, p, x: w / jnp.sqrt((w * w).sum(0, keepdims=True)), "stopped by mul at"),
        (lambda w, p, x: w * (x[0, 0] > jnp.ones((64, 64))).astype(w.dtype), "stopped by mul at"),
        (
            lambda w, p, x: w / jnp.linalg.norm(w, axis=0)[None],
            "stopped by mul at .*test_warnings.py",
        ),
        (lambda w, p, x: jnp.tanh(w[:, :2]), "stopped by tanh at"),
        (lambda w, p, x: jnp.concatenate([w, x.T], 1), "stopped by concatenate at"),
        (lambda w, p, x: PARAMS["w"], "the function does not compute with it"),
    ],
)
def test_a_matrix_that_stays_float_is_named_with_the_reason(change, reason):
    def fn(p, x):
        return (x @ p["other"]) @ change(p["w"], p, x)

    with pytest.warns(UserWarning, match=rf"^These stay float: w \({reason}") as seen:
        small = traced(lp.quantize_model, fn, PARAMS, X, "mxfp4")
    with pytest.warns(UserWarning, match=rf"^These stay float: w \({reason}") as more:
        traced(lp.quantization_aware(fn, MXFP4), PARAMS, X)
    assert [note.filename for note in (*seen, *more)] == [__file__] * 2
    assert not isinstance(small["w"], lp.QuantizedArray)
    assert reason[:17] in lp.explain(fn, PARAMS, X).rows[1]["stays_float"]
    assert reason[:17] in str(lp.explain(fn, PARAMS, X))
    traced(lp.quantize_model, fn, PARAMS, X, {"^w": None, "other": "mxfp4"})


@pytest.mark.parametrize(
    "fn",
    [
        lambda w, b, x: lax.scan(lambda x, p: (x @ p[0] * (1 + p[1][None]), None), x, (w, b)),
        lambda w, b, x: jax.vmap(lambda w, b: x @ w + b[None])(w, b),
        lambda w, b, x: jax.vmap(lambda w, b: jax.jit(jnp.dot)(x[0], w) + b)(w, b),
        lambda w, b, x: [x @ w[i] + b[i][None] for i in range(3)],
        lambda w, b, x: (x[:, None] * b[None]) @ w[0],
    ],
    ids=["scan", "vmap", "ensemble", "unrolled", "heads"],
)
def test_a_stack_of_biases_raises_no_alarm(fn):
    params = normal(3, 64, 64), normal(3, 64)
    w, b = traced(lp.quantize_model, lambda p, x: fn(*p, x), params, X, "mxfp4")
    assert [isinstance(v, lp.QuantizedArray) for v in (w, b)] == [True, False]


def product(p, x):
    return x @ p["w"]


@pytest.mark.parametrize(
    "call",
    [
        lambda: lp.quantize_model(lambda _, x: product(PARAMS, x), PARAMS, X, "mxfp4"),
        lambda: lp.quantize_model(product, PARAMS, X, {".*": None}),
        lambda: lp.quantization_aware(lambda x, p: product(p, x), "int8")(X[0], PARAMS),
        lambda: lp.quantized(product)(PARAMS, X),
        lambda: lp.autocast(jnp.sin, "bf16")(X),
        lambda: lp.autocast(lp.full_precision(product), "bf16")(PARAMS, X),
        lambda: lp.quantize_calibrated(product, PARAMS, [X], {".*": None}),
    ],
)
def test_changing_nothing_is_said(call):
    with pytest.warns(UserWarning, match="changed nothing") as seen:
        call()
    assert seen[0].filename == __file__


def test_a_weight_that_is_only_decoded_is_named():
    small = {"w": lp.quantize(PARAMS["w"], "mxfp4", axis=0)}
    with pytest.warns(UserWarning, match=r"decoded whole.*activations.*: w \(tanh at"):
        traced(lp.quantized(lambda x, p: x @ jnp.tanh(p["w"]), activations="int8"), X, small)


def test_joined_weights_with_two_recipes_are_named():
    def fn(p, x):
        return x @ jnp.concatenate([p["w"], p["other"]], 1)

    with pytest.warns(UserWarning, match=r"stay float: other, w \(concatenate at"):
        traced(lp.quantization_aware(fn, {"^w": "int8", "other": "fp8"}), PARAMS, X)


def test_a_gradient_inside_misses_the_recipe():
    aware = lp.quantization_aware(jax.grad(lambda w, x: (x @ w @ w).sum()), "fp8")
    with pytest.warns(UserWarning, match="takes a gradient itself"):
        traced(aware, PARAMS["w"], X)


def test_a_whole_step_updates_the_floats():
    def step(w, x):
        return w - 1e-3 * jax.grad(lambda w: ((x @ w) ** 2).sum() / 2)(w)

    w = PARAMS["w"]
    rounded = np.asarray(lp.quantize(w, "mxfp4", axis=0))
    assert_close(lp.quantization_aware(step, MXFP4)(w, X), w - 1e-3 * X.T @ (X @ rounded))


def tied(w, ids):
    return jnp.tanh(w[ids]) @ w.T


@pytest.mark.slow
def test_a_tied_table_in_few_bits():
    for scheme in ("nvfp4", "mxfp6_e2m3"):
        with pytest.warns(UserWarning, match="w: a table that is also a product's weight"):
            traced(
                lp.quantize_model,
                lambda p, i: tied(p["w"], i),
                {"w": PARAMS["w"]},
                IDS,
                {"w": scheme},
            )
    with pytest.warns(UserWarning, match="a table that is also a product's weight"):
        lp.quantize_calibrated(tied, PARAMS["w"], [IDS], {"": "mxfp4"})
    traced(lp.quantize_model, tied, PARAMS["w"], IDS, "nvfp4")
    traced(lp.quantize_model, lambda w, ids: w[ids], PARAMS["w"], IDS, "nvfp4")


MAKERS = [
    lambda scheme: lp.quantized(jnp.dot, activations=scheme),
    lambda scheme: lp.quantization_aware(jnp.dot, lp.Recipe(activations=scheme)),
    lambda scheme: lp.quantized_dot_general(activations=scheme),
]


@pytest.mark.parametrize(
    "scheme",
    ["nvfp4", "fp8_block", lp.Scheme("e4m3", "tensor"), "int8", lp.Scheme("e4m3", (1, 32))],
)
@pytest.mark.sampled(1)
def test_scales_that_span_tokens_are_warned_of_and_no_others(scheme):
    later = X * np.float32([[1], [1], [1], [5.1]])
    first, second = (np.asarray(lp.quantize(x, scheme))[:3] for x in (X, later))
    for make in MAKERS:
        if (first == second).all():
            make(scheme)
        else:
            with pytest.warns(UserWarning, match="depends on later tokens"):
                make(scheme)
