"""Regularizes a Gram matrix before it is inverted."""

import jax
import jax.numpy as jnp
from jax import lax

DAMPING = 0.01
NEAR_ZERO = 2.0**-100  # stands in for a divisor of zero
_PRIOR = 16  # With this many samples, differences in the inputs' sizes are trusted by half.


@jax.jit
def discounted(gram: jax.Array, samples: int | jax.Array) -> tuple[jax.Array, jax.Array]:
    """Shrinks a Gram matrix toward the identity, by how few samples it has.

    Also returns the share of the correlations that is kept.

    Unrelated inputs show a squared correlation of 1 / samples. All correlations shrink by the part
    of their total that this explains, so the damping follows the evidence.
    """

    def outer(v: jax.Array) -> jax.Array:
        return v[..., :, None] * v[..., None, :]

    gram, samples = gram.astype(jnp.float32), jnp.maximum(jnp.float32(samples), 1)
    sizes = jnp.diagonal(gram, axis1=-2, axis2=-1)
    is_diagonal = jnp.broadcast_to(jnp.eye(gram.shape[-1], dtype=bool), gram.shape)
    inverse_roots = jnp.where(sizes > 0, lax.rsqrt(sizes), 0)
    correlations = jnp.where(is_diagonal, 0, gram * outer(inverse_roots))
    live = (sizes > 0).sum(-1, jnp.float32)
    seen = jnp.maximum(jnp.square(correlations).sum((-2, -1)), NEAR_ZERO)
    trust = jnp.maximum(1 - live * (live - 1) / samples / seen, 0)
    sizes += (sizes.mean(-1, keepdims=True) - sizes) * _PRIOR / (samples + _PRIOR)
    correlations = jnp.where(is_diagonal, 1, trust[..., None, None] * correlations)
    return correlations * outer(jnp.sqrt(sizes)), trust


def damped(gram: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Divides a Gram matrix by its mean diagonal and makes it definite. Also returns that mean."""
    mean = jnp.maximum(jnp.diagonal(gram).mean(), NEAR_ZERO)
    return gram / mean + DAMPING * jnp.eye(len(gram), dtype=jnp.float32), mean
