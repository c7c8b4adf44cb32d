import json
import os

import ml_dtypes
import numpy as np
import pytest

import jaxlowp as lp
from jaxlowp._display import Table
from jaxlowp.cli import main

from helpers import normal, sqnr

NAMES = ["embed_tokens", "l.0.q_proj", "l.0.k_proj", "l.0.[red]x\x1b", "l.0.norm", "lm_head"]


@pytest.fixture
def model(tmp_path):
    weights = {f"{name}.weight": normal(8, 192, seed=i) * (i + 1) for i, name in enumerate(NAMES)}
    weights = {name: w.astype(ml_dtypes.bfloat16) for name, w in weights.items()}
    lp.save_pretrained(folder := tmp_path / "modèle", weights, {"dtype": "bfloat16"})
    (folder / "tokenizer_config.json").write_text("{}")
    return folder


def run(capsys, *words):
    return main([str(word) for word in words]), *capsys.readouterr()


@pytest.mark.parametrize(("scheme", "bits"), [("nvfp4", 4.5 + 1 / 48), ("int4", 4.25)])
def test_quantize_then_inspect(tmp_path, model, capsys, scheme, bits):
    out = tmp_path / "out"
    _, text, _ = run(
        capsys, "quantize", model, "--scheme", scheme, "-o", out, "--skip", "red", "--json"
    )
    result, before, after = json.loads(text), lp.load_pretrained(model), lp.load_pretrained(out)
    assert [row["name"] for row in result["tensors"]] == ["l.0.k_proj.weight", "l.0.q_proj.weight"]
    for row in result["tensors"]:
        assert row["sqnr_db"] == pytest.approx(
            sqnr(before[row["name"]], after[row["name"]]), abs=1e-3
        )
    assert all((before[name] == after[name]).all() for name in result["kept"])
    assert after["l.0.k_proj.weight"].tensor_scale == after["l.0.q_proj.weight"].tensor_scale
    assert sorted(os.listdir(out)) == ["config.json", "model.safetensors", "tokenizer_config.json"]

    listing = json.loads(run(capsys, "inspect", out, "--json")[1])
    assert listing["total"]["bytes"] == result["bytes_after"]
    assert {t["bits_per_value"] for t in listing["tensors"] if t["scheme"]} == {bits}
    assert (
        "already quantized"
        in run(capsys, "quantize", out, "--scheme", "fp8", "-o", tmp_path / "x")[2]
    )


def test_tables_print_names_as_text(tmp_path, model, capsys):
    for words in (
        ["inspect"],
        ["compare", "--schemes", "int8"],
        ["quantize", "--scheme", "int8", "-o", tmp_path / "o"],
    ):
        status, out, _ = run(capsys, words[0], model / "model.safetensors", *words[1:])
        assert (status, "[red]x\\x1b.weight" in out) == (0, True)


def test_nothing_is_overwritten_unasked(tmp_path, model, capsys):
    (link := tmp_path / "link").symlink_to(model)
    command, out = ["quantize", model, "--scheme", "int8", "-o"], tmp_path / "out"
    assert "holds the input" in run(capsys, *command, link, "--force")[2]
    assert run(capsys, *command, out)[0] == 0
    assert "--force" in run(capsys, *command, out)[2]
    assert run(capsys, *command, out, "--force")[0] == 0


def test_a_damaged_file_is_one_line_and_writes_nothing(tmp_path, model, capsys):
    file = model / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-1])
    status, _, err = run(capsys, "quantize", model, "--scheme", "int8", "-o", tmp_path / "out")
    assert (status, err.count("\n"), os.listdir(tmp_path)) == (2, 1, ["modèle"])
    assert "model.safetensors: The file is truncated" in err


def test_inspect_reads_no_data(tmp_path, capsys, monkeypatch):
    lp.save(
        path := tmp_path / "w.safetensors", {"w": [lp.quantize(normal(2, 32), "mxfp4")], "n": 1}
    )
    monkeypatch.delattr(np, "fromfile")
    assert run(capsys, "inspect", path)[1].splitlines()[3].split()[:5] == [
        "w/0",
        "[2,",
        "32]",
        "mxfp4",
        "4.25",
    ]


def test_compare_agrees_with_the_function(model, capsys):
    result = json.loads(run(capsys, "compare", model, "--schemes", "int8,mxfp4", "--json")[1])
    report = lp.compare(lp.load_pretrained(model), ["int8", "mxfp4"], skip="embed|norm|head")
    assert result["totals"] == [pytest.approx(row) for row in report.totals]


