"""Perplexity of SmolLM2-135M-Instruct with its 210 projections quantized, beside qwix."""

import argparse
import functools
import importlib.util
import time

import jax

import jaxlowp as lp
from jaxlowp.analysis.verify import device_name
from jaxlowp.quant.scheme import PRESETS

import smollm

NEAREST = [*PRESETS, "nvfp4:mse", "mxfp4:floor", "mxfp4:mse"]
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
    args = parser.parse_args()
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


if __name__ == "__main__":
    main()
