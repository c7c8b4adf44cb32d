"""Declares in a compressed-tensors config exactly the modules that were quantized."""

import collections
import itertools
import json
import math
import re
from collections.abc import Iterator, Mapping

from jaxlowp._types import Settings
from jaxlowp._warnings import warn
from jaxlowp.checkpoint import architectures as known
from jaxlowp.checkpoint.layouts.compressed_tensors_writer import LEAST_FAST_GROUP
from jaxlowp.quant.siblings import fused_groups

Numbers = tuple[str, ...]
_ANY_LAYER = r"re:.*\.\d+(\.|$)"
# Past this much matching, a mixture also lists exact names. Readers try each pattern on each
# module, which takes quadratic time.
_MOST_MATCHING = 5_000_000


def quantization_config(
    groups: dict[str, list[str]], plain: dict[str, int], model: Mapping
) -> Settings:
    """Builds the config.

    `groups` maps each group's JSON to its modules, and `plain` maps each other module to the rank
    of its weight.
    """
    kind, matrices = str(model.get("model_type")), [m for m, rank in plain.items() if rank == 2]
    _warn_of_vllm(groups, matrices)
    aliases = _expert_aliases([*matrices, *itertools.chain(*groups.values())])

    def with_aliases(modules: list[str]) -> list[str]:
        return modules + [alias for module in modules for alias in aliases.get(module, [])]

    groups, matrices = {g: with_aliases(ms) for g, ms in groups.items()}, with_aliases(matrices)
    quantized = [module for modules in groups.values() for module in modules]
    names = _Names([*quantized, *with_aliases(list(plain))], kind)
    listed = [json.loads(g) | {"targets": names.targets(modules)} for g, modules in groups.items()]
    characters = sum(len(target) for group in listed for target in group["targets"])
    if len(listed) > 1 and characters * len(quantized) > _MOST_MATCHING:
        for group, modules in zip(listed, groups.values(), strict=True):
            group["targets"] = list(dict.fromkeys(modules + group["targets"]))
    if kind in known.RENAMED:
        # The reader's names are unknown. If exactly the modules inside layers are quantized, one
        # pattern matches them under any name.
        is_just_layers = all(map(_in_layer, quantized)) and not any(map(_in_layer, matrices))
        if len(listed) == 1 and is_just_layers:
            listed[0]["targets"].append(_ANY_LAYER)
        else:
            _warn(f"renames the layers of {kind}, and may not find those that were quantized")
    _warn_of_failures(groups, matrices, kind)
    if model.get("tie_word_embeddings") and any(re.search(known.TIED, m) for m in quantized):
        _warn("cannot tie a head to a quantized embedding")
    formats = {group["format"] for group in listed}
    return {
        "quant_method": "compressed-tensors",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": {f"group_{i}": group for i, group in enumerate(listed)},
        # vLLM wants each linear layer to be mentioned, and a tied head has no tensor.
        "ignore": sorted({"lm_head", *matrices} - set(quantized)),
    }


def _expert_aliases(modules: list[str]) -> dict[str, list[str]]:
    """The other names under which vLLM looks for each expert's module."""
    experts: dict[str, list[str]] = {}
    for module in modules:
        if found := re.search(known.EXPERTS, module):
            experts.setdefault(module[: found.end()], []).append(module[found.end() :])
    aliases: dict[str, list[str]] = {}
    for expert, parts in experts.items():
        for name, spellings in known.EXPERT_NAMES.items():
            own = [part for part in spellings if part in parts]
            if own and name not in parts:
                aliases.setdefault(expert + own[0], []).append(expert + name)
    return aliases


def _warn_of_vllm(groups: dict[str, list[str]], matrices: list[str]) -> None:
    group_of = dict.fromkeys(matrices, "")
    group_of |= {module: group for group, modules in groups.items() for module in modules}
    stacks: dict[str, list[str]] = {}
    for module in group_of:
        if found := re.search(known.EXPERTS, module):
            stacks.setdefault(module[: found.start()], []).append(module)
    sets = [*fused_groups(group_of), *stacks.values()]
    if mixed := [modules for modules in sets if len({group_of[m] for m in modules}) > 1]:
        first = mixed[0][0]
        others = [module for module in mixed[0] if group_of[module] != group_of[first]]
        warn(
            f"{first} is not stored as {' and '.join(others[:2])}, but engines such as vLLM fuse "
            f"them, and cannot load them in different schemes or partly kept ({len(mixed)} such "
            "sets in all). Give them one scheme, or keep them all."
        )
    for text, modules in groups.items():
        size = (args := json.loads(text)["weights"]).get("group_size", LEAST_FAST_GROUP)
        if args["type"] == "int" and size < LEAST_FAST_GROUP:
            warn(
                f"vLLM's Marlin kernel refuses groups of {size}, which {modules[0]} has "
                f"({len(modules)} such weights in all). For that reader, keep them, or use int8."
            )


