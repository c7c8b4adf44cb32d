"""Pallas kernels for TPUs: the element code of `quant/`, a tile at a time.

In a tile, blocks run down the rows. A block then fills entire vector registers and two rows share a
word, so packing and unpacking codes is free. An array that is blocked along its last axis is
transposed piece by piece.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jaxlowp._jax.compat import kernel_output
from jaxlowp._types import Axes, DTypeLike, Index, Ref, Shaped, Tree
from jaxlowp.codec.number import as_int, as_uint
from jaxlowp.codec.stochastic import keyed_hash
from jaxlowp.quant.array import QuantizedArray, abstract, stored_scaling, with_leaves
from jaxlowp.quant.elements import decoder, quick_decoder
from jaxlowp.quant.leaves import Scaling
from jaxlowp.quant.request import Request, encode_blocks
from jaxlowp.quant.schedule import Schedule
from jaxlowp.quant.scheme import Scheme

_LANES = 128
# The size of a tile, which is enough work to hide the cost of a grid step.
_LENGTH, _WIDTH = 1024, 256
_PIECE = 256  # rows of a tile that are worked on together; more would spill from the registers
_ROWS = 1024  # How many rows of the other operand share each decoded tile.
_VMEM = 12 << 20  # The most that a matmul may declare, of the 16 MiB that a v5e gives a kernel.
_INSIDE = (1,)  # the axis of a split piece that runs inside its blocks

# Maps grid indices to the matrix, and to the tile's row and column.
IndexMap = Callable[..., tuple[Index, ...]]
T = TypeVar("T")


class Tiles(NamedTuple):
    """How a stack of matrices is cut. Tiles may hang over the edges, and read anything there."""

    scheme: Scheme
    transposed: bool
    others: tuple[int, ...]  # the array's shape, without the blocked axis
    stack: int
    length: int  # along the blocks
    width: int
    tile_length: int
    tile_width: int

    @classmethod
    def of(cls, q: QuantizedArray, stacked: bool, widest: int = _WIDTH) -> "Tiles":
        """Unless `stacked`, rows that are blocked along the last axis form a single matrix."""
        others = tuple(np.delete(q.shape, q.axis).tolist())
        stack = math.prod(q.shape[:-2]) if stacked or q.axis == -2 else 1
        length, width = q.shape[q.axis], math.prod(others) // stack
        # The scales and zero points of a tile must fill entire vector registers, unless one tile
        # covers the matrix's length.
        blocks = max(map(_vector_rows, jax.tree.leaves((q.scales, q.zero_points))))
        usual = max(_LENGTH, int(q.scheme.block) * blocks)  # type: ignore[arg-type]
        down = _round_up(length, _PIECE) if length < 2 * usual else usual
        across = _round_up(min(widest * _LENGTH // down, width), _LANES)
        return cls(q.scheme, q.axis == -1, others, stack, length, width, down, across)

    @property
    def block(self) -> int:
        return int(self.scheme.block)  # type: ignore[arg-type]

    @property
    def counts(self) -> tuple[int, int]:
        return pl.cdiv(self.length, self.tile_length), pl.cdiv(self.width, self.tile_width)

    def ordered(self, down: T, across: T) -> tuple[T, T]:
        """A pair in the order of the stored array's axes."""
        return (across, down) if self.transposed else (down, across)

    def transpose(self, x: jax.Array) -> jax.Array:
        return x.mT if self.transposed else x

    def stacked(self, x: jax.Array) -> jax.Array:
        return x.reshape(self.stack, -1, x.shape[-1])

    def row(self, per_matrix: jax.Array) -> jax.Array:
        """A number for each matrix, repeated for each block in a row of pieces."""
        row = lax.broadcast_in_dim(per_matrix, self.others, range(per_matrix.ndim))
        # libtpu 0.0.23 crashes if the kernel broadcasts a tensor scale by itself.
        return row.reshape(self.stack, 1, self.width).repeat(_PIECE // self.block, 1)

    def spec(self, index: IndexMap, bits: int = 8) -> pl.BlockSpec:
        """A tile of values, or of codes that are packed at `bits` each."""
        shape = self.ordered(self.tile_length * bits // 8, self.tile_width)
        return pl.BlockSpec((None, *shape), lambda *i: (i[0], *self.ordered(*index(*i)[1:])))

    def scales_spec(self, index: IndexMap, scales: Shaped) -> pl.BlockSpec:
        rows = _round_up(self.tile_length // self.block, _vector_rows(scales))
        return pl.BlockSpec((None, rows, self.tile_width), index)

    def row_spec(self, index: IndexMap) -> pl.BlockSpec:
        shape = None, _PIECE // self.block, self.tile_width
        return pl.BlockSpec(shape, lambda *i: (i[0], 0, index(*i)[2]))

    def operands(self, q: QuantizedArray, index: IndexMap) -> tuple[Tree, Tree]:
        """The arrays from which `decode` reads, and their specs."""
        scaling = stored_scaling(q).map_blocks(lambda x: self.transpose(self.stacked(x)))
        scaling = scaling._replace(tensor_scale=jax.tree.map(self.row, q.tensor_scale))
        specs = scaling.map_blocks(functools.partial(self.scales_spec, index))
        specs = specs._replace(tensor_scale=self.row_spec(index) if q.scheme.tensor_scale else None)
        arrays = self.stacked(q.data), scaling
        return arrays, (self.spec(index, self.scheme.element.bits), specs)

    def pieces(self, size: int = _PIECE) -> Iterator["Piece"]:
        for row in range(0, self.tile_length, size):
            for column in range(0, self.tile_width, _LANES):
                yield Piece(row, size, slice(column, column + _LANES))

    def decode(
        self, make: Callable, refs: tuple[Ref, Scaling], piece: "Piece", dtype: DTypeLike
    ) -> jax.Array:
        """The values of a piece, through `decoder` or `quick_decoder`."""
        data, scaling = refs
        codes = self.transpose(as_int(data[self.ordered(*piece.at(8 // self.scheme.element.bits))]))
        if self.scheme.element.bits == 4:
            codes = as_int(pltpu.bitcast(codes | (codes << 12), jnp.int16))
        scaling = scaling.map_blocks(lambda ref: _widened(ref[piece.at(self.block)]))
        if scaling.tensor_scale is not None:
            scaling = scaling._replace(tensor_scale=scaling.tensor_scale[:, piece.columns])
        return _decode(codes, scaling, make, self.scheme, np.dtype(dtype))


class Piece(NamedTuple):
    """A part of a tile."""

    row: int
    rows: int
    columns: slice

    def at(self, per_row: int = 1) -> tuple[slice, slice]:
        """The piece's slices in a tile that has one row for each `per_row` elements."""
        return slice(self.row // per_row, (self.row + self.rows) // per_row), self.columns


def _round_up(size: int, unit: int) -> int:
    return pl.cdiv(size, unit) * unit


def _vector_rows(x: Shaped) -> int:
    return 32 // x.dtype.itemsize


def _tile_bytes(arrays: Tree, specs: Tree) -> int:
    """The bytes in one tile of each array, padded to full vector registers."""

    def size(x: jax.Array, spec: Any) -> int:
        _, rows, columns = spec.block_shape
        return _round_up(rows, _vector_rows(x)) * _round_up(columns, _LANES) * x.dtype.itemsize

    return sum(jax.tree.leaves(jax.tree.map(size, arrays, specs)))


def _widened(x: jax.Array) -> jax.Array:
    return x if x.dtype.itemsize == 4 else as_int(x)


def _places(x: jax.Array, axis: int, start: Index) -> jax.Array:
    return lax.broadcasted_iota(jnp.int32, x.shape, axis) + start


def _trimmed(x: jax.Array, axis: int, start: Index, end: int) -> jax.Array:
    """Zeroes what hangs over the edge."""
    return jnp.where(_places(x, axis, start) < end, x.astype(jnp.float32), 0).astype(x.dtype)


class _Compact(Schedule):
    def block_max(self, magnitude: jax.Array, axes: Axes, least: int) -> jax.Array:
        """Compacts the maxima through VMEM, as a reduction leaves each in its own register."""
        top = super().block_max(magnitude, axes, least)

        def through(scratch: Ref) -> jax.Array:
            scratch[...] = top
            return scratch[...]

        return pl.run_scoped(through, pltpu.VMEM(top.shape, top.dtype))


# Jitted, so that they are traced once for all pieces.
@functools.partial(jax.jit, static_argnames=("make", "scheme", "dtype"))
def _decode(
    codes: jax.Array, scaling: Scaling, make: Callable, scheme: Scheme, dtype: np.dtype
) -> jax.Array:
    split = codes.reshape(len(scaling.scales), -1, _LANES)
    return make(scaling, _INSIDE, scheme, dtype)(split).reshape(codes.shape)


@jax.jit
def _encode(x: jax.Array, random: jax.Array | None, request: Request) -> tuple:
    scheme = request.scheme
    split, random = jax.tree.map(lambda v: v.reshape(-1, scheme.block, _LANES), (x, random))
    codes, scaling = encode_blocks(
        split, _INSIDE, random, request.tensor_scale, request, _Compact()
    )
    codes = codes.reshape(x.shape)
    if scheme.element.bits == 4:
        pairs = pltpu.bitcast(codes.astype(jnp.int16), jnp.int32)
        codes = pairs | (pairs >> 12)
    return codes, jax.tree.leaves((scaling.scales, scaling.zero_points))


def _in_order(*step: Index) -> tuple[Index, ...]:
    return step


def _call(kernel: Callable, outputs: Tree, grid: tuple, **options: Any) -> Callable:
    # Only a product has a fourth axis in its grid, along which it sums.
    steps: Any = ("parallel", "parallel", "parallel", "arbitrary")[: len(grid)]
    settings = pltpu.CompilerParams(dimension_semantics=steps)
    return pl.pallas_call(kernel, outputs, grid=grid, compiler_params=settings, **options)


def dequantize(q: QuantizedArray, dtype: np.dtype, **launch: Any) -> jax.Array:
    tiles = Tiles.of(q, stacked=False)
    arrays, specs = tiles.operands(q, _in_order)

    def kernel(refs: tuple[Ref, Scaling], out: Ref) -> None:
        for piece in tiles.pieces():
            values = tiles.decode(decoder, refs, piece, dtype)
            out[tiles.ordered(*piece.at())] = tiles.transpose(values)

    return _call(
        kernel,
        kernel_output((tiles.stack, *tiles.ordered(tiles.length, tiles.width)), dtype, q.data),
        (tiles.stack, *tiles.counts),
        in_specs=[specs],
        out_specs=tiles.spec(_in_order),
        **launch,
    )(arrays).reshape(q.shape)


def quantize(x: jax.Array, request: Request, **launch: Any) -> QuantizedArray:
    scheme, axis = request.scheme, request.axis
    like = abstract(x.shape, scheme, axis, x.dtype)
    tiles, bits = Tiles.of(like, stacked=False), scheme.element.bits

    def kernel(values: Ref, rows: Request, data: Ref, *per_block: Ref) -> None:
        matrix, down, across = map(pl.program_id, range(3))
        for piece in tiles.pieces():
            own = jax.tree.map(lambda ref, at=piece.columns: ref[:, at], rows)
            part, random = tiles.transpose(values[tiles.ordered(*piece.at())]), None
            top = down * tiles.tile_length + piece.row
            if tiles.length % tiles.block:
                part = _trimmed(part, 0, top, tiles.length)
            if own.noise is not None:
                left = across * tiles.tile_width + piece.columns.start
                row, column = tiles.ordered(_places(part, 0, top), _places(part, 1, left))
                index = (matrix * x.shape[-2] + row) * x.shape[-1] + column
                random = keyed_hash(as_uint(index), *(word[:1] for word in own.noise))
            codes, scaling = _encode(part, random, own)
            data[tiles.ordered(*piece.at(8 // bits))] = tiles.transpose(codes).astype(jnp.uint8)
            for ref, leaf in zip(per_block, scaling, strict=True):
                ref[piece.at(tiles.block)] = leaf

    rows = jax.tree.map(tiles.row, request)
    per_block = jax.tree.leaves((like.scales, like.zero_points))
    packed = tiles.stack, *tiles.ordered(like.data.shape[axis], tiles.width)
    compact = tiles.stack, like.scales.shape[axis], tiles.width
    outputs = [kernel_output(packed, np.uint8, x)]
    outputs += [kernel_output(compact, v.dtype, x) for v in per_block]
    in_specs = [tiles.spec(_in_order), jax.tree.map(lambda _: tiles.row_spec(_in_order), rows)]
    out_specs = [tiles.spec(_in_order, bits), *(tiles.scales_spec(_in_order, v) for v in per_block)]
    grid = tiles.stack, *tiles.counts
    call = _call(kernel, outputs, grid, in_specs=in_specs, out_specs=out_specs, **launch)
    data, *results = call(tiles.stacked(x), rows)
    scales, points, *_ = *(tiles.transpose(v).reshape(like.scales.shape) for v in results), None
    scaling = Scaling(scales, request.tensor_scale, points)
    return with_leaves(like, data.reshape(like.data.shape), scaling)


def product(
    x: jax.Array, q: QuantizedArray, along_blocks: bool, dtype: np.dtype, **launch: Any
) -> jax.Array:
    """Multiplies two stacks of matrices in bfloat16, contracting along or across `q`'s blocks."""
    rows = x.shape[1]
    tiles = Tiles.of(q, stacked=True, widest=2 * _WIDTH)
    contracting, kept = (0, 1) if along_blocks else (1, 0)  # the axes of a decoded tile
    sizes, tile = (tiles.length, tiles.width), (tiles.tile_length, tiles.tile_width)

    def index(matrix: Index, _: Index, column: Index, step: Index) -> tuple[Index, Index, Index]:
        return (matrix, step, column) if along_blocks else (matrix, column, step)

    arrays, specs = tiles.operands(q, index)
    # Operands and the result have two buffers each. The total and the partial sum are float32.
    weight_bytes = 2 * _tile_bytes(arrays, specs) + 2 * math.prod(tile)
    row_bytes = 2 * tile[contracting] * x.dtype.itemsize + 2 * tile[kept] * (dtype.itemsize + 4)
    most = _ROWS * _LENGTH * 2 // (max(tile) * max(x.dtype.itemsize, dtype.itemsize))
    most = min(most, (_VMEM - 1 - weight_bytes) // row_bytes) // 16 * 16
    tile_rows = rows if rows <= most else _round_up(pl.cdiv(rows, pl.cdiv(rows, most)), 16)
    steps = tiles.counts[contracting]

    def kernel(inputs: Ref, refs: tuple[Ref, Scaling], out: Ref, total: Ref, weights: Ref) -> None:
        step = pl.program_id(3)
        for piece in tiles.pieces():
            weights[piece.at()] = tiles.decode(quick_decoder, refs, piece, jnp.bfloat16)
        a, w = inputs[...].astype(jnp.bfloat16), weights[...]
        if sizes[contracting] % tile[contracting]:
            a = _trimmed(a, 1, step * tile[contracting], sizes[contracting])
            w = _trimmed(w, contracting, step * tile[contracting], sizes[contracting])
        part = lax.dot_general(a, w, (((1,), (contracting,)), ((), ())), "default", jnp.float32)
        if steps > 1:
            total[...] = part = part + jnp.where(step > 0, total[...], 0)
        out[...] = part.astype(dtype)

    rows_spec = pl.BlockSpec((None, tile_rows, tile[contracting]), lambda m, i, j, k: (m, i, k))
    scratch = [pltpu.VMEM((tile_rows, tile[kept]), jnp.float32), pltpu.VMEM(tile, jnp.bfloat16)]
    return _call(
        kernel,
        kernel_output((tiles.stack, rows, sizes[kept]), dtype, x),
        (tiles.stack, pl.cdiv(rows, tile_rows), tiles.counts[kept], steps),
        in_specs=[rows_spec, specs],
        out_specs=pl.BlockSpec((None, tile_rows, tile[kept]), lambda m, i, j, k: (m, i, j)),
        scratch_shapes=scratch,
        **launch,
    )(x, arrays)
