"""Random bits for stochastic rounding, from a keyed hash of each element's index."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.export import is_symbolic_dim

from jaxlowp._checks import check_choice
from jaxlowp._jax.compat import manual_axes
from jaxlowp._types import Array, Key
from jaxlowp.codec.arithmetic import ldexp
from jaxlowp.codec.number import (
    BIAS,
    IMPLICIT,
    SIGN,
    Number,
    as_int,
    as_uint,
    exponent_field,
    float_of,
    normalize,
    pick,
)
from jaxlowp.codec.rounding import MODES, Mode, Rounding

Word = jax.Array | np.uint32


def check_mode(rounding: Mode, key: Key | None = None, random_bits: Array | None = None) -> Mode:
    """Returns the mode's name, given that randomness comes with it exactly when it is needed."""
    mode = check_choice("rounding mode", rounding, MODES)
    given = [name for name, v in (("key", key), ("random_bits", random_bits)) if v is not None]
    if mode != "stochastic" and given:
        raise ValueError(f"{given[0]} is only used by rounding='stochastic', not by {mode!r}.")
    if mode == "stochastic" and len(given) != 1:
        raise ValueError("rounding='stochastic' needs either a key or random_bits.")
    if key is not None:
        check_key(key)
    if random_bits is not None:
        dtype = getattr(random_bits, "dtype", type(random_bits).__name__)
        if str(dtype) not in ("uint8", "uint16", "uint32"):
            raise TypeError(f"random_bits must be uint8, uint16 or uint32, not {dtype}.")
    return mode


def check_key(key: Key) -> None:
    dtype = getattr(key, "dtype", None)
    typed = dtype is not None and jnp.issubdtype(dtype, jax.dtypes.prng_key)
    if not (key.ndim == 0 if typed else dtype == np.uint32 and key.ndim == 1):
        raise TypeError(f"key must be one JAX random key, such as jax.random.key(0), not {key!r}.")


class Seed(NamedTuple):
    """The two uint32 words of a mixed key."""

    first: Word
    second: Word


Noise = Seed | Array | None  # where random bits come from: a hash, the caller, or nowhere


def noise_for(like: Array, key: Key | None, random_bits: Array | None = None) -> Noise:
    """The source of an array's random bits, from arguments that passed `check_mode`."""
    if random_bits is not None and random_bits.shape not in (like.shape, ()):
        raise ValueError(f"random_bits has shape {random_bits.shape}, but x has {like.shape}.")
    return random_bits if key is None else seed_for(like, key)


def seed_for(like: Array, key: Key) -> Seed:
    # Keys such as (0, 0) and (0, 1) differ in one bit, so they are mixed first.
    start = Seed(np.uint32(0x9E3779B9), np.uint32(0x7F4A7C15))
    return for_each_shard(functools.reduce(fold_in, jax.random.key_data(key), start), like)


def for_each_shard(seed: Seed, like: Array) -> Seed:
    """Varies the seed by shard. In `shard_map` indices restart, so shards would share bits."""
    axes = sorted(manual_axes(like) - manual_axes(jnp.asarray(seed.first)))
    return functools.reduce(fold_in, [as_uint(lax.axis_index(a)) for a in axes], seed)


def rounding_for(shape: tuple[int, ...], mode: Mode, noise: Noise) -> Rounding:
    if noise is None:
        return Rounding(mode)
    if isinstance(noise, Seed):
        return Rounding(mode, hash_indices(noise, shape))
    return Rounding(mode, as_uint(jnp.asarray(noise)) << (32 - 8 * noise.dtype.itemsize))


def draws_far(n: Number, near: Number, far: Number, random: jax.Array) -> jax.Array:
    """Whether the fraction of the way from `near` to `far`, plus a random one, reaches 1."""
    # Beside the larger neighbour, whatever a device would flush is too small to matter.
    shift = BIAS - exponent_field(jnp.maximum(*(normalize(x).magnitude for x in (near, far))))

    def scaled(x: Number) -> jax.Array:
        size = ldexp(x, shift).magnitude
        return float_of(pick(size < IMPLICIT, 0, size) | pick(x.negative, SIGN, 0))

    rest = as_int((~random >> 8) + 1).astype(jnp.float32) * 2.0**-24
    way, gap = scaled(n) - scaled(near), scaled(far) - scaled(near)
    return jnp.where(gap < 0, -way, way) >= rest * abs(gap)


def keyed_hash(x: jax.Array, first: Word, second: Word) -> jax.Array:
    """A keyed permutation of uint32: Chris Wellons' public-domain triple32, with two keys added."""
    x = x + first
    x = ((x ^ (x >> 17)) * np.uint32(0xED5AD4BB)) ^ second
    x = (x ^ (x >> 11)) * np.uint32(0xAC4C1B51)
    x = (x ^ (x >> 15)) * np.uint32(0x31848BAB)
    return x ^ (x >> 14)


def fold_in(seed: Seed, word: jax.Array) -> Seed:
    """An independent seed for each uint32."""
    first = keyed_hash(word, *seed)
    return Seed(first, keyed_hash(first, seed.second, word))


def next_seed(seed: Seed) -> Seed:
    """The next of a sequence of independent seeds."""
    return Seed(seed.first + np.uint32(0x9E3779B9), seed.second + np.uint32(0x7F4A7C15))


def hash_indices(seed: Seed, shape: tuple[int, ...]) -> jax.Array:
    """A uniform uint32 for each element of an array, which depends on its row-major index alone."""
    index = jnp.zeros((1,) * len(shape), jnp.uint32)
    for axis, size in enumerate(shape):
        line = [size if a == axis else 1 for a in range(len(shape))]
        position = lax.broadcasted_iota(jnp.uint32, line, axis)
        stride = math.prod(shape[axis + 1 :])
        if is_symbolic_dim(stride * size):
            index += position * as_uint(jnp.asarray(stride))
        elif stride * size > (1 << 32):
            seed = fold_in(seed, position)  # the index would wrap, so this axis varies the key
        else:
            index += position * np.uint32(stride % (1 << 32))
    return keyed_hash(index, *seed)
