"""Perplexity of SmolLM2-135M-Instruct with its 210 projections quantized, beside qwix."""

import argparse
import functools
import importlib.util
import time

import jax
import jax.numpy as jnp
import numpy as np

import jaxlowp as lp
from jaxlowp.analysis.verify import device_name

import smollm

NEAREST = ["int8", "mxfp8", "mxfp6_e2m3", "nvfp4", "nvfp4:mse", "nf4", "int4"]
NEAREST += ["mxfp4", "mxfp4:floor", "mxfp4:mse"]
FOUR_BITS = ["mxfp4", "nvfp4", "int4"]


def with_qwix(params, name):
    import qwix

    # qwix's tiles must divide a row, and SmolLM2 has rows of 576.
    tiles = {1: 64 if name == "int4" else lp.get_scheme(name).block}

    def convert(w):
        return qwix.dequantize(qwix.quantize(w, name, channelwise_axes=[0], tiled_axes=tiles))

    layers = {
        k: jax.lax.map(convert, w) if "_proj" in k else w for k, w in params["layers"].items()
    }
    return params | {"layers": layers}


def with_qwix_gptq(config, params, batches):
    """Its solver, in int4 as it takes no MX type, on Gram matrices from the float model."""
    import qwix
    from qwix._src.core.qarray import HowToQuantize
    from qwix.contrib.gptq_core import quantize_weight

    @jax.jit
    def add_grams(grams, params, tokens):
        inputs = smollm.forward(config, params, tokens)[1]
        return {group: grams.get(group, 0) + x.mT @ x for group, x in inputs.items()}

    grams = functools.reduce(lambda total, tokens: add_grams(total, params, tokens), batches, {})
    how = HowToQuantize(qtype=jnp.int4, channelwise_axes=[0], tiled_axes={1: 64})
    layers = dict(params["layers"])
    for group, stacked in grams.items():
        names = [f"{name}_proj" for name in group.split()]
        rows = jnp.concatenate([layers[name] for name in names], 1)
        solved = [quantize_weight(w, gram, how)[0] for w, gram in zip(rows, stacked, strict=True)]
        ends = np.cumsum([layers[name].shape[1] for name in names[:-1]], dtype=int)
        parts = jnp.split(jnp.stack([qwix.dequantize(q) for q in solved]), ends, 1)
        layers.update(zip(names, parts, strict=True))
    return params | {"layers": layers}


def bits_a_weight(params):
    weights = [w for name, w in params["layers"].items() if "_proj" in name]
    return f"{8 * sum(w.nbytes for w in weights) / sum(w.size for w in weights):.2f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("test", help="WikiText-2 test text; its first 32 windows of 512 are scored")
    parser.add_argument("--valid", help="validation text; its first 16 windows calibrate")
    parser.add_argument("--nearest", nargs="*", default=NEAREST, metavar="SCHEME")
    parser.add_argument("--calibrated", nargs="*", default=FOUR_BITS, metavar="SCHEME")
    parser.add_argument("--qwix", nargs="*", default=FOUR_BITS, metavar="SCHEME")
    parser.add_argument("--qwix-gptq", action="store_true", help="slow; needs --valid")
    args = parser.parse_args()
    if args.qwix_gptq and not args.valid:
        parser.error("--qwix-gptq needs --valid")
    config, tokenizer, params = smollm.load()
    test, model = smollm.windows(tokenizer, args.test, 32), functools.partial(smollm.logits, config)

    def report(scheme, method, quantize):
        start = time.perf_counter()
        tree = jax.block_until_ready(quantize())
        seconds = time.perf_counter() - start
        bits = "" if "qwix" in method else bits_a_weight(tree)
        score = smollm.perplexity(config, tree, test)
        print(f"{scheme:12} {method:12} {bits:>6} {score:11.2f} {seconds:8.0f}", flush=True)

    print(device_name())
    print(f"{'scheme':12} {'method':12} {'bits':>6} {'perplexity':>11} {'seconds':>8}")
    report("float32", "", lambda: params)
    for scheme in args.nearest:
        report(scheme, "nearest", functools.partial(lp.quantize_tree, params, {"_proj": scheme}))
    for scheme in args.qwix if importlib.util.find_spec("qwix") else []:
        report(scheme, "qwix", functools.partial(with_qwix, params, scheme))
    for scheme in args.calibrated if args.valid else []:
        valid = smollm.windows(tokenizer, args.valid, 16)
        calibrate = functools.partial(
            lp.quantize_calibrated, model, params, valid, {"_proj": scheme}
        )
        report(scheme, "calibrated", calibrate)
    if args.qwix_gptq:
        valid = smollm.windows(tokenizer, args.valid, 16)
        report("int4", "qwix GPTQ", functools.partial(with_qwix_gptq, config, params, valid))


if __name__ == "__main__":
    main()
