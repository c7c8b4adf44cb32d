"""What decides how an array is quantized, and the steps that every backend then takes."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jaxlowp._types import Axes
from jaxlowp.codec.inputs import Input, Words, to_number
from jaxlowp.codec.number import as_int, pick
from jaxlowp.codec.rounding import Mode, Rounding
from jaxlowp.codec.stochastic import Noise
from jaxlowp.quant.elements import encoder
from jaxlowp.quant.leaves import Scaling
from jaxlowp.quant.scales import block_extent
from jaxlowp.quant.schedule import Schedule
from jaxlowp.quant.scheme import Scheme
from jaxlowp.quant.search import choose_scaling


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Request:
    """Checked arguments, as backends take them.

    Attributes:
        scheme: The `Scheme`.
        axis: The axis that blocks run along, from the end.
        shared: Further axes that each block spans.
        mode: The elements' rounding mode.
        noise: The source of its random bits.
        tensor_scale: One for each trailing matrix, or None for the array's own.
        keeps_positive: Whether positive values never round to zero, in a block that has no negative
            value.
        twins: The same values, computed twice more, on which to find the blocks' sizes and their
            signs. XLA writes an input to memory if it has several readers, but fuses it into one.
    """

    scheme: Scheme = dataclasses.field(metadata={"static": True})
    axis: int = dataclasses.field(metadata={"static": True})
    mode: Mode = dataclasses.field(metadata={"static": True})
    noise: Noise = None
    tensor_scale: jax.Array | None = None
    keeps_positive: bool = dataclasses.field(default=False, metadata={"static": True})
    twins: tuple[jax.Array, ...] = ()
    shared: Axes = dataclasses.field(default=(), metadata={"static": True})


def encode_blocks(
    x: Input,
    axes: Axes,
    random: jax.Array | None,
    tensor_scale: jax.Array | None,
    request: Request,
    schedule: Schedule,
) -> tuple[jax.Array, Scaling]:
    """The int32 codes and the scales of the blocks that run along `axes`.

    `random` and the request's twins are shaped like `x`, and `tensor_scale` like the scales, unless
    they are None.
    """
    dtype = np.dtype(jax.dtypes.canonicalize_dtype(x.dtype))
    n, rounding, scheme = to_number(x), Rounding(request.mode, random), request.scheme
    extents = [
        block_extent(measured, axes, scheme, schedule, signs=request.keeps_positive)
        for measured in list(map(to_number, request.twins)) or [n]
    ]
    extent = extents[0]._replace(below=extents[-1].below)
    scaling = choose_scaling(n, axes, extent, tensor_scale, scheme, dtype, rounding, schedule)
    if request.twins:
        # XLA moves a reshape past each reader, and then counts them all against fusing `x`.
        # It stops at an operand that has the shape of the blocks.
        ones = schedule.expand_per_block((as_int(scaling.scales) | 1) & 1, axes)
        n = to_number(x := x * ones.astype(dtype))  # type: ignore[operator]
    codes = encoder(scaling, axes, scheme, dtype, schedule)(n, rounding)
    if request.keeps_positive:
        assert not isinstance(x, Words)
        assert extent.below is not None
        x = x.astype(jnp.float32)
        signed = schedule.expand_per_block(pick(extent.below.is_zero, 0, 1), axes)
        codes = jnp.maximum(codes, (as_int(x > 0) - signed) * scheme.element.first_positive_code)
    return codes, scaling
