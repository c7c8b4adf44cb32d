"""What `autocast` needs to know of an equation that multiplies matrices."""

import re
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from jaxlowp._jax.jaxprs import operand_types
from jaxlowp._jax.names import PRODUCTS
from jaxlowp.codec.dtypes import is_float
from jaxlowp.ops.products.primitive import product_p
from jaxlowp.quant.array import is_quantized

# The precisions and algorithms that are there to read more bits than a 16-bit float has.
_PRECISE = re.compile(r"highest|float32|f32_f32_f32|f64_f64_f64|(bf16_bf16|tf32_tf32)_f32_x\d")
_FLOAT16_BITS = 11  # significant ones


def is_product(eqn: JaxprEqn) -> bool:
    """Whether it is a product or a convolution that has floats to narrow."""
    if eqn.primitive.name not in PRODUCTS:
        return eqn.primitive is product_p
    dtypes = [aval.dtype for aval in operand_types(eqn)[:2]]
    return all(is_float(dtype) and dtype.itemsize >= 2 for dtype in dtypes)


def float_operands(eqn: JaxprEqn) -> list[int]:
    if eqn.primitive is not product_p:
        return [0, 1]
    return [] if is_quantized(eqn.params["structure"].unflatten(eqn.invars).x) else [0]


def asks_for_precision(eqn: JaxprEqn) -> bool:
    own = eqn.params["config"].precision if eqn.primitive is product_p else eqn.params["precision"]
    return any(map(is_precise, own if type(own) is tuple else [own]))


def is_precise(precision: Any) -> bool:
    if isinstance(precision, lax.DotAlgorithm):
        sides = (
            (precision.lhs_precision_type, precision.lhs_component_count),
            (precision.rhs_precision_type, precision.rhs_component_count),
        )
        return any((jnp.finfo(dtype).nmant + 1) * parts > _FLOAT16_BITS for dtype, parts in sides)
    return bool(_PRECISE.fullmatch(str(getattr(precision, "name", precision)).lower()))
