"""Implementations for TPUs, where XLA writes to memory whatever it interleaves or transposes."""

import dataclasses
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.export import is_symbolic_dim

from jaxlowp._jax.compat import TPU_STORES_BROADCASTS
from jaxlowp.backends import matrices
from jaxlowp.backends.accelerator import Accelerator
from jaxlowp.backends.xla import finite_part
from jaxlowp.codec.inputs import Input, to_number
from jaxlowp.codec.number import magnitude_of, normalize, positive
from jaxlowp.codec.packing import merge_axis, split_axis
from jaxlowp.quant.array import QuantizedArray, scaling_of
from jaxlowp.quant.blocks import Blocks
from jaxlowp.quant.contraction import ProductConfig
from jaxlowp.quant.elements import quick_decoder
from jaxlowp.quant.request import Request
from jaxlowp.quant.scales import choose_tensor_scale
from jaxlowp.quant.scheme import Scheme

KINDS = r"TPU (v5 lite|v5e|v6 lite|v6e)"  # those for which the kernels are compiled in CI
_FLOATS = (jnp.bfloat16, np.float32)
_LONGEST_SHORT_BLOCK = 256  # Interleaving a block takes a square matrix of this size.


def _kernels() -> ModuleType:
    from jaxlowp.backends.kernels import tpu

    return tpu


