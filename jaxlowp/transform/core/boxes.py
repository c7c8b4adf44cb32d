"""What the interpreter passes from one equation to the next."""

import dataclasses
from typing import Any, TypeAlias, TypeGuard

import jax

from jaxlowp._types import ArrayType

Value: TypeAlias = Any  # an array, a jaxpr's literal, or a `Box`


class Box:
    """A transformation's own representation of an array. It is a pytree, to pass control flow."""

    @property
    def type(self) -> ArrayType:
        """What `jax.typeof` says of the array that this stands for."""
        raise NotImplementedError

    @property
    def differentiable(self) -> jax.Array | None:
        """The first leaf, if gradients flow to it."""
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class ArrayBox(Box):
    """A box that holds the array itself."""

    array: jax.Array

    @property
    def type(self) -> ArrayType:
        return jax.typeof(self.array)

    @property
    def differentiable(self) -> jax.Array:
        return self.array


def unwrap(x: Value) -> Value:
    """The array in an `ArrayBox`, in the dtype in which it is held."""
    return x.array if isinstance(x, ArrayBox) else x


def is_box(x: object) -> TypeGuard[Box]:
    return isinstance(x, Box)