def test_compare_lists_what_it_leaves_out(tmp_path, capsys):
    weights = {"h.0.attn.bias": np.tri(8, dtype="f4")[None, None], "wte.weight": normal(8, 192)}
    lp.save_pretrained(tmp_path / "m", weights | {"h.0.attn.c_proj.weight": normal(8, 192)}, {})
    result = json.loads(run(capsys, "compare", tmp_path / "m", "--schemes", "int8", "--json")[1])
    assert [row["name"] for row in result["leaves"]] == ["h.0.attn.c_proj.weight"]
    reasons = {row["name"]: row["reason"] for row in result["left_out"]}
    assert reasons == {"h.0.attn.bias": "a mask", "wte.weight": "an embedding"}


def test_what_is_kept_is_listed_with_its_reason(tmp_path, capsys):
    reasons = {
        "cls.predictions.decoder.weight": "the output head",
        "tied_somehow.weight": "an embedding or the output head",
        "l.0.moe.router.layer.weight": "a router",
        "visual.blocks.0.fc.weight": "a vision or audio part",
        "l.0.experts.0.w1.weight": "stacked with an expert that is kept",
        "l.0.experts.1.w1.weight": "skipped",
        "l.0.A_log": "not a linear layer",
        "l.1.experts.up_proj": "stacked experts or a convolution",
        "l.1.odd.weight": "blocks of 16 do not divide its rows",
    }
    weights = dict.fromkeys([*reasons, "l.2.experts.0.w1.weight"], normal(8, 32))
    weights |= {"l.1.experts.up_proj": normal(2, 8, 32), "l.1.odd.weight": normal(8, 20)}
    lp.save_pretrained(tmp_path / "in", weights, {"vocab_size": 8})
    words = ["quantize", tmp_path / "in", "--scheme", "nvfp4", "--skip", r"experts\.1", "--force"]
    _, out, err = run(capsys, *words, "-o", tmp_path / "out", "--json")
    assert json.loads(out)["reasons"] == reasons
    assert "transformers 5.27 drops the tensor scale of NVFP4 experts" in err
    assert "transformers 5.27 cannot load float experts" in err
    table = run(capsys, *words, "-o", tmp_path / "out")[1]
    assert all(reason in table for reason in reasons.values())


def test_escapes_never_reach_the_terminal(capsys):
    assert "\x1b" not in str(Table("\x1b[2J", ["\x1b[2J"], [["\x1b[2J"]]))
    with pytest.raises(SystemExit):
        main(["inspect", "model", "\x1b[2J"])
    assert "unrecognized arguments: \\x1b[2J" in capsys.readouterr().err


def test_inspect_groups_layers_and_names_schemes_briefly(tmp_path, capsys):
    w, nvfp4 = normal(2, 64), lp.get_scheme("nvfp4", tensor_scale="divide")
    forms = [lp.quantize(w, nvfp4), lp.quantize(w, lp.Scheme("int4", 64))]
    weights = {f"l.{i}.fc.weight": forms[i in (3, 4)] for i in range(6)}
    lp.save_pretrained(tmp_path, weights | {f"l.{i}.norm.weight": w[0] for i in range(6)}, {})
    assert [
        " ".join(row.split()) for row in run(capsys, "inspect", tmp_path)[1].splitlines()[3:]
    ] == [
        "l.{0-2,5}.fc.weight [2, 64] nvfp4 4.75 4 304 B",
        "l.{3-4}.fc.weight [2, 64] int4 in blocks of 64 4.50 2 144 B",
        "l.*.norm.weight [64] float32 32.00 6 1.54 kB",
        "(total) 13.78 12 1.98 kB",
    ]


@pytest.mark.parametrize(
    ("widths", "blocks"), [((144, 256, 256), [None, 128, 128]), ((144, 144, 256), [16, 16, 128])]
)
def test_an_odd_width_is_kept_unless_most_are_odd(tmp_path, capsys, widths, blocks):
    lp.save_pretrained(tmp_path, {f"{i}.weight": normal(2, n) for i, n in enumerate(widths)}, {})
    err = run(capsys, "quantize", tmp_path, "--scheme", "int4", "-o", tmp_path / "out")[2]
    weights = lp.load_pretrained(tmp_path / "out").values()
    assert [w.scheme.block if hasattr(w, "scheme") else None for w in weights] == blocks
    assert ("Marlin" in err) == (16 in blocks)
