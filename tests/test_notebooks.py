import importlib.metadata
import json
import re
import subprocess
import types
import warnings

import pytest

from notebooks import NOTEBOOKS, cells


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_each_explains_first_and_installs_alike(path):
    notebook = json.loads(path.read_text("utf-8"))
    assert notebook["metadata"]["accelerator"] == "TPU"
    assert notebook["cells"][0]["cell_type"] == "markdown"
    assert "SOURCE" in cells(path, "markdown")[1]
    assert len({re.sub("NEEDS = .*", "", cells(p)[0]) for p in (path, NOTEBOOKS[0])}) == 1


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Runs the first cell where jaxlowp is missing, and returns what it asks pip for."""

    def run(source="", *uploads, status=0):
        def pip(command, **_):
            asked.append(command[-2])
            return types.SimpleNamespace(returncode=status, stderr="no such branch")

        for name in uploads:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).touch()
        asked = []
        with monkeypatch.context() as patch:
            patch.setattr(importlib.metadata, "distributions", lambda **_: [])
            patch.setattr(subprocess, "run", pip)
            exec(cells(NOTEBOOKS[0])[0].replace('SOURCE = ""', f"SOURCE = {source!r}"), {})
        return asked[0].removeprefix(f"{tmp_path}/")

    (tmp_path / "content").mkdir()
    monkeypatch.chdir(tmp_path / "content")
    return run


WHEEL = "content/jaxlowp-0.1.0-py3-none-any.whl"
FOLDER = "content/jaxlowp/pyproject.toml", "content/jaxlowp/jaxlowp/py.typed"


@pytest.mark.parametrize(
    ("source", "uploads", "want"),
    [
        ("", [WHEEL], WHEEL),
        ("", FOLDER, "content/jaxlowp"),
        ("jaxlowp", FOLDER, "content/jaxlowp"),
        ("https://example.org/jaxlowp.git", [], "git+https://example.org/jaxlowp.git"),
        ("git+ssh://example.org/jaxlowp", [], "git+ssh://example.org/jaxlowp"),
    ],
)
def test_it_installs_from_a_wheel_a_folder_or_git(install, source, uploads, want):
    assert install(source, *uploads) == want


@pytest.mark.parametrize("source", ["", "jaxlowp", "missing.whl"])
def test_without_a_copy_it_says_what_to_do(install, source):
    with pytest.raises(FileNotFoundError, match="Upload one, or set SOURCE"):
        install(source)


def test_it_shows_why_pip_failed(install):
    with pytest.raises(RuntimeError, match="no such branch"):
        install("", WHEEL, status=1)


def figures(text, pattern):
    return [float(found) for found in re.findall(pattern, text)]


def outputs_of(notebook):
    return [output for cell in notebook["cells"] for output in cell.get("outputs", [])]


def text_of(outputs):
    parts = [o.get("text") or o.get("data", {}).get("text/plain", "") for o in outputs]
    return "".join("".join(part) for part in parts)


def check_that_it_shows_what_it_says(path, outputs):
    assert any("image/png" in output.get("data", {}) for output in outputs)
    text = text_of(outputs)
    assert not re.search("(User|Jaxlowp)Warning", text)
    match path.name[0]:
        case "1":
            assert "1.0 1.0078125" in text  # rounded twice, and once
            assert figures(text, r"([\d.]+) bits a weight, error") == [6.5, 6.5, 3.5]
        case "2":
            plain, aware = figures(text, r"MXFP4: ([\d.]+)")
            assert aware < plain
        case "3":
            _, nearest, calibrated = figures(text, r"perplexity: ([\d.]+)")
            assert calibrated < nearest
        case "4":
            assert "E4M3 is 448." in text
        case "5":
            assert re.search(r"on a TPU: \[0.17405128.*skip=\['\S+:3'\]", text, re.DOTALL)
            assert re.search(r"Error before: 1.0.*LayerNorm_0 +(square|mul)", text, re.DOTALL)
            assert figures(text, r"Error after: ([\d.e-]+)")[0] < 0.01
            ends = figures(text, r"ends at ([\d.e-]+)")
            assert ends[0] > ends[2] > ends[3] > ends[4] > ends[5]
            one_sum, in_chunks = figures(text, r"goes from \S+ to ([\d.e-]+)")
            assert one_sum > 10 * in_chunks


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_the_saved_outputs_are_fit_for_the_site(path):
    outputs = outputs_of(json.loads(path.read_text("utf-8")))
    check_that_it_shows_what_it_says(path, outputs)
    assert not any(o["output_type"] == "error" or o.get("name") == "stderr" for o in outputs)
    assert not re.search(r"/(tmp|home|root|usr|Users)/|µs", text_of(outputs))  # paths and timings
    assert path.stat().st_size < 200_000


CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def is_served(repo):
    """A mirror of the hub may hold only some models."""
    import huggingface_hub

    try:
        huggingface_hub.snapshot_download(repo, allow_patterns=["config.json"])
    except OSError:
        return False
    return True


@pytest.mark.notebooks
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_it_runs_and_shows_what_it_says(path, tmp_path):
    import nbclient
    import nbformat

    notebook = nbformat.read(path, as_version=4)
    for cell in notebook.cells:
        cell.get("outputs", []).clear()
        if CHAT_MODEL in cell.source and not is_served(CHAT_MODEL):
            warnings.warn(f"The hub lacks {CHAT_MODEL}, so its base model stands in.", stacklevel=1)
            cell.source = cell.source.replace(CHAT_MODEL, CHAT_MODEL.removesuffix("-Instruct"))
    outputs = outputs_of(nbclient.execute(notebook, cwd=tmp_path, timeout=900))
    check_that_it_shows_what_it_says(path, outputs)
    if path.name[0] == "1":
        checked_and_timed = r"verify: all \d+ formats.*8 rows @ nvfp4, axis -2 +XLA"
        assert re.search(checked_and_timed, text_of(outputs), re.DOTALL)
