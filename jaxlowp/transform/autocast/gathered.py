"""For `autocast` inside `shard_map`: matmuls read a copy that was narrowed before its gather."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir

from jaxlowp._jax.jaxprs import bind_equation, operation_name, result_types
from jaxlowp._jax.names import RESHAPES, SLICES
from jaxlowp.codec.dtypes import is_float
from jaxlowp.transform.core.boxes import ArrayBox, Box, Value, unwrap

_MOVES = RESHAPES | SLICES | {"all_gather", "broadcast_in_dim", "copy", "name", "pvary", "rev"}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class WithNarrowCopy(ArrayBox):
    """An array that is gathered or saved both wide and narrow. XLA drops the wide one if unused.

    Gradients flow to `array`, so they neither underflow nor sum in 16 bits.
    """

    narrow: jax.Array


def with_narrow_copies(
    eqn: JaxprEqn, inputs: list[Value], outputs: Sequence[Value], dtype: np.dtype
) -> Sequence[Value]:
    """An equation's outputs, with narrow copies if it gathers wide floats or moves such a box."""
    if operation_name(eqn) not in _MOVES:
        return outputs
    x, *others = inputs
    if isinstance(x, WithNarrowCopy) and not any(isinstance(v, Box) for v in others):
        return list(map(WithNarrowCopy, outputs, bind_equation(eqn, x.narrow, *others)))
    own = result_types(eqn)[0].dtype
    if operation_name(eqn) == "all_gather" and is_float(own) and own.itemsize > dtype.itemsize:
        narrow = lax.stop_gradient(unwrap(x)).astype(dtype)
        return [WithNarrowCopy(outputs[0], bind_equation(eqn, narrow)[0])]
    return outputs


def _read(array: jax.Array, narrow: jax.Array) -> jax.Array:
    return narrow.astype(array.dtype)


def _batch(inputs: Sequence[jax.Array], axes: Sequence[Any]) -> tuple[jax.Array, int]:
    size = next(x.shape[a] for x, a in zip(inputs, axes, strict=True) if a is not None)
    pairs = zip(inputs, axes, strict=True)
    fronted = [lax.broadcast(x, (size,)) if a is None else jnp.moveaxis(x, a, 0) for x, a in pairs]
    return from_narrow_p.bind(*fronted), 0


# Returns its first operand, with the values of its narrow copy. It is a primitive because a
# `custom_jvp` would stop `quantized` from following a weight.
from_narrow_p = Primitive("jaxlowp_from_narrow")
from_narrow_p.def_impl(_read)
from_narrow_p.def_abstract_eval(lambda array, narrow: array)
mlir.register_lowering(from_narrow_p, mlir.lower_fun(_read, multiple_results=False))
ad.primitive_jvps[from_narrow_p] = lambda x, tangents: (from_narrow_p.bind(*x), tangents[0])
batching.primitive_batchers[from_narrow_p] = _batch
