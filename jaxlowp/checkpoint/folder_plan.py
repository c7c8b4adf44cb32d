"""Which tensors of a checkpoint are quantized and how, and why each other one is kept."""

import re
from collections.abc import Mapping, Sequence

from jaxlowp._types import Shaped
from jaxlowp.checkpoint import architectures as known
from jaxlowp.checkpoint.layouts.compressed_tensors import MICROSCALED
from jaxlowp.checkpoint.layouts.compressed_tensors_writer import (
    LEAST_FAST_GROUP,
    layout_of,
    usable_block,
)
from jaxlowp.checkpoint.reading import Stored
from jaxlowp.quant.array import is_quantized
from jaxlowp.quant.paths import first_matches, is_float_array
from jaxlowp.quant.scheme import Scheme, get_scheme

SchemePlan = tuple[dict[str, Scheme], dict[str, str]]  # the schemes, and why the rest is kept


def reasons_to_keep(weights: dict[str, Stored], skip: Sequence[str]) -> dict[str, str]:
    """The tensors that are not worth quantizing, in any scheme."""
    if done := [name for name, stored in weights.items() if is_quantized(stored.spec)]:
        raise ValueError(f"The model is already quantized, for example {done[0]}.")
    skipped = first_matches(dict.fromkeys(filter(None, skip), "skipped"), list(weights))
    kept = {}
    for (name, stored), reason in zip(weights.items(), skipped, strict=True):
        spec = stored.spec
        if not is_float_array(spec) or spec.ndim < 2 or spec.dtype.itemsize < 2:
            reason = "not a float matrix"
        if reason := reason or next((r for r, p in known.KEPT.items() if re.search(p, name)), None):
            kept[name] = reason
    rest = [name for name in weights if name not in kept]
    towers = {name for name in rest if re.search(known.TOWERS, name)}
    if any(re.search(known.LAYER, name) for name in rest if name not in towers):
        kept |= dict.fromkeys(towers, "a vision or audio part")
    return kept


def plan(
    weights: dict[str, Stored], scheme: Scheme, skip: Sequence[str], config: Mapping
) -> SchemePlan:
    """Returns each weight's scheme, adapted to the layout, and why each other tensor is kept."""
    if (kind := str(config.get("model_type"))) in known.NOT_LINEAR:
        raise ValueError(
            f"{kind} has {known.NOT_LINEAR[kind]} layers, "
            "which transformers cannot load from the compressed-tensors layout."
        )
    layout_of(scheme)  # which refuses a scheme that the layout cannot hold
    kept = reasons_to_keep(weights, skip)
    for name, stored in weights.items():
        if name not in kept and (reason := _obstacle(name, stored.spec, scheme, config)):
            kept[name] = reason
    _keep_odd_widths(weights, kept, scheme)
    _keep_experts_together(weights, kept)
    specs = {name: stored.spec for name, stored in weights.items() if name not in kept}
    schemes = _as_stored(scheme, specs)
    if not schemes:
        raise ValueError(
            "Nothing is left to quantize: it takes float matrices named <module>.weight, "
            "whose rows divide into blocks."
        )
    return schemes, {name: kept[name] for name in weights if name in kept}


def _as_stored(scheme: Scheme, specs: dict[str, Shaped]) -> dict[str, Scheme]:
    widths, schemes = {spec.shape[1] for spec in specs.values()}, {}
    for name, spec in specs.items():
        options: dict[str, object] = {"tensor_scale": "divide"} if scheme.tensor_scale else {}
        if layout_of(scheme) not in MICROSCALED and spec.dtype.itemsize == 2:
            options["scale_format"] = spec.dtype  # readers hold scales in the model's dtype
        block = usable_block(scheme, spec.shape[1], widths)
        schemes[name] = get_scheme(scheme, block=block, **options)
    return schemes


def table_plan(weights: dict[str, Stored], scheme: Scheme, kept: dict[str, str]) -> SchemePlan:
    """As `plan`, for the embedding and the head."""
    specs = {name: weights[name].spec for name in tables_among(kept)}
    misfits = [name for name, spec in specs.items() if not usable_block(scheme, spec.shape[1])]
    schemes = _as_stored(scheme, {n: spec for n, spec in specs.items() if n not in misfits})
    return schemes, dict.fromkeys(misfits, f"blocks of {scheme.block} do not divide its rows")


def tables_among(kept: dict[str, str]) -> list[str]:
    """The token embedding and the output head, unless they are skipped."""
    return [n for n, reason in kept.items() if reason in known.KEPT and re.search(known.TABLES, n)]


def _obstacle(name: str, spec: Shaped, scheme: Scheme, config: Mapping) -> str | None:
    if spec.ndim > 2:
        return "stacked experts or a convolution"
    if not name.endswith(".weight"):
        return "not a linear layer"
    if not re.search(known.LAYER, name):
        if spec.shape[0] == config.get("vocab_size"):
            return "an embedding or the output head"
        if str(config.get("model_type")) in known.RENAMED:
            return "transformers may rename it"
    if not usable_block(scheme, spec.shape[1]):
        return f"blocks of {scheme.block} do not divide its rows"
    return None


def _keep_odd_widths(weights: dict[str, Stored], kept: dict[str, str], scheme: Scheme) -> None:
    """Leaves weights float if their groups are too small for vLLM, which would refuse the model."""
    blocks = {n: usable_block(scheme, s.spec.shape[1]) for n, s in weights.items() if n not in kept}
    odd = [
        name
        for name, block in blocks.items()
        if isinstance(block, int) and block != scheme.block and block < LEAST_FAST_GROUP
    ]
    if 2 * len(odd) <= len(blocks):  # or too little would be quantized, and the writer warns
        kept |= dict.fromkeys(odd, f"groups of {LEAST_FAST_GROUP} do not divide its rows")


def _keep_experts_together(weights: dict[str, Stored], kept: dict[str, str]) -> None:
    """Readers stack a layer's experts, so either all of them are quantized or none is."""
    layers = {n: n[: found.start()] for n in weights if (found := re.search(known.EXPERTS, n))}
    matrices = [n for n in layers if n.endswith(".weight") and weights[n].spec.ndim == 2]
    mixed = {layers[name] for name in matrices if name in kept}
    for name in matrices:
        if layers[name] in mixed:
            kept.setdefault(name, "stacked with an expert that is kept")
