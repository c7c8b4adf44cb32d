"""Recognizes buffers that are not weights, such as masks, by their names or first values."""

import re

import numpy as np

from jaxlowp._types import Array
from jaxlowp.ops.hosts import gather_to_host

_MASK, _POSITIONS, _TABLE = "a mask", "position ids", "a rotary or sinusoidal table"
# Each is searched in a path whose parts are joined by dots. Most look at the last part alone, as a
# layer with real weights may have any name.
_NAMES = {
    _MASK: r"([._]mask|\.masked_bias|\.tril)$",
    _POSITIONS: r"[._](position_ids|token_type_ids|position_index|coords_table)$",
    _TABLE: r"[._](inv_freq|freqs_(cis|cos|sin)|(cos|sin|rope)_(cached?|table))$",
    "running state": r"^\.(batch_stats|cache)\.|\.(running_(mean|var)|cached_(key|value))$",
    "a fixed filter bank": r"\.(mel_filters|mel_scale\.fb|featurizer\.fb)$",
}
_CORNER = 16  # rows and columns that are looked at


def buffer_kind(name: str, x: Array) -> str | None:
    """The kind of buffer that a float array of rank 2 or more is, or None if it is a weight."""
    path = "." + name.replace("/", ".").lower()
    if kind := next((kind for kind, ending in _NAMES.items() if re.search(ending, path)), None):
        return kind
    if x.ndim == 4 and x.shape[:2] == (1, 1) and path.endswith(".bias"):
        return _MASK  # as GPT-2 and its descendants name it
    if not x.size:
        return None
    values = gather_to_host(x).squeeze()
    if values.ndim == 1:
        return _POSITIONS if _starts_as(values, np.arange(_CORNER)) else None
    if values.ndim == 0:
        return None
    corner = values[(0,) * (values.ndim - 2)][:_CORNER, :_CORNER].astype(np.float32)
    if _is_causal(corner) or _is_causal(corner.T):
        return _MASK
    # The first frequency of such a table is one radian a position.
    waves = np.sin(np.arange(_CORNER)), np.cos(np.arange(_CORNER))
    columns = corner[:, 0], values[(slice(None),) + (0,) * (values.ndim - 1)]
    return _TABLE if any(_starts_as(c, wave) for c in columns for wave in waves) else None


def _starts_as(line: np.ndarray, expected: np.ndarray) -> bool:
    start = line[:_CORNER].astype(np.float32)
    return len(start) >= 8 and bool(np.all(np.abs(start - expected[: len(start)]) < 0.01))


def _is_causal(corner: np.ndarray) -> bool:
    """Whether it has one value above the diagonal, and another in a band from there downward."""
    seen, hidden = corner[0, 0], corner[0, 1]
    low, high = sorted([seen, hidden])
    if not ((low, high) == (0, 1) or low < high == 0):
        return False
    lag = np.subtract.outer(*map(np.arange, corner.shape))
    window = np.count_nonzero(corner[:, 0] == seen)
    expected = np.where((lag >= 0) & (lag < window), seen, hidden)
    return bool(window > 1) and np.array_equal(corner, expected)
