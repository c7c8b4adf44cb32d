"""Matmuls of an array that is stored after a Hadamard transform, without transforming it back."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxlowp._types import Axes
from jaxlowp.ops.convert import straight_through
from jaxlowp.ops.meshes import with_out_types
from jaxlowp.ops.quantize import dequantize
from jaxlowp.quant.array import AnyArray, QuantizedArray, is_quantized
from jaxlowp.quant.contraction import Contraction
from jaxlowp.quant.recipe import Operand
from jaxlowp.quant.rotation import as_rotated, rotate, without_rotation


def rotation_of(x: AnyArray | None) -> tuple[int, int] | None:
    """The size and the axis of an array's transform, if it has one."""
    return (x.scheme.hadamard, x.axis % x.ndim) if is_quantized(x) and x.scheme.hadamard else None


def _rotated(x: Any, size: int, axis: int) -> Any:
    if x is None:
        return None
    x = x.astype(np.float32) if x.dtype == np.float16 else x  # which the sums could overflow
    return with_out_types(lambda x: rotate(x, size, axis), jax.typeof(x))(x)


def in_rotated_space(
    x: jax.Array,
    operand: Operand | None,
    w: jax.Array | None,
    packed: QuantizedArray | None,
    contracting: tuple[Axes, Axes],
) -> tuple[jax.Array, Operand | None, jax.Array | None, QuantizedArray | None]:
    """Gives activations the weight's transform, so that they are quantized with outliers spread."""
    size, axis = rotation_of(packed) or (0, -1)
    if not operand or axis not in contracting[1] or operand.scheme.hadamard not in (None, size):
        return x, operand, w, packed
    assert packed is not None
    x = _rotated(x, size, contracting[0][contracting[1].index(axis)])
    operand = operand._replace(scheme=without_rotation(operand.scheme))
    return x, operand, _rotated(w, size, axis), as_rotated(packed)


def rotated_product(
    pair: list[Any], floats: list[Any], axes: Contraction, multiply: Callable[..., jax.Array]
) -> jax.Array:
    """Takes the transform off one operand, and calls `multiply(a, b, floats)` for the rest."""
    side = int(rotation_of(pair[1]) is not None)
    q, other = pair[side], pair[1 - side]
    size, axis = q.scheme.hadamard, q.axis % q.ndim

    def decode(side: int) -> None:
        values, source = dequantize(pair[side]), floats[side]
        pair[side] = values if source is None else straight_through(source, values)
        floats[side] = None

    def turn(side: int, axis: int) -> None:
        x = pair[side]
        pair[side] = as_rotated(x) if is_quantized(x) else _rotated(x, size, axis)
        floats[side] = _rotated(floats[side], size, axis)

    if axis in axes.free(side):
        turn(side, axis)
        position = axes.result_axes(side)[axes.free(side).index(axis)]
        return _rotated(multiply(*pair, tuple(floats)), size, position)
    partner = dict(zip(axes.contracting[side], axes.contracting[1 - side], strict=True)).get(axis)
    differs = is_quantized(other) and rotation_of(other) != (size, partner)
    if partner is None or (differs and other.size > q.size):
        decode(side)
    else:
        if differs:
            decode(1 - side)
        turn(side, axis)
        turn(1 - side, partner)
    return multiply(*pair, tuple(floats))
