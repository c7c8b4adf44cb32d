"""Presents a GGUF file's vocabulary as a `tokenizer.json` that splits text as llama.cpp does."""

from collections.abc import Collection, Iterator
from types import UnionType
from typing import NamedTuple

from jaxlowp._checks import check_integer
from jaxlowp._types import Json, Settings
from jaxlowp._warnings import warn
from jaxlowp.checkpoint.documents import expect, setting
from jaxlowp.checkpoint.gguf.header import gguf_package
from jaxlowp.checkpoint.gguf.special_tokens import PHI_3, SPACE, Spelling, recognize
from jaxlowp.checkpoint.gguf.splitting import SPLITTINGS

PREFIX, TEMPLATE = "tokenizer.ggml.", "tokenizer.chat_template"
ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}  # transformers' and GGUF's
_LONGEST_PIECE = 1024  # since each way to cut it in two is tried
# Any other key but a token's id must be off. The last five do not affect the commands.
_KEYS = (
    *("model", "pre", "tokens", "token_type", "scores", "merges", "add_space_prefix"),
    *("add_bos_token", "add_eos_token"),
    *("add_sep_token", "token_type_count", "clean_spaces", "added_tokens", "eos_token_ids"),
)


class Vocabulary(NamedTuple):
    """A file's tokenizer: its JSON files, and what else it takes to match llama.cpp."""

    documents: dict[str, Settings]
    whole: dict[str, int]  # these two are for `cut_at_tokens`
    stripping: set[str]
    before: list[int]  # the tokens that go around a text
    after: list[int]
    spelling: Spelling


def read_vocabulary(metadata: Settings) -> Vocabulary:
    """Its documents are `tokenizer.json`, `tokenizer_config.json` and `generation_config.json`."""
    own = {key.removeprefix(PREFIX): x for key, x in metadata.items() if key.startswith(PREFIX)}
    if "tokens" not in own:
        raise ValueError("It holds no tokenizer.")
    model = setting({f"{PREFIX}model": None} | metadata, f"{PREFIX}model", ["gpt2", "llama"])
    for key, value in own.items():
        if value and key not in _KEYS and not key.endswith("_token_id"):
            raise ValueError(f"{PREFIX}{key:.80}={value!r:.80} is not supported.")
    types = gguf_package().TokenType
    tokens = [token or f"[EMPTY_{i}]" for i, token in enumerate(_array(own, "tokens", str))]
    kinds = _array(own, "token_type", int, [int(types.NORMAL)] * len(tokens))
    vocabulary = {token: i for i, token in enumerate(tokens)}
    if twice := [token for i, token in enumerate(tokens) if vocabulary[token] != i]:
        raise ValueError(f"The vocabulary lists {twice[0]!r:.80} twice.")
    # llama.cpp passes over an id that is out of range.
    ids = {k: check_integer(PREFIX + k, i, 0) for k, i in own.items() if k.endswith("_token_id")}
    ids = {key: i for key, i in ids.items() if i < len(tokens)}
    if model == "llama":
        defaults = ["unknown_token_id", "bos_token_id", "eos_token_id"][: len(tokens)]
        ids = {key: i for i, key in enumerate(defaults)} | ids
        own = {"add_bos_token": True} | own
        tokenizer = _sentencepiece(own, vocabulary)
    else:
        if "pre" not in own:
            warn(f"The file lacks {PREFIX}pre, so text may be split badly.")
        splitting = SPLITTINGS[setting(metadata, f"{PREFIX}pre", ["default", *SPLITTINGS])]
        own = {"add_bos_token": splitting.adds_bos} | own
        tokenizer = _byte_level(own, vocabulary, splitting.patterns, splitting.ignore_merges)

    roles = {r: tokens[ids[k]] for r, name in ROLES.items() if (k := f"{name}_token_id") in ids}
    ends, overrides = recognize(vocabulary, ids)
    kinds = [overrides.get(i, kind) for i, kind in enumerate(kinds)]
    unsplit = types.CONTROL, types.UNKNOWN, types.USER_DEFINED
    whole = {tokens[i]: i for i, kind in enumerate(kinds) if kind in unsplit}
    is_phi_3 = PHI_3.search(str(metadata.get("general.name", "")))
    stripping = whole.keys() - {"<unk>", "<s>", "<|endoftext|>"} if is_phi_3 else set()
    flags = dict.fromkeys(["single_word", "lstrip", "normalized"], False)
    added = [
        {"id": i, "content": token, **flags, "rstrip": token in stripping}
        | {"special": kinds[i] != types.USER_DEFINED}
        for token, i in whole.items()
    ]
    tokenizer |= {"version": "1.0", "added_tokens": added}
    tokenizer["post_processor"] = _post_processor(own, roles, vocabulary)
    settings = {f"{role}_token": token for role, token in roles.items()}
    settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    if TEMPLATE in metadata:
        settings["chat_template"] = metadata[TEMPLATE]
    documents = {
        "tokenizer.json": tokenizer,
        "tokenizer_config.json": settings,
        "generation_config.json": {"eos_token_id": ends},
    }
    before, after = (
        [ids[f"{r}_token_id"]] if own.get(f"add_{r}_token") else [] for r in ("bos", "eos")
    )
    spelling = Spelling(tokens, kinds, model == "gpt2")
    return Vocabulary(documents, whole, stripping, before, after, spelling)


