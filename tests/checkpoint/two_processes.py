"""What each of two processes runs for `test_processes.py`."""

import pathlib
import sys

import jax
import numpy as np
import pytest
from jax.experimental.multihost_utils import process_allgather

import jaxlowp as lp

rank, port, folder = int(sys.argv[1]), sys.argv[2], pathlib.Path(sys.argv[3])
rng = np.random.default_rng(0)
w, x = rng.standard_normal((64, 128), np.float32), rng.standard_normal((256, 128), np.float32)
address = f"127.0.0.1:{port}"
jax.distributed.initialize(
    address, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=address
)
mesh = jax.make_mesh((2,), ("d",), (jax.sharding.AxisType.Auto,))
rows, everywhere = jax.NamedSharding(mesh, jax.P("d")), jax.NamedSharding(mesh, jax.P())


def whole(tree):
    return process_allgather(tree, tiled=True)


def spread(host):
    return jax.make_array_from_callback(host.shape, rows, host.__getitem__)


def like(leaf, sharding):
    return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)


spoiled, small = np.where(w == w[-1, -1], np.nan, w), lp.quantize(w, "mxfp4")
tree = {"key": jax.random.key(7), "nan": spoiled, "q": small, "w": w}
lp.save(path := folder / f"{rank}.safetensors", tree)
template = jax.tree.map(lambda leaf: like(leaf, rows if leaf.ndim else everywhere), tree)
loaded = lp.load(path, like=template)
assert loaded["key"].sharding.device_set == everywhere.device_set
np.testing.assert_array_equal(jax.random.key_data(loaded["key"]), [0, 7])
np.testing.assert_array_equal(whole(loaded["nan"]), spoiled)
np.testing.assert_array_equal(whole(loaded["q"].data), small.data)

assert lp.nonfinite_leaves(loaded | {"bad": lp.quantize(loaded["nan"], "int8")}) == ["bad", "nan"]
assert lp.compare(loaded["w"], "nvfp4").totals == [pytest.approx(lp.compare(w, "nvfp4").totals[0])]

lp.save(path, [loaded["key"], jax.device_put(loaded["w"], everywhere)])
np.testing.assert_array_equal(lp.load(path)[1], w)
with pytest.raises(ValueError, match=r"nan: .*orbax"):
    lp.save(path, loaded)
with pytest.raises(ValueError, match=r"q\.weight: .*orbax"):
    lp.save_pretrained(folder / f"no{rank}", {"q.weight": loaded["q"]}, {})

lp.save_pretrained(model := folder / f"model{rank}", {"a.weight": w, "b.weight": spoiled}, {})
weights = lp.load_pretrained(model, shardings=rows, rules={"a": "nvfp4"})
assert weights["a.weight"].data.sharding.shard_shape((64, 64)) == (32, 64)
np.testing.assert_array_equal(whole(weights["a.weight"].data), lp.quantize(w, "nvfp4").data)
np.testing.assert_array_equal(whole(weights["b.weight"]), spoiled)


x = x[:, :8] @ x[:8]  # inputs that are unrelated would leave nothing to gain


def calibrated(w, x):
    params = {"a": w, "b": w * 2}
    q = lp.quantize_calibrated(lambda p, x: x @ p["a"].T @ p["b"], params, [x], "mxfp4")
    return whole(q["a"].data) if isinstance(w, jax.Array) else np.asarray(q["a"].data)


assert (calibrated(spread(w), spread(x)) == calibrated(w, x)).mean() > 0.99
assert (calibrated(w, x) != np.asarray(small.data)).mean() > 0.05
