"""Pallas kernels for GPUs, for work that XLA would do in two passes through memory."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

from jaxlowp._jax.compat import kernel_output
from jaxlowp._types import Index, Ref, Tree
from jaxlowp.codec.number import as_int, as_uint
from jaxlowp.codec.stochastic import keyed_hash
from jaxlowp.quant.array import QuantizedArray, abstract, stored_scaling
from jaxlowp.quant.elements import quick_decoder
from jaxlowp.quant.leaves import Scaling
from jaxlowp.quant.request import Request, encode_blocks
from jaxlowp.quant.schedule import Schedule

_LENGTH, _WIDTH = 256, 64  # The size of a tile of the weight, along its blocks and across them.
_PROGRAMS = 512  # This many programs keep the device busy.
_WARPS, _STAGES = 4, 3
# How many values one program quantizes, and with how many warps.
_VALUES, _QUANTIZE_WARPS = 4096, 4


def product(
    x: jax.Array, q: QuantizedArray, dtype: np.dtype, schedule: Schedule, interpret: bool
) -> jax.Array:
    """Multiplies two stacks of matrices, contracting along the blocks of `q`."""
    (stack, rows, length), scheme, transposed = x.shape, q.scheme, q.axis == -2
    width = q.shape[-1 if transposed else -2]
    block, per_byte = scheme.block, 8 // scheme.element.bits
    assert isinstance(block, int)
    tile_rows = max(pl.next_power_of_2(rows), 16)
    # Wide operands take shorter tiles, so that all stages fit in shared memory.
    tile_length = max(_LENGTH * 32 // max(tile_rows * x.dtype.itemsize, 32), 128)
    columns, tiles = pl.cdiv(width, _WIDTH), pl.cdiv(length, tile_length)
    # The sum is split among programs, while their partial results stay small beside the weight.
    parts = max(min(_PROGRAMS // (stack * columns), length // (64 * tile_rows)), 1)
    steps = pl.cdiv(tiles, parts)
    span = steps * tile_length

    def load(ref: Ref, at: tuple, per: int, first: Index, end: int, transpose: bool) -> jax.Array:
        """Loads a tile with the contracting axis last, and zeros past the edges.

        Each entry of `ref` covers `per` elements.
        """
        (part, step), size, others = at, tile_length // per, ref.shape[transpose]
        start = part * (span // per) + step * size
        mask = None
        if parts * span != length:
            mask = _inside(start, size, pl.cdiv(length, per), not transpose)
        if end % others:
            beside = _inside(first, others, end, transpose)
            mask = beside if mask is None else mask & beside
        along = pl.ds(step * size, size)
        view = ref.at[along, :] if transpose else ref.at[:, along]
        tile = view[...] if mask is None else triton.load(view, mask=mask, other=0)
        return tile.T if transpose else tile

    def kernel(inputs: Ref, data: Ref, scaling: Scaling, out: Ref) -> None:
        left, part = pl.program_id(0) * _WIDTH, pl.program_id(1)
        refs = scaling._replace(tensor_scale=jax.tree.map(lambda r: r[...], scaling.tensor_scale))

        def add(step: Index, total: jax.Array) -> jax.Array:
            codes = as_int(load(data, (part, step), per_byte, left, width, transposed))
            if per_byte == 2:
                codes = jnp.concatenate([codes[..., None], (codes >> 4)[..., None]], -1)
            own = refs.map_blocks(
                lambda ref: load(ref, (part, step), block, left, width, transposed)
            )
            decode = quick_decoder(own, (2,), scheme, q.dtype, schedule, x.dtype)
            w = decode(codes.reshape(_WIDTH, -1, block)).reshape(_WIDTH, -1)
            a = load(inputs, (part, step), 1, 0, rows, False)
            return total + lax.dot_general(a, w, (((1,), (1,)), ((), ())), "default", jnp.float32)

        total = lax.fori_loop(0, steps, add, jnp.zeros((tile_rows, _WIDTH), jnp.float32))
        mask = _inside(0, tile_rows, rows, 0) & _inside(left, _WIDTH, width, 1)
        triton.store(out, total.astype(out.dtype), mask=mask)

    def strip(per: int) -> pl.BlockSpec:
        if transposed:
            return pl.BlockSpec((None, span // per, _WIDTH), lambda j, k, m: (m, k, j))
        return pl.BlockSpec((None, _WIDTH, span // per), lambda j, k, m: (m, j, k))

    def stacked(leaf: jax.Array) -> jax.Array:
        return leaf.reshape(stack, *leaf.shape[-2:])

    data, scaling = stacked(q.data), stored_scaling(q).map_blocks(stacked)
    scaling = scaling._replace(tensor_scale=jax.tree.map(jnp.ravel, q.tensor_scale))
    specs = jax.tree.map(
        lambda leaf: strip(block) if leaf.ndim > 1 else pl.BlockSpec((1,), lambda j, k, m: (m,)),
        scaling,
    )
    rows_spec = pl.BlockSpec((None, tile_rows, span), lambda j, k, m: (m, 0, k))
    sums = pl.pallas_call(
        kernel,
        kernel_output((parts, stack, rows, width), dtype if parts == 1 else np.float32, x),
        grid=(columns, parts, stack),
        in_specs=[rows_spec, strip(per_byte), specs],
        out_specs=pl.BlockSpec((None, None, tile_rows, _WIDTH), lambda j, k, m: (k, m, 0, j)),
        compiler_params=triton.CompilerParams(num_warps=_WARPS, num_stages=_STAGES),
        interpret=interpret,
        name="jaxlowp_product",
    )(x, data, scaling)
    return sums.sum(0).astype(dtype)


def quantize(x: jax.Array, request: Request, schedule: Schedule, interpret: bool) -> QuantizedArray:
    """Quantizes an array whose blocks are all full, in a scheme without a tensor scale."""
    scheme, bits = request.scheme, request.scheme.element.bits
    like, block = abstract(x.shape, scheme, request.axis, x.dtype), int(scheme.block)  # type: ignore[arg-type]
    # As (blocks, block, beside), any array keeps the order of its bytes.
    beside = math.prod(x.shape[x.ndim + request.axis + 1 :])
    count, across = x.size // (block * beside), min(pl.next_power_of_2(beside), _VALUES // block)
    down = _VALUES // (block * across)

    def kernel(values: Ref, seed: Tree, data: Ref, *per_block: Ref) -> None:
        first, left = pl.program_id(0) // columns * down, pl.program_id(0) % columns * across
        inside = _inside(first, down, count, 0) & _inside(left, across, beside, 1)
        mask = None if count % down == beside % across == 0 else inside[:, None]
        tile = values[...] if mask is None else triton.load(values, mask=mask, other=0)
        random = None
        if seed is not None:
            row, position, column = (lax.broadcasted_iota("int32", tile.shape, a) for a in range(3))
            index = ((first + row) * block + position) * beside + left + column
            random = keyed_hash(as_uint(index), *(word[...] for word in seed))
        codes, scaling = encode_blocks(tile, (1,), random, None, request, schedule)
        if bits == 4:
            codes <<= 4 * (lax.broadcasted_iota(jnp.int32, codes.shape, 1) & 1)
            codes = codes.reshape(down, -1, 2, across).sum(2)
        triton.store(data, codes.astype(jnp.uint8), mask=mask)
        for ref, leaf in zip(per_block, jax.tree.leaves(scaling), strict=True):
            triton.store(ref, leaf[:, None], mask=mask)

    def spec(size: int) -> pl.BlockSpec:
        return pl.BlockSpec((down, size, across), lambda i: (i // columns, 0, i % columns))

    columns, seed = pl.cdiv(beside, across), jax.tree.map(jnp.ravel, request.noise)
    leaves, structure = jax.tree.flatten(like)
    sizes = [leaf.size // (count * beside) for leaf in leaves]
    results = pl.pallas_call(
        kernel,
        [kernel_output((count, n, beside), v.dtype, x) for n, v in zip(sizes, leaves, strict=True)],
        grid=(pl.cdiv(count, down) * columns,),
        in_specs=[spec(block), jax.tree.map(lambda _: pl.BlockSpec(), seed)],
        out_specs=list(map(spec, sizes)),
        compiler_params=triton.CompilerParams(num_warps=_QUANTIZE_WARPS),
        interpret=interpret,
        name="jaxlowp_quantize",
    )(x.reshape(count, block, beside), seed)
    return jax.tree.unflatten(structure, map(jnp.reshape, results, (v.shape for v in leaves)))


def _inside(start: Index, size: int, end: int, axis: int) -> jax.Array:
    """Which rows or columns of a tile lie in the array."""
    shape = (1, size) if axis else (size, 1)
    return start + lax.broadcasted_iota(jnp.int32, shape, int(axis)) < end
