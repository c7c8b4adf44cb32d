import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxlowp as lp

from helpers import ASYMMETRIC, PRESETS, assert_same, assert_trees_equal, normal


@pytest.mark.parametrize(
    ("name", "bits"), [("mxfp4", 4.25), ("mxfp6_e2m3", 6.25), ("mxfp8", 8.25), ("nf4", 4.5)]
)
def test_storage_is_packed(name, bits):
    q = jax.eval_shape(lambda x: lp.quantize(x, name), normal(64, 256))
    assert q.nbytes == sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(q)) == 2048 * bits
    assert repr(q).endswith(f"axis=-1, {bits} bits a value)")


@pytest.mark.parametrize("scheme", [*PRESETS[3:], ASYMMETRIC], ids=str)
@pytest.mark.slow
def test_stacked_layers_survive_vmap_and_scan(scheme):
    x = normal(3, 37, 8) * np.float32([1, 100, 1e-2])[:, None, None]
    q = lp.quantize(x, scheme, axis=-2)
    assert_trees_equal(jax.vmap(lambda w: lp.quantize(w, scheme, axis=0))(x), q)
    assert_same(jax.lax.map(lp.dequantize, q), q)


@pytest.mark.slow
@pytest.mark.parametrize(
    "scheme", ["mxfp6_e2m3", "nvfp4", lp.Scheme("int4", (4, 8)), ASYMMETRIC], ids=str
)
@pytest.mark.parametrize("axis", [0, 1])
def test_indexing_and_transposing(scheme, axis):
    q = lp.quantize(normal(41, 19), scheme, axis=axis)
    dense, ids = np.asarray(q), np.array([[0, 40], [-3, 17]])
    assert_same(q.T, dense.T)
    assert_same(jax.jit(lambda q, ids: q[ids])(q, ids), dense[ids])
    for index in (np.s_[3:11:2, :5], np.s_[..., 1]):
        assert_same(q[index], dense[index])
    with pytest.raises(IndexError):
        q[41]


def test_a_lookup_decodes_only_its_rows():
    q = jax.eval_shape(lambda x: lp.quantize(x, "nvfp4"), jax.ShapeDtypeStruct((8192, 256), "f4"))
    compiled = jax.jit(lambda q, ids: q[ids]).lower(q, np.arange(4)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 20_000


def test_from_codes_wraps_without_change():
    q = lp.quantize(normal(5, 37), "nvfp4")
    native = np.asarray(q.scales).view(jnp.float8_e4m3fn)
    wrap = lp.QuantizedArray.from_codes
    assert_trees_equal(wrap(q.codes, native, "nvfp4", tensor_scale=q.tensor_scale), q)
    with pytest.raises(ValueError, match="needs tensor_scale"):
        wrap(q.codes, q.scales, "nvfp4")
    with pytest.raises(ValueError, match=r"scales has shape \(5, 3\).*\(5, 2\)"):
        wrap(q.codes, q.scales, "mxfp4")


def test_a_dividing_tensor_scale_is_a_true_division():
    rng = np.random.default_rng(0)
    scales, by = rng.integers(1, 127, (64, 64), np.uint8), np.float32(13.7)
    scheme = lp.get_scheme("nvfp4", tensor_scale="divide")
    q = lp.QuantizedArray.from_codes(np.full((64, 1024), 5), scales, scheme, tensor_scale=by)
    assert_same(np.asarray(q)[:, ::16], 3 * (scales.view(jnp.float8_e4m3fn).astype("f4") / by))


def test_donation():
    q = lp.quantize(normal(8, 64), "nvfp4")
    want = np.asarray(q)
    assert_same(jax.jit(lambda q: q, donate_argnums=0)(q), want)


def test_rows_stacked_under_scales_that_span_rows_are_refused(tmp_path):
    tiled, two_level = (
        jax.vmap(lambda row, name=name: lp.quantize(row, name))(normal(4, 8))
        for name in ("fp8_block", "nvfp4")
    )
    with pytest.raises(ValueError, match="scales has shape"):
        lp.dequantize(tiled)
    with pytest.raises(ValueError, match="tensor scale for each row"):
        lp.save(tmp_path / "q", two_level)


@pytest.mark.parametrize(("shape", "axis"), [((20, 19), -1), ((2, 20, 19), -2)])
@pytest.mark.parametrize("tile", [(6, 8), (1, 16)])
@pytest.mark.sampled(1)
def test_oblong_tiles_follow_their_axes(tile, shape, axis):
    rng, ids = np.random.default_rng(0), np.array([1, 7, 19])
    rows, columns = np.arange(20) // tile[0], np.arange(19) // tile[1]
    codes = rng.integers(8, size=shape)
    scales = rng.integers(1, 99, (*shape[:-2], rows[-1] + 1, columns[-1] + 1)).astype("f4")
    want = codes * scales[..., rows, :][..., columns]
    q = lp.QuantizedArray.from_codes(codes, scales, lp.Scheme("int4", tile), axis=axis)

    def look_up(table, ids):
        return table[..., ids, :], table.mT[..., ids]

    got = jax.jit(lambda q, ids: (*lp.quantized(look_up)(q, ids), q[ids // 10]))(q, ids)
    for part, right in zip(got, (*look_up(want, ids), want[ids // 10]), strict=True):
        assert_same(part, right)


def test_comparing_values_is_refused_and_identity_works():
    q, twin = (lp.quantize(normal(2, 8), "int8") for _ in range(2))
    for other in (0, np.float32(1), np.asarray(q), jnp.zeros((2, 8)), [0.0] * 8):
        for compare in (operator.eq, operator.ne):
            for pair in ((q, other), (other, q)):
                with pytest.raises(TypeError, match="dequantize"):
                    compare(*pair)
    with pytest.raises(TypeError, match="dequantize"):
        jax.jit(operator.eq)(q, np.asarray(q))
    assert q in [None, "auto", (), q]
    assert {q: 1, twin: 2}[twin] == 2
    with pytest.warns(UserWarning, match="dequantize"):
        assert [twin, q].index(q) == 1


@pytest.mark.parametrize("scheme", ["int8", "nvfp4"])
@pytest.mark.sampled(1)
def test_scales_that_a_cast_of_the_tree_narrowed_are_named(scheme, tmp_path):
    q = jax.tree.map(
        lambda x: x.astype(jnp.bfloat16) if x.dtype == np.float32 else x,
        lp.quantize(normal(8, 32), scheme),
    )
    uses = [
        lp.dequantize,
        lambda q: q[1],
        lambda q: q.at[1].set(0.0),
        lambda q: q @ np.ones(32, "f4"),
        lambda q: np.ones(32, "f4") @ q.T,
        lp.quantized(lambda w: jnp.ones(32) @ w.T),
        lp.quantized(lambda w: w[np.arange(2)]),
        lp.quantized(lambda w: w.reshape(2, 4, 32) @ jnp.ones(32)),
        lambda q: lp.save(tmp_path / "q", {"w": q}),
        lambda q: lp.save_pretrained(tmp_path / "model", {"proj.weight": q}, {}),
    ]
    for use in uses:
        with pytest.raises(TypeError, match=r"scales? has dtype bfloat16.*Policy"):
            use(q)


def test_dequantize_and_block_until_ready():
    q = lp.QuantizedArray.from_codes(np.array([1, 7]), np.array([128]), "mxfp4")
    assert q.block_until_ready() is q
    assert_trees_equal(q.dequantize(), np.float32([1, 12]))
    assert_trees_equal(q.dequantize("float16"), np.float16([1, 12]))
