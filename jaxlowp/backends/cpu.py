"""Implementations for XLA's CPU backend, which repeats fused work and vectorizes little."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.export import is_symbolic_dim

from jaxlowp._jax.compat import (
    CPU_DROPS_BARRIERS,
    CPU_MULTIPLIES_INT8,
    manual_axes,
    not_inlined,
    vary,
)
from jaxlowp._types import Axes, Index
from jaxlowp.backends import cpu_vectors
from jaxlowp.backends.xla import Xla, opaque_ones_like, sum_dtype
from jaxlowp.codec.codes import code_dtype
from jaxlowp.codec.floats import fits_float16
from jaxlowp.codec.number import IMPLICIT, INF, SIGN, bits_of, float_of, pick
from jaxlowp.codec.packing import (
    join_fields,
    merge_axis,
    packed_size,
    resize,
    split_axis,
    split_fields,
)
from jaxlowp.formats.names import E8M0
from jaxlowp.quant.array import QuantizedArray, scaling_of
from jaxlowp.quant.blocks import Blocks
from jaxlowp.quant.contraction import ProductConfig, swapped_precision
from jaxlowp.quant.elements import normal_decoder
from jaxlowp.quant.views import window

_TILE = 1 << 20  # How many values are decoded at a time, so that they stay in cache.
_SMALL = 1 << 17  # A weight up to this size is not worth a loop.
_FEW_ROWS = 32
_LONGEST_REDUCTION = 32  # XLA copies its input to reduce over more elements
_LANES = 8  # int32s in a vector


def divide(top: jax.Array, bottom: jax.Array) -> jax.Array:
    """`divide_magnitudes`, which a CPU's own division gives exactly."""
    # As the divisor now depends on the dividend, XLA cannot multiply by its reciprocal instead.
    bottom = pick(top < IMPLICIT, INF, bottom)
    return bits_of(float_of(top) / float_of(bottom)) & ~SIGN


