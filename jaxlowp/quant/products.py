"""Matrix products that decode a quantized operand a tile at a time."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxlowp.codec.inputs import real_array
from jaxlowp.quant.array import decode_all, dequantize, is_quantized
from jaxlowp.quant.blocks import Blocks
from jaxlowp.quant.indexing import Window

# Values in a tile. A CPU's should stay in cache; an accelerator's must outweigh a loop step.
_CPU_TILE, _ACCELERATOR_TILE = 1 << 20, 1 << 24
_SMALL = 1 << 17


def matmul(x: Any, q: Any, *, precision: Any = None) -> jax.Array:
    """`x @ q`, with either operand quantized, never holding a large weight whole in floats.

    The result is `jnp.matmul` of the dequantized operands, up to the order of the sums, which
    are in float32 or wider. NaN and infinity spread as they do there. It is differentiable in the
    operand that is not quantized.

    Examples:
        >>> q = lp.quantize(jnp.ones((64, 3)), "mxfp4", axis=0)
        >>> lp.matmul(jnp.ones(64), q).tolist()
        [64.0, 64.0, 64.0]
    """
    if not (is_quantized(x) or is_quantized(q)):
        raise TypeError("matmul needs a QuantizedArray; for two plain arrays use jnp.matmul.")
    x, q = (v if is_quantized(v) else real_array(v, name) for v, name in ((x, "x"), (q, "q")))
    if not (x.ndim and q.ndim) or x.shape[-1] != q.shape[max(q.ndim - 2, 0)]:
        raise ValueError(f"Cannot multiply shapes {x.shape} and {q.shape}.")
    if is_quantized(x) and is_quantized(q):
        x, q = (dequantize(x), q) if x.size < q.size else (x, dequantize(q))
    if (original := getattr(q, "_transpose_of", None)) is not None:
        swapped = _matmul(original, x.mT if x.ndim > 1 else x, precision)
        return swapped.mT if x.ndim > 1 else swapped
    return _matmul(x, q, precision)


@functools.partial(jax.jit, static_argnums=2)
def _matmul(a: Any, b: Any, precision: Any) -> jax.Array:
    with jax.numpy_dtype_promotion("standard"):
        dtype = jnp.result_type(a.dtype, b.dtype)
        wide = jnp.promote_types(dtype, jnp.float32)

    def multiply(a: Any, b: Any, operands: Any) -> jax.Array:
        # The product would flush subnormals anyway.
        a, b = (
            decode_all(lax.stop_gradient(v), v.dtype, False) if is_quantized(v) else v
            for v in (a, b)
        )
        a, b = a.astype(operands), b.astype(operands)
        return jnp.matmul(a, b, precision=precision, preferred_element_type=wide)

    # Only plain products can be typed on an Explicit mesh.
    explicit = any(any(jax.typeof(leaf).sharding.spec) for leaf in jax.tree.leaves((a, b)))
    q = a if is_quantized(a) else b
    if q.ndim == 1 or q.size <= _SMALL or explicit or 0 in a.shape + b.shape:
        product = functools.partial(_on_platform, multiply, multiply)
    else:
        product = functools.partial(
            _on_platform,
            functools.partial(_tiled, multiply, min(_CPU_TILE, q.size // 16)),
            functools.partial(_tiled, multiply, _ACCELERATOR_TILE),
        )
    return product(a, b, wide, dtype).astype(dtype)


def _on_platform(cpu: Any, other: Any, a: Any, b: Any, wide: Any, narrow: Any) -> jax.Array:
    """A CPU has no fast 16-bit product, so it widens the operands."""
    return lax.platform_dependent(
        a, b, cpu=lambda a, b: cpu(a, b, wide), default=lambda a, b: other(a, b, narrow)
    )


def _tiled(multiply: Any, tile: int, a: Any, b: Any, operands: Any) -> jax.Array:
    on_left = is_quantized(a)
    q, x = (a, b) if on_left else (b, a)
    # Tiles of whole rows are contiguous. On the right they split the sum, and each adds to the
    # whole output, which only pays while that is small.
    contracts = not on_left and x.size // x.shape[-1] <= 32
    axis = -2 if on_left or contracts else -1
    length, unit = q.shape[axis], Blocks(q.shape, q.scheme, q.axis).unit(q.ndim + axis)
    stripes = 1 if length % unit else math.gcd(length // unit, jax.device_count())
    size = max(tile * length // (q.size * unit * stripes), 1) * unit
    count, rest = divmod(length // stripes, size)
    if count < 2:
        return multiply(a, b, operands)

    def product(window: Window) -> jax.Array:
        part = window.of_quantized(q, axis)
        if on_left:
            return multiply(part, x, operands)
        return multiply(window.of(x, -1) if contracts else x, part, operands)

    def step(out: jax.Array, start: Any, size: int) -> jax.Array:
        window = Window(stripes, start, size)
        if contracts:
            return out + product(window)
        return window.put(out, product(window), -2 if on_left and x.ndim > 1 else -1)

    # The backward pass decodes each tile again, instead of keeping them all.
    body = jax.checkpoint(lambda out, i: (step(out, i * size, size), None), prevent_cse=False)
    out = jnp.zeros_like(multiply(a, b, operands))  # only its type is used
    out, _ = lax.scan(body, out, jnp.arange(count))
    return step(out, count * size, rest) if rest else out
