"""The quantized array: packed codes and their scales, as one pytree."""

import dataclasses
import math
import numbers
from collections.abc import Iterator
from types import ModuleType
from typing import TYPE_CHECKING, Any, NoReturn, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxlowp._jax.compat import ARRAY_READS_LEAVES
from jaxlowp._types import ArrayLike, Axes, DTypeLike, Leaf
from jaxlowp._warnings import warn
from jaxlowp.codec.codes import code_dtype, from_native
from jaxlowp.codec.dtypes import float_dtype, is_float
from jaxlowp.codec.inputs import integer_array, real_array
from jaxlowp.codec.packing import packed_size
from jaxlowp.formats import Format
from jaxlowp.formats.names import FORMATS
from jaxlowp.quant.blocks import BlockAxes, Blocks, can_share_scales, check_axes, check_axis
from jaxlowp.quant.leaves import Scaling, leaf_specs
from jaxlowp.quant.scheme import Scheme, SchemeLike, get_scheme

if TYPE_CHECKING:
    from typing_extensions import TypeIs

_ADVICE = "wrap the function in jaxlowp.quantized, or call dequantize"


class _Advising(type):
    """Puts advice into the class's repr, which JAX prints when it refuses an argument.

    Defining `__jax_array__` would avoid those errors, but JAX would then silently decode the array,
    even in `x @ q`.
    """

    def __repr__(cls) -> str:
        return f"<class 'jaxlowp.{cls.__name__}': {_ADVICE}>"


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class QuantizedArray(metaclass=_Advising):
    """An array stored in a block scheme. Make one with `quantize` or `from_codes`.

    It is a pytree whose leaves keep the array's axes in order, so jit, vmap, scan and sharding
    treat it as they would the array. `x @ q`, `q @ x`, `q.T`, `q[ids]` and `np.asarray(q)` work.
    For layers and `jnp` functions, wrap the function that calls them in `quantized`.

    Attributes:
        data: The codes as uint8, packed along `axis`.
        scales: One for each block: float32, or the codes of the scale format. After `quantize`
            along several axes, they have length 1 along each.
        tensor_scale: A float32 for each trailing matrix, or None.
        zero_points: For each block an element code, or a float stored like a scale; or None.
        scheme: The `Scheme`.
        axis: The axis along which blocks run, counted from the end.
        dtype: The dtype that was quantized, which `dequantize` returns.
        padding: How many unused codes fit in the last byte along `axis`.

    Examples:
        >>> q = lp.quantize(jnp.ones((4, 64)), "mxfp4")
        >>> q
        QuantizedArray(float32[4, 64], mxfp4, axis=-1, 4.25 bits a value)
        >>> q.data.shape, q.scales.shape, q[2].shape
        ((4, 32), (4, 2), (64,))
    """

    data: jax.Array
    scales: jax.Array
    tensor_scale: jax.Array | None
    zero_points: jax.Array | None
    scheme: Scheme = dataclasses.field(metadata={"static": True})
    axis: int = dataclasses.field(metadata={"static": True})
    dtype: np.dtype = dataclasses.field(metadata={"static": True})
    padding: int = dataclasses.field(metadata={"static": True})

    __array_priority__ = 1000  # so that NumPy's `x @ q` defers to ours

    @classmethod
    def from_codes(
        cls,
        codes: ArrayLike,
        scales: ArrayLike,
        scheme: SchemeLike,
        *,
        axis: int = -1,
        tensor_scale: ArrayLike | None = None,
        zero_points: ArrayLike | None = None,
        dtype: DTypeLike = jnp.float32,
    ) -> "QuantizedArray":
        """Wraps existing codes, one for each element, and scales, without changing any value.

        Codes, scales and zero points are integer codes, or arrays of their format's own dtype.
        Float32 scales are floats, and float zero points are given as the scales are. A scale may be
        negative. A NaN scale makes its block decode as NaN.

        Examples:
            >>> q = lp.QuantizedArray.from_codes(jnp.array([1, 7]), jnp.array([128]), "mxfp4")
            >>> lp.dequantize(q).tolist()
            [1.0, 12.0]
        """
        scheme = get_scheme(scheme)
        codes = _as_codes(codes, scheme.element, "codes")
        axis = check_axis(axis, codes.shape, scheme)
        scales = _as_scales(scales, scheme, "scales")
        if zero_points is not None and scheme.zero_point == "float":
            zero_points = _as_scales(zero_points, scheme, "zero_points")
        elif zero_points is not None:
            zero_points = _as_codes(zero_points, scheme.element, "zero_points")
        if tensor_scale is not None:
            tensor_scale = as_tensor_scale(tensor_scale, codes.shape, scheme)
        data = _operators().pack_along(codes, scheme.element.bits, axis)
        scaling = Scaling(scales, tensor_scale, zero_points)
        return validate(assemble(data, scaling, codes.shape, scheme, axis, float_dtype(dtype)))

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the array that this stands for."""
        shape = list(self.data.shape)
        shape[self.axis] = shape[self.axis] * 8 // self.scheme.element.bits - self.padding
        return tuple(shape)

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.data.shape)

    @property
    def size(self) -> int:
        """The number of values."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """Bytes in all leaves together."""
        return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(self))

    @property
    def bits_per_value(self) -> float:
        """Bits stored for each value, scales included."""
        return 8 * self.nbytes / max(self.size, 1)

    @property
    def codes(self) -> jax.Array:
        """The element codes, unpacked to the array's shape."""
        bits, size = self.scheme.element.bits, self.shape[self.axis]
        return _operators().unpack_along(self.data, bits, size, self.axis)

    @property
    def T(self) -> "QuantizedArray":
        """The array with its axes reversed, still quantized."""
        return _operators().transpose(self, tuple(reversed(range(self.ndim))))

    @property
    def mT(self) -> "QuantizedArray":
        """The array with its last two axes swapped, still quantized."""
        if self.ndim < 2:
            raise ValueError(f"mT needs two axes, but the shape is {self.shape}.")
        return _operators().transpose(self, (*range(self.ndim - 2), self.ndim - 1, self.ndim - 2))

    @property
    def at(self) -> Any:
        """`q.at[index].set(values)` is a copy with some blocks quantized anew, as for a KV cache.

        The index holds integers and slices that cover whole blocks. They may be traced, except
        along an axis that blocks span. A traced slice takes its length from `values`, and traced
        places that are out of range are dropped. All other values stay as they are. NaN, infinity
        and zero behave as in `quantize`. With donation under jit, it works in place.

        A tensor scale, as in NVFP4, grows by a power of two when new values would saturate under
        it, so a cache can start from zeros. That rounds only the old blocks that are some 2**14
        times smaller than the new values. It never shrinks. To keep it constant, give `quantize`
        a `tensor_scale` that covers all that is to come.

        Examples:
            >>> cache = lp.quantize(jnp.zeros((3, 2)), "mxfp4")
            >>> cache.at[1].set(jnp.array([0.3, 6.2]))[:2].tolist()
            [[0.0, 0.0], [0.5, 6.0]]
        """
        return _operators().At(self)

    def astype(self, dtype: DTypeLike) -> "QuantizedArray":
        """The same codes and scales, decoding to another float dtype.

        NaN and zero stay as they are. In a narrower dtype, values can overflow to infinity.

        Examples:
            >>> lp.quantize(jnp.ones(32), "mxfp4").astype(jnp.bfloat16)
            QuantizedArray(bfloat16[32], mxfp4, axis=-1, 4.25 bits a value)
        """
        return dataclasses.replace(self, dtype=float_dtype(dtype))

    def dequantize(self, dtype: DTypeLike | None = None) -> jax.Array:
        """`jaxlowp.dequantize`: the values, by default in the dtype that was quantized.

        NaN and zero stay as they are. In a narrower dtype, values can overflow to infinity.

        Examples:
            >>> lp.quantize(jnp.array([0.3, 6.2]), "mxfp4").dequantize().tolist()
            [0.5, 6.0]
        """
        return _operators().dequantize(self, dtype)

    def block_until_ready(self) -> Self:
        """Waits until the codes and scales are computed, and returns the array."""
        return jax.block_until_ready(self)

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("A QuantizedArray cannot be viewed as floats without a copy.")
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(self)):
            raise TypeError(f"A traced QuantizedArray is no plain array: {_ADVICE}.")
        return np.array(_operators().dequantize(self), dtype)

    def __getattr__(self, name: str) -> NoReturn:
        if ARRAY_READS_LEAVES and name == "__cuda_array_interface__":
            raise TypeError(f"A QuantizedArray is no plain array: {_ADVICE}.")
        raise AttributeError(f"A QuantizedArray has no {name!r}: {_ADVICE}.")

    def _refuse(self, *_: object) -> NoReturn:
        raise TypeError(f"A QuantizedArray has no arithmetic but @: {_ADVICE}.")

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __pow__ = __rpow__ = _refuse
    __truediv__ = __rtruediv__ = __neg__ = __abs__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse

    def __eq__(self, other: object) -> bool:
        """Identity, which containers and JAX's caches need. Comparing values is refused."""
        if not isinstance(other, QuantizedArray):
            if isinstance(other, numbers.Number | list | jax.Array) or hasattr(other, "__array__"):
                raise TypeError(f"A QuantizedArray cannot be compared with values: {_ADVICE}.")
            return NotImplemented
        if other is not self and isinstance(self.data, jax.Array | np.ndarray):
            warn(
                "== tells whether two QuantizedArrays are one object. "
                "To compare their values, call dequantize."
            )
        return other is self

    __hash__ = object.__hash__

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[jax.Array]:
        return iter(_operators().dequantize(self))

    def __getitem__(self, index: Any) -> jax.Array:
        """Decodes `array[index]`. Integers or a slice on the first axis decode only those rows."""
        return _operators().get_item(self, index)

    def __matmul__(self, other: ArrayLike | Self) -> jax.Array:
        return _operators().matmul(self, other)

    def __rmatmul__(self, other: ArrayLike | Self) -> jax.Array:
        return _operators().matmul(other, self)

    def __repr__(self) -> str:
        if not all(hasattr(leaf, "dtype") for leaf in (self.data, self.scales)):
            return f"QuantizedArray({self.scheme.name}, data={self.data}, scales={self.scales})"
        return (
            f"QuantizedArray({self.dtype}{list(self.shape)}, {self.scheme.name}, "
            f"axis={self.axis}, {self.bits_per_value:.3g} bits a value)"
        )


