"""`quantized(updates=True)`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxlowp as lp

from helpers import assert_close, assert_trees_equal, normal, sqnr

CACHE, NEW = normal(2, 8, 64), normal(2, 3, 64, seed=1)
SCHEMES = ["q8_0", "int8", "mxfp4", "q4_1", lp.get_scheme("q4_0", hadamard=32)]


def in_a_loop(cache, new, t):
    return lax.fori_loop(0, 3, lambda i, cache: cache.at[:, t + i].set(new[:, i]), cache)


WRITES = {
    "slice": lambda cache, new, t: lax.dynamic_update_slice(cache, new, (0, t, 0)),
    "rows": lambda cache, new, t: cache.at[:, t + jnp.arange(3)].set(new),
    "each sample": lambda cache, new, t: jax.vmap(
        lambda cache, new, t: lax.dynamic_update_slice(cache, new, (t, 0))
    )(cache, new, t + jnp.arange(2)),
    "past the end": lambda cache, new, t: cache.at[:, t + 4 + jnp.arange(3)].set(new, mode="drop"),
    "scan": in_a_loop,
    "while": lambda cache, new, t: lax.fori_loop(
        0, t, lambda i, cache: cache.at[:, i].set(new[:, i]), cache
    ),
    "layers": lambda cache, new, t: lax.map(lambda x: x[0].at[t].set(x[1][0]), (cache, new)),
}


@pytest.mark.parametrize("scheme", SCHEMES, ids=lambda s: lp.get_scheme(s).name)
@pytest.mark.parametrize("name", WRITES)
@pytest.mark.sampled(2)
def test_only_what_is_written_is_quantized(name, scheme):
    def step(cache, new, t):
        cache = WRITES[name](cache, new, t)
        return cache, jnp.einsum("bqd,btd->bqt", new, cache)

    cache, scores = jax.jit(lp.quantized(step, updates=True))(lp.quantize(CACHE, scheme), NEW, 2)
    want = lp.quantize(WRITES[name](jnp.asarray(CACHE), jnp.asarray(NEW), 2), scheme)
    assert_trees_equal(cache, want)
    assert_close(scores, np.einsum("bqd,btd->bqt", NEW, np.asarray(want)))


def test_a_write_that_cuts_a_block_is_right_and_warned_of():
    q = lp.quantize(CACHE, "q8_0")
    with pytest.warns(UserWarning, match="decoded and quantized whole"):
        got = lp.quantized(lambda cache: cache.at[0, 0, 5].set(9), updates=True)(q)
    assert_trees_equal(got, lp.quantize(q.dequantize().at[0, 0, 5].set(9), "q8_0"))


def test_the_option_is_never_ignored():
    q = lp.quantize(CACHE, "q8_0")
    with pytest.warns(UserWarning, match="updates has no effect"):
        lp.quantized(lambda cache: cache @ NEW[0, 0], updates=True)(q)
    with pytest.warns(UserWarning, match="pass updates=True"):
        lp.quantized(WRITES["slice"])(q, NEW, 2)


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["q8_0", "int8", "q4_0"])
def test_a_donated_step_holds_no_float_copy_of_the_cache(scheme):
    def step(cache, new, t):
        keys, values = (lax.dynamic_update_slice(x, new, (0, t, 0, 0)) for x in cache)
        weights = jax.nn.softmax(jnp.einsum("bqhd,bthd->bhqt", new, keys))
        return (keys, values), jnp.einsum("bhqt,bthd->bqhd", weights, values)

    q = jax.eval_shape(lambda: lp.quantize(jnp.zeros((4, 4096, 8, 128)), scheme))
    step = jax.jit(lp.quantized(step, updates=True), donate_argnums=0)
    compiled = step.lower((q, q), normal(4, 1, 8, 128), 3).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < q.nbytes


@pytest.mark.slow
@pytest.mark.usefixtures("standard_promotion")
@pytest.mark.parametrize("scheme", ["q8_0", lp.get_scheme("int8", hadamard=32)], ids=["q8_0", "h"])
def test_the_caches_of_linen_and_nnx(scheme):
    nn, nnx = (pytest.importorskip(f"flax.{name}") for name in ("linen", "nnx"))
    x, tokens = normal(2, 4, 64), [np.s_[:, t : t + 1] for t in range(4)]

    layer = nn.MultiHeadDotProductAttention(2, decode=True)
    wide = layer.init(jax.random.key(0), x)
    packed = start = lp.quantize_tree(wide, {"cached_": scheme})
    step = jax.jit(lp.quantized(lambda v, x: layer.apply(v, x, mutable="cache"), updates=True))
    for token in tokens:
        (want, a), (got, b) = layer.apply(wide, x[token], mutable="cache"), step(packed, x[token])
        wide, packed = wide | a, packed | b
        assert 35 < sqnr(want, got) < 60
    assert jax.tree.structure(packed) == jax.tree.structure(start)

    wide = nnx.MultiHeadAttention(2, 64, decode=True, rngs=nnx.Rngs(0))
    wide.init_cache(x.shape)
    packed = lp.quantize_tree(nnx.clone(wide), {"cached_": scheme})
    step = nnx.jit(lp.quantized(lambda layer, x: layer(x), updates=True))
    for token in tokens:
        assert 35 < sqnr(wide(x[token]), step(packed, x[token])) < 60
    assert sum(x.dtype.itemsize == 1 and x.size == 512 for x in jax.tree.leaves(packed)) == 2
