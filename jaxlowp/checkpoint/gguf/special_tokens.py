"""What llama.cpp makes of a vocabulary: the tokens that end a text, stay whole, or are hidden."""

import dataclasses
import itertools
import re
from collections.abc import Collection, Iterator, Mapping

from jaxlowp.checkpoint.gguf.header import gguf_package

SPACE = "▁"
END_KEYS = "eos_token_id", "eot_token_id", "eom_token_id"
PHI_3 = re.compile("(phi)-?(3)", re.IGNORECASE)  # in `general.name`, it changes how text is split
_ENDS = (
    "<|endoftext|> <|end_of_text|> <|im_end|> <|eot_id|> <|eom_id|> <|end|> <end_of_turn> </s> "
    "<|return|> <|call|> <|calls|> <|flush|> <EOT> _<EOT> [EOT] [EOS] <eos> <turn|> "
    "<end_of_utterance> <|tool_response> <｜end▁of▁sentence｜>"
)
# Where a file names no token for a role in filling in the middle, one of these takes it.
_FILL_IN = {
    "pre": "<|fim_prefix|> <fim-prefix> <fim_prefix> <｜fim▁begin｜> <PRE> ▁<PRE> <|code_prefix|> "
    "<|prefix|>",
    "suf": "<|fim_suffix|> <fim-suffix> <fim_suffix> <｜fim▁hole｜> <SUF> ▁<SUF> <|code_suffix|> "
    "<|suffix|>",
    "mid": "<|fim_middle|> <fim-middle> <fim_middle> <｜fim▁end｜> <MID> ▁<MID> <|code_middle|> "
    "<|middle|>",
    "pad": "<|fim_pad|> <fim-pad> <fim_pad> <PAD> [PAD]",
    "rep": "<|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame>",
    "sep": "<|file_sep|>",
}
_OLDER_KEYS = {"pre": "prefix_token_id", "suf": "suffix_token_id", "mid": "middle_token_id"}
_ALWAYS_SHOWN = "<|channel|>", "<|message|>", "<|start|>", "<|constrain|>"
# Byte-level BPE spells a printable byte as itself, and numbers the others from 256.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): bytes([byte]) for byte in _PRINTABLE}
_BYTE_OF |= {chr(i): bytes([b]) for i, b in enumerate(sorted({*range(256)} - {*_PRINTABLE}), 256)}


def recognize(vocabulary: Mapping[str, int], ids: Mapping[str, int]) -> tuple[list[int], dict]:
    """The end tokens, and the types that override the file's. `ids` are the file's, by key."""
    types = gguf_package().TokenType
    control = [vocabulary[token] for token in _ENDS.split() if token in vocabulary]
    ends = [*(ids[key] for key in END_KEYS if key in ids), *control]
    for role, tokens in _FILL_IN.items():
        found = [ids[k] for k in (f"fim_{role}_token_id", _OLDER_KEYS.get(role, "")) if k in ids]
        if not found:
            found = [vocabulary[token] for token in tokens.split() if token in vocabulary][:1]
            control += found
        if role not in _OLDER_KEYS:
            ends += found
    # Where a model has other ends for its tool calls, these two are part of its text.
    demoted, has = {}, lambda *tokens: any(token in vocabulary for token in tokens)
    if has("<|call|>", "<|calls|>") and has("<|return|>", "<|flush|>"):
        demoted["<|end|>"] = types.USER_DEFINED
    if has("<|tool_response>"):
        demoted["</s>"] = types.NORMAL
    by_text = dict.fromkeys(_ALWAYS_SHOWN, types.USER_DEFINED) | demoted
    kinds = dict.fromkeys(control, types.CONTROL)
    kinds |= {vocabulary[token]: kind for token, kind in by_text.items() if token in vocabulary}
    dropped = {vocabulary.get(token) for token in demoted}
    return [i for i in dict.fromkeys(ends) if i not in dropped], kinds


def cut_at_tokens(
    text: str, whole: Mapping[str, int], stripping: Collection[str]
) -> list[str | int]:
    """The ids of the `whole` tokens in a text, and the texts between them.

    Of two that overlap, llama.cpp takes the longer, where tokenizers takes the first. The tokens in
    `stripping` swallow the whitespace after them.
    """

    def cut(part: str | int, token: str) -> Iterator[str | int]:
        if isinstance(part, int):
            yield part
            return
        pattern = re.escape(token) + (r"\s*" if token in stripping else "")
        first, *others = re.split(pattern, part, flags=re.A)
        yield first
        for other in others:
            yield from (whole[token], other)

    parts: list[str | int] = [text]
    for token in sorted((t for t in whole if t in text), key=lambda t: -len(t.encode())):
        parts = list(itertools.chain.from_iterable(cut(part, token) for part in parts))
    return [part for part in parts if part != ""]


@dataclasses.dataclass(frozen=True)
class Spelling:
    """How llama.cpp prints each token."""

    tokens: list[str]
    kinds: list[int]
    is_byte_level: bool

    def __call__(self, i: int) -> bytes:
        if i >= len(self.tokens):  # the embedding may have more rows
            return b""
        types, token, kind = gguf_package().TokenType, self.tokens[i], self.kinds[i]
        if kind == types.BYTE:
            return bytes.fromhex(token[3:5])
        if kind == types.NORMAL and self.is_byte_level:
            return b"".join(_BYTE_OF.get(letter, letter.encode()) for letter in token)
        if kind == types.NORMAL:
            return token.replace(SPACE, " ").encode()
        return token.encode() if kind == types.USER_DEFINED else b""
