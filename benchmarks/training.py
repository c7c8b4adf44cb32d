"""Held-out loss of the demo's model in low precision, beside float32 AdamW."""

import argparse
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxlowp as lp
from jaxlowp._display import Table
from jaxlowp.analysis.verify import device_name
from jaxlowp.cli import byte_model

POINTS = 15
# Averaging a loss over 2**14 times as many tokens shrinks each token's gradient like this.
LARGE_BATCH = 2.0**-14


class Setting(NamedTuple):
    policy: lp.Policy = lp.Policy("float32")
    wrap: Any = optax.chain
    stochastic: bool = False
    dot: Any = jax.lax.dot_general
    weight: float = 1.0


HALF, PURE_BF16 = lp.Policy("float16"), lp.Policy("bfloat16", "bfloat16")
PRECISIONS = {
    "float32": Setting(),
    "float16, scaled": Setting(HALF, lp.dynamic_loss_scale),
    "bfloat16 parameters, stochastic": Setting(PURE_BF16, stochastic=True),
    "bfloat16 parameters, nearest": Setting(PURE_BF16),
    "8-bit AdamW": Setting(wrap=functools.partial(lp.quantize_state, scheme="mxfp8")),
    "MXFP8 products": Setting(dot=lp.quantized_dot_general("mxfp8")),
    "NVFP4 products": Setting(dot=lp.quantized_dot_general("nvfp4")),
}
UNDERFLOW = {
    "tiny gradients, float16": Setting(HALF, weight=LARGE_BATCH),
    "tiny gradients, float16, scaled": Setting(HALF, lp.dynamic_loss_scale, weight=LARGE_BATCH),
}


def curves(setting, steps, seeds, train, held_out):
    """Held-out loss at `POINTS` times for each seed. It is always computed in float32."""
    tx = setting.wrap(optax.chain(optax.scale(1 / setting.weight), byte_model.adamw(steps)))
    gradient = lp.scaled_value_and_grad if setting.wrap is lp.dynamic_loss_scale else None
    widen = lp.Policy("float32").cast_to_param  # moments in bfloat16 would stall

    def loss(params, batch):
        cast = setting.policy.cast_to_compute(params)
        return setting.weight * byte_model.loss(cast, batch, setting.dot)

    def step(carry, inputs):
        (params, state), (batch, key) = carry, inputs
        _, grads = (gradient(loss, state) if gradient else jax.value_and_grad(loss))(params, batch)
        updates, state = tx.update(widen(grads), state, params)
        return (
            lp.apply_updates(params, updates, key=key if setting.stochastic else None),
            state,
        ), None

    @jax.jit
    def stretch(carry, inputs):
        carry, _ = jax.lax.scan(step, carry, inputs)
        return carry, byte_model.loss(widen(carry[0]), held_out)

    def run(seed):
        params = byte_model.init(seed)
        carry = setting.policy.cast_to_param(params), tx.init(params)
        batches = np.stack(list(byte_model.batches(train, steps, seed)))
        keys = jax.random.split(jax.random.key(seed), steps)
        for part in np.array_split(np.arange(steps), POINTS):
            carry, score = stretch(carry, (batches[part], keys[part]))
            yield float(score)

    return np.array([list(run(seed)) for seed in range(seeds)])


def plot(results, steps, path):
    import matplotlib.pyplot as plt

    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.8), layout="constrained")
    at, base = np.linspace(0, steps, POINTS + 1)[1:], results["float32"].mean(0)
    for name in PRECISIONS:
        style = {"color": "black", "lw": 1} if name == "float32" else {}
        left.plot(at, 100 * (results[name].mean(0) / base - 1), label=name, **style)
    right.plot(at, base, "black", lw=1, label="float32", zorder=3)
    for name, color in zip(UNDERFLOW, ("C3", "C0"), strict=True):
        right.plot(at, results[name].mean(0), color, lw=3, label=name.partition(", ")[2])
    left.set(ylabel="held-out loss over float32's, in %", title="Low-precision training")
    right.set(ylabel="held-out loss", title="Gradients too small for float16")
    left.set_ylim(top=left.get_ylim()[1] * 1.6)
    for ax in (left, right):
        ax.set_xlabel("step")
        ax.spines[["top", "right"]].set_visible(False)
        ax.legend(frameon=False, fontsize="small", ncols=2 if ax is left else 1)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--plot", metavar="FILE")
    args = parser.parse_args()
    train, held_out = byte_model.read_text()
    results = {
        name: curves(setting, args.steps, args.seeds, train, jnp.asarray(held_out))
        for name, setting in (PRECISIONS | UNDERFLOW).items()
    }
    base = results["float32"][:, -1].mean()
    rows = [
        [
            name,
            " ".join(f"{v:.4f}" for v in c[:, -1]),
            f"{c[:, -1].mean():.4f}",
            f"{c[:, -1].mean() / base - 1:+.2%}",
        ]
        for name, c in results.items()
    ]
    print(Table(device_name(), ["setting", "each seed", "mean", "over float32"], rows))
    if args.plot:
        plot(results, args.steps, args.plot)


if __name__ == "__main__":
    main()
