import functools

import by_hand
import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxlowp as lp

import models
from helpers import assert_close, flag_set, normal
from models import IDS, KEY, MODELS

pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("standard_promotion"),
    pytest.mark.filterwarnings("ignore:.*a table that is also"),
]


def quantize(fn, params, x, scheme):
    return eqx.filter_jit(lp.quantize_model)(fn, params, x, scheme)


def value_and_grad(fn, params, x):
    return eqx.filter_jit(eqx.filter_value_and_grad(lambda p: (fn(p, x) ** 2).mean()))(params)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.sampled(1)
def test_what_is_trained_is_what_runs_packed(name):
    fn, params, x = MODELS[name]()
    small = quantize(fn, params, x, "mxfp4")
    for row in lp.explain(fn, small, x).rows:
        is_weight = row["path"].endswith(("kernel", "weight", "embedding"))
        scheme = "int8" if {"lookup", "product"} <= set(row["uses"]) else "mxfp4"
        assert (row["scheme"] == scheme, bool(row["uses"])) == (is_weight, is_weight), row
        assert row["bits_per_value"] in (4.25, 8.5, 32) or row["shape"] == (3, 3, 1, 32), row
        assert not row["decodes"], row
    floats = lp.dequantize_tree(small)
    assert_close(eqx.filter_jit(lp.quantized(fn))(small, x), eqx.filter_jit(fn)(floats, x))
    aware = lp.quantization_aware(fn, lp.Recipe(weights="mxfp4"))
    assert_close(value_and_grad(aware, params, x), value_and_grad(fn, floats, x))


@pytest.mark.parametrize("name", ["linen convolutions", "equinox", "experts"])
def test_so_it_is_with_activations(name):
    fn, params, x = MODELS[name]()
    small, recipe = quantize(fn, params, x, "int8"), lp.Recipe("int8", "mxfp4", "mxfp8")
    shipped = eqx.filter_jit(lp.quantized(fn, activations="mxfp4"))(small, x)
    assert_close(eqx.filter_jit(lp.quantization_aware(fn, recipe))(params, x), shipped)


# Scales that are powers of two keep sums exact, so their order cannot change how a value rounds.
WEIGHTS, ACTIVATIONS, GRADIENTS = SCHEMES = "mxfp6_e2m3", "mxfp4", "mxfp8"
dense = by_hand.dense(*SCHEMES)


def other_product(product, x, w, axis):
    """A convolution or a ragged matmul, whose backward pass reads the forward operands."""
    y = product(lp.fake_quantize(x, ACTIVATIONS), lp.fake_quantize(w, WEIGHTS, axis=axis))
    return by_hand.round_gradient(y, GRADIENTS, -1)


def convolution(layout, groups=1):
    return lambda x, w: jax.lax.conv_general_dilated(
        x, w, (1,) * (x.ndim - 2), "SAME", dimension_numbers=layout, feature_group_count=groups
    )


def convolutions_by_hand(params, x):
    layout = "NHWC", "HWIO", "NHWC"
    layers = [
        (convolution(layout), -2),
        (convolution(layout, groups=32), -3),
        (lambda x, w: jax.lax.conv_transpose(x, w, (2, 2), "SAME"), -2),
    ]
    for (product, axis), p in zip(layers, params["params"].values(), strict=True):
        x = other_product(product, x, p["kernel"], axis) + p["bias"]
    return x


def equinox_by_hand(model, ids):
    attention, (first, second) = model.attention, model.mlp.layers
    x = lp.fake_quantize(model.embed.weight, WEIGHTS)[ids]
    q, k, v = (
        dense(x, linear.weight.T).reshape(*ids.shape, 2, 32)
        for linear in (attention.query_proj, attention.key_proj, attention.value_proj)
    )
    shares = jax.nn.softmax(jnp.einsum("bshd,bthd->bhst", q / np.sqrt(np.float32(32)), k))
    heads = jnp.einsum("bhst,bthd->bshd", shares, v).reshape(x.shape)
    x += dense(heads, attention.output_proj.weight.T)
    x = other_product(convolution(("NWC", "OIW", "NWC")), x, model.conv.weight, 1)
    x = jax.nn.relu(dense(x + model.conv.bias.T, first.weight.T) + first.bias)
    return dense(dense(x, second.weight.T) + second.bias, model.embed.weight.T)


def experts_by_hand(params, x):
    chosen = dense(x, params["router"]["kernel"]).argmax(-1)
    order, sizes = jnp.argsort(chosen), jnp.bincount(chosen, length=4)
    product = functools.partial(jax.lax.ragged_dot, group_sizes=sizes)
    return other_product(product, x[order], params["experts"]["kernel"], 1)[jnp.argsort(order)]


BY_HAND = {
    "linen convolutions": convolutions_by_hand,
    "equinox": equinox_by_hand,
    "experts": experts_by_hand,
}


