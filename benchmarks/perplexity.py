"""Perplexity of SmolLM2-135M-Instruct with its 210 projections rounded to nearest, beside qwix."""

import argparse
import importlib.util
import pathlib

import jaxlowp as lp
from jaxlowp.analysis.verify import device_name
from jaxlowp.llm.scoring import score
from jaxlowp.llm.text import WINDOW, Tokenizer
from jaxlowp.quant.scheme import PRESETS

import smollm

NEAREST = [*PRESETS, "nvfp4:mse", "mxfp4:floor", "mxfp4:mse"]


def with_qwix(weights, name):
    import qwix

    # qwix's tiles must divide a row, and SmolLM2 has rows of 576.
    tiles = {1: 64 if name == "int4" else lp.get_scheme(name).block}

    def convert(w):
        return qwix.dequantize(qwix.quantize(w, name, channelwise_axes=[0], tiled_axes=tiles))

    return {name: convert(w) if "_proj" in name else w for name, w in weights.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("test", type=pathlib.Path, help="its first 32 windows of 512 are scored")
    parser.add_argument("--nearest", nargs="*", default=NEAREST, metavar="SCHEME")
    parser.add_argument("--qwix", nargs="*", default=["mxfp4", "nvfp4", "int4"], metavar="SCHEME")
    args = parser.parse_args()
    model = smollm.load()
    weights, test = smollm.weights_of(model), Tokenizer(model).windows(args.test, WINDOW, 32, 32)

    def report(scheme, method, tree):
        packed = [w for w in tree.values() if isinstance(w, lp.QuantizedArray)]
        size = sum(w.size for w in packed)
        bits = f"{8 * sum(w.nbytes for w in packed) / size:.2f}" if size else ""
        perplexity = score(smollm.with_weights(model, tree), test)["perplexity"]
        print(f"{scheme:12} {method:12} {bits:>6} {perplexity:11.2f}", flush=True)

    print(device_name())
    print(f"{'scheme':12} {'method':12} {'bits':>6} {'perplexity':>11}")
    report("float32", "", weights)
    for scheme in args.nearest:
        report(scheme, "nearest", lp.quantize_tree(weights, {"_proj": scheme}))
    for scheme in args.qwix if importlib.util.find_spec("qwix") else []:
        report(scheme, "qwix", with_qwix(weights, scheme))


if __name__ == "__main__":
    main()
