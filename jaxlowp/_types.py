"""Type aliases that every layer uses."""

from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias

import jax
import numpy as np
from jax import lax

Array: TypeAlias = jax.Array | np.ndarray
ArrayLike: TypeAlias = jax.typing.ArrayLike | Sequence["ArrayLike"]
ArrayType: TypeAlias = jax.core.ShapedArray  # what `jax.typeof` gives
DTypeLike: TypeAlias = jax.typing.DTypeLike
Key: TypeAlias = jax.Array
Index: TypeAlias = int | jax.Array  # A position along an axis, which may be traced.
Axes: TypeAlias = tuple[int, ...]
DimensionNumbers: TypeAlias = lax.DotDimensionNumbers
Precision: TypeAlias = lax.PrecisionLike
Mesh: TypeAlias = jax.sharding.Mesh | jax.sharding.AbstractMesh
AxisNames: TypeAlias = str | tuple[str, ...] | None  # one entry of a partition spec

# A type checker cannot see into these.
Tree: TypeAlias = Any  # a pytree
# A leaf of a user's tree: an array, a quantized array, a placeholder or anything else.
Leaf: TypeAlias = Any
Json: TypeAlias = Any
Settings: TypeAlias = dict[str, Json]
Ref: TypeAlias = Any  # a Pallas kernel's buffer, whose class differs between versions of JAX


class Shaped(Protocol):
    """An array, a quantized one, or a description of either."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def ndim(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def dtype(self) -> np.dtype: ...