@pytest.mark.parametrize("name", BY_HAND)
def test_quantized_gradients_equal_those_written_by_hand(name):
    fn, params, x = MODELS[name]()
    got = value_and_grad(lp.quantization_aware(fn, {".*": lp.Recipe(*SCHEMES)}), params, x)
    assert_close(got, value_and_grad(BY_HAND[name], params, x))


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.sampled(1)
def test_autocast(name):
    fn, params, x = MODELS[name]()
    arrays, rest = eqx.partition(params, eqx.is_array)

    def gradient(fn):
        return jax.jit(jax.grad(lambda p: (fn(eqx.combine(p, rest), x) ** 2).mean()))

    half = gradient(lp.autocast(fn, "float16")).lower(arrays)
    lines = half.as_text().splitlines()
    products = [s for s in lines if "stablehlo.dot_general" in s or "stablehlo.convolution" in s]
    assert products
    for line in products:
        operands, result = line.rsplit(" : ", 1)[1].split("->")
        assert operands.count("xf16>") == 2, line
        assert "f32>" in result, line
    assert_close(half.compile()(arrays), gradient(fn)(arrays), 5e-3)


@pytest.mark.parametrize("flag", ["remat3", "scan3", "custom_jvp3", "custom_vjp3"])
def test_the_coming_defaults_quantize_the_same_leaves(flag):
    if f"jax_{flag}" not in jax.config.values:
        pytest.skip("this JAX has no such flag")
    fn, params, ids = models.linen()

    def leaves():
        small = jax.eval_shape(lambda p: lp.quantize_model(fn, p, ids, "int8"), params)
        return [(row["scheme"], row["decodes"]) for row in lp.explain(fn, small, ids).rows]

    want = leaves()
    with flag_set(f"jax_{flag}", True):
        assert leaves() == want
    assert want.count(("int8", [])) == 7


def test_a_decode_loop():
    apply, params, ids = models.linen(scan=False)
    fn = models.decoding(apply)
    small = quantize(fn, params, ids, "nvfp4")
    assert not any(row["decodes"] for row in lp.explain(fn, small, ids).rows)
    assert_close(jax.jit(lp.quantized(fn))(small, ids), jax.jit(fn)(lp.dequantize_tree(small), ids))


@pytest.mark.parametrize("use", ["forward", "decoding", "gradient"])
def test_temporaries_are_a_small_part_of_the_float_model(use):
    fn, args, whole = models.packed_use(use, width=512, depth=3)
    compiled = jax.jit(fn).lower(*args).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 0.1 * whole


def test_a_scan_stays_rolled():
    def program(depth):
        model = models.Transformer(depth=depth)
        small = jax.eval_shape(
            lambda: lp.quantize_model(model.apply, model.init(KEY, IDS), IDS, "int8")
        )
        return jax.jit(lp.quantized(model.apply)).lower(small, IDS).as_text().count("\n")

    assert program(3) == program(30)


def noisy():
    rngs = nnx.Rngs(0)
    layers = (
        nnx.Linear(64, 64, rngs=rngs),
        nnx.BatchNorm(64, rngs=rngs),
        nnx.Dropout(0.5, rngs=rngs),
    )
    return nnx.Sequential(*layers)


@pytest.mark.parametrize("how", ["quantized", "quantization_aware", "autocast"])
@pytest.mark.parametrize("outer", [lambda f: f, nnx.jit], ids=["eager", "jit"])
@pytest.mark.sampled(1)
def test_nnx_state_keeps_its_updates(how, outer):
    x, plain, model = normal(8, 64) + 1, noisy(), noisy()
    if how == "quantized":
        model, fn = lp.quantize_model(models.call, model, x, "int8"), lp.quantized(models.call)
    else:
        fn = getattr(lp, how)(models.call, "float16" if how == "autocast" else lp.Recipe("int8"))

    def step(fn):
        with_gradient = nnx.grad(lambda m: ((y := fn(m, x)).sum(), y), has_aux=True)
        return outer(lambda m: fn(m, x) if how == "quantized" else with_gradient(m)[1])

    steps = step(fn), step(models.call)
    for _ in range(2):
        assert_close(steps[0](model), steps[1](plain), 0.02)
    assert_close(nnx.state(model, nnx.BatchStat), nnx.state(plain, nnx.BatchStat), 0.01)


@pytest.mark.parametrize("how", ["autocast", "activations", "quantization_aware"])
def test_a_whole_nnx_step_updates_the_parameters(how):
    def step(model, optimizer, x):
        optimizer.update(model, nnx.grad(lambda m: ((m(x) - x) ** 2).mean())(model))

    def moved(step):
        model = nnx.Linear(64, 64, rngs=nnx.Rngs(0))
        optimizer, start = (
            nnx.Optimizer(model, optax.sgd(1e-3, 0.9), wrt=nnx.Param),
            model.kernel[...],
        )
        for _ in range(2):
            step(model, optimizer, normal(8, 64))
        assert optimizer.step[...] == 2
        return model.kernel[...] - start

    if how == "quantization_aware":
        changed = lp.quantization_aware(step, lp.Recipe("int8"))
    else:
        changed = lp.autocast(step, "float16", activations=how == "activations")
    assert_close(moved(nnx.jit(changed)), moved(nnx.jit(step)), 0.01)


