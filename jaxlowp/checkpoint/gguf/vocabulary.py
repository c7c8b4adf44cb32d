"""Turns a `tokenizer.json` into GGUF's metadata, unless llama.cpp would split text otherwise."""

import itertools
import re
import unicodedata
from typing import NoReturn

from jaxlowp._types import Json, Settings
from jaxlowp._warnings import warn
from jaxlowp.checkpoint.gguf.header import gguf_package
from jaxlowp.checkpoint.gguf.special_tokens import END_KEYS, SPACE, recognize
from jaxlowp.checkpoint.gguf.splitting import DIGIT, GPT2, SPLITTINGS
from jaxlowp.checkpoint.gguf.tokenizer import PREFIX, ROLES, halves
from jaxlowp.checkpoint.gguf.tokenizer_versions import as_version_1, steps_of

_BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
_NO_MERGE = "<none> <none>"  # llama.cpp needs a list of merges, and a file cannot hold an empty one
_PREPEND = {"type": "Prepend", "prepend": SPACE}
_REPLACE = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}

Pair = tuple[str, str]


def _refuse(what: str) -> NoReturn:
    raise ValueError(f"llama.cpp would misread this tokenizer, since it has {what}.")


def vocabulary_metadata(
    tokenizer: Settings, rows: int, roles: dict[str, int], ends: list[int]
) -> Settings:
    """The keys under `tokenizer.ggml`.

    Args:
        tokenizer: A `tokenizer.json` that its library accepts.
        rows: Those of the embedding. Unused tokens fill any that the tokenizer leaves.
        roles: The ids of such tokens as `bos` and `pad`.
        ends: The ids of the tokens that end a text, the usual one first.
    """
    tokenizer, model = as_version_1(tokenizer), tokenizer["model"]
    if (kind := model.get("type", "BPE" if "merges" in model else None)) != "BPE":
        _refuse(f"a model of type {kind}, not BPE")
    for option in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
        if model.get(option):
            _refuse(f"{option}={model[option]!r}")
    tokens, kinds = _tokens(tokenizer, rows)
    pairs = (m.split(" ") if isinstance(m, str) else m for m in model["merges"])
    merges = [(a, b) for a, b in pairs]
    normalizers = steps_of(tokenizer.get("normalizer"), "normalizers")
    splitters = steps_of(tokenizer.get("pre_tokenizer"), "pretokenizers")
    if any(step["type"] == "ByteLevel" for step in splitters):
        own = _byte_level(model, merges, normalizers, splitters)
    else:
        own = _sentencepiece(model, normalizers, splitters)
        own["scores"] = _scores(tokens, kinds, merges)
        types = gguf_package().TokenType
        special = dict.fromkeys(_BYTES, types.BYTE) | {model.get("unk_token"): types.UNKNOWN}
        kinds = [special.get(token, kind) for token, kind in zip(tokens, kinds, strict=True)]
    _check_normalized(tokenizer.get("added_tokens") or [], normalizers)
    own |= {"tokens": tokens, "token_type": list(map(int, kinds))}
    own |= _special_ids(tokenizer, tokens, roles, ends)
    return {PREFIX + key: value for key, value in own.items()}


def _tokens(tokenizer: Settings, rows: int) -> tuple[list[str], list[int]]:
    types = gguf_package().TokenType
    entries = {i: (token, types.NORMAL) for token, i in tokenizer["model"]["vocab"].items()}
    for added in tokenizer.get("added_tokens") or []:
        if options := [o for o in ("lstrip", "rstrip", "single_word") if added.get(o)]:
            _refuse(f"{options[0]} on the token {added['content']!r}")
        kind = types.CONTROL if added.get("special") else types.USER_DEFINED
        entries[added["id"]] = added["content"], kind
    if (last := max(entries, default=0)) >= rows:
        _refuse(f"the token {entries[last][0]!r} at {last}, in a model with only {rows}")
    filled = [entries.get(i, (f"[PAD{i}]", types.UNUSED)) for i in range(rows)]
    tokens = [token for token, _ in filled]
    places = {token: i for i, token in enumerate(tokens)}
    for i, token in enumerate(tokens):
        if places[token] != i:
            _refuse(f"the token {token!r} twice")
    return tokens, [kind for _, kind in filled]