AnyArray = jax.Array | QuantizedArray


def _operators() -> ModuleType:
    """Imports the operations late, since they are built on the class whose methods call them."""
    from jaxlowp.ops import operators

    return operators


def stored_scaling(q: QuantizedArray) -> Scaling:
    return Scaling(q.scales, q.tensor_scale, q.zero_points)


def scaling_of(q: QuantizedArray) -> Scaling:
    """The scaling of `q`, with its tensor scale reshaped to broadcast against the block scales."""
    validate(q)  # vmap can stack rows that tiles would span
    blocks = Blocks(q.shape, q.scheme, q.axis)
    return stored_scaling(q)._replace(tensor_scale=jax.tree.map(blocks.per_block, q.tensor_scale))


def shared_axes(q: QuantizedArray) -> Axes:
    """The axes, beside those of its scheme's blocks, along which the scales broadcast."""
    counts = getattr(q.scales, "shape", ())
    if not can_share_scales(q.scheme) or len(counts) != q.ndim:
        return ()
    usual = Blocks(q.shape, q.scheme, q.axis).scales_shape
    return tuple(a for a in range(-q.ndim, 0) if counts[a] == 1 != usual[a])


def blocks_of(q: QuantizedArray) -> Blocks:
    return Blocks(q.shape, q.scheme, q.axis, shared_axes(q))


