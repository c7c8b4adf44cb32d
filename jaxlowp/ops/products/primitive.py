"""The product as a JAX primitive, with its gradient, its vmap and its lowering."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.export import is_symbolic_dim
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, batching
from jax.tree_util import PyTreeDef

from jaxlowp._jax.jaxprs import Operation, operand_types
from jaxlowp._jax.lowering import is_transposed
from jaxlowp._jax.propagation import sharded_by_use, sharded_like
from jaxlowp._types import ArrayType, Leaf
from jaxlowp.backends.xla import Xla, operand_dtype
from jaxlowp.ops.meshes import is_explicit, result_type, transposed_sharding, with_out_types
from jaxlowp.ops.primitives import (
    Implementation,
    backend_primitive,
    bind_with_backend,
    without_gradient,
)
from jaxlowp.quant.array import AnyArray, QuantizedArray, is_quantized
from jaxlowp.quant.contraction import ProductConfig, inverse, swapped_precision


class ProductInputs(NamedTuple):
    """A product's two operands, and the floats that the quantized ones were rounded from.

    Nothing reads those floats. Derivatives of every order pass straight through to them, and a
    quantized operand without them is frozen.
    """

    x: AnyArray
    q: QuantizedArray
    x_floats: jax.Array | None = None
    q_floats: jax.Array | None = None


def bind_product(
    operands: ProductInputs, config: ProductConfig, sharding: jax.NamedSharding | None = None
) -> jax.Array:
    """Binds the primitive for `x` times `q`. `sharding` is the result's, on an Explicit mesh."""
    if not is_quantized(operands.x):
        operands = operands._replace(x=operands.x.astype(operand_dtype(operands.x, operands.q)))
    structure, weight_first = jax.tree.structure(operands), _is_weight_first(operands)

    def impl(backend: Xla, operands: ProductInputs) -> jax.Array:
        run = functools.partial(_run_on_backend, backend)
        return _with_weight_last(run, operands, config, sharding)

    params = {"structure": structure, "config": config, "sharding": sharding}
    return bind_with_backend(product_p, impl, operands, weight_first=weight_first, **params)


def bind_swapped(
    operands: ProductInputs,
    config: ProductConfig,
    sharding: jax.NamedSharding | None,
    run: Callable[..., jax.Array] = bind_product,
) -> jax.Array:
    """Computes `q` times `x` by swapping them, since backends take the weight on the right."""
    axes, order = config.axes.swapped()
    swapped = ProductConfig(axes, swapped_precision(config.precision), config.dtype)
    return run(operands, swapped, transposed_sharding(sharding, inverse(order))).transpose(order)


def _is_weight_first(operands: ProductInputs) -> bool:
    """Of two quantized operands, backends keep the larger one packed."""
    x, q, *_ = operands
    return is_quantized(x) and not any(is_symbolic_dim(v.size) for v in (x, q)) and x.size > q.size


def _with_weight_last(
    run: Callable[..., jax.Array],
    operands: ProductInputs,
    config: ProductConfig,
    sharding: jax.NamedSharding | None,
) -> jax.Array:
    if not _is_weight_first(operands):
        return run(operands, config, sharding)
    assert is_quantized(operands.x)
    return bind_swapped(ProductInputs(operands.q, operands.x), config, sharding, run)


def _run_on_backend(
    backend: Xla, operands: ProductInputs, config: ProductConfig, sharding: jax.NamedSharding | None
) -> jax.Array:
    def reference(*operands: AnyArray, sharding: jax.NamedSharding | None = None) -> jax.Array:
        decode, dtype = Xla().dequantize_for_product, config.dtype
        a, b = (decode(v, dtype) if is_quantized(v) else v.astype(dtype) for v in operands)
        return lax.dot_general(a, b, config.axes.numbers, out_sharding=sharding)

    def multiply(*pair: Any) -> jax.Array:
        if (side := _side_to_gather(pair, config)) is None:
            return backend.product(pair[0], pair[1], config)
        # Reshard the packed operand. XLA would otherwise decode each shard and gather the floats.
        x, q = (sharded_by_use(v) if i == side else v for i, v in enumerate(pair))
        return sharded_like(backend.product(x, q, config), reference, *pair)

    x, q = operands.x, operands.q
    typed = functools.partial(reference, sharding=sharding)
    return with_out_types(multiply, result_type(typed, x, q) if is_explicit(x, q) else None)(x, q)


