"""The real reader of GGUF. Its programs must be on the PATH."""

import json
import subprocess

import gguf
import jax
import numpy as np
import pytest

import jaxlowp as lp
from jaxlowp.checkpoint.pretrained import open_model
from jaxlowp.llm import llama
from jaxlowp.llm.config import read_config

import tiny_families as tiny
from tiny_families import AWKWARD, FAMILIES, TOKENIZERS, ship, tokenizer_of

pytestmark = pytest.mark.llama_cpp
PROMPT = "Two spaces lead, then a tab. it's THEY'RE camelCaseWord HTTPServer snake_case"
SMALL = ["-c", 256, "-t", 1, "--no-warmup", "--fit", "off"]


def run(program, *words):
    command = [f"llama-{program}", *map(str, words)]
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=100)
    assert result.returncode == 0, result.stderr.decode(errors="replace")[-2000:]
    return result.stdout.decode(errors="replace")


def their_tokens(file, text):
    (prompt := file.with_suffix(".txt")).write_bytes(text.encode())
    return json.loads(run("tokenize", "-m", file, "-f", prompt, "--ids", "--no-escape"))


def their_logits(file):
    """Of the prompt's last token."""
    out, exact = file.with_suffix(".out"), ["-ctk", "f32", "-ctv", "f32", "-fa", "off"]
    run(
        "debug",
        "-m",
        file,
        "-p",
        PROMPT,
        "--save-logits",
        "--logits-output-dir",
        out,
        *exact,
        *SMALL,
    )
    return np.fromfile(out / f"llamacpp-{file.stem}.bin", np.float32)


forward = jax.jit(llama.logits, static_argnums=0)


def our_logits(path):
    weights = lp.dequantize_tree(lp.load_pretrained(path), "float32")
    ids = np.array([tokenizer_of(path).encode(PROMPT)], np.int32)
    return np.asarray(forward(read_config(open_model(path).config), weights, ids))[0, -1]


def distance(got, want):
    return np.linalg.norm(got - want) / np.linalg.norm(want)


@pytest.mark.parametrize("name", TOKENIZERS)
def test_it_tokenizes_as_we_do(tmp_path, name):
    folder = tiny.write(tmp_path / "m", tokenizer=TOKENIZERS[name]())
    file, text = ship(folder), AWKWARD + AWKWARD[::-1] + AWKWARD.swapcase()
    want = tokenizer_of(folder).encode(text)
    assert their_tokens(file, text) == want == tokenizer_of(file).encode(text)


def test_a_metaspace_tokenizer_agrees_but_for_the_spaces_that_are_warned_of(tmp_path, capsys):
    folder = tiny.write(tmp_path / "m", tokenizer=tiny.sentencepiece(pre_tokenizer=tiny.METASPACE))
    file, text = ship(folder), AWKWARD.strip().replace("<", "(")
    assert "Metaspace" in capsys.readouterr().err
    assert their_tokens(file, text) == tokenizer_of(folder).encode(text)
    assert their_tokens(file, AWKWARD) == tokenizer_of(file).encode(AWKWARD)


def test_runs_of_spaces_whose_tokens_have_one_score(tmp_path):
    """As in Llama 2. The file's own scores decide, and survive being written again."""
    tokenizer = TOKENIZERS["sentencepiece"]()
    tokens = ["<unk>", *(f"<0x{i:02X}>" for i in range(256)), *("▁" * n for n in range(1, 17))]
    tokenizer["model"]["vocab"] = {token: i for i, token in enumerate(tokens)}
    tokenizer["model"]["merges"] = [
        ["▁" * a, "▁" * b] for a in range(1, 16) for b in range(1, 17 - a)
    ]
    tokenizer["post_processor"] = None
    file = ship(tiny.write(tmp_path / "m", tokenizer=tokenizer))
    field = gguf.GGUFReader(file, "r+").fields["tokenizer.ggml.scores"]
    for i in field.data:
        field.parts[i][0] = -1e9
    text = "x".join(" " * length for length in range(40))
    want = their_tokens(file, text)
    assert len(want) < 150
    assert tokenizer_of(file).encode(text) == want == their_tokens(ship(file), text)


