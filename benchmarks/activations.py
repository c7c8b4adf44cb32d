"""What `autocast` saves of a transformer's activations, beside the model built in bfloat16.

python benchmarks/activations.py                    # the bytes that the backward pass saves
.ci/offline python benchmarks/activations.py h100   # also the CUDA compiler's estimates
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxlowp as lp
from jaxlowp._display import Table

import chips
import hlo
from transformer import Transformer

IDS = jax.ShapeDtypeStruct((16, 256), jnp.int32)


def loss_in(dtype):
    def loss(params, ids):
        logits = Transformer(256, 256, 6, 4, dtype).apply(params, ids).astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, ids).mean()

    return loss


def costs(loss, params, chip):
    pull_back = jax.eval_shape(lambda p, ids: jax.vjp(lambda p: loss(p, ids), p)[1], params, IDS)
    found = [sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(pull_back))]
    if chip:
        compiled = chips.compile_for(chip, jax.grad(loss), params, IDS)[1]
        found += [hlo.bytes_moved(compiled), compiled.memory_analysis().temp_size_in_bytes]
    return np.array(found)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("chip", nargs="?", choices=chips.GPUS)
    chip, wide = parser.parse_args().chip, loss_in(jnp.float32)
    params = jax.eval_shape(Transformer(256, 256, 6, 4).init, jax.random.key(0), IDS)
    by_hand = costs(loss_in(jnp.bfloat16), params, chip)
    ways = {
        "float32": wide,
        "autocast": lp.autocast(wide, "bfloat16"),
        "activations=True": lp.autocast(wide, "bfloat16", activations=True),
        "float16": lp.autocast(wide, "float16"),
        "float16, activations=True": lp.autocast(wide, "float16", activations=True),
    }
    rows = [[n, *(f"{r:.2f}" for r in costs(f, params, chip) / by_hand)] for n, f in ways.items()]
    columns = ["", "saved bytes", "bytes moved", "temporaries"][: len(rows[0])]
    print(Table("Over the model built with dtype=bfloat16", columns, rows))