def _in_layer(module: str) -> bool:
    return bool(re.search(known.LAYER, f"{module}."))


def _warn(failure: str) -> None:
    warn(f"transformers 5.27 {failure}.")


def _warn_of_failures(groups: dict[str, list[str]], matrices: list[str], kind: str) -> None:
    if kind in known.REGROUPED:
        _warn(f"regroups the matrices of {kind}, and cannot load them quantized")
    if kind in known.NOT_LINEAR:
        _warn(f"cannot load {kind}'s {known.NOT_LINEAR[kind]} layers quantized")
    for text, modules in groups.items():
        args = (group := json.loads(text))["weights"]
        traits = group["format"], args["strategy"], None if args["symmetric"] else "zero points"
        failures = [known.FAILING_EXPERTS[t] for t in traits if t in known.FAILING_EXPERTS]
        if failures and any(re.search(known.EXPERTS, module) for module in modules):
            _warn(f"{failures[0]}. For that reader, use mxfp4, fp8, int8 or int4")
    if any("pack-quantized" in json.loads(text)["format"] for text in groups):
        if kind in known.NEEDS_WEIGHTS:
            _warn(f"cannot load {kind} with packed weights. For that reader, use fp8 or mxfp8")
        if any(re.search(known.EXPERTS, module) for module in matrices):
            _warn("cannot load float experts beside packed weights. For that reader, use fp8")


class _Names:
    """Patterns for some of a model's modules. They match under any wrappers, and match no other."""

    def __init__(self, modules: list[str], kind: str) -> None:
        own = [kind.replace("-", "_")] if re.fullmatch(r"[a-z][\w-]*", kind) else []
        wrappers = "|".join(dict.fromkeys([*known.WRAPPERS, *own]))
        self.prefix = rf"(({wrappers})\.)*"
        self.parts = {module: self._split(module) for module in modules}
        self.counts = collections.Counter(self.parts.values())
        self.families: dict[tuple, list[Numbers]] = {}
        for family, numbers in self.counts:
            self.families.setdefault(family, []).append(numbers)

    def _split(self, module: str) -> tuple[tuple, Numbers]:
        """The name without its wrappers and with None for each number, and those numbers."""
        parts = re.sub(f"^{self.prefix}", "", module).split(".")
        family = tuple(None if part.isdecimal() else part for part in parts)
        return family, tuple(filter(str.isdecimal, parts))

    def targets(self, modules: list[str]) -> list[str]:
        exact, chosen = [], dict[tuple, list[Numbers]]()
        for module in modules:
            family, numbers = self.parts[module]
            if self.counts[family, numbers] > 1:  # only the wrappers tell them apart
                exact.append(module)
            else:
                chosen.setdefault(family, []).append(numbers)
        return exact + [
            self._pattern(family, choices)
            for family, numbers in chosen.items()
            for choices in _number_patterns(numbers, self.families[family])
        ]

    def _pattern(self, family: tuple, choices: list[str]) -> str:
        numbers = iter(choices)
        parts = [next(numbers) if part is None else re.escape(part) for part in family]
        # The wrapper is optional only if the name stays unique without it.
        bare = tuple(part for part in family if part != known.VISION_WRAPPER)
        droppable = known.VISION_WRAPPER if bare not in self.families else None
        inner = [rf"({part}\.)?" if part == droppable else rf"{part}\." for part in parts[:-1]]
        return f"re:{self.prefix}{''.join(inner)}{parts[-1]}$"


def _number_patterns(chosen: list[Numbers], existing: list[Numbers]) -> Iterator[list[str]]:
    """Yields patterns, with one entry for each number in a name, that cover exactly `chosen`."""
    places = [list(dict.fromkeys(column)) for column in zip(*chosen, strict=True)]
    if len(chosen) == len(existing):
        yield [r"\d+"] * len(places)
    elif len(chosen) == math.prod(map(len, places)):
        yield [f"({'|'.join(values)})" for values in places]
    else:
        first = next(i for i, values in enumerate(places) if len(values) > 1)
        parts: dict[str, list[Numbers]] = {}
        for numbers in chosen:
            parts.setdefault(numbers[first], []).append(numbers)
        for part in parts.values():
            yield from _number_patterns(part, existing)
