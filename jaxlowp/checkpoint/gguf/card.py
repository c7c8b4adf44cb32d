"""A model's name, licence, origin and sampling defaults, as llama.cpp's converter writes them."""

import dataclasses
import math
import pathlib
import re

from jaxlowp._types import Json, Settings
from jaxlowp._warnings import warn
from jaxlowp.checkpoint.gguf.header import gguf_package
from jaxlowp.checkpoint.gguf.special_tokens import PHI_3


def card_metadata(folder: pathlib.Path, config: Settings, generation: Settings) -> Settings:
    """The keys under `general`, from `README.md`, the two configs and the folder's name."""
    gguf, path = gguf_package(), folder.resolve()
    # In the Hub's cache, a folder is named by its commit.
    cached = re.search(r"/models--.+?--([^/]+)/snapshots/", path.as_posix())
    name = pathlib.Path(cached[1] if cached else path.name)
    try:
        card = gguf.Metadata.load_model_card(folder)
        found = gguf.Metadata.apply_metadata_heuristic(gguf.Metadata(), card, config, name)
    except Exception as error:  # a card is free-form YAML, and any part may have any type
        cause = " ".join(str(error).split())
        warn(f"The model card is unreadable, and is left out: {cause}")
        found = gguf.Metadata.apply_metadata_heuristic(gguf.Metadata(), model_path=name)
    # llama.cpp would split text otherwise, or refuse the file, if it saw these in the name.
    title = PHI_3.sub(r"\1 \2", str(found.name or name))
    found.name = re.sub("(?i)(modern)-(bert)", r"\1 \2", title)
    generation = generation | {"temp": generation.get("temperature")}
    for field in dataclasses.fields(found):
        if field.name.startswith("sampling_"):
            setattr(found, field.name, generation.get(field.name.removeprefix("sampling_")))
    found.set_gguf_meta_model(writer := gguf.GGUFWriter(None, ""))
    entries = {key: _typed(x.value, x.type.name) for key, x in writer.kv_data[0].items()}
    return {key: value for key, value in entries.items() if value is not None}


def _typed(value: Json, kind: str) -> Json:
    """The value in the GGUF type that its key has, or None if it has no such form."""
    if kind == "STRING":
        return str(value).encode(errors="replace").decode()
    if kind == "ARRAY":
        return [_typed(entry, "STRING") for entry in value]
    if type(value) not in (int, float) or not abs(value) < 2**31:
        return None
    return float(value) if kind == "FLOAT32" else math.trunc(value)
