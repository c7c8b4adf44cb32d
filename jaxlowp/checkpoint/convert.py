"""Quantizes a checkpoint on disk, a tensor at a time."""

import fnmatch
import pathlib
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from jaxlowp._checks import blame
from jaxlowp.checkpoint import export
from jaxlowp.checkpoint.folder import COMPANIONS, folder_of, read_config
from jaxlowp.checkpoint.layouts.compressed_tensors import MICROSCALED
from jaxlowp.checkpoint.layouts.compressed_tensors_writer import EMBEDDINGS, layout_of, usable_block
from jaxlowp.checkpoint.reading import Stored
from jaxlowp.checkpoint.writing import replacing_files
from jaxlowp.ops.quantize import quantize
from jaxlowp.quant.array import is_quantized
from jaxlowp.quant.paths import match
from jaxlowp.quant.scheme import Scheme, get_scheme

# Embeddings, norms, the output head and the routers of experts are small or sensitive.
_KEPT = f"{EMBEDDINGS}|" + r"norm[^.]*\.weight$|(^|\.)(lm_head|output|router|gate)\.weight$"
# Engines fuse these siblings into one product, with one tensor scale.
_FUSED = ("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")


def select(weights: dict[str, Stored], skip: Sequence[str]) -> list[str]:
    """The names of the weights that are worth quantizing."""
    if done := [name for name, stored in weights.items() if is_quantized(stored.spec)]:
        raise ValueError(f"The model is already quantized, for example {done[0]}.")
    names, specs = list(weights), [stored.spec for stored in weights.values()]
    rules: dict[str, Any] = {pattern: None for pattern in skip if pattern} | {"": "int8"}
    chosen = zip(names, match(rules, names, specs, -1), strict=True)
    return [name for name, choice in chosen if choice and not re.search(_KEPT, name)]


def plan(weights: dict[str, Stored], scheme: Scheme, skip: Sequence[str]) -> dict[str, Scheme]:
    """The scheme of each weight that the layout can hold, in the form that it holds exactly."""
    microscaled = layout_of(scheme) in MICROSCALED
    specs = {name: weights[name].spec for name in select(weights, skip) if name.endswith(".weight")}
    specs = {n: s for n, s in specs.items() if s.ndim == 2 and usable_block(scheme, s.shape[1])}
    widths, schemes = {spec.shape[1] for spec in specs.values()}, {}
    for name, spec in specs.items():
        block = usable_block(scheme, spec.shape[1], widths)
        options = {"tensor_scale": "divide"} if scheme.tensor_scale else {}
        if not microscaled and spec.dtype.itemsize == 2:
            options["scale_format"] = spec.dtype  # readers hold scales in the model's dtype
        schemes[name] = get_scheme(scheme, block=block, **options)
    if not schemes:
        raise ValueError(
            "Nothing is left to quantize: it takes float matrices named <module>.weight, "
            "whose rows divide into blocks."
        )
    return schemes


def check_output(source: pathlib.Path, output: pathlib.Path, force: bool) -> None:
    inputs = source.glob("*.safetensors") if source.is_dir() else [source]
    if output.resolve() in (folder_of(source).resolve(), *(p.resolve().parent for p in inputs)):
        raise ValueError(f"{output} holds the input, which is never overwritten.")
    if output.is_dir() and any(output.iterdir()) and not force:
        raise FileExistsError(f"{output} is not empty. Pass --force to replace its checkpoint.")


def convert(
    source: pathlib.Path,
    output: pathlib.Path,
    weights: dict[str, Stored],
    schemes: dict[str, Scheme],
    observe: Callable[[str, np.ndarray, Any], None],
) -> None:
    """Writes the quantized model and its companion files, showing each weight to `observe`."""
    config = read_config(source)
    if config.get("model_type") in ("gpt2", "openai-gpt", "imagegpt"):
        raise ValueError(
            f"{source}: {config['model_type']} has Conv1D layers, which the layout lacks."
        )
    own_scales: dict[str, np.ndarray] = {}

    def shared_scale(name: str) -> Any:
        siblings = [n for n in _siblings(name) if n in schemes]
        if not schemes[name].tensor_scale or len(siblings) < 2:
            return None
        for other in siblings:
            if other not in own_scales:
                q = quantize(weights[other].read(), get_scheme(schemes[other], scale_rule="absmax"))
                own_scales[other] = np.asarray(q.tensor_scale)
        return min(own_scales[other] for other in siblings)

    def stream() -> Iterator[tuple[str, Any]]:
        for name, stored in weights.items():
            x = result = stored.read()
            if name in schemes:
                with blame(name):
                    result = quantize(x, schemes[name], tensor_scale=shared_scale(name))
            observe(name, x, result)
            yield name, result

    with replacing_files(output, export.is_weight_file) as new:
        if source.is_dir() or config:
            for file in filter(_is_companion, folder_of(source).iterdir()):
                shutil.copyfile(file, new / file.name)
        export.write_model(new, stream(), config)


def _siblings(name: str) -> list[str]:
    for family in _FUSED:
        for member in family:
            if name.endswith(ending := f".{member}.weight"):
                return [f"{name.removesuffix(ending)}.{other}.weight" for other in family]
    return []


def _is_companion(file: pathlib.Path) -> bool:
    outdated = export.is_weight_file(file.name) or file.name.endswith(".index.json")
    wanted = any(fnmatch.fnmatch(file.name, pattern) for pattern in COMPANIONS)
    return file.is_file() and wanted and not outdated
