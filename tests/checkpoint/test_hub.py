import fnmatch
import os
import shutil
from unittest import mock

import gguf
import huggingface_hub
import numpy as np
import pytest
import safetensors.numpy

import jaxlowp as lp
from jaxlowp.cli import main

UNUSED = ["model.fp32-00001-of-00002.safetensors", "model.safetensors.index.fp32.json"]
UNUSED += ["pytorch_model.bin", "onnx/model.onnx", "onnx/tokenizer.json", ".gitattributes"]
COMPANIONS = ["source.spm", "additional_chat_templates/tools.jinja"]


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Stands in for the Hub, whose branch `v2` is the commit `abc`. Gives what is in the cache."""
    repo, cache = tmp_path / "repo", tmp_path / "snapshots/abc"

    def files(root):
        return {p.relative_to(root).as_posix() for p in root.rglob("*") if p.is_file()}

    def download(name, revision, allow_patterns):
        assert (name, revision) == ("a/b", "abc" if cache.exists() else "v2")
        cache.mkdir(parents=True, exist_ok=True)
        for file in files(repo):
            if any(fnmatch.fnmatch(file, pattern) for pattern in allow_patterns):
                (cache / file).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(repo / file, cache / file)
        return str(cache)

    def publish(texts, weights):
        for name in [*texts, *weights]:
            (repo / name).parent.mkdir(parents=True, exist_ok=True)
            (repo / name).write_text(texts.get(name) or "{}")
        for i, name in enumerate(weights):
            safetensors.numpy.save_file({f"{i}.weight": np.ones((2, 32), "f4")}, repo / name)
        return lambda: files(cache)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda *_, **__: sorted(files(repo)))
    return publish


INDEX = '{"weight_map": {"0.weight": "layers-[0].safetensors", "1.weight": "x/1.safetensors"}}'


@pytest.mark.parametrize("subfolder", ["", "text/encoder"])
@pytest.mark.parametrize(
    ("index", "shards", "spare"),
    [
        (None, ["model.safetensors"], UNUSED),
        (None, ["consolidated.safetensors"], UNUSED[2:]),
        ("model", ["layers-[0].safetensors", "x/1.safetensors"], ["consolidated.safetensors"]),
        ("consolidated", ["layers-[0].safetensors", "x/1.safetensors"], UNUSED),
    ],
)
def test_exactly_the_models_files_are_fetched(publish, subfolder, index, shards, spare):
    def inside(names):
        return [os.path.join(subfolder, name) for name in names]

    needed = {"config.json": ""} | ({f"{index}.safetensors.index.json": INDEX} if index else {})
    texts = dict.fromkeys(spare + COMPANIONS) | needed
    cached = publish(dict(zip(inside(texts), texts.values(), strict=True)), inside(shards))
    assert len(lp.load_pretrained("a/b", revision="v2", subfolder=subfolder)) == len(shards)
    assert cached() == set(inside([*needed, *shards]))


def test_only_the_weights_that_the_config_names_are_fetched(publish):
    config = {"config.json": '{"transformers_weights": "w/b.safetensors"}'}
    cached = publish(config, ["model.safetensors", "w/b.safetensors"])
    assert list(lp.load_pretrained("a/b", revision="v2")) == ["1.weight"]
    assert cached() == {"config.json", "w/b.safetensors"}


def test_the_command_fetches_companions_too(tmp_path, publish):
    cached = publish(dict.fromkeys(["config.json", *UNUSED, *COMPANIONS]), ["model.safetensors"])
    out = tmp_path / "out"
    assert main(["quantize", "a/b", "--revision", "v2", "--scheme", "fp8", "-o", str(out)]) == 0
    assert cached() == {"config.json", "model.safetensors", *COMPANIONS}
    assert all((out / name).exists() for name in COMPANIONS)


@pytest.mark.parametrize(
    ("source", "subfolder"),
    [("a/b/q8/m-00002-of-00002.gguf", None), ("a/b", "q8/m-00001-of-00002.gguf"), ("a/b", "q8")],
)
def test_just_the_parts_of_one_gguf_model_are_fetched(tmp_path, publish, source, subfolder):
    cached = publish(dict.fromkeys(["other.gguf", "README.md", "q8/README.md"]), [])
    writer = gguf.GGUFWriter(tmp_path / "repo/q8/m.gguf", "llama", split_max_tensors=1)
    for name in ("token_embd.weight", "output.weight"):
        writer.add_tensor(name, np.ones((2, 32), "f4"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    weights = lp.load_pretrained(source, revision="v2", subfolder=subfolder)
    assert list(weights) == ["lm_head.weight", "model.embed_tokens.weight"]
    assert cached() == {"q8/m-00001-of-00002.gguf", "q8/m-00002-of-00002.gguf"}


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("a/b", "a/b has 2 GGUF files, so name one, as in a/b/q4.gguf. They are q4.gguf, q8.gguf"),
        ("a/b/q5.gguf", "a/b has no file q5.gguf"),
        ("a/b/../../q4.gguf", "leaves the folder"),
        ("./a/b/q4.gguf", "a/b/q4.gguf is not a file"),
        ("out/q4.gguf", "out/q4.gguf is not a file"),
    ],
)
def test_a_gguf_file_must_be_named_rightly(publish, source, cause):
    cached = publish(dict.fromkeys(["q4.gguf", "q8.gguf"]), [])
    with pytest.raises((ValueError, OSError), match=cause):
        lp.load_pretrained(source, revision="v2")
    assert not cached()


def test_wrong_places_are_named(tmp_path, publish):
    publish({"config.json": ""}, [])
    for source, options, cause in [
        ("a/b", {"revision": "v2"}, "a/b has no model.safetensors"),
        ("no/such/folder", {}, "not a file, a folder or a repo id"),
        (tmp_path, {"revision": "v2"}, "local path, so it has no revision"),
        (tmp_path, {"subfolder": "gone"}, "has no subfolder gone"),
        (tmp_path, {"subfolder": "../x"}, "leaves the folder"),
    ]:
        with pytest.raises((ValueError, OSError), match=cause):
            lp.load_pretrained(source, **options)


def test_offline_the_cache_serves(tmp_path, publish, monkeypatch, capsys):
    publish({"config.json": ""}, ["model.safetensors"])
    monkeypatch.setattr(huggingface_hub, "list_repo_files", mock.Mock(side_effect=ConnectionError))
    assert (
        main(["quantize", "a/b", "--revision", "v2", "--scheme", "fp8", "-o", f"{tmp_path}/o"]) == 0
    )
    assert "only its cached files are used" in capsys.readouterr().err


def test_offline_a_cache_needs_only_the_files_in_use(tmp_path, monkeypatch):
    """The real library reads a cache that lists more files than it holds."""
    trees = pytest.importorskip("huggingface_hub._tree_cache")
    repo, commit = tmp_path / "models--a--b", "a" * 40
    lp.save_pretrained(snapshot := repo / "snapshots" / commit, {"w": np.ones(2, "f4")}, {})
    (repo / "refs").mkdir()
    (repo / "refs/main").write_text(commit)
    names = "config.json", "model.safetensors", "params.json", "model.safetensors.index.json"
    trees.write_tree_cache(str(repo), commit, dict.fromkeys(names, trees.TreeCacheEntry(1, commit)))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert list(lp.load_pretrained("a/b")) == ["w"]
    (snapshot / "config.json").unlink()
    with pytest.raises(OSError, match=r"config\.json"):
        lp.load_pretrained("a/b")
