"""The portable backend: plain XLA, which can be partitioned and exported. Others subclass it."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.export import is_symbolic_dim

from jaxlowp._types import Axes, Shaped, Tree
from jaxlowp.codec.codes import code_dtype
from jaxlowp.codec.inputs import Input, to_number
from jaxlowp.codec.number import (
    BIAS,
    INF,
    SIGN,
    Number,
    binades,
    bits_of,
    exponent_field,
    float_of,
    magnitude_of,
    pick,
    positive,
)
from jaxlowp.codec.packing import pack_axis, unpack_axis
from jaxlowp.codec.stochastic import rounding_for
from jaxlowp.formats import holds
from jaxlowp.formats.names import FLOATS, FORMATS
from jaxlowp.quant.array import AnyArray, QuantizedArray, assemble, is_quantized, scaling_of
from jaxlowp.quant.blocks import Blocks
from jaxlowp.quant.contraction import Contraction, ProductConfig
from jaxlowp.quant.elements import decoder, element_values, quick_decoder
from jaxlowp.quant.request import Request, encode_blocks
from jaxlowp.quant.scales import block_extent, choose_tensor_scale, float_scale
from jaxlowp.quant.schedule import Schedule
from jaxlowp.quant.scheme import Scheme

# The elements that devices can multiply as they are stored.
NATIVE = {
    FORMATS[name]: jnp.dtype(name.removesuffix("_sym"))
    for name in ("int8", "int8_sym", "float8_e4m3fn", "float8_e5m2")
}
LONGEST_INT8_SUM = (2**31 - 1) // 128**2
_LEAST_FIELD = BIAS - 64  # Under a smaller power of two, an element could be flushed.
_HUGE, _SHRINK = 2.0**64, 2.0**48


@dataclasses.dataclass(frozen=True)
class Xla(Schedule):
    """Computes the operations. A subclass may change how, and never the codes or the scales."""

    def pack(self, codes: jax.Array, bits: int, axis: int) -> jax.Array:
        return pack_axis(codes, bits, axis)

    def unpack(self, data: jax.Array, bits: int, size: int, axis: int) -> jax.Array:
        return unpack_axis(data, bits, size, axis)

    def split(self, x: jax.Array, blocks: Blocks) -> jax.Array:
        return blocks.split(x)

    def split_codes(self, q: QuantizedArray, blocks: Blocks) -> jax.Array:
        return self.split(self.unpack(q.data, blocks.bits, q.shape[q.axis], q.axis), blocks)

    def pack_split(self, codes: jax.Array, blocks: Blocks) -> jax.Array:
        return self.pack(blocks.merge(codes), blocks.bits, blocks.axis)

    def labelled(self, label: str) -> "Xla":
        """The same backend, whose kernels carry a label in a profile."""
        return self

    def force_to_memory(self, x: jax.Array) -> jax.Array:
        """`x`, which is written to memory instead of being fused into what reads it."""
        return self.materialize(lax.optimization_barrier(x))

    def ordered_after(self, q: QuantizedArray, x: jax.Array) -> QuantizedArray:
        """Makes `q` wait for `x`. XLA would otherwise decode all of a model's weights up front."""
        return lax.optimization_barrier((q, x))[0]

    def in_stored_layout(self, x: jax.Array) -> jax.Array:
        """One layer's weight in a scan, whose readers must not choose a layout for the stack."""
        return x

    def block_max_and_any(
        self, magnitude: jax.Array, flags: jax.Array, axes: Axes
    ) -> tuple[jax.Array, jax.Array]:
        """Returns each block maximum as a float32, and whether any flag in the array is set."""
        tops, flags = self.block_maxima([magnitude, flags], axes, 0)
        return float_of(tops), flags.any()

    def quantize(self, x: Input, request: Request) -> QuantizedArray:
        scheme, axis, tensor_scale = request.scheme, request.axis, request.tensor_scale
        blocks, bits = Blocks(x.shape, scheme, axis, request.shared), scheme.element.bits
        dtype = np.dtype(jax.dtypes.canonicalize_dtype(x.dtype))
        split, twins = jax.tree.map(lambda words: self.split(words, blocks), (x, request.twins))
        request = dataclasses.replace(request, twins=twins)
        random = rounding_for(x.shape, request.mode, request.noise).random
        random = blocks.split(random) if random is not None and random.ndim else random
        if scheme.tensor_scale and tensor_scale is None:
            tensor_scale = self.tensor_scale(x, blocks, scheme)
        per_block = None if tensor_scale is None else blocks.per_block(tensor_scale)
        codes, scaling = encode_blocks(split, blocks.inner, random, per_block, request, self)
        data = self.pack_split(codes.astype(code_dtype(bits)), blocks)
        scaling = scaling._replace(tensor_scale=tensor_scale)
        return assemble(data, scaling, x.shape, scheme, axis, dtype)

    def tensor_scale(self, x: Input, blocks: Blocks, scheme: Scheme) -> jax.Array:
        """Chooses the tensor scale from the blocks' extents, which XLA computes only once."""
        n = finite_part(to_number(jax.tree.map(blocks.split, x)))
        sizes = block_extent(n, blocks.inner, scheme, self).size.magnitude
        return choose_tensor_scale(positive(blocks.matrix_max(sizes)), scheme)

    def dequantize(self, q: QuantizedArray, dtype: np.dtype) -> jax.Array:
        blocks = Blocks(q.shape, q.scheme, q.axis)
        decode = decoder(scaling_of(q), blocks.inner, q.scheme, dtype, self)
        return blocks.merge(decode(self.split_codes(q, blocks)))

    def dequantize_flushing(self, q: QuantizedArray) -> jax.Array:
        """`dequantize`, which may flush subnormals where the device's arithmetic would anyway."""
        return self.dequantize(q, q.dtype)

    def dequantize_for_product(self, q: QuantizedArray, operands: np.dtype) -> jax.Array:
        """Decodes to the dtype `operands` for a matmul, and may flush subnormals."""
        blocks = Blocks(q.shape, q.scheme, q.axis)
        decode = quick_decoder(scaling_of(q), blocks.inner, q.scheme, q.dtype, self, operands)
        return blocks.merge(decode(self.split_codes(q, blocks)))

    def unscaled_elements(self, q: QuantizedArray) -> jax.Array:
        """The elements without their scales, in their own dtype if devices can multiply it."""
        return as_stored(q) if is_native(q) else self.float_elements(q)

    def float_elements(self, q: QuantizedArray) -> jax.Array:
        blocks = Blocks(q.shape, q.scheme, q.axis)
        codes = self.split_codes(q, blocks)
        return blocks.merge(element_values(codes, scaling_of(q), blocks.inner, q.scheme, self))

    def product(self, x: AnyArray, q: QuantizedArray, config: ProductConfig) -> jax.Array:
        """Multiplies `x` by `q`. If `x` is not quantized, it multiplies in the dtype of `x`."""
        if not is_quantized(x):
            return self.weight_product(x, q, config)
        operands = operand_dtype(x, q)
        if not can_scale_after_matmul(x, config.axes.contracting[0], operands):
            return self.weight_product(self.dequantize_for_product(x, operands), q, config)
        wide = sum_dtype(operands, config)
        if not self.multiplies_natively(x, q, config):
            power, rest = _power_and_rest(float_scale(scaling_of(x), x.scheme), operands)
            elements = self.unscaled_elements(x).astype(operands) * power.astype(operands)
            total = self.weight_product(elements, q, config._replace(dtype=wide))
            rest = self.output_scale(rest, config.axes, 0).astype(wide)
            return (total * rest).astype(config.dtype)
        # At the default precision, a GPU would sum FP8 products in fewer bits than float32's.
        settings: Any = (None, jnp.int32) if q.scheme.element.is_integer else ("highest", wide)
        total = lax.dot_general(as_stored(x), as_stored(q), config.axes.numbers, *settings)
        a, b = (float_scale(scaling_of(v), v.scheme) for v in (x, q))
        total = total.astype(wide)
        for side, factor in ordered_factors(a, b):
            total *= self.output_scale(factor, config.axes, side)
        return total.astype(config.dtype)

    def eight_bit_operands(self, name: str, a: jax.Array, b: jax.Array) -> Sequence[jax.Array]:
        """The int8 or FP8 operands of a convolution or ragged matmul, as the device takes them."""
        return a, b

    def multiplies_natively(
        self, x: QuantizedArray, q: QuantizedArray, config: ProductConfig
    ) -> bool:
        pairs = zip((x, q), config.axes.contracting, strict=True)
        if not all(is_native(v) and scales_factor_out(v, axes) for v, axes in pairs):
            return False
        if sum_dtype(operand_dtype(x, q), config) != np.float32:
            return False
        integers = [v.scheme.element.is_integer for v in (x, q)]
        length = math.prod(q.shape[a] for a in config.axes.contracting[1])
        short = not is_symbolic_dim(length) and length <= LONGEST_INT8_SUM
        return not any(integers) or (all(integers) and short)

    def output_scale(self, scale: jax.Array, axes: Contraction, side: int) -> jax.Array:
        """The scales of an operand, shaped to broadcast against the result."""
        order = axes.batch[side] + axes.free(side) + axes.contracting[side]
        summed = range(scale.ndim - len(axes.contracting[side]), scale.ndim)
        scale = lax.squeeze(scale.transpose(order), summed)
        return lax.expand_dims(scale, axes.result_axes(1 - side))

    def weight_product(self, x: jax.Array, q: QuantizedArray, config: ProductConfig) -> jax.Array:
        """Multiplies floats by `q`, applying the scales after the matmul where that is possible."""
        if not can_scale_after_matmul(q, config.axes.contracting[1], x.dtype):
            return self.block_product(x, q, config)
        # A huge row is shrunk, or its sum could overflow before a small scale brings it back.
        axes, wide = config.axes, sum_dtype(x.dtype, config)
        excess = _excess(abs(x).max(axes.contracting[0], keepdims=True, initial=0))
        total = self.unscaled_product(
            x * (1 / excess).astype(x.dtype), q, config._replace(dtype=wide)
        )
        for side, factor in (1, float_scale(scaling_of(q), q.scheme)), (0, excess):
            total *= self.output_scale(factor, axes, side).astype(wide)
        return total.astype(config.dtype)

    def unscaled_product(self, x: jax.Array, q: QuantizedArray, config: ProductConfig) -> jax.Array:
        """Multiplies `x` by the elements of `q` without their scales, giving float32 or wider."""
        return self.dot(x, self.unscaled_elements(q), config)

    def dot(self, x: jax.Array, w: jax.Array, config: ProductConfig) -> jax.Array:
        """Multiplies in the dtype of `x`, and returns the sums in float32 or wider."""
        wide = sum_dtype(x.dtype, config)
        return lax.dot_general(x, w.astype(x.dtype), config.axes.numbers, config.precision, wide)

    def block_product(self, x: jax.Array, q: QuantizedArray, config: ProductConfig) -> jax.Array:
        """Multiplies each element by its scale before the sum."""
        return self.dot(x, self.dequantize_for_product(q, x.dtype), config).astype(config.dtype)


