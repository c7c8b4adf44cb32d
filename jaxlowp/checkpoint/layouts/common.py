"""What the layouts share: taking tensors by shape, and making weights of them."""

import dataclasses
import re
from collections.abc import Callable, Sequence

import jax
import numpy as np

from jaxlowp.checkpoint.reading import DTYPES, Stored
from jaxlowp.quant.array import QuantizedArray

FLOAT_SCALES = "F32", "BF16", "F16"
FLOAT_DTYPES = {DTYPES[code].name: DTYPES[code] for code in FLOAT_SCALES}
_OF_ACTIVATIONS = re.compile(
    r"(^|\.|_proj_)((input|output)_(scale|zero_point)|input_global_scale|input_scale_ub"
    r"|activation_scale|qscale_act|[kv]_scale)$"
)


class Tensors(dict[str, Stored]):
    """The tensors of a checkpoint that no weight has claimed yet."""

    def stems(self, suffix: str) -> list[str]:
        return [name.removesuffix(suffix) for name in self if name.endswith(suffix)]

    def peek(self, name: str, *dtypes: str) -> jax.ShapeDtypeStruct:
        """A tensor's shape and dtype, given that it exists and has one of the dtypes."""
        if name not in self:
            raise ValueError(f"The tensor {name} is missing.")
        spec = self[name].spec
        if spec.dtype not in [DTYPES[code] for code in dtypes]:
            raise ValueError(f"{name} is {spec.dtype}, but should be {' or '.join(dtypes)}.")
        return spec

    def matrix(self, name: str, *dtypes: str) -> tuple[int, int]:
        if len(shape := self.peek(name, *dtypes).shape) != 2:
            raise ValueError(f"{name} has shape {shape}, but only matrices are supported.")
        return shape

    def take(self, name: str, shape: Sequence[int], *dtypes: str) -> Callable[[], np.ndarray]:
        """Claims a tensor of this shape, and returns its reader. A scalar may have any rank."""
        found = self.peek(name, *dtypes).shape
        if found != tuple(shape) and not (set(found) | set(shape)) <= {1}:
            raise ValueError(f"{name} has shape {found}, but should have {tuple(shape)}.")
        read = self.pop(name).read
        return lambda: read().reshape(shape)

    def drop_activation_scales(self) -> None:
        """Drops the scales with which engines round activations and caches."""
        for name in list(filter(_OF_ACTIVATIONS.search, self)):
            del self[name]


def fields(x: np.ndarray, bits: int) -> np.ndarray:
    """The integers that are packed along the last axis, lowest first."""
    data = np.ascontiguousarray(x).view(np.uint8)
    parts = (data[..., None] >> np.arange(0, 8, bits, dtype=np.uint8)) & ((1 << bits) - 1)
    return parts.reshape(*data.shape[:-1], data.shape[-1] * 8 // bits)


def stored_weight(spec: QuantizedArray, **readers: Callable[[], np.ndarray]) -> Stored:
    """A weight whose leaves come from the readers, which give the right bits in any dtype."""

    def read() -> QuantizedArray:
        leaves = {part: get().view(getattr(spec, part).dtype) for part, get in readers.items()}
        return dataclasses.replace(spec, **leaves)

    return Stored(spec, read)
