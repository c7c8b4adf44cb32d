"""Random models of each family on disk, with tokenizers of the form that the real ones have."""

import collections
import functools
import itertools
import json

import numpy as np
import safetensors.numpy

from jaxlowp.checkpoint.pretrained import open_model
from jaxlowp.cli import main
from jaxlowp.llm import llama
from jaxlowp.llm.config import read_config
from jaxlowp.llm.loading import language_model
from jaxlowp.llm.text import Tokenizer

AWKWARD = (
    "  Two spaces lead,\tthen a tab.\r\n\r\n   it's THEY'RE we'Ve 'tis  3.14159 1234567 x2 ½ ٣٤\n"
    "camelCaseWord HTTPServer snake_case a/b//\n/c ...?!\n\n \n naïve café Straße Привет "
    "你好，世界 🦙👩‍🔬 \u00a0non\u2003breaking ▁ \\n <|end|><|turn|> x<think>y "
    "<|end 007    \n    end  "
)
ROWS = 576  # more than any tokenizer here has tokens
SIZES = {
    **{"vocab_size": ROWS, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512},
}
TEMPLATE = "{% for m in messages %}<|turn|>{{ m.content }}{{ eos_token }}{% endfor %}<|turn|>"
LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
METASPACE = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}


@functools.cache
def learn_merges(symbols, count=150):
    """On text that is not split into words, so that a wrong split gives other tokens."""
    symbols, merges = list(symbols), []
    for _ in range(count):
        counts = collections.Counter(itertools.pairwise(symbols))
        merges.append(best := max(counts, key=lambda pair: (counts[pair], -len("".join(pair)))))
        for i in range(len(symbols) - 1):
            if tuple(symbols[i : i + 2]) == best:
                symbols[i : i + 2] = ["".join(best)]
    return merges


def _tokenizer(alphabet, symbols, bos, model, **parts):
    merges = learn_merges(symbols)
    tokens = dict.fromkeys([*alphabet, *map("".join, merges)])
    added = {"<|turn|>": True, "<|end|>": True, "<|start|>": True, "<think>": False}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    ids = {token: len(tokens) + i for i, token in enumerate(added)}
    start, texts = {"SpecialToken": {"id": "<|start|>", "type_id": 0}}, "AB"
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in texts)
    special = {"<|start|>": {"id": "<|start|>", "ids": [ids["<|start|>"]], "tokens": ["<|start|>"]}}
    template = {"single": [start, first], "pair": [start, first, second], "special_tokens": special}
    vocabulary = {token: i for i, token in enumerate(tokens)}
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": ids[t], "content": t, "special": s, **flags} for t, s in added.items()
        ],
        "post_processor": {"type": "TemplateProcessing", **template} if bos else None,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": list(map(list, merges)), **model},
        **parts,
    }


def byte_level(*steps, bos=False, normalizer=None, **model):
    shown, others = [*range(33, 127), *range(161, 173), *range(174, 256)], itertools.count(256)
    letters = [chr(byte if byte in shown else next(others)) for byte in range(256)]
    symbols = "".join(letters[byte] for byte in AWKWARD.encode())
    splitter = {"type": "Sequence", "pretokenizers": list(steps)}
    parts = {"normalizer": normalizer, "pre_tokenizer": splitter, "decoder": LEVEL}
    return _tokenizer(letters, symbols, bos, model, **parts)


def by_pattern(pattern, **options):
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated"}
    return byte_level(split | {"invert": False}, LEVEL | {"use_regex": False}, **options)


def sentencepiece(*normalizers, pre_tokenizer=None):
    """Characters past Cyrillic fall back to bytes."""
    symbols = "".join(c for c in AWKWARD if " " <= c < "\u0500").replace(" ", "▁")
    alphabet = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), *sorted(set(symbols))]
    undo = [SPACES | {"pattern": {"String": "▁"}, "content": " "}, {"type": "ByteFallback"}]
    undo.append({"type": "Fuse"})
    if normalizers != (SPACES,):
        undo.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    parts = {"pre_tokenizer": pre_tokenizer, "decoder": {"type": "Sequence", "decoders": undo}}
    parts["normalizer"] = {"type": "Sequence", "normalizers": normalizers} if normalizers else None
    model = {"byte_fallback": True, "unk_token": "<unk>", "fuse_unk": True}
    return _tokenizer(alphabet, symbols, True, model, **parts)


TOKENIZERS = {
    "gpt-2": lambda: byte_level(LEVEL),
    "smollm": lambda: byte_level({"type": "Digits", "individual_digits": True}, LEVEL),
    "llama-bpe": lambda: by_pattern(LLAMA3, bos=True, ignore_merges=True),
    "smaug-bpe": lambda: by_pattern(LLAMA3),
    "qwen2": lambda: by_pattern(LLAMA3.replace("{1,3}", ""), normalizer={"type": "NFC"}),
    "tekken": lambda: by_pattern(TEKKEN, bos=True, ignore_merges=True),
    "sentencepiece": lambda: sentencepiece({"type": "Prepend", "prepend": "▁"}, SPACES),
    "unprefixed": lambda: sentencepiece(SPACES),
}
_BLENDED = {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 32}
_BLENDED |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
FAMILIES = {
    "llama": ("llama-bpe", {"rope_scaling": _BLENDED, "attention_bias": True, "mlp_bias": True}),
    "mistral": ("sentencepiece", {"head_dim": 32, "rope_scaling": {"type": "linear", "factor": 4}}),
    "qwen2": ("qwen2", {"tie_word_embeddings": True, "rope_theta": 100, "rms_norm_eps": 0.01}),
    "qwen3": ("qwen2", {"head_dim": 32}),
}


def write(folder, family="llama", tokenizer=None, **changes):
    name, options = FAMILIES[family]
    settings = {"model_type": family} | SIZES | options | changes
    rng, config = np.random.default_rng(0), read_config(settings)
    weights = {
        name: rng.standard_normal(shape, np.float32) / (shape[-1] ** 0.5 if shape[1:] else 4)
        + ("norm" in name)
        for name, shape in llama.shapes(config).items()
        if not (config.tied and name == llama.HEAD)
    }
    folder.mkdir(exist_ok=True)
    safetensors.numpy.save_file(weights, folder / "model.safetensors")
    documents = {
        "config.json": settings,
        "tokenizer.json": tokenizer or TOKENIZERS[name](),
        "tokenizer_config.json": {"eos_token": "<|end|>", "chat_template": TEMPLATE},
    }
    for file, document in documents.items():
        (folder / file).write_text(json.dumps(document))
    return folder


def ship(folder, scheme="float", *options):
    """Writes a GGUF file beside the folder."""
    file = folder.with_name(f"{folder.name}-{scheme}.gguf")
    assert main(["quantize", str(folder), "--scheme", scheme, "-o", str(file), *options]) == 0
    return file


def tokenizer_of(path):
    return Tokenizer(language_model(open_model(path)))
