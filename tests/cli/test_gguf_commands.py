"""The commands, with GGUF files as their output and input. llama.cpp has tests of its own."""

import json

import gguf
import numpy as np
import pytest
import safetensors.numpy
import tokenizers

import jaxlowp as lp
from jaxlowp.checkpoint import quantizing
from jaxlowp.checkpoint.pretrained import open_model
from jaxlowp.cli import main
from jaxlowp.llm import llama
from jaxlowp.llm.config import read_config

import tiny_families as tiny
from helpers import assert_trees_equal
from tiny_families import AWKWARD, FAMILIES, LEVEL, SPACES, TOKENIZERS, ship, tokenizer_of
from tiny_llama import TEXT

QUERIES, DOWN = "model.layers.1.self_attn.q_proj.weight", "model.layers.1.mlp.down_proj.weight"


@pytest.fixture
def run(capsys):
    def run(*words):
        capsys.readouterr()
        assert main([*map(str, words), "--json"]) == 0, capsys.readouterr().err
        return json.loads(capsys.readouterr().out)

    return run


@pytest.fixture
def refusal(capsys, tmp_path):
    def refusal(*words):
        before = sorted(tmp_path.rglob("*"))
        assert main(["quantize", *map(str, words)]) == 2
        assert sorted(tmp_path.rglob("*")) == before
        return capsys.readouterr().err

    return refusal


def edit(folder, name, change):
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    safetensors.numpy.save_file(tensors | {name: change(tensors)}, folder / "model.safetensors")


@pytest.mark.parametrize("family", FAMILIES)
def test_a_float_file_is_the_same_model(tmp_path, family):
    file = ship(folder := tiny.write(tmp_path / "m", family))
    assert_trees_equal(lp.load_pretrained(file), lp.load_pretrained(folder))
    got, want = (vars(read_config(open_model(path).config)) for path in (file, folder))
    assert got.pop("rates") == pytest.approx(want.pop("rates"), 1e-6)
    assert got == want | {"window": None}
    (tmp_path / "chat_template.jinja").write_text("It belongs to another model.")
    ours, theirs = tokenizer_of(file), tokenizer_of(folder)
    assert ours.encode_chat("Hello") == theirs.encode("") + theirs.encode_chat("Hello")
    assert ours.stops() == theirs.stops()


@pytest.mark.parametrize("name", TOKENIZERS)
def test_a_tokenizer_comes_back(tmp_path, name):
    file = ship(folder := tiny.write(tmp_path / "m", tokenizer=TOKENIZERS[name]()))
    ours, theirs = tokenizer_of(file), tokenizer_of(folder)
    assert ours.encode(AWKWARD) == (ids := theirs.encode(AWKWARD))
    assert "".join(ours.pieces(ids[:3], ids[3:])) == "".join(theirs.pieces(ids[:3], ids[3:]))


@pytest.mark.parametrize("name", ["smollm", "llama-bpe", "metaspace"])
def test_a_tokenizer_as_the_installed_library_saves_it(tmp_path, name):
    """Its newer versions write another form. All of them renumber an added token after a gap."""
    given = TOKENIZERS.get(name, lambda: tiny.sentencepiece(pre_tokenizer=tiny.METASPACE))()
    given["added_tokens"][-1]["id"] += 9
    saved = json.loads(tokenizers.Tokenizer.from_str(json.dumps(given)).to_str())
    one, other = (
        ship(tiny.write(tmp_path / "m", tokenizer=t), "float", "--force").read_bytes()
        for t in (given, saved)
    )
    assert one == other


def changed(name, part, **changes):
    tokenizer = TOKENIZERS[name]()
    (
        tokenizer[part][0] if part == "added_tokens" else tokenizer[part] if part else tokenizer
    ).update(changes)
    return tokenizer


def with_unreachable_token():
    tokenizer = TOKENIZERS["sentencepiece"]()
    tokenizer["model"]["merges"].pop()
    return tokenizer