def unshared(q: QuantizedArray) -> QuantizedArray:
    """The same values, with a scale for each of its scheme's own blocks."""
    if not shared_axes(q):
        return q
    shape = Blocks(q.shape, q.scheme, q.axis).scales_shape
    return with_leaves(
        q, q.data, stored_scaling(q).map_blocks(lambda x: jnp.broadcast_to(x, shape))
    )


def with_leaves(q: QuantizedArray, data: Leaf, scaling: Scaling) -> QuantizedArray:
    return dataclasses.replace(q, data=data, **scaling._asdict())


def is_quantized(x: object) -> "TypeIs[QuantizedArray]":
    return isinstance(x, QuantizedArray)


def assemble(
    data: Leaf, scaling: Scaling, shape: tuple[int, ...], scheme: Scheme, axis: int, dtype: np.dtype
) -> QuantizedArray:
    """Wraps leaves as an array of `shape`."""
    bits = scheme.element.bits
    padding = packed_size(shape[axis], bits) * 8 // bits - shape[axis]
    return QuantizedArray(data, *scaling, scheme, axis, dtype, padding)


def abstract(
    shape: tuple[int, ...], scheme: Scheme, axes: BlockAxes, dtype: np.dtype
) -> QuantizedArray:
    """What `quantize` would return, with a `ShapeDtypeStruct` for each leaf."""
    axis, shared = check_axes(axes, shape, scheme)
    return assemble(*leaf_specs(shape, scheme, axis, shared), shape, scheme, axis, dtype)


