"""A stock Flax transformer, which knows nothing of low precision."""

import flax.linen as nn
import jax.numpy as jnp


class Block(nn.Module):
    heads: int
    dtype: jnp.dtype

    @nn.compact
    def __call__(self, x, mask):
        width, types = x.shape[-1], {"dtype": self.dtype, "param_dtype": self.dtype}
        x += nn.MultiHeadDotProductAttention(self.heads, **types)(
            nn.LayerNorm(**types)(x), mask=mask
        )
        hidden = nn.gelu(nn.Dense(4 * width, **types)(nn.LayerNorm(**types)(x)))
        return x + nn.Dense(width, **types)(hidden)


class Transformer(nn.Module):
    vocabulary: int
    width: int
    depth: int
    heads: int
    dtype: jnp.dtype = jnp.float32

    @nn.compact
    def __call__(self, ids):
        types = {"dtype": self.dtype, "param_dtype": self.dtype}
        x = nn.Embed(self.vocabulary, self.width, **types)(ids)
        x += self.param("places", nn.initializers.normal(0.05), x.shape[1:], self.dtype)
        for _ in range(self.depth):
            x = Block(self.heads, self.dtype)(x, nn.make_causal_mask(ids))
        return nn.Dense(self.vocabulary, **types)(nn.LayerNorm(**types)(x))
