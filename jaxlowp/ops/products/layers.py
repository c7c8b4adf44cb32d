"""The entry to quantized training, for both `quantization_aware` and `quantized_dot_general`."""

import functools

import jax
from jax import lax

from jaxlowp._jax.compat import manual_axes, vary
from jaxlowp._types import Key
from jaxlowp.ops.meshes import result_type, with_out_types
from jaxlowp.ops.products.backward import as_matrices, matrix_axes, with_quantized_backward
from jaxlowp.ops.products.forward import Layer, fold_in_checksums, forward_product, quantize_operand
from jaxlowp.ops.products.shards import Shard
from jaxlowp.quant.array import QuantizedArray
from jaxlowp.quant.recipe import Role


def layer_product(
    x: jax.Array,
    w: jax.Array | None,
    packed: QuantizedArray | None,
    key: Key | None,
    layer: Layer,
    shard: Shard | None = None,
) -> jax.Array:
    """`x` times the weight under the layer's recipe.

    `packed` is `w`, already quantized, and `shard` is what it was gathered from.
    """
    if layer.recipe.gradients and w is not None:
        varying = manual_axes(x) | manual_axes(w)
        x, w = vary(x, varying), vary(w, varying)
        types = jax.typeof(x), jax.typeof(w)
        return with_quantized_backward(layer, types, x, w, packed, key, shard)
    return forward_product(x, w, packed, key, layer)


@functools.partial(jax.jit, static_argnames="layer")
def float_layer_product(x: jax.Array, w: jax.Array, key: Key | None, layer: Layer) -> jax.Array:
    """Quantizes the weight along its flattened contracting axes, then calls `layer_product`."""
    axes, operand = matrix_axes(layer.axes), layer.recipe.weights

    def run(x: jax.Array, w: jax.Array, key: Key | None) -> jax.Array:
        x, w, packed = as_matrices(x, layer.axes, 0), as_matrices(w, layer.axes, 1), None
        if operand is not None:
            own = jax.random.fold_in(fold_in_checksums(key), 1)
            packed = quantize_operand(w, operand, axes.contracting[1][0], own, Role("weights"))
        settings = axes.numbers, None, layer.like.dtype
        like = result_type(lambda a, b: lax.dot_general(a, b, *settings), x, w)
        y = layer_product(x, w, packed, key, layer._replace(axes=axes, like=like))
        return y.reshape(layer.like.shape)

    return with_out_types(run, layer.like)(x, w, key)