def validate(q: QuantizedArray) -> QuantizedArray:
    """Checks that the leaves fit the scheme and each other."""
    scheme = q.scheme
    data, scaling = leaf_specs(q.shape, scheme, q.axis, shared_axes(q))
    for name, wanted in (scaling._asdict() | {"data": data}).items():
        if ((leaf := getattr(q, name)) is None) != (wanted is None):
            raise ValueError(f"{scheme.name} {'needs' if leaf is None else 'takes no'} {name}.")
        # vmap over vectors gives each row a tensor scale of its own.
        if leaf is not None and name != "tensor_scale" and leaf.shape != wanted.shape:
            raise ValueError(
                f"{name} has shape {leaf.shape}, but {scheme.name} along axis {q.axis} "
                f"of shape {q.shape} needs {wanted.shape}."
            )
        if leaf is not None and jax.dtypes.canonicalize_dtype(leaf.dtype) != wanted.dtype:
            raise TypeError(
                f"{name} has dtype {leaf.dtype}, but {scheme.name} needs {wanted.dtype}. "
                "A cast of a tree must leave codes and scales alone: use jaxlowp.Policy, or give "
                "jax.tree.map an is_leaf that stops at a QuantizedArray, whose astype keeps them."
            )
    return q


def as_tensor_scale(value: ArrayLike, shape: tuple[int, ...], scheme: Scheme) -> jax.Array:
    if not scheme.tensor_scale:
        raise ValueError(f"{scheme.name} takes no tensor_scale.")
    scale = jnp.asarray(real_array(value, "tensor_scale"), jnp.float32)
    if scale.size != 1 and scale.shape != shape[:-2]:
        raise ValueError(
            f"tensor_scale must be one number or have shape {shape[:-2]}, not {scale.shape}."
        )
    return jnp.broadcast_to(scale.reshape(()), shape[:-2]) if scale.size == 1 else scale


def _as_scales(x: ArrayLike, scheme: Scheme, what: str) -> jax.Array:
    if scheme.scale_format != "float32":
        return _as_codes(x, scheme.scale_format, what)
    if not is_float((x := real_array(x, what)).dtype):
        raise TypeError(f"{what} must be floats in this scheme, not {x.dtype}.")
    return jnp.asarray(x, jnp.float32)


def _as_codes(x: ArrayLike, fmt: Format, what: str) -> jax.Array:
    x = real_array(x, what)
    x = from_native(x) if FORMATS.get(x.dtype.name) == fmt else integer_array(x, what)
    return jnp.asarray(x).astype(code_dtype(fmt.bits)) & ((1 << fmt.bits) - 1)
