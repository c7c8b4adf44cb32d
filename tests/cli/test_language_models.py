import functools
import json
import re
import shutil
from unittest import mock

import jax
import numpy as np
import pytest

import jaxlowp as lp
from jaxlowp.calibration.model import Calibrator, Sample
from jaxlowp.checkpoint.pretrained import open_model
from jaxlowp.cli import main
from jaxlowp.llm import calibrating, generation, llama, loading
from jaxlowp.llm.config import read_config
from jaxlowp.llm.generation import continuation
from jaxlowp.llm.gradients import gradients
from jaxlowp.llm.loading import language_model
from jaxlowp.llm.text import Tokenizer

import tiny_llama
from helpers import assert_trees_equal, normal
from tiny_llama import TEXT

IDS = np.frombuffer(TEXT.read_bytes(), np.uint8).astype(np.int32)[: 4 * 32].reshape(4, 32)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    return folder, *tiny_llama.write(folder)


@pytest.fixture
def run(capsys):
    def run(*words):
        assert main([*map(str, words), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return run


def log_probabilities(config, weights, ids):
    x = np.asarray(llama.logits(config, lp.dequantize_tree(weights, "float32"), ids), np.float64)
    return x - np.log(np.exp(x).sum(-1, keepdims=True))


@pytest.mark.slow
def test_evaluate(model, run, tmp_path):
    folder, config, weights = model
    run("quantize", folder, "--scheme", "int4", "-o", tmp_path)
    got = run("evaluate", tmp_path, "--text", TEXT, "--against", folder, "--windows", 4)
    p, q = (
        log_probabilities(config, w, IDS)[:, :-1] for w in (weights, lp.load_pretrained(tmp_path))
    )
    losses = [-np.take_along_axis(x, IDS[:, 1:, None], 2).mean() for x in (q, p)]
    want = dict(zip(["perplexity", "against_perplexity"], np.exp(losses), strict=True))
    want |= {"tokens": 4 * 31, "kl": (np.exp(p) * (p - q)).sum(-1).mean()}
    want["top1_agreement"] = (p.argmax(-1) == q.argmax(-1)).mean()
    assert got == pytest.approx(want, rel=1e-3)


def test_evaluate_refuses_a_model_with_another_tokenizer(model, run, tmp_path, capsys):
    tiny_llama.write(tmp_path)
    file = tmp_path / "tokenizer.json"
    settings = json.loads(file.read_text())
    settings["model"]["vocab"] |= {"a": ord("e"), "e": ord("a")}
    file.write_text(json.dumps(settings))
    words = "evaluate", model[0], "--text", TEXT, "--against", tmp_path, "--windows", 4
    assert main(list(map(str, words))) == 2
    assert "different tokenizers" in capsys.readouterr().err
    file.unlink()
    assert run(*words)["top1_agreement"] == 1


@pytest.mark.slow
def test_chunks_and_the_cache_give_the_tokens_of_a_whole_pass(model, monkeypatch):
    folder, config, weights = model
    monkeypatch.setattr(generation, "_SCORES", 4 * 4 * 13 * 31)  # prompts, heads, chunk, cache
    monkeypatch.setattr(generation, "_FEWEST_TOKENS", 1)
    monkeypatch.setattr(loading, "embed", embed := mock.Mock(wraps=loading.embed))
    new = np.stack(list(continuation(language_model(open_model(folder)), IDS[:, :27], 5, 0, 0)), 1)
    whole = log_probabilities(config, weights, np.concatenate([IDS[:, :27], new], 1))
    np.testing.assert_array_equal(new, whole[:, 26:-1].argmax(-1))
    assert [call.args[1].shape[1] for call in embed.call_args_list] == [13, 13, 1, 1, 1, 1, 1]


@pytest.mark.parametrize("temperature", [5e-324, 1e-40, 1e-10, 1e38, 1e300])
def test_extreme_temperatures_are_greedy_or_uniform(temperature):
    logits = normal(8 if temperature < 1 else 2000, 1, 256) * 10  # XLA fuses small ones otherwise
    drawn, _ = generation._draw(logits, jax.random.key(0), 0, temperature)
    if temperature < 1:
        np.testing.assert_array_equal(drawn, logits.argmax(-1))
    else:
        np.testing.assert_allclose(np.bincount(np.ravel(drawn) // 64) / 2000, [0.25] * 4, atol=0.04)


def test_samples_follow_the_model(model):
    folder, config, weights = model
    (drawn,) = continuation(language_model(open_model(folder)), np.full((8000, 1), 9), 1, 0.5, 0)
    want = jax.nn.softmax(2 * log_probabilities(config, weights, IDS * 0 + 9)[0, 0])
    np.testing.assert_allclose(np.bincount(drawn, minlength=256) / 8000, want, atol=0.02)


def test_generate(model, run, tmp_path, capsys):
    folder, config, weights = model
    result = run("generate", folder, "Apache", "--tokens", 999)
    assert (result["tokens"], result["tokens_a_second"] > 0) == (32 - 6, True)
    assert main(["generate", str(folder), "Apache"]) == 0
    shown = capsys.readouterr()
    assert all(c >= " " or c in "\n\t" for c in shown.out)
    assert shown.err.startswith("26 tokens, ")
    first = log_probabilities(config, weights, np.int32([list(b"Apache")]))[0, -1].argmax()
    tiny_llama.write(tmp_path, eos_token_id=[int(first)])
    assert run("generate", tmp_path, "Apache") == {"text": "", "tokens": 0, "tokens_a_second": None}


def test_characters_are_streamed_whole(model):
    pieces = Tokenizer(language_model(open_model(model[0]))).pieces(list(b"a"), "é b".encode())
    assert list(pieces) == ["", "é", " ", "b"]


@pytest.mark.slow
def test_a_layer_at_a_time_is_the_whole_model_at_once(model):
    folder, config, weights = model
    loaded, lengths, grams = language_model(open_model(folder)), {}, {}
    for layer, own in enumerate(gradients(loaded, [IDS])):
        lengths |= {llama.prefix(layer) + name: x for name, x in own.lengths[0].items()}
        grams |= {llama.prefix(layer) + name: x for name, x in own.grams.items()}
    calibrate = Calibrator(functools.partial(llama.logits, config), share_tensor_scales=True)
    sample = Sample(IDS, IDS, None, lengths)
    whole = calibrate(weights, [sample], {"_proj": "mxfp4"}, output_grams=grams).params
    schemes = {name: lp.get_scheme("mxfp4") for name in weights if "_proj" in name}
    weight = calibrating.by_layer(loaded, schemes, IDS, {})
    assert_trees_equal({name: weight(name) for name in schemes}, {n: whole[n] for n in schemes})


@pytest.mark.slow
@pytest.mark.parametrize("text", [[], [TEXT]], ids=["own samples", "text"])
def test_calibration_lowers_the_kl(model, run, tmp_path, text):
    words = "quantize", model[0], "--scheme", "nvfp4", "--skip", r"1\.mlp\.down", "-o"
    run(*words, tmp_path / "nearest")
    told = run(*words, tmp_path / "out", "--tokens", 2048, "--calibrate", *text)
    ours, nearest = (
        run("evaluate", tmp_path / name, "--text", TEXT, "--against", model[0])["kl"]
        for name in ("out", "nearest")
    )
    assert max(ours, told["held_out"]["kl"]) < 0.6 * nearest
    weights = lp.load_pretrained(tmp_path / "out")
    scales = {
        weights[f"model.layers.1.self_attn.{n}_proj.weight"].tensor_scale.item() for n in "qkv"
    }
    assert len(scales) == 1
    assert weights["model.layers.1.mlp.down_proj.weight"].dtype == "bfloat16"
    assert "model.layers.1.mlp.down_proj.weight" in told["kept"]


def test_activations_leave_the_weights_as_they_are(model, run, tmp_path, capsys):
    words = "quantize", model[0], "--scheme", "int8", "-o"
    run(*words, tmp_path / "a")
    run(*words, tmp_path / "b", "--activations")
    assert_trees_equal(*(lp.dequantize_tree(lp.load_pretrained(tmp_path / n)) for n in "ab"))
    assert main(["evaluate", str(tmp_path / "b"), "--text", str(TEXT), "--windows", "1"]) == 0
    assert "Here they stay float" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("changes", "words", "message"),
    [
        ({"model_type": "gemma"}, "", "'gemma' is not supported.*quantize_calibrated"),
        ({"logit_scale": 2}, "", "logit_scale is unknown.*quantize_calibrated"),
        ({"hidden_act": "gelu"}, "", "hidden_act='gelu'"),
        ({"rope_scaling": {"type": "yarn"}}, "", "rope_type='yarn'"),
        ({"layer_types": ["sliding_attention"]}, "", "sliding_attention"),
        ({"num_hidden_layers": 1}, "", r"model\.layers\.1\..* is unknown"),
        ({"num_hidden_layers": 10**9}, "", "only 21 tensors"),
        ({"attention_bias": True}, "", "q_proj.bias is missing"),
        ({"num_key_value_heads": 2}, "", r"k_proj.weight has shape \(64, 64\)"),
        ({}, "--calibrate short.txt", "short.txt: The text is too short: it has 5 tokens"),
        ({}, "--calibrate latin.txt", "latin.txt.*utf-8"),
        ({}, "--calibrate wide.txt", "wide.txt: It has NUL bytes"),
        ({}, "--calibrate absent.txt", "absent.txt"),
        ({}, "--calibrate --scheme fp8_block", "blocks along one axis"),
        ({}, "--activations", "need --calibrate"),
        ({}, "--activations --scheme mxfp4", "not with mxfp4"),
        ({}, "--tokens 9", "needs --calibrate"),
    ],
)
def test_refusals(tmp_path, monkeypatch, capsys, changes, words, message):
    monkeypatch.chdir(tmp_path)
    tiny_llama.write(tmp_path / "in", **changes)
    (tmp_path / "short.txt").write_text("short", "utf-8-sig")
    (tmp_path / "latin.txt").write_text("é" * 999, "latin-1")
    (tmp_path / "wide.txt").write_text("text" * 999, "utf-16-le")
    assert main(f"quantize in -o out --scheme nvfp4 {words or '--calibrate'}".split()) == 2
    assert re.search(message, capsys.readouterr().err)
    assert not (tmp_path / "out").exists()


LLAMA3 = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 4, "high_freq_factor": 1}


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("rms_norm_eps", [-1e-6, float("nan"), 1e39, True, "1e-6"]),
        ("rope_theta", [10**400, float("inf"), 0, -1e4]),
        ("head_dim", [10**12, 15, 0]),
        ("num_key_value_heads", [3, 0]),
        ("tie_word_embeddings", ["false"]),
        ("max_position_embeddings", [2**70, -1]),
        ("factor", [{"type": "linear", "factor": 0}, LLAMA3]),
        ("full_attention", [{"full_attention": {"rope_theta": 5}}]),
    ],
)
def test_impossible_numbers_are_named(name, values):
    for value in values:
        key = "rope_parameters" if isinstance(value, dict) else name
        with pytest.raises(ValueError, match=name):
            read_config(tiny_llama.SETTINGS | {key: value})


