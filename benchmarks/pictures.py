"""Draws the plots in docs/images, from the demo's model."""

import pathlib

import jax
import matplotlib.pyplot as plt
import numpy as np
import optax

import jaxlowp as lp
from jaxlowp.cli import _byte_model as byte_model

STEPS, FOLDER = 1000, pathlib.Path(__file__).parents[1] / "docs" / "images"
FORMATS = "e2m1", "nf4", "e3m2", "e4m3", "e5m2"
tx = lp.dynamic_loss_scale(byte_model.adamw(STEPS), init_scale=2**23, growth_interval=100)


loss = lp.autocast(byte_model.loss, "float16", scale_gradients=False)


def step(carry, batch):
    params, state = carry
    updates, state = tx.update(
        lp.scaled_value_and_grad(loss, state)(params, batch)[1], state, params
    )
    return (optax.apply_updates(params, updates), state), lp.loss_scale_stats(state)


if __name__ == "__main__":
    params, batches = (
        byte_model.init(),
        np.stack(list(byte_model.batches(byte_model.read_text()[0], STEPS))),
    )
    (params, _), stats = jax.lax.scan(step, (params, tx.init(params)), batches)
    figure, axes = plt.subplots(2, 2, figsize=(12, 7), layout="constrained")
    lp.plots.error_against_bits(lp.compare(params, skip="embedding"), ax=axes[0, 0])
    lp.plots.format_values(*FORMATS, ax=axes[0, 1])
    grads = jax.grad(byte_model.loss)(params, batches[0])
    lp.plots.gradient_range(grads, scale=stats.scale[-1], ax=axes[1, 0])
    lp.plots.loss_scale_history(stats, ax=axes[1, 1])
    figure.savefig(FOLDER / "plots.png", dpi=90)
    lp.plots.format_values(*FORMATS).figure.savefig(FOLDER / "formats.png", dpi=100)
