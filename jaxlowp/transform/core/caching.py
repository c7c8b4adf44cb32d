"""Lets an eager call reuse what an earlier one compiled for the same jit, loop or branch."""

import dataclasses
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import jax

from jaxlowp._jax.calls import HigherOrder
from jaxlowp._jax.compat import INLINE
from jaxlowp._jax.jaxprs import AnyJaxpr, open_jaxpr
from jaxlowp._types import Tree

# Keyed weakly by jaxpr. JAX keeps a jaxpr while its function lives, and so these entries last as
# long.
_JITTED: weakref.WeakKeyDictionary[Any, dict[Hashable, Callable]] = weakref.WeakKeyDictionary()


_constant = jax.jit(lambda: 0)  # gives a tracer only while a jaxpr is being built


class _Job:
    """Passes a function to jit as a static argument that always hits the cache.

    It is emptied after the call, or jit's cache would keep a jaxpr alive.
    """

    def __init__(self, fn: Callable[[Tree], Tree]) -> None:
        self.fn: Any = fn

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Job)

    def __hash__(self) -> int:
        return 0


def traced_once(
    call: HigherOrder, interpreter: Hashable, fn: Callable[[Tree], Tree], x: Tree
) -> Tree:
    """Calls `fn(x)` through a jit, cached on `call` and `interpreter`, which must determine `fn`.

    Under an outer jit it is inlined.
    """
    jitted = _JITTED.setdefault(open_jaxpr(call.body), {})
    # On JAX 0.7.2, an eager gradient would inline it too, and compile the backward pass each time.
    inline = INLINE if isinstance(_constant(), jax.core.Tracer) else False
    fields = (_weakly(getattr(call, field.name)) for field in dataclasses.fields(call))
    key: Any = interpreter, inline, type(call), *fields
    if key not in jitted:
        jitted[key] = jax.jit(lambda job, x: job.fn(x), static_argnames="job", inline=inline)
    job = _Job(fn)
    try:
        return jitted[key](job, x)
    finally:
        job.fn = None


def _weakly(field: Any) -> Hashable:
    if isinstance(field, AnyJaxpr):
        return weakref.ref(open_jaxpr(field))
    return tuple(map(_weakly, field)) if type(field) is tuple else field
