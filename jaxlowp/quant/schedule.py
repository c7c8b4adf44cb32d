"""The steps of encoding and decoding that a backend may replace, without changing any bit."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence

import jax
from jax import lax

from jaxlowp._types import Axes
from jaxlowp.codec.arithmetic import nearest_product
from jaxlowp.codec.codes import from_codes
from jaxlowp.codec.number import Number, from_float32
from jaxlowp.codec.rounding import to_float32
from jaxlowp.codec.scaling import divide_finite
from jaxlowp.formats import Format


@dataclasses.dataclass(frozen=True)
class Schedule:
    """The default steps, which both XLA and Pallas kernels can run."""

    def materialize(self, per_block: jax.Array) -> jax.Array:
        """Marks a value to compute once, instead of fusing it into each element's computation."""
        return per_block

    def compiled_once(self, fn: Callable, **static: Hashable) -> Callable:
        """Marks long code whose results go to memory anyway, so that like calls may share it."""
        return functools.partial(fn, **static)

    def expand_per_block(self, per_block: jax.Array, axes: Axes) -> jax.Array:
        """Makes a value for each block broadcast against the elements, which run along `axes`."""
        return lax.expand_dims(self.materialize(per_block), axes)

    def block_max(self, magnitude: jax.Array, axes: Axes, least: int) -> jax.Array:
        """Takes the maximum of float bits, where NaN is largest. A float maximum can lose a NaN."""
        return magnitude.max(axes, initial=least)

    def block_maxima(self, parts: Sequence[jax.Array], axes: Axes, least: int) -> list[jax.Array]:
        """`block_max` of several arrays that derive from the same values."""
        return [self.block_max(magnitude, axes, least) for magnitude in parts]

    def divide(self, top: jax.Array, bottom: jax.Array) -> jax.Array:
        """Divides the bits of positive, finite float32s, as `divide_finite` does."""
        return divide_finite(top, bottom)

    def multiply(self, a: jax.Array, b: jax.Array) -> jax.Array:
        """The product of two float32 scales, either of which may be subnormal."""
        return to_float32(nearest_product(from_float32(a), from_float32(b)))

    def decode_number(self, codes: jax.Array, fmt: Format) -> Number:
        """Decodes to a `Number`, which keeps the sign apart from the magnitude."""
        return from_codes(codes, fmt)

    def decode_float32(self, codes: jax.Array, fmt: Format) -> jax.Array:
        """The float32 values of codes, with any bits above the format's width ignored."""
        return to_float32(from_codes(codes, fmt))


DEFAULT_SCHEDULE = Schedule()
