"""A convolutional network and a mixture of experts under the int8 recipe, beside qwix.

python benchmarks/layers.py                    # held-out loss after training
.ci/offline python benchmarks/layers.py h100   # the CUDA compiler's bytes for a larger one's step
"""

import argparse

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import qwix
import training

import jaxlowp as lp
from jaxlowp._display import Table
from jaxlowp.analysis.verify import device_name

import chips
import hlo

EXPERTS = 4


class Convolutions(nn.Module):
    """Predicts each next byte. It has no groups, since qwix cannot differentiate those."""

    width: int

    @nn.compact
    def __call__(self, ids):
        x = nn.Embed(256, self.width)(ids)
        for dilation in 1, 2, 4:
            convolution = nn.Conv(self.width, 3, padding="CAUSAL", kernel_dilation=dilation)
            x += nn.gelu(convolution(nn.LayerNorm()(x)))
        return nn.Dense(256)(nn.LayerNorm()(x))


class Experts(nn.Module):
    """Predicts each next byte from the last four, by one of several MLPs."""

    width: int

    @nn.compact
    def __call__(self, ids):
        x = nn.Embed(256, self.width // 4)(ids)
        earlier = [jnp.pad(x, [(0, 0), (n, 0), (0, 0)])[:, : ids.shape[1]] for n in range(4)]
        x = nn.LayerNorm()(jnp.concatenate(earlier, -1)).reshape(-1, self.width)
        shares = nn.softmax(nn.Dense(EXPERTS, name="router")(x))
        order, sizes = jnp.argsort(shares.argmax(1)), jnp.bincount(shares.argmax(1), length=EXPERTS)
        init, hidden = nn.initializers.lecun_normal(batch_axis=0), 2 * self.width
        up = self.param("up", init, (EXPERTS, self.width, hidden))
        down = self.param("down", init, (EXPERTS, hidden, self.width))
        y = jax.lax.ragged_dot(nn.gelu(jax.lax.ragged_dot(x[order], up, sizes)), down, sizes)
        x += y[jnp.argsort(order)] * shares.max(1, keepdims=True)
        return nn.Dense(256)(nn.LayerNorm()(x)).reshape(*ids.shape, -1)


def losses(model):
    """In float32, under our recipe and under qwix's. Routers and embeddings stay float."""

    def loss_of(model):
        def loss(params, windows):
            logits = model.apply(params, windows[:, :-1])
            return optax.softmax_cross_entropy_with_integer_labels(logits, windows[:, 1:]).mean()

        return loss

    types = dict.fromkeys(["weight_qtype", "act_qtype", "bwd_qtype"], "int8")
    provider = qwix.QtProvider([qwix.QtRule(module_path="(?!router).*", **types)])
    ours = lp.quantization_aware(loss_of(model), {"router|Embed": None, ".*": "int8"})
    return loss_of(model), ours, loss_of(qwix.quantize_model(model, provider))


def trained(model, steps, seeds):
    """The mean held-out loss of each way to train, computed in float32."""
    (train, held_out), ways = training.text(), losses(model)
    tx = optax.adamw(optax.warmup_cosine_decay_schedule(0, 5e-3, steps // 20, steps))

    def mean_loss(loss):
        def step(carry, batch):
            updates, state = tx.update(jax.grad(loss)(carry[0], batch), carry[1], carry[0])
            return (optax.apply_updates(carry[0], updates), state), None

        @jax.jit
        def run(seed, batches):
            params = model.init(jax.random.key(seed), batches[0, :, :-1])
            return ways[0](jax.lax.scan(step, (params, tx.init(params)), batches)[0][0], held_out)

        rows = (np.random.default_rng(s).integers(len(train), size=(steps, 16)) for s in seeds)
        return np.mean([run(seed, train[own]) for seed, own in zip(seeds, rows, strict=True)])

    return list(map(mean_loss, ways))


def megabytes_moved(model, chip):
    windows = jax.ShapeDtypeStruct((32, 257), jnp.int32)
    params = jax.eval_shape(model.init, jax.random.key(0), windows)
    steps = (chips.compile_for(chip, jax.grad(f), params, windows)[1] for f in losses(model))
    return [hlo.bytes_moved(step) / 1e6 for step in steps]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("chip", nargs="?", choices=chips.GPUS)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--seeds", type=int, default=3)
    args, rows = parser.parse_args(), []
    for kind in Convolutions, Experts:
        if args.chip:
            found = megabytes_moved(kind(1024), args.chip)
        else:
            found = trained(kind(64), args.steps, range(args.seeds))
        rows.append([kind.__name__, *(f"{x:.5g} ({x / found[0]:.4f}×)" for x in found)])
    title = f"Megabytes moved on an {args.chip}" if args.chip else f"Loss on {device_name()}"
    print(Table(title, ["model", "float32", "int8", "qwix's int8"], rows))
