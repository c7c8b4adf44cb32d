"""What calibration does for SmolLM2-135M-Instruct, on text like its samples and on other text.

Each row runs `jaxlowp quantize` in a new process. Perplexity is on TEST, and KL from the original
on manuals, licences and code. If llm-compressor is installed, its GPTQ gets a row too.
"""

import argparse
import importlib.util
import inspect
import pathlib
import subprocess
import sys
import tempfile
import textwrap
import time
from pydoc_data.topics import topics

import numpy as np

from jaxlowp.analysis.verify import device_name
from jaxlowp.llm.scoring import score
from jaxlowp.llm.text import WINDOW, Tokenizer

import smollm

METHODS = "nearest", "own", "text", "llm-compressor"


def other_text(tokenizer):
    """Four windows each of Python's manual, the Apache licence and Python's source."""
    manual = "\n\n".join(topics[name] for name in ("assignment", "import", "try", "objects"))
    licence = (pathlib.Path(__file__).parents[1] / "LICENSE").read_text("utf-8")
    texts = manual, licence, inspect.getsource(textwrap)
    return np.int32([tokenizer.encode(text)[: 4 * WINDOW] for text in texts]).reshape(-1, WINDOW)


def with_llm_compressor(model, scheme, windows, output):
    import datasets
    import llmcompressor
    import transformers
    from llmcompressor.modifiers.quantization import GPTQModifier

    own = transformers.AutoModelForCausalLM.from_pretrained(model.path, dtype="float32")
    rows = {"input_ids": windows.tolist(), "attention_mask": np.ones_like(windows).tolist()}
    recipe = GPTQModifier(targets="Linear", scheme=f"{scheme.upper()}A16", ignore=["lm_head"])
    llmcompressor.oneshot(
        model=own,
        dataset=datasets.Dataset.from_dict(rows),
        recipe=recipe,
        max_seq_length=WINDOW,
        num_calibration_samples=len(windows),
        output_dir=output,
    )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("test", type=pathlib.Path, help="its first 32 windows of 512 are scored")
    parser.add_argument("valid", type=pathlib.Path, help="the text to calibrate on")
    parser.add_argument("--schemes", nargs="+", default=["mxfp4", "nvfp4"])
    parser.add_argument("--methods", nargs="+", default=METHODS, choices=METHODS)
    args = parser.parse_args()
    model = smollm.load()
    tokenizer = Tokenizer(model)
    test, other = tokenizer.windows(args.test, WINDOW, 32, 32), other_text(tokenizer)
    flags = {"nearest": [], "own": ["--calibrate"], "text": ["--calibrate", args.valid]}
    print(
        f"{device_name()}\n{'scheme':8} {'method':15} {'perplexity':>10} {'KL':>6} {'seconds':>8}"
    )
    for scheme in args.schemes:
        for method in args.methods:
            with tempfile.TemporaryDirectory() as output:
                start = time.perf_counter()
                if method in flags:
                    words = ["quantize", model.path, "--scheme", scheme, "-o", output]
                    subprocess.check_output(
                        [sys.executable, "-m", "jaxlowp", *words, *flags[method]]
                    )
                elif importlib.util.find_spec("llmcompressor"):
                    windows = tokenizer.windows(args.valid, WINDOW, 16, 16)
                    with_llm_compressor(model, scheme, windows, output)
                else:
                    continue
                seconds, small = time.perf_counter() - start, smollm.load(output)
                perplexity, kl = score(small, test)["perplexity"], score(small, other, model)["kl"]
            print(f"{scheme:8} {method:15} {perplexity:10.2f} {kl:6.3f} {seconds:8.0f}", flush=True)


if __name__ == "__main__":
    main()
