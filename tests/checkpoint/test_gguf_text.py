"""Text is split, ended and printed as llama.cpp does it, in the files that we read and write."""

import json
import re
import subprocess

import gguf
import pytest
from gguf import TokenType as Kind

from jaxlowp.checkpoint.gguf.splitting import SPLITTINGS
from jaxlowp.cli import main

import tiny_families as tiny
from tiny_families import AWKWARD, TOKENIZERS, ship, tokenizer_of

PREFIX = "tokenizer.ggml."
_ENDS = (
    "</s> <EOT> _<EOT> [EOT] [EOS] <eos> <turn|> <|endoftext|> <|end_of_text|> <|im_end|> "
    "<|eot_id|> <|eom_id|> <end_of_turn> <end_of_utterance> <｜end▁of▁sentence｜> <|return|> "
    "<|flush|> <|file_sep|> <|fim_pad|> <|repo_name|>"
)
ENDS = _ENDS.split()


def fields(file):
    found = gguf.GGUFReader(file).fields
    return {key: field.contents() for key, field in found.items() if not key.startswith("GGUF.")}


@pytest.fixture(scope="module")
def variant(tmp_path_factory):
    """Has gguf-py write a tiny model with other keys, and more tokens in place of its fillers."""
    home, bases = tmp_path_factory.mktemp("variants"), {}

    def variant(name, tokens=(), **keys):
        if name not in bases:
            file = ship(tiny.write(home / name, tokenizer=TOKENIZERS[name]()))
            bases[name] = fields(file), gguf.GGUFReader(file).tensors
        metadata, tensors = bases[name]
        metadata = metadata | {k if "general" in k else PREFIX + k: v for k, v in keys.items()}
        texts, kinds = ([*metadata[PREFIX + key]] for key in ("tokens", "token_type"))
        for i, (text, kind) in enumerate(dict(tokens).items(), 500):
            texts[i], kinds[i] = text.strip("\0"), int(kind)
        metadata |= {f"{PREFIX}tokens": texts, f"{PREFIX}token_type": kinds}
        writer = gguf.GGUFWriter(file := home / "m.gguf", metadata.pop("general.architecture"))
        for key, value in metadata.items():
            unsigned = gguf.GGUFValueType.UINT32
            writer.add_key_value(
                key, value, unsigned if type(value) is int else unsigned.get_type(value)
            )
        for tensor in tensors:
            writer.add_tensor(tensor.name, tensor.data)
        writer.write_header_to_file(), writer.write_kv_data_to_file()
        writer.write_tensors_to_file(), writer.close()
        return file

    return variant


def assert_read_as_by_llama_cpp(file, text):
    (prompt := file.with_suffix(".txt")).write_bytes(text.encode())
    command = ["llama-tokenize", "-m", file, "-f", prompt, "--ids", "--no-escape"]
    said = subprocess.run(command, capture_output=True, check=True, timeout=100)
    ends = {int(i) for i in re.findall(rb"EOG token += (\d+)", said.stderr)}
    tokenizer = tokenizer_of(file)
    assert (tokenizer.encode(text), tokenizer.stops()) == (json.loads(said.stdout), ends)


@pytest.mark.llama_cpp
@pytest.mark.parametrize(
    ("tokens", "keys"),
    [
        ([*ENDS, "<|fim_prefix|>", "<fim-suffix>", "▁<MID>", "<|channel|>", "<|user|>"], {}),
        (["<|return|>", "<|call|>", "<PAD>", "<reponame>"], {}),
        (["<|calls|>", "<|flush|>", "</s>", "<|tool_response>"], {}),
        (["<|file_sep|>", "<PRE>", "<x>"], {"fim_sep_token_id": 502, "prefix_token_id": 502}),
        (["", "\0"], {"eos_token_id": 9999}),
    ],
)
def test_markers_that_are_typed_as_normal_tokens(variant, tokens, keys):
    file = variant("sentencepiece", dict.fromkeys(tokens, Kind.NORMAL), **keys)
    assert_read_as_by_llama_cpp(file, "a b".join([*tokens, "<|end|>"]).replace("\0", ""))


