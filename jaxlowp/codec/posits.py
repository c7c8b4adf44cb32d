"""Codes of posits.

After its sign, a posit has a regime: a run of ones if it is 1 or more and of zeros otherwise, ended
by the other bit. What fits of the exponent and the fraction follows. The standard rounds that
string of bits, and not the value.
"""

import jax
import jax.numpy as jnp

from jaxlowp.codec.number import (
    BIAS,
    INF,
    MANTISSA_BITS,
    NAN,
    Number,
    as_int,
    as_uint,
    binades,
    bits_of,
    exponent_field,
    magnitude_of,
    pick,
)
from jaxlowp.codec.rounding import Rounding, clamp, round_shift
from jaxlowp.codec.stochastic import draws_far
from jaxlowp.formats import PositFormat


def encode(n: Number, fmt: PositFormat, rounding: Rounding, saturate: bool) -> jax.Array:
    size = jnp.maximum(clamp(n, magnitude_of(fmt.max)).sticky, magnitude_of(fmt.least_positive))
    width = MANTISSA_BITS + fmt.exponent_bits
    offset = size - binades(BIAS)  # the regime's number, the exponent and the fraction
    is_small, run = offset < 0, jnp.abs((offset >> width) + as_int(offset >= 0))
    after_run = (offset & ((1 << width) - 1)) | (as_int(is_small) << width)
    room = fmt.bits - 1 - run
    code = pick(is_small, 0, (1 << (fmt.bits - 1)) - (1 << room))
    code += round_shift(after_run, width + 1 - room, n.negative, rounding.mode)
    if rounding.random is not None:
        # Where exponent bits are cut off, the string does not grow in step with the value.
        near, far = (decode(c, fmt) for c in (code, code + 1))
        inside = Number(near.negative, size)
        code += as_int(draws_far(inside, near, far, rounding.random) & ~far.is_nan)
    code = pick(n.is_zero, 0, pick(n.negative, -code, code)) & ((1 << fmt.bits) - 1)
    return pick(n.is_nan if saturate else n.magnitude >= INF, 1 << (fmt.bits - 1), code)


def decode(code: jax.Array, fmt: PositFormat) -> Number:
    signed = code << (32 - fmt.bits)
    string = jnp.abs(signed) << 1
    # A conversion to float finds the end of the run, and vectorizes where counting zeros does not.
    zeros_first = (string ^ (string >> 31)) >> 15
    run = BIAS + 16 - exponent_field(bits_of((zeros_first | 1).astype(jnp.float32)))
    width = MANTISSA_BITS + fmt.exponent_bits
    rest = as_int(as_uint(string << (run + 1)) >> (32 - width))
    magnitude = (pick(string < 0, run - 1, -run) << width) + rest + binades(BIAS)
    magnitude = pick(string == 0, pick(signed < 0, NAN, 0), magnitude)
    return Number((signed < 0) & (string != 0), magnitude)
