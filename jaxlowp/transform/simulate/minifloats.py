"""Lets a function of floats take and return `Minifloat`s."""

from typing import cast

import jax

from jaxlowp._types import Tree
from jaxlowp.codec.dtypes import is_float
from jaxlowp.codec.minifloat import Minifloat
from jaxlowp.codec.operations import Target
from jaxlowp.quant.array import is_quantized


def is_minifloat(x: object) -> bool:
    return isinstance(x, Minifloat)


def shared_target(arguments: Tree) -> Target | None:
    """The format and the settings of the `Minifloat`s in a tree, if it has any."""
    found = [x for x in jax.tree.leaves(arguments, is_minifloat) if is_minifloat(x)]
    for other in found:
        found[0]._operand(other)
    return found[0]._target if found else None


def as_minifloats(result: Tree, target: Target) -> Tree:
    def convert(x: Tree) -> Tree:
        if not (isinstance(x, jax.Array) and is_float(x.dtype)):
            return x
        fmt, mode, saturate = cast(tuple, target)
        return Minifloat.from_values(x, fmt, rounding=mode, saturate=saturate)

    return jax.tree.map(convert, result, is_leaf=is_quantized)
