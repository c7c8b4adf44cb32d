"""How well a language model predicts a text, and how close it stays to another."""

from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np

from jaxlowp.llm import loading
from jaxlowp.llm.loading import LanguageModel

_HELD = 1 << 14  # tokens whose activations are held while each layer is read once


def _logits(model: LanguageModel, windows: np.ndarray) -> Iterator[jax.Array]:
    config, tables = model.config, model.embedding_and_head
    step = max(_HELD // windows.shape[1], 1)
    for start in range(0, len(windows), step):
        xs = [loading.embed(tables, ids[None]) for ids in windows[start : start + step]]
        for weights in model.layers():
            xs = jax.block_until_ready([loading.layer(config, weights, x, None)[0] for x in xs])
        yield from (loading.head(config, tables, x)[0] for x in xs)


@jax.jit
def _means(ids: jax.Array, *logits: jax.Array) -> list[jax.Array]:
    ours, *others = logs = [jax.nn.log_softmax(x[:-1]) for x in logits]
    means = [-jnp.take_along_axis(x, ids[1:, None], 1).mean() for x in logs]
    for theirs in others:
        means.append((jnp.exp(theirs) * (theirs - ours)).sum(1).mean())
        means.append((ours.argmax(1) == theirs.argmax(1)).mean(dtype=jnp.float32))
    return means


def score(
    model: LanguageModel,
    windows: np.ndarray,
    against: LanguageModel | None = None,
    advance: Callable[[], None] = lambda: None,
) -> dict[str, float]:
    """Over each window's tokens but the first. KL is from `against`, in nats a token."""
    if against and against.config.vocabulary != model.config.vocabulary:
        raise ValueError(f"{model.path} and {against.path} have vocabularies of different sizes.")
    rows = []
    with jax.default_matmul_precision("highest"):
        streams = [_logits(m, windows) for m in (model, against) if m]
        for window in zip(windows, *streams, strict=True):
            rows.append(jax.device_get(_means(*window)))
            advance()
    means = np.mean(rows, 0, np.float64)
    figures = {"tokens": windows[:, 1:].size, "perplexity": float(np.exp(means[0]))}
    if against:
        figures["against_perplexity"] = float(np.exp(means[1]))
        figures |= {"kl": float(means[2]), "top1_agreement": float(means[3])}
    return figures
