"""The demo's language model: a residual MLP that predicts a byte from the ones before it."""

import pathlib
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
import optax
from numpy.lib.stride_tricks import sliding_window_view

from jaxlowp._types import Array, Tree

CONTEXT, EMBEDDING, WIDTH, BATCH = 8, 32, 256, 256
_LEAST_BYTES = 1000


def read_text(path: pathlib.Path | None = None) -> tuple[np.ndarray, ...]:
    """Windows of bytes to train on, and held-out ones. The default is Python's own help text."""
    if path is None:
        from pydoc_data.topics import topics

        # Topics repeat each other's paragraphs, which would leak into the held-out part.
        paragraphs = dict.fromkeys("\n\n".join(topics.values()).split("\n\n"))
        text = "\n\n".join(paragraphs).encode()
    elif len(text := path.read_bytes()) < _LEAST_BYTES:
        raise ValueError(f"{path} has {len(text)} bytes; the demo needs at least {_LEAST_BYTES}.")
    data = np.frombuffer(text, np.uint8)
    held = min(len(data) // 10, 1 << 15)
    return tuple(sliding_window_view(part, CONTEXT + 1) for part in (data[:-held], data[-held:]))


def batches(windows: np.ndarray, steps: int, seed: int = 0) -> Iterator[np.ndarray]:
    rng = np.random.default_rng(seed)
    return (windows[rng.integers(len(windows), size=BATCH)] for _ in range(steps))


def init(seed: int = 0) -> dict[str, Tree]:
    rng = np.random.default_rng(seed)

    def dense(inputs: int, outputs: int) -> dict[str, jax.Array]:
        kernel = rng.standard_normal((inputs, outputs), np.float32) / inputs**0.5
        return {"kernel": jnp.asarray(kernel), "bias": jnp.zeros(outputs, jnp.float32)}

    return {
        "embedding": jnp.asarray(rng.standard_normal((256, EMBEDDING), np.float32) / 2),
        "input": dense(CONTEXT * EMBEDDING, WIDTH),
        "hidden": [dense(WIDTH, WIDTH), dense(WIDTH, WIDTH)],
        "output": dense(WIDTH, 256),
    }


def loss(params: Tree, windows: Array) -> jax.Array:
    """Nats a byte. It is plain JAX, and knows nothing of low precision."""

    def dense(layer: dict[str, jax.Array], x: jax.Array) -> jax.Array:
        return jnp.dot(x, layer["kernel"]) + layer["bias"]

    ids = jnp.asarray(windows, jnp.int32)
    x = dense(params["input"], params["embedding"][ids[:, :-1]].reshape(len(ids), -1))
    for layer in params["hidden"]:
        x += dense(layer, jax.nn.relu(x))
    logits = dense(params["output"], jax.nn.relu(x))
    return optax.softmax_cross_entropy_with_integer_labels(logits, ids[:, -1]).mean()


def adamw(steps: int) -> optax.GradientTransformation:
    rate = optax.warmup_cosine_decay_schedule(0, 2e-3, steps // 20, steps + 1, 1e-4)
    return optax.adamw(rate, weight_decay=0.1)
