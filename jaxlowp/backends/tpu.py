"""Forms for TPUs."""

import dataclasses

from jaxlowp.backends.xla import Xla

KINDS = r"TPU (v5 lite|v5e|v6 lite|v6e)"


@dataclasses.dataclass(frozen=True)
class Tpu(Xla):
    kernels: bool
    interpret: bool = False