def test_a_quantized_nnx_weight_cannot_be_assigned():
    def double(model, x):
        model.kernel[...] *= 2
        return model(x)

    model, x = nnx.Linear(64, 4, rngs=nnx.Rngs(0)), normal(2, 64)
    with pytest.raises(ValueError, match="holds a QuantizedArray"):
        lp.quantized(double)(lp.quantize_model(models.call, model, x, "int8"), x)


def test_equinox_state_passes_through():
    norm, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(64, "batch", mode="batch")

    def fn(w, x, state):
        return jax.vmap(norm, (0, None), (0, None), "batch")(x @ w, state)

    w, x = normal(64, 64), normal(8, 64, seed=1)
    with jax.default_matmul_precision("highest"):  # under which it is traced twice
        got = lp.autocast(fn, "f16")(w, x, state)
    assert_close(got, fn(w, x, state), 2e-3)


def linen_part(layers):
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            return lp.autocast(
                lambda x: layers(nn.Dense(4), lambda: nn.BatchNorm(False), x), "f16"
            )(x)

    return Net().init, lambda v, x: Net().apply(v, x, mutable=["batch_stats"])[0]


def haiku_part(layers):
    def net(x):
        def norm():
            return lambda x: hk.BatchNorm(False, False, 0.9)(x, True)

        return lp.autocast(lambda x: layers(hk.Linear(4), norm, x), "f16")(x)

    init, apply = hk.transform_with_state(net)
    return init, lambda v, x: apply(*v, None, x)[0]


@pytest.mark.parametrize("part", [linen_part, haiku_part])
def test_a_part_of_a_module(part):
    x, (init, apply) = normal(8, 64), part(lambda dense, _, x: dense(x))
    variables = jax.jit(init)(KEY, x)
    w = np.float32(jax.tree.leaves(variables)[1].astype("f2"))
    assert_close(apply(variables, x), np.float32(x.astype("f2")) @ w, 1e-6)
    init, apply = part(lambda dense, norm, x: norm()(dense(x)))
    with pytest.raises(ValueError, match="whole model's apply"):
        apply(init(KEY, x), x)


def test_an_lstm_runs_packed():
    model, x = nn.RNN(nn.OptimizedLSTMCell(32)), normal(2, 3, 32)
    small = quantize(model.apply, models.filled(lambda: model.init(KEY, x)), x, "mxfp4")
    rows = lp.explain(model.apply, small, x).rows
    assert [(row["scheme"], row["decodes"]) for row in rows] == [("mxfp4", [])] * 8
    assert_close(
        jax.jit(lp.quantized(model.apply))(small, x), model.apply(lp.dequantize_tree(small), x)
    )


@pytest.mark.parametrize(("dtype", "scan"), [(jnp.bfloat16, False), (jnp.float16, True)])
def test_narrow_activations_of_a_transformer(dtype, scan):
    fn, params, ids = models.linen(scan)
    narrow = lp.autocast(fn, dtype, activations=True)
    tolerance = 8 * float(jnp.finfo(dtype).eps)
    assert_close(value_and_grad(narrow, params, ids), value_and_grad(fn, params, ids), tolerance)


def test_a_policy_warns_of_the_updates_that_it_loses():
    with pytest.warns(UserWarning, match="BatchStat, RngCount are lost.*autocast"):
        lp.Policy("float16").cast_to_compute({"model": noisy()})
    lp.Policy("float16").cast_to_compute((nnx.Linear(2, 2, rngs=nnx.Rngs(0)), nnx.state(noisy())))


@pytest.mark.parametrize("scan", [False, True])
@pytest.mark.filterwarnings("ignore:.*a table that is also")
def test_quantize_tree_knows_attention(scan):
    fn, params, ids = models.linen(scan)
    by_name, by_use = jax.eval_shape(
        lambda: (
            lp.quantize_tree(params, {"kernel|embedding": "int4"}),
            lp.quantize_model(fn, params, ids, {".*": "int4"}),
        )
    )
    assert jax.tree.structure(by_name) == jax.tree.structure(by_use)
    assert (
        lp.quantize_tree({"query": {"kernel": np.ones((2, 64, 64), "f4")}}, "int4")["query"][
            "kernel"
        ].axis
        == -2
    )


def test_quantize_tree_warns_of_a_short_axis():
    _, params, _ = models.linen_convolutions()
    with pytest.warns(UserWarning, match=r"layers_1/kernel \(40\).*quantize_model"):
        jax.eval_shape(lambda: lp.quantize_tree(params, "int4"))


def test_a_file_with_another_axis_loads(tmp_path):
    params = {"query": {"kernel": jnp.asarray(normal(64, 2, 32))}}
    lp.save(tmp_path / "old", old := lp.quantize_tree(params, "nvfp4", axis=-2))
    loaded = lp.load(tmp_path / "old", like=lp.quantize_tree(params, "nvfp4"))
    np.testing.assert_array_equal(loaded["query"]["kernel"], old["query"]["kernel"])
