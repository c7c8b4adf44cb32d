"""Measures what each operand of a matmul loses to its recipe's quantizer."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from jaxlowp._jax import calls
from jaxlowp._jax.jaxprs import bind_equation, operand_types, walk
from jaxlowp.codec.dtypes import is_float
from jaxlowp.ops.quantize import dequantize
from jaxlowp.program.graph import Entered, Node, Steps
from jaxlowp.quant.array import QuantizedArray
from jaxlowp.quant.recipe import Role


class Losses(NamedTuple):
    """Of the finite values. `signal` and `noise` are logarithms of sums of squares, for range."""

    largest: Any
    smallest: Any
    count: Any
    flushed: Any
    signal: Any
    noise: Any

    @classmethod
    def empty(cls, rows: int) -> "Losses":
        return cls(*(jnp.full(rows, x, jnp.float32) for x in (0, np.inf, 0, 0, -np.inf, -np.inf)))

    def including(self, row: int, new: "Losses") -> "Losses":
        merged = jax.tree.map(lambda x, y: jnp.stack([x[row], y]), self, new).merged()
        return jax.tree.map(lambda x, y: x.at[row].set(y), self, merged)

    def merged(self) -> "Losses":
        """Over the first axis."""
        energies = (jax.nn.logsumexp(x, 0) for x in (self.signal, self.noise))
        sums = self.count.sum(0), self.flushed.sum(0)
        return Losses(self.largest.max(0), self.smallest.min(0), *sums, *energies)

    @property
    def sqnr_db(self) -> float:
        return (
            math.inf if self.noise == -math.inf else 10 * (self.signal - self.noise) / math.log(10)
        )


@jax.jit
def measure(x: jax.Array, q: QuantizedArray) -> Losses:
    rounded = dequantize(q, np.float32)
    x = jnp.broadcast_to(x.astype(np.float32), rounded.shape)
    finite = jnp.isfinite(x) & jnp.isfinite(rounded)
    size, error = jnp.where(finite, abs(x), 0), jnp.where(finite, x - rounded, 0)
    unit = jnp.maximum(size.max(), np.finfo(np.float32).tiny)
    energies = (jnp.log(jnp.square(v / unit).sum()) + 2 * jnp.log(unit) for v in (size, error))
    flushed = ((size > 0) & (rounded == 0)).sum(dtype=np.float32)
    smallest = jnp.where(size > 0, size, np.inf).min()
    return Losses(size.max(), smallest, jnp.full_like(flushed, x.size), flushed, *energies)


def _role(eqn: JaxprEqn) -> Role | None:
    if not isinstance(role := eqn.params.get("purpose"), Role):
        return None
    x = operand_types(eqn)[0]
    return role if is_float(x.dtype) and x.size else None


def _inlined(eqn: JaxprEqn) -> calls.HigherOrder | None:
    call = calls.as_call(eqn)
    return call if isinstance(call, calls.Call | calls.Remat | calls.CustomDerivative) else None


def _roles_in(eqn: JaxprEqn) -> Iterator[Role]:
    if role := _role(eqn):
        yield role
    elif call := _inlined(eqn):
        for inner in calls.outer_equations(call.body):
            yield from _roles_in(inner)


def find_quantizers(steps: Steps) -> Iterator[tuple[Node, Role]]:
    """Each quantizer in the order in which it runs, with the operation that holds it."""
    for eqn, step in steps.items():
        if isinstance(step, Entered):
            yield from find_quantizers(step.steps)
        else:
            yield from ((step, role) for role in _roles_in(eqn))


def run_watching(eqn: JaxprEqn, inputs: list[Any], record: Callable[[Losses], None]) -> list[Any]:
    """Runs an equation, and measures each quantizer in it."""
    with eqn.ctx.manager:
        if (call := _inlined(eqn)) and any(_roles_in(eqn)):
            return walk(call.body, inputs, lambda inner, own: run_watching(inner, own, record))
        outputs = bind_equation(eqn, *inputs)
        if _role(eqn):
            record(measure(inputs[0], eqn.params["results"].unflatten(outputs)))
        return outputs