def _side_to_gather(pair: Sequence[AnyArray], config: ProductConfig) -> int | None:
    """Which quantized operand to gather, or None if moving floats is cheaper.

    It must take fewer bytes than both the other operand and the result do as floats.
    """
    if any(is_symbolic_dim(v.size) for v in pair):
        return None
    side, axes = int(not is_quantized(pair[0]) or pair[1].size <= pair[0].size), config.axes
    sent, other = pair[side], pair[1 - side]
    kept = [other.shape[a] for a in axes.batch[1 - side] + axes.free(1 - side)]
    result_size = math.prod(kept + [sent.shape[a] for a in axes.free(side)])
    return side if sent.nbytes < min(other.size, result_size) * config.dtype.itemsize else None


def _fold_transpose(
    *values: Any, impl: Implementation, structure: PyTreeDef, config: ProductConfig, **params: Any
) -> Implementation:
    """Folds a transpose of the weight into the dimension numbers, as XLA does for its own dots.

    XLA cannot see into a kernel or a loop, so for `x @ q.T` it would move all the weight's bytes.
    """
    given = structure.unflatten(values)
    if not is_transposed((given.x if params["weight_first"] else given.q).data):
        return impl

    def flipped(
        backend: Xla, operands: ProductInputs, config: ProductConfig, sharding: Any
    ) -> jax.Array:
        axes, order = config.axes.transposed()
        sharding = transposed_sharding(sharding, inverse(order))
        operands, config = ProductInputs(operands.x, operands.q.mT), config._replace(axes=axes)
        return _run_on_backend(backend, operands, config, sharding).transpose(order)

    def folded(backend: Xla, *leaves: jax.Array) -> jax.Array:
        run = functools.partial(flipped, backend)
        return _with_weight_last(run, structure.unflatten(leaves), config, params["sharding"])

    return folded


def product_tangent(
    leaves: Sequence[jax.Array],
    tangents: Sequence[jax.Array | None],
    *,
    structure: PyTreeDef,
    config: ProductConfig,
    sharding: jax.NamedSharding | None,
    **_: Any,
) -> jax.Array | None:
    """Applies the product rule for derivatives. A tangent of None stands for zero."""
    (x, q, x_floats, q_floats), given = structure.unflatten(leaves), structure.unflatten(tangents)
    dx, dq, terms = given.x_floats if is_quantized(x) else given.x, given.q_floats, []
    if dx is not None:
        terms.append(bind_product(ProductInputs(dx, q, None, q_floats), config, sharding))
    if dq is not None and is_quantized(x):
        terms.append(bind_swapped(ProductInputs(dq, x, None, x_floats), config, sharding))
    elif dq is not None:
        settings = config.axes.numbers, config.precision, config.dtype
        terms.append(lax.dot_general(x, dq, *settings, out_sharding=sharding))
    return functools.reduce(lax.add, terms) if terms else None


def _jvp(
    leaves: Sequence[jax.Array], tangents: Sequence[Any], **params: Any
) -> tuple[Sequence[jax.Array], list]:
    outputs = product_p.bind(*leaves, **params)
    nonzero = [None if isinstance(t, ad.Zero) else t for t in tangents]
    tangent = product_tangent(leaves, nonzero, **params)
    return without_gradient(outputs) if tangent is None else (outputs, [tangent])


