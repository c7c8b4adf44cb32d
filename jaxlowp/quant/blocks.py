"""Which elements share a scale, and the reshapes that bring them together."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxlowp._checks import check_integer
from jaxlowp._types import Axes, Mesh
from jaxlowp.codec.number import ZERO
from jaxlowp.codec.packing import group_size, merge_axis, split_axis
from jaxlowp.quant.scheme import Scheme

# The axis that blocks run along. Any further ones share each scale too.
BlockAxes = int | Axes


def check_axis(axis: int, shape: tuple[int, ...], scheme: Scheme) -> int:
    """Returns the axis counted from the end, where vmap and scan leave it alone."""
    axis = _from_the_end(axis, shape)
    if axis < -2 and spans_matrix(scheme):
        raise ValueError(f"block={scheme.block!r} covers the last two axes, so axis must be one.")
    if scheme.hadamard and shape[axis] % scheme.hadamard:
        raise ValueError(
            f"hadamard={scheme.hadamard} does not divide axis {axis} of shape {tuple(shape)}."
        )
    return axis


def check_axes(axes: BlockAxes, shape: tuple[int, ...], scheme: Scheme) -> tuple[int, Axes]:
    """`check_axis` for the first of some axes. Also returns the others."""
    first, *others = axes if isinstance(axes, tuple | list) and axes else [axes]
    if others and not can_share_scales(scheme):
        raise ValueError(
            "Only a scheme with block='axis' or 'tensor', and no tensor_scale, takes several axes, "
            f"and {scheme.name} is none."
        )
    axis = check_axis(first, shape, scheme)  # type: ignore[arg-type]
    return axis, tuple(sorted({_from_the_end(other, shape) for other in others} - {axis}))  # type: ignore[arg-type]


def _from_the_end(axis: int, shape: tuple[int, ...]) -> int:
    if not shape:
        raise ValueError("A scalar has no axis to quantize along; give it shape (1,).")
    axis = check_integer(f"axis, for shape {shape},", axis, -len(shape), len(shape) - 1)
    return axis % len(shape) - len(shape)


def can_share_scales(scheme: Scheme) -> bool:
    """Whether its scales may have length 1 along further axes, along which they then broadcast."""
    return isinstance(scheme.block, str) and not scheme.tensor_scale


def spans_matrix(scheme: Scheme) -> bool:
    return isinstance(scheme.block, tuple) or scheme.block == "tensor"


class Blocks:
    """The geometry of one array's blocks. `split` turns each blocked axis into (blocks, size).

    A block also spans all of each axis in `shared`.
    """

    def __init__(
        self, shape: tuple[int, ...], scheme: Scheme, axis: int, shared: Axes = ()
    ) -> None:
        self.hadamard = scheme.hadamard or 1
        self.shape, self.axis, self.bits = shape, axis % len(shape), scheme.element.bits
        block: Any = scheme.block
        if spans_matrix(scheme):
            sizes = dict(zip((-2, -1), (None, None) if block == "tensor" else block, strict=True))
        else:
            sizes = {axis: None if block == "axis" else block}
        sizes = dict(sorted((sizes | dict.fromkeys(shared)).items()))
        # The scheme's block size along each blocked axis, or None for all of it.
        self.nominal = {a % len(shape): size for a, size in sizes.items() if -a <= len(shape)}
        self.sizes = {a: max(min(s or shape[a], shape[a]), 1) for a, s in self.nominal.items()}
        # The axes of the split array that run inside a block.
        self.inner = tuple(a + i + 1 for i, a in enumerate(self.sizes))
        self.scales_shape = tuple(-(-n // self.sizes.get(a, 1)) for a, n in enumerate(shape))

    def split(self, x: jax.Array) -> jax.Array:
        for inner, size in zip(self.inner, self.sizes.values(), strict=True):
            x = split_axis(x, inner - 1, size)
        return x

    def merge(self, x: jax.Array) -> jax.Array:
        for axis, inner in zip(reversed(self.sizes), reversed(self.inner), strict=True):
            x = merge_axis(x, inner - 1, self.shape[axis])
        return x

    def per_block(self, per_matrix: jax.Array) -> jax.Array:
        """Makes a tensor scale broadcast against the scales."""
        x = lax.expand_dims(per_matrix, range(per_matrix.ndim, len(self.shape)))
        if self.axis < per_matrix.ndim:
            x = lax.slice_in_dim(x, 0, None, self.sizes[self.axis], self.axis)
        return x

    def matrix_max(self, per_block: jax.Array) -> jax.Array:
        """The largest magnitude of each trailing matrix, or of all that share blocks."""
        leading = self.shape[:-2]
        top = per_block.max(tuple(range(len(leading), per_block.ndim)), initial=ZERO)
        if self.axis < len(leading):
            top = top.max(self.axis, keepdims=True, initial=ZERO)
        return jnp.broadcast_to(top, leading)

    def unit(self, axis: int) -> int:
        """The shortest length along an axis that splits no byte, transform or fixed-size block."""
        packing = math.lcm(group_size(self.bits), self.hadamard) if axis == self.axis else 1
        return math.lcm(self.nominal.get(axis) or 1, packing)

    def check_shards(self, spec: jax.P, mesh: Mesh | None = None) -> None:
        """Refuses a partition spec that cuts blocks. Without a mesh, it checks what it can."""
        for axis, names in enumerate(spec):
            names = (names,) if isinstance(names, str) else names or ()
            count = 1 if mesh is None else math.prod(mesh.shape[name] for name in names)
            divided = bool(names) and (mesh is None or count > 1)
            if divided and self.shape[axis] % (count * self.unit(axis)):
                raise ValueError(
                    f"Sharding axis {axis} of shape {self.shape} over {', '.join(names)} would cut "
                    f"a block: each shard needs a multiple of {self.unit(axis)} elements. "
                    "Shard another axis, or use fewer shards."
                )
