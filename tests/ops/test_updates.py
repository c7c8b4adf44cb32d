import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxlowp as lp

from helpers import ASYMMETRIC, assert_same, assert_trees_equal, normal, run_sharded, sqnr


def updated(x, index, values, scheme, axis):
    """What quantizing the updated floats gives, under the old tensor scale."""
    new, scale = x.copy(), lp.quantize(x, scheme, axis=axis).tensor_scale
    new[index] = values
    return lp.quantize(new, scheme, axis=axis, tensor_scale=scale)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scheme", "axis", "index"),
    [
        ("int8", -1, np.s_[:, 5]),
        ("mxfp4", -1, np.s_[-1, ::-3, 32:]),
        ("mxfp6_e2m3", 1, np.s_[..., 32:64, 7]),
        ("nvfp4", -1, np.s_[1, 3:5]),
        ("nvfp4", 0, np.s_[:, 2, 1:4]),
        (ASYMMETRIC, -2, np.s_[:2, 64:]),
        (lp.Scheme("int4", (8, 16)), -1, np.s_[2, 8:24, 16:]),
        (lp.Scheme("e4m3", "tensor"), -1, 1),
        ("mxfp4", -1, np.s_[2:2]),
    ],
    ids=str,
)
def test_only_the_indexed_blocks_change(scheme, axis, index):
    x = normal(3, 70, 75)
    values = normal(*x[index].shape[-2:], seed=1) * (0.5 if scheme == "nvfp4" else 3)
    got = lp.quantize(x, scheme, axis=axis).at[index].set(values)
    assert_trees_equal(got, updated(x, index, values, scheme, axis))


@pytest.mark.parametrize("scheme", ["int8", "nvfp4"])
@pytest.mark.sampled(1)
def test_traced_integers_and_slices(scheme):
    x, values = normal(3, 2, 9, 32), normal(2, 4, 32, seed=1) / 2
    q, write = lp.quantize(x, scheme), jax.jit(lambda q, i, j: q.at[i, :, j : j + 4].set(values))
    for i, j in [(1, 3), (-1, -6)]:
        want = updated(x, np.s_[i, :, j : j + 4], values, scheme, -1)
        assert_trees_equal(write(q, i, j), want)
    assert_trees_equal(write(q, 0, 7), updated(x, np.s_[0, :, 7:], values[:, :2], scheme, -1))
    for outside in (3, -4):
        assert_trees_equal(write(q, outside, 0), q)


def test_special_values_and_a_scalar():
    q = lp.quantize(normal(4, 64).astype(jnp.bfloat16), "mxfp4")
    want = np.asarray(q, np.float32)
    want[1], want[2, :32] = 0, np.nan
    assert_same(q.at[1].set(0).at[2, :32].set(np.inf), want)


@pytest.mark.parametrize("scheme", ["mxfp4", "nvfp4"])
@pytest.mark.sampled(1)
def test_a_donated_cache_is_updated_in_place(scheme):
    cache = jax.eval_shape(lambda: lp.quantize(jnp.zeros((8, 4096, 128)), scheme))
    write = jax.jit(lambda cache, i, token: cache.at[:, i].set(token), donate_argnums=0)
    memory = write.lower(cache, 0, normal(8, 128)).compile().memory_analysis()
    assert memory.alias_size_in_bytes == cache.nbytes
    assert memory.temp_size_in_bytes < cache.nbytes / 50


@pytest.mark.parametrize(
    ("index", "error", "message"),
    [
        (np.s_[:, 16:48], ValueError, "would cut a block"),
        (np.s_[:, 3], ValueError, "would cut a block"),
        (np.s_[:, ::2], ValueError, "would cut a block"),
        (np.s_[[0, 1]], TypeError, "integers and slices"),
        (np.s_[None], TypeError, "integers and slices"),
        (True, TypeError, "integers and slices"),
        (4, IndexError, "out of range"),
        (np.s_[0, :, 0], IndexError, "Too many"),
        (np.s_[:2], ValueError, r"shape \(3,\), but the index selects \(2, 64\)"),
    ],
)
def test_bad_indices(index, error, message):
    with pytest.raises(error, match=message):
        lp.quantize(normal(4, 64), "mxfp4").at[index].set(np.ones(3))


def test_a_traced_index_along_the_blocks_is_refused():
    q = lp.quantize(normal(4, 64), "mxfp4")
    with pytest.raises(ValueError, match="traced index could cut"):
        jax.jit(lambda i: q.at[:, i : i + 32].set(np.ones(32)))(0)


def test_astype_changes_what_it_decodes_to():
    q = lp.quantize(normal(8, 64), "int4")
    narrow = q.astype(jnp.bfloat16)
    assert narrow.data is q.data
    assert_trees_equal(lp.dequantize(narrow), np.asarray(q).astype(jnp.bfloat16))
    with pytest.raises(TypeError, match="float dtype"):
        q.astype(np.int8)


