"""Views a traced product as matrices, to find which columns of a weight meet which inputs."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlowp._jax.jaxprs import operand_types
from jaxlowp._types import DimensionNumbers
from jaxlowp.calibration.capture import CapturedProduct

SomeArray = TypeVar("SomeArray", jax.Array, np.ndarray)


class Arrangement(NamedTuple):
    """Views an operand as `matrices` of `rows`, with the dimensions in `first` leading."""

    first: tuple[int, ...]
    matrices: int
    rows: int

    def _order(self, ndim: int) -> tuple[int, ...]:
        return (*self.first, *(d for d in range(ndim) if d not in self.first))

    def apply(self, x: SomeArray) -> SomeArray:
        columns = x.size // (self.matrices * self.rows)
        return x.transpose(self._order(x.ndim)).reshape(self.matrices, self.rows, columns)

    def undo(self, parts: Sequence[jax.Array], shape: tuple[int, ...]) -> jax.Array:
        order = self._order(len(shape))
        return jnp.stack(parts).reshape([shape[d] for d in order]).transpose(np.argsort(order))


class Windows(NamedTuple):
    """Turns a convolution's input into `(batch, *positions, groups, features, *window)`."""

    size: tuple[int, ...]
    strides: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    dilations: tuple[tuple[int, ...], tuple[int, ...]]
    order: tuple[int, ...]
    groups: int

    def apply(self, x: jax.Array) -> jax.Array:
        x = x.transpose(self.order)
        geometry = self.size, self.strides, self.padding, *self.dilations
        x = lax.conv_general_dilated_patches(x, *geometry, precision=lax.Precision.HIGHEST)
        x = jnp.moveaxis(x, 1, -1)
        return x.reshape(*x.shape[:-1], self.groups, -1, *self.size)


class DotView(NamedTuple):
    """A matmul, ragged matmul or convolution, restated as a `dot_general`.

    Attributes:
        coordinates: The weight's coordinates, in the shape that this `dot_general` reads.
        dimensions: Its dimension numbers.
        windows: For a convolution, what makes the other operand.
        routed: Whether the other operand's rows are shared out among the weight's matrices.
    """

    coordinates: list[np.ndarray]
    dimensions: DimensionNumbers
    windows: Windows | None = None
    routed: bool = False


def _dot_view(product: CapturedProduct) -> DotView | None:
    name, params = product.eqn.primitive.name, product.eqn.params
    if name == "dot_general":
        return DotView(product.coordinates, params["dimension_numbers"])
    if product.side != 1:
        return None
    if name == "conv_general_dilated":
        return _convolution(product.coordinates, params)
    numbers = params["ragged_dot_dimension_numbers"]
    contracting, batch = numbers.dot_dimension_numbers
    if batch[0] or not numbers.rhs_group_dimensions or operand_types(product.eqn)[0].ndim != 2:
        return None
    dimensions = contracting, ((), numbers.rhs_group_dimensions)
    return DotView(product.coordinates, dimensions, routed=True)


def _convolution(coordinates: list[np.ndarray], params: dict[str, Any]) -> DotView | None:
    if params["batch_group_count"] != 1:
        return None
    order, (outputs, *contracting), _ = params["dimension_numbers"]
    shape, groups = coordinates[0].shape, params["feature_group_count"]
    size = tuple(shape[d] for d in contracting[1:])
    dilations = params["lhs_dilation"], params["rhs_dilation"]
    windows = Windows(size, params["window_strides"], params["padding"], dilations, order, groups)
    grouped = [x.reshape(*shape[:outputs], groups, -1, *shape[outputs + 1 :]) for x in coordinates]
    first = len(size) + 2
    of_inputs = tuple(range(first, first + len(contracting)))
    of_weight = tuple(d + (d > outputs) for d in contracting)
    return DotView(grouped, ((of_inputs, of_weight), ((first - 1,), (outputs,))), windows)


class ProductUse(NamedTuple):
    """A product that contracts one entire axis of a weight.

    Attributes:
        product: Where it happens.
        view: The same product as a `dot_general`.
        axis: The weight's contracted axis, from the end.
        columns: For each matrix in the product, the indices of the weight's columns in it.
        weight: How the weight's operand becomes those matrices.
        inputs: The same for the other operand.
    """

    product: CapturedProduct
    view: DotView
    axis: int
    columns: np.ndarray
    weight: Arrangement
    inputs: Arrangement

    @property
    def groups(self) -> list[tuple[int, bytes]]:
        """Identifies each matrix, so that the inputs of all its uses can be added up."""
        return [(self.product.leaf, columns.tobytes()) for columns in self.columns]


def find_uses(
    products: list[CapturedProduct], shapes: dict[int, tuple[int, ...]], given: dict[int, int]
) -> list[ProductUse]:
    """A weight's axis is the given one, or else that of its first product. Others are ignored."""
    axes, uses = dict(given), []
    for product in products:
        if (view := _dot_view(product)) is None:
            continue
        shape = shapes[product.leaf]
        own = list(range(-1, -len(shape) - 1, -1))
        if view.windows:  # the longest of the features and the window fills blocks best
            own.sort(key=lambda axis: -shape[axis])
        candidates = [axes[product.leaf]] if product.leaf in axes else own
        if use := next(filter(None, (_use(product, view, shape, a) for a in candidates)), None):
            axes[product.leaf] = use.axis
            uses.append(use)
    return uses


def _use(
    product: CapturedProduct, view: DotView, shape: tuple[int, ...], axis: int
) -> ProductUse | None:
    """The product as a use of the weight along `axis`, if that is what it contracts."""
    (contracting, batch), side = view.dimensions, product.side
    along, rows = view.coordinates[axis], shape[axis]
    if not along.size or rows == 1:
        return None
    # Contracted dimensions that belong to other axes, such as heads, count as separate matrices.
    strides = [_stride(along, d) for d in contracting[side]]
    pairs = sorted(range(len(strides)), key=lambda n: -strides[n] or -math.inf)
    if math.prod(along.shape[contracting[side][n]] for n in pairs if strides[n]) != rows:
        return None
    count = math.prod(along.shape[d] for d in (*batch[side], *contracting[side])) // rows
    weight, inputs = (
        Arrangement((*batch[s], *(contracting[s][n] for n in pairs)), count, rows)
        for s in (side, 1 - side)
    )
    inputs = inputs._replace(matrices=1) if view.routed else inputs
    grids = [weight.apply(x) for x in view.coordinates]
    if (grids.pop(axis) != np.arange(rows)[:, None]).any():
        return None
    if any((grid != grid[:, :1]).any() for grid in grids):
        return None
    columns = np.ravel_multi_index([grid[:, 0] for grid in grids], np.delete(shape, axis).tolist())
    return ProductUse(product, view, axis, columns, weight, inputs)


def _stride(x: np.ndarray, dimension: int) -> int:
    """How much the coordinates grow with the first step along a dimension."""
    second = tuple(min(int(d == dimension), n - 1) for d, n in enumerate(x.shape))
    return int(x[second] - x[(0,) * x.ndim])
