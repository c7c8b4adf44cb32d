import json
import os
import pathlib
import resource

import equinox as eqx
import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import optax
import pytest
import safetensors.numpy
from flax import nnx

import jaxlowp as lp

from helpers import ASYMMETRIC, assert_trees_equal, mutations, normal, read_header, write_header

VERSION_1 = pathlib.Path(__file__).with_name("version_1.safetensors")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "poids é.safetensors"


@pytest.fixture(scope="module")
def tree():
    custom = lp.Scheme(lp.FloatFormat(3, 1, infinity=False, nan=None), (4, 8))
    schemes = ["mxfp6_e3m2", "nvfp4", ASYMMETRIC, custom]
    return {
        "q": tuple(lp.quantize(normal(9, 21), scheme, axis=0) for scheme in schemes),
        "a/b": normal(2, 3).T,
        "a": {"b": normal(4)[::2], "naïve.w": [None, {}, {1: np.float16(2)}]},
        "__metadata__": np.array([1 + 2.0**-40, np.nan]),
        "narrow": [np.ones((0, 2), "f4"), *(np.ones(3, t) for t in (bool, "c8", "i8"))],
        "ml": [np.ones(3, getattr(ml_dtypes, t)) for t in ("bfloat16", "float8_e4m3fn", "int4")],
        "python": [3, 0.1, True, "text"],
    }


def test_a_tree_comes_back_without_a_template(path, tree):
    lp.save(path, tree)
    assert_trees_equal(lp.load(path), tree)
    with safetensors.safe_open(path, "numpy") as file:
        np.testing.assert_array_equal(file.get_tensor("q/1/data"), tree["q"][1].data)


def test_bare_leaves_and_keys(path):
    lp.save(path, jax.random.key(3))
    assert lp.load(path) == jax.random.key(3)
    lp.save(path, np.arange(3, dtype=">i2"))
    assert lp.load(path).tolist() == [0, 1, 2]


def test_version_1_still_opens():
    tree = lp.load(VERSION_1)
    assert np.asarray(tree["mxfp4"]).tolist() == [[1, -12, 0]]
    assert np.asarray(tree["nvfp4"]).tolist() == [[0.25], [-3], [0]]
    assert np.asarray(tree["offset"]).tolist() == [-1, 5.5, -1.5]
    assert (tree["rest"][0].dtype, tree["rest"][1:]) == (jnp.bfloat16, (7, None))


@pytest.mark.usefixtures("standard_promotion")
@pytest.mark.slow
def test_like_restores_other_pytrees(path):
    state = nnx.state(nnx.Linear(32, 4, rngs=nnx.Rngs(0)))
    tx = lp.dynamic_loss_scale(lp.quantize_state(optax.adam(0.1), "mxfp8"))
    tree = lp.quantize_tree(state, "mxfp4"), tx.init(state)
    lp.save(path, tree)
    assert_trees_equal(lp.load(path, like=jax.eval_shape(lambda: tree)), tree)
    assert lp.load(path)[0]["kernel"].shape == (32, 4)

    model, other = (eqx.nn.MLP(2, 2, 2, 1, key=jax.random.key(seed)) for seed in (0, 1))
    lp.save(path, model)
    assert eqx.tree_equal(lp.load(path, like=other), model)
    with pytest.raises(ValueError, match="activation was a function"):
        lp.load(path)


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_like_restores_shardings(path, make_mesh, kind):
    q = lp.quantize(normal(8, 64), "nvfp4")
    like = jax.device_put(q, lp.partition_specs(q, jax.NamedSharding(make_mesh(kind), jax.P("d"))))
    lp.save(path, like)
    loaded = lp.load(path, like=like)
    assert_trees_equal(loaded, q)
    assert [x.sharding for x in jax.tree.leaves(loaded)] == [
        x.sharding for x in jax.tree.leaves(like)
    ]


def test_like_refuses_a_difference_by_path(path):
    w = normal(2, 32)
    lp.save(path, {"a": {"w": lp.quantize(w, "mxfp4")}})
    for wrong, message in [
        ({"w": lp.quantize(w, "int8")}, "a/w is .* in mxfp4 .* but .* in int8"),
        ({"w": lp.quantize(w[:1], "mxfp4")}, r"a/w is float32\[2, 32\].* but float32\[1, 32\]"),
        ({"w": w}, "a/w is"),
        ({"v": w}, "a/v is in like, but not in the file"),
    ]:
        with pytest.raises(ValueError, match=message):
            lp.load(path, like={"a": wrong})


def test_a_failed_save_leaves_the_old_file(path):
    lp.save(path, [1])
    path.chmod(0o640)
    with pytest.raises(TypeError, match="0/x: Cannot save"):
        lp.save(path, [{"x": object()}])
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))  # acts as a full disk
    try:
        with pytest.raises(OSError, match=path.name):
            lp.save(path, np.zeros(1 << 21, "u1"))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (lp.load(path), os.listdir(path.parent)) == ([1], [path.name])
    lp.save(path, [2])
    assert path.stat().st_mode & 0o777 == 0o640


def with_length(header):
    return len(header).to_bytes(8, "little") + header


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[:-3], "truncated"),
        (lambda data: data[:100], "truncated"),
        (lambda data: b"", "truncated"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (lambda data: b"\xff" * 8 + data[8:], "over the limit"),
        (lambda data: with_length(b'{"a":' + b"[" * 100_000), "nested too deeply"),
        (lambda data: with_length(b"[" * 300 + b"]" * 300), "nested too deeply"),
        (lambda data: data.replace(b'"shape":[1,2]', b'"shape":[2,2]', 1), "shape"),
        (lambda data: data.replace(b'version\\": 1', b'version\\": 9'), "version is 9"),
        (lambda data: safetensors.numpy.save({"a": np.ones(1)}), "load_pretrained"),
    ],
)
def test_damage_is_named(path, damage, cause):
    path.write_bytes(damage(VERSION_1.read_bytes()))
    with pytest.raises(ValueError, match=f"{path.name}: .*{cause}"):
        lp.load(path)


@pytest.mark.slow
def test_fuzzed_files_load_whole_or_are_refused(path, tree):
    lp.save(path, [tree, jax.random.key(0)])
    header, data = read_header(path)
    description, refusals = json.loads(header["__metadata__"]["jaxlowp"]), []
    headers = [
        header | {"__metadata__": {"jaxlowp": json.dumps(d)}} for d in mutations(description, 400)
    ]
    for changed in headers + list(mutations(header, 200)):
        write_header(path, changed, data)
        try:
            loaded = lp.load(path)
        except ValueError as error:
            refusals += [str(error)]
        else:
            assert len(jax.tree.leaves(loaded)) == len(jax.tree.leaves(tree)) + 1
    assert all(message.startswith(str(path)) for message in refusals)
    assert len(refusals) > 300
