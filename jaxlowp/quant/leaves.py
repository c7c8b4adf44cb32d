"""The leaves of a quantized array: which there are, and the shape and dtype of each."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from jaxlowp._types import Axes, Leaf
from jaxlowp.codec.codes import code_dtype
from jaxlowp.codec.packing import packed_size
from jaxlowp.quant.blocks import Blocks
from jaxlowp.quant.scheme import Scheme


class Scaling(NamedTuple):
    """The leaves other than the codes. As in any pytree, they may be specs or other placeholders.

    Element code takes the tensor scale shaped to broadcast against the block scales.
    """

    scales: Leaf
    tensor_scale: Leaf = None
    zero_points: Leaf = None

    def map_blocks(self, fn: Callable[..., Leaf], *others: "Scaling") -> "Scaling":
        """Applies `fn` to the leaves that have an entry for each block."""
        pairs = [(s.scales, s.zero_points) for s in (self, *others)]
        scales, zero_points = jax.tree.map(fn, *pairs)
        return self._replace(scales=scales, zero_points=zero_points)


LEAVES = ("data", *Scaling._fields)


def leaf_specs(
    shape: tuple[int, ...], scheme: Scheme, axis: int, shared: Axes = ()
) -> tuple[jax.ShapeDtypeStruct, Scaling]:
    """The shapes and dtypes of the packed codes, and of the other leaves."""
    packed, per_block = list(shape), Blocks(shape, scheme, axis, shared).scales_shape
    packed[axis] = packed_size(shape[axis], scheme.element.bits)
    fmt, struct = scheme.scale_format, jax.ShapeDtypeStruct
    scales = struct(per_block, np.float32 if fmt == "float32" else code_dtype(fmt.bits))
    codes = struct(per_block, code_dtype(scheme.element.bits))
    zero_points = scales if scheme.zero_point == "float" else codes
    return struct(tuple(packed), np.uint8), Scaling(
        scales,
        struct(shape[:-2], np.float32) if scheme.tensor_scale else None,
        zero_points if scheme.zero_point else None,
    )
