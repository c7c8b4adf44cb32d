"""Restates a `tokenizer.json` of version 2.0, which tokenizers 1.0 writes, in the older terms."""

from jaxlowp._types import Json, Settings


def steps_of(part: Json, key: str) -> list[Settings]:
    """A normalizer, pre-tokenizer or post-processor as a flat list. `key` holds a sequence's."""
    if part and part["type"] == "Sequence":
        return [step for inner in part[key] for step in steps_of(inner, key)]
    return [part] if part else []


def as_version_1(tokenizer: Settings) -> Settings:
    """Converts to version 1.0. Steps with no equivalent stay pre-tokenizers, and are refused."""
    splitters = list(map(_splitter, steps_of(tokenizer.get("pre_tokenizer"), "pretokenizers")))
    if step := tokenizer.get("piece_normalizer"):
        if step["type"] == "Metaspace" and step.get("whitespace_match") in (None, "only_space"):
            step = step | {"prepend_scheme": step.get("prepend", "always"), "split": False}
        splitters.insert(0, {"replacement": "▁"} | step)
    if tokenizer["model"].get("byte_level"):
        splitters.append({"type": "ByteLevel", "use_regex": False})
    processors = list(map(_processor, steps_of(tokenizer.get("post_processor"), "processors")))
    return tokenizer | {
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": splitters},
        "post_processor": {"type": "Sequence", "processors": processors},
    }


def _splitter(step: Settings) -> Settings:
    if step["type"] != "Split":
        return step
    if isinstance(regex := step["pattern"].get("Regex"), dict):
        step = step | {"pattern": {"Regex": regex["pattern"]}}
    return {"behavior": "Isolated", "invert": False} | step


def _processor(step: Settings) -> Settings:
    if step["type"] != "TemplateProcessing" or "special_tokens" in step:
        return step
    parts = dict(enumerate(step["single"]))
    single = [{"SpecialToken": {"id": i}} if "ids" in part else {} for i, part in parts.items()]
    special = {i: part for i, part in parts.items() if "ids" in part}
    return step | {"single": single, "special_tokens": special}
