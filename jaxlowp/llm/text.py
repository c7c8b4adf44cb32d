"""Between text and tokens."""

import codecs
import contextlib
import functools
import json
import pathlib
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from jaxlowp._checks import import_extra, prefix_errors
from jaxlowp._types import Json, Settings
from jaxlowp.checkpoint.documents import read_json, read_text
from jaxlowp.checkpoint.folder import folder_of
from jaxlowp.checkpoint.gguf.special_tokens import cut_at_tokens
from jaxlowp.llm.chat import chat_prompt, default_template
from jaxlowp.llm.loading import LanguageModel

WINDOW = 512
_TOKEN_FILES = "special_tokens_map.json", "tokenizer_config.json"
_FLAGS = "single_word", "lstrip", "rstrip", "normalized", "special"
_CHARACTERS = 64  # How many characters of a file are read for each token that is wanted.


def _start_of(path: pathlib.Path, characters: int) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(characters)
    except UnicodeDecodeError as error:
        raise ValueError(f"Save it as UTF-8 text: {error}.") from None
    if "\0" in text:
        raise ValueError("It has NUL bytes, so it is binary or UTF-16. Save it as UTF-8 text.")
    return text


def _text_of(token: Json) -> Json:
    """A file gives a token as a text, or as a record that holds one."""
    return token.get("content") if isinstance(token, dict) else token


