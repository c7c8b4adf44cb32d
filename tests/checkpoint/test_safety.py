"""Whatever interrupts a writer or races it, a reader gets one whole version."""

import concurrent.futures
import itertools
import json
import os
import shutil

import numpy as np
import pytest

import jaxlowp as lp
from jaxlowp.checkpoint import export, folder, pretrained, swap
from jaxlowp.cli import main


def write(path, version, count=3):
    weights = {f"l.{i}.weight": np.full((4, 32), version, np.float32) for i in range(count)}
    lp.save_pretrained(path, weights, {"version": version, "count": count})


def read(path):
    """The version, given that the config and all tensors agree on it."""
    model = pretrained.open_model(path)
    values = [stored.read()[0, 0] for stored in model.weights.values()]
    assert values == [model.config["version"]] * model.config["count"]
    return model.config["version"]


def contents(path):
    return {p.relative_to(path): p.read_bytes() for p in path.rglob("*") if p.is_file()}


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.setattr(export, "SHARD_BYTES", 600)
    write(path := tmp_path / "model", 1)
    (path / "notes.txt").write_text("mine")
    return path


def after_each_move(monkeypatch, action):
    replace = os.replace
    monkeypatch.setattr(os, "replace", lambda *paths: (replace(*paths), action()))


@pytest.mark.parametrize("error", [KeyboardInterrupt, OSError(28, "No space left on device")])
@pytest.mark.parametrize("count", [1, 2, 4])
def test_an_error_after_any_move(model, monkeypatch, error, count):
    before = contents(model)
    for failing in itertools.count(1):
        moves = itertools.count(1)

        def fail(moves=moves, failing=failing):
            if next(moves) == failing:
                raise error

        with monkeypatch.context() as patch:
            after_each_move(patch, fail)
            with pytest.raises((KeyboardInterrupt, OSError)):
                write(model, 2, count)
        if read(model) == 2:  # the last move was the commit
            break
        assert contents(model) == before
    assert failing > 7
    assert not list(model.glob(".*"))


@pytest.mark.parametrize("count", [1, 4])
def test_a_kill_after_any_move_and_while_that_is_undone(tmp_path, model, monkeypatch, count):
    def states(action, path):
        """What a kill would leave behind after each move."""
        copies = []

        def copy():
            copies.append(shutil.copytree(path, f"{path}-{len(copies)}"))

        with monkeypatch.context() as patch:
            after_each_move(patch, copy)
            action(path)
        return [tmp_path / copy for copy in copies]

    before = contents(model)
    *undone, committed = states(lambda path: write(path, 2, count), model)
    for killed in undone:
        visible = {p: data for p, data in contents(killed).items() if p.parts[0][0] != "."}
        assert visible == before or not (killed / "config.json").exists() or killed == undone[-1]
        *again, _ = states(read, killed)
        assert contents(killed) == before
        assert all((read(path), contents(path)) == (1, before) for path in again)
    assert read(committed) == 2
    write(committed, 3)
    assert not list(committed.glob(".*"))


@pytest.mark.slow
def test_writers_and_readers_race(model):
    def writer(version):
        for _ in range(25):
            write(model, version, count=version)

    with concurrent.futures.ThreadPoolExecutor() as pool:
        writers, seen = [pool.submit(writer, version) for version in (1, 2, 5)], set()
        while not all(w.done() for w in writers):
            seen.add(read(model))
    assert [w.result() for w in writers] == [None] * 3
    assert len(seen) > 1
    assert not list(model.glob(".*"))


def test_a_save_between_opening_two_shards(model, monkeypatch):
    opened, open_file = itertools.count(), folder.open_file

    def interfering(*args, **options):
        if next(opened) == 1:
            write(model, 2)
        return open_file(*args, **options)

    monkeypatch.setattr(folder, "open_file", interfering)
    assert read(model) == 2


def test_what_is_open_outlives_a_save_or_fails_clearly(model, monkeypatch):
    monkeypatch.setattr(folder, "MOST_OPEN_FILES", 1)
    first, second, _ = pretrained.open_model(model).weights.values()
    write(model, 2)
    assert (first.read() == 1).all()
    with pytest.raises(ValueError, match="changed while it was being read"):
        second.read()
    first, *_ = pretrained.open_model(model).weights.values()
    os.truncate(model / "model-00001-of-00003.safetensors", 100)
    with pytest.raises(ValueError, match="changed while it was being read"):
        first.read()


