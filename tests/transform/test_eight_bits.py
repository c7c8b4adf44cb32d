"""Every kind of layer under a recipe, against float64 arithmetic on operands rounded in NumPy."""

import functools
import re

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax import lax

import jaxlowp as lp

from helpers import assert_close, assert_trees_equal, normal, sqnr

SIZES = np.int32([5, 0, 9, 8])  # the last two of 24 rows belong to no expert
NHWC = "NHWC", "HWIO", "NHWC"


def convolution(strides=(1, 1), padding="SAME", layout=NHWC, **options):
    return functools.partial(
        lax.conv_general_dilated,
        window_strides=strides,
        padding=padding,
        dimension_numbers=layout,
        **options,
    )


@jax.custom_vjp
def custom_dot(x, w):
    return x @ w


custom_dot.defvjp(lambda x, w: (x @ w, (x, w)), lambda saved, g: (g @ saved[1].T, saved[0].T @ g))

# The layer, its operands' shapes, and the axes along which each has scales of its own.
LAYERS = {
    "convolution": (convolution(), (3, 6, 6, 16), (3, 3, 16, 8), 0, 3),
    "strided": (convolution((2, 3), "VALID"), (3, 8, 9, 16), (3, 2, 16, 8), 0, 3),
    "dilated": (convolution(rhs_dilation=(2, 1)), (3, 7, 6, 16), (3, 3, 16, 8), 0, 3),
    "transposed": (
        convolution(padding=[(1, 2)] * 2, lhs_dilation=(2, 2)),
        *((3, 4, 4, 16), (3, 3, 16, 8), 0, 3),
    ),
    "groups": (convolution(feature_group_count=4), (3, 6, 6, 32), (3, 3, 8, 12), 0, 3),
    "depthwise": (convolution(feature_group_count=8), (3, 6, 6, 8), (3, 3, 1, 8), 0, 3),
    "channels first": (convolution((1,), layout=None), (3, 16, 10), (8, 16, 3), 0, 0),
    "experts": (lambda x, w: lax.ragged_dot(x, w, SIZES), (24, 32), (4, 32, 16), 0, (0, 2)),
    "heads": (functools.partial(jnp.einsum, "bnh,nhd->bd"), (8, 4, 16), (4, 16, 24), 0, 2),
    "custom": (custom_dot, (16, 32), (32, 24), 0, 1),
    "placed": (lambda x, w: x @ jax.device_put(w, jax.memory.Space.Device), (8, 32), (32, 8), 0, 1),
}


def case(name):
    layer, left, right, *kept = LAYERS[name]
    x = normal(*left) * np.float32(np.arange(1, left[0] + 1)).reshape(-1, *[1] * (len(left) - 1))
    return (lambda w, x: layer(x, w)), normal(*right, seed=1), x, kept


def rounded(x, kept, scheme):
    summed = tuple(a for a in range(x.ndim) if a not in np.atleast_1d(kept))
    scale = np.abs(x).max(summed, keepdims=True) / np.float32(127 if scheme == "int8" else 448)
    codes = np.round(x / scale) if scheme == "int8" else (x / scale).astype(ml_dtypes.float8_e4m3fn)
    return codes.astype(np.float32) * scale


def gradients(fn):
    return jax.jit(jax.grad(lambda w, x: jnp.square(fn(w, x)).sum(), (0, 1)))


def operand_types(fn, *args):
    text = fn.trace(*args).lower(lowering_platforms=("tpu",)).as_text()
    operands = r"\(tensor<[\dx]*(\w+)>, tensor<[\dx]*(\w+)>"
    return set(re.findall(rf"(?:dot_general|convolution|chlo.ragged_dot).* : {operands}", text))


@pytest.mark.parametrize("scheme", ["int8", "fp8"])
@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.sampled(2)
def test_a_layer_multiplies_its_rounded_operands(name, scheme):
    fn, w, x, kept = case(name)
    want = fn(rounded(w, kept[1], scheme), rounded(x, kept[0], scheme))
    assert_close(jax.jit(lp.quantization_aware(fn, scheme))(w, x), want)
    q = lp.quantize_model(fn, w, x, scheme)
    assert_close(jax.jit(lp.quantized(fn, activations=scheme))(q, x), want)
    assert q.bits_per_value < 12


@pytest.mark.parametrize(("recipe", "dtype"), [("int8", "i8"), ("fp8", "f8E4M3FN")])
@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.sampled(1)
def test_the_backward_pass_is_in_8_bits_too(name, recipe, dtype):
    fn, w, x, _ = case(name)
    aware = gradients(lp.quantization_aware(fn, recipe))
    assert operand_types(aware, w, x) == {(dtype, dtype)}
    for got, want in zip(aware(w, x), gradients(fn)(w, x), strict=True):
        assert (28 if recipe == "int8" else 20) < sqnr(want, got) < 60


