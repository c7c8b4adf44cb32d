"""Runs everything that a reader might copy. These are opt-in: see CONTRIBUTING.md."""

import doctest
import importlib
import pathlib
import pkgutil
import re

import jax
import jax.numpy as jnp
import pytest

import jaxlowp as lp

ROOT = pathlib.Path(__file__).parents[1]
MODULES = [m.name for m in pkgutil.walk_packages(lp.__path__, "jaxlowp.") if "__" not in m.name]
PAGES = [
    p
    for p in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if "```python" in p.read_text("utf-8")
]


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch, standard_promotion):
    monkeypatch.chdir(tmp_path)


@pytest.mark.examples
def test_docstrings():
    names = {"jax": jax, "jnp": jnp, "lp": lp, "optax": importlib.import_module("optax")}
    results = [doctest.testmod(importlib.import_module(m), globs=names) for m in MODULES]
    assert sum(result.attempted for result in results) > len(lp.__all__)
    assert not any(result.failed for result in results)


@pytest.mark.examples
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page):
    names = {"__name__": "__main__"}
    for block in re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL):
        exec(compile(block, page.name, "exec"), names)
