"""What calibration learns from the inputs of one product."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxlowp._types import Array
from jaxlowp.calibration.gptq import precise_matmul
from jaxlowp.calibration.gram import NEAR_ZERO
from jaxlowp.calibration.products import Arrangement, ProductUse, Windows
from jaxlowp.ops.hosts import gather_to_host

_LARGEST = 2.0**48  # The limit for an input. Sums of the squares of larger ones could overflow.
_LEAST_GRADIENT = 2.0**-40  # so that rows count by their own lengths if none has a gradient


class Moments(NamedTuple):
    """Sums over the rows that one matrix meets in the quantized model.

    Attributes:
        gram: Their Gram matrix.
        drift: Their product with their difference from the float model's rows.
        samples: How many there were. Rows of zeros and padding do not count.
        spoiled: How many were left out for NaN, infinity or overflow.
        unmasked: How many the mask could not be applied to.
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
    use: ProductUse,
    exact: list[Array],
    noisy: list[Array],
    mask: jax.Array | None,
    gradients: Array | None,
) -> list[Moments]:
    """Computes each matrix's moments, from the product's other operands in the two runs.

    `gradients` has the norm of the loss's gradient at each row's output. A row is then weighted by
    that times its own norm. The loss itself depends on the square of this, but with that weight a
    few rows would dominate.
    """
    contracting = tuple(use.view.dimensions[0][1 - use.product.side])
    if not use.view.routed:
        layout = use.inputs, use.view.windows, contracting
        return _moments(exact[0], noisy[0], mask, *layout, gradients)
    # The two runs may route a row differently, so only the quantized one is read.
    rows, sizes = np.moveaxis(gather_to_host(noisy[0]), contracting[0], 1), gather_to_host(noisy[1])
    results = []
    for part in np.split(rows, np.cumsum(sizes))[:-1]:
        length = max(1 << len(part).bit_length(), 64)  # few lengths, so few compilations
        part = np.pad(part, ((0, length - len(part)), (0, 0)))
        (own,) = _moments(part, part, None, use.inputs._replace(first=(1,)), None, (1,), None)
        results.append(own if mask is None else own._replace(unmasked=own.samples))
    return results


@functools.partial(jax.jit, static_argnames=("arrangement", "windows", "contracting"))
def _moments(
    exact: jax.Array,
    noisy: jax.Array,
    mask: jax.Array | None,
    arrangement: Arrangement,
    windows: Windows | None,
    contracting: tuple[int, ...],
    gradients: jax.Array | None,
) -> list[Moments]:
    exact, noisy = exact.astype(jnp.float32), noisy.astype(jnp.float32)
    if windows:
        exact, noisy = windows.apply(exact), windows.apply(noisy)
    shaped_mask = None if mask is None else _broadcastable_mask(mask, noisy.shape, contracting)
    exact, noisy = (
        arrangement.apply(x if shaped_mask is None else jnp.where(shaped_mask, x, 0))
        for x in (exact, noisy)
    )
    sound = ((jnp.abs(exact) < _LARGEST) & (jnp.abs(noisy) < _LARGEST)).all(1, keepdims=True)
    exact, noisy = jnp.where(sound, exact, 0), jnp.where(sound, noisy, 0)
    sizes = jnp.abs(noisy).max(1, initial=0)
    samples, spoiled = (x.sum(-1, jnp.float32) for x in (sizes > 0, ~sound[:, 0]))
    unmasked = samples * float(mask is not None and shaped_mask is None)
    if gradients is not None:
        gradients = jnp.where(gradients < _LARGEST, gradients, 0).reshape(1, 1, -1)
        lengths = jnp.maximum(jnp.linalg.norm(noisy, axis=1, keepdims=True), NEAR_ZERO)
        factors = jnp.sqrt(gradients + _LEAST_GRADIENT) * jax.lax.rsqrt(lengths)
        exact, noisy = exact * factors, noisy * factors
    sums = precise_matmul(noisy, noisy.mT), precise_matmul(noisy, (exact - noisy).mT)
    return list(map(Moments, *sums, samples, spoiled, unmasked, sizes.max(1, initial=0)))


def _broadcastable_mask(
    mask: jax.Array, shape: tuple[int, ...], contracting: tuple[int, ...]
) -> jax.Array | None:
    """Reshapes the mask to broadcast against an operand that has its axes, or None."""
    free = [d for d, n in enumerate(shape) if d not in contracting and n > 1]
    for sizes in ([n for n in mask.shape if n > 1], [math.prod(mask.shape)]):
        for start in range(len(free) - len(sizes) + 1):
            own = free[start : start + len(sizes)]
            if [shape[d] for d in own] == sizes:
                spread = [n if d in own else 1 for d, n in enumerate(shape)]
                return mask.astype(bool).reshape(spread)
    return None
