"""Between text and tokens."""

import contextlib
import json
import pathlib
from collections.abc import Iterable, Iterator

import numpy as np

from jaxlowp._checks import import_extra, prefix_errors
from jaxlowp._types import Json, Settings
from jaxlowp.checkpoint.documents import read_json, read_text
from jaxlowp.checkpoint.folder import folder_of
from jaxlowp.models.chat import chat_prompt, default_template
from jaxlowp.models.loading import LanguageModel

WINDOW = 512
_TOKEN_FILES = "special_tokens_map.json", "tokenizer_config.json"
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


class Tokenizer:
    """The `tokenizer.json` beside a model, with the settings and the chat template beside it."""

    def __init__(self, model: LanguageModel) -> None:
        self.model, file = model, folder_of(model.path) / "tokenizer.json"
        if model.documents:
            file = model.path
        elif not file.is_file():
            raise FileNotFoundError(f"{file.parent} has no tokenizer.json.")
        tokenizers = import_extra("tokenizers", "text")
        self._settings = self._document("tokenizer.json") | {"truncation": None, "padding": None}
        try:
            own = tokenizers.Tokenizer.from_str(json.dumps(self._settings))
            self._own = own.compile() if hasattr(own, "compile") else own  # from version 1.0
        except Exception as error:  # the library has no class for its errors
            raise ValueError(f"{file}: {error}") from error

    def _document(self, name: str) -> Settings:
        """One of the model's JSON files, which is empty if there is none."""
        if self.model.documents:
            return self.model.documents().get(name, {})
        file = folder_of(self.model.path) / name
        return read_json(file) if file.is_file() else {}

    def encode(self, text: str, starts: bool = True) -> list[int]:
        """If the text `starts` a sequence, it gets any token that the model expects first."""
        ids = [int(i) for i in self._own.encode(text, add_special_tokens=starts).ids]
        if max(ids, default=0) >= (size := self.model.config.vocabulary):
            raise ValueError(f"The tokenizer gave token {max(ids)}, but the model has {size}.")
        return ids

    def encode_chat(self, message: str) -> list[int]:
        """A user's message in the chat template, which writes any first token itself."""
        with prefix_errors(self.model.path):
            if not (template := self.chat_template()):
                raise ValueError("It has no chat template, so leave out --chat.")
            text = chat_prompt(default_template(template), message, self._named_tokens())
        return self.encode(text, starts=False)

    def _named_tokens(self) -> dict[str, str]:
        older, newer = map(self._special_tokens, _TOKEN_FILES)
        # transformers reads the older file last, unless the newer one lists its added tokens.
        complete = "added_tokens_decoder" in self._document(_TOKEN_FILES[1])
        return older | newer if complete else newer | older

    def as_loaded(self) -> Settings:
        """The `tokenizer.json`, with the ids that the library really gave to the added tokens."""
        listed = self._settings.get("added_tokens") or []
        added = [token | {"id": self._own.token_to_id(token["content"])} for token in listed]
        return self._settings | {"added_tokens": [t for t in added if t["id"] is not None]}

    def roles(self) -> dict[str, int]:
        """The ids of the tokens that its settings name, by such roles as `bos` and `eos`."""
        ids = {key: self._own.token_to_id(text) for key, text in self._named_tokens().items()}
        return {key.removesuffix("_token"): i for key, i in ids.items() if i is not None}

    def chat_template(self) -> Json:
        """From the file that transformers prefers, or None."""
        file = folder_of(self.model.path) / "chat_template.jinja"
        if not self.model.documents and file.is_file():
            return read_text(file)
        documents = map(self._document, ("tokenizer_config.json", "chat_template.json"))
        return next(filter(None, (d.get("chat_template") for d in documents)), None)

    def _special_tokens(self, name: str) -> dict[str, str]:
        """Such as `eos_token`. A file gives each as a text, or as a record that holds one."""
        entries = {k: v for k, v in self._document(name).items() if k.endswith("_token")}
        texts = {k: v.get("content") if isinstance(v, dict) else v for k, v in entries.items()}
        return {key: text for key, text in texts.items() if isinstance(text, str)}

    def pieces(self, prompt: list[int], ids: Iterable[int]) -> Iterator[str]:
        """Yields the text that each token adds to a prompt, holding back incomplete characters."""
        seen, shown = list(prompt), len(self._own.decode(prompt))
        for token in ids:
            seen.append(token)
            text = self._own.decode(seen).rstrip("\ufffd")
            yield text[shown:]
            shown = max(shown, len(text))

    def check_shared(self, other: LanguageModel, ids: list[int]) -> None:
        """Refuses a model to which these tokens mean another text. It may lack a tokenizer."""
        with contextlib.suppress(FileNotFoundError):
            if Tokenizer(other)._own.decode(ids) != self._own.decode(ids):
                raise ValueError(f"{self.model.path} and {other.path} have different tokenizers.")

    def stops(self) -> set[int]:
        """The tokens that end a text, whichever file names them."""
        found: list[Json] = []
        for settings in map(self._document, ("config.json", "generation_config.json")):
            ids = settings.get("eos_token_id")
            found += ids if isinstance(ids, list) else [ids]
        for tokens in map(self._special_tokens, _TOKEN_FILES):
            if "eos_token" in tokens:
                found.append(self._own.token_to_id(tokens["eos_token"]))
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
