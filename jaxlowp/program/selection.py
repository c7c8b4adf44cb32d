"""Marks the parts of a function that transformations leave alone."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import JaxprEqn

FULL_PRECISION = "jaxlowp_full_precision"  # the name of a scope


def full_precision(fn: Callable) -> Callable:
    """Marks a function for `autocast` and `simulate` to leave alone. It changes no value.

    Examples:
        >>> x, exact = jnp.array([1.001, 1.0]), lp.full_precision(jnp.dot)
        >>> [float(y) > 2 for y in lp.autocast(lambda x: (x @ x, exact(x, x)), "bfloat16")(x)]
        [False, True]
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function, not {type(fn).__name__}.")

    @functools.wraps(fn, updated=())
    def marked(*args: Any, **kwargs: Any) -> Any:
        with jax.named_scope(FULL_PRECISION):
            return fn(*args, **kwargs)

    return marked


def full_precision_call(eqn: JaxprEqn) -> int | None:
    """Identifies the outermost call of a marked function around the equation, or returns None."""
    return scope_entry(eqn, FULL_PRECISION)


def scope_entry(eqn: JaxprEqn, name: str) -> int | None:
    """Identifies the `with jax.named_scope(name)` block around the equation, or returns None."""
    return next((id(s) for s in eqn.source_info.name_stack.stack if s.name == name), None)
