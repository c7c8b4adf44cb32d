"""Views a quantized array as GPTQ does: a matrix with its blocked axis down the columns."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxlowp.ops.packing import pack_along
from jaxlowp.quant.array import QuantizedArray, scaling_of, with_leaves
from jaxlowp.quant.leaves import Scaling


class Columns(NamedTuple):
    """A quantized array's unpacked leaves as matrices, with its blocked axis down the columns."""

    codes: jax.Array
    scaling: Scaling


def as_matrix(x: jax.Array, axis: int) -> jax.Array:
    return jnp.moveaxis(x, axis, 0).reshape(x.shape[axis], -1)


@jax.jit
def to_columns(q: QuantizedArray) -> Columns:
    scaling = scaling_of(q)
    if scaling.tensor_scale is not None:
        scaling = scaling._replace(
            tensor_scale=jnp.broadcast_to(scaling.tensor_scale, q.scales.shape)
        )
    leaves = Columns(q.codes, scaling)
    return jax.tree.map(lambda leaf: as_matrix(leaf, q.axis), leaves)


@jax.jit
def from_columns(columns: Columns, like: QuantizedArray) -> QuantizedArray:
    others = np.delete(like.shape, like.axis).tolist()

    def restore(leaf: jax.Array) -> jax.Array:
        return jnp.moveaxis(leaf.reshape(len(leaf), *others), 0, like.axis)

    codes, scaling = restore(columns.codes), columns.scaling.map_blocks(restore)
    data = pack_along(codes, like.scheme.element.bits, like.axis)
    return with_leaves(like, data, scaling._replace(tensor_scale=like.tensor_scale))
