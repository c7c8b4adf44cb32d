"""A matmul that reads 16 bits. It is a primitive, so that its derivatives' matmuls do too."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import mlir

from jaxlowp._jax.compat import CPU_MULTIPLIES_BFLOAT16, INLINE
from jaxlowp._jax.jaxprs import bind_equation, operand_types, result_types
from jaxlowp._types import Array, ArrayType
from jaxlowp.codec.number import INF, SIGN, binades, bits_of, exponent_field, float_of, pick
from jaxlowp.ops.products.primitive import ProductInputs, bind_product, product_p
from jaxlowp.transform.autocast.gathered import from_narrow_p

_BIAS = 127
_TOP = 14  # A gradient's largest value gets this exponent, so rounding it cannot overflow float16.
_bind_product = jax.jit(bind_product, static_argnames=("config", "sharding"), inline=INLINE)


class Casts(NamedTuple):
    """How matmuls read their operands.

    Attributes:
        dtype: What they read.
        scales_gradients: Whether a gradient or tangent is first scaled by a power of two.
        keeps_wide: Whether a saved operand also keeps its wide array, which nothing reads and XLA
            drops. A second derivative flows back through that, where it cannot underflow.
    """

    dtype: np.dtype
    scales_gradients: bool = False
    keeps_wide: bool = False


@dataclasses.dataclass(frozen=True)
class NarrowMatmul:
    """The primitive's one parameter.

    Attributes:
        eqn: The matmul or convolution as the program has it.
        casts: How it reads its operands.
        result: The dtype of its result.
        gradients: The positions of the operands that get a scale of their own.
        mapped: The `in_axes` of each vmap around it, the innermost first. So each member of a
            batch keeps its own scales.
        copy_of: If not None, the last input is a narrow copy of the operand at this position.
        widened: Whether the rounded operands are multiplied as float32, which gives the same sums.
    """

    eqn: JaxprEqn = dataclasses.field(repr=False)
    casts: Casts
    result: np.dtype
    gradients: frozenset[int] = frozenset()
    mapped: tuple[tuple[int | None, ...], ...] = ()
    copy_of: int | None = None
    widened: bool = False

    def bind(self, *inputs: Any, **changes: Any) -> jax.Array:
        return narrowed_p.bind(*inputs, matmul=dataclasses.replace(self, **changes))

    def without_copy(self, inputs: Sequence[Any]) -> tuple["NarrowMatmul", list[Any]]:
        """The same matmul and its inputs, with any copy read in place of its operand."""
        inputs = list(inputs)
        if (position := self.copy_of) is not None:
            inputs[position] = from_narrow_p.bind(inputs[position], inputs.pop())
        return dataclasses.replace(self, copy_of=None), inputs

    def vmapped(self, fn: Callable, repeats: int = 1) -> Callable:
        """Maps a function whose arguments are laid out as the inputs, once or more."""
        return functools.reduce(lambda f, axes: jax.vmap(f, axes * repeats), self.mapped, fn)

    def as_written(self, *inputs: Array) -> jax.Array:
        """The program's own matmul, on one member of the batch."""
        pairs = zip(inputs, operand_types(self.eqn), strict=True)
        (y,) = bind_equation(self.eqn, *(jnp.asarray(x, aval.dtype) for x, aval in pairs))
        return y.astype(self.result)

    def expand(self, *inputs: jax.Array) -> jax.Array:
        """What the primitive computes: a plain matmul, with scales and casts around it."""
        operands = list(inputs)
        if self.copy_of is not None:
            operands[self.copy_of] = operands.pop()
        return self.vmapped(self._multiply)(*operands)

    def _multiply(self, *inputs: jax.Array) -> jax.Array:
        operands, inverses = list(inputs), []
        for side in sorted(self.gradients):
            operands[side], inverse = _scaled(jnp.asarray(inputs[side]))
            inverses.append(inverse)
        return functools.reduce(jnp.multiply, inverses, self._narrow_product(*operands)).astype(
            self.result
        )

    def _narrow_product(self, *inputs: jax.Array) -> jax.Array:
        params, dtype = self.eqn.params, self.casts.dtype
        wide = np.dtype(np.float64 if dtype == np.float64 else np.float32)
        if self.eqn.primitive is product_p:
            x, q, *_ = params["structure"].unflatten(inputs)
            config = params["config"]._replace(dtype=wide) if self.gradients else params["config"]
            operands = ProductInputs(x.astype(dtype), q.astype(dtype))
            return _bind_product(operands, config, params["sharding"])
        a, b = (lax.convert_element_type(x, dtype) for x in inputs[:2])
        if self.widened and dtype == jnp.bfloat16:
            a, b = (lax.reduce_precision(x.astype(wide), 8, 7) for x in (a, b))
        # An algorithm would round the operands to a dtype of its own.
        precision = params["precision"] if type(params["precision"]) is tuple else None
        changes = {"precision": precision, "preferred_element_type": wide}
        return bind_equation(self.eqn, a, b, *inputs[2:], **changes)[0]


def _scaled(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`x` times a power of two that suits its largest finite value, and that factor's inverse."""
    x = x if x.dtype.itemsize >= 4 else x.astype(np.float32)
    size = bits_of(x.astype(np.float32)) & ~SIGN
    top = pick(size < INF, size, 0).max(initial=0)
    field = jnp.maximum(exponent_field(top), _TOP + 1) - _TOP  # so that both factors are normal
    return x * float_of(binades(2 * _BIAS - field)).astype(x.dtype), float_of(binades(field))


def _result_type(*types: ArrayType, matmul: NarrowMatmul) -> ArrayType:
    if matmul.mapped:
        return jax.make_jaxpr(matmul.expand)(*types).out_avals[0]
    return result_types(matmul.eqn)[0].update(dtype=matmul.result)


def _expand(*inputs: jax.Array, matmul: NarrowMatmul) -> jax.Array:
    return matmul.expand(*inputs)


def _expand_widened(*inputs: jax.Array, matmul: NarrowMatmul) -> jax.Array:
    return dataclasses.replace(matmul, widened=True).expand(*inputs)


# Its rules for derivatives and vmap run the interpreter, and are beside that.
narrowed_p = Primitive("jaxlowp_narrow_matmul")
narrowed_p.def_impl(_expand)
narrowed_p.def_abstract_eval(_result_type)
mlir.register_lowering(narrowed_p, mlir.lower_fun(_expand, multiple_results=False), cacheable=False)
if not CPU_MULTIPLIES_BFLOAT16:
    _on_cpu = mlir.lower_fun(_expand_widened, multiple_results=False)
    mlir.register_lowering(narrowed_p, _on_cpu, platform="cpu", cacheable=False)