@pytest.mark.llama_cpp
@pytest.mark.parametrize("name", ["sentencepiece", "gpt-2"])
@pytest.mark.parametrize("title", ["Tiny", "Phi-3 mini", "my PHI3"])
def test_overlapping_tokens_and_the_whitespace_after_them(variant, name, title):
    tokens = dict.fromkeys(["xy", "yzz", "zé", "\n\n", " \t!!"], Kind.USER_DEFINED)
    tokens |= dict.fromkeys(["<s>", "</s>", "<|endoftext|>"], Kind.CONTROL)
    tokens |= {"<unk>": Kind.UNKNOWN} if name == "gpt-2" else {}
    text = "xyzz xyzé yzzé xy \t!!" + "".join(f"{t} \n\u2003a{t}\n\n\nb{t} " for t in tokens)
    assert_read_as_by_llama_cpp(variant(name, tokens, **{"general.name": title}), text)


@pytest.mark.slow
@pytest.mark.llama_cpp
@pytest.mark.parametrize("pre", SPLITTINGS)
def test_each_pre_tokenizer_that_we_name(variant, pre):
    """No merges reach the added word, so it shows whether they are ignored."""
    file = variant("llama-bpe", {"Ġunmerged": Kind.NORMAL}, pre=pre)
    assert_read_as_by_llama_cpp(file, AWKWARD + " unmerged " + AWKWARD[::-1] + AWKWARD.swapcase())


@pytest.mark.parametrize("name", ["sentencepiece", "gpt-2"])
def test_what_is_printed(variant, name):
    tokens = {"Zürich": Kind.USER_DEFINED, "▁Ġ<0x41>": Kind.USER_DEFINED, "<PRE>": Kind.NORMAL}
    tokenizer = tokenizer_of(variant(name, tokens | {"<x>": Kind.CONTROL}))
    ids = [*range(500, 506), *tokenizer.encode("é 🦙", starts=False)]  # two of them are fillers
    assert "".join(tokenizer.pieces([9], ids)).replace(" é", "é") == "Zürich▁Ġ<0x41>é 🦙"


@pytest.mark.parametrize("key", ["normalizer.nfc", "normalizer.lowercase", "some_new_option"])
def test_a_tokenizer_setting_that_we_do_not_know_must_be_off(variant, key):
    assert tokenizer_of(variant("gpt-2", **{key: False})).encode("a") == [ord("a")]
    with pytest.raises(ValueError, match=f"{key}=True is not supported"):
        tokenizer_of(variant("gpt-2", **{key: True}))


def test_a_file_that_is_written_again_keeps_its_tokenizer_and_card(variant):
    keys = {"general.name": "Phi-3", "general.license": "mit", "fim_pad_token_id": 7}
    file = variant("gpt-2", dict.fromkeys(ENDS, Kind.NORMAL), **keys)
    assert fields(ship(file, "float", "--force")) == fields(file)


def with_normalized(name, index):
    tokenizer = TOKENIZERS[name]()
    tokenizer["added_tokens"][index]["normalized"] = True
    return tokenizer


@pytest.mark.parametrize("name", ["qwen2", "gpt-2", "unprefixed"])
def test_a_normalized_token_that_is_its_own_normal_form(tmp_path, name):
    file = ship(folder := tiny.write(tmp_path / "m", tokenizer=with_normalized(name, -1)))
    assert tokenizer_of(file).encode(AWKWARD) == tokenizer_of(folder).encode(AWKWARD)


def test_a_normalized_token_that_is_not(tmp_path, capsys):
    folder = tiny.write(tmp_path / "m", tokenizer=with_normalized("sentencepiece", -1))
    assert main(["quantize", str(folder), "--scheme", "float", "-o", f"{folder}.gguf"]) == 2
    assert "normalized=true on the added token '<think>'" in capsys.readouterr().err
    got = fields(ship(tiny.write(folder, tokenizer=with_normalized("sentencepiece", 1))))
    assert "'<|end|>' is normalized" in capsys.readouterr().err
    assert got[f"{PREFIX}tokens"][got[f"{PREFIX}eos_token_id"]] == "<|end|>"


