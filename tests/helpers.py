import contextlib
import copy
import json

import jax
import numpy as np

import jaxlowp as lp

MODES = ["nearest_even", "nearest_away", "toward_zero", "up", "down", "odd"]
MX = ["mxfp8_e4m3", "mxfp8_e5m2", "mxfp6_e2m3", "mxfp6_e3m2", "mxfp4"]
PRESETS = [*MX, "mxint8", "nvfp4", "int8", "fp8", "int4", "nf4", "fp8_block"]
GGUF = ["q4_0", "iq4_nl", "q5_1"]  # signed scales, a table without zero, float zero points
ASYMMETRIC = lp.Scheme("uint4", 16, scale_format="float16", zero_point=True)
COLLECTIVES = ["all-gather", "all-reduce", "all-to-all", "collective-permute"]


def jitted(fn, x, *args, **kwargs):
    """Passes x as an argument, since XLA folds constants without its run-time faults."""
    return jax.device_get(jax.jit(lambda x: fn(x, *args, **kwargs))(x))


def assert_same(got, want):
    """Equal in value and in the sign of zero. Any NaN equals any NaN."""
    with np.errstate(invalid="ignore"):
        got, want = np.asarray(got).astype(np.float64), np.asarray(want).astype(np.float64)
    assert got.shape == want.shape
    np.testing.assert_array_equal(got, want)
    np.testing.assert_array_equal(np.signbit(got[want == 0]), np.signbit(want[want == 0]))


def assert_trees_equal(got, want):
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        a, b = np.asarray(a), np.asarray(b)
        assert (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def random_floats(size, seed=0):
    """Uniform over bit patterns, so with subnormals and NaNs."""
    return np.random.default_rng(seed).integers(1 << 32, size=size, dtype=np.uint32).view("f4")


def round_trip(x, scheme, **options):
    return np.asarray(lp.dequantize(lp.quantize(x, scheme, **options)))


def sqnr(x, y):
    x, y = np.asarray(x).astype(np.float64), np.asarray(y).astype(np.float64)
    return 10 * np.log10((x**2).sum() / ((x - y) ** 2).sum())


def run_sharded(fn, *args):
    """The result, and the collectives that were needed for it."""
    compiled = jax.jit(fn).lower(*args).compile()
    return compiled(*args), {name for name in COLLECTIVES if name in compiled.as_text()}


_COMPILED = []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, *_, **__: _COMPILED.append(event) if "backend_compile" in event else None
)


@contextlib.contextmanager
def compilations():
    """Yields a list, which in the end has an entry for each program that was compiled."""
    start, seen = len(_COMPILED), []
    yield seen
    seen += _COMPILED[start:]


@contextlib.contextmanager
def flag_set(flag, value):
    before = jax.config.values[flag]
    jax.config.update(flag, value)
    try:
        yield
    finally:
        jax.config.update(flag, before)


def read_header(path):
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    return json.loads(data[8:end]), data[end:]


def write_header(path, header, data):
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def mutations(document, count):
    """Copies of a JSON document, each with one part removed or replaced."""

    def places(node, path):
        keys = (
            node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ()
        )
        return [p for key in keys for p in [(*path, key), *places(node[key], (*path, key))]]

    odd = [
        None,
        -1,
        0,
        3,
        2**70,
        1.5,
        True,
        "",
        "leaf",
        "re:(",
        "../x",
        [],
        [[]],
        [7, 7],
        {},
        {"a": 1},
    ]
    rng, paths = np.random.default_rng(0), places(document, ())
    for _ in range(count):
        node = changed = copy.deepcopy(document)
        *parents, last = paths[rng.integers(len(paths))]
        for key in parents:
            node = node[key]
        if (choice := rng.integers(len(odd) + 3)) < len(odd):
            node[last] = odd[choice]
        else:
            del node[last]
        yield changed


def at_one_address(*arrays):
    """Yields each array in turn in the same memory, which a CPU's JAX reads where it lies."""
    room = np.empty(arrays[0].nbytes + 64, np.uint8)
    place = room[-room.ctypes.data % 64 :][: arrays[0].nbytes].view(arrays[0].dtype)
    for x in arrays:
        place[:] = x.ravel()
        yield place.reshape(x.shape)


def assert_close(got, want, tolerance=2e-5):
    """In the norm over all leaves."""
    assert jax.tree.structure(got) == jax.tree.structure(want)
    pairs = list(zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True))
    assert all((a.shape, a.dtype) == (b.shape, b.dtype) for a, b in pairs)
    a, b = (
        np.concatenate([np.asarray(x, np.float64).ravel() for x in v])
        for v in zip(*pairs, strict=True)
    )
    assert np.linalg.norm(a - b) <= tolerance * np.linalg.norm(b)
