"""Quantizes a checkpoint on disk, a tensor at a time."""

import functools
import pathlib
import shutil
from collections.abc import Callable, Iterator, Mapping

import jax
import numpy as np

from jaxlowp._checks import blame
from jaxlowp._types import Leaf
from jaxlowp.checkpoint import export
from jaxlowp.checkpoint.companions import companions, files_in, old_model
from jaxlowp.checkpoint.folder import folder_of
from jaxlowp.checkpoint.pretrained import Model
from jaxlowp.checkpoint.swap import replacing_files
from jaxlowp.checkpoint.writing import HIDDEN
from jaxlowp.ops.quantize import quantize
from jaxlowp.ops.trees import own_tensor_scale
from jaxlowp.quant.array import QuantizedArray
from jaxlowp.quant.scheme import Scheme
from jaxlowp.quant.siblings import fused_groups, widest


def check_output(source: pathlib.Path, output: pathlib.Path, force: bool) -> None:
    inputs = source.glob("*.safetensors") if source.is_dir() else [source]
    if output.resolve() in (folder_of(source).resolve(), *(p.resolve().parent for p in inputs)):
        raise ValueError(f"{output} holds the input, which is never overwritten.")
    present = output.iterdir() if output.is_dir() else []
    if not force and any(not path.name.startswith(HIDDEN) for path in present):
        raise FileExistsError(f"{output} is not empty. Pass --force to replace its checkpoint.")


def convert(
    model: Model,
    output: pathlib.Path,
    schemes: dict[str, Scheme],
    force: bool,
    observe: Callable[[str, np.ndarray, Leaf], None],
    calibrated: Callable[[str], QuantizedArray] | None = None,
    input_peaks: Mapping[str, float] | None = None,
) -> None:
    """Writes the quantized model and its companion files, showing each weight to `observe`.

    Without `calibrated`, it rounds to nearest. `input_peaks` is as in `write_model`.
    """
    groups = fused_groups(name for name, scheme in schemes.items() if scheme.tensor_scale)
    siblings = {name: tuple(group) for group in groups for name in group}

    @functools.cache
    def shared_scale(names: tuple[str, ...]) -> jax.Array:
        scales = [own_tensor_scale(model.weights[n].read(), schemes[n], -1) for n in names]
        return widest(scales, schemes[names[0]])

    def stream() -> Iterator[tuple[str, Leaf]]:
        for name, stored in model.weights.items():
            x = result = stored.read()
            if name in schemes and calibrated:
                result = calibrated(name)
            elif name in schemes:
                with blame(name):
                    shared = shared_scale(siblings[name]) if name in siblings else None
                    result = quantize(x, schemes[name], tensor_scale=shared)
            observe(name, x, result)
            yield name, result

    with replacing_files(output, old_model) as new:
        check_output(model.path, output, force)  # another writer may have come first
        _copy_companions(model, output, new)
        export.write_model(new, stream(), model.config, input_peaks=input_peaks)


def _copy_companions(model: Model, output: pathlib.Path, new: pathlib.Path) -> None:
    if not (model.path.is_dir() or model.config):
        return  # a bare file's neighbours have nothing to do with it
    source, target = folder_of(model.path).resolve(), output.resolve()
    for name in companions(files_in(source)):
        file = source / name
        earlier_output = source in target.parents and target in file.parents
        if file.is_file() and not earlier_output:
            (new / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, new / name)
