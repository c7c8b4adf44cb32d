"""Handles transformations called inside a Linen or Haiku module, whose variables are implicit."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from jaxlowp._types import Tree
from jaxlowp.ops.trees import dequantize_tree
from jaxlowp.transform.tracing import wraps


class _Enclosing(NamedTuple):
    """Whether the module is creating its variables, and a function that reads what can change."""

    initializing: bool
    state: Callable[[], Tree]


def guard_module_state(fn: Callable, run: Callable) -> Callable:
    """Wraps `run`, the transformed `fn`, so that it refuses to change an enclosing module's state.

    Whatever `fn` stored in the module while it was traced would be a leaked tracer.
    """

    @wraps(fn)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        if (module := _linen() or _haiku()) is None:
            return run(*args, **kwargs)
        if module.initializing:
            return fn(*dequantize_tree(args), **dequantize_tree(kwargs))
        before = jax.tree.leaves(module.state())
        result = run(*args, **kwargs)
        if list(map(id, jax.tree.leaves(module.state()))) != list(map(id, before)):
            raise ValueError(
                "The transformed function changes the state of the Linen or Haiku module that "
                "calls it, as BatchNorm, sow and hk.next_rng_key do. That change would be lost. "
                "Transform the whole model's apply function instead."
            )
        return result

    return guarded


def _linen() -> _Enclosing | None:
    # Flax has no public way to ask which module is running.
    context = getattr(sys.modules.get("flax.linen.module"), "_context", None)
    module = context.module_stack[-1] if context else None
    if module is None or module.scope is None:
        return None
    return _Enclosing(module.is_initializing(), module.scope.root.variables)


def _haiku() -> _Enclosing | None:
    if (haiku := sys.modules.get("haiku")) is None:
        return None
    try:
        initializing = haiku.running_init()
    except ValueError:  # outside `haiku.transform`
        return None
    return _Enclosing(
        initializing, lambda: (haiku.get_current_state(), haiku.maybe_get_rng_sequence_state())
    )
