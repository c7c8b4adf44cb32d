"""Small inputs for the trial of each kernel, and XLA's results for them.

A sample records everything that selects a kernel's code except the shape. So it is also the key
under which the trial's outcome is cached.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxlowp._types import Shaped, Tree
from jaxlowp.backends.xla import Xla
from jaxlowp.codec.stochastic import Seed
from jaxlowp.quant.array import QuantizedArray
from jaxlowp.quant.contraction import Contraction, ProductConfig
from jaxlowp.quant.request import Request
from jaxlowp.quant.scheme import Scheme

# At least this many elements and blocks, and this width, take several tiles in each direction.
_LENGTH, _BLOCKS, _WIDTH = 2048, 64, 520
_SUM_ERROR = 2.0**-18  # Relative to the sum of the terms' magnitudes.
# At the default precision, a device may round float32 operands to bfloat16. Those errors have
# random signs, so this is a share of the root of the sum of the terms' squares: about 6 deviations.
OPERAND_ERROR = 2.0**-6


class Expected(NamedTuple):
    """A kernel's arguments, XLA's result, and how far off the kernel's may be."""

    args: tuple
    result: Tree
    tolerance: np.ndarray | None = None


class WeightSample(NamedTuple):
    """A stack of two matrices."""

    scheme: Scheme
    axis: int
    dtype: np.dtype
    short_block: bool

    @classmethod
    def like(cls, x: Shaped, scheme: Scheme, axis: int) -> "WeightSample":
        return cls(scheme, axis, x.dtype, x.shape[axis] % scheme.block != 0)  # type: ignore[operator]

    def floats(self, extreme: bool) -> np.ndarray:
        """Test values. Only the first matrix is `extreme`, so the second keeps varied codes."""
        block = int(self.scheme.block)  # type: ignore[arg-type]
        length = max(_LENGTH, _BLOCKS * block) + 2 * block + 6 * self.short_block
        x = np.random.default_rng(0).standard_normal((2, _WIDTH, length), np.float32)
        lines = x[0]
        if extreme:
            info = jnp.finfo(self.dtype)
            exponents = np.linspace(info.minexp - info.nmant, info.maxexp - 4, _WIDTH - 8)
            lines[8:] *= 2 ** exponents[:, None]
            lines[0], lines[1, ::3], lines[2] = 0, -0.0, np.round(lines[2] * 8) / 4
            lines[3], lines[4, :2] = lines[3] ** 8 / 1e3, (info.max, -info.max)
            lines[5, 0], lines[6, -1] = np.inf, -np.inf
        lines[7, -1] = np.nan
        return np.moveaxis(x, -1, self.axis).astype(self.dtype)

    def quantized(self, xla: Xla, extreme: bool) -> QuantizedArray:
        x = self._replace(dtype=np.dtype(np.float32)).floats(extreme)
        q = _quantize(xla, x, Request(self.scheme, self.axis, "nearest_even"))
        return dataclasses.replace(q, dtype=self.dtype)

    def __str__(self) -> str:
        return f"{self.dtype} as {self.scheme.name} along axis {self.axis}"


class Quantizing(NamedTuple):
    weight: WeightSample
    request: jax.tree_util.PyTreeDef

    @classmethod
    def like(cls, x: Shaped, request: Request) -> "Quantizing":
        return cls(WeightSample.like(x, request.scheme, request.axis), jax.tree.structure(request))

    def expected(self, xla: Xla) -> Expected:
        given = self.request.unflatten([0] * self.request.num_leaves)
        seed, scales = Seed(np.uint32(0x9E3779B9), np.uint32(7)), np.array([3e4, 2e-3], np.float32)
        request = dataclasses.replace(
            given,
            noise=None if given.noise is None else seed,
            tensor_scale=None if given.tensor_scale is None else scales,
        )
        args = self.weight.floats(extreme=True), request
        return Expected(args, _quantize(xla, *args))


class Dequantizing(NamedTuple):
    weight: WeightSample
    dtype: np.dtype

    @classmethod
    def like(cls, q: QuantizedArray, dtype: np.dtype) -> "Dequantizing":
        return cls(WeightSample.like(q, q.scheme, q.axis), dtype)

    def expected(self, xla: Xla) -> Expected:
        q = self.weight.quantized(xla, extreme=True)
        return Expected((q,), jax.jit(lambda q: xla.dequantize(q, self.dtype))(q))


class Multiplying(NamedTuple):
    weight: WeightSample
    rows: int
    operands: np.dtype
    contracting: int
    dtype: np.dtype

    @classmethod
    def like(cls, x: Shaped, q: QuantizedArray, contracting: int, dtype: np.dtype) -> "Multiplying":
        # A GPU has other instructions for each height of tile.
        rows = next((height for height in (16, 32) if x.shape[1] <= height), 64) - 3
        return cls(WeightSample.like(q, q.scheme, q.axis), rows, x.dtype, contracting, dtype)

    def expected(self, xla: Xla) -> Expected:
        q = self.weight.quantized(xla, extreme=False)
        x = np.random.default_rng(1).standard_normal((2, self.rows, q.shape[self.contracting]))
        reach = min(jnp.finfo(dtype).maxexp for dtype in (self.operands, self.dtype)) // 4
        x *= 2 ** np.linspace(-reach, reach, self.rows)[:, None]
        if self.operands == np.float32:  # these rows leave a device nothing to round
            x[:, ::2] = x[:, ::2].astype(jnp.bfloat16)
        x[1, 1, 3] = np.inf
        axes = Contraction(((2,), (3 + self.contracting,)), ((0,), (0,)), (3, 3))

        @jax.jit
        def run(x: jax.Array, q: QuantizedArray) -> tuple[jax.Array, jax.Array]:
            config = ProductConfig(axes, "default", self.dtype)
            return xla.block_product(x, q, config), xla.dequantize_for_product(q, self.operands)

        args = x.astype(self.operands), q
        result, w = (np.asarray(v) for v in run(*args))
        w = np.moveaxis(w.astype(np.float32), self.contracting, 1)
        tolerance = _SUM_ERROR * (np.abs(x) @ np.abs(w))
        if self.operands == np.float32:
            x_rounds, w_rounds = (np.where(v == v.astype(jnp.bfloat16), 0, v) for v in (x, w))
            tolerance += OPERAND_ERROR * np.sqrt(x_rounds**2 @ w**2 + x**2 @ w_rounds**2)
        last_place = float(jnp.finfo(self.dtype).eps) * np.abs(result.astype(np.float32))
        return Expected(args, result, tolerance + last_place)


KernelSample = Quantizing | Dequantizing | Multiplying
SAMPLES: dict[str, type[KernelSample]] = {
    "quantize": Quantizing,
    "dequantize": Dequantizing,
    "product": Multiplying,
}


@functools.partial(jax.jit, static_argnames="xla")
def _quantize(xla: Xla, x: jax.Array, request: Request) -> QuantizedArray:
    return xla.quantize(x, request)