def test_load_sees_one_save(tmp_path, monkeypatch):
    lp.save(path := tmp_path / "w.safetensors", [np.ones(4)] * 3)
    fromfile = np.fromfile
    monkeypatch.setattr(
        np, "fromfile", lambda *args: (lp.save(path, [np.zeros(4)] * 3), fromfile(*args))[1]
    )
    assert np.all(lp.load(path))


def test_read_only_files_stay(tmp_path, model):
    lp.save(path := tmp_path / "w.safetensors", [1])
    for file in (path, model / "config.json"):
        file.chmod(0o444)
    with pytest.raises(PermissionError, match=r"read-only.*w\.safetensors"):
        lp.save(path, [2])
    with pytest.raises(PermissionError, match=r"read-only.*config\.json"):
        write(model, 2)
    assert (lp.load(path), read(model)) == ([1], 1)


def test_scratch_made_of_links_is_not_followed(tmp_path, model):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    (elsewhere / "private").touch()
    (model / swap._SCRATCH / "moving").mkdir(parents=True)
    (model / swap._SCRATCH / "old").symlink_to(elsewhere)
    with pytest.raises(OSError, match="holds links"):
        lp.load_pretrained(model)
    (model / swap._SCRATCH / "old").unlink()
    create(model / swap._SCRATCH, ["old/link/planted"])
    (model / "link").symlink_to(elsewhere)
    with pytest.raises(OSError, match="behind links"):
        lp.load_pretrained(model)
    assert os.listdir(elsewhere) == ["private"]


def test_undoing_a_swap_overwrites_no_later_file(model):
    create(model / swap._SCRATCH, ["moving/config.json", "new/config.json", "old/config.json"])
    before = contents(model)
    with pytest.raises(OSError, match=r"Something else wrote config\.json"):
        lp.load_pretrained(model)
    assert contents(model) == before


def quantize(source, output, *more):
    return main(["quantize", str(source), "--scheme", "fp8", "-o", str(output), *more])


def create(root, names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("{}")


def test_companions_come_along_and_leave_with_their_model(tmp_path, model):
    used = ["source.spm", "chat_template.jinja", "additional_chat_templates/tools.jinja"]
    used += ["vocab.txt", "1_Pooling/config.json", "2_Dense/model.safetensors", "tokenizer.json"]
    others = ["pytorch_model.bin", "onnx/model.onnx", "onnx/config.json", ".git/HEAD"]
    create(model, [*used, *others, "LICENSE"])
    own, out = {"config.json", "model.safetensors", "LICENSE", "notes.txt"}, model / "out"
    assert quantize(model, out) == quantize(model, out, "--force") == 0
    assert set(map(str, contents(out))) == own | set(used)

    create(out, ["results.json", "runs/tokenizer.json", "layers-0.safetensors"])
    index = {"weight_map": {"w": "layers-0.safetensors"}}
    (out / "model.safetensors.index.json").write_text(json.dumps(index))
    write(second := tmp_path / "second", 2)
    assert quantize(second, out, "--force") == 0
    assert set(map(str, contents(out))) == own | {"results.json", "runs/tokenizer.json"}
    assert not (out / "1_Pooling").exists()


def test_leftovers_do_not_block_a_retry(tmp_path, model):
    create(
        tmp_path / "out", [".jaxlowp-x.partial/new/0", ".jaxlowp.partial/new/0", ".jaxlowp.lock"]
    )
    assert quantize(model, tmp_path / "out") == 0
    assert (np.asarray(lp.load_pretrained(tmp_path / "out")["l.0.weight"]) == 1).all()


@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
def test_json_of_countless_items_is_not_parsed(tmp_path, name):
    write(tmp_path, 1)
    text = b'{"a":[' + b"[]," * 2_000_000 + b"[]]}"
    (tmp_path / name).write_bytes(len(text).to_bytes(8, "little") * (name[0] == "m") + text)
    with pytest.raises(ValueError, match=f"{name}: .*limit of 4,000,000"):
        lp.load_pretrained(tmp_path)


def test_a_file_past_that_limit_is_not_written(tmp_path):
    with pytest.raises(ValueError, match="limit of 4,000,000"):
        lp.save(tmp_path / "tree.safetensors", {"text": "," * 4_000_000})
    assert not os.listdir(tmp_path)
