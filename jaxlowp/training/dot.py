"""A `dot_general` whose forward and backward products all read quantized operands."""

import dataclasses
from collections.abc import Callable
from types import EllipsisType
from typing import Any

import jax
from jax import lax

from jaxlowp._types import DimensionNumbers, DTypeLike, Key, Precision
from jaxlowp.codec.stochastic import check_key
from jaxlowp.ops.meshes import result_type
from jaxlowp.ops.products.forward import Layer
from jaxlowp.ops.products.layers import float_layer_product
from jaxlowp.quant.contraction import Contraction
from jaxlowp.quant.recipe import OperandLike, Recipe, get_recipe, is_random, warn_of_shared_scales


def quantized_dot_general(
    preset: Recipe | str | None = None,
    *,
    activations: OperandLike | EllipsisType = ...,
    weights: OperandLike | EllipsisType = ...,
    gradients: OperandLike | EllipsisType = ...,
    key: Key | None = None,
) -> Callable[..., jax.Array]:
    """Makes a `lax.dot_general(activations, weights, ...)` for a Flax layer's `dot_general=`.

    The forward product quantizes its operands in blocks along its contraction, and with
    `gradients`, so does each backward one. They multiply as in `dot_general`: `int8` and `fp8`
    operands use the device's 8-bit products, and others are decoded. NaN or infinity spoils its
    block, so a loss scaler sees it. With `gradients`, a second derivative is an error.

    Args:
        preset: A `Recipe`, or `"int8"`, `"fp8"`, `"fp8_tensor"`, `"fp8_block"`, `"mxfp8"`,
            `"nvfp4"` or `"nvfp4_full"`.
        activations: A scheme, `(scheme, rounding)`, or None for no quantization. Replaces the
            preset's.
        weights: The same for the right operand.
        gradients: The same for the gradient of the output.
        key: Seeds stochastic rounding. Checksums of the operands are folded into it, so the bits
            change from step to step without a new key. The default is a fixed key.

    Examples:
        >>> dot = lp.quantized_dot_general("mxfp8", weights="mxfp4")
        >>> dot(jnp.ones((1, 2)), jnp.array([[6.2], [0.3]]), (((1,), (0,)), ((), ())))
        Array([[6.5]], dtype=float32)
    """
    given = {"activations": activations, "weights": weights, "gradients": gradients}
    if preset is None and all(spec is ... for spec in given.values()):
        raise ValueError("Give a preset, or a scheme for activations, weights or gradients.")
    changes: dict[str, Any] = {name: spec for name, spec in given.items() if spec is not ...}
    recipe = dataclasses.replace(Recipe() if preset is None else get_recipe(preset), **changes)
    if key is not None:
        check_key(key)
        if not is_random(recipe):
            raise ValueError("key is only used by stochastic rounding, which nothing here has.")
    if not isinstance(preset, str) or "activations" in changes:
        warn_of_shared_scales(recipe)

    def quantized_dot(
        lhs: jax.Array,
        rhs: jax.Array,
        dimension_numbers: DimensionNumbers,
        precision: Precision = None,
        preferred_element_type: DTypeLike | None = None,
        **options: Any,
    ) -> jax.Array:
        axes = Contraction.of(dimension_numbers, lhs, rhs)
        settings = axes.numbers, precision, preferred_element_type
        like = result_type(lambda a, b: lax.dot_general(a, b, *settings, **options), lhs, rhs)
        precision = tuple(precision) if isinstance(precision, list) else precision
        return float_layer_product(lhs, rhs, key, Layer(recipe, axes, precision, like))

    return quantized_dot
