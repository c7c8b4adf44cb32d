"""The rules of `simulate(accumulate=...)`: sums in a format, and matmuls on a chip."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jaxlowp._jax.compat import vary, varying_axes
from jaxlowp._jax.jaxprs import Operation, bind_equation, operand_types, result_types
from jaxlowp._jax.names import PRODUCTS, SUMS
from jaxlowp.codec.dtypes import is_float
from jaxlowp.codec.operations import Target, convert_float
from jaxlowp.codec.stochastic import Seed
from jaxlowp.formats import Format
from jaxlowp.ops.convert import straight_through
from jaxlowp.ops.meshes import with_out_types
from jaxlowp.ops.rounded import ordered_cumsum, ordered_sum
from jaxlowp.ops.tensor_cores import Chip, tensor_core_matmul
from jaxlowp.transform.simulate.chips import Device, Passes, in_passes, passes_for
from jaxlowp.transform.simulate.rules import HIGHEST, as_written
from jaxlowp.transform.simulate.sums import as_matmul, terms_of

Accumulator = Target | Device

_MATMULS = {"dot_general", "conv_general_dilated"}
_FLOAT32 = np.dtype(np.float32)


def governs(accumulator: Accumulator, eqn: JaxprEqn) -> bool:
    """Whether `accumulated` can compute an equation. A chip only multiplies matrices."""
    on_chip = _MATMULS if isinstance(accumulator, Chip) else PRODUCTS
    names = _MATMULS | SUMS if isinstance(accumulator, Target) else on_chip
    avals = operand_types(eqn)[:2] + result_types(eqn)
    return eqn.primitive.name in names and all(is_float(aval.dtype) for aval in avals)


def accumulated(
    eqn: JaxprEqn,
    inputs: Sequence[jax.Array],
    accumulator: Accumulator,
    fmt: Format | None,
    seed: Seed | None,
) -> jax.Array | None:
    """The float32 sums, or None if the chip has nothing of its own for this matmul.

    `fmt` is the format that the operands have been rounded to, if any.
    """
    passes = None if isinstance(accumulator, Target) else passes_for(accumulator, eqn, fmt)
    is_empty = not all(x.size for x in result_types(eqn) + operand_types(eqn))
    if is_empty or not (passes or isinstance(accumulator, Target)):
        return None
    return _accumulated(Operation.of(eqn), inputs, accumulator, passes, seed)


@functools.partial(jax.jit, static_argnames=("operation", "accumulator", "passes"))
def _accumulated(
    operation: Operation,
    inputs: Sequence[jax.Array],
    accumulator: Accumulator,
    passes: Passes | None,
    seed: Seed | None,
) -> jax.Array:
    eqn = operation.eqn
    like = result_types(eqn)[0].update(dtype=_FLOAT32, weak_type=False)

    def sums(inputs: Sequence[jax.Array], seed: Seed | None) -> jax.Array:
        assert isinstance(accumulator, Target)
        if eqn.primitive.name == "cumsum":
            axis, reverse = eqn.params["axis"], eqn.params["reverse"]
            return ordered_cumsum(inputs[0], axis, reverse, accumulator, seed)
        terms = terms_of(eqn, inputs, like.shape)
        zeros = vary(jnp.zeros(terms.shape, _FLOAT32), varying_axes(like))
        return terms.finish(ordered_sum(terms.factors, terms.length, zeros, accumulator, seed))

    def on_tensor_cores(*operands: jax.Array) -> jax.Array:
        terms = terms_of(eqn, operands, like.shape)
        matmul = functools.partial(tensor_core_matmul, chip=accumulator)  # type: ignore[arg-type]
        return terms.finish(as_matmul(terms, matmul))

    def in_float32(*operands: jax.Array) -> jax.Array:
        wide = [*(convert_float(x, _FLOAT32) for x in operands), *inputs[2:]]
        return bind_equation(eqn, *wide, precision=HIGHEST, preferred_element_type=_FLOAT32)[0]

    frozen = lax.stop_gradient(inputs)
    if passes is None:
        value = with_out_types(sums, like)(frozen, seed)
    else:
        multiply = (
            with_out_types(on_tensor_cores, like) if isinstance(accumulator, Chip) else in_float32
        )
        value = in_passes(multiply, frozen[:2], passes)
    return straight_through(as_written(eqn, inputs)[0].astype(_FLOAT32), value)
