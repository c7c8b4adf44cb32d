"""Optimizer state stored in a block scheme."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxlowp.codec.stochastic import check_key, hash_indices, seed_for
from jaxlowp.formats import least_positive
from jaxlowp.ops.choose import scheduled
from jaxlowp.ops.packing import pack_along
from jaxlowp.ops.quantize import quantize, quantize_as
from jaxlowp.quant.array import QuantizedArray, is_quantized
from jaxlowp.quant.blocks import Blocks, spans_matrix
from jaxlowp.quant.paths import is_float_array, leaves_with_paths
from jaxlowp.quant.request import Request
from jaxlowp.quant.scheme import Scheme, SchemeLike, default_rule, get_scheme
from jaxlowp.training.leaves import (
    as_transformation,
    at_least_float32,
    dtype_of,
    is_inexact,
    retype,
    typed_like,
    update_dtype,
)


class QuantizedState(NamedTuple):
    """The state of `quantize_state`: a step count for the random bits, and the inner state."""

    steps: jax.Array
    inner_state: Any


def quantize_state(
    inner: Any, scheme: SchemeLike, *, key: jax.Array | None = None
) -> optax.GradientTransformationExtraArgs:
    """Stores the parameter-shaped state of an optimizer in a block scheme.

    `inner` computes in float32, and its new state is rounded stochastically under scales that
    never clip, so that slow averages keep moving. In a block without negative values, as in a
    second moment, nothing rounds to zero. Elements with a range under 2**12, such as int8, hold
    signed square roots. A NaN or infinity spoils its block, so put this inside a loss scaler.

    Args:
        inner: Any optax transformation.
        scheme: Usually `"mxfp8"`.
        key: Seeds the rounding. The default is a fixed key.

    Examples:
        >>> state = lp.quantize_state(optax.adamw(1e-3), "mxfp8").init(jnp.ones((64, 64)))
        >>> state.inner_state[0].nu.bits_per_value
        8.25
    """
    inner, scheme = as_transformation(inner), get_scheme(scheme)
    if scheme.scale_rule not in ("rceil", default_rule(scheme.element, scheme.scale_format)):
        raise ValueError(f"quantize_state uses scale_rule 'rceil', not {scheme.scale_rule!r}.")
    if scheme.element.min >= 0 and not scheme.zero_point:
        raise ValueError(f"{scheme.element.name} without zero points cannot hold negative state.")
    storage = get_scheme(scheme, scale_rule="rceil")
    if key is not None:
        check_key(key)

    def store(state: Any, wanted: list[bool], steps: jax.Array) -> QuantizedState:
        step_key = jax.random.fold_in(jax.random.key(0) if key is None else key, steps)
        paths, leaves, structure = leaves_with_paths(state)
        for i in np.flatnonzero(wanted):
            leaves[i] = _store(leaves[i], jax.random.fold_in(step_key, i), storage, _kind(paths[i]))
        return QuantizedState(steps, structure.unflatten(leaves))

    def init(params: Any) -> QuantizedState:
        state = inner.init(retype(params, at_least_float32))
        shapes = {np.shape(p) for p in jax.tree.leaves(params)} - {()}
        leaves = jax.tree.leaves(state, is_leaf=is_quantized)
        if any(map(is_quantized, leaves)):
            raise ValueError("The state of inner is already quantized.")
        wanted = [is_float_array(x) and x.shape in shapes for x in leaves]
        return store(state, wanted, jnp.zeros((), jnp.uint32))

    def update(grads: Any, state: QuantizedState, params: Any = None, **extra: Any) -> Any:
        paths, stored, structure = leaves_with_paths(state.inner_state)
        pairs = zip(stored, map(_kind, paths), strict=True)
        old = structure.unflatten([_load(x, kind) if is_quantized(x) else x for x, kind in pairs])
        wide_grads, wide_params = retype((grads, params), at_least_float32)
        updates, new = inner.update(wide_grads, old, wide_params, **extra)
        if leaves_with_paths(updates)[2] == leaves_with_paths(grads)[2]:
            updates = jax.tree.map(_narrow, updates, grads)
        return updates, store(
            typed_like(new, old), list(map(is_quantized, stored)), state.steps + 1
        )

    return optax.GradientTransformationExtraArgs(init, update)


def _narrow(update: Any, grad: Any) -> Any:
    return update.astype(update_dtype(dtype_of(grad))) if is_inexact(grad) else update


def _takes_roots(scheme: Scheme) -> bool:
    """Squared gradients need twice the gradients' range, which narrow elements lack."""
    return scheme.element.max / least_positive(scheme.element) < 2**12


def _kind(path: tuple[str, ...]) -> str:
    """What a leaf of the state is, such as `mu`, to tell the kernels apart in a profile."""
    return next((name for name in path if name.isascii() and name.isidentifier()), "state")


@functools.partial(jax.jit, static_argnames="kind")
def _load(q: QuantizedArray, kind: str) -> jax.Array:
    x = scheduled(lambda backend, q: backend.labelled(kind).dequantize(q, q.dtype), q)
    return x * jnp.abs(x) if _takes_roots(q.scheme) else x


@functools.partial(jax.jit, static_argnames=("scheme", "kind"))
def _store(x: jax.Array, key: jax.Array, scheme: Scheme, kind: str) -> QuantizedArray:
    def scale_count(axis: int) -> int:
        return math.prod(Blocks(x.shape, scheme, axis).scales_shape)

    axis = -1 if spans_matrix(scheme) else min(range(-1, -x.ndim - 1, -1), key=scale_count)
    # A second moment of zero under a first that is not would make an enormous step.
    seed = seed_for(x, key)
    if not _takes_roots(scheme):
        request = Request(scheme, axis, "stochastic", seed, keeps_positive=True)
        return quantize_as(x, request, kind)
    roots = jnp.copysign(jnp.sqrt(jnp.abs(x)), x)
    below, above = (quantize(roots, scheme, axis=axis, rounding=mode) for mode in ("down", "up"))
    # Drawing between the loaded values keeps the state unbiased, which rounding roots would not.
    low, high = _load(below, kind), _load(above, kind)
    random = hash_indices(seed, x.shape)
    draw = ((random >> 8).astype(jnp.float32) * 2.0**-24).astype(x.dtype)
    goes_up = (draw * (high - low) < x - low) | (low == 0) & (x >= 0).all()
    codes = jnp.where(goes_up, above.codes, below.codes)
    return dataclasses.replace(below, data=pack_along(codes, scheme.element.bits, axis))
