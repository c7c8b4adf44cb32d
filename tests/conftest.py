import collections
import gc
import hashlib
import os
import shutil
import subprocess

os.environ.setdefault("XLA_FLAGS", "--xla_force_host_platform_device_count=4")

import jax
import pytest

from jaxlowp.ops import choose
from jaxlowp.training import misuse

jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")
gc.set_threshold(100_000, 50, 100)  # by default, scanning JAX's caches takes a sixth of the time


def pytest_addoption(parser):
    parser.addoption("--seed", help="decides which cases of a sweep run. By default, the commit")
    parser.addoption(
        "--shard",
        default="1/1",
        metavar="I/N",
        help="deal each test function's cases into N shards, and run one. The first gets a case "
        "of every function",
    )


def pytest_configure(config):
    if config.option.seed is None:
        git = shutil.which("git") and subprocess.run(
            ["git", "rev-parse", "--short=7", "HEAD"], cwd=config.rootpath, capture_output=True
        )
        config.option.seed = (git and git.stdout.decode().strip()) or "0"


def pytest_terminal_summary(terminalreporter, config):
    terminalreporter.write_line(
        f"These cases: --seed {config.option.seed} --shard {config.option.shard}"
    )


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    for cases in sweeps(items, config.option.seed):
        if sampled := cases[0].get_closest_marker("sampled"):
            for case in cases[sampled.args[0] :]:
                case.add_marker("slow")
    yield  # to pytest, which applies -m and -k
    shard, count = map(int, config.option.shard.split("/"))
    chosen = {c for cases in sweeps(items, config.option.seed) for c in cases[shard - 1 :: count]}
    items[:] = [item for item in items if item in chosen]


def sweeps(items, seed):
    """Each test function's cases, shuffled by their names, so alike in every environment."""
    found = collections.defaultdict(list)
    for item in sorted(items, key=lambda i: hashlib.sha256(f"{seed}{i.nodeid}".encode()).digest()):
        found[item.function].append(item)
    return found.values()


@pytest.fixture(autouse=True)
def scaled_by_hand(request, monkeypatch):
    """Tests give scalers made-up gradients, while each page starts as a new process does."""
    monkeypatch.setattr(misuse, "_scale_was_read", not request.node.get_closest_marker("examples"))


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
