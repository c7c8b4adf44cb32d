"""Train a small language model in float16 with loss scaling, then quantize it."""

import argparse
import functools
import pathlib
from typing import Any

import jax
import optax

import jaxlowp as lp
from jaxlowp._checks import whole_number
from jaxlowp._display import Table, progress_bar
from jaxlowp.analysis.verify import device_name
from jaxlowp.cli import byte_model

_SCHEMES = "mxint8", "mxfp8_e4m3", "mxfp8_e5m2", "mxfp6_e2m3", "mxfp6_e3m2", "mxfp4"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--text", type=pathlib.Path, metavar="FILE", help="default: Python's help")
    parser.add_argument("--steps", type=int, default=1500, help="default: %(default)s")


def run(args: argparse.Namespace) -> None:
    steps = whole_number("--steps", args.steps, 1)
    train, held_out = byte_model.read_text(args.text)
    policy = lp.Policy("float16")
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), byte_model.adamw(steps))
    # Starting too high and growing often shows the scaler finding float16's limit.
    tx = optax.chain(lp.dynamic_loss_scale(optimizer, init_scale=2**23, growth_interval=200))

    def half_loss(params: Any, batch: Any) -> jax.Array:
        return byte_model.loss(policy.cast_to_compute(params), batch)

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(params: Any, state: Any, batch: Any) -> Any:
        _, grads = lp.scaled_value_and_grad(half_loss, state)(params, batch)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    params = byte_model.init()
    state = tx.init(params)
    print(f"Training in float16 on {len(train):,} windows of text, on {device_name()}")
    with progress_bar("Training", steps) as advance:
        for batch in byte_model.batches(train, steps):
            params, state = jax.block_until_ready(step(params, state, batch))
            advance()
    stats = lp.loss_scale_stats(state)
    print(f"Steps skipped: {stats.total_skipped} of {steps}")
    print(f"Final loss scale: {stats.scale:.0f}\n")

    trees = {"float32": params}
    for scheme in _SCHEMES:
        trees[scheme] = jax.jit(lp.quantize_tree, static_argnums=1)(params, scheme)
    evaluate = jax.jit(byte_model.loss)
    rows = []
    for name, tree in trees.items():
        size = sum(leaf.nbytes for leaf in jax.tree.leaves(tree))
        rows.append([name, f"{size:,}", f"{evaluate(lp.dequantize_tree(tree), held_out):.4f}"])
    print(Table("Quantized under jit", ["weights", "bytes", "held-out loss"], rows))