def test_a_tokenizer_without_merges(tmp_path):
    tokenizer = TOKENIZERS["gpt-2"]()
    tokenizer["model"]["merges"] = []
    file = ship(folder := tiny.write(tmp_path / "m", tokenizer=tokenizer))
    want = tokenizer_of(folder).encode(AWKWARD)
    assert their_tokens(file, AWKWARD) == want == tokenizer_of(file).encode(AWKWARD)


@pytest.mark.parametrize("family", FAMILIES)
def test_it_runs_a_float_model_as_we_do(tmp_path, family):
    folder = tiny.write(tmp_path / "m", family)
    assert distance(their_logits(ship(folder)), our_logits(folder)) < 1e-4


@pytest.mark.parametrize(
    ("family", "scheme"),
    [
        *((family, "nvfp4") for family in FAMILIES),
        *zip(
            [*FAMILIES] * 2,
            ["q4_0", "iq4_nl", "mxfp4", "q5_0", "q8_0", "q4_1", "q5_1"],
            strict=False,
        ),
    ],
)
def test_it_runs_our_codes(tmp_path, family, scheme):
    """It rounds activations to eight bits, which is all the difference."""
    file = ship(tiny.write(tmp_path / "m", family), scheme)
    assert distance(their_logits(file), our_logits(file)) < 0.03


@pytest.mark.parametrize(
    ("family", "start"), [("qwen3", ""), ("llama", ""), ("llama", "{{ bos_token }}")]
)
def test_it_chats_in_the_models_template(tmp_path, family, start):
    """A model that wants a first token gets one, whether or not the template writes it."""
    folder = tiny.write(tmp_path / "m", family)
    settings = {"eos_token": "<|end|>", "extra_special_tokens": {"turn": "<|turn|>"}}
    settings["chat_template"] = start + tiny.TEMPLATE.replace("<|turn|>", "{{ turn }}")
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    file = ship(folder)
    options = ["--jinja", "-cnv", "-st", "-n", 1, "--prompt-cache", cache := tmp_path / "cache"]
    run("completion", "-m", file, "-p", "Hello", *options, *SMALL)
    _, _, count, *ids = np.fromfile(cache, np.int32, 40).tolist()  # after a magic and a version
    want = tokenizer_of(tmp_path / "m").encode("<|turn|>Hello<|end|><|turn|>")
    assert count >= len(want) - 1
    assert ids[:count] == want[:count]
    assert tokenizer_of(file).encode_chat("Hello") == want


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """K types need rows that 256 divides."""
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
    return ship(tiny.write(tmp_path_factory.mktemp("wide") / "m", **sizes))


@pytest.mark.filterwarnings("ignore:.*cannot stay packed")
@pytest.mark.parametrize(
    "kind",
    ["Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "IQ4_NL", "Q4_K", "Q5_K", "Q6_K", "Q3_K", "F16"],
)
def test_we_read_what_it_quantizes(wide, tmp_path, kind):
    run("quantize", wide, file := tmp_path / "q.gguf", kind, 1)
    run("quantize", "--allow-requantize", file, decoded := tmp_path / "floats.gguf", "F32", 1)
    assert kind in {tensor.tensor_type.name for tensor in gguf.GGUFReader(file).tensors}
    got, want = lp.load_pretrained(file), lp.load_pretrained(decoded)
    is_packed = isinstance(got["model.layers.0.self_attn.q_proj.weight"], lp.QuantizedArray)
    assert is_packed == (kind not in ("Q3_K", "F16"))
    for name, x in want.items():
        np.testing.assert_allclose(np.asarray(got[name]), x, atol=1e-7, err_msg=name)
    assert distance(their_logits(file), our_logits(file)) < 0.03


def test_we_read_what_it_splits(wide, tmp_path):
    run("gguf-split", "--split-max-tensors", 8, "--no-tensor-first-split", wide, tmp_path / "m")
    parts = sorted(tmp_path.iterdir())
    assert len(parts) > 2
    for path in (parts[0], parts[-1], tmp_path):
        np.testing.assert_array_equal(our_logits(path), our_logits(wide))