def _array(own: Settings, key: str, kind: type | UnionType, default: list | None = None) -> list:
    """Reads a list from the metadata. Given a `default`, it must be as long as that."""
    if values := expect(own.get(key, default), list, PREFIX + key):
        expect(values[0], kind, f"An entry of {PREFIX}{key}")
    if default and len(values) != len(default):
        raise ValueError(f"{PREFIX}{key} has {len(values)} entries for {len(default)} tokens.")
    return values


def _byte_level(
    own: Settings, vocabulary: dict[str, int], patterns: tuple[str, ...], ignore_merges: bool
) -> Settings:
    pairs = (merge.split(" ", 1) for merge in _array(own, "merges", str, []))
    merges = [pair for pair in pairs if len(pair) == 2 and all(p in vocabulary for p in pair)]
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    level["use_regex"] = False
    steps = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in patterns
    ]
    model = {"type": "BPE", "vocab": vocabulary, "merges": merges, "ignore_merges": ignore_merges}
    splitter = {"type": "Sequence", "pretokenizers": [*steps, level]}
    return {"normalizer": None, "pre_tokenizer": splitter, "model": model, "decoder": level}


def halves(token: str, vocabulary: Collection[str]) -> Iterator[tuple[str, str]]:
    """The pairs of tokens that make up this one."""
    if len(token) > _LONGEST_PIECE:
        raise ValueError(f"A token exceeds the limit of {_LONGEST_PIECE:,} characters.")
    for cut in range(1, len(token)):
        if token[:cut] in vocabulary and token[cut:] in vocabulary:
            yield token[:cut], token[cut:]


def _sentencepiece(own: Settings, vocabulary: dict[str, int]) -> Settings:
    """llama.cpp joins any two neighbours that make a token, the one of the highest score first."""
    scores = _array(own, "scores", int | float, [0.0] * len(vocabulary))
    merges = [list(pair) for token in vocabulary for pair in halves(token, vocabulary)]
    # Llama's runs of spaces all have one score. The leftmost pair then wins, and keeps growing.
    merges.sort(key=lambda pair: (-scores[vocabulary["".join(pair)]], -len(pair[0])))
    model = {"type": "BPE", "vocab": vocabulary, "merges": merges, "byte_fallback": True}
    before: list[Json] = [{"type": "Replace", "pattern": {"String": " "}, "content": SPACE}]
    after: list[Json] = [{"type": "Replace", "pattern": {"String": SPACE}, "content": " "}]
    after += [{"type": "ByteFallback"}, {"type": "Fuse"}]
    if own.get("add_space_prefix", True):
        before.insert(0, {"type": "Prepend", "prepend": SPACE})
        after.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {
        "normalizer": {"type": "Sequence", "normalizers": before},
        "pre_tokenizer": None,
        "model": model,
        "decoder": {"type": "Sequence", "decoders": after},
    }


def _post_processor(own: Settings, roles: dict[str, str], vocabulary: dict[str, int]) -> Json:
    added = {role: roles.get(role) for role in ("bos", "eos") if own.get(f"add_{role}_token")}
    if missing := [role for role, token in added.items() if token is None]:
        raise ValueError(f"It sets add_{missing[0]}_token, but has no {missing[0]}_token_id.")

    def sequence(name: str) -> list[Json]:
        special = {role: [{"SpecialToken": {"id": t, "type_id": 0}}] for role, t in added.items()}
        text = {"Sequence": {"id": name, "type_id": 0}}
        return [*special.get("bos", []), text, *special.get("eos", [])]

    tokens = {t: {"id": t, "ids": [vocabulary[t]], "tokens": [t]} for t in added.values() if t}
    templates = {"single": sequence("A"), "pair": sequence("A") + sequence("B")}
    return {"type": "TemplateProcessing", **templates, "special_tokens": tokens} if added else None
