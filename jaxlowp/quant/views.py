"""Rearranges a quantized array without decoding it. Each function returns None if it cannot."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxlowp._types import Array, Axes
from jaxlowp.codec.codes import to_codes
from jaxlowp.codec.number import NAN, positive
from jaxlowp.codec.packing import group_size, packed_size
from jaxlowp.codec.rounding import NEAREST, to_float32
from jaxlowp.quant.array import (
    QuantizedArray,
    assemble,
    blocks_of,
    scaling_of,
    shared_axes,
    stored_scaling,
    unshared,
    with_leaves,
)
from jaxlowp.quant.blocks import Blocks, can_share_scales, spans_matrix
from jaxlowp.quant.scales import block_scale, float_scale
from jaxlowp.quant.scheme import Scheme

_SHORTEST_BLOCK = 4  # below this, the scales would weigh about as much as the floats


def window(q: QuantizedArray, axis: int, start: int | jax.Array, size: int) -> QuantizedArray:
    """Slices `size` elements from `start`, which may be traced but begins a block and a byte."""
    blocks, bits = blocks_of(q), q.scheme.element.bits

    def part(x: jax.Array, numerator: int = 1, denominator: int = 1) -> jax.Array:
        length = -(-size * numerator // denominator)
        return lax.dynamic_slice_in_dim(x, start // denominator * numerator, length, axis)

    group, scaling = group_size(bits), stored_scaling(q)
    data = part(q.data, packed_size(group, bits), group) if axis == blocks.axis else part(q.data)
    if block := blocks.nominal.get(axis, 1):
        scaling = scaling.map_blocks(lambda x: part(x, 1, block))
    if q.tensor_scale is not None and axis < q.tensor_scale.ndim:
        scaling = scaling._replace(tensor_scale=part(q.tensor_scale))
    shape = (*q.shape[:axis], size, *q.shape[axis + 1 :])
    return assemble(data, scaling, shape, q.scheme, q.axis, q.dtype)


def transpose(q: QuantizedArray, order: Axes) -> QuantizedArray:
    """Transposes within the same scheme, so it refuses to move axes that index scaled matrices."""
    scheme, leading = q.scheme, 0 if q.tensor_scale is None else q.tensor_scale.ndim
    leading = max(leading, q.ndim - 2) if spans_matrix(scheme) else leading
    if order[:leading] != tuple(range(leading)):
        raise ValueError(f"{scheme.name} has scales for each trailing matrix; use .mT, not .T.")
    if isinstance(scheme.block, tuple) and order[-1] != q.ndim - 1:
        scheme = dataclasses.replace(scheme, block=scheme.block[::-1])

    def permute(leaf: jax.Array) -> jax.Array:
        return jnp.transpose(leaf, order)

    moved = with_leaves(q, permute(q.data), stored_scaling(q).map_blocks(permute))
    return dataclasses.replace(moved, scheme=scheme, axis=order.index(q.axis % q.ndim) - q.ndim)


def untiled(q: QuantizedArray, axis: int) -> QuantizedArray:
    """Restates tiles as blocks along one of their axes, by repeating the scales."""
    blocks = Blocks((q := unshared(q)).shape, q.scheme, q.axis)
    for other, size in blocks.sizes.items():
        if other != axis % q.ndim:
            q = _repeat_scales(q, other, size, q.shape[other])
    scheme = dataclasses.replace(q.scheme, block=blocks.nominal[axis % q.ndim] or "axis")
    return dataclasses.replace(q, scheme=scheme, axis=axis)


def with_local_scales(q: QuantizedArray) -> QuantizedArray:
    """Folds any tiles and tensor scale into the block scales, so that each row stands alone."""
    q = unshared(q)
    if q.scheme.tensor_scale:
        scaling, scheme = scaling_of(q), q.scheme
        if scheme.tensor_scale == "multiply":
            scales = float_scale(scaling, scheme)
        else:
            scales = to_float32(block_scale(scaling, scheme))
        scheme = Scheme(
            scheme.element, scheme.block, zero_point=scheme.zero_point, hadamard=scheme.hadamard
        )
        q = dataclasses.replace(q, scales=scales, tensor_scale=None, scheme=scheme)
    return untiled(q, q.axis) if spans_matrix(q.scheme) else q


def cuttable(q: QuantizedArray, axis: int, step: int) -> QuantizedArray | None:
    """Restates `q` so that a cut at any multiple of `step` splits no block and no byte."""
    if step % Blocks(q.shape, q.scheme, q.axis).unit(axis) == 0:
        return q
    return _refined(q, step) if axis == q.axis % q.ndim else with_local_scales(q)


def joinable(q: QuantizedArray, axis: int) -> QuantizedArray | None:
    """Restates `q` so that its leaves can be concatenated with others like them along an axis."""
    return _refined(q, q.shape[axis]) if axis == q.axis % q.ndim else with_local_scales(q)


def joined(parts: list[QuantizedArray], axis: int) -> QuantizedArray | None:
    """`jnp.concatenate`, of arrays whose blocks run along the same axis in the same scheme."""
    if len({shared_axes(q) for q in parts}) > 1 or axis - parts[0].ndim in shared_axes(parts[0]):
        parts = list(map(unshared, parts))
    first = parts[0]
    if len({(q.scheme, q.axis, q.dtype) for q in parts}) > 1:
        return None
    shape = (*first.shape[:axis], sum(q.shape[axis] for q in parts), *first.shape[axis + 1 :])
    if axis == first.axis % first.ndim:
        step = math.gcd(*(q.shape[axis] for q in parts))
        refined = [_refined(q, step) for q in parts]
        if any(q is None or q.scheme != refined[0].scheme for q in refined):  # type: ignore[union-attr]
            return None
        parts = refined  # type: ignore[assignment]
    elif axis >= first.ndim - 2 and (first.scheme.tensor_scale or spans_matrix(first.scheme)):
        parts = list(map(with_local_scales, parts))
    q = jax.tree.map(lambda *leaves: jnp.concatenate(leaves, axis), *parts)
    return assemble(q.data, stored_scaling(q), shape, q.scheme, q.axis, q.dtype)


def transposed(q: QuantizedArray, order: Axes) -> QuantizedArray:
    if q.scheme.block == "tensor" and shared_axes(q):
        q = _by_channel(q)
    stays_stacked = order[:-2] == tuple(range(q.ndim - 2)) or _is_by_channel(q)
    return transpose(q if stays_stacked else with_local_scales(q), order)


def reshaped(q: QuantizedArray, shape: tuple[int, ...]) -> QuantizedArray | None:
    kept = max(2, -q.axis, *(-axis for axis in shared_axes(q)))
    if shape[-kept:] == q.shape[-kept:] and min(len(shape), q.ndim) >= kept:
        stack = q.ndim - kept
        return jax.tree.map(lambda x: x.reshape(shape[:-kept] + x.shape[stack:]), q)
    if (regrouped := _regrouped(q, shape)) is not None:
        return regrouped
    length, stride = q.shape[q.axis], math.prod(q.shape[q.axis :][1:])
    axes = [a for a in range(-len(shape), 0) if shape[a] > 1 and math.prod(shape[a:][1:]) == stride]
    if not axes or length < 2:
        return None
    axis, size = axes[0], shape[axes[0]]
    lines = with_local_scales(q) if size == length else _refined(q, math.gcd(size, length))
    if lines is None:
        return None

    def reshape(x: jax.Array) -> jax.Array:
        return x.reshape(*shape[:axis], x.shape[q.axis] * size // length, *shape[axis:][1:])

    return _map_lines(reshape, lines, shape, axis)


def _is_by_channel(q: QuantizedArray) -> bool:
    return q.scheme.block == "axis" and not q.scheme.tensor_scale


def _by_channel(q: QuantizedArray) -> QuantizedArray:
    """Restates one scale for each matrix as one for each line, which the lines share."""
    return dataclasses.replace(q, scheme=dataclasses.replace(q.scheme, block="axis"))


def _regrouped(q: QuantizedArray, shape: tuple[int, ...]) -> QuantizedArray | None:
    """Reshapes bytes whose scales span whole axes, so that they still factor out of a matmul."""
    if (
        not can_share_scales(q.scheme)
        or q.scheme.element.bits != 8
        or q.scheme.hadamard
        or not q.size
    ):
        return None
    old = list(zip(spans(q.shape), q.scales.shape, strict=True))
    counts = []
    for size, new in zip(shape, spans(shape), strict=True):
        kinds = {count > 1 for span, count in old if overlap(span, new)}
        if len(kinds) > 1:
            return None
        counts.append(size if True in kinds else 1)
    spanned = [a for a in range(-len(shape), 0) if counts[a] == 1 < shape[a]]
    if not spanned or math.prod(counts) != q.scales.size:
        return None
    scaling = stored_scaling(q).map_blocks(lambda x: x.reshape(counts))
    return assemble(
        q.data.reshape(shape), scaling, shape, _by_channel(q).scheme, spanned[-1], q.dtype
    )


def spans(shape: Sequence[int]) -> list[tuple[int, int]]:
    """For each axis, the product of the sizes before it, without and with its own."""
    return list(itertools.pairwise(math.prod(shape[:a]) for a in range(len(shape) + 1)))


def overlap(a: tuple[int, int], b: tuple[int, int]) -> bool:
    return max(a[0], b[0]) < min(a[1], b[1])


def broadcast(q: QuantizedArray, shape: tuple[int, ...]) -> QuantizedArray | None:
    """To a shape of the same rank."""
    if shape[q.axis] != q.shape[q.axis]:
        return None

    def repeat(x: jax.Array) -> jax.Array:
        return jnp.broadcast_to(x, (*shape[: q.axis], x.shape[q.axis], *shape[q.axis :][1:]))

    return q if shape == q.shape else _map_lines(repeat, with_local_scales(q), shape, q.axis)


def sliced(
    q: QuantizedArray, axis: int, start: int | jax.Array, size: int
) -> QuantizedArray | None:
    result = cuttable(q, axis, start if isinstance(start, int) else 1)
    return None if result is None else window(result, axis, start, size)


def sliceable(q: QuantizedArray) -> QuantizedArray | None:
    """Restates `q` so that each leaf can be sliced along the first axis, as a scan does."""
    if q.axis == -q.ndim:
        return None
    return q if q.ndim > 2 and -q.ndim not in shared_axes(q) else with_local_scales(q)


def taken(q: QuantizedArray, ids: Array, valid: jax.Array | None) -> QuantizedArray | None:
    """`q[ids]`, with NaN wherever `valid` is false."""
    if (layers := sliceable(q)) is None:
        return None
    rows = jax.tree.map(lambda x: jnp.take(x, ids, 0, mode="clip"), layers)
    if valid is None:
        return rows
    fmt, nan = rows.scheme.scale_format, positive(jnp.int32(NAN))
    nonfinite = jnp.nan if fmt == "float32" else to_codes(nan, fmt, NEAREST, True)
    valid = lax.expand_dims(valid, range(valid.ndim, rows.ndim))
    return dataclasses.replace(rows, scales=jnp.where(valid, rows.scales, nonfinite))


def _refined(q: QuantizedArray, step: int) -> QuantizedArray | None:
    """Restates `q` with local scales and shorter blocks, whose length divides `step`."""
    q, axis = with_local_scales(q), q.axis % q.ndim
    block = Blocks(q.shape, q.scheme, axis).sizes[axis]
    finer = math.gcd(block, step)
    if step % math.lcm(group_size(q.scheme.element.bits), q.scheme.hadamard or 1) or finer < min(
        block, _SHORTEST_BLOCK
    ):
        return None
    q = _repeat_scales(q, axis, block // finer, -(-q.shape[axis] // finer))
    return dataclasses.replace(q, scheme=dataclasses.replace(q.scheme, block=finer))


def _repeat_scales(q: QuantizedArray, axis: int, times: int, count: int) -> QuantizedArray:
    def repeat(x: jax.Array) -> jax.Array:
        return lax.slice_in_dim(jnp.repeat(x, times, axis), 0, count, axis=axis)

    return with_leaves(q, q.data, stored_scaling(q).map_blocks(repeat))


def _map_lines(
    move: Callable[[jax.Array], jax.Array], q: QuantizedArray, shape: tuple[int, ...], axis: int
) -> QuantizedArray:
    data, scaling = move(q.data), stored_scaling(q).map_blocks(move)
    return assemble(data, scaling, shape, q.scheme, axis, q.dtype)