def _transpose(
    gradients: Sequence[Any], *leaves: Leaf, structure: PyTreeDef, config: ProductConfig, **_: Any
) -> list[jax.Array | None]:
    """The transpose rule: another matmul with the same weight, so it also sums in float32."""
    operands, (axes, order) = structure.unflatten(leaves), config.axes.left_gradient()
    like = operands.x.aval
    explicit = like.sharding.mesh.explicit_axes
    sharding = transposed_sharding(like.sharding, inverse(order)) if explicit else None
    operands = operands._replace(x=ad.instantiate_zeros(gradients[0]))
    back = bind_product(operands, ProductConfig(axes, config.precision, like.dtype), sharding)
    return [back.transpose(order), *[None] * (len(leaves) - 1)]


def _batch(
    leaves: Sequence[jax.Array],
    axes: Sequence[int | None],
    *,
    structure: PyTreeDef,
    config: ProductConfig,
    **params: Any,
) -> tuple[list[jax.Array], list[int]]:
    """The vmap rule. The batch becomes an axis of the matmul, which decodes the weight once."""
    sample, axis = next((x, a) for x, a in zip(leaves, axes, strict=True) if a is not None)
    counts = [child.num_leaves for child in structure.children()]
    sides = [position % 2 for position, count in enumerate(counts) for _ in range(count)]
    batched = {side for own, side in zip(axes, sides, strict=True) if own is not None}

    def to_front(leaf: jax.Array, own: int | None, side: int) -> jax.Array:
        if own is not None:
            return jnp.moveaxis(leaf, own, 0)
        return lax.broadcast(leaf, (sample.shape[axis],)) if side in batched else leaf

    operands = structure.unflatten(list(map(to_front, leaves, axes, sides)))
    wider, position = config.axes.mapped(0 in batched, 1 in batched)
    if (sharding := params["sharding"]) is not None:
        spec = [*sharding.spec, *[None] * (position - len(sharding.spec))]
        spec.insert(position, jax.typeof(sample).sharding.spec[axis])
        sharding = sharding.update(spec=jax.P(*spec))
    return [bind_product(operands, config._replace(axes=wider), sharding)], [position]


def contraction_size(eqn: JaxprEqn) -> int:
    """The most products in one sum of a matmul or convolution."""
    params, types = eqn.params, operand_types(eqn)
    match eqn.primitive.name:
        case "dot_general":
            right, axes = types[1], params["dimension_numbers"][0][1]
        case "ragged_dot_general":
            numbers = params["ragged_dot_dimension_numbers"].dot_dimension_numbers
            right, axes = types[1], numbers[0][1]
        case "conv_general_dilated":
            right, axes = types[1], params["dimension_numbers"].rhs_spec[1:]
        case _:
            right = params["structure"].unflatten(types).q
            axes = params["config"].axes.contracting[1]
    return math.prod(right.shape[axis] for axis in axes)


def seeing_our_matmuls(policy: Callable) -> Callable:
    """A remat policy that is asked about the plain matmul for which each of ours stands."""

    def saves(primitive: Primitive, *types: ArrayType, **params: Any) -> Any:
        if primitive is product_p:
            axes, precision, dtype = params["config"]
            x, q, *_ = params["structure"].unflatten(types)
            types = tuple(
                jax.tree.leaves(v)[0].update(shape=v.shape, dtype=v.dtype) for v in (x, q)
            )
            plain = {"precision": precision, "preferred_element_type": dtype, "out_sharding": None}
            return policy(lax.dot_general_p, *types, dimension_numbers=axes.numbers, **plain)
        if isinstance(operation := params.get("purpose"), Operation):
            eqn = operation.eqn
            return policy(eqn.primitive, *operand_types(eqn), **eqn.params)
        return policy(primitive, *types, **params)

    return saves


product_p = backend_primitive("jaxlowp_product", _fold_transpose)
ad.primitive_jvps[product_p] = _jvp
ad.primitive_transposes[product_p] = _transpose
batching.primitive_batchers[product_p] = _batch
