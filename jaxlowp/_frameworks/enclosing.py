"""The Linen or Haiku module that is running, whose variables are implicit."""

import sys
from collections.abc import Callable
from typing import NamedTuple

from jaxlowp._types import Tree


class Enclosing(NamedTuple):
    """Whether the module is creating its variables, and a function that reads what can change."""

    initializing: bool
    state: Callable[[], Tree]


def enclosing_module() -> Enclosing | None:
    return _linen() or _haiku()


def _linen() -> Enclosing | None:
    if (linen := sys.modules.get("flax.linen")) is None:
        return None
    # Flax has no public way to ask this. If it goes, this must raise, or state would be lost.
    module = linen.module._context.module_stack[-1]
    if module is None or module.scope is None:
        return None
    return Enclosing(module.is_initializing(), module.scope.root.variables)


def _haiku() -> Enclosing | None:
    if (haiku := sys.modules.get("haiku")) is None:
        return None
    try:
        initializing = haiku.running_init()
    except ValueError:  # outside `haiku.transform`
        return None
    return Enclosing(
        initializing, lambda: (haiku.get_current_state(), haiku.maybe_get_rng_sequence_state())
    )
