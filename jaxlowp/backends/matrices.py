"""What kernels can take, and how operands become the stacks of matrices that they work on."""

import math
from collections.abc import Callable

import jax
from jax import lax
from jax.export import is_symbolic_dim

from jaxlowp.codec.stochastic import Seed
from jaxlowp.formats.names import FORMATS
from jaxlowp.quant import views
from jaxlowp.quant.array import QuantizedArray
from jaxlowp.quant.contraction import Contraction, ProductConfig
from jaxlowp.quant.request import Request
from jaxlowp.quant.scheme import Scheme

_TABLES = FORMATS["nf4"], FORMATS["iq4_nl"]  # longer ones need gathers, which kernels lack
_SHORTEST, _NARROWEST = 256, 128  # a smaller matrix would leave most of a tile empty


def has_plain_blocks(shape: tuple[int, ...], scheme: Scheme, axis: int) -> bool:
    """Whether these are large matrices, with short blocks of nibbles or bytes along one axis."""
    if len(shape) < 2 or axis < -2 or not _can_index(math.prod(shape)):
        return False
    length = shape[axis]
    width = shape[-1] if axis == -2 else math.prod(shape[:-1])
    return (
        scheme.block in (16, 32, 64, 128)
        and scheme.element.bits in (4, 8)
        and (scheme.element.grid is not None or scheme.element in _TABLES)
        and length % 2 == 0
        and length >= _SHORTEST
        and width >= _NARROWEST
    )


def has_positive_scales_alone(scheme: Scheme) -> bool:
    """Whether the scheme has no signed scales or float zero points, which some kernels lack."""
    return not scheme.signed_scales and scheme.zero_point != "float"


def is_one_pass(request: Request) -> bool:
    """Whether a block's codes depend only on its values and their indices, with no search."""
    searches = request.scheme.scale_rule == "mse"
    return not (searches or request.twins) and isinstance(request.noise, Seed | None)


def is_matrix_product(x: jax.Array, config: ProductConfig) -> bool:
    """Whether the weight is a stack of matrices, multiplied at the device's usual precision."""
    (_, contracting), (_, batch), (_, rank) = config.axes
    usual = config.precision in (None, "default", lax.Precision.DEFAULT)
    # Only an algorithm would change how 16-bit floats are multiplied.
    same = x.dtype.itemsize == 2 and config.precision in (*lax.Precision, "high", "highest")
    matrices = rank >= 2 and len(contracting) == 1 and batch == tuple(range(rank - 2))
    return (usual or same) and matrices and _can_index(x.size)


def _can_index(size: int) -> bool:
    return not is_symbolic_dim(size) and 0 < size < 2**31


def flatten_left_operand(x: jax.Array, axes: Contraction) -> tuple[jax.Array, Callable]:
    """Reshapes `x` to (stack, rows, contraction). Also returns a function to reshape the result."""
    batch, free, contracting = axes.batch[0], axes.free(0), axes.contracting[0]
    stack, rows = ([x.shape[a] for a in group] for group in (batch, free))
    shape = math.prod(stack), math.prod(rows), -1
    matrices = x.transpose(batch + free + contracting).reshape(shape)
    return matrices, lambda out: out.reshape(*stack, *rows, -1)


def tiles_as_blocks(q: QuantizedArray, axis: int) -> QuantizedArray:
    """Restates tiles of bytes as blocks along one of their axes, by repeating the scales."""
    tiled = isinstance(q.scheme.block, tuple) and q.ndim > 1 and q.scheme.element.bits == 8
    return views.untiled(q, axis) if tiled else q


def as_matrix_product(x: jax.Array, q: QuantizedArray, config: ProductConfig) -> tuple | None:
    """Restates a matmul whose weight has over two axes, such as attention heads, as a 2-D one.

    Returns the new arguments and the shape of the original result, or None if it cannot.
    """
    (left, right), free = config.axes.contracting, config.axes.free(1)
    if q.ndim < 3 or config.axes.batch[1] or not (free and right) or not _can_index(x.size):
        return None
    right, left = zip(*sorted(zip(right, left, strict=True)), strict=True)
    groups = sorted([right, free])
    if groups[0] + groups[1] != tuple(range(q.ndim)):
        return None
    matrix = views.reshaped(q, tuple(math.prod(q.shape[a] for a in group) for group in groups))
    if matrix is None:
        return None
    rows = x.transpose(config.axes.free(0) + left).reshape(-1, matrix.shape[groups.index(right)])
    axes = Contraction(((1,), (groups.index(right),)), ((), ()), (2, 2))
    shape = (*(x.shape[a] for a in config.axes.free(0)), *(q.shape[a] for a in free))
    return (rows, matrix, config._replace(axes=axes)), shape
