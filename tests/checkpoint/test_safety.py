"""Whatever interrupts a writer or races it, a reader gets one whole version."""

import concurrent.futures
import itertools
import json
import os
import resource
import shutil
import signal
from unittest import mock

import numpy as np
import pytest

import jaxlowp as lp
from jaxlowp.checkpoint import export, folder, pretrained, swap, writing
from jaxlowp.cli import main

import tiny_families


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
    assert not list((tmp_path / "out").glob(".*"))


@pytest.fixture(params=["out.gguf", "out"])
def command(request, tmp_path):
    """A call of `quantize`, and the largest file that it writes."""
    output = tmp_path / request.param
    scheme = ["float"] if output.suffix else ["fp8", "--skip", "[^n]_proj"]
    source = tiny_families.write(tmp_path / "m", num_hidden_layers=1)
    words = ["quantize", str(source), "-o", str(output), "--scheme", *scheme]
    file = output if output.suffix else output / "model.safetensors"
    return lambda *more: main([*words, *more]), file


def test_a_full_disk_keeps_the_old_model(tmp_path, command, capsys):
    run, file = command
    assert run() == 0
    before, limits = contents(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    for missing in (1, 600, file.stat().st_size // 2):
        resource.setrlimit(resource.RLIMIT_FSIZE, (file.stat().st_size - missing, limits[1]))
        try:
            status = run("--force")
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert (status, contents(tmp_path)) == (2, before)
        assert "File too large" in capsys.readouterr().err


@pytest.mark.parametrize("has_links", [True, False])
def test_what_appears_meanwhile_is_not_replaced(tmp_path, monkeypatch, command, has_links):
    run, file = command
    if not has_links:
        monkeypatch.setattr(os, "link", mock.Mock(side_effect=PermissionError(1, "No links")))
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", lambda _: file.write_bytes(b"theirs"))
        assert (run(), file.read_bytes()) == (2, b"theirs")
    file.unlink()
    assert (run(), file.exists()) == (0, True)
    assert not list(tmp_path.rglob(".*"))


def test_sigterm_leaves_nothing_behind(tmp_path, monkeypatch, command):
    def terminate(_):
        assert callable(signal.getsignal(signal.SIGTERM))  # or it would end the test run
        signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(os, "fsync", terminate)
    with pytest.raises(SystemExit, match="143"):
        command[0]()
    assert os.listdir(tmp_path) == ["m"]
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_a_save_clears_the_scratch_of_killed_writers_only(tmp_path):
    (live := tmp_path / "live").mkdir()
    with writing.replacing_file(live / "first") as new:
        new.write_text("whole")
        killed = shutil.copytree(live, tmp_path / "killed")  # the same files, with no lock held
        lp.save(live / "second", [1])
    assert (live / "first").read_text() == "whole"
    remote = [".jaxlowp-elsewhere.lock", ".jaxlowp-elsewhere.partial"]
    create(killed, [remote[0], f"{remote[1]}/new"])
    lp.save(killed / "second", [1])
    assert sorted(os.listdir(killed)) == [*remote, "second"]
    os.utime(killed / remote[0], (0, 0))
    lp.save(killed / "second", [1])
    assert os.listdir(killed) == ["second"]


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
