"""How a TPU or a GPU multiplies matrices, at the precision that a matmul asks for."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jaxlowp._jax.jaxprs import operand_types
from jaxlowp.codec.operations import Target, convert_float, round_array
from jaxlowp.codec.rounding import Mode
from jaxlowp.formats import FloatFormat, Format
from jaxlowp.formats.names import BFLOAT16, FLOAT16, FLOAT32, FORMATS
from jaxlowp.ops.products.primitive import contraction_size
from jaxlowp.ops.tensor_cores import INSTRUCTIONS, Chip

Device = Chip | Literal["tpu"]

_TF32 = FORMATS["tf32"]
_TPU_BFLOAT16 = FloatFormat(8, 7, subnormals=False)
_TPU_PASSES = {lax.Precision.DEFAULT: 1, lax.Precision.HIGH: 3, lax.Precision.HIGHEST: 6}
_PRESET_FORMATS = {"F16": FLOAT16, "BF16": BFLOAT16, "TF32": _TF32}
_LARGE_FOR_A_GPU = 10**7  # elements from which XLA gives a matrix and a vector to tensor cores
_FLOAT32 = np.dtype(np.float32)


class Passes(NamedTuple):
    """The operands are split into parts in one format, and so many pairs of parts are multiplied.

    Without a format, they are multiplied as they are.
    """

    format: Format | None
    products: int = 1


def passes_for(device: Device, eqn: JaxprEqn, fmt: Format | None) -> Passes | None:
    """How a matmul of values in `fmt`, if any, is done. None means plain float arithmetic."""
    dtypes, precision = [aval.dtype for aval in operand_types(eqn)[:2]], eqn.params["precision"]
    if contraction_size(eqn) <= 1:
        return None
    if isinstance(device, Chip) and fmt != FLOAT32 and fmt in map(FORMATS.get, INSTRUCTIONS):
        return Passes(fmt)
    if np.float64 in dtypes and fmt is None:
        return None
    if isinstance(precision, lax.DotAlgorithm | lax.DotAlgorithmPreset):
        if precision is not lax.DotAlgorithmPreset.DEFAULT:
            return _algorithm(precision)
        precision = None
    levels = precision if isinstance(precision, tuple) else [precision]
    count = max(_TPU_PASSES[level or lax.Precision.DEFAULT] for level in levels)
    rows, columns = _free_sizes(eqn)
    if not isinstance(device, Chip):
        return None if 1 in (rows, columns) else Passes(_TPU_BFLOAT16, count)
    if len({INSTRUCTIONS.get(dtype.name) for dtype in dtypes}) == 1 and dtypes[0].itemsize < 4:
        return Passes(None)
    is_small = (rows + columns) * contraction_size(eqn) < _LARGE_FOR_A_GPU
    is_reduction = rows == columns == 1 or (1 in (rows, columns) and is_small)
    return None if count == 6 or device.tf32 is None or is_reduction else Passes(_TF32)


def _algorithm(algorithm: Any) -> Passes | None:
    if isinstance(algorithm, lax.DotAlgorithm):
        dtype, count = np.dtype(algorithm.lhs_precision_type), algorithm.num_primitive_operations
        return (
            None
            if dtype.itemsize >= 4
            else Passes(FORMATS[dtype.name] if dtype.itemsize == 2 else None, count)
        )
    if "F8" in algorithm.name:
        return Passes(None)
    if (fmt := _PRESET_FORMATS.get(algorithm.name.split("_")[0])) is None:
        return None
    return Passes(fmt, int(algorithm.name[-1]) if "_X" in algorithm.name else 1)


def sums_in_float32(eqn: JaxprEqn) -> bool:
    """Whether a matmul's algorithm, if it has one, has the only accumulator that we model."""
    accumulates_in = getattr(eqn.params["precision"], "accumulation_type", None)
    return accumulates_in is None or np.dtype(accumulates_in).itemsize >= 4


def _free_sizes(eqn: JaxprEqn) -> tuple[int, ...]:
    """The rows and columns of a `dot_general`'s result. Other matmuls never count as vectors."""
    if eqn.primitive.name != "dot_general":
        return 0, 0
    sides = zip(operand_types(eqn), *eqn.params["dimension_numbers"], strict=True)
    return tuple(
        math.prod(size for axis, size in enumerate(x.shape) if axis not in (*summed, *batch))
        for x, summed, batch in sides
    )


def in_passes(
    multiply: Callable[[jax.Array, jax.Array], jax.Array],
    operands: Sequence[jax.Array],
    passes: Passes,
) -> jax.Array:
    """Adds the products of the parts in float32, as XLA's GPU compiler does: the largest last."""
    if passes.format is None:
        return multiply(*operands)
    pieces = {1: 1, 3: 2}.get(passes.products, 3)
    a, b = (_split(x, passes.format, pieces) for x in operands)
    pairs = sorted(np.ndindex(pieces, pieces), key=sum)[1 : passes.products]
    if not pairs:
        return multiply(a[0], b[0])
    small = functools.reduce(jnp.add, (multiply(a[i], b[j]) for i, j in reversed(pairs)))
    return jnp.where(jnp.isnan(small), 0, small) + multiply(a[0], b[0])


def _split(x: jax.Array, fmt: Format, pieces: int) -> list[jax.Array]:
    """Parts that add up to about `x`. The leading ones are truncated, and the last is rounded."""
    dtype = jnp.dtype(fmt.name) if fmt.name in INSTRUCTIONS else _FLOAT32
    rest, parts = convert_float(x, _FLOAT32), []
    for _ in range(pieces - 1):
        parts.append(round_array(rest, Target(fmt, "toward_zero"), None, _FLOAT32))
        rest = jnp.where(jnp.isfinite(rest), rest, 0) - jnp.where(jnp.isfinite(rest), parts[-1], 0)
    last: Mode = "nearest_away" if fmt == _TF32 else "nearest_even"
    return [
        *(convert_float(part, dtype) for part in parts),
        round_array(rest, Target(fmt, last), None, dtype),
    ]
