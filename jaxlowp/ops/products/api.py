"""The public matmuls with quantized operands. All of them call `checked_dot_general`."""

import functools
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxlowp._jax.compat import INLINE, manual_axes, vary
from jaxlowp._types import ArrayLike, DimensionNumbers, DTypeLike, Precision
from jaxlowp.backends.xla import operand_dtype
from jaxlowp.codec.dtypes import at_least_float32, float_dtype
from jaxlowp.codec.inputs import real_array
from jaxlowp.ops.convert import straight_through
from jaxlowp.ops.products.primitive import ProductInputs, bind_product, bind_swapped
from jaxlowp.ops.products.rotated import rotated_product, rotation_of
from jaxlowp.ops.quantize import dequantize
from jaxlowp.quant.array import AnyArray, QuantizedArray, is_quantized, validate
from jaxlowp.quant.blocks import spans_matrix
from jaxlowp.quant.contraction import Contraction, ProductConfig


def dot_general(
    lhs: ArrayLike | QuantizedArray,
    rhs: ArrayLike | QuantizedArray,
    dimension_numbers: DimensionNumbers,
    precision: Precision = None,
    preferred_element_type: DTypeLike | None = None,
    *,
    out_sharding: jax.NamedSharding | jax.P | None = None,
) -> jax.Array:
    """`lax.dot_general`, with either or both operands quantized.

    The result is the product of the dequantized operands, up to the order of the sums, which are
    in float32 or wider, in the backward pass too. Scales that are constant along the contraction
    multiply the result instead of the elements. Two such int8 operands multiply as integers, and
    two FP8 ones as FP8 where the device can. NaN and infinity spread as in `lax.dot_general`, and
    subnormals may count as zero. Quantized operands get no gradient.

    Args:
        lhs: An array or a `QuantizedArray`.
        rhs: The same.
        dimension_numbers: `((lhs_contracting, rhs_contracting), (lhs_batch, rhs_batch))`.
        precision: As in `lax.dot_general`.
        preferred_element_type: The result's float dtype. By default, that of the two operands.
        out_sharding: On an Explicit mesh, the result's sharding.

    Examples:
        >>> experts = lp.quantize(jnp.ones((2, 64, 3)), "mxfp4", axis=1)
        >>> lp.dot_general(jnp.ones((2, 64)), experts, (((1,), (1,)), ((0,), (0,)))).tolist()
        [[64.0, 64.0, 64.0], [64.0, 64.0, 64.0]]
    """
    lhs, rhs = _operands("dot_general", lhs=lhs, rhs=rhs)
    axes, dtype = Contraction.of(dimension_numbers, lhs, rhs), preferred_element_type
    dtype = None if dtype is None else float_dtype(dtype, "preferred_element_type")
    if isinstance(out_sharding, jax.P):
        out_sharding = jax.NamedSharding(jax.sharding.get_abstract_mesh(), out_sharding)
    precision = tuple(precision) if isinstance(precision, list) else precision
    return checked_dot_general(lhs, rhs, axes, precision, dtype, out_sharding)


def matmul(
    x: ArrayLike | QuantizedArray, q: ArrayLike | QuantizedArray, *, precision: Precision = None
) -> jax.Array:
    """`x @ q`, with either or both operands quantized: `dot_general` with `jnp.matmul`'s axes.

    NaN, infinity and gradients behave as in `dot_general`.

    Examples:
        >>> q = lp.quantize(jnp.ones((64, 3)), "mxfp4", axis=0)
        >>> lp.matmul(jnp.ones(64), q).tolist()
        [64.0, 64.0, 64.0]
    """
    x, q = _operands("matmul", x=x, q=q)
    pairs = zip(x.shape[-3::-1], q.shape[-3::-1], strict=False)
    meet = x.ndim and q.ndim and x.shape[-1] == q.shape[max(q.ndim - 2, 0)]
    if not meet or any(a != b and 1 not in (a, b) for a, b in pairs):
        raise ValueError(f"Cannot multiply shapes {x.shape} and {q.shape}.")
    return _matmul(x, q, tuple(precision) if isinstance(precision, list) else precision)