def test_defaults_depend_on_the_family():
    def read(family, **settings):
        config = read_config({"model_type": family, "num_attention_heads": 64} | settings)
        return config.groups, config.head_width, config.context, config.window

    assert read("llama") == (64, 64, 2048, None)
    assert read("mistral") == (8, 64, 131072, 4096)
    assert read("qwen2") == (32, 64, 32768, None)
    assert read("qwen3", num_key_value_heads=None) == (64, 128, 32768, None)


def test_a_tied_table_may_have_either_name(model, run, tmp_path):
    weights, results = dict(model[2]), []
    table = weights.pop(llama.EMBEDDING)
    del weights[llama.HEAD]
    tiny_llama.write_tokenizer(tmp_path)
    for name in (llama.EMBEDDING, llama.HEAD):
        settings = tiny_llama.SETTINGS | {"tie_word_embeddings": True}
        lp.save_pretrained(tmp_path, weights | {name: table}, settings)
        results.append(run("evaluate", tmp_path, "--text", TEXT, "--windows", 1))
    assert results[0] == results[1]


@pytest.mark.parametrize("name", ["other.safetensors", "w/other.safetensors.index.json"])
def test_the_config_may_name_the_weights(model, run, tmp_path, capsys, name):
    folder, weights = tmp_path / "in", model[2]
    lp.save_pretrained(folder, {n: w * 0 for n, w in weights.items()}, {})
    (folder / "w").mkdir()
    shutil.copy(model[0] / "model.safetensors", folder / name.removesuffix(".index.json"))
    if name.endswith(".json"):
        index = {"weight_map": dict.fromkeys(weights, "w/other.safetensors")}
        (folder / name).write_text(json.dumps(index))
    settings = tiny_llama.SETTINGS | {"transformers_weights": name}
    (folder / "config.json").write_text(json.dumps(settings))
    words = "quantize", folder, "--scheme", "int8", "--force", "-o"
    run(*words, tmp_path / "out")
    for path in (folder, tmp_path / "out"):
        stored = language_model(open_model(path)).stored
        np.testing.assert_array_equal(stored[llama.NORM].read(), weights[llama.NORM])
    assert main([*map(str, words), str((folder / name).parent)]) == 2
    assert "holds the input" in capsys.readouterr().err


@pytest.mark.parametrize(
    "name", ["../model.safetensors", "/a.safetensors", "a.safetensors", "a.bin", "", 1]
)
def test_the_named_weights_are_safetensors_in_the_folder(tmp_path, name):
    for folder in (tmp_path, tmp_path / "in"):
        lp.save_pretrained(folder, {"w": np.ones(2, "f4")}, {})
    (folder / "config.json").write_text(json.dumps({"transformers_weights": name}))
    with pytest.raises((ValueError, FileNotFoundError), match="transformers_weights"):
        lp.load_pretrained(folder)


def test_nan_is_no_score(model, tmp_path, capsys):
    weights = model[2] | {llama.NORM: np.full(64, np.nan, "f4")}
    lp.save_pretrained(tmp_path, weights, tiny_llama.SETTINGS)
    words = "evaluate", model[0], "--text", TEXT, "--against", tmp_path, "--windows", 1
    assert main(list(map(str, words))) == 2
    assert f"{tmp_path} gives logits that are NaN" in capsys.readouterr().err
