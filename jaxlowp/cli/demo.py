"""Train a small language model in float16 with loss scaling, then quantize it."""

import argparse
import pathlib
from collections.abc import Callable

import jax
import optax

import jaxlowp as lp
from jaxlowp._checks import check_integer
from jaxlowp._display import Table, progress_bar
from jaxlowp._types import Tree
from jaxlowp.analysis.verify import device_name
from jaxlowp.cli import _byte_model as byte_model
from jaxlowp.transform.weights.api import packed_if_quantized

_SCHEMES = "mxint8", "mxfp8_e4m3", "mxfp8_e5m2", "mxfp6_e2m3", "mxfp6_e3m2", "mxfp4"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--text", type=pathlib.Path, metavar="FILE", help="default: Python's help")
    parser.add_argument("--steps", type=int, default=1500, help="default: %(default)s")


def training(steps: int, dtype: str = "float16") -> tuple[optax.GradientTransformation, Callable]:
    """The optimizer, and a step that computes in `dtype`."""
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), byte_model.adamw(steps))
    # Starting too high and growing often shows the scaler finding float16's limit.
    tx = lp.dynamic_loss_scale(optimizer, init_scale=2**25, max_scale=2**25, growth_interval=200)
    # With a scale for each gradient, the default, the loss scaler would have nothing to do.
    half_loss = lp.autocast(byte_model.loss, dtype, scale_gradients=False)

    def step(params: Tree, state: Tree, batch: Tree) -> tuple[Tree, Tree]:
        _, grads = lp.scaled_value_and_grad(half_loss, state)(params, batch)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return tx, step


def run(args: argparse.Namespace) -> None:
    steps = check_integer("--steps", args.steps, 1)
    train, held_out = byte_model.read_text(args.text)
    tx, step = training(steps)
    step, params = jax.jit(step, donate_argnames=("params", "state")), byte_model.init()
    state = tx.init(params)
    print(f"Training in float16 on {len(train):,} windows of text, on {device_name()}")
    with progress_bar("Training", steps) as advance:
        for batch in byte_model.batches(train, steps):
            params, state = jax.block_until_ready(step(params, state, batch))
            advance()
    stats = lp.loss_scale_stats(state)
    print(f"Steps skipped: {stats.total_skipped} of {steps}")
    print(f"Final loss scale: {stats.scale:.0f}\n")

    quantize = jax.jit(lp.quantize_model, static_argnames=("fn", "rules"))
    trees = {"float32": params}
    trees |= {scheme: quantize(byte_model.loss, params, held_out, scheme) for scheme in _SCHEMES}
    evaluate = jax.jit(packed_if_quantized(byte_model.loss))
    rows = []
    for name, tree in trees.items():
        size = sum(leaf.nbytes for leaf in jax.tree.leaves(tree))
        rows.append([name, f"{size:,}", f"{evaluate(tree, held_out):.4f}"])
    print(Table("Quantized under jit", ["weights", "bytes", "held-out loss"], rows))