def test_a_file_never_appends_an_end_token(tmp_path, capsys, variant):
    tokenizer = TOKENIZERS["llama-bpe"]()
    (single := tokenizer["post_processor"]["single"]).append(single[0])
    for source in (
        tiny.write(tmp_path / "m", tokenizer=tokenizer),
        variant("gpt-2", add_eos_token=True),
    ):
        got = fields(ship(source, "float", "--force"))
        assert "appends an end token" in capsys.readouterr().err
        assert not got[f"{PREFIX}add_eos_token"]
        assert got[f"{PREFIX}tokens"][got[f"{PREFIX}eos_token_id"]] == "<|end|>"


def test_name_licence_and_sampling(tmp_path, capsys):
    folder = tmp_path / "models--owner--Delphi3-Chat" / "snapshots" / "0123abcd"
    folder.mkdir(parents=True)
    (tiny.write(folder) / "README.md").write_text("---\nlicense: mit\nlanguage: [en]\n---\n")
    sampling = {"temperature": 1, "top_k": -1, "top_p": 0.5, "min_p": None, "mirostat": "no"}
    (folder / "generation_config.json").write_text(json.dumps(sampling))
    got = {key.removeprefix("general."): x for key, x in fields(ship(folder)).items()}
    # With "phi3" in its name, llama.cpp would take it for Phi-3.
    assert (got["name"], got["license"], got["languages"]) == ("Delphi 3 Chat", "mit", ["en"])
    want = {"sampling.temp": 1.0, "sampling.top_k": -1, "sampling.top_p": 0.5}
    assert {key: x for key, x in got.items() if "sampling" in key} == want
    assert isinstance(got["sampling.temp"], float)
    (folder / "README.md").write_text("---\nlicense: [\n---\n")
    assert fields(ship(folder, "float", "--force"))["general.name"] == "Delphi 3 Chat"
    assert "model card is unreadable" in capsys.readouterr().err


def test_tokens_that_only_the_settings_name(tmp_path):
    """transformers adds them, in this order, and gives the named ones to the template."""
    folder = tiny.write(tmp_path / "m", tokenizer=(given := TOKENIZERS["gpt-2"]()))
    first = given["added_tokens"][-1]["id"] + 1
    settings = {
        "added_tokens_decoder": {str(first): {"content": "<a>", "special": False}},
        "extra_special_tokens": {"opening": "<b>", "turn_token": {"content": "<|turn|>"}},
        "additional_special_tokens": ["<c>"],
        "chat_template": "{{ opening }}{{ messages[0].content }}{{ turn_token }}",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    for path in (folder, ship(folder)):
        ids = tokenizer_of(path).encode_chat("<a><c>")
        assert ids == [first + 1, first, first + 2, first - 4]
        assert "".join(tokenizer_of(path).pieces([9], ids)) == "<a>"


def test_a_folders_stream_survives_stray_bytes(tmp_path):
    tokenizer = tokenizer_of(tiny.write(tmp_path / "m", "mistral"))
    word, (c3, a9, ff) = tokenizer.encode("a")[1:], (1 + byte for byte in b"\xc3\xa9\xff")
    assert "".join(tokenizer.pieces(word, [c3, a9, ff, *word, *word])) == "é\ufffd a a"
    assert "".join(tokenizer.pieces(tokenizer.encode("\ufffd"), word)) == " a"


@pytest.mark.parametrize("options", [[], ["--chat"]])
def test_a_prompt_that_is_not_utf_8(tmp_path, capsys, options):
    assert main(["generate", str(tiny.write(tmp_path / "m")), "caf\udce9", *options]) == 2
    assert re.search("The prompt is not UTF-8 text, after '.*caf'", capsys.readouterr().err)
