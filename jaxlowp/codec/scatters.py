"""`Minifloat.at`, which reads and updates the elements at an index."""

import dataclasses
import math
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlowp.codec import reductions
from jaxlowp.codec.codes import from_codes
from jaxlowp.codec.exact_sums import Span, exact_sum
from jaxlowp.codec.inputs import as_input, to_number
from jaxlowp.formats.names import FLOAT32

Minifloat = Any  # its class is built on this file


@dataclasses.dataclass(frozen=True)
class At:
    """`x.at[index]`, as for a JAX array. Updates that are out of range are dropped."""

    x: Minifloat
    index: Any = ...

    def __getitem__(self, index: Any) -> "At":
        return At(self.x, index)

    def get(self) -> Minifloat:
        return self.x[self.index]

    def set(self, values: Any) -> Minifloat:
        return self._with(self.x.codes.at[self.index].set(self._codes(values)))

    def add(self, values: Any) -> Minifloat:
        return self._add(values, negated=False)

    def subtract(self, values: Any) -> Minifloat:
        return self._add(values, negated=True)

    def min(self, values: Any) -> Minifloat:
        return self._extreme(values, lowest=True)

    def max(self, values: Any) -> Minifloat:
        return self._extreme(values, lowest=False)

    def multiply(self, values: Any) -> Minifloat:
        return self._in_turn(operator.mul, values)

    def divide(self, values: Any) -> Minifloat:
        return self._in_turn(operator.truediv, values)

    def power(self, values: Any) -> Minifloat:
        return self._in_turn(operator.pow, values)

    def _with(self, codes: jax.Array) -> Minifloat:
        return dataclasses.replace(self.x, codes=codes)

    def _only_at_index(self, codes: jax.Array) -> Minifloat:
        touched = jnp.zeros_like(codes, bool).at[self.index].set(True)
        return self._with(jnp.where(touched, codes, self.x.codes))

    def _codes(self, values: Any) -> jax.Array:
        x = self.x
        if isinstance(values, type(x)):
            return x._operand(values).codes
        return x.from_values(values, x.format, rounding=x.rounding, saturate=x.saturate).codes

    def _add(self, values: Any, negated: bool) -> Minifloat:
        x, span = self.x, Span.of(self.x.format)
        if isinstance(values := x._operand(values), type(x)):
            n, own = from_codes(values.codes, x.format), span
        elif isinstance(values, jax.Array):
            n, own = to_number(values), Span.of(FLOAT32)
        else:
            top = int(np.clip(math.frexp(values)[1], -200, 128))
            n, own = to_number(as_input(float(values))), Span(top - 56, top)
        n = n._replace(negative=n.negative ^ negated)
        shape = jax.eval_shape(lambda codes: codes[self.index], x.codes).shape
        n = n._replace(magnitude=jnp.broadcast_to(n.magnitude, shape))
        total = exact_sum(
            lambda old, new: old.at[self.index].add(new),
            [from_codes(x.codes, x.format), n],
            Span(min(span.low, own.low), max(span.high, own.high)),
            x.rounding,
        )
        return self._only_at_index(reductions.rounded(total, x._target))

    def _extreme(self, values: Any, lowest: bool) -> Minifloat:
        target = self.x._target
        old, new = (
            reductions.ranks(c, target, lowest) for c in (self.x.codes, self._codes(values))
        )
        return self._only_at_index(
            reductions.from_ranks(old.at[self.index].max(new), target, lowest)
        )

    def _in_turn(self, op: Callable, values: Any) -> Minifloat:
        """Applies an operator. The updates of a repeated index take turns, and each is rounded."""
        x, size = self.x, self.x.size
        places = jnp.arange(size).reshape(x.shape).at[self.index].get(mode="fill", fill_value=size)
        order = jnp.arange(places.size).reshape(places.shape)

        def step(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            codes, waiting = state
            first = jnp.full(size + 1, order.size).at[waiting].min(order)
            now = first[waiting] == order
            new = op(self._with(codes[places]), values).codes
            return codes.at[jnp.where(now, waiting, size)].set(new), jnp.where(now, size, waiting)

        codes, _ = lax.while_loop(lambda s: (s[1] < size).any(), step, (x.codes.ravel(), places))
        return self._with(codes.reshape(x.shape))
