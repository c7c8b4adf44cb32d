"""Quantizes a checkpoint on disk, a tensor at a time."""

import functools
import json
import pathlib
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping

import jax
import numpy as np

from jaxlowp._checks import prefix_errors
from jaxlowp._types import Leaf
from jaxlowp.checkpoint import export
from jaxlowp.checkpoint.architectures import MASKS, TABLES
from jaxlowp.checkpoint.companions import companions, files_in, old_model
from jaxlowp.checkpoint.folder import folder_of, named_entry
from jaxlowp.checkpoint.gguf.files import has_suffix, parts_of
from jaxlowp.checkpoint.gguf.writer import Description, write_gguf
from jaxlowp.checkpoint.pretrained import Checkpoint
from jaxlowp.checkpoint.swap import check_empty, replacing_files
from jaxlowp.checkpoint.writing import check_writable, replacing_file
from jaxlowp.ops.quantize import quantize
from jaxlowp.ops.trees import own_tensor_scale
from jaxlowp.quant.array import QuantizedArray
from jaxlowp.quant.paths import is_float_array
from jaxlowp.quant.scheme import Scheme
from jaxlowp.quant.siblings import fused_groups, shared_tensor_scale


def check_output(source: pathlib.Path, output: pathlib.Path, force: bool) -> None:
    if has_suffix(output):
        return _check_file(source, output, force)
    inputs = [*source.glob("*.safetensors")] if source.is_dir() else [source]
    if named := named_entry(source):
        inputs.append(source / named)
    if output.resolve() in (folder_of(source).resolve(), *(p.resolve().parent for p in inputs)):
        raise ValueError(f"{output} holds the input, which is never overwritten.")
    if output.is_dir() and not force:
        check_empty(output)


def _check_file(source: pathlib.Path, output: pathlib.Path, force: bool) -> None:
    parts = [] if source.is_dir() else [source.with_name(name) for name in parts_of(source.name)]
    if output.resolve() in (part.resolve() for part in parts):
        raise ValueError(f"{output} is the input, which is never overwritten.")
    if output.exists() and not output.is_file():
        raise FileExistsError(f"{output} exists, and is not a file.")
    if output.exists() and not force:
        raise FileExistsError(f"{output} exists. Pass --force to replace it.")
    check_writable(output)


def check_values(name: str, x: np.ndarray, scheme: Scheme | None) -> None:
    """Refuses NaN, an infinite weight, and values for which the scheme has no scale."""
    if not (is_float_array(x) and x.size):
        return
    wide = np.float64 if x.itemsize > 4 else np.float32  # narrow floats are slow to compare
    with np.errstate(invalid="ignore"):
        low, high = (float(end.reduce(x, None, wide)) for end in (np.minimum, np.maximum))
    if np.isnan(high):
        raise ValueError(f"{name}: It holds NaN.")
    # Masks and the bounds of a clamp are infinite on purpose.
    is_weight = (x.ndim > 1 or name.endswith(("weight", "bias"))) and not re.search(MASKS, name)
    if (scheme or is_weight) and max(-low, high) > float(np.finfo(np.float32).max):
        raise ValueError(f"{name}: It holds infinity, or values beyond float32's range.")
    if scheme and _outgrows_scales(low, high, scheme):
        raise ValueError(
            f"{name}: Its values run from {low:g} to {high:g}, which {scheme.name} would clip. "
            "Use another scheme, or --skip it."
        )


def _outgrows_scales(low: float, high: float, scheme: Scheme) -> bool:
    if scheme.tensor_scale or scheme.scale_format == "float32":
        return False
    element, largest_scale = scheme.element, scheme.scale_format.max
    if scheme.zero_point == "float":  # which is stored like a scale
        return -low > largest_scale or high - min(low, 0) > element.max * largest_scale
    uses_longer_side = scheme.signed_scales and scheme.scale_rule != "rceil"
    return max(-low, high) > (-element.min if uses_longer_side else element.max) * largest_scale


def quantized_weights(
    model: Checkpoint,
    schemes: dict[str, Scheme],
    observe: Callable[[str, np.ndarray, Leaf], None],
    calibrated: Callable[[str], QuantizedArray] | None = None,
) -> Iterator[tuple[str, Leaf]]:
    """Yields each weight, quantized if it has a scheme, and shows it to `observe`.

    It rounds to nearest, except that `calibrated` gives the layers' matrices.
    """
    groups = fused_groups(name for name, scheme in schemes.items() if scheme.tensor_scale)
    siblings = {name: tuple(group) for group in groups for name in group}

    @functools.cache
    def shared_scale(names: tuple[str, ...]) -> jax.Array:
        scales = [own_tensor_scale(model.weights[n].read(), schemes[n], -1) for n in names]
        return shared_tensor_scale(scales, schemes[names[0]])

    for name, stored in model.weights.items():
        x = result = stored.read()
        check_values(name, x, schemes.get(name))
        if name in schemes and calibrated and not re.search(TABLES, name):
            result = calibrated(name)
        elif name in schemes:
            with prefix_errors(name):
                shared = shared_scale(siblings[name]) if name in siblings else None
                result = quantize(x, schemes[name], tensor_scale=shared)
        observe(name, x, result)
        yield name, result


def to_folder(
    model: Checkpoint,
    weights: Iterable[tuple[str, Leaf]],
    output: pathlib.Path,
    force: bool,
    input_peaks: Mapping[str, float] | None = None,
) -> None:
    """Writes compressed-tensors, and the companion files. `input_peaks` is as in `write_model`."""
    with replacing_files(output, old_model, force) as new:
        if model.documents:
            for name, document in model.documents().items():
                (new / name).write_text(json.dumps(document))
        else:
            _copy_companions(model, output, new)
        export.write_model(new, weights, model.config, input_peaks=input_peaks)


def to_gguf(
    model: Checkpoint,
    weights: Iterable[tuple[str, Leaf]],
    output: pathlib.Path,
    force: bool,
    description: Description,
    schemes: dict[str, Scheme],
) -> None:
    specs = {name: stored.spec for name, stored in model.weights.items()}
    output.parent.mkdir(parents=True, exist_ok=True)
    with replacing_file(output, force) as new:
        write_gguf(new, description, specs, schemes, weights)


def _copy_companions(model: Checkpoint, output: pathlib.Path, new: pathlib.Path) -> None:
    if not (model.path.is_dir() or model.config):
        return  # a bare file's neighbours have nothing to do with it
    source, target = folder_of(model.path).resolve(), output.resolve()
    for name in companions(files_in(source)):
        file = source / name
        earlier_output = source in target.parents and target in file.parents
        if file.is_file() and not earlier_output:
            (new / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, new / name)
