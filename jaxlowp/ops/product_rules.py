"""The product as a JAX primitive, with its gradient, its vmap and its lowering."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad, batching
from jax.tree_util import PyTreeDef

from jaxlowp._types import Leaf
from jaxlowp.backends.xla import Xla, operand_dtype
from jaxlowp.ops.meshes import is_explicit, on_auto_axes, reordered, result_type
from jaxlowp.ops.primitives import Form, bind, operation, without_gradient
from jaxlowp.quant.array import AnyArray, QuantizedArray, is_quantized
from jaxlowp.quant.contraction import Product, inverse


def bind_product(
    x: AnyArray, q: QuantizedArray, product: Product, sharding: jax.NamedSharding | None = None
) -> jax.Array:
    """`x` times `q`, as the backend does it. `sharding` is the result's, on an Explicit mesh."""
    x = x if is_quantized(x) else x.astype(operand_dtype(x, q))
    form = functools.partial(_multiply, product=product, sharding=sharding)
    operands = jax.tree.structure((x, q))
    return bind(PRODUCT, form, x, q, operands=operands, product=product, sharding=sharding)


def _multiply(
    backend: Xla,
    x: AnyArray,
    q: QuantizedArray,
    product: Product,
    sharding: jax.NamedSharding | None,
) -> jax.Array:
    def plain(*operands: AnyArray) -> jax.Array:
        a, b = (
            Xla().weights(v, product.dtype) if is_quantized(v) else v.astype(product.dtype)
            for v in operands
        )
        return lax.dot_general(a, b, product.axes.numbers, out_sharding=sharding)

    like = result_type(plain, x, q) if is_explicit(x, q) else None
    return on_auto_axes(functools.partial(backend.product, product=product), like)(x, q)


def _fold_transpose(
    *values: Any, form: Form, operands: PyTreeDef, product: Product, **params: Any
) -> Form:
    """Folds a transposed weight into the axes, as XLA does for its own products.

    XLA cannot see into a kernel or a loop, so for `x @ q.T` it would move all the weight's bytes.
    """
    if not _is_transposed(operands.unflatten(values)[1].data):
        return form

    def folded(backend: Xla, *leaves: jax.Array) -> jax.Array:
        x, q = operands.unflatten(leaves)
        axes, order = product.axes.transposed()
        sharding = reordered(params["sharding"], inverse(order))
        return _multiply(backend, x, q.mT, product._replace(axes=axes), sharding).transpose(order)

    return folded


def _is_transposed(value: Any) -> bool:
    """Whether a lowered array comes from swapping the last two axes of another."""
    source: Any = getattr(value.owner, "operation", None)  # an argument has none
    if source is None or source.name != "stablehlo.transpose":
        return False
    *leading, row, column = source.attributes["permutation"]
    return [*leading, column, row] == list(range(len(leading) + 2))


def _jvp(
    leaves: Sequence[jax.Array], tangents: Sequence[Any], **params: Any
) -> tuple[Sequence[jax.Array], list]:
    outputs = PRODUCT.bind(*leaves, **params)
    if is_quantized(params["operands"].unflatten(leaves)[0]) or isinstance(tangents[0], ad.Zero):
        return without_gradient(outputs)
    return outputs, PRODUCT.bind(tangents[0], *leaves[1:], **params)


def _transpose(
    gradients: Sequence[Any], *leaves: Leaf, operands: PyTreeDef, product: Product, **_: Any
) -> list[jax.Array | None]:
    """The gradient is another product with the same weight, so it too sums in float32."""
    (x, q), (axes, order) = operands.unflatten(leaves), product.axes.left_gradient()
    explicit = x.aval.sharding.mesh.explicit_axes
    sharding = reordered(x.aval.sharding, inverse(order)) if explicit else None
    gradient = ad.instantiate_zeros(gradients[0])
    back = bind_product(gradient, q, Product(axes, product.precision, x.aval.dtype), sharding)
    return [back.transpose(order), *[None] * (len(leaves) - 1)]


def _map(
    leaves: Sequence[jax.Array],
    axes: Sequence[int | None],
    *,
    operands: PyTreeDef,
    product: Product,
    **params: Any,
) -> tuple[list[jax.Array], list[int]]:
    """A mapped axis is one more axis of the product, so a batch decodes its weight once."""
    sample, axis = next((x, a) for x, a in zip(leaves, axes, strict=True) if a is not None)
    count = operands.children()[0].num_leaves
    left, right = (any(a is not None for a in part) for part in (axes[:count], axes[count:]))

    def to_front(leaf: jax.Array, axis: int | None, mapped: bool) -> jax.Array:
        if axis is not None:
            return jnp.moveaxis(leaf, axis, 0)
        return lax.broadcast(leaf, (size,)) if mapped else leaf

    size, sides = sample.shape[axis], [left] * count + [right] * (len(leaves) - count)
    x, q = operands.unflatten(list(map(to_front, leaves, axes, sides)))
    wider, place = product.axes.mapped(left, right)
    if (sharding := params["sharding"]) is not None:
        spec = [*sharding.spec, *[None] * (place - len(sharding.spec))]
        spec.insert(place, jax.typeof(sample).sharding.spec[axis])
        sharding = sharding.update(spec=jax.P(*spec))
    return [bind_product(x, q, product._replace(axes=wider), sharding)], [place]


PRODUCT = operation("jaxlowp_product", _fold_transpose)
ad.primitive_jvps[PRODUCT] = _jvp
ad.primitive_transposes[PRODUCT] = _transpose
batching.primitive_batchers[PRODUCT] = _map
