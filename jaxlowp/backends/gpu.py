"""Implementations for NVIDIA GPUs, which run out of integer arithmetic before bandwidth."""

import dataclasses
import math
from collections.abc import Sequence
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.layout import Layout, with_layout_constraint
from jax.export import is_symbolic_dim

from jaxlowp._types import Axes
from jaxlowp.backends import gpu_rows, matrices
from jaxlowp.backends.accelerator import Accelerator
from jaxlowp.backends.xla import Xla, opaque_ones_like
from jaxlowp.codec.floats import fits_float16, through_float16
from jaxlowp.codec.inputs import Input
from jaxlowp.codec.number import Number, as_int, from_float32
from jaxlowp.formats import Format
from jaxlowp.quant.array import QuantizedArray, scaling_of
from jaxlowp.quant.blocks import Blocks
from jaxlowp.quant.contraction import Contraction, ProductConfig
from jaxlowp.quant.elements import decoder
from jaxlowp.quant.leaves import Scaling
from jaxlowp.quant.request import Request

# The GPUs for which CI compiles the kernels, but not their virtual cards. The names of those end
# in gigabytes and a series, as "GRID A100-40C", "NVIDIA L4-24Q" and "NVIDIA H100-3-40C" do.
KINDS = r"\bNVIDIA (A100|L4|H100|H200)\b(?!.*-\d+[ABCQ])"
_FLOATS = (jnp.bfloat16, np.float16, np.float32)
_MOST_ROWS = 64  # The most rows for the kernel. With more, it is faster to decode the weight once.
_MOST_MATRICES = 65535  # in a CUDA grid


def _kernels() -> ModuleType:
    from jaxlowp.backends.kernels import gpu

    return gpu


@dataclasses.dataclass(frozen=True)
class Gpu(Accelerator):
    """The GPU backend. Without a kernel, matmuls of up to `few_rows` rows use `gpu_rows`."""

    barrier_after_max: bool = False
    few_rows: int = 0

    def quantize_kernel(self, x: jax.Array, request: Request) -> QuantizedArray:
        return _kernels().quantize(x, request, self, self.interpret)

    def product_kernel(
        self, x: jax.Array, q: QuantizedArray, contracting: int, dtype: np.dtype
    ) -> jax.Array:
        return _kernels().product(x, q, dtype, self, self.interpret)

    def block_max(self, magnitude: jax.Array, axes: Axes, least: int) -> jax.Array:
        top = super().block_max(magnitude, axes, least)
        return lax.optimization_barrier(top) if self.barrier_after_max else top

    def in_stored_layout(self, x: jax.Array) -> jax.Array:
        """An 8-bit matmul reads along its contraction. XLA would transpose all layers for that."""
        return with_layout_constraint(x, Layout(tuple(range(x.ndim))))

    def quantize(self, x: Input, request: Request) -> QuantizedArray:
        scheme, axis = request.scheme, request.axis
        if (
            self.kernels
            and matrices.has_plain_blocks(x.shape, scheme, axis)
            and matrices.has_positive_scales_alone(scheme)
            and matrices.is_one_pass(request)
            and x.dtype in _FLOATS
            and not scheme.tensor_scale  # with so much work for each block, XLA is faster
            and x.shape[axis] % int(scheme.block) == 0  # type: ignore[arg-type]
            and (q := self.run_kernel("quantize", x, request)) is not None
        ):
            return q
        # For blocks down the columns, XLA needs a barrier to reuse the block maxima for the tensor
        # scale. It would otherwise read `x` twice.
        holds = bool(scheme.tensor_scale) and axis != -1
        return Xla.quantize(dataclasses.replace(self, barrier_after_max=holds), x, request)

    def dequantize(self, q: QuantizedArray, dtype: np.dtype) -> jax.Array:
        if q.scheme.tensor_scale != "multiply":
            return super().dequantize(q, dtype)
        blocks = Blocks(q.shape, q.scheme, q.axis)
        codes = self.split_codes(q, blocks)
        scales, *others = jax.tree.map(
            lambda x: self.expand_per_block(x, blocks.inner), scaling_of(q)
        )
        # Make each element compute its own scale, or XLA would write all scales to memory as
        # float32.
        scaling = Scaling(scales * opaque_ones_like(codes).astype(scales.dtype), *others)
        return blocks.merge(decoder(scaling, (), q.scheme, dtype, self)(codes))

    def multiply(self, a: jax.Array, b: jax.Array) -> jax.Array:
        return a * b  # a GPU keeps subnormals

    def decode_number(self, codes: jax.Array, fmt: Format) -> Number:
        return from_float32(self.decode_float32(codes, fmt))

    def decode_float32(self, codes: jax.Array, fmt: Format) -> jax.Array:
        if fits_float16(fmt):
            return through_float16(as_int(codes), fmt)
        return super().decode_float32(codes, fmt)

    def output_scale(self, scale: jax.Array, axes: Contraction, side: int) -> jax.Array:
        """Adds a barrier, since XLA fuses only a lone multiply into the matmul."""
        return lax.optimization_barrier(super().output_scale(scale, axes, side))

    def eight_bit_operands(self, name: str, a: jax.Array, b: jax.Array) -> Sequence[jax.Array]:
        """cuDNN has few 8-bit convolutions, and none for gradients. bfloat16 holds every value."""
        is_convolution = name == "conv_general_dilated"
        return [x.astype(jnp.bfloat16) if is_convolution else x for x in (a, b)]

    def block_product(self, x: jax.Array, q: QuantizedArray, config: ProductConfig) -> jax.Array:
        rows = math.prod(x.shape[axis] for axis in config.axes.free(0))
        few = not is_symbolic_dim(rows) and rows <= (_MOST_ROWS if self.kernels else self.few_rows)
        if few and (result := self._one_pass_product(x, q, config)) is not None:
            return result
        return super().block_product(x, q, config)

    def _one_pass_product(
        self, x: jax.Array, q: QuantizedArray, config: ProductConfig
    ) -> jax.Array | None:
        """Reads the packed weight once and never stores it decoded, by a kernel or by XLA."""
        if flat := matrices.as_matrix_product(x, q, config):
            return self.block_product(*flat[0]).reshape(flat[1])
        if not matrices.is_matrix_product(x, config):
            return None
        contracting = config.axes.contracting[1][0] - q.ndim
        strips = matrices.tiles_as_blocks(q, contracting)
        rows, restore = matrices.flatten_left_operand(x, config.axes)
        if not (
            matrices.has_plain_blocks(strips.shape, strips.scheme, strips.axis)
            and strips.axis == contracting
            and all(dtype in _FLOATS for dtype in (x.dtype, q.dtype, config.dtype))
        ):
            return None
        result = None
        if self.kernels and rows.shape[0] <= _MOST_MATRICES:
            result = self.run_kernel(
                "product", rows, strips, contracting=contracting, dtype=config.dtype
            )
        whole_blocks = rows.shape[2] % int(strips.scheme.block) == 0  # type: ignore[arg-type]
        if result is None and rows.shape[1] <= self.few_rows and whole_blocks:
            result = gpu_rows.product(rows, strips, config.dtype, self)
        return None if result is None else restore(result)