@pytest.mark.parametrize(
    ("tokenizer", "cause"),
    [
        (lambda: changed("qwen2", None, normalizer={"type": "Lowercase"}), "normalizer Lowercase"),
        (lambda: changed("qwen2", "model", ignore_merges=True), "ignore_merges=True"),
        (lambda: changed("qwen2", "added_tokens", lstrip=True), "lstrip on the token '<|turn|>'"),
        (lambda: tiny.by_pattern(r"\w+|\W"), "pre-tokenizer that it does not know"),
        (lambda: tiny.byte_level(LEVEL | {"add_prefix_space": True}), "add_prefix_space"),
        (lambda: tiny.byte_level({"type": "Punctuation"}, LEVEL), "Punctuation"),
        (lambda: tiny.sentencepiece(SPACES, {"type": "NFKC"}), "normalizer NFKC"),
        (lambda: tiny.sentencepiece(pre_tokenizer=tiny.METASPACE | {"split": True}), "with split"),
        (lambda: tiny.sentencepiece(), "turns spaces into"),
        (lambda: changed("unprefixed", "model", byte_fallback=False), "byte_fallback"),
        (with_unreachable_token, "its merges never reach"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_tokenizer_that_llama_cpp_would_misread(tmp_path, refusal, tokenizer, cause):
    folder = tiny.write(tmp_path / "m", tokenizer=tokenizer())
    assert cause in refusal(folder, "--scheme", "q8_0", "-o", tmp_path / "m.gguf")


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("mistral", {"sliding_window": 16}, "sliding_window=16. Pass --context 16"),
        ("qwen2", {"head_dim": 32}, "head_dim=32"),
        ("qwen3", {"attention_bias": True}, "attention_bias"),
        ("qwen3", {"rope_scaling": FAMILIES["llama"][1]["rope_scaling"]}, "rope_type='llama3'"),
        ("qwen3", {"vocab_size": 300}, "in a model with only 300"),
        ("qwen3", {"eos_token_id": [1, 2, 3]}, "4 end tokens"),
    ],
)
def test_an_option_that_llama_cpp_would_misread(tmp_path, refusal, family, changes, cause):
    folder = tiny.write(tmp_path / "m", family, **changes)
    assert cause in refusal(folder, "--scheme", "q8_0", "-o", tmp_path / "m.gguf")


def test_a_window_fits_a_shorter_context_and_all_end_tokens_stay(tmp_path):
    folder = tiny.write(tmp_path / "m", "mistral", sliding_window=16, eos_token_id=[5, 6])
    tokenizer = tokenizer_of(ship(folder, "float", "--context", "16"))
    assert tokenizer.model.config.context == 16
    assert tokenizer.stops() == tokenizer_of(folder).stops() > {5, 6}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:llama.cpp misapplies")
@pytest.mark.parametrize(
    ("family", "changes", "kind"),
    [("llama", {}, "IQ4_NL"), ("qwen2", {}, "IQ4_NL"), ("llama", {"mlp_bias": False}, "NVFP4")],
    ids=["llama with biases", "qwen2", "llama"],
)
def test_nvfp4_stays_out_of_mlps_that_llama_cpp_would_misscale(tmp_path, family, changes, kind):
    file = ship(tiny.write(tmp_path / "m", family, num_hidden_layers=1, **changes), "nvfp4")
    kinds = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(file).tensors}
    assert [kinds[f"blk.0.{name}.weight"] for name in ("attn_q", "ffn_up")] == ["NVFP4", kind]


def test_a_tied_table_that_is_stored_twice_is_written_once(tmp_path):
    edit(folder := tiny.write(tmp_path / "m", "qwen2"), llama.HEAD, lambda w: w[llama.EMBEDDING])
    assert llama.HEAD not in open_model(ship(folder)).weights


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("-o m.gguf", "Give one --scheme"),
        ("--scheme int4 -o m.gguf", "GGUF cannot hold int4"),
        ("--scheme iq4_nl -o out", "compressed-tensors cannot hold iq4_nl"),
        ("--scheme float -o out", "only for writing a whole model as GGUF"),
        ("--scheme float --calibrate -o m.gguf", "nothing to do"),
        ("--scheme q8_0 --activations -o m.gguf", "GGUF takes no --activations"),
        ("--scheme q8_0 --embedding nvfp4 -o m.gguf", "--embedding cannot be nvfp4"),
        ("--scheme q8_0 --embedding f16 -o m.gguf", "--embedding takes float or a scheme"),
        ("--scheme q8_0 --skip . -o m.gguf", "Nothing is left"),
        ("--scheme int8 --context 8 -o out", "--context is only for GGUF"),
        ("--scheme int8 --embedding mxfp4 -o out", "Neither transformers nor vLLM"),
        ("--bits 4 -o m.gguf", "narrowest of these schemes takes 4.5"),
        ("--bits nan -o out", "--bits must be a positive number"),
        ("--bits 9 --scheme q8_0 -o m.gguf", "no scheme wider than q8_0"),
    ],
)
def test_options_that_cannot_work(tmp_path, monkeypatch, refusal, words, cause):
    monkeypatch.chdir(tmp_path)
    assert cause in refusal(tiny.write(tmp_path / "m"), *words.split())


