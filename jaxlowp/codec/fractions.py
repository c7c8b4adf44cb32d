"""Exact arithmetic on the host, between codes and a Python number that float32 cannot hold."""

import functools
import math
import operator
import sys
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import jax
import numpy as np

from jaxlowp.codec.arrays import decode, encode_input
from jaxlowp.codec.inputs import as_input
from jaxlowp.codec.operations import Target

Operator = Callable[[Any, Any], Any]


def to_odd_double(exact: Fraction) -> float:
    """Rounds to odd, after which any narrower rounding gives what the exact value would."""
    limit = Fraction(sys.float_info.max)
    near = float(max(min(exact, limit), -limit))
    if near == exact or int(near / math.ulp(near)) % 2:
        return near
    return math.nextafter(near, math.inf if exact > near else -math.inf)


@functools.lru_cache(maxsize=64)
def result_table(op: Operator, reflected: bool, other: Fraction, target: Target) -> np.ndarray:
    return results_for_codes(np.arange(1 << target.format.bits), op, reflected, other, target)


def results_for_codes(
    codes: np.ndarray, op: Operator, reflected: bool, other: Fraction, target: Target
) -> np.ndarray:
    def apply(a: Any, b: Any) -> Any:
        return op(b, a) if reflected else op(a, b)

    with jax.ensure_compile_time_eval(), np.errstate(all="ignore"):
        values = np.asarray(decode(codes, target.format)).astype(np.float64)
        results = apply(values, to_odd_double(other))
        ordinary = np.isfinite(values) & (values != 0)
        if op is operator.pow:
            # Only a zero or an infinity among the operands gives a true one.
            size = np.clip(np.abs(results), sys.float_info.min, sys.float_info.max)
            results = np.where(ordinary & (other != 0), np.copysign(size, results), results)
        else:
            for i in np.flatnonzero(ordinary):
                results[i] = to_odd_double(apply(Fraction(values[i]), other))
        return np.asarray(encode_input(as_input(results), *target))
