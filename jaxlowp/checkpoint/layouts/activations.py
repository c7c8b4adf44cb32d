"""Declares quantized activations in the compressed-tensors layout, as fast kernels need."""

from collections.abc import Mapping

import numpy as np

from jaxlowp._types import Settings
from jaxlowp.formats.names import get_format
from jaxlowp.quant.array import QuantizedArray
from jaxlowp.quant.scheme import Scheme, get_scheme

_PER_TOKEN = {"strategy": "token", "dynamic": True}
_NVFP4_RANGE = get_format("e4m3").max * get_format("e2m1").max


def activation_kind(scheme: Scheme) -> str:
    for name in ("int8", "fp8", "nvfp4"):
        if (scheme.element, scheme.block) == (get_scheme(name).element, get_scheme(name).block):
            return name
    raise ValueError(f"Activations can go with int8, fp8 or nvfp4 weights, not with {scheme.name}.")


def with_activations(
    name: str,
    q: QuantizedArray,
    group: Settings,
    tensors: dict[str, np.ndarray],
    peaks: Mapping[str, float],
) -> tuple[Settings, dict[str, np.ndarray]]:
    """A weight's config group and tensors, with its inputs quantized as it is."""
    kind, args = activation_kind(q.scheme), group["weights"]
    if kind == "nvfp4":  # the engine finds each block's scale, under one that is stored
        if not peaks[name] > 0:
            raise ValueError("Its inputs were all zero or not finite, so they have no scale.")
        scale = np.array([_NVFP4_RANGE / peaks[name]], np.float32)
        inputs = args | {"dynamic": "local", "observer": "static_minmax"}
        own = {name.removesuffix("weight") + "input_global_scale": scale}
        return group | {"input_activations": inputs}, tensors | own
    if kind == "int8":  # engines look for activations only beside weights that are not packed
        group = group | {"format": "int-quantized"}
        scales = f"{name}_scale"
        tensors = {name: np.asarray(q.data).view(np.int8), scales: tensors[scales]}
    return group | {"input_activations": args | _PER_TOKEN}, tensors
