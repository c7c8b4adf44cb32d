"""Turns the options of `quantize` into a scheme for each weight, for either kind of output."""

import math
import re
from collections.abc import Sequence

from jaxlowp._checks import prefix_errors
from jaxlowp._warnings import warn
from jaxlowp.checkpoint import folder_plan as folders
from jaxlowp.checkpoint.architectures import LAYER
from jaxlowp.checkpoint.gguf import plan as files
from jaxlowp.checkpoint.gguf.blocks import kind_of
from jaxlowp.checkpoint.gguf.header import gguf_package
from jaxlowp.checkpoint.layouts.compressed_tensors_writer import layout_of
from jaxlowp.checkpoint.pretrained import Checkpoint
from jaxlowp.checkpoint.reading import Stored
from jaxlowp.llm import llama, mixing
from jaxlowp.llm.loading import LanguageModel
from jaxlowp.quant.scheme import Scheme, get_scheme

FLOAT = "float"
_GGUF_MIXTURE, _FOLDER_MIXTURE = ("iq4_nl", "q5_0", "q8_0"), ("int4", "int8")

Schemes = dict[str, Scheme]


def named_schemes(
    scheme: str | None, bits: float | None, embedding: str | None, is_gguf: bool
) -> tuple[list[Scheme], Scheme | None]:
    """Parses the schemes for the layers, and that for the embedding and head. None is float."""
    if is_gguf:
        gguf_package()  # which says what to install, before anything is downloaded
    names = [] if scheme is None else scheme.split(",")
    if bits is None and len(names) != 1:
        raise ValueError("Give one --scheme, or --bits to mix several.")
    if bits is not None and not 0 < bits < math.inf:
        raise ValueError(f"--bits must be a positive number, not {bits}.")
    if FLOAT in names and (bits is not None or not is_gguf):
        raise ValueError("--scheme float is only for writing a whole model as GGUF.")
    choices = [get_scheme(name) for name in names if name != FLOAT]
    if bits is not None and len(choices) < 2:
        least = choices[0].element.bits if choices else 0
        usual = map(get_scheme, _GGUF_MIXTURE if is_gguf else _FOLDER_MIXTURE)
        choices += [other for other in usual if other.element.bits > least]
        if len(choices) < 2:
            raise ValueError(f"--bits has no scheme wider than {scheme} to mix it with.")
    if embedding is None:
        embedding = "q8_0" if is_gguf and choices else FLOAT
    with prefix_errors(f"--embedding takes {FLOAT} or a scheme"):
        table = None if embedding == FLOAT else get_scheme(embedding)
    for each in filter(None, [*choices, table]):
        (kind_of if is_gguf else layout_of)(each)
    return choices, table


def plan_layers(
    model: Checkpoint, choices: list[Scheme], skip: Sequence[str], is_gguf: bool
) -> tuple[list[Schemes], dict[str, str]]:
    """A plan for each choice, and why each weight that is in none of them is kept."""
    if is_gguf:
        options: Sequence[Scheme | None] = choices
        plans = [files.plan(model.weights, s, skip, model.config) for s in options or [None]]
    else:
        plans = [folders.plan(model.weights, scheme, skip, model.config) for scheme in choices]
    reasons = {n: reason for n, reason in plans[0][1].items() if all(n in k for _, k in plans)}
    return [schemes for schemes, _ in plans], reasons


def spare_bits(
    weights: dict[str, Stored],
    plans: list[Schemes],
    kept: dict[str, str],
    bits: float,
    is_gguf: bool,
) -> float:
    """What `--bits` leaves to spend once each of the layers' matrices is as small as it can be."""
    specs = {name: stored.spec for name, stored in weights.items()}
    quantized = {
        name: min(mixing.cost(spec, plan[name]) for plan in plans if name in plan)
        for name, spec in specs.items()
        if name not in kept
    }
    floats = {
        name: spec.size * (32 if is_gguf and spec.dtype.itemsize != 2 else 8 * spec.dtype.itemsize)
        for name, spec in specs.items()
        if name in kept and spec.ndim > 1 and re.search(LAYER, name)
    }

    def average(costs: dict[str, int]) -> float:
        return math.ceil(100 * sum(costs.values()) / sum(specs[name].size for name in costs)) / 100

    least = quantized | floats
    if sum(least.values()) / (count := sum(specs[name].size for name in least)) <= bits:
        return max(bits * count - sum(least.values()), 0)
    cause = f"the narrowest of these schemes takes {average(quantized):g}"
    if floats:
        first = next(iter(floats))
        cause += (
            f", and the matrices that stay float raise the layers' average to {average(least):g}. "
            f"The first of {len(floats)} is {first}: {kept[first]}"
        )
    raise ValueError(f"--bits is {bits:g}, but {cause}.")


def plan_tables(
    model: Checkpoint, scheme: Scheme | None, skip: Sequence[str], is_gguf: bool
) -> folders.SchemePlan:
    """The schemes of the embedding and the head, and why any that does not fit is kept."""
    if scheme is None:
        return {}, {}
    kept = folders.reasons_to_keep(model.weights, skip)
    return (files if is_gguf else folders).table_plan(model.weights, scheme, kept)


def for_folder_tables(model: Checkpoint, original: LanguageModel, scheme: Scheme) -> Checkpoint:
    """Adapts a checkpoint so that a reader of compressed-tensors can load its quantized tables."""
    layout, weights = layout_of(scheme), dict(original.stored)
    if "fp4" in layout:
        raise ValueError(
            f"Neither transformers nor vLLM loads an embedding in {scheme.name}. Use fp8 for the "
            "first, int8 or int4 for the second, or write GGUF."
        )
    if original.config.tied and llama.HEAD not in weights:
        table = weights[llama.EMBEDDING]
        if 2 * scheme.element.bits >= 8 * table.spec.dtype.itemsize:
            raise ValueError(
                "Readers of compressed-tensors cannot tie a head to a quantized embedding, and two "
                f"copies in {scheme.name} would save nothing. Use --embedding int4, or write GGUF."
            )
        weights = {llama.HEAD: table} | weights
        warn("Readers cannot tie quantized tables, so the head is a copy.")
    if layout == "pack-quantized":
        warn("vLLM loads an integer embedding, but transformers 5.27 cannot.")
    return model._replace(weights=weights, config=model.config | {"tie_word_embeddings": False})