def test_a_file_is_replaced_only_when_asked(tmp_path, refusal, capsys):
    file = ship(folder := tiny.write(tmp_path / "m"))
    assert "Pass --force" in refusal(folder, "--scheme", "float", "-o", file)
    assert "is the input" in refusal(file, "--scheme", "q8_0", "-o", file, "--force")
    assert (
        main(["quantize", str(file), "--scheme", "float", "-o", f"{tmp_path}/a/\x1b[2J.gguf"]) == 0
    )
    assert r"a/\x1b[2J.gguf" in capsys.readouterr().out


@pytest.mark.slow
def test_our_codes_go_in_as_they_are(tmp_path, run, refusal):
    """The `gguf` package decodes them. Rows of 80 fit no block, and stay float."""
    folder = tiny.write(tmp_path / "m", "qwen3", intermediate_size=80)
    result = run("quantize", folder, "--scheme", "q4_0", "-o", file := tmp_path / "m.gguf")
    assert result["bytes_after"] == file.stat().st_size
    assert result["reasons"][DOWN] == "blocks of 32 do not divide its rows"
    tensors, weights = (
        {t.name: t for t in gguf.GGUFReader(file).tensors},
        lp.load_pretrained(folder),
    )
    for name, ours, scheme in [("blk.1.attn_q", QUERIES, "q4_0"), ("output", llama.HEAD, "q8_0")]:
        stored = tensors[f"{name}.weight"]
        assert stored.tensor_type.name == scheme.upper()
        got = gguf.quants.dequantize(stored.data, stored.tensor_type)
        np.testing.assert_array_equal(got, lp.quantize(weights[ours], scheme))
    assert run("inspect", file)["total"]["bytes"] < result["bytes_after"]
    assert "already quantized" in refusal(file, "--scheme", "q4_0", "-o", tmp_path / "again.gguf")


def plant(folder, name, value):
    edit(folder, name, lambda w: np.where(w[name] == w[name].max(), value, w[name]))


@pytest.mark.parametrize(
    ("name", "value", "words", "cause"),
    [
        (DOWN, np.nan, "--scheme int8 --skip [^n]_proj -o out", "NaN"),
        (DOWN, np.nan, "--bits 6 -o out", "NaN"),
        (DOWN, np.inf, "--scheme q8_0 --calibrate -o m.gguf", "infinity"),
        (llama.NORM, -np.inf, "--scheme float -o m.gguf", "infinity"),
        (llama.NORM, np.float64(1e39), "--scheme float -o m.gguf", "float32's range"),
        (llama.EMBEDDING, 1e7, "--scheme q4_0 -o m.gguf", "q8_0 would clip"),
        (DOWN, 1e6, "--scheme q4_0 --calibrate -o m.gguf", "q4_0 would clip"),
    ],
)
def test_a_weight_that_cannot_be_stored(tmp_path, monkeypatch, refusal, name, value, words, cause):
    monkeypatch.chdir(tmp_path)
    plant(folder := tiny.write(tmp_path / "m"), name, value)
    said = refusal(folder, *words.split())
    assert f"{name}: It" in said
    assert cause in said


@pytest.mark.parametrize(
    ("scheme", "steps"),
    [
        *[("q8_0", 127), ("q5_0", 16), ("q4_0", 8), ("q4_0", -8), ("q4_0:rceil", 7)],
        *[("iq4_nl", 127), ("q4_1", 15), ("q4_1", -1), ("q5_1", 31)],
    ],
)
def test_values_are_refused_just_past_the_largest_scale(scheme, steps):
    edge, scheme = np.float32([[0, 65504 * steps]]), lp.get_scheme(scheme)
    quantizing.check_values("w", edge, scheme)
    with pytest.raises(ValueError, match="would clip"):
        quantizing.check_values("w", edge * 1.01, scheme)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float8_e5m2"])
