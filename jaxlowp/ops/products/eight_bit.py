"""Convolutions and ragged matmuls of int8 or FP8 operands, forward and backward.

Each operand has one scale for all that the operation sums over, so the scales multiply the result.
The backward pass reads the forward pass's codes again, with their scales folded into the gradient.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jaxlowp._jax.compat import manual_axes, vary
from jaxlowp._jax.jaxprs import (
    AnyJaxpr,
    Operation,
    bind_equation,
    operand_types,
    result_types,
    walk,
)
from jaxlowp._jax.names import PRODUCTS
from jaxlowp._types import Axes, Key
from jaxlowp.backends.xla import (
    LONGEST_INT8_SUM,
    NATIVE,
    Xla,
    as_stored,
    ordered_factors,
    scales_factor_out,
)
from jaxlowp.ops.convert import straight_through
from jaxlowp.ops.meshes import with_out_types
from jaxlowp.ops.primitives import dispatch_to_backend
from jaxlowp.ops.products.backward import first_order_only, tangent_marker
from jaxlowp.ops.products.forward import fold_in_checksums, quantize_operand
from jaxlowp.ops.products.primitive import contraction_size
from jaxlowp.ops.quantize import dequantize
from jaxlowp.quant.array import QuantizedArray, scaling_of
from jaxlowp.quant.blocks import can_share_scales
from jaxlowp.quant.recipe import Operand, Recipe, Role
from jaxlowp.quant.scales import float_scale
from jaxlowp.quant.scheme import Scheme

Sizes = jax.Array | None  # of a ragged matmul's groups


class Bilinear(NamedTuple):
    """A convolution or a ragged matmul of activations and a weight.

    Attributes:
        operation: As the program has it.
        kept: Each operand's axis that passes to the result: samples or rows, and outputs.
        in_result: Where those are in the result.
        summed: The weight's axes that are summed over.
    """

    operation: Operation
    kept: tuple[int, int]
    in_result: tuple[int, int]
    summed: Axes

    @classmethod
    def of(cls, eqn: JaxprEqn) -> "Bilinear":
        if eqn.primitive.name == "ragged_dot_general":
            (summed,) = eqn.params["ragged_dot_dimension_numbers"].dot_dimension_numbers[0][1]
            return cls(Operation.of(eqn), (0, 3 - summed), (0, 1), (summed,))
        left, right, out = eqn.params["dimension_numbers"]
        return cls(Operation.of(eqn), (left[0], right[0]), (out[0], out[1]), tuple(right[1:]))

    def supports(self, recipe: Recipe, w: QuantizedArray | None) -> bool:
        eqn = self.operation.eqn
        types = operand_types(eqn)[:2] + result_types(eqn)
        is_plain = all(isinstance(x.size, int) and x.size and x.dtype.itemsize <= 4 for x in types)
        if not is_plain or eqn.params.get("batch_group_count", 1) > 1 or w is None:
            return False
        return multiplies_in_8_bits(recipe.activations, w, self.summed) and not w.scheme.hadamard

    def in_floats(self, x: jax.Array, w: jax.Array, sizes: Sizes, **changes: Any) -> jax.Array:
        given = jax.tree.leaves((x, w, sizes))
        return bind_equation(self.operation.eqn, *given, **changes)[0]

    def scales(self, q: QuantizedArray, side: int, sizes: Sizes) -> jax.Array:
        """An operand's scales, shaped to broadcast against the result."""
        scale, (like,) = float_scale(scaling_of(q), q.scheme), result_types(self.operation.eqn)
        if sizes is None or side == 0 or len(scale) == 1:
            return _along(scale, self.in_result[side], like.ndim)
        rows = jnp.arange(like.shape[0], dtype=sizes.dtype)[:, None]
        groups = (rows >= jnp.cumsum(sizes, dtype=sizes.dtype)[None, :-1]).sum(1, dtype=jnp.int32)
        return jnp.take(scale.reshape(len(scale), -1), groups, 0, mode="clip")


def multiplies_in_8_bits(activations: Operand | None, w: QuantizedArray, summed: Axes) -> bool:
    """Whether a device can multiply the codes of both operands as they are stored."""
    if not activations or not _has_native_codes(w.scheme) or not scales_factor_out(w, summed):
        return False
    return (
        _is_eight_bit(activations)
        and activations.scheme.element.is_integer == w.scheme.element.is_integer
    )


