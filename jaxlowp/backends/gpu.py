"""Forms for NVIDIA GPUs."""

import dataclasses

from jaxlowp.backends.xla import Xla

KINDS = r"\b(A100|L4|H100|H200)\b"


@dataclasses.dataclass(frozen=True)
class Gpu(Xla):
    kernels: bool
    interpret: bool = False
