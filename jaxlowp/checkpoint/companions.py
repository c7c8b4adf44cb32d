"""The files that go with a model's weights: its tokenizer, templates, code and licence."""

import contextlib
import fnmatch
import os
import pathlib
import re
from collections.abc import Iterable

from jaxlowp.checkpoint.folder import INDEX, SETTINGS, shards_of

_WEIGHTS = (
    *("*.safetensors", "*.index.json", "*.index.*.json", "*.bin", "*.pt", "*.pth", "*.ckpt*"),
    *("*.h5", "*.msgpack", "*.onnx*", "*.gguf", "*.ggml", "*.ot", "*.tflite", "*.mlmodel"),
    *("*.nemo", "*.pdparams", "*.keras", "*.pb", "*.tar", "*.tar.gz", "*.zip"),
)
_PART = r"\d+_\w+"  # a further layer of a sentence-transformers model, in a folder of its own
# What readers pick up by name. Other files in a folder may be the user's own.
_IN_USE = (
    *("tokenizer*", "*_tokenizer*", "vocab*", "*_vocab.json", "merges.txt", "bpe.codes"),
    *("special_tokens_map.json", "added_tokens.json", "normalizer.json", "tekken.json"),
    *("*.model", "*.spm", "*.tiktoken", "chat_template*", "generation_config.json"),
    *("*processor_config.json", "adapter_config.json", "modules.json", "sentence_*_config.json"),
    *("config_sentence_transformers.json", "modeling_*.py", "configuration_*.py"),
    *("tokenization_*.py", "*processing_*.py", "additional_chat_templates/*", "custom_generate/*"),
    *SETTINGS,
)


def _fits(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def companions(names: Iterable[str]) -> list[str]:
    """Filters a folder's relative paths, dropping dotfiles, weights and other models' folders."""
    split = [name.split("/") for name in names if not re.search(r"(^|/)(\.|__pycache__)", name)]
    models = {parts[0] for parts in split if _fits(parts[-1], _WEIGHTS)}
    return [
        "/".join(parts)
        for parts in split
        if parts[0] not in models or (len(parts) > 1 and re.fullmatch(_PART, parts[0]))
    ]


def files_in(folder: pathlib.Path) -> list[str]:
    names = []
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        names += [pathlib.Path(parent, name).relative_to(folder).as_posix() for name in files]
    return sorted(names)


def old_weights(folder: pathlib.Path) -> list[pathlib.Path]:
    """The files that hold an earlier checkpoint's tensors, or say how they were quantized."""
    ours = r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|(hf_quant|quantize)_config\.json"
    names = {path.name for path in folder.iterdir() if re.fullmatch(ours, path.name)}
    with contextlib.suppress(OSError, ValueError):  # a damaged index is replaced too
        names |= {name for name in shards_of(folder / INDEX) if name.endswith(".safetensors")}
    return [folder / name for name in names]


def old_model(folder: pathlib.Path) -> list[pathlib.Path]:
    """`old_weights`, and the companions that a reader would take for the new model's."""
    used = [
        name
        for name in companions(files_in(folder))
        if re.match(f"{_PART}/(config.json|model.safetensors|pytorch_model.bin)$", name)
        or _fits(name, [p for p in _IN_USE if p.count("/") == name.count("/")])
    ]
    return old_weights(folder) + [folder / name for name in used]
