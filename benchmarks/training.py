"""Held-out loss of a small stock transformer in low precision, beside float32 AdamW."""

import argparse
import functools
import re
import warnings
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxlowp as lp
from jaxlowp._display import Table
from jaxlowp.analysis.verify import device_name
from jaxlowp.cli import _byte_model as byte_model
from jaxlowp.transform.weights.api import packed_if_quantized

from transformer import Transformer

warnings.filterwarnings("ignore", "Activations in nvfp4")  # as in the published recipe
MODEL, CONTEXT, BATCH, POINTS = Transformer(256, 64, 2, 4), 32, 16, 8
# Averaging a loss over 2**14 times as many tokens shrinks each token's gradient like this.
LARGE_BATCH = 2.0**-14


def loss(params, windows):
    logits = MODEL.apply(params, windows[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, windows[:, 1:]).mean()


def in_blocks(rule):
    """The embedding and the head stay float, as in the published recipes."""
    return {"Block": rule}


class Setting(NamedTuple):
    loss: Callable = loss
    wrap: Callable = optax.chain
    dtype: str = "float32"
    weight: float = 1.0


def stochastic(tx):
    return optax.chain(tx, lp.stochastic_updates(jax.random.key(0)))


HALF, PLAIN_HALF = (lp.autocast(loss, "float16", scale_gradients=s) for s in (True, False))
small_state = functools.partial(lp.quantize_state, scheme="mxfp8")
SEARCHED = lp.Recipe("nvfp4:mse", "nvfp4:mse", ("nvfp4", "stochastic"), hadamard=True)
PRECISIONS = {
    "float32": Setting(),
    "float16": Setting(HALF),
    "float16 activations": Setting(lp.autocast(loss, "float16", activations=True)),
    "bfloat16 activations": Setting(lp.autocast(loss, "bfloat16", activations=True)),
    "8-bit AdamW": Setting(wrap=small_state),
    "bfloat16, stochastic": Setting(wrap=stochastic, dtype="bfloat16"),
    "bfloat16, nearest": Setting(dtype="bfloat16"),
    **{
        recipe: Setting(lp.quantization_aware(loss, in_blocks(recipe)))
        for recipe in ("int8", "fp8", "mxfp8", "nvfp4", "nvfp4_full")
    },
    "nvfp4, mse": Setting(lp.quantization_aware(loss, in_blocks(SEARCHED))),
}
UNDERFLOW = {
    "tiny gradients, no scale": Setting(PLAIN_HALF, weight=LARGE_BATCH),
    "tiny gradients, loss scale": Setting(PLAIN_HALF, lp.dynamic_loss_scale, weight=LARGE_BATCH),
    "tiny gradients, a scale for each": Setting(HALF, weight=LARGE_BATCH),
}
widen, score = lp.Policy("float32").cast_to_param, jax.jit(packed_if_quantized(loss))


@functools.cache
def text():
    """Windows to train on, and held-out ones that do not overlap."""
    train, held_out = (
        np.lib.stride_tricks.sliding_window_view(windows[:, 0].astype(np.int32), CONTEXT + 1)
        for windows in byte_model.read_text()
    )
    return train, held_out[::CONTEXT]


def trainer(setting, steps, rate=5e-3):
    """A function from parameters and a seed to the held-out losses and the trained parameters."""
    schedule = optax.warmup_cosine_decay_schedule(0, rate, steps // 20, steps + 1, rate / 20)
    adamw = optax.adamw(schedule, weight_decay=0.1)
    tx = setting.wrap(optax.chain(optax.scale(1 / setting.weight), adamw))

    def step(carry, batch):
        def objective(params):
            value = setting.weight * setting.loss(params, batch)
            return lp.scale_loss(value, state) if setting.wrap is lp.dynamic_loss_scale else value

        params, state = carry
        updates, state = tx.update(jax.grad(objective)(widen(params)), state, params)
        return (optax.apply_updates(params, updates), state), None

    stretch = jax.jit(lambda carry, batches: jax.lax.scan(step, carry, batches)[0])

    def run(params, seed):
        train, held_out = text()
        size = POINTS, steps // POINTS, BATCH
        # The moments are float32: in bfloat16 they would stall.
        carry = jax.tree.map(lambda x: x.astype(setting.dtype), params), jax.jit(tx.init)(params)
        curve = []
        for batches in train[np.random.default_rng(seed).integers(len(train), size=size)]:
            carry = stretch(carry, batches)
            curve.append(float(score(widen(carry[0]), held_out)))
        return curve, carry[0]

    return run


def fine_tuning(trained, steps):
    """What MXFP4 weights cost after export, with and without `quantization_aware`."""
    held_out = text()[1]
    export = jax.jit(lambda p: lp.quantize_model(loss, p, held_out, "mxfp4"))
    aware = lp.quantization_aware(loss, lp.Recipe(weights="mxfp4"))
    plain, quantized = (
        [run(params, 100 + seed)[1] for seed, params in enumerate(trained)]
        for run in (trainer(Setting(fn), steps, 5e-4) for fn in (loss, aware))
    )
    models = plain, map(export, plain), map(export, quantized)
    full, rounded, tuned = (np.mean([score(p, held_out) for p in ps]) for ps in models)
    row = [f"{full:.4f}", f"{rounded:.4f}", f"{tuned:.4f}"]
    row.append(f"{(rounded - tuned) / (rounded - full):.0%}")
    columns = ["float32", "then MXFP4", "quantization_aware, then MXFP4", "won back"]
    return Table(f"After {steps} more steps", columns, [row])


def plot(results, steps, path):
    import matplotlib.pyplot as plt

    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.8), layout="constrained")
    at, base = np.linspace(0, steps, POINTS + 1)[1:], results["float32"]
    names = list(PRECISIONS)[:0:-1]
    excess = np.array([100 * (results[name][:, -1] / base[:, -1] - 1) for name in names])
    left.barh(names, excess.mean(1), color="C0")
    left.plot(excess, names, ".", color="black", ms=4)
    left.axvline(0, color="black", lw=1)
    left.set(xlabel="final held-out loss over float32's, in %; a dot is a seed")
    right.plot(at, base.mean(0), "black", lw=1, label="float32", zorder=3)
    for name, style in zip(UNDERFLOW, ("C3", "C0", "C1--"), strict=True):
        right.plot(at, results[name].mean(0), style, lw=3, label=name.partition(", ")[2])
    left.set_title("Low-precision training")
    right.set(xlabel="step", ylabel="held-out loss", title="Gradients too small for float16")
    right.legend(frameon=False)
    for ax in (left, right):
        ax.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=800)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--plot", metavar="FILE")
    parser.add_argument("--only", default="", help="a regular expression for the settings to run")
    args = parser.parse_args()
    if args.only and args.plot:
        parser.error("--plot needs all the settings, so leave out --only.")
    init, ids = jax.jit(MODEL.init), jnp.zeros((1, CONTEXT), jnp.int32)
    starts = [init(jax.random.key(seed), ids) for seed in range(args.seeds)]
    results, trained = {}, {}
    for name, setting in (PRECISIONS | UNDERFLOW).items():
        if name != "float32" and not re.search(args.only, name):
            continue
        runs = map(trainer(setting, args.steps), starts, range(args.seeds))
        curves, trained[name] = zip(*runs, strict=True)
        results[name] = np.array(curves)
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
    if not args.only:
        print(fine_tuning(trained["float32"], args.steps // 4))
    if args.plot:
        plot(results, args.steps, args.plot)


if __name__ == "__main__":
    main()