def _check_normalized(added: list[Settings], normalizers: list[Settings]) -> None:
    """tokenizers looks for such a token's normal form, and llama.cpp for its very text."""
    for token in (token for token in added if token.get("normalized") and normalizers):
        text = token["content"]
        has_spaces = _REPLACE in normalizers and {" ", SPACE} & set(text)
        if _PREPEND in normalizers or has_spaces or not unicodedata.is_normalized("NFC", text):
            if not token.get("special"):
                _refuse(f"normalized=true on the added token {text!r}")
            # Early Llama 2 tokenizers have this on <s>, which only a template puts into a text.
            warn(
                f"The special token {text!r} is normalized, so llama.cpp splits a text that "
                "holds it otherwise."
            )


def _byte_level(
    model: Settings, merges: list[Pair], normalizers: list[Settings], splitters: list[Settings]
) -> Settings:
    # llama.cpp skips Qwen's NFC, which leaves nearly all text as it is.
    for step in normalizers:
        if step["type"] != "NFC":
            _refuse(f"the normalizer {step['type']}")
    patterns = tuple(pattern for step in splitters for pattern in _patterns(step))
    if splitters[-1]["type"] != "ByteLevel":
        _refuse(f"the pre-tokenizer {splitters[-1]['type']} after ByteLevel")
    if not merges and not model.get("ignore_merges"):
        patterns = (GPT2,)  # each byte is a token, however the text is split
    if not (names := [name for name, s in SPLITTINGS.items() if s.patterns == patterns]):
        _refuse(f"a pre-tokenizer that it does not know, with the patterns {patterns}")
    ignores = bool(model.get("ignore_merges"))
    if not (names := [name for name in names if SPLITTINGS[name].ignore_merges == ignores]):
        _refuse(f"ignore_merges={ignores}, with a pre-tokenizer that implies the opposite")
    if spaced := [pair for pair in merges if " " in "".join(pair)]:
        _refuse(f"a space in the merge {spaced[0]}")
    listed = [" ".join(pair) for pair in merges]
    return {"model": "gpt2", "pre": names[0], "merges": listed or [_NO_MERGE]}


def _patterns(step: Settings) -> list[str]:
    match step:
        case {"type": "ByteLevel", "add_prefix_space": True}:
            _refuse("add_prefix_space in its pre-tokenizer")
        case {"type": "ByteLevel"}:
            return [GPT2] if step.get("use_regex", True) else []
        case {"type": "Digits", "individual_digits": True}:
            return [DIGIT]
        case {"type": "Split", "pattern": {"Regex": regex}, "behavior": behavior, "invert": invert}:
            if behavior == "Isolated" and invert is False:
                return [regex]
            # These patterns match all text, so dropping what lies between matches drops nothing.
            if behavior == "Removed" and invert is True and regex.endswith(r"|\s+"):
                return [regex]
    _refuse(f"the pre-tokenizer {step}")


