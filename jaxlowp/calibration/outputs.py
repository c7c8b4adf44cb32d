"""GPTQ's error feedback along a weight's other axis: later outputs cancel earlier ones' errors.

With a Gram matrix for the inputs and another for the loss's gradients, the loss is about
`trace(E.T @ inputs @ E @ gradients)` for an error `E` (Tseng et al., 2025). So the best move of the
remaining outputs does not depend on the inputs.
"""

from collections.abc import Callable

import numpy as np

# How many groups of outputs are rounded in sequence. More would gain little, and each is a call of
# GPTQ.
_STAGES = 8
_DAMPING = 0.05


def quantize_in_stages(
    w: np.ndarray, grams: np.ndarray, quantize: Callable[[np.ndarray, np.ndarray], np.ndarray]
) -> np.ndarray:
    """Quantizes `w` in stages. Its columns come in groups that each have one of the `grams`.

    `quantize(ids, target)` rounds the columns with those numbers toward a target.
    """
    groups, size, _ = grams.shape
    sizes = np.diagonal(grams, axis1=1, axis2=2)
    order, values = np.argsort(-sizes, 1), np.empty_like(w)
    roots = np.stack([_root(gram[own][:, own]) for gram, own in zip(grams, order, strict=True)])
    order += size * np.arange(groups)[:, None]
    errors = np.zeros((groups, size, len(w)), np.float32)
    for stage in np.array_split(np.arange(size), min(_STAGES, size)):
        band, ids = roots[:, stage], order[:, stage].ravel()
        feedback = np.linalg.solve(band[:, :, stage], band).astype(np.float32)
        values[:, ids] = quantize(ids, w[:, ids] + (feedback @ errors).reshape(len(ids), -1).T)
        with np.errstate(invalid="ignore"):  # a block with NaN or infinity spoils no other
            left = np.nan_to_num(w[:, ids] - values[:, ids], posinf=0, neginf=0)
        errors[:, stage] = left.T.reshape(groups, len(stage), -1)
    return values


def _root(gram: np.ndarray) -> np.ndarray:
    """Lower triangular, with `root.T @ root` proportional to the damped matrix."""
    mean = gram.trace() / len(gram)
    if not (mean > 0 and np.isfinite(gram).all()):
        return np.eye(len(gram))
    hessian = gram.astype(np.float64) / mean + _DAMPING * np.eye(len(gram))
    return np.linalg.cholesky(hessian[::-1, ::-1])[::-1, ::-1].T
