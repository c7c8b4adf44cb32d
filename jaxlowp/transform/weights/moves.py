"""Describes equations that only move or cast elements as sequences of five simple moves."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jaxlowp._jax.jaxprs import operand_types, operation_name
from jaxlowp._jax.names import IDENTITIES
from jaxlowp._types import Array, Axes, Index
from jaxlowp.codec.inputs import int32_indices
from jaxlowp.quant.contraction import inverse

# The caller checks that a `reduce_precision` drops no bits.
_IDENTITIES = IDENTITIES | {"reduce_precision"}


class Transpose(NamedTuple):
    order: Axes


class Reshape(NamedTuple):
    shape: tuple[int, ...]


class Broadcast(NamedTuple):
    """Repeats axes of length 1."""

    shape: tuple[int, ...]


class Slice(NamedTuple):
    axis: int
    start: int | jax.Array
    size: int


class Take(NamedTuple):
    """Indexes the first axis. The ids are clipped, and `valid` says which were in range."""

    ids: Array
    valid: jax.Array | None = None


Move = Transpose | Reshape | Broadcast | Slice | Take


def as_moves(eqn: JaxprEqn, indices: Sequence[Any]) -> list[list[Move]] | None:
    """For each result, the moves that produce it from the first operand, or None.

    `indices` are the equation's other operands.
    """
    source = operand_types(eqn)[0]
    params, shapes = eqn.params, [getattr(v.aval, "shape", ()) for v in eqn.outvars]
    match operation_name(eqn):
        case name if name in _IDENTITIES and not indices:
            return [[]]
        case "convert_element_type" if jnp.issubdtype(params["new_dtype"], jnp.floating):
            return [[]]
        case "transpose":
            return [[Transpose(tuple(params["permutation"]))]]
        case "reshape" if params["dimensions"] is not None:
            return [[Transpose(tuple(params["dimensions"])), Reshape(shapes[0])]]
        case "reshape" | "squeeze":
            return [[Reshape(shapes[0])]]
        case "broadcast_in_dim":
            old = dict(zip(params["broadcast_dimensions"], source.shape, strict=True))
            expanded = tuple(old.get(a, 1) for a in range(len(shapes[0])))
            return [[Reshape(expanded), Broadcast(shapes[0])]]
        case "slice":
            strides = params["strides"] or [1] * source.ndim
            return [slices(source.shape, params["start_indices"], shapes[0], strides)]
        case "dynamic_slice":
            return [slices(source.shape, indices, shapes[0], [1] * source.ndim)]
        case "split":
            axis, sizes = params["axis"], [int(size) for size in params["sizes"]]
            return [[Slice(axis, sum(sizes[:i]), size)] for i, size in enumerate(sizes)]
        case "unstack":
            return [[Slice(params["axis"], i, 1), Reshape(shape)] for i, shape in enumerate(shapes)]
        case "gather":
            return _gather(source.shape, indices[0], params)
    return None


def slices(
    shape: Sequence[int], starts: Sequence[Index], sizes: Sequence[int], strides: Sequence[int]
) -> list[Move]:
    moves: list[Move] = []
    for axis, (start, size, stride) in enumerate(zip(starts, sizes, strides, strict=True)):
        if size == shape[axis]:
            continue
        if stride > 1:
            order = _to_front(axis, len(shape))
            ids = start + stride * np.arange(size, dtype=np.int32)
            moves += [Transpose(order), Take(ids), Transpose(inverse(order))]
        elif isinstance(start, jax.core.Tracer):
            moves.append(Slice(axis, jnp.clip(int32_indices(start), 0, shape[axis] - size), size))
        else:
            moves.append(Slice(axis, min(max(int(start), 0), shape[axis] - size), size))
    return moves


def _gather(shape: tuple[int, ...], indices: Any, params: dict) -> list[list[Move]] | None:
    """The moves of a gather that only indexes one axis, or None for any other."""
    numbers, sizes = params["dimension_numbers"], params["slice_sizes"]
    cut = [a for a in range(len(shape)) if sizes[a] != shape[a]]
    indexed = len(cut) == 1 and sizes[cut[0]] == 1 and cut[0] in numbers.start_index_map
    if not indexed or numbers.operand_batching_dims:
        return None
    indices = int32_indices(indices)
    room = np.array([shape[a] - sizes[a] for a in numbers.start_index_map], np.int32)
    inside = indices.clip(0, room.reshape((1,) * (indices.ndim - 1) + (-1,)))
    fills = params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
    ids = inside[..., numbers.start_index_map.index(cut[0])]
    kept = tuple(n for a, n in enumerate(sizes) if a not in numbers.collapsed_slice_dims)
    batch = tuple(a for a in range(ids.ndim + len(kept)) if a not in numbers.offset_dims)
    take = Take(ids, (inside == indices).all(-1) if fills else None)
    first, last = _to_front(cut[0], len(shape)), inverse(batch + tuple(numbers.offset_dims))
    return [[Transpose(first), take, Reshape(ids.shape + kept), Transpose(last)]]


def _to_front(axis: int, rank: int) -> Axes:
    return (axis, *(a for a in range(rank) if a != axis))


def is_static(moves: Sequence[Move]) -> bool:
    """Whether no index among them is traced."""
    return not any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(moves))


def move_array(x: Any, moves: Sequence[Move]) -> Any:
    """Applies moves to a JAX array, or to a NumPy one, which stays a view where it can."""
    xp = x.__array_namespace__()
    for move in moves:
        match move:
            case Transpose(order):
                x = x.transpose(order)
            case Reshape(shape):
                x = x.reshape(shape)
            case Broadcast(shape):
                x = xp.broadcast_to(x, shape)
            case Slice(axis, start, size):
                x = x[(slice(None),) * axis + (slice(start, start + size),)]
            case Take(ids):
                x = x[xp.asarray(ids)]
    return x
