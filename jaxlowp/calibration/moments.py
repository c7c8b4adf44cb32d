"""What calibration learns from the inputs of one product."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxlowp._types import Array
from jaxlowp.calibration.gptq import dot
from jaxlowp.calibration.gram import NEAR_ZERO
from jaxlowp.calibration.uses import Arrangement, Use, Windows
from jaxlowp.ops.hosts import gathered

_LARGEST = 2.0**48  # of an input. Sums of the squares of larger ones could overflow
_LEAST_GRADIENT = 2.0**-40  # so that rows count by their own lengths if none has a gradient


class Moments(NamedTuple):
    """Sums over the rows that one matrix meets in the quantized model.

    Attributes:
        gram: Their Gram matrix.
        drift: Their product with what they lack of the float model's rows.
        samples: How many there were. Rows of zeros and padding do not count.
        spoiled: How many were left out for NaN, infinity or overflow.
        unmasked: How many the mask could not be laid on.
        peak: Their largest magnitude.
    """

    gram: jax.Array
    drift: jax.Array
    samples: jax.Array
    spoiled: jax.Array
    unmasked: jax.Array
    peak: jax.Array


@jax.jit
def combined(a: Moments, b: Moments) -> Moments:
    return jax.tree.map(jnp.add, a, b)._replace(peak=jnp.maximum(a.peak, b.peak))


def observe(
    use: Use,
    exact: list[Array],
    noisy: list[Array],
    mask: jax.Array | None,
    gradients: Array | None,
) -> list[Moments]:
    """For each of the weight's matrices, from the product's other operands in the two runs.

    `gradients` has the length of the loss's gradient at each row's output. A row then counts by
    that times its own length. The loss itself goes by the square of this, but then a few rows
    would take up all the care.
    """
    summed = tuple(use.form.dimensions[0][1 - use.product.side])
    if not use.form.routed:
        return _moments(exact[0], noisy[0], mask, use.inputs, use.form.windows, summed, gradients)
    # The two runs may route a row differently, so only the quantized one is read.
    rows, sizes = np.moveaxis(gathered(noisy[0]), summed[0], 1), gathered(noisy[1])
    results = []
    for part in np.split(rows, np.cumsum(sizes))[:-1]:
        length = max(1 << len(part).bit_length(), 64)  # few lengths, so few compilations
        part = np.pad(part, ((0, length - len(part)), (0, 0)))
        (own,) = _moments(part, part, None, use.inputs._replace(first=(1,)), None, (1,), None)
        results.append(own if mask is None else own._replace(unmasked=own.samples))
    return results


@functools.partial(jax.jit, static_argnames=("arrangement", "windows", "summed"))
def _moments(
    exact: jax.Array,
    noisy: jax.Array,
    mask: jax.Array | None,
    arrangement: Arrangement,
    windows: Windows | None,
    summed: tuple[int, ...],
    gradients: jax.Array | None,
) -> list[Moments]:
    exact, noisy = exact.astype(jnp.float32), noisy.astype(jnp.float32)
    if windows:
        exact, noisy = windows.apply(exact), windows.apply(noisy)
    laid = None if mask is None else _laid_on(mask, noisy.shape, summed)
    exact, noisy = (
        arrangement.apply(x if laid is None else jnp.where(laid, x, 0)) for x in (exact, noisy)
    )
    sound = ((jnp.abs(exact) < _LARGEST) & (jnp.abs(noisy) < _LARGEST)).all(1, keepdims=True)
    exact, noisy = jnp.where(sound, exact, 0), jnp.where(sound, noisy, 0)
    sizes = jnp.abs(noisy).max(1, initial=0)
    samples, spoiled = (x.sum(-1, jnp.float32) for x in (sizes > 0, ~sound[:, 0]))
    unmasked = samples * float(mask is not None and laid is None)
    if gradients is not None:
        gradients = jnp.where(gradients < _LARGEST, gradients, 0).reshape(1, 1, -1)
        lengths = jnp.maximum(jnp.linalg.norm(noisy, axis=1, keepdims=True), NEAR_ZERO)
        factors = jnp.sqrt(gradients + _LEAST_GRADIENT) * jax.lax.rsqrt(lengths)
        exact, noisy = exact * factors, noisy * factors
    sums = dot(noisy, noisy.mT), dot(noisy, (exact - noisy).mT)
    return list(map(Moments, *sums, samples, spoiled, unmasked, sizes.max(1, initial=0)))


def _laid_on(mask: jax.Array, shape: tuple[int, ...], summed: tuple[int, ...]) -> jax.Array | None:
    """The mask, shaped to broadcast against an operand that has its axes, or flattens them."""
    free = [d for d, n in enumerate(shape) if d not in summed and n > 1]
    for sizes in ([n for n in mask.shape if n > 1], [math.prod(mask.shape)]):
        for start in range(len(free) - len(sizes) + 1):
            own = free[start : start + len(sizes)]
            if [shape[d] for d in own] == sizes:
                return mask.astype(bool).reshape(
                    [n if d in own else 1 for d, n in enumerate(shape)]
                )
    return None
