"""SmolLM2-135M-Instruct as GGUF files of llama.cpp's and of ours, by KL from the float model.

llama.cpp's programs must be on the PATH. Its importance matrix comes from TEXT, and our files are
calibrated without any text. All are scored by our reader, on manuals, licences and code.
Files that are already in FOLDER are not made again.
"""

import argparse
import pathlib
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np

from jaxlowp.llm import calibrating, loading
from jaxlowp.llm.text import WINDOW, Tokenizer

import smollm
from calibrated import other_text

# For each of llama.cpp's types, the options that give us a file which is no larger.
OURS = {
    "Q4_0": ["--scheme", "q4_0"],
    "IQ4_NL": ["--scheme", "iq4_nl"],
    "Q4_K_M": ["--bits", "5.52"],
}


def made(path, *command):
    if not path.exists():
        subprocess.run(list(map(str, command)), check=True, capture_output=True)
    return path


def log_shares(model, windows):
    xs = [loading.embed(model.embedding_and_head, ids[None]) for ids in windows]
    for weights in model.layers():
        xs = jax.block_until_ready([loading.layer(model.config, weights, x, None)[0] for x in xs])
    return (
        jax.nn.log_softmax(loading.head(model.config, model.embedding_and_head, x)[0, :-1])
        for x in xs
    )


@jax.jit
def divergence(exact, other):
    return (jnp.exp(exact) * (exact - other)).sum(1).mean()


def files(model, text, folder, kinds):
    """Yields each type, who made the file, and its path."""
    ours = sys.executable, "-m", "jaxlowp", "quantize", model.path
    floats, matrix = folder / "float.gguf", folder / "imatrix.gguf"
    made(floats, *ours, "--scheme", "float", "-o", floats)
    amount = "-c", WINDOW, "--chunks", calibrating.TOKENS // WINDOW
    made(matrix, "llama-imatrix", "-m", floats, "-f", text, *amount, "--no-ppl", "-o", matrix)
    for kind in kinds:
        theirs, own = folder / f"llama-{kind}.gguf", folder / f"jaxlowp-{kind}.gguf"
        yield (
            kind,
            "llama.cpp",
            made(theirs, "llama-quantize", "--imatrix", matrix, floats, theirs, kind),
        )
        yield kind, "jaxlowp", made(own, *ours, *OURS[kind], "--calibrate", "-o", own)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("text", type=pathlib.Path)
    parser.add_argument("folder", type=pathlib.Path)
    parser.add_argument("--types", nargs="+", default=list(OURS), choices=OURS)
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    model = smollm.load()
    windows = other_text(Tokenizer(model))
    exact, baselines = list(log_shares(model, windows)), {}
    print(f"{'type':8} {'made by':10} {'MB':>6} {'KL':>7} {'ratio':>6}  manual, licence, code")
    for kind, maker, path in files(model, args.text, args.folder, args.types):
        each = np.array(list(map(divergence, exact, log_shares(smollm.load(path), windows))))
        kl, size = each.mean(), path.stat().st_size / 1e6
        ratio, parts = kl / baselines.setdefault(kind, kl), each.reshape(3, -1).mean(1).round(4)
        print(f"{kind:8} {maker:10} {size:6.1f} {kl:7.4f} {ratio:6.2f}  {parts}", flush=True)


if __name__ == "__main__":
    main()