@dataclasses.dataclass(frozen=True)
class Tpu(Accelerator):
    label: str = ""

    def _has_kernel(
        self, shape: tuple[int, ...], scheme: Scheme, axis: int, *dtypes: np.dtype
    ) -> bool:
        floats = all(dtype in _FLOATS for dtype in dtypes)
        plain = matrices.has_plain_blocks(shape, scheme, axis)
        return self.kernels and floats and plain and matrices.has_positive_scales_alone(scheme)

    def split(self, x: jax.Array, blocks: Blocks) -> jax.Array:
        return _keep_split(blocks.split(x)) if _has_short_blocks(blocks) else blocks.split(x)

    def split_codes(self, q: QuantizedArray, blocks: Blocks) -> jax.Array:
        if blocks.bits != 4 or not _has_short_blocks(blocks):
            return super().split_codes(q, blocks)
        data, (inner,) = _split_bytes(q, blocks), blocks.inner
        twice = _times_small_matrix(data, inner, np.eye(data.shape[inner]).repeat(2, 1))
        return twice >> (4 * (lax.broadcasted_iota(jnp.int32, twice.shape, inner) & 1))

    def pack_split(self, codes: jax.Array, blocks: Blocks) -> jax.Array:
        if blocks.bits != 4 or not _has_short_blocks(blocks):
            return super().pack_split(codes, blocks)
        (inner,), size = blocks.inner, blocks.sizes[blocks.axis]
        joining = np.kron(np.eye(size // 2), [[1], [16]])
        data = _times_small_matrix(codes, inner, joining).astype(jnp.uint8)
        return merge_axis(data, blocks.axis, blocks.shape[blocks.axis] // 2)

    def labelled(self, label: str) -> "Tpu":
        return dataclasses.replace(self, label=label)

    def _launch(self, name: str) -> dict[str, Any]:
        return {"name": f"jaxlowp_{name}_{self.label}".rstrip("_"), "interpret": self.interpret}

    def quantize(self, x: Input, request: Request) -> QuantizedArray:
        fits = self._has_kernel(x.shape, request.scheme, request.axis, x.dtype)
        fits = fits and matrices.is_one_pass(request)
        q = self.run_kernel("quantize", x, request) if fits else None
        return super().quantize(x, request) if q is None else q

    def quantize_kernel(self, x: jax.Array, request: Request) -> QuantizedArray:
        scheme, axis = request.scheme, request.axis
        if scheme.tensor_scale and request.tensor_scale is None:
            own = self.tensor_scale(x, Blocks(x.shape, scheme, axis), scheme)
            request = dataclasses.replace(request, tensor_scale=own)
        return _kernels().quantize(x, request, **self._launch("quantize"))

    def tensor_scale(self, x: Input, blocks: Blocks, scheme: Scheme) -> jax.Array:
        if scheme.zero_point:
            return super().tensor_scale(x, blocks, scheme)
        n = finite_part(to_number(x))  # no block is split off, which would cost a copy
        top = jnp.maximum(blocks.matrix_max(n.sticky), magnitude_of(0, n.normalized))
        return choose_tensor_scale(normalize(positive(top, n.normalized)), scheme)

    def dequantize(self, q: QuantizedArray, dtype: np.dtype) -> jax.Array:
        strips = matrices.tiles_as_blocks(q, -2)
        fits = self._has_kernel(strips.shape, strips.scheme, strips.axis, dtype)
        values = self.run_kernel("dequantize", strips, dtype=dtype) if fits else None
        return super().dequantize(q, dtype) if values is None else values

    def dequantize_kernel(self, q: QuantizedArray, dtype: np.dtype) -> jax.Array:
        return _kernels().dequantize(q, dtype, **self._launch("dequantize"))

    def block_product(self, x: jax.Array, q: QuantizedArray, config: ProductConfig) -> jax.Array:
        if self.kernels and (flat := matrices.as_matrix_product(x, q, config)):
            return self.block_product(*flat[0]).reshape(flat[1])
        w = matrices.tiles_as_blocks(q, -2)
        fits = self._has_kernel(w.shape, w.scheme, w.axis, x.dtype, w.dtype, config.dtype)
        if fits and matrices.is_matrix_product(x, config):
            rows, restore = matrices.flatten_left_operand(x, config.axes)
            axis = config.axes.contracting[1][0] - w.ndim
            result = self.run_kernel("product", rows, w, contracting=axis, dtype=config.dtype)
            if result is not None:
                return restore(result)
        return self._nibble_product(x, q, config)

    def product_kernel(
        self, x: jax.Array, q: QuantizedArray, contracting: int, dtype: np.dtype
    ) -> jax.Array:
        return _kernels().product(x, q, contracting == q.axis, dtype, **self._launch("product"))

    def _nibble_product(self, x: jax.Array, q: QuantizedArray, config: ProductConfig) -> jax.Array:
        """The fallback for 4 bits: even inputs times the low nibbles, plus odd ones times the high.

        It avoids interleaving the nibbles, which a TPU would do in memory.
        """
        blocks = Blocks(q.shape, q.scheme, q.axis)
        x_contracting, q_contracting = config.axes.contracting
        if blocks.bits != 4 or not _has_short_blocks(blocks) or blocks.axis not in q_contracting:
            return super().block_product(x, q, config)
        axis = x_contracting[q_contracting.index(blocks.axis)]
        pairs, data = split_axis(x, axis, 2), _split_bytes(q, blocks).astype(jnp.int32)
        decode = quick_decoder(scaling_of(q), blocks.inner, q.scheme, q.dtype, self, x.dtype)
        sums = []
        for i, codes in enumerate((data, data >> 4)):
            inputs = lax.index_in_dim(pairs, i, axis + 1, False)
            sums.append(self.dot(inputs, decode(codes).reshape(q.data.shape), config))
        return (sums[0] + sums[1]).astype(config.dtype)


def _keep_split(split: jax.Array) -> jax.Array:
    """Keeps XLA from undoing a split, where it would then write out a scale for each element."""
    return lax.optimization_barrier(split) if TPU_STORES_BROADCASTS else split


def _has_short_blocks(blocks: Blocks) -> bool:
    """Whether one axis divides evenly into several short blocks of even length."""
    length, size = blocks.shape[blocks.axis], blocks.sizes[blocks.axis]
    several = len(blocks.sizes) == 1 and not is_symbolic_dim(length) and length > size
    return several and size <= _LONGEST_SHORT_BLOCK and length % size == size % 2 == 0


def _times_small_matrix(x: jax.Array, axis: int, matrix: np.ndarray) -> jax.Array:
    """Multiplies bytes by a matrix of small integers, exactly, to interleave or join nibbles.

    Only the matrix unit interleaves cheaply. A new short axis would be padded and written to
    memory, and libtpu 0.0.23 can hang on interior padding.
    """
    a, b = x.astype(jnp.bfloat16), jnp.asarray(matrix, jnp.bfloat16)
    total = lax.dot_general(a, b, (((axis,), (0,)), ((), ())), "default", jnp.float32)
    return jnp.moveaxis(total, -1, axis).astype(jnp.int32)


def _split_bytes(q: QuantizedArray, blocks: Blocks) -> jax.Array:
    size = blocks.sizes[blocks.axis] * blocks.bits // 8
    return _keep_split(split_axis(q.data, q.axis, size))
