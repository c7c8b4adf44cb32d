"""Between text and tokens."""

import contextlib
import json
import pathlib
from collections.abc import Iterable, Iterator

import numpy as np

from jaxlowp._checks import blame, extra
from jaxlowp._types import Json
from jaxlowp.checkpoint.documents import read_json
from jaxlowp.checkpoint.folder import folder_of
from jaxlowp.models.loading import LanguageModel

WINDOW = 512
_CHARACTERS = 64  # that are read of a file, for each token that is wanted


class Tokenizer:
    """The `tokenizer.json` beside a model."""

    def __init__(self, model: LanguageModel) -> None:
        self.model, file = model, folder_of(model.path) / "tokenizer.json"
        if not file.is_file():
            raise FileNotFoundError(f"{file.parent} has no tokenizer.json.")
        tokenizers = extra("tokenizers", "text")
        settings = read_json(file) | {"truncation": None, "padding": None}
        try:
            own = tokenizers.Tokenizer.from_str(json.dumps(settings))
            self._own = own.compile() if hasattr(own, "compile") else own  # from version 1.0
        except Exception as error:  # the library has no class for its errors
            raise ValueError(f"{file}: {error}") from error

    def encode(self, text: str, starts: bool = True) -> list[int]:
        """If the text `starts` a sequence, it gets any token that the model expects first."""
        ids = [int(i) for i in self._own.encode(text, add_special_tokens=starts).ids]
        if max(ids, default=0) >= (size := self.model.config.vocabulary):
            raise ValueError(f"The tokenizer gave token {max(ids)}, but the model has {size}.")
        return ids

    def pieces(self, prompt: list[int], ids: Iterable[int]) -> Iterator[str]:
        """The text that tokens add to a prompt, as soon as its characters are whole."""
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
        """The tokens that end a text."""
        found: list[Json] = []
        for name in ("config.json", "generation_config.json"):
            with contextlib.suppress(FileNotFoundError):
                ids = read_json(folder_of(self.model.path) / name).get("eos_token_id")
                found += ids if isinstance(ids, list) else [ids]
        return {i for i in found if isinstance(i, int)}

    def windows(self, path: pathlib.Path, length: int, least: int, most: int) -> np.ndarray:
        """The start of a UTF-8 file, as up to `most` rows of `length` tokens."""
        start = self.encode("")[:1]
        with blame(path), path.open(encoding="utf-8-sig") as file:
            ids = self.encode(file.read(_CHARACTERS * length * most), starts=False)
            if len(ids) < least * (step := length - len(start)):
                raise ValueError(
                    f"The text is too short: it has {len(ids):,} tokens, "
                    f"and {least * step:,} are needed."
                )
        count = min(len(ids) // step, most)
        return np.array([start + ids[i * step : (i + 1) * step] for i in range(count)], np.int32)