@pytest.mark.parametrize("name", ["strided", "groups", "experts", "heads"])
@pytest.mark.sampled(1)
def test_float_gradients_pass_straight_through(name):
    fn, w, x, kept = case(name)
    want = gradients(fn)(rounded(w, kept[1], "int8"), rounded(x, kept[0], "int8"))
    assert_close(gradients(lp.quantization_aware(fn, lp.Recipe("int8", "int8")))(w, x), want)


@pytest.mark.parametrize("name", ["convolution", "experts"])
@pytest.mark.slow
def test_vmap_and_a_sharded_batch(name, make_mesh):
    fn, w, x, _ = case(name)
    aware, xs = lp.quantization_aware(fn, "fp8"), np.stack([x, -x, 2 * x, x[::-1]])
    want = jax.tree.map(lambda *v: np.stack(v), *map(functools.partial(gradients(aware), w), xs))
    xs = jax.device_put(xs, jax.NamedSharding(make_mesh(), jax.P("d")))
    if name == "experts":  # JAX maps a ragged matmul only if all its operands are mapped
        assert_close(jax.jit(lambda xs: lax.map(lambda x: gradients(aware)(w, x), xs))(xs), want)
    else:
        assert_close(jax.jit(jax.vmap(gradients(aware), (None, 0)))(w, xs), want)


@pytest.mark.parametrize("name", ["convolution", "experts"])
@pytest.mark.sampled(1)
def test_a_nan_spoils_only_its_own_sample(name):
    fn, w, x, _ = case(name)
    x[1].flat[0] = np.nan
    y = np.asarray(jax.jit(lp.quantization_aware(fn, "int8"))(w, x))
    assert np.isnan(y[1]).all()
    assert np.isfinite(np.delete(y, 1, 0)).all()


def test_explain_says_what_each_weight_is_multiplied_as():
    def fn(p, x):
        return x @ p["body"], x @ p["coarse"], lp.full_precision(jnp.dot)(x, p["router"])

    params, x = dict.fromkeys(["body", "coarse", "router"], normal(32, 8)), normal(4, 32)
    aware = lp.quantization_aware(fn, {"coarse": lp.Recipe("mxfp4"), ".*": "int8"})
    rows = {row["path"]: row["multiplied_as"] for row in lp.explain(aware, params, x).rows}
    assert rows == {
        "body": ["int8 @ int8 in 8 bits"],
        "coarse": ["float32 @ mxfp4 in float32"],
        "router": ["float32 @ float32 in float32"],
    }
    assert_close(aware(params, x)[2], x @ params["router"])


@pytest.mark.parametrize("recipe", ["int8", "mxfp8", lp.Recipe("mxfp4")], ids=str)
@pytest.mark.parametrize("name", ["convolution", "heads", "experts"])
@pytest.mark.sampled(1)
def test_a_remat_policy_saves_what_it_saves_of_floats(name, recipe):
    fn, w, x, _ = case(name)

    def saves_the_product(wrap, policy):
        layer = wrap(jax.checkpoint(lambda w, x: jnp.tanh(fn(w, x)).sum(), policy=policy))
        saved = jax.eval_shape(lambda w, x: jax.tree.leaves(jax.vjp(layer, w, x)[1]), w, x)
        return any(v.size == fn(w, x).size and v.dtype.itemsize == 4 for v in saved)

    aware = functools.partial(lp.quantization_aware, rules=recipe)
    for policy in (jax.checkpoint_policies.dots_saveable, None):
        assert saves_the_product(aware, policy) == saves_the_product(lambda f: f, policy)


@pytest.mark.parametrize("recipe", ["int8", "fp8_tensor", "mxfp8"])
@pytest.mark.sampled(1)
def test_a_scan_quantizes_one_layer_at_a_time(recipe):
    def fn(stack, x):
        return lax.scan(jax.checkpoint(lambda x, w: (jnp.tanh(x @ w), None)), x, stack)[0]

    stack, x = normal(3, 32, 32) / 6, normal(8, 32)
    aware = jax.jit(lp.quantization_aware(fn, recipe))
    assert not re.search(r"\b(u8|i8|f8\w+)\[3,", str(aware.trace(stack, x).jaxpr))
    schemes = lp.quantization_aware(lambda ws, x: functools.reduce(layer, ws, x), recipe)
    assert_close(aware(stack, x), jax.jit(schemes)(list(stack), x))


