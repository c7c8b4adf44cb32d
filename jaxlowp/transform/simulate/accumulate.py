"""The rules of `simulate(accumulate=...)`: sums in a format, and products on tensor cores."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jaxlowp._jax.compat import vary, varying_axes
from jaxlowp._jax.jaxprs import bind_equation, operand_types, result_types
from jaxlowp._jax.names import SUMS
from jaxlowp.codec.dtypes import is_float
from jaxlowp.codec.operations import Target, convert_float
from jaxlowp.codec.stochastic import Seed
from jaxlowp.formats import Format
from jaxlowp.formats.names import FLOAT32, FORMATS
from jaxlowp.ops.convert import straight_through
from jaxlowp.ops.meshes import with_out_types
from jaxlowp.ops.rounded import ordered_cumsum, ordered_sum
from jaxlowp.ops.tensor_cores import INSTRUCTIONS, Chip, tensor_core_matmul
from jaxlowp.transform.simulate.sums import as_matmul, terms_of

Accumulator = Target | Chip

_MATMULS = {"dot_general", "conv_general_dilated"}
_FLOAT32 = np.dtype(np.float32)


def governs(accumulator: Accumulator, eqn: JaxprEqn) -> bool:
    """Whether `accumulated` can compute an equation. Tensor cores only multiply matrices."""
    names = _MATMULS | SUMS if isinstance(accumulator, Target) else _MATMULS
    avals = operand_types(eqn) + result_types(eqn)
    return eqn.primitive.name in names and all(is_float(aval.dtype) for aval in avals)


def accumulated(
    eqn: JaxprEqn,
    inputs: Sequence[jax.Array],
    accumulator: Accumulator,
    fmt: Format | None,
    seed: Seed | None,
) -> jax.Array:
    """The float32 sums. `fmt` is the format that the operands have been rounded to, if any."""
    like = result_types(eqn)[0].update(dtype=_FLOAT32, weak_type=False)
    plain = bind_equation(eqn, *inputs)[0].astype(_FLOAT32)
    if not all(x.size for x in (plain, *inputs)):
        return plain

    def sums(inputs: Sequence[jax.Array], seed: Seed | None) -> jax.Array:
        if not isinstance(accumulator, Target):
            narrow = [convert_float(x, _tensor_core_dtype(x, fmt)) for x in inputs]
            terms = terms_of(eqn, narrow, like.shape)
            matmul = functools.partial(tensor_core_matmul, chip=accumulator)
            return terms.finish(as_matmul(terms, matmul))
        if eqn.primitive.name == "cumsum":
            axis, reverse = eqn.params["axis"], eqn.params["reverse"]
            return ordered_cumsum(inputs[0], axis, reverse, accumulator, seed)
        terms = terms_of(eqn, inputs, like.shape)
        zeros = vary(jnp.zeros(terms.shape, _FLOAT32), varying_axes(like))
        return terms.finish(ordered_sum(terms.factors, terms.length, zeros, accumulator, seed))

    return straight_through(plain, with_out_types(sums, like)(lax.stop_gradient(inputs), seed))


def _tensor_core_dtype(x: jax.Array, fmt: Format | None) -> np.dtype:
    """The dtype for a tensor core's operand: the simulated format, if tensor cores read that."""
    narrow = (jnp.dtype(name) for name in INSTRUCTIONS if FORMATS[name] == fmt != FLOAT32)
    return next(narrow, x.dtype)
