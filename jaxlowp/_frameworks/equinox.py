"""The primitives that Equinox defines for the libraries that are built on it."""

from typing import Any

# These pass their operands on, or some of their elements.
_PLUMBING = {"announce_transform", "maybe_set", "nonbatchable", "nondifferentiable_backward"}
_PLUMBING |= {"nontraceable", "select_if_vmap"}
# The implementations of these are plain JAX: lineax's solvers, and a primitive under vmap.
TRACEABLE = {"linear_solve", "vprim"}


def is_plumbing(name: str, params: dict[str, Any]) -> bool:
    """Whether an equation computes no float. The callback of `error_if` only raises."""
    callback = getattr(params.get("callback"), "callback_func", None)
    return name in _PLUMBING or getattr(callback, "__module__", "") == "equinox._errors"
