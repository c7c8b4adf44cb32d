"""Forms for TPUs, where XLA writes to memory whatever it has to interleave or turn."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.export import is_symbolic_dim

from jaxlowp.backends import tpu_kernels
from jaxlowp.backends.xla import Xla, as_matrices, finite_part, is_matrix_product
from jaxlowp.codec.inputs import Input, read
from jaxlowp.codec.number import constant, normalize, positive
from jaxlowp.codec.stochastic import Seed
from jaxlowp.quant.array import QuantizedArray
from jaxlowp.quant.blocks import Blocks
from jaxlowp.quant.contraction import Product
from jaxlowp.quant.request import Request
from jaxlowp.quant.scales import choose_tensor_scale
from jaxlowp.quant.scheme import Scheme

KINDS = r"TPU (v5 lite|v5e|v6 lite|v6e)"  # those for which the kernels are compiled in CI
_FLOATS = (jnp.bfloat16, np.float32)


@dataclasses.dataclass(frozen=True)
class Tpu(Xla):
    """With `interpret`, the kernels run on any device."""

    kernels: bool
    interpret: bool = False
    label: str = ""

    def _has_kernel(self, shape: tuple[int, ...], scheme: Scheme, axis: int, *dtypes: Any) -> bool:
        if not self.kernels or axis < -2 or len(shape) < 2 or any(map(is_symbolic_dim, shape)):
            return False
        length, size = shape[axis], math.prod(shape)
        width = size // max(length, 1) if axis == -1 else shape[-1]
        return (
            scheme.block in (16, 32, 64, 128)
            and scheme.element.bits in (4, 8)
            and all(dtype in _FLOATS for dtype in dtypes)
            and length >= 256
            and length % 2 == 0
            and width >= 128
            and 0 < size < 2**31
        )

    def labelled(self, label: str) -> "Tpu":
        return dataclasses.replace(self, label=label)

    def _launch(self, name: str) -> dict[str, Any]:
        return {"name": f"jaxlowp_{name}_{self.label}".rstrip("_"), "interpret": self.interpret}

    def quantize(self, x: Input, request: Request) -> QuantizedArray:
        scheme, axis = request.scheme, request.axis
        simple = scheme.scale_rule != "mse" and isinstance(request.noise, Seed | None)
        if not (simple and self._has_kernel(x.shape, scheme, axis, x.dtype)):
            return super().quantize(x, request)
        assert isinstance(x, jax.Array)
        if scheme.tensor_scale and request.tensor_scale is None:
            own = self.tensor_scale(x, Blocks(x.shape, scheme, axis), scheme)
            request = dataclasses.replace(request, tensor_scale=own)
        return tpu_kernels.quantize(x, request, **self._launch("quantize"))

    def tensor_scale(self, x: Input, blocks: Blocks, scheme: Scheme) -> jax.Array:
        if scheme.zero_point:
            return super().tensor_scale(x, blocks, scheme)
        n = finite_part(read(x))  # no block is split off, which would cost a copy
        top = jnp.maximum(blocks.matrix_max(n.sticky), constant(0, n.normalized))
        return choose_tensor_scale(normalize(positive(top, n.normalized)), scheme)

    def dequantize(self, q: QuantizedArray, dtype: np.dtype) -> jax.Array:
        if not self._has_kernel(q.shape, q.scheme, q.axis, dtype):
            return super().dequantize(q, dtype)
        return tpu_kernels.dequantize(q, dtype, **self._launch("dequantize"))

    def block_product(self, x: jax.Array, q: QuantizedArray, how: Product) -> jax.Array:
        fits = self._has_kernel(q.shape, q.scheme, q.axis, x.dtype, q.dtype, how.dtype)
        if not (fits and is_matrix_product(x, how)):
            return super().block_product(x, q, how)
        along_blocks = how.axes.summed[1] == (q.ndim + q.axis,)
        rows, restore = as_matrices(x, how.axes)
        launch = self._launch("product")
        return restore(tpu_kernels.product(rows, q, along_blocks, how.dtype, **launch))