def _sentencepiece(
    model: Settings, normalizers: list[Settings], splitters: list[Settings]
) -> Settings:
    if other := [step for step in normalizers if step not in (_PREPEND, _REPLACE)]:
        _refuse(f"the normalizer {other[0]['type']}")
    if other := [step for step in splitters if step["type"] != "Metaspace"]:
        _refuse(f"the pre-tokenizer {other[0]['type']}, without ByteLevel")
    if not model.get("byte_fallback") or not model["vocab"].keys() >= set(_BYTES):
        _refuse("neither a ByteLevel pre-tokenizer nor byte_fallback with a token for each byte")
    if model.get("ignore_merges"):
        _refuse("ignore_merges with byte_fallback")
    if _REPLACE not in normalizers and not splitters:
        _refuse(f"no normalizer or Metaspace pre-tokenizer that turns spaces into {SPACE}")
    prefixes = _PREPEND in normalizers
    for step in splitters:
        if step.get("split", True) or step["replacement"] != SPACE:
            _refuse("a Metaspace pre-tokenizer with split, whitespace_match or another replacement")
        default = "always" if step.get("add_prefix_space", 1) else "never"
        if step.get("prepend_scheme", default) != "never" and not prefixes:
            prefixes = True
            warn(
                "llama.cpp puts a space before a text that starts with one, and after each special "
                "token, as SentencePiece does. This tokenizer's Metaspace may put none there."
            )
    return {"model": "llama", "pre": "default", "add_space_prefix": prefixes}


def _scores(tokens: list[str], kinds: list[int], merges: list[Pair]) -> list[float]:
    """llama.cpp joins any two neighbours that make a token, in the order of that token's score."""
    ranks = {pair: rank for rank, pair in enumerate(merges)}
    pieces, normal = {*tokens, *"".join(tokens)}, gguf_package().TokenType.NORMAL
    for token, kind in zip(tokens, kinds, strict=True):
        unlisted = {pair for pair in halves(token, pieces) if pair not in ranks}
        if kind == normal and unlisted and _merged(token, ranks) in unlisted:
            _refuse(f"the token {token!r}, which its merges never reach")
    firsts = {left + right: rank for (left, right), rank in reversed(ranks.items())}
    return [-float(firsts.get(token, len(merges))) for token in tokens]


def _merged(text: str, ranks: dict[Pair, int]) -> tuple[str, ...]:
    """What BPE makes of a text."""
    parts = list(text)
    while joins := [(ranks[p], i) for i, p in enumerate(itertools.pairwise(parts)) if p in ranks]:
        _, i = min(joins)
        parts[i : i + 2] = [parts[i] + parts[i + 1]]
    return tuple(parts)


def _special_ids(
    tokenizer: Settings, tokens: list[str], roles: dict[str, int], ends: list[int]
) -> Settings:
    """llama.cpp can put only `bos` before a text, and only `eos` after it."""
    before, after = _tokens_around_text(tokenizer)
    ends = list(dict.fromkeys(i for i in ends or after if 0 <= i < len(tokens)))
    known, _ = recognize({token: i for i, token in enumerate(tokens)}, {})
    ends[1:] = [i for i in ends[1:] if i not in known]
    if len(ends) > len(END_KEYS):
        _refuse(f"{len(ends)} end tokens (eos_token_id), where a file can name {len(END_KEYS)}")
    if not ends:
        warn("The model names no end token, so llama.cpp will guess one.")
    roles = roles | dict(zip(["bos"], before, strict=False))
    ids = {f"{ROLES[r]}_token_id": i for r, i in roles.items() if 0 <= i < len(tokens)}
    ids |= dict(zip(END_KEYS, ends, strict=False))
    return ids | {"add_bos_token": bool(before), "add_eos_token": bool(after)}


def _tokens_around_text(tokenizer: Settings) -> tuple[list[int], list[int]]:
    """The tokens that the post-processor puts before a text, and after it."""
    ids: list[Json] = [None]
    for step in steps_of(tokenizer.get("post_processor"), "processors"):
        if step["type"] == "TemplateProcessing":
            special = {name: entry["ids"] for name, entry in step["special_tokens"].items()}
            parts = (part.get("SpecialToken") for part in step["single"])
            ids = [i for token in parts for i in (special[token["id"]] if token else ids)]
        elif step["type"] != "ByteLevel":
            _refuse(f"the post-processor {step['type']}")
    if not re.fullmatch("t?Tt?", "".join("T" if i is None else "t" for i in ids)):
        _refuse("a post-processor that adds more than one token before or after a text")
    return ids[: ids.index(None)], ids[ids.index(None) + 1 :]
