"""Calibrates a language model a layer at a time, on a text or on samples that it writes itself."""

import pathlib
import re
from collections.abc import Callable

import jax
import numpy as np

from jaxlowp._display import progress_bar
from jaxlowp.calibration.model import Calibrator, Sample
from jaxlowp.llm import llama, loading
from jaxlowp.llm.generation import continuation
from jaxlowp.llm.gradients import gradients
from jaxlowp.llm.loading import LanguageModel
from jaxlowp.llm.text import WINDOW, Tokenizer
from jaxlowp.quant.array import QuantizedArray
from jaxlowp.quant.scheme import Scheme

TOKENS = 1 << 13  # to calibrate on, by default
_OWN_LENGTH = 128  # each step of sampling reads the model, so samples are short and many
_HELD_OUT = 8  # one window is held out for each so many


def samples(
    model: LanguageModel, text: pathlib.Path | None, tokens: int = TOKENS
) -> tuple[np.ndarray, np.ndarray]:
    """Windows of tokens to calibrate on, and others to score on."""
    tokenizer = Tokenizer(model)
    length = min(WINDOW if text else _OWN_LENGTH, model.config.context)
    count = max(tokens // length, 2)
    count += -(-count // _HELD_OUT)
    if text:
        windows = tokenizer.windows(text, length, min(count, 5), 16 * count)
        windows = windows[np.linspace(0, len(windows) - 1, min(count, len(windows)), dtype=int)]
    else:
        windows = _written(model, tokenizer.encode("")[:1], count, length)
    held = -(-len(windows) // (_HELD_OUT + 1))
    return windows[:-held], windows[-held:]


def _written(model: LanguageModel, start: list[int], count: int, length: int) -> np.ndarray:
    """Samples text from the model. Each starts from a random token, which varies the topics."""
    firsts = np.random.default_rng(0).integers(model.config.vocabulary, size=count)
    prompts = np.array([[*start, first] for first in firsts], np.int32)
    steps, columns = length - prompts.shape[1], [prompts]
    with progress_bar("Writing samples", steps) as advance:
        for ids in continuation(model, prompts, steps, temperature=1, seed=0):
            columns.append(ids[:, None])
            advance()
    return np.concatenate(columns, 1)


def by_layer(
    model: LanguageModel, schemes: dict[str, Scheme], windows: np.ndarray, peaks: dict[str, float]
) -> Callable[[str], QuantizedArray]:
    """A function that gives each weight, in the layers' order. It adds their inputs to `peaks`."""
    config, ready = model.config, dict[str, QuantizedArray]()
    calibrate = Calibrator(
        lambda w, x: llama.layer(config, w, x)[0], share_tensor_scales=True, returns_next_batch=True
    )
    step = max(WINDOW // windows.shape[1], 1)
    tokens = [windows[i : i + step] for i in range(0, len(windows), step)]
    layers = enumerate(gradients(model, tokens))
    embedded = (loading.embed(model.embedding_and_head, ids) for ids in tokens)
    batches = [Sample(x, x) for x in embedded]

    def weight(name: str) -> QuantizedArray:
        while name not in ready:
            layer, (lengths, grams) = next(layers)
            prefix = llama.prefix(layer)
            batches[:] = [b._replace(gradients=g) for b, g in zip(batches, lengths, strict=True)]
            own = [n for n in llama.layer_shapes(config) if prefix + n in schemes]
            rules = {f"^{re.escape(n)}$": schemes[prefix + n] for n in own}
            with jax.default_matmul_precision("highest"):
                result = calibrate(model.read_layer(layer), batches, rules, prefix, grams)
            batches[:] = result.outputs
            ready.update({prefix + n: result.params[n] for n in own})
            peaks.update(result.peaks)
        return ready.pop(name)

    return weight
