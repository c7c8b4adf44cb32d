"""Codes of table formats, by a search among the least numbers that round to each entry.

A number's place is a signed integer that is ordered like the values: float32's magnitude bits, and
32 more after a binary point. The host works out the places of the thresholds exactly.
"""

import functools
import itertools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxlowp.codec.number import (
    IMPLICIT,
    INF,
    LEAST_EXPONENT,
    SIGN,
    Number,
    as_int,
    as_uint,
    exponent_field,
    float_of,
    from_float32,
    pick,
    significand,
)
from jaxlowp.codec.rounding import Mode, Rounding, shift_left, to_float32
from jaxlowp.codec.stochastic import draws_far
from jaxlowp.formats import TableFormat

_MOST_SELECTED = 32  # Up to this many entries, selects replace gathers, which kernels lack.
_PLACE_BITS = 56  # significant ones
_BUCKET_SHIFT = 16  # A first gather, by the top bits of a place, saves most steps of the search.


def encode(n: Number, fmt: TableFormat, rounding: Rounding, saturate: bool) -> jax.Array:
    if rounding.random is None:
        return _search(n, _thresholds(fmt, rounding.mode))
    below = _search(n, _thresholds(fmt, "down")[:-1])
    low, high = decode(below, fmt), decode(below + 1, fmt)
    # As in the other formats, larger random bits round away from zero.
    near, far = (
        from_float32(jnp.where(low.negative, to_float32(a), to_float32(b)))
        for a, b in ((high, low), (low, high))
    )
    return below + as_int(n.is_nan | (low.negative ^ draws_far(n, near, far, rounding.random)))


def decode(code: jax.Array, fmt: TableFormat) -> Number:
    table = np.array(fmt.values, np.float32).view(np.int32)
    table = np.pad(table, (0, (1 << fmt.bits) - len(table)), "edge")
    if len(table) > _MOST_SELECTED:
        return from_float32(float_of(_gather(table, code & (len(table) - 1))))
    bits = [(code & (1 << bit)) != 0 for bit in reversed(range(fmt.bits))]
    return from_float32(float_of(_select(table, bits)))


def _select(
    table: np.ndarray, index_bits: Sequence[jax.Array], part: slice = slice(None)
) -> jax.Array:
    """The entry of part of an int32 table, at the index whose bits, from the top, are given."""
    entries = table[part].tolist()
    for is_set in reversed(index_bits):
        entries = [pick(is_set, b, a) for a, b in zip(entries[::2], entries[1::2], strict=True)]
    return entries[0]


def _gather(table: np.ndarray, index: jax.Array) -> jax.Array:
    sharding = jax.typeof(index).sharding
    return (
        jnp.asarray(table)
        .at[index]
        .get(
            mode="promise_in_bounds",
            wrap_negative_indices=False,
            out_sharding=sharding if sharding.mesh.explicit_axes else None,
        )
    )


def _search(n: Number, thresholds: Sequence[int]) -> jax.Array:
    """Counts the thresholds that each number reaches. NaN reaches them all."""
    whole, fraction = _places(n)
    steps = len(thresholds).bit_length()
    padded = np.array([*thresholds, *[(INF + 1) << 32] * (1 << steps)], np.int64)
    if fraction is None:
        padded += (1 << 32) - 1
    wholes, fractions = (padded >> 32).astype(np.int32), padded.astype(np.int32) ^ SIGN

    def reaches(look_up: Callable[[np.ndarray], jax.Array]) -> jax.Array:
        if fraction is None:
            return whole >= look_up(wholes)
        return whole - as_int(fraction < look_up(fractions)) >= look_up(wholes)

    if len(thresholds) < _MOST_SELECTED:
        found: list[jax.Array] = []
        for bit in reversed(range(steps)):
            middles = slice((1 << bit) - 1, 1 << steps, 2 << bit)
            found.append(reaches(functools.partial(_select, index_bits=found, part=middles)))
        return functools.reduce(
            lambda code, is_set: 2 * code + as_int(is_set), found, jnp.zeros_like(whole)
        )
    edges = np.arange(SIGN, 1 - SIGN, 1 << _BUCKET_SHIFT)
    starts = np.searchsorted(wholes[: len(thresholds)], edges).astype(np.int32)
    code = _gather(starts, (whole >> _BUCKET_SHIFT) - (SIGN >> _BUCKET_SHIFT))
    for bit in reversed(range(int(np.diff(starts).max()).bit_length())):
        code += as_int(reaches(functools.partial(_gather, index=code + ((1 << bit) - 1)))) << bit
    return code


def _places(n: Number) -> tuple[jax.Array, jax.Array | None]:
    """Each number's place, rounded down, and any fraction with its top bit flipped."""
    negative, size, tail = n.negative & ~n.is_nan, jnp.minimum(n.magnitude, INF), n.tail
    if n.normalized:
        left = jnp.minimum(exponent_field(size) - 1, 0)
        head = as_uint(pick(n.is_zero, 0, significand(size)))
        old = jnp.zeros_like(head) if tail is None else tail
        lost = shift_left(old, jnp.maximum(left + 32, 0)) != 0
        lost |= shift_left(head, jnp.maximum(left + 64, 0)) != 0
        tail = shift_left(head, left + 32) | shift_left(old, left) | as_uint(lost)
        size = pick(size < IMPLICIT, as_int(shift_left(head, left)), size)
    if tail is None:
        return pick(negative, -size, size), None
    rest = as_int(tail)
    return pick(negative, -size - as_int(rest != 0), size), pick(negative, -rest, rest) ^ SIGN


@functools.lru_cache(maxsize=64)
def _thresholds(fmt: TableFormat, mode: Mode) -> tuple[int, ...]:
    """For each entry but the first, the place of the least number that rounds to it."""
    # In halves of float32's smallest step, every entry and midpoint is an integer.
    entries = [int(value * 2.0 ** (1 - LEAST_EXPONENT)) for value in fmt.values]
    found = []
    for index, (low, high) in enumerate(itertools.pairwise(entries)):
        middle, from_odd = (low + high) // 2, index % 2 == 1
        edge, is_excluded = {
            "nearest_even": (middle, not from_odd),
            "nearest_away": (middle, middle < 0),
            "toward_zero": (high, False) if middle > 0 else (low, True) if middle else (0, False),
            "up": (low, True),
            "down": (high, False),
            "odd": (high, False) if from_odd else (low, True),
        }[mode]
        found.append(_place(edge) + is_excluded)
    return tuple(found)


def _place(halves: int) -> int:
    """The place of a number of halves of float32's smallest step, rounded to odd as tails are."""
    size = abs(halves) << 31
    dropped = max(size.bit_length() - _PLACE_BITS, 0)
    kept = (size >> dropped) | bool(size % (1 << dropped))
    return ((dropped << (_PLACE_BITS - 1)) + kept) * (-1 if halves < 0 else 1)
