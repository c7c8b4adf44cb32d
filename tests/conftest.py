import collections
import gc
import hashlib
import os

os.environ.setdefault("XLA_FLAGS", "--xla_force_host_platform_device_count=4")

import jax
import pytest

from jaxlowp.ops import choose

jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")
gc.set_threshold(100_000, 50, 100)  # by default, scanning JAX's caches takes a sixth of the time
MOST_CASES = 4  # of a slow test, in each half


def pytest_addoption(parser):
    parser.addoption(
        "--half", type=int, choices=[1, 2], help="run this half, with slow sweeps thinned"
    )


def pytest_collection_modifyitems(config, items):
    # The longest go first, or one worker would end with them while the other idles.
    items.sort(key=lambda item: not item.get_closest_marker("notebooks"))
    if half := config.getoption("--half"):
        chosen = set(share_of(items, half))
        items[:] = [item for item in items if item in chosen]


def share_of(items, half):
    """It goes by each case's name, so it is the same in every environment."""
    taken = collections.Counter()
    for digest, item in sorted(
        ((hashlib.sha256(item.nodeid.encode()).digest(), item) for item in items),
        key=lambda pair: pair[0],
    ):
        if item.get_closest_marker("notebooks"):
            yield item
        elif digest[0] % 2 == half - 1:
            taken[test := item.nodeid.partition("[")[0]] += 1
            thinned = item.get_closest_marker("slow") and not item.get_closest_marker("unthinned")
            if not thinned or taken[test] <= MOST_CASES:
                yield item


@pytest.fixture
def x64():
    jax.config.update("jax_enable_x64", True)
    yield
    jax.config.update("jax_enable_x64", False)


@pytest.fixture
def standard_promotion():
    """For tests that run Flax or optax.adam, which rely on it."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


@pytest.fixture
def make_mesh():
    if jax.device_count() < 4:
        pytest.skip("needs four devices")

    def make(kind="Auto"):
        axis_type = getattr(jax.sharding.AxisType, kind)
        return jax.make_mesh((4,), ("d",), (axis_type,), devices=jax.devices()[:4])

    return make


@pytest.fixture
def use_backend(monkeypatch):
    """Makes every operation take one backend's implementations, whatever the device."""

    def use(backend):
        monkeypatch.setattr(choose, "backend_for", lambda *_: backend)
        jax.clear_caches()

    yield use
    jax.clear_caches()
