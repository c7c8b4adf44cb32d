"""What the interpreter passes from one equation to the next."""

from typing import Any, TypeAlias, TypeGuard

import jax

from jaxlowp._types import ArrayType

Value: TypeAlias = Any  # an array, a jaxpr's literal, or a `Box`


class Box:
    """An array that a transformation holds in its own way. As a pytree, it passes control flow."""

    holds_tangents = False  # whether it is one array, so that its tangent can be boxed alike

    @property
    def type(self) -> ArrayType:
        """What `jax.typeof` says of the array that this stands for."""
        raise NotImplementedError

    @property
    def differentiable(self) -> jax.Array | None:
        """The first leaf, if gradients flow to it."""
        raise NotImplementedError


def is_box(x: object) -> TypeGuard[Box]:
    return isinstance(x, Box)
