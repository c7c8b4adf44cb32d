"""How one leaf of an optimizer's state is kept in a block scheme."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlowp._jax.compat import manual_axes
from jaxlowp._types import Key
from jaxlowp.backends.xla import Xla
from jaxlowp.codec.codes import code_dtype
from jaxlowp.codec.number import (
    IMPLICIT,
    MANTISSA,
    SIGN,
    as_int,
    bits_of,
    from_float32,
    normalize,
)
from jaxlowp.codec.stochastic import Seed, hash_indices, seed_for
from jaxlowp.ops.meshes import shard_count
from jaxlowp.ops.packing import pack_along
from jaxlowp.ops.primitives import compiled_once, dispatch_to_backend
from jaxlowp.ops.quantize import quantize, quantize_as
from jaxlowp.quant.array import QuantizedArray, assemble
from jaxlowp.quant.blocks import Blocks, spans_matrix
from jaxlowp.quant.leaves import Scaling
from jaxlowp.quant.request import Request
from jaxlowp.quant.scales import Extent, choose_scales
from jaxlowp.quant.scheme import Scheme

Twins = tuple[jax.Array, ...]
_SHORTEST_ROW = 16  # Along a shorter row, the scales would cost too much.
_SHORTEST_BLOCK = 8
# Leaves up to this size share compiled code, which passes their floats through memory.
_SMALL = 1 << 16
# Elements need this range to hold a second moment without taking its root.
_RANGE_OF_SQUARES = 2**12


def choose_layout(
    x: jax.Array, scheme: Scheme, shard_counts: Sequence[int] | None = None
) -> tuple[Scheme, int] | None:
    """The scheme and axis for a leaf, or None if any would cut a block between its shards.

    Blocks stay inside a row where they can: the rows of a table can differ by more than the range
    of a block, and a rare row would then stop learning.

    `shard_counts` says into how many parts a partition spec divides each axis, if the scales must
    take the same spec as the codes.
    """
    shape, sharding = x.shape, jax.typeof(x).sharding
    counts = [shard_count(sharding.mesh, names) for names in sharding.spec]
    counts = list(map(math.lcm, counts, shard_counts or counts))
    shards = [n // count for n, count in zip(shape, counts, strict=True)]

    def cost(axis: int) -> tuple[bool, int]:
        in_rows = axis == -1 and shape[-1] >= _SHORTEST_ROW
        return not in_rows, math.prod(Blocks(shape, scheme, axis).scales_shape)

    for axis in [-1] if spans_matrix(scheme) else sorted(range(-1, -x.ndim - 1, -1), key=cost):
        own = scheme
        if isinstance(scheme.block, int) and shards[axis] < shape[axis]:
            block = math.gcd(scheme.block, shards[axis])
            own = dataclasses.replace(scheme, block=max(block, min(scheme.block, _SHORTEST_BLOCK)))
        elif scheme.block == "axis" and shard_counts and shard_counts[axis] > 1:
            own = dataclasses.replace(scheme, block=max(shards[axis], _SHORTEST_BLOCK))
        blocks = Blocks(shape, own, axis)
        if all(n == shape[a] or n % blocks.unit(a) == 0 for a, n in enumerate(shards)):
            return own, axis
    return None


def _takes_roots(scheme: Scheme) -> bool:
    """Whether to store square roots, since squared gradients need twice the range."""
    return scheme.element.max / scheme.element.least_positive < _RANGE_OF_SQUARES


@functools.partial(jax.jit, static_argnames="label")
def load(q: QuantizedArray, label: str) -> jax.Array:
    return compiled_once(_load, {"q": q}, label=label) if q.size <= _SMALL else _load(q, label)


def _load(q: QuantizedArray, label: str) -> jax.Array:
    x = dispatch_to_backend(lambda backend, q: backend.labelled(label).dequantize_flushing(q), q)
    return x * jnp.abs(x) if _takes_roots(q.scheme) else x


def seeds(key: Key, leaves: dict[int, jax.Array]) -> dict[int, Seed]:
    """A seed for each numbered leaf.

    They are made together. On a CPU each `fold_in` is a loop, and XLA's time to compile grows
    with the square of the number of loops.
    """
    found: dict[int, Seed] = {}
    for axes in dict.fromkeys(map(manual_axes, leaves.values())):
        positions = [i for i, x in leaves.items() if manual_axes(x) == axes]
        words = _seeds(leaves[positions[0]], key, np.array(positions, np.uint32))
        found |= {i: _seed_at(words, np.int32(n)) for n, i in enumerate(positions)}
    return found


@jax.jit
def _seeds(like: jax.Array, key: Key, positions: jax.Array) -> Seed:
    words = jax.vmap(lambda i: seed_for(like, jax.random.fold_in(key, i)))(positions)
    return dispatch_to_backend(
        lambda backend, words: jax.tree.map(backend.materialize, words), words
    )


@jax.jit
def _seed_at(words: Seed, position: jax.Array) -> Seed:
    """Indexes the seeds at run time, so that leaves of one shape share their compiled code."""

    def take(backend: Xla, words: Seed, position: jax.Array) -> Seed:
        position = backend.materialize(position)
        return Seed(*(lax.dynamic_index_in_dim(w, position, 0, False) for w in words))

    return dispatch_to_backend(take, words, position)


@functools.partial(jax.jit, static_argnames=("scheme", "axis", "label"))
def store(
    x: jax.Array, twins: Twins, seed: Seed, scheme: Scheme, axis: int, label: str
) -> QuantizedArray:
    """Rounds `x` stochastically. `twins` are as in a `Request`."""
    if x.size > _SMALL:
        return _store(x, twins, seed, scheme, axis, label)
    arrays = {"x": x, "twins": twins, "seed": seed}
    return compiled_once(_store, arrays, scheme=scheme, axis=axis, label=label)


def _store(
    x: jax.Array, twins: Twins, seed: Seed, scheme: Scheme, axis: int, label: str
) -> QuantizedArray:
    # A second moment that rounds to zero beside a nonzero first one would make an enormous step.
    if not _takes_roots(scheme):
        request = Request(scheme, axis, "stochastic", seed, keeps_positive=True, twins=twins)
        return quantize_as(x, request, label)
    if x.dtype == np.float32 and _has_even_steps(scheme):
        impl = functools.partial(_integer_roots, scheme=scheme, axis=axis)
        return dispatch_to_backend(impl, x, twins, seed)
    roots = jnp.copysign(jnp.sqrt(jnp.abs(x)), x)
    below, above = (quantize(roots, scheme, axis=axis, rounding=mode) for mode in ("down", "up"))
    # Choose between the squared neighbours. Rounding the roots stochastically would bias the state.
    low, high = load(below, label), load(above, label)
    draw = _draw(seed, x.shape).astype(x.dtype)
    goes_up = (draw * (high - low) < x - low) | ((low == 0) & (x >= 0).all())
    codes = jnp.where(goes_up, above.codes, below.codes)
    return dataclasses.replace(below, data=pack_along(codes, scheme.element.bits, axis))


def _draw(seed: Seed, shape: tuple[int, ...]) -> jax.Array:
    return as_int(hash_indices(seed, shape) >> 8).astype(jnp.float32) * 2.0**-24


def _has_even_steps(scheme: Scheme) -> bool:
    plain = scheme.scale_format == "float32" and not (scheme.zero_point or scheme.tensor_scale)
    return plain and scheme.element.is_integer


def _scales_of_roots(tops: jax.Array, scheme: Scheme) -> jax.Array:
    return choose_scales(Extent(normalize(from_float32(jnp.sqrt(tops)))), None, scheme)


def _integer_roots(
    backend: Xla, x: jax.Array, twins: Twins, seed: Seed, scheme: Scheme, axis: int
) -> QuantizedArray:
    """`store` without quantizing twice, as the neighbours of a root are one step apart."""
    blocks, fmt = Blocks(x.shape, scheme, axis), scheme.element
    split, draw = backend.split(x, blocks), blocks.split(_draw(seed, x.shape))
    sizes, signs = [backend.split(twin, blocks) for twin in twins] or (split, split)
    magnitude, negative = bits_of(sizes) & ~SIGN, as_int(signs < 0)
    tops, is_signed = backend.block_max_and_any(magnitude, negative, blocks.inner)
    scales = backend.materialize(backend.compiled_once(_scales_of_roots, scheme=scheme)(tops))
    root = jnp.sqrt(jnp.abs(split)) * backend.expand_per_block(1 / scales, blocks.inner)
    below = jnp.where(root < np.inf, jnp.floor(root), 0)
    # The squares of the two neighbours are 2 * below + 1 apart.
    goes_up = draw * (2 * below + 1) < (root - below) * (root + below)
    goes_up |= (below == 0) & (split > 0) & ~is_signed
    integer = bits_of(below + IMPLICIT) & MANTISSA  # cheaper than a conversion to int32
    steps = jnp.minimum(integer + as_int(goes_up), fmt.max)
    codes = jnp.where(split < 0, -steps, steps) & ((1 << fmt.bits) - 1)
    data = backend.pack_split(codes.astype(code_dtype(fmt.bits)), blocks)
    return assemble(data, Scaling(scales), x.shape, scheme, axis, x.dtype)
