"""A quantized array as a matrix with a column for each line along its axis, as GPTQ takes it."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxlowp.ops.packing import pack_along
from jaxlowp.quant.array import QuantizedArray
from jaxlowp.quant.blocks import Blocks
from jaxlowp.quant.scales import Scaling


class Columns(NamedTuple):
    """A quantized array's unpacked leaves, with a column for each line along its axis."""

    codes: Any
    scales: Any
    tensor_scale: Any
    zero_points: Any

    @property
    def scaling(self) -> Scaling:
        return Scaling(*self[1:])


def as_matrix(x: Any, axis: int) -> Any:
    return jnp.moveaxis(x, axis, 0).reshape(x.shape[axis], -1)


@jax.jit
def to_columns(q: QuantizedArray) -> Columns:
    outer = q.tensor_scale
    if outer is not None:
        outer = jnp.broadcast_to(Blocks(q.shape, q.scheme, q.axis).per_block(outer), q.scales.shape)
    leaves = Columns(q.codes, q.scales, outer, q.zero_points)
    return jax.tree.map(lambda leaf: as_matrix(leaf, q.axis), leaves)


@jax.jit
def from_columns(columns: Columns, like: QuantizedArray) -> QuantizedArray:
    others = np.delete(like.shape, like.axis).tolist()
    codes, scales, _, points = jax.tree.map(
        lambda leaf: jnp.moveaxis(leaf.reshape(len(leaf), *others), 0, like.axis), columns
    )
    data = pack_along(codes, like.scheme.element.bits, like.axis)
    return dataclasses.replace(like, data=data, scales=scales, zero_points=points)
