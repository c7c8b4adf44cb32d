"""Stock models, each as `(fn, params, batch)`. None of them knows of jaxlowp."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jaxlowp as lp

from helpers import normal

IDS, KEY = np.arange(12, dtype=np.int32).reshape(2, 6) * 5, jax.random.key(0)


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        width = x.shape[-1]
        x += nn.MultiHeadDotProductAttention(2)(nn.LayerNorm()(x))
        hidden = nn.Einsum((width, 4 * width), "btd,df->btf")(nn.LayerNorm()(x))
        return x + nn.Dense(width)(nn.gelu(hidden)), None


class Transformer(nn.Module):
    width: int = 64
    depth: int = 2
    scan: bool = True

    @nn.compact
    def __call__(self, ids):
        embed = nn.Embed(64, self.width)
        x, block = embed(ids), nn.remat(Block)
        if self.scan:
            axes = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
            x, _ = nn.scan(block, length=self.depth, **axes)()(x, None)
        for _ in range(0 if self.scan else self.depth):
            x, _ = block()(x)
        return embed.attend(x)


def filled(init):
    """Random parameters, without compiling an initializer for each."""
    leaves, structure = jax.tree.flatten(jax.eval_shape(init))
    return structure.unflatten([normal(*x.shape, seed=i) / 6 for i, x in enumerate(leaves)])


def linen(scan=True):
    model = Transformer(scan=scan, depth=2 if scan else 1)
    return model.apply, filled(lambda: model.init(KEY, IDS)), IDS


def linen_convolutions():
    layers = [nn.Conv(32, (3, 3)), nn.Conv(32, (3, 3), feature_group_count=32)]
    model, x = nn.Sequential([*layers, nn.ConvTranspose(4, (2, 2), (2, 2))]), normal(2, 5, 5, 32)
    return model.apply, filled(lambda: model.init(KEY, x)), x


class Layer(nnx.Module):
    def __init__(self, rngs):
        self.norm = nnx.RMSNorm(64, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(2, 64, decode=False, rngs=rngs)
        self.mix = nnx.Einsum("btd,de->bte", (64, 64), (64,), rngs=rngs)
        self.conv = nnx.Conv(64, 64, 3, rngs=rngs)

    def __call__(self, x):
        return x + self.conv(self.mix(self.attention(self.norm(x))))


class Stack(nnx.Module):
    def __init__(self):
        self.embed = nnx.Embed(64, 64, rngs=nnx.Rngs(0))
        self.layers = nnx.vmap(lambda key: Layer(nnx.Rngs(key)))(jax.random.split(KEY, 2))

    def __call__(self, ids):
        step = nnx.scan(
            nnx.remat(lambda x, layer: layer(x)), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry
        )
        return self.embed.attend(step(self.embed(ids), self.layers))


def call(model, x):
    return model(x)


def stacked_nnx():
    return call, filled(Stack), IDS


class Equinox(eqx.Module):
    embed: eqx.nn.Embedding
    attention: eqx.nn.MultiheadAttention
    conv: eqx.nn.Conv1d
    mlp: eqx.nn.MLP

    def __call__(self, ids):
        x = jax.vmap(self.embed)(ids)
        x = self.conv((x + self.attention(x, x, x)).T).T
        return jax.vmap(eqx.filter_checkpoint(self.mlp))(x) @ self.embed.weight.T


def equinox():
    model = Equinox(
        eqx.nn.Embedding(64, 64, key=KEY),
        eqx.nn.MultiheadAttention(2, 64, key=KEY),
        eqx.nn.Conv1d(64, 64, 3, padding=1, key=KEY),
        eqx.nn.MLP(64, 64, 64, 1, key=KEY),
    )
    return lambda model, ids: jax.vmap(model)(ids), model, IDS


def experts():
    def fn(params, x):
        chosen = (x @ params["router"]["kernel"]).argmax(-1)
        order, sizes = jnp.argsort(chosen), jnp.bincount(chosen, length=4)
        return jax.lax.ragged_dot(x[order], params["experts"]["kernel"], sizes)[jnp.argsort(order)]

    params = {"router": {"kernel": normal(64, 4)}, "experts": {"kernel": normal(4, 64, 32) / 8}}
    return fn, params, jnp.asarray(normal(11, 64, seed=1))


def decoding(apply, steps=3):
    """Feeds a model its own most likely tokens, and sums the logits."""

    def fn(params, ids):
        def step(carry):
            i, ids, total, params = carry
            logits = apply(params, ids)
            return i + 1, logits.argmax(-1).astype(ids.dtype), total + logits, params

        total = jnp.zeros_like(jax.eval_shape(apply, params, ids))
        return jax.lax.while_loop(lambda c: c[0] < steps, step, (0, ids, total, params))[2]

    return fn


def packed_use(use, width, depth):
    """A use of a transformer in MXFP4, its abstract arguments, and the float model's bytes."""
    model = Transformer(width, depth, scan=False)
    params = jax.eval_shape(model.init, KEY, IDS[:1])
    small = jax.eval_shape(lambda p: lp.quantize_model(model.apply, p, IDS, "mxfp4"), params)
    fn = lp.quantized(decoding(model.apply) if use == "decoding" else model.apply)
    arrays = {"is_leaf": lambda x: hasattr(x, "ndim")}

    def gradient(small, ids):
        frozen, free = eqx.partition(small, lambda x: x.ndim > 1, **arrays)
        return jax.grad(lambda free: fn(eqx.combine(frozen, free, **arrays), ids).sum())(free)

    whole = sum(4 * x.size for x in jax.tree.leaves(params))
    return gradient if use == "gradient" else fn, (small, IDS[:1]), whole


MODELS = {
    "linen": linen,
    "linen convolutions": linen_convolutions,
    "nnx": stacked_nnx,
    "equinox": equinox,
    "experts": experts,
}