class Tokenizer:
    """A folder's tokenizer as transformers runs it, or a GGUF file's as llama.cpp does."""

    def __init__(self, model: LanguageModel) -> None:
        self.model, file = model, folder_of(model.path) / "tokenizer.json"
        if model.documents:
            file = model.path
        elif not file.is_file():
            raise FileNotFoundError(f"{file.parent} has no tokenizer.json.")
        tokenizers = import_extra("tokenizers", "text")
        self._settings = self.document("tokenizer.json") | {"truncation": None, "padding": None}
        self._gguf = model.documents.vocabulary if model.documents else None
        self._unlisted = [] if self._gguf else self._added_by_settings()
        try:
            own = tokenizers.Tokenizer.from_str(json.dumps(self._settings))
            for token in self._unlisted:
                add = own.add_special_tokens if token["special"] else own.add_tokens
                add([tokenizers.AddedToken(**token)])
            self._own = own.compile() if hasattr(own, "compile") else own  # from version 1.0
        except Exception as error:  # the library has no class for its errors
            raise ValueError(f"{file}: {error}") from error

    def document(self, name: str) -> Settings:
        """One of the model's JSON files, which is empty if there is none."""
        if self.model.documents:
            return self.model.documents().get(name, {})
        file = folder_of(self.model.path) / name
        return read_json(file) if file.is_file() else {}

    def _added_by_settings(self) -> list[Settings]:
        """The tokens that transformers adds, since only the settings list or name them."""
        older, newer = map(self.document, _TOKEN_FILES)
        tokens: list[Json] = []
        if isinstance(listed := newer.get("added_tokens_decoder"), dict):
            tokens, older = [listed[i] for i in sorted(listed, key=lambda i: (len(i), i))], {}
        tokens += self.named_tokens().values()
        for settings in (newer, older):
            for key in ("extra_special_tokens", "additional_special_tokens"):
                if isinstance(settings.get(key), list):
                    tokens += map(_text_of, settings[key])
        seen = [_text_of(token) for token in self._settings.get("added_tokens") or []]
        added: dict[str, Settings] = {}
        for token in tokens:
            if (text := _text_of(token)) and isinstance(text, str) and text not in seen:
                given = token if isinstance(token, dict) else {"special": True}
                added.setdefault(text, {"content": text} | {k: bool(given.get(k)) for k in _FLAGS})
        return list(added.values())

    def _plain(self, text: str, starts: bool = False) -> list[int]:
        return [int(i) for i in self._own.encode(text, add_special_tokens=starts).ids]

    def _id_of(self, token: str) -> int | None:
        """From version 1.0, the library looks a `normalized` token up only by its normal form."""
        if (i := self._own.token_to_id(token)) is not None:
            return i
        return ids[0] if len(ids := self._plain(token)) == 1 else None

    def encode(self, text: str, starts: bool = True) -> list[int]:
        """If the text `starts` a sequence, it gets any token that the model expects first."""
        try:
            text.encode()
        except UnicodeEncodeError as error:  # Python reads an argument's bad bytes as surrogates
            start = text[: error.start][-20:]
            raise ValueError(f"The prompt is not UTF-8 text, after {start!r}.") from None
        if gguf := self._gguf:
            parts = cut_at_tokens(text, gguf.whole, gguf.stripping)
            ids = [i for p in parts for i in (self._plain(p) if isinstance(p, str) else [p])]
            ids = gguf.before + ids + gguf.after if starts else ids
        else:
            ids = self._plain(text, starts)
        if max(ids, default=0) >= (size := self.model.config.vocabulary):
            raise ValueError(f"The tokenizer gave token {max(ids)}, but the model has {size}.")
        return ids

    def encode_chat(self, message: str) -> list[int]:
        """A user's message in the chat template, up to where the answer starts."""
        with prefix_errors(self.model.path):
            if not (template := self.chat_template()):
                raise ValueError("It has no chat template, so leave out --chat.")
            text = chat_prompt(default_template(template), message, self.named_tokens())
        ids = self.encode(text, starts=False)
        # transformers leaves the first token to the template. llama.cpp adds it if it is missing.
        before = self._gguf.before if self._gguf else []
        return ids if ids[:1] == before else before + ids

    def named_tokens(self) -> dict[str, str]:
        """Such as `eos_token`: those that a chat template can use."""
        older, newer = map(self._special_tokens, _TOKEN_FILES)
        # transformers reads the older file last, unless the newer one lists its added tokens.
        complete = "added_tokens_decoder" in self.document(_TOKEN_FILES[1])
        return older | newer if complete else newer | older

    def as_loaded(self) -> Settings:
        """The `tokenizer.json`, with the ids that the library really gave to the added tokens."""
        listed = self._settings.get("added_tokens") or []
        # The settings may name a token, as for padding, that the model has no row for.
        size = self.model.config.vocabulary
        unlisted = [t for t in self._unlisted if (self._id_of(t["content"]) or 0) < size]
        added = [token | {"id": self._id_of(token["content"])} for token in listed + unlisted]
        return self._settings | {"added_tokens": [t for t in added if t["id"] is not None]}

    def roles(self) -> dict[str, int]:
        """The ids of the tokens that its settings name, by such roles as `bos` and `eos`."""
        ids = {key: self._id_of(text) for key, text in self.named_tokens().items()}
        return {key.removesuffix("_token"): i for key, i in ids.items() if i is not None}

    def chat_template(self) -> Json:
        """From the file that transformers prefers, or None."""
        file = folder_of(self.model.path) / "chat_template.jinja"
        if not self.model.documents and file.is_file():
            return read_text(file)
        documents = map(self.document, ("tokenizer_config.json", "chat_template.json"))
        return next(filter(None, (d.get("chat_template") for d in documents)), None)

    def _special_tokens(self, name: str) -> dict[str, str]:
        """The tokens that one file names."""
        settings = self.document(name)
        entries = {key: value for key, value in settings.items() if key.endswith("_token")}
        if isinstance(extra := settings.get("extra_special_tokens"), dict):
            entries |= extra
        texts = {key: _text_of(token) for key, token in entries.items()}
        return {key: text for key, text in texts.items() if isinstance(text, str)}

    def pieces(self, prompt: list[int], ids: Iterable[int]) -> Iterator[str]:
        """Yields the text that each token adds to a prompt, holding back incomplete characters."""
        if self._gguf:
            decoder = codecs.getincrementaldecoder("utf-8")("replace")
            yield from map(decoder.decode, map(self._gguf.spelling, ids))
            return
        # A stream would take this character for an incomplete one, and print it again.
        context = self._plain("a") if self._own.decode(prompt).endswith("\ufffd") else prompt
        step = self._stream(context)
        for token in ids:
            try:
                piece = step(token) or ""
            except Exception:  # a stray byte spoiled the character before it, which is already out
                step = self._stream(self._plain("a"))
                piece = "\ufffd" + (step(token) or "")
            yield piece

    def _stream(self, context: list[int]) -> Callable[[int], str | None]:
        if hasattr(self._own, "decode_stream"):  # from version 1.0
            return self._own.decode_stream(context, skip_special_tokens=True).step
        decoders = import_extra("tokenizers", "text").decoders
        stream = decoders.DecodeStream(context, skip_special_tokens=True)
        return functools.partial(stream.step, self._own)

    def check_shared(self, other: LanguageModel, ids: list[int]) -> None:
        """Refuses a model to which these tokens mean another text. It may lack a tokenizer."""
        with contextlib.suppress(FileNotFoundError):
            theirs = Tokenizer(other)._own
            if any(theirs.id_to_token(i) != self._own.id_to_token(i) for i in set(ids)):
                raise ValueError(f"{self.model.path} and {other.path} have different tokenizers.")

    def stops(self) -> set[int]:
        """The tokens that end a text, whichever file names them."""
        found: list[Json] = []
        for settings in map(self.document, ("config.json", "generation_config.json")):
            ids = settings.get("eos_token_id")
            found += ids if isinstance(ids, list) else [ids]
        for tokens in map(self._special_tokens, _TOKEN_FILES):
            if "eos_token" in tokens and not self._gguf:
                found.append(self._id_of(tokens["eos_token"]))
        return {i for i in found if isinstance(i, int)}

    def windows(self, path: pathlib.Path, length: int, least: int, most: int) -> np.ndarray:
        """The start of a UTF-8 file, as up to `most` rows of `length` tokens."""
        start = self.encode("")[:1]
        with prefix_errors(path):
            ids = self.encode(_start_of(path, _CHARACTERS * length * most), starts=False)
            if len(ids) < least * (step := length - len(start)):
                raise ValueError(
                    f"The text is too short: it has {len(ids):,} tokens, "
                    f"and {least * step:,} are needed."
                )
        count = min(len(ids) // step, most)
        return np.array([start + ids[i * step : (i + 1) * step] for i in range(count)], np.int32)