def layer(x, w):
    return jnp.tanh(x @ w)


def tied(p, ids):
    return jnp.tanh(p["table"][ids] @ p["w"]) @ p["table"].T


@pytest.mark.parametrize("scheme", ["nvfp4", "fp8", "int8"])
@pytest.mark.sampled(1)
def test_a_bare_scheme_spares_a_tied_table_and_rules_are_obeyed(scheme):
    params, ids = {"table": normal(48, 32), "w": normal(32, 32, seed=1) / 6}, np.arange(4)
    small = lp.quantize_model(tied, params, ids, scheme)
    assert [q.scheme.name for q in small.values()] == ["int8", scheme]
    assert lp.quantize_model(tied, params, ids, {".*": "fp8"})["table"].scheme.name == "fp8"
    bare = lp.quantized(tied, activations="int8")(small, ids)
    assert_close(bare, lp.quantized(tied, activations={"table": None, "w": "int8"})(small, ids))
    assert sqnr(bare, lp.quantized(tied, activations={".*": "int8"})(small, ids)) < 60
    assert_close(lp.quantization_aware(tied, lp.Recipe(scheme, "int8"))(params, ids), bare)


def test_quantize_model_takes_several_inputs():
    def fn(w, x, gain=1.0):
        return gain * x @ w

    w, x = normal(32, 8), normal(4, 32)
    want = lp.quantize(w, "int8", axis=-2)
    assert_trees_equal(lp.quantize_model(fn, w, x, 2.0, "int8"), want)
    assert_trees_equal(lp.quantize_model(fn, w, x, rules="int8", gain=2.0), want)
    assert_trees_equal(lp.quantize_model(fn, params=w, batch=x, rules="int8"), want)
    assert_trees_equal(
        jax.jit(lp.quantize_model, static_argnames=("fn", "rules"))(fn, w, x, "int8"), want
    )
    with pytest.raises(TypeError, match="needs a scheme or rules"):
        lp.quantize_model(fn, w, x)


@pytest.mark.parametrize("scheme", ["int8", "fp8"])
@pytest.mark.parametrize(
    ("size", "weight"), [(1e35, 1e-3), (1e-3, 1e35), (1e-30, 1e25), (1e36, 1e-30)]
)
@pytest.mark.sampled(2)
def test_a_sum_does_not_overflow_before_its_scales(scheme, size, weight):
    x, q = jnp.full((2, 64), size), lp.quantize(jnp.full((64, 2), weight), scheme, axis=0)
    for left in (x, lp.quantize(x, scheme)):
        np.testing.assert_allclose(jax.jit(lp.matmul)(left, q), 64 * size * weight, rtol=1e-5)


def with_outlier(*shape):
    return normal(*shape) * np.where(np.arange(shape[-1]) == 3, 100, 1).astype(np.float32)[None]


def test_an_audit_measures_each_quantizer():
    w, x = normal(64, 16, seed=1), with_outlier(8, 64)
    report = lp.audit(jax.grad(lp.quantization_aware(lambda w, x: (x @ w).var(), "int8")))(w, x)
    rows = {(r["operand"], r["backward"]): r for r in report.rows if r["operation"] == "quantize"}
    for name, values, kept in ("weights", w, 1), ("activations", x, 0):
        want, row = rounded(values, kept, "int8"), rows[name, False]
        assert row["sqnr_db"] == pytest.approx(sqnr(values, want), abs=0.01)
        assert row["underflow"] == pytest.approx(np.mean(want == 0))
    assert ("gradients", True) in rows
    assert "quantize" in str(report)


@pytest.mark.slow
def test_sensitivity_finds_the_layer_whose_activations_hurt():
    def fn(p, xs):
        return jnp.concatenate([xs[0] @ p["calm"], xs[1] @ p["spiky"]])

    params = {"calm": 2 * normal(64, 16), "spiky": normal(64, 16, seed=1)}
    params["spiky"][3] = 0
    run = functools.partial(lp.sensitivity, fn, params, [(normal(16, 64), with_outlier(16, 64))])
    assert run("int8").rows[0]["path"] == "calm"
    assert run("int8", activations="int8").rows[0]["path"] == "spiky"
    assert run("int8", activations={"calm": "int8"}).rows[0]["path"] == "calm"


@pytest.mark.usefixtures("standard_promotion")
def test_explain_names_the_dtype_that_operands_are_promoted_to():
    (row,) = lp.explain(jnp.dot, jnp.ones((4, 8), jnp.bfloat16), normal(8, 2)).rows
    assert row["multiplied_as"] == ["float32 @ bfloat16 in float32"]