@dataclasses.dataclass(frozen=True)
class Cpu(Xla):
    """The CPU backend.

    Attributes:
        unsharded: Whether it may slice along any axis.
        shares_code: Whether it may keep calls from being inlined. XLA cannot partition those.
    """

    unsharded: bool
    shares_code: bool = False

    def materialize(self, per_block: jax.Array) -> jax.Array:
        x = lax.optimization_barrier(per_block)
        if not CPU_DROPS_BARRIERS:
            return x
        # Older XLA drops the barrier. Dividing by one has the same effect, since XLA never
        # duplicates a division.
        bits = lax.bitcast_convert_type(x, jnp.dtype(f"uint{8 * x.dtype.itemsize}"))
        return lax.bitcast_convert_type(lax.div(bits, opaque_ones_like(bits)), x.dtype)

    def compiled_once(self, fn: Callable, **static: Hashable) -> Callable:
        return (_shared if self.shares_code else functools.partial)(fn, **static)

    def ordered_after(self, q: QuantizedArray, x: jax.Array) -> QuantizedArray:
        if not self.unsharded or is_symbolic_dim(x.size) or not x.size:
            return q
        # The CPU's scheduler ignores barriers, so make the codes depend on `x` instead.
        return dataclasses.replace(q, data=q.data * _one_after(x).astype(q.data.dtype))

    def divide(self, top: jax.Array, bottom: jax.Array) -> jax.Array:
        return divide(top, bottom)

    def block_max(self, magnitude: jax.Array, axes: Axes, least: int) -> jax.Array:
        """Reduces in stages, each short enough that XLA does not copy its input."""
        x, last = magnitude, magnitude.ndim - 1

        def stretch(axis: int) -> int:
            size = x.shape[axis]
            if not self.unsharded or is_symbolic_dim(size) or size <= _LONGEST_REDUCTION:
                return 1
            return math.gcd(size, _LONGEST_REDUCTION * (_LANES if axis == last else 1))

        if max(map(stretch, axes), default=1) >= 4:
            axis = max(axes, key=stretch)
            lanes = _LANES if stretch(axis) > _LONGEST_REDUCTION else 1
            x = split_axis(split_axis(x, axis, lanes), axis, stretch(axis) // lanes).max(axis + 1)
            x = merge_axis(self.materialize(x), axis, x.shape[axis] * lanes)
            if axis < last:
                # Older XLA would fuse two reductions into one scalar loop, but never a window.
                sizes = [n if a == axis else 1 for a, n in enumerate(x.shape)]
                x = lax.reduce_window(x, np.int32(least), lax.max, sizes, sizes, "VALID")
        # XLA would otherwise merge this reduction with later ones, and run several times slower.
        return self.materialize(super().block_max(x, axes, least))

    def block_maxima(self, parts: Sequence[jax.Array], axes: Axes, least: int) -> list[jax.Array]:
        """Uses one reduction for short rows, since each would recompute the values."""
        along_row = list(axes) == [parts[0].ndim - 1] and not is_symbolic_dim(parts[0].size)
        if len(parts) == 1 or not along_row or parts[0].shape[-1] > _LONGEST_REDUCTION:
            return super().block_maxima(parts, axes, least)
        starts = [np.int32(least)] * len(parts)
        tops = lax.reduce(list(parts), starts, functools.partial(jax.tree.map, lax.max), axes)
        return [self.materialize(top) for top in tops]

    def block_max_and_any(
        self, magnitude: jax.Array, flags: jax.Array, axes: Axes
    ) -> tuple[jax.Array, jax.Array]:
        """Cuts rows into short pieces first, since only then does XLA find both in one pass."""
        last = magnitude.ndim - 1
        if not self.unsharded or last not in axes:
            return super().block_max_and_any(magnitude, flags, axes)
        size = min(magnitude.shape[last], _LONGEST_REDUCTION)
        pieces = [split_axis(x, last, size) for x in (magnitude, flags)]
        tops, flags = self.block_maxima(pieces, (last + 1,), 0)
        return float_of(self.block_max(tops, axes, 0)), flags.any()

    def dequantize_flushing(self, q: QuantizedArray) -> jax.Array:
        """Skips exact subnormals, which are costly as XLA decodes again in each consumer."""
        scheme, blocks = q.scheme, Blocks(q.shape, q.scheme, q.axis)
        fits = fits_float16(scheme.element)
        if not (fits and scheme.scale_format == E8M0 and q.dtype == np.float32):
            return super().dequantize_flushing(q)
        decode = normal_decoder(scaling_of(q), blocks.inner, scheme, self)
        return blocks.merge(decode(self.split_codes(q, blocks)))

    def pack(self, codes: jax.Array, bits: int, axis: int) -> jax.Array:
        span, axis = math.lcm(bits, 8), axis % codes.ndim
        if bits in (5, 7) and axis == codes.ndim - 1 and not is_symbolic_dim(codes.size):
            return self._packed_in_two_words(codes, bits)
        if bits == 8 or span > 32:
            return super().pack(codes, bits, axis)
        size, codes = packed_size(codes.shape[axis], bits), codes.astype(code_dtype(bits))
        if span > 8 and axis == codes.ndim - 1:
            codes = self.materialize(codes)  # or each is computed for every byte that it touches
        words = _join(codes, bits, span // bits, axis)
        parts = [(words >> shift).astype(jnp.uint8) for shift in range(0, span, 8)]
        return merge_axis(jnp.stack(parts, axis + 1), axis, size)

    def _packed_in_two_words(self, codes: jax.Array, bits: int) -> jax.Array:
        """Packs each eight codes of 5 or 7 bits along the last axis."""
        last, size = codes.ndim - 1, packed_size(codes.shape[-1], bits)
        fours = _join(self.materialize(codes.astype(jnp.uint8)), bits, 4, last)
        low, high = jnp.unstack(split_axis(fours, last, 2), axis=-1)
        rest = (high >> (32 - 4 * bits)).astype(code_dtype(8 * (bits - 4)))
        words = [self.materialize(x)[..., None] for x in (low | (high << (4 * bits)), rest)]
        parts = words[0].view(jnp.uint8), words[1].view(jnp.uint8)[..., : bits - 4]
        return merge_axis(jnp.concatenate(parts, -1), last, size)

    def unpack(self, data: jax.Array, bits: int, size: int, axis: int) -> jax.Array:
        span, axis = math.lcm(bits, 8), axis % data.ndim
        if bits >= 8 or span > 32:
            return super().unpack(data, bits, size, axis)
        last = axis == data.ndim - 1
        if last and span == 8 and data.shape[axis] % 128 == 0:
            span = 32  # a whole word at a time fills the vector lanes
        words, step = _join(data.astype(jnp.uint8), 8, span // 8, axis), None
        if last:
            # Vectorization stops if this loop joins the bytes, or a scan hoists the shifts.
            words = self.materialize(words) if span > 8 else words
            step = bits * opaque_ones_like(words)[..., None]
        return resize(split_fields(words, bits, span // bits, axis, step), axis, size)

    def unscaled_elements(self, q: QuantizedArray) -> jax.Array:
        return self.float_elements(q)  # faster than XLA's own casts

    def eight_bit_operands(self, name: str, a: jax.Array, b: jax.Array) -> Sequence[jax.Array]:
        return a.astype(jnp.float32), b.astype(jnp.float32)

    def multiplies_natively(
        self, x: QuantizedArray, q: QuantizedArray, config: ProductConfig
    ) -> bool:
        integers = CPU_MULTIPLIES_INT8 and q.scheme.element.is_integer
        return integers and super().multiplies_natively(x, q, config)

    def dot(self, x: jax.Array, w: jax.Array, config: ProductConfig) -> jax.Array:
        """Swaps the operands if `w` contracts its last axis, or XLA would transpose each tile."""
        if config.axes.contracting[1] != (w.ndim - 1,):
            return super().dot(x, w, config)
        batch, (contracting,) = config.axes.batch[0], config.axes.contracting[0]
        columns = self.materialize(x.transpose(*batch, contracting, *config.axes.free(0)))
        numbers = ((w.ndim - 1,), (len(batch),)), (config.axes.batch[1], range(len(batch)))
        precision = swapped_precision(config.precision)
        total = lax.dot_general(w.astype(x.dtype), columns, numbers, precision, x.dtype)
        return self.materialize(total).transpose(config.axes.swapped()[1])

    def unscaled_product(self, x: jax.Array, q: QuantizedArray, config: ProductConfig) -> jax.Array:
        return self._tiled(super().unscaled_product, x, q, config)

    def block_product(self, x: jax.Array, q: QuantizedArray, config: ProductConfig) -> jax.Array:
        wide = x.astype(sum_dtype(x.dtype, config))
        if self.unsharded and cpu_vectors.supports_product(wide, q, config):
            return cpu_vectors.vector_product(wide, q, config, self).astype(config.dtype)
        return self._tiled(super().block_product, x, q, config)

    def _tiled(
        self, untiled: Callable, x: jax.Array, q: QuantizedArray, config: ProductConfig
    ) -> jax.Array:
        """Runs the matmul `untiled` in a loop, decoding one tile of the weight at a time."""
        wide = config._replace(dtype=sum_dtype(x.dtype, config))
        multiply = functools.partial(untiled, config=wide)
        x = x.astype(wide.dtype)  # a CPU has no fast 16-bit product
        if not self.unsharded or (tiles := _tiles(x, q, config)) is None:
            return multiply(x, self.ordered_after(q, x)).astype(config.dtype)
        (axis, size), (x_contracting, q_contracting) = tiles, config.axes.contracting
        count, rest = divmod(q.shape[axis], size)

        def step(out: jax.Array, start: Index, size: int) -> jax.Array:
            part = window(q, axis, start, size)
            if axis in q_contracting:
                x_axis = x_contracting[q_contracting.index(axis)]
                return out + multiply(lax.dynamic_slice_in_dim(x, start, size, x_axis), part)
            position = config.axes.result_axes(1)[config.axes.free(1).index(axis)]
            return lax.dynamic_update_slice_in_dim(out, multiply(x, part), start, position)

        shape = [x.shape[a] for a in config.axes.batch[0] + config.axes.free(0)]
        # Zeros that wait for `x`, or XLA would allocate those of all layers at the start.
        zero = (_one_after(x) - 1).astype(wide.dtype)
        out = jnp.broadcast_to(zero, shape + [q.shape[a] for a in config.axes.free(1)])
        out = vary(out, frozenset().union(*map(manual_axes, jax.tree.leaves((x, q)))))
        # Not `fori_loop`, which is a scan: see `compat.scan`.
        out = lax.while_loop(
            lambda state: state[0] < count,
            lambda state: (state[0] + 1, step(state[1], state[0] * size, size)),
            (0, out),
        )[1]
        return (step(out, count * size, rest) if rest else out).astype(config.dtype)


@functools.lru_cache(1024)
def _shared(fn: Callable, **static: Hashable) -> Callable:
    """One jit for each function and its settings, so that calls find each other's trace."""
    return not_inlined(functools.partial(fn, **static))


def _one_after(x: jax.Array) -> jax.Array:
    """An int32 one that XLA cannot compute before `x`."""
    return opaque_ones_like(bits_of(x[(0,) * x.ndim].astype(jnp.float32)))


def _tiles(x: jax.Array, q: QuantizedArray, config: ProductConfig) -> tuple[int, int] | None:
    """The axis of `q` to cut and the length of a tile, if it is worth cutting."""
    if is_symbolic_dim(q.size) or q.size <= _SMALL or 0 in x.shape:
        return None
    # Tiles along the first axes are contiguous. Along a contracting axis, each tile adds to the
    # entire result, which only pays while the result is small.
    rows = math.prod(x.shape[a] for a in config.axes.free(0))
    few = not is_symbolic_dim(rows) and rows <= _FEW_ROWS
    free, contracting = config.axes.free(1), config.axes.contracting[1]
    if not is_symbolic_dim(rows) and rows >= 2 * math.prod(q.shape[a] for a in contracting):
        return None  # the result is larger than the decoded weight
    blocks, tile = Blocks(q.shape, q.scheme, q.axis), min(_TILE, q.size // 16)
    cuts = []
    for axis in sorted(free + contracting) if few else free + contracting:
        unit = blocks.unit(axis)
        size = max(tile * q.shape[axis] // (q.size * unit), 1) * unit
        cuts.append((axis, size))
    fine = [(axis, size) for axis, size in cuts if q.shape[axis] >= 8 * size]
    return next(iter(fine + [(a, size) for a, size in cuts if q.shape[a] >= 2 * size]), None)


def _join(x: jax.Array, bits: int, count: int, axis: int) -> jax.Array:
    """`join_fields`, by one wide load where it can: that is much faster than strided ones."""
    bytewise = axis == x.ndim - 1 and x.dtype == np.uint8 and count in (2, 4)
    if not bytewise or is_symbolic_dim(x.size):  # an exported program cannot size that bitcast
        return join_fields(x, bits, count, axis)
    word = lax.bitcast_convert_type(split_axis(x, axis, count), np.dtype(f"uint{8 * count}"))
    fields = [(word.astype(jnp.uint32) >> (8 * i)) & ((1 << bits) - 1) for i in range(count)]
    return functools.reduce(operator.or_, [field << (bits * i) for i, field in enumerate(fields)])
