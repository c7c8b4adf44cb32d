"""Under FSDP, low precision cuts what is sent, and changes no result."""

import math
import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax

import jaxlowp as lp

from helpers import assert_close, normal

W, X = normal(128, 128) / 11, normal(512, 128, seed=1)


def plain(w, x):
    return x @ w


def layer(style, mesh, axis=0):
    rows, split = jax.NamedSharding(mesh, P("d")), P(*[None] * axis, "d")
    if style == "Explicit":
        return lambda w, x: jnp.dot(x, w, out_sharding=rows)
    if style == "Auto":
        return lambda w, x: lax.with_sharding_constraint(x @ w, rows)
    return jax.shard_map(
        lambda w, x: jnp.einsum("bk,nk->bn", x, lax.all_gather(w, "d", axis=axis, tiled=True).T),
        mesh=mesh,
        in_specs=(split, P("d")),
        out_specs=P("d"),
    )


def passes(fn):
    """The result and both gradients. `x` also serves as the result's gradient."""

    def run(w, x):
        y, back = jax.vjp(fn, w, x)
        return y, *back(x)

    return jax.jit(run)


def sent(text, operations):
    """The dtype and size of each result of these collectives."""
    results = " ".join(re.findall(rf"= (\(.*?\)|\S+) (?:{operations})\(", text))
    found = re.findall(r"([a-z]+\d+)\[([\d,]*)\]", results)
    return [(dtype, math.prod(map(int, re.findall(r"\d+", shape)))) for dtype, shape in found]


def check(wrap, style, mesh, most, axis=0):
    arguments = [
        jax.device_put(v, jax.NamedSharding(mesh, P(*[None] * a, "d")))
        for v, a in ((W, axis), (X, 0))
    ]
    compiled = passes(wrap(layer(style, mesh, axis))).lower(*arguments).compile()
    text = compiled.as_text()
    gathers = sent(text, "all-gather|all-to-all")
    size = sum(int(re.sub(r"\D", "", dtype)) * count for dtype, count in gathers) / 8
    assert 0 < size / W.size <= most
    sums = sent(text, "reduce-scatter|all-reduce")
    assert {dtype for dtype, count in sums if count >= W.size / 4} == {"f32"}
    assert_close(compiled(*arguments), passes(wrap(plain))(W, X), 2e-6)


def aware(recipe):
    def wrap(fn):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Activations in")
            return lp.quantization_aware(fn, recipe)

    return wrap


@pytest.mark.parametrize("activations", [False, True])
@pytest.mark.sampled(1)
def test_autocast_gathers_16_bits_in_shard_map(make_mesh, activations):
    check(lambda f: lp.autocast(f, "f16", activations=activations), "shard_map", make_mesh(), 2)


@pytest.mark.slow
def test_autocast_gathers_once_on_an_explicit_mesh(make_mesh):
    # A CPU widens the operands of its products, and would gather 4 bytes each time.
    mesh = make_mesh("Explicit")
    check(lambda f: lp.autocast(f, "f16"), "Explicit", mesh, 4)
    # On a GPU, a saved weight that is widened and narrowed again is gathered again.
    arguments = jax.device_put((W, X), jax.NamedSharding(mesh, P("d")))
    text = passes(lp.autocast(layer("Explicit", mesh), "f16")).lower(*arguments).as_text()
    assert "(tensor<128x128xf16>) -> tensor<128x128xf32>" not in text


@pytest.mark.parametrize(
    ("style", "recipe", "most"),
    [("Auto", lp.Recipe("mxfp4"), 1.1), ("Explicit", lp.Recipe("mxfp8", "int8"), 2.1)],
    ids=["Auto", "Explicit"],
)
@pytest.mark.slow
def test_xla_gathers_packed_weights(make_mesh, style, recipe, most):
    check(aware(recipe), style, make_mesh(style), most)


@pytest.mark.parametrize(("scheme", "axis", "most"), [("int8", 1, 2.2), ("nvfp4", 0, 1.4)])
@pytest.mark.slow
def test_the_backward_weight_is_quantized_before_its_gather(make_mesh, scheme, axis, most):
    """Its scales are those of the whole weight, also where they span the shards."""
    check(aware(lp.Recipe(scheme, gradients="mxfp8")), "shard_map", make_mesh(), most, axis)


@pytest.mark.slow
def test_a_dividing_tensor_scale_is_that_of_the_whole_weight(make_mesh):
    scheme = lp.get_scheme("nvfp4", tensor_scale="divide")
    check(aware(lp.Recipe(scheme, gradients="mxfp8")), "shard_map", make_mesh(), 1.4)


@pytest.mark.slow
def test_a_recipe_follows_a_weight_that_autocast_gathers(make_mesh):
    fn = aware(lp.Recipe("mxfp8", "mxfp4"))
    got = jax.jit(fn(lp.autocast(layer("shard_map", make_mesh()), "f16")))(W, X)
    assert_close(got, jax.jit(fn(lp.autocast(plain, "f16")))(W, X))


@pytest.mark.slow
def test_tensor_parallel_weights_stay_where_they_are(make_mesh):
    """Both products have one shape, and so share a traced function."""
    mesh, q = make_mesh(), lp.quantize(W, "mxfp4", axis=0)
    up, down = (
        jax.device_put(q, lp.partition_specs(q, jax.NamedSharding(mesh, spec)))
        for spec in (P(None, "d"), P("d"))
    )
    fn = jax.jit(lp.quantized(lambda up, down, x: x @ up @ down))
    compiled = fn.lower(up, down, X).compile()
    text = compiled.as_text()
    assert not sent(text, "all-gather|all-to-all")
    assert sent(text, "all-reduce") == [("f32", X.size)]
    assert_close(compiled(up, down, X), X @ np.asarray(q) @ np.asarray(q))