def _has_native_codes(scheme: Scheme) -> bool:
    return scheme.element in NATIVE and not scheme.zero_point


def _is_eight_bit(operand: Operand | None) -> bool:
    if operand is None or operand.scheme.hadamard:
        return False
    return _has_native_codes(operand.scheme) and can_share_scales(operand.scheme)


def quantizes_gradients(recipe: Recipe) -> bool:
    """Whether `eight_bit_product` applies the recipe's scheme for gradients."""
    return _is_eight_bit(recipe.gradients)


@functools.partial(jax.jit, static_argnames=("op", "recipe"))
def eight_bit_product(
    x: jax.Array, w: jax.Array | None, q: QuantizedArray, sizes: Sizes, op: Bilinear, recipe: Recipe
) -> jax.Array:
    """The operation on `x` and `q`, which is the quantized `w`. Without `w`, that is frozen."""
    varying = frozenset().union(*map(manual_axes, jax.tree.leaves((x, w, q, sizes))))
    x, w, q, sizes = jax.tree.map(lambda v: vary(v, varying), (x, w, q, sizes))
    assert recipe.activations
    rounded = _quantized(x, recipe.activations, op.kept[0], None, Role("activations"))
    if w is not None and quantizes_gradients(recipe):
        types = jax.typeof(x), jax.typeof(w)
        return _with_quantized_backward(op, recipe.gradients, types, x, w, (rounded, q), sizes)
    return _with_float_backward(op, x, w, (rounded, q), sizes)


def _quantized(
    x: jax.Array, operand: Operand, kept: int, key: Key | None, role: Role
) -> QuantizedArray:
    whole = operand.scheme.block == "tensor"
    axes = tuple(a for a in reversed(range(x.ndim)) if whole or a != kept)
    return quantize_operand(x, operand, axes, key, role, key_varies=key is not None)


def _along(scale: jax.Array, axis: int, rank: int) -> jax.Array:
    return scale.reshape([-1 if a == axis else 1 for a in range(rank)])


def _without_padding(y: jax.Array, sizes: Sizes) -> jax.Array:
    """Zeroes the rows past the last group, whatever their scales hold."""
    if sizes is None:
        return y
    is_used = jnp.arange(len(y), dtype=sizes.dtype)[:, None] < sizes.sum(dtype=sizes.dtype)
    # XLA would share a constant zero with any scatter's start, and read it from memory.
    return jnp.where(is_used, y, is_used.astype(y.dtype))


def _sums(op: Bilinear, target: int | None, pair: Sequence[Any], sizes: Sizes) -> jax.Array:
    """Multiplies two arrays' codes. With a `target`, a gradient stands in that operand's place."""
    types = operand_types(op.operation.eqn)

    def as_floats(a: jax.Array, b: jax.Array, sizes: Sizes) -> jax.Array:
        changes: dict = {"precision": None, "preferred_element_type": np.dtype(np.float32)}
        changes |= {"out_sharding": None} if "out_sharding" in op.operation.eqn.params else {}
        run: Any = functools.partial(op.in_floats, sizes=sizes, **changes)
        if target is None:
            return run(a, b)
        like = jax.ShapeDtypeStruct(types[target].shape, np.float32)
        linear = functools.partial(run, a) if target else functools.partial(run, w=b)
        return jax.linear_transpose(linear, like)(b if target else a)[0]

    # JAX transposes only floats, so its program for those is run on the codes.
    shapes = (jax.ShapeDtypeStruct(q.shape, np.float32) for q in pair)
    groups = None if sizes is None else jax.ShapeDtypeStruct(sizes.shape, sizes.dtype)
    program = jax.make_jaxpr(as_floats)(*shapes, groups)

    def run(backend: Xla, *leaves: jax.Array) -> jax.Array:
        return backend.compiled_once(_on_codes, program=program, backend=backend)(leaves)

    leaves = jax.tree.leaves((*map(as_stored, pair), sizes))
    return dispatch_to_backend(run, *leaves, purpose=op.operation)


