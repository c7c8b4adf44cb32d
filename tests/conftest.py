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
MOST_CASES = 3  # of a slow test, in each half


def pytest_addoption(parser):
    parser.addoption(
        "--half", type=int, choices=[1, 2], help="run this half, with slow sweeps thinned"
    )


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    mark_samples(items)
    yield  # to pytest, which applies -m and -k
    # The longest go first, or one worker would end with them while the other idles.
    items.sort(key=lambda item: not item.get_closest_marker("notebooks"))
    if half := config.getoption("--half"):
        chosen = set(share_of(items, half))
        items[:] = [item for item in items if item in chosen]


def digest(item):
    """Cases are chosen by their names, so they are the same in every environment."""
    return hashlib.sha256(item.nodeid.encode()).digest()


def mark_samples(items):
    taken = collections.Counter()
    for item in sorted(items, key=digest):
        if sampled := item.get_closest_marker("sampled"):
            item.add_marker("slow")
            taken[item.function] += 1
            if taken[item.function] <= sampled.args[0]:
                item.add_marker("quick")


def share_of(items, half):
    taken = collections.Counter()
    for item in sorted(items, key=digest):
        if item.get_closest_marker("notebooks"):
            yield item
        elif digest(item)[0] % 2 == half - 1:
            taken[item.function] += 1
            thinned = item.get_closest_marker("slow") and not item.get_closest_marker("unthinned")
            if not thinned or taken[item.function] <= MOST_CASES:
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
