"""What GPUs and TPUs share: kernels, each of which must pass its trial before it is used."""

import dataclasses
from collections.abc import Callable

import jax
import numpy as np

from jaxlowp._types import Tree
from jaxlowp.backends.kernels import trial
from jaxlowp.backends.xla import Xla
from jaxlowp.quant.array import QuantizedArray
from jaxlowp.quant.request import Request


@dataclasses.dataclass(frozen=True)
class Accelerator(Xla):
    """A backend with kernels.

    Attributes:
        kernels: Whether it may use them.
        interpret: Whether Pallas interprets them, which it can do on any device.
        device: Where their trial runs. It is None when compiling for a device that is not attached.
    """

    kernels: bool
    interpret: bool = False
    device: jax.Device | None = None

    def quantize_kernel(self, x: jax.Array, request: Request) -> QuantizedArray:
        raise NotImplementedError

    def dequantize_kernel(self, q: QuantizedArray, dtype: np.dtype) -> jax.Array:
        raise NotImplementedError

    def product_kernel(
        self, x: jax.Array, q: QuantizedArray, contracting: int, dtype: np.dtype
    ) -> jax.Array:
        """Multiplies two stacks of matrices. `contracting` is an axis of `q`, from the end."""
        raise NotImplementedError

    def run_kernel(self, name: str, *args: Tree, **static: Tree) -> Tree | None:
        """Calls the method `<name>_kernel`, or returns None if that kernel fails its trial."""
        kernel: Callable[..., Tree] = getattr(self, f"{name}_kernel")
        if self.device is not None:
            fallback = dataclasses.replace(self, kernels=False).labelled("")
            if not trial.passes(name, kernel, fallback, self.device, args, static):
                return None
        return kernel(*args, **static)
