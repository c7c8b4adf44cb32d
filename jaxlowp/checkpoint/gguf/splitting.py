"""The ways of splitting text into words that llama.cpp knows by name, for byte-level BPE."""

from typing import NamedTuple


class Splitting(NamedTuple):
    """Each pattern in turn cuts the pieces before and after its matches."""

    patterns: tuple[str, ...]
    ignore_merges: bool = False  # a word that is in the vocabulary is taken whole
    adds_bos: bool = False  # unless the file says


# The patterns are those in the models' own `tokenizer.json`.
GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
DIGIT = r"\p{N}"
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_WORDS, _SIGNS = rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|{_LEAD}\p{{L}}+", r" ?[^\s\p{L}\p{N}]+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LLAMA3 = rf"{_WORDS}|{DIGIT}{{1,3}}|{_SIGNS}[\r\n]*|{_SPACES}"
_QWEN2 = rf"{_WORDS}|{DIGIT}|{_SIGNS}[\r\n]*|{_SPACES}"
_TEKKEN = rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|{DIGIT}|{_SIGNS}[\r\n/]*|{_SPACES}"

# Names on one line split alike, and the first is the one that we write.
_NAMES = {
    "gpt-2 phi-2 gigachat a.x-4.0 mellum olmo trillion mpt jais exaone4 granite-docling jina-es "
    "jina-de jina-v1-en modern-bert roberta-bpe": Splitting((GPT2,)),
    "smollm starcoder refact command-r minerva-7b codeshell exaone": Splitting((DIGIT, GPT2)),
    "qwen2 deepseek-r1-qwen stablelm2 megrez kormo f2llmv2 hunyuan solar-open grok-2": Splitting(
        (_QWEN2,)
    ),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 pixtral midm-2.0 lfm2 jina-v5-nano": Splitting(
        (_LLAMA3,), True, True
    ),
    "smaug-bpe dbrx chatglm-bpe glm4": Splitting((_LLAMA3,)),
    "tekken": Splitting((_TEKKEN,), True, True),
    "default": Splitting((r"[\p{P}\$\+<=>\^~\|]+", GPT2, r"\p{N}+", "[0-9][0-9][0-9]")),
}
SPLITTINGS = {name: splitting for names, splitting in _NAMES.items() for name in names.split()}