def _operands(name: str, **operands: ArrayLike | QuantizedArray) -> list[Any]:
    if not any(map(is_quantized, operands.values())):
        raise TypeError(
            f"{name} needs a QuantizedArray; for two plain arrays use JAX's own {name}."
        )
    return [validate(v) if is_quantized(v) else real_array(v, k) for k, v in operands.items()]


# Both jits are inlined, so that lowering can see whether the caller transposed the weight.
@functools.partial(jax.jit, static_argnames="precision", inline=INLINE)
def _matmul(a: AnyArray, b: AnyArray, precision: Precision) -> jax.Array:
    # Batch axes are identified by their index from the end. One that broadcasts is treated as a
    # free axis, and its copy of length 1 is squeezed out of the result.
    stacks = [dict(enumerate(v.shape[:-2], -v.ndim)) for v in (a, b)]
    shared = [i for i, size in stacks[0].items() if stacks[1].get(i) == size]
    contracting = (a.ndim - 1,), (max(b.ndim - 2, 0),)
    batch = tuple(i + a.ndim for i in shared), tuple(i + b.ndim for i in shared)
    axes = Contraction(contracting, batch, (a.ndim, b.ndim))
    out = checked_dot_general(a, b, axes, precision, None, None)
    names = shared + [i - a.ndim for i in axes.free(0)] + [i - b.ndim for i in axes.free(1)]
    spare = [n for n, i in enumerate(names) if names.count(i) > 1 and out.shape[n] == 1]
    kept = [i for n, i in enumerate(names) if n not in spare]
    return lax.squeeze(out, spare).transpose(np.argsort(kept).tolist())


@functools.partial(
    jax.jit, static_argnames=("axes", "precision", "dtype", "sharding"), inline=INLINE
)
def checked_dot_general(
    a: AnyArray,
    b: AnyArray,
    axes: Contraction,
    precision: Precision,
    dtype: np.dtype | None,
    sharding: jax.NamedSharding | None,
    floats: tuple[jax.Array | None, jax.Array | None] = (None, None),
) -> jax.Array:
    """`dot_general` on checked arguments. Gradients flow straight through to any `floats`."""
    operands = operand_dtype(a, b)
    dtype = operands if dtype is None else dtype
    precision = jax.config.jax_default_matmul_precision if precision is None else precision
    (a, a_floats), (b, b_floats) = map(straight_operand, (a, b), floats)
    if rotation_of(a) or rotation_of(b):
        wide = np.dtype(np.float64 if dtype == np.float64 else np.float32)

        def multiply(a: AnyArray, b: AnyArray, floats: tuple) -> jax.Array:
            return checked_dot_general(a, b, axes, precision, wide, sharding, floats)

        return rotated_product([a, b], [a_floats, b_floats], axes, multiply).astype(dtype)
    if not (is_quantized(a) or is_quantized(b)):
        settings = axes.numbers, precision, at_least_float32(operands)
        a, b = a.astype(operands), b.astype(operands)
        return lax.dot_general(a, b, *settings, out_sharding=sharding).astype(dtype)
    varying = frozenset().union(*map(manual_axes, jax.tree.leaves((a, b))))
    a, b = (v if is_quantized(v) else vary(v, varying) for v in (a, b))
    a_floats, b_floats = (v if v is None else vary(v, varying) for v in (a_floats, b_floats))
    config = ProductConfig(axes, precision, dtype)
    if is_quantized(b):
        return bind_product(ProductInputs(a, b, a_floats, b_floats), config, sharding)
    assert is_quantized(a)
    return bind_swapped(ProductInputs(b, a, b_floats, a_floats), config, sharding)


def straight_operand(x: AnyArray, floats: jax.Array | None) -> tuple[Any, jax.Array | None]:
    """Prepares an operand for the primitive.

    Returns it with `floats` if it stays quantized. Otherwise it carries their gradient itself.
    """
    # Under vmap, a stack of vectors would be mistaken for one matrix whose scales span its rows.
    x = dequantize(x) if is_quantized(x) and x.ndim == 1 and spans_matrix(x.scheme) else x
    if is_quantized(x) or floats is None:
        return x, floats
    return straight_through(floats, x), None
