"""KL of SmolLM2-135M-Instruct at 5 bits a weight: `choose_schemes` beside widening whole layers."""

import argparse
import pathlib

import jax
import jax.numpy as jnp
import numpy as np

import jaxlowp as lp
from jaxlowp.llm import llama
from jaxlowp.llm.scoring import score
from jaxlowp.llm.text import Tokenizer

import smollm
from calibrated import other_text

NARROW, WIDE, BITS = "mxfp4", "mxfp8", 5
WIDENED = 6  # layers of 30, which makes 5.05 bits


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("valid", type=pathlib.Path, help="its first 8 windows of 256 are sampled")
    valid, model = parser.parse_args().valid, smollm.load()
    weights, tokenizer = smollm.weights_of(model), Tokenizer(model)
    projections = {name: w for name, w in weights.items() if "_proj" in name}

    def roots(projections, batch):
        others, ids = batch
        logits = llama.logits(model.config, others | projections, ids)
        return jnp.exp(jax.nn.log_softmax(logits) / 2)

    others = {name: w for name, w in weights.items() if name not in projections}
    batches = [(others, ids[None]) for ids in tokenizer.windows(valid, 256, 8, 8)]
    ways = {"chosen": lp.choose_schemes(roots, projections, batches, [NARROW, WIDE], bits=BITS)}
    layers = np.arange(model.config.layers)
    orders = layers, layers[::-1], np.random.default_rng(0).permutation(layers)
    for name, order in zip(("first", "last", "random"), orders, strict=True):
        ways[name] = {rf"layers\.{i}\.": WIDE for i in order[:WIDENED]} | {"": NARROW}
    for name, rules in ways.items():
        small = lp.quantize_tree(projections, rules)
        bits = 8 * sum(q.nbytes for q in small.values()) / sum(q.size for q in small.values())
        kl = score(smollm.with_weights(model, others | small), other_text(tokenizer), model)["kl"]
        print(f"{name:8} {bits:.2f} bits, KL {kl:.3f}", flush=True)


if __name__ == "__main__":
    main()