def _on_codes(leaves: Sequence[jax.Array], program: AnyJaxpr, backend: Xla) -> jax.Array:
    return walk(program, leaves, functools.partial(_step, backend))[0].astype(np.float32)


def _step(backend: Xla, eqn: JaxprEqn, inputs: list[jax.Array]) -> list[jax.Array]:
    if eqn.primitive.name not in PRODUCTS:
        return bind_equation(eqn, *inputs)
    a, b = backend.eight_bit_operands(eqn.primitive.name, *inputs[:2])
    if a.dtype != b.dtype or (a.dtype == np.int8 and contraction_size(eqn) > LONGEST_INT8_SUM):
        a, b = a.astype(jnp.bfloat16), b.astype(jnp.bfloat16)
    # At the default precision, a GPU would sum FP8 products in fewer bits than float32's.
    is_fp8 = a.dtype.itemsize == 1 and a.dtype != np.int8
    precision = (lax.Precision.HIGHEST,) * 2 if is_fp8 else None
    wide = np.dtype(np.int32 if a.dtype == np.int8 else np.float32)
    return bind_equation(eqn, a, b, *inputs[2:], precision=precision, preferred_element_type=wide)


def _forward(op: Bilinear, pair: tuple, sizes: Sizes) -> jax.Array:
    (like,) = result_types(op.operation.eqn)

    def run(pair: tuple, sizes: Sizes) -> jax.Array:
        scales = (op.scales(q, side, sizes) for side, q in enumerate(pair))
        y = _sums(op, None, pair, sizes)
        for _, factor in ordered_factors(*scales):
            y *= factor
        return _without_padding(y, sizes).astype(like.dtype)

    return with_out_types(run, like)(pair, sizes)


@functools.partial(jax.custom_jvp, nondiff_argnames=("op",))
def _with_float_backward(
    op: Bilinear, x: jax.Array, w: Any, pair: tuple, sizes: Sizes
) -> jax.Array:
    return _forward(op, pair, sizes)


@_with_float_backward.defjvp
def _float_tangent(op: Bilinear, primals: tuple, tangents: tuple) -> tuple:
    x, w, pair, sizes = primals
    a, b = (
        dequantize(q).astype(like.dtype)
        for q, like in zip(pair, operand_types(op.operation.eqn), strict=False)
    )
    tangent = op.in_floats(tangents[0], b if w is None else straight_through(w, b), sizes)
    if w is not None:
        tangent += op.in_floats(straight_through(x, a), tangents[1], sizes)
    return _with_float_backward(op, *primals), tangent


@functools.partial(jax.custom_vjp, nondiff_argnames=("op", "gradients", "types"))
def _with_quantized_backward(
    op: Bilinear, gradients: Any, types: tuple, *operands: Any
) -> jax.Array:
    return _forward(op, *operands[2:])


def _saving_codes(op: Bilinear, gradients: Operand, types: tuple, *operands: Any) -> tuple:
    x, w, pair, sizes = operands
    return _forward(op, pair, sizes), (pair, sizes, tangent_marker(x, w))


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _backward(op: Bilinear, gradients: Operand, types: tuple, saved: tuple, g: jax.Array) -> tuple:
    def gradient(side: int, pair: tuple, sizes: Sizes, g: jax.Array) -> jax.Array:
        other, like = pair[1 - side], types[side]
        folded = _without_padding(g.astype(np.float32) * op.scales(other, 1 - side, sizes), sizes)
        # The operands' scales change with each step, and are far less to read than the gradient.
        key = jax.random.fold_in(fold_in_checksums(None, *(q.scales for q in pair)), side)
        q = _quantized(folded, gradients, op.in_result[side], key, Role("gradients", backward=True))
        total = _sums(op, side, (other, q) if side else (q, other), sizes)
        scale = _along(float_scale(scaling_of(q), q.scheme), op.kept[side], like.ndim)
        return (total * scale).astype(like.dtype)

    pair, sizes, marker = saved
    found = (
        with_out_types(functools.partial(gradient, s), types[s])(pair, sizes, g) for s in (0, 1)
    )
    return *(first_order_only(x, g, marker) for x in found), None, None


_with_quantized_backward.defvjp(_saving_codes, _backward)