def test_masks_and_bounds_may_be_infinite_but_not_nan(dtype):
    for name, shape in [("attn.masked_bias", ()), ("attn.mask", (2, 2)), ("proj.input_min", ())]:
        quantizing.check_values(name, np.full(shape, -np.inf, dtype), None)
        with pytest.raises(ValueError, match="NaN"):
            quantizing.check_values(name, np.array([1, np.nan, 2], dtype), None)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("-o m.gguf", "average to 9.6. The first of 2 is model.layers.0.mlp.down_proj.weight"),
        ("--skip down -o out", "down_proj.weight: skipped"),
    ],
)
def test_float_matrices_can_put_a_budget_out_of_reach(tmp_path, monkeypatch, refusal, words, cause):
    monkeypatch.chdir(tmp_path)
    folder = tiny.write(tmp_path / "m", intermediate_size=80)
    assert cause in refusal(folder, "--bits", 7.5, *words.split())


@pytest.mark.slow
def test_a_budget_counts_float_matrices_and_those_that_fit_one_scheme(tmp_path):
    """Rows of 96 are no whole blocks of NVFP4."""
    options = {"num_hidden_layers": 1, "max_position_embeddings": 16, "intermediate_size": 96}
    folder = tiny.write(tmp_path / "m", mlp_bias=False, **options)
    file = ship(folder, "nvfp4,q8_0", "--bits", "17", "--skip", "self_attn")
    own = [t for t in gguf.GGUFReader(file).tensors if t.name[:4] == "blk." and len(t.shape) == 2]
    assert 8 * sum(t.n_bytes for t in own) <= 17 * sum(t.n_elements for t in own)
    kinds = {tensor.name.split(".")[2]: tensor.tensor_type.name for tensor in own}
    assert (kinds["attn_output"], kinds["ffn_down"]) == ("F32", "Q8_0")


@pytest.mark.slow
def test_a_file_runs_as_its_folder_does_and_becomes_one_again(tmp_path, run):
    file = ship(folder := tiny.write(tmp_path / "m"))
    scores = run(
        "evaluate", file, "--text", TEXT, "--against", folder, "--length", 16, "--windows", 1
    )
    assert abs(scores["kl"]) < 1e-6
    run(
        "quantize", file, "--scheme", "int8", "--skip", "[^n]_proj", "-o", back := tmp_path / "back"
    )
    assert tokenizer_of(back).encode_chat(AWKWARD) == tokenizer_of(folder).encode_chat(AWKWARD)
    assert tokenizer_of(back).model.config == tokenizer_of(file).model.config


@pytest.mark.slow
@pytest.mark.parametrize(
    ("output", "narrow", "wide"), [("m.gguf", "q4_0", "q8_0"), ("out", "int4", "int8")]
)
def test_bits_go_where_they_matter_and_siblings_share_a_scheme(tmp_path, run, output, narrow, wide):
    """Only the attention matters here, and within it neither the queries nor the keys."""
    folder = tiny.write(tmp_path / "m", "qwen2", num_hidden_layers=1, max_position_embeddings=16)
    for name in ("self_attn.q_proj", "self_attn.k_proj", "mlp.up_proj", "mlp.down_proj"):
        edit(folder, name := f"model.layers.0.{name}.weight", lambda w, name=name: w[name] / 100)
    run("quantize", folder, "--scheme", f"{narrow},{wide}", "--bits", 6, "-o", tmp_path / output)
    specs = {name: stored.spec for name, stored in open_model(tmp_path / output).weights.items()}
    layers = {n.split(".")[-2]: q for n, q in specs.items() if n.endswith("_proj.weight")}
    eights = {name for name, q in layers.items() if q.scheme.element.bits == 8}
    assert eights == {"q_proj", "k_proj", "v_proj", "o_proj"}
    assert 8 * sum(q.nbytes for q in layers.values()) <= 6 * sum(q.size for q in layers.values())


@pytest.mark.slow
def test_a_folders_quantized_embedding_is_untied(tmp_path, run, refusal):
    folder, out = tiny.write(tmp_path / "m", "qwen2"), tmp_path / "out"
    run(
        "quantize",
        folder,
        "--scheme",
        "fp8",
        "--embedding",
        "fp8",
        "--skip",
        "[^o]_proj",
        "-o",
        out,
    )
    weights, table = lp.load_pretrained(out), lp.load_pretrained(folder)[llama.EMBEDDING]
    assert not open_model(out).config["tie_word_embeddings"]
    for name in (llama.EMBEDDING, llama.HEAD):
        np.testing.assert_array_equal(weights[name].codes, lp.quantize(table, "fp8").codes)
    edit(folder, llama.EMBEDDING, lambda w: w[llama.EMBEDDING].astype(np.float16))
    words = "--scheme", "fp8", "--embedding", "fp8", "-o", tmp_path / "other"
    assert "would save nothing" in refusal(folder, *words)