def _power_and_rest(scale: jax.Array, operands: np.dtype) -> tuple[jax.Array, jax.Array]:
    """Splits a scale. Elements times the power of two are exact, and no larger than the values."""
    if operands == np.float16:  # whose products cannot overflow float32
        return jnp.ones_like(scale), scale
    field = jnp.clip(exponent_field(bits_of(scale) & ~SIGN), _LEAST_FIELD, BIAS)
    return float_of(binades(field)), scale * float_of(binades(2 * BIAS - field))


def _excess(x: jax.Array) -> jax.Array:
    """A power of two by which to divide each value, so that sums of its multiples fit float32."""
    return jnp.where(abs(x.astype(np.float32)) > _HUGE, np.float32(_SHRINK), np.float32(1))


def ordered_factors(a: jax.Array, b: jax.Array) -> list[tuple[int, jax.Array]]:
    """Two operands' scales as factors, each with its side. In this order none overflows early."""
    excess = _excess(a)
    return [(0, a / excess), (1, b), (0, excess)]


def finite_part(n: Number) -> Number:
    return n._replace(magnitude=pick(n.magnitude < INF, n.magnitude, magnitude_of(0, n.normalized)))


def operand_dtype(a: Shaped, b: Shaped) -> np.dtype:
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(a.dtype, b.dtype)