@pytest.mark.parametrize(
    "far",
    [np.uint32(2**32 - 2), np.uint64(2**64 - 2), np.int64(2**32 + 1), np.int64(1 - 2**40)],
    ids=str,
)
@pytest.mark.sampled(1)
def test_wide_indices_do_not_wrap_into_range(far):
    q, row = lp.quantize(normal(4, 8), "int8"), np.ones((2, 8), "f4")
    dense, end = np.asarray(q), -1 if far > 0 else 0
    for ids in (np.array([far]), [int(far)]):
        assert_same(q[ids], dense[[end]])
        assert_same(q[1, ids], dense[1, [end]])

    @jax.jit
    def use(q, i):
        return q[i], q[:, i], q.at[i].set(1.0), q.at[i:].set(row) if far > 0 else q.at[:i].set(row)

    jax.config.update("jax_enable_x64", far.itemsize == 8)
    try:
        first, second, *written = use(q, far)
    finally:
        jax.config.update("jax_enable_x64", False)
    assert_same(first, dense[end])
    assert_same(second, dense[:, end])
    assert_trees_equal(written, [q, q])


def test_eager_calls_compile_once_for_every_index(caplog):
    x = normal(8, 128)
    q, indices = (
        lp.quantize(x, "mxfp4"),
        lambda i: [i, np.s_[i : i + 2], np.s_[i : i + 4 : 2], np.s_[:, 32 * i : 32 * i + 32]],
    )
    for i in range(3):
        with jax.log_compiles(i > 0):
            results = [(q.at[index].set(3.0), q[index]) for index in indices(i)]
    assert "Compiling" not in caplog.text
    for index, (written, part) in zip(indices(2), results, strict=True):
        want = np.asarray(q)
        assert_same(part, want[index])
        want[index] = 3
        assert_same(written, want)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_a_sharded_cache_stays_where_it_is(make_mesh, kind):
    x, token = normal(4, 8, 32), normal(4, 32, seed=1) / 2
    with jax.set_mesh(make_mesh(kind)):
        cache = lp.quantize(jax.device_put(x, jax.P("d")), "nvfp4")
        new, collectives = run_sharded(lambda q, i, v: q.at[:, i].set(v), cache, 2, token)
    assert new.data.sharding.spec[0] == "d"
    assert "all-gather" not in collectives
    assert_trees_equal(new, updated(x, np.s_[:, 2], token, "nvfp4", -1))


@pytest.mark.parametrize("kind", ["multiply", "divide"])
@pytest.mark.sampled(1)
def test_a_cache_of_zeros_grows_with_what_is_written(kind):
    scheme = lp.get_scheme("nvfp4", tensor_scale=kind)
    sizes = np.float32([[1, 1e-20], [0, 1e-21], [30, 1e-20], [900, 3e-20], [2, 1e-20]])
    tokens = normal(5, 2, 256) * sizes[..., None]

    def append(cache, entry):
        cache = cache.at[:, entry[0]].set(entry[1])
        return cache, lp.dequantize(cache)

    empty = lp.quantize(np.zeros((2, 5, 256), "f4"), scheme)
    history = np.asarray(jax.lax.scan(append, empty, (np.arange(5), tokens))[1])
    for i, head in np.ndindex(5, 2):
        assert not sizes[i, head] or sqnr(tokens[i, head], history[i, head, i]) > 18
        assert_same(history[-1, head, i], history[i, head, i])
    assert not history[-1, 0, 1].any()


def test_a_tensor_scale_grows_only_when_it_must():
    q = lp.quantize(normal(4, 32), "nvfp4", tensor_scale=100 / (6 * 448))
    write = jax.jit(lambda q, i, value: q.at[i].set(value))
    for i, value, growth in [(1, 100, 1), (1, 101, 2), (1, np.inf, 1), (1, np.nan, 1), (4, 1e9, 1)]:
        assert write(q, i, np.float32(value)).tensor_scale == growth * q.tensor_scale
    # Blocks that fall below the range of the scales vanish, and NaN stays.
    huge = np.asarray(write(write(q, 0, np.float32(np.nan)), 1, np.float32(3e38)))
    np.testing.assert_allclose(huge[:, 0], [np.nan, 3e38, 0, 0], rtol=0.07)


@pytest.mark.slow
def test_tensor_scales_of_rows_and_of_blocks_along_a_stack_grow():
    rows = jax.vmap(lambda row: lp.quantize(row, "nvfp4"))(np.zeros((3, 32), "f4"))
    values = normal(2, 32) * np.float32([[1e-9], [1e9]])
    for want, got in zip(values, rows.at[1:].set(values)[1:], strict=True):
        assert sqnr(want, got) > 18
    stack, values = lp.quantize(np.zeros((32, 2, 4), "f4"), "nvfp4", axis=0), normal(16, 2, 4)
    assert sqnr(values, stack.at[16:].set(values)[16:]) > 18
