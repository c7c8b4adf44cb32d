"""Runs everything that a reader might copy, and checks that the manual leaves nothing out."""

import ast
import contextlib
import doctest
import importlib
import inspect
import io
import linecache
import pathlib
import pkgutil
import re
import typing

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
EXAMPLE = re.compile(r'```python\n(.*?)```(?:\s*```text title="Output"\n(.*?)```)?', re.DOTALL)
DECIMAL = re.compile(r"(\d+\.\d*(?:e[-+]\d+)?|\d+e[-+]\d+)")


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch, standard_promotion):
    monkeypatch.chdir(tmp_path)


@pytest.mark.examples
def test_docstrings():
    names = {"jax": jax, "jnp": jnp, "lp": lp, "optax": importlib.import_module("optax")}
    results = [doctest.testmod(importlib.import_module(m), globs=names) for m in MODULES]
    assert sum(result.attempted for result in results) > len(lp.__all__)
    assert not any(result.failed for result in results)


def run_examples(page):
    """Runs a page's blocks as one script, and yields what each prints and what the page shows."""
    names, file, script = {"__name__": "__main__"}, f"{page.stem}.py", ""
    for example in EXAMPLE.finditer(page.read_text("utf-8")):
        (code, shown), start = example.groups(), script.count("\n")
        pathlib.Path(file).write_text(script := script + code, "utf-8")  # for reports that quote it
        linecache.checkcache(file)
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(compile("\n" * start + code, file, "exec"), names)
        yield printed.getvalue(), shown


def words_and_decimals(text):
    """The widths of a table's columns follow its numbers, so spaces and rules do not count."""
    parts = DECIMAL.split(text.replace("─", ""))
    return [part.split() for part in parts[::2]], [float(part) for part in parts[1::2]]


def is_shown(printed, shown):
    """Words and whole numbers must be equal, while decimals may vary with the CPU and with JAX.

    A last line of "..." stands for the rest of the output.
    """
    if shown.endswith("\n...\n"):
        shown = shown.removesuffix("...\n")
        printed = "\n".join(printed.splitlines()[: shown.count("\n")])
    (words, decimals), (shown_words, shown_decimals) = map(words_and_decimals, (printed, shown))
    return words == shown_words and decimals == pytest.approx(shown_decimals, rel=0.05, abs=0.02)


@pytest.mark.examples
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page):
    for printed, shown in run_examples(page):
        if shown is not None or page.name == "tour.md":
            assert is_shown(printed, shown or ""), f"The page should show:\n{printed}"


def test_stale_output_is_noticed():
    shown = "loss 0.50  skipped 3\n────\nlargest 1.2e+06"
    assert is_shown("loss  0.51 skipped 3\n─────\nlargest 1.21e+06", shown)
    for old, new in [("0.50", "0.60"), ("3", "4"), ("loss", "error"), ("e+06", "e+07")]:
        assert not is_shown(shown.replace(old, new), shown)
    assert is_shown(shown, "loss 0.50 skipped 3\n...\n")
    assert not is_shown(shown, "loss 0.50 skipped 4\n...\n")
    assert not is_shown(shown, "loss 0.50 skipped 3\n")


def test_the_reference_has_every_export_and_what_it_returns():
    paths = re.findall(r"^::: (\S+)", (ROOT / "docs/api.md").read_text("utf-8"), re.MULTILINE)
    documented = [pkgutil.resolve_name(path) for path in paths]
    exports = {name: getattr(lp, name) for name in lp.__all__}
    for export in filter(inspect.isfunction, list(exports.values())):
        returned = export.__annotations__["return"]
        for result in [returned, *typing.get_args(returned)]:
            if inspect.isclass(result) and result.__module__.startswith("jaxlowp"):
                exports[result.__name__] = result
    assert "AuditReport" in exports
    assert [name for name, export in exports.items() if export not in documented] == []


def texts_of_warnings():
    """For each warning that the package spells out in place: where, and the text's fixed parts."""
    for path in sorted(ROOT.glob("jaxlowp/**/*.py")):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Call) and ast.unparse(node.func) == "warn":
                parts = [n.value for n in ast.walk(node.args[0]) if isinstance(n, ast.Constant)]
                text = "…".join(part for part in parts if isinstance(part, str))
                if len(text.split()) > 3:
                    yield f"{path.name}:{node.lineno}", text


def test_the_questions_quote_every_warning():
    page = (ROOT / "docs/questions.md").read_text("utf-8")
    quoted = re.findall(r'^\| "(.+?)" \|', page, re.MULTILINE)
    quotes = [max(quote.split("…"), key=len).strip() for quote in quoted]
    texts = dict(texts_of_warnings())
    assert len(texts) > 30
    assert [where for where, text in texts.items() if not any(q in text for q in quotes)] == []
