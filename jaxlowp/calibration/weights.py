"""A weight that starts rounded to nearest, and whose columns GPTQ replaces a group at a time."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from jaxlowp._jax.compat import outermost_jit
from jaxlowp._types import Array
from jaxlowp.calibration.gptq import Columns, from_columns, improve, precise_matmul, to_columns
from jaxlowp.calibration.gram import damped, discounted
from jaxlowp.calibration.moments import Moments
from jaxlowp.calibration.outputs import quantize_in_stages
from jaxlowp.ops.hosts import gather_to_host, put_on_devices
from jaxlowp.quant.array import QuantizedArray

# The share of the error in its inputs that a weight compensates for. All of it would overfit the
# samples.
_CORRECTION = 0.5


class CalibratedWeight:
    """A weight during calibration.

    `faults` names what was wrong with its inputs, and `peak` is the largest of them.

    A matrix may have `output_grams`, of the loss's gradients at each group of its outputs.
    """

    def __init__(self, w: Array, q: QuantizedArray, output_grams: np.ndarray | None) -> None:
        self.output_grams = output_grams
        self.w, self.q, self.faults, self.peak = w, q, set[str](), 0.0

    @functools.cached_property
    def columns(self) -> Columns:
        return jax.tree.map(lambda leaf: gather_to_host(leaf).copy(), to_columns(self.q))

    def improve(self, ids: np.ndarray, moments: Moments) -> jax.Array:
        """Quantizes the columns with those indices, and returns their values."""
        samples, spoiled, unmasked, peak = map(gather_to_host, moments[2:])
        faults = {"unseen": not samples, "spoiled": spoiled, "unmasked": unmasked}
        self.faults |= {name for name, occurs in faults.items() if occurs}
        q, self.peak = self.q, max(self.peak, float(peak))
        lines = np.unravel_index(ids, np.delete(q.shape, q.axis).tolist())
        w = np.moveaxis(gather_to_host(self.w), q.axis, -1)[lines].T.astype(np.float32)
        gram, trust = discounted(moments.gram, moments.samples)
        target = _target(w, gram, moments.drift, trust)
        if self.output_grams is None:
            return self._round(ids, target, gram)

        def round_some(some: np.ndarray, moved: np.ndarray) -> np.ndarray:
            return gather_to_host(self._round(ids[some], moved, gram))

        values = quantize_in_stages(gather_to_host(target), self.output_grams, round_some)
        return jnp.asarray(values)

    def _round(self, ids: np.ndarray, target: Array, gram: jax.Array) -> jax.Array:
        nearest = jax.tree.map(lambda leaf: leaf[:, ids], self.columns)
        better, values = improve(target, gram, nearest, self.q.scheme, self.q.dtype)
        for full, part in zip(jax.tree.leaves(self.columns), jax.tree.leaves(better), strict=True):
            full[:, ids] = gather_to_host(part)
        return values

    def finish(self) -> None:
        def as_before(new: jax.Array, old: jax.Array) -> jax.Array:
            return put_on_devices(gather_to_host(new), old.sharding) if old.committed else new

        self.q = jax.tree.map(as_before, from_columns(self.columns, self.q), self.q)
        del self.columns


@outermost_jit
def _target(w: jax.Array, gram: jax.Array, drift: jax.Array, trust: jax.Array) -> jax.Array:
    """Moves weights toward those that best give the float outputs from the quantized inputs."""
    hessian, mean = damped(gram)
    factor = jax.scipy.linalg.cho_factor(hessian)
    shift = jax.scipy.linalg.cho_solve(factor, precise_matmul(drift / mean, w))
    return w + _CORRECTION * trust * jnp.where(jnp.isfinite(shift).all(0, keepdims=True), shift, 0)
