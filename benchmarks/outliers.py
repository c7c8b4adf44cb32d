"""What a Hadamard transform does for SmolLM2's activations and cache, as KL from float32."""

import argparse
import functools
import pathlib

import jax
import jax.numpy as jnp
import numpy as np

import jaxlowp as lp
from jaxlowp._display import Table
from jaxlowp.analysis.verify import device_name
from jaxlowp.llm import llama
from jaxlowp.llm.text import WINDOW, Tokenizer

import smollm


def log_probabilities(params, cache, ids):
    """Attention reads the keys and values back from the cache, as it does while generating."""

    def layer(x, own):
        return llama.layer(smollm.CONFIG, own[0], x, own[1])

    x, cache = jax.lax.scan(layer, llama.embed(params, ids), (params["layers"], cache))
    return jax.nn.log_softmax(llama.head(smollm.CONFIG, params, x)), cache


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("test", type=pathlib.Path, help="its first 4 windows of 512 are scored")
    model, config = smollm.load(), smollm.CONFIG
    windows = Tokenizer(model).windows(parser.parse_args().test, WINDOW, 4, 4)[:, None]
    weights = smollm.weights_of(model)
    layers = [llama.layer_weights(config, weights, i) for i in range(config.layers)]
    params = {name: weights[name] for name in (llama.EMBEDDING, llama.NORM)}
    params["layers"] = jax.tree.map(lambda *w: jnp.stack(w), *layers)
    cache = (jnp.zeros((config.layers, 1, config.groups, WINDOW, config.head_width)),) * 2
    exact = [jax.jit(log_probabilities)(params, cache, ids)[0] for ids in windows]

    def kl(fn, *args):
        pairs = zip(exact, map(functools.partial(jax.jit(fn), *args), windows), strict=True)
        return np.mean([(jnp.exp(p) * (p - q)).sum(-1).mean() for p, (q, _) in pairs])

    def w8a8(scheme):
        small = lp.quantize_model(log_probabilities, params, cache, windows[0], {"_proj": scheme})
        return kl(lp.quantized(log_probabilities, activations="int8"), small, cache)

    def packed_cache(scheme):
        packed = tuple(lp.quantize(x, scheme) for x in cache)
        return kl(lp.quantized(log_probabilities, updates=True), params, packed)

    rows = []
    for what, run, name in [("W8A8", w8a8, "int8")] + [
        ("cache", packed_cache, name) for name in ("q8_0", "q4_0", "mxfp4")
    ]:
        plain, rotated = (run(lp.get_scheme(name, hadamard=size)) for size in (None, 64))
        rows.append([what, name, f"{plain:.4f}", f"{rotated:.4f}", f"{rotated / plain:.2f}"])
    print(Table(device_name(), ["", "scheme", "plain", "hadamard=64", "ratio"], rows, labels=2))


if __name__ == "__main__":
    main()