def sum_dtype(operands: np.dtype, config: ProductConfig) -> np.dtype:
    return np.dtype(np.float64 if np.float64 in (operands, config.dtype) else np.float32)


def is_native(q: QuantizedArray) -> bool:
    return q.scheme.element in NATIVE and not q.scheme.zero_point


def as_stored(q: QuantizedArray) -> jax.Array:
    return lax.bitcast_convert_type(q.data, NATIVE[q.scheme.element])


def scales_factor_out(q: QuantizedArray, contracting: tuple[int, ...]) -> bool:
    """Whether the scales are constant along the contraction, and broadcast along the other axes."""
    sizes = enumerate(zip(q.scales.shape, q.shape, strict=True))
    return all(count == 1 or (count == size and a not in contracting) for a, (count, size) in sizes)


def can_scale_after_matmul(
    q: QuantizedArray, contracting: tuple[int, ...], operands: np.dtype
) -> bool:
    """Whether the scales factor out, and the dtype `operands` holds the elements of `q` exactly."""
    narrow = FLOATS.get(operands.name)
    exact = narrow is None or holds(narrow, q.scheme.element)
    return exact and q.scheme.zero_point != "float" and scales_factor_out(q, contracting)


def computed_once(x: Tree) -> Tree:
    """Keeps XLA from fusing the work behind `x` into each of its readers."""
    return lax.optimization_barrier(x)


def opaque(x: Tree) -> Tree:
    """The same values, which XLA can neither fold nor recognize."""
    return lax.optimization_barrier(x)


def opaque_ones_like(x: jax.Array) -> jax.Array:
    """Ones that XLA believes to depend on the integers `x`. Later compiler stages fold them."""
    return (x | 1) & 1
