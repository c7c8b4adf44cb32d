"""Everything that decides how an array is quantized."""

import dataclasses
from typing import Any

import jax

from jaxlowp.codec.stochastic import Noise
from jaxlowp.quant.scheme import Scheme


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Request:
    """Checked arguments, as backends take them.

    Attributes:
        scheme: The `Scheme`.
        axis: The axis that blocks run along, from the end.
        mode: The elements' rounding mode.
        noise: The source of its random bits.
        tensor_scale: One for each trailing matrix, or None for the array's own.
        keeps_positive: None, or an int32 that is 1 if no positive float element may round to zero.
    """

    scheme: Scheme = dataclasses.field(metadata={"static": True})
    axis: int = dataclasses.field(metadata={"static": True})
    mode: str = dataclasses.field(metadata={"static": True})
    noise: Noise = None
    tensor_scale: Any = None
    keeps_positive: Any = None
