"""Reads a traced product as matrices: which lines of a weight meet which inputs."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxlowp.transform.program import Product


class Arrangement(NamedTuple):
    """Views an operand as `matrices` of `rows`, with the dimensions in `first` leading."""

    first: tuple[int, ...]
    matrices: int
    rows: int

    def _order(self, ndim: int) -> tuple[int, ...]:
        return (*self.first, *(d for d in range(ndim) if d not in self.first))

    def apply(self, x: Any) -> Any:
        columns = x.size // (self.matrices * self.rows)
        return x.transpose(self._order(x.ndim)).reshape(self.matrices, self.rows, columns)

    def undo(self, parts: Sequence[jax.Array], shape: tuple[int, ...]) -> jax.Array:
        order = self._order(len(shape))
        return jnp.stack(parts).reshape([shape[d] for d in order]).transpose(np.argsort(order))


class Use(NamedTuple):
    """A product that contracts a whole axis of a weight.

    Attributes:
        product: Where it happens.
        axis: The weight's contracted axis, from the end.
        columns: For each matrix in the product, the numbers of the weight's lines along that axis.
        weight: How the weight's operand becomes those matrices.
        inputs: The same for the other operand.
    """

    product: Product
    axis: int
    columns: np.ndarray
    weight: Arrangement
    inputs: Arrangement

    @property
    def groups(self) -> list[tuple[int, bytes]]:
        """Identifies each matrix, so that the inputs of all its uses can be added up."""
        return [(self.product.leaf, columns.tobytes()) for columns in self.columns]


def find_uses(products: list[Product], shapes: dict[int, Any], given: dict[int, int]) -> list[Use]:
    """A weight's axis is the given one, or else that of its first product. Others are ignored."""
    axes, uses = dict(given), []
    for product in products:
        shape = shapes[product.leaf]
        candidates = (
            [axes[product.leaf]] if product.leaf in axes else range(-1, -len(shape) - 1, -1)
        )
        if use := next(filter(None, (_use(product, shape, axis) for axis in candidates)), None):
            axes[product.leaf] = use.axis
            uses.append(use)
    return uses


def _use(product: Product, shape: tuple[int, ...], axis: int) -> Use | None:
    """The product as a use of the weight along `axis`, if that is what it contracts."""
    (summed, batch), side = product.dimensions, product.side
    along, rows = product.coordinates[axis], shape[axis]
    if not along.size or rows == 1:
        return None
    # Contracted dimensions that belong to other axes, such as heads, count as separate matrices.
    strides = [_stride(along, d) for d in summed[side]]
    pairs = sorted(range(len(strides)), key=lambda n: -strides[n] or -math.inf)
    if math.prod(along.shape[summed[side][n]] for n in pairs if strides[n]) != rows:
        return None
    count = math.prod(along.shape[d] for d in (*batch[side], *summed[side])) // rows
    weight, inputs = (
        Arrangement((*batch[s], *(summed[s][n] for n in pairs)), count, rows)
        for s in (side, 1 - side)
    )
    grids = [weight.apply(x) for x in product.coordinates]
    if (grids.pop(axis) != np.arange(rows)[:, None]).any():
        return None
    if any((grid != grid[:, :1]).any() for grid in grids):
        return None
    columns = np.ravel_multi_index([grid[:, 0] for grid in grids], np.delete(shape, axis))
    return Use(product, axis, columns, weight, inputs)


def _stride(x: np.ndarray, dimension: int) -> int:
    """How much the coordinates grow with the first step along a dimension."""
    second = tuple(min(int(d == dimension), n - 1) for d, n in enumerate(x.shape))
    return int(x[second] - x[(0,) * x.ndim])
