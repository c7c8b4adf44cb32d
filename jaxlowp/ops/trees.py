"""Quantization of whole pytrees."""

import functools
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxlowp._checks import prefix_errors
from jaxlowp._frameworks import nnx
from jaxlowp._types import Array, DTypeLike, Key, Leaf, Tree
from jaxlowp._warnings import warn
from jaxlowp.codec.rounding import Mode
from jaxlowp.codec.stochastic import check_mode
from jaxlowp.ops.convert import straight_through
from jaxlowp.ops.quantize import dequantize, quantize
from jaxlowp.quant.array import QuantizedArray, abstract, is_quantized
from jaxlowp.quant.blocks import BlockAxes
from jaxlowp.quant.paths import Choice, Rules, match_by_name, named_leaves
from jaxlowp.quant.scheme import Scheme
from jaxlowp.quant.siblings import fused_groups, shared_tensor_scale

_LARGE = 4096  # Along an axis this long, a scheme takes its nominal bits a value.
_NEGLIGIBLE = 128  # A leaf with fewer values is too small to warn about.


def quantize_tree(
    params: Tree,
    rules: Rules,
    *,
    axis: int | None = None,
    rounding: Mode = "nearest_even",
    key: Key | None = None,
    share_tensor_scales: bool = False,
) -> Tree:
    """Applies `quantize` to the float leaves of rank 2 or more that the rules select.

    Other leaves stay as they are. NaN, infinity and zero behave as in `quantize`.

    Args:
        params: Any pytree.
        rules: One scheme, or a dict from a regular expression, searched in the `/`-joined path,
            to a scheme, `(scheme, axis)` or None. The first match wins; a rule without one warns.
            One scheme passes over leaves whose names say that they are biases or norms.
        axis: The block axis where a rule gives none. By default it is -2 for a leaf named
            `kernel`, -3 for the `query`, `key` and `value` kernels of Flax's attention, and -1 for
            any other. It warns if that axis is so short that the scales cost many bits.
        rounding: The elements' rounding mode.
        key: For stochastic rounding. Each leaf gets its own key from it.
        share_tensor_scales: Whether siblings that engines fuse, such as `q_proj`, `k_proj` and
            `v_proj`, or `w1` and `w3`, get one tensor scale. vLLM needs that of NVFP4.

    Examples:
        >>> params = {"embed": jnp.ones((9, 64)), "dense": {"kernel": jnp.ones((64, 8))}}
        >>> lp.quantize_tree(params, {"embed": None, ".*": "mxfp4"})["dense"]
        {'kernel': QuantizedArray(float32[64, 8], mxfp4, axis=-2, 4.25 bits a value)}
    """
    names, leaves, structure = named_leaves(params)
    choices = match_by_name(rules, names, leaves, axis)
    new = quantize_leaves(names, leaves, choices, rounding, key, share_tensor_scales)
    guessed = [(n, q) for n, q, c in zip(names, new, choices, strict=True) if c and c.axis is None]
    if wasteful := [f"{n} ({q.bits_per_value:.3g})" for n, q in guessed if _is_wasteful(q)]:
        warn(
            f"{len(wasteful)} leaves are blocked along a short axis, and take far more bits a "
            f"value than their scheme: {', '.join(wasteful[:4])}. quantize_model finds each "
            "leaf's axis from how the model uses it."
        )
    return structure.unflatten(new)


def quantize_leaves(
    names: list[str],
    leaves: list[Leaf],
    choices: list[Choice | None],
    rounding: Mode,
    key: Key | None,
    share_tensor_scales: bool,
) -> list[Leaf]:
    check_mode(rounding, key)
    shared = _shared_scales(names, leaves, choices) if share_tensor_scales else {}
    leaves = list(leaves)
    for i, choice in enumerate(choices):
        if choice is not None:
            with prefix_errors(names[i]):
                leaves[i] = quantize(
                    leaves[i],
                    choice.scheme,
                    axis=choice.axis_for(names[i], leaves[i].shape),
                    rounding=rounding,
                    key=None if key is None else jax.random.fold_in(key, i),
                    tensor_scale=shared.get(names[i]),
                )
    return leaves


def _is_wasteful(q: QuantizedArray) -> bool:
    usual = abstract((_LARGE, _LARGE), q.scheme, -1, q.dtype).bits_per_value
    return q.size >= _NEGLIGIBLE and q.bits_per_value > 1.5 * usual


def _shared_scales(
    names: list[str], leaves: list[Leaf], choices: list[Choice | None]
) -> dict[str, jax.Array]:
    scaled = {
        name: (leaf, choice.scheme, choice.axis_for(name, leaf.shape))
        for name, leaf, choice in zip(names, leaves, choices, strict=True)
        if choice and choice.scheme.tensor_scale
    }
    shared: dict[str, jax.Array] = {}
    for group in fused_groups(scaled):
        with prefix_errors(" and ".join(group)):
            kinds = {(x.shape[:-2], s.tensor_scale) for x, s, _ in map(scaled.__getitem__, group)}
            if len(kinds) > 1:
                raise ValueError("To share a tensor scale, they must be stacked and scaled alike.")
            scales = [own_tensor_scale(*scaled[name]) for name in group]
            shared |= dict.fromkeys(group, shared_tensor_scale(scales, scaled[group[0]][1]))
    return shared


@functools.partial(jax.jit, static_argnames=("scheme", "axis"))
def own_tensor_scale(x: Array, scheme: Scheme, axis: BlockAxes) -> Any:
    """The tensor scale that `quantize` would choose. XLA drops the rest of the computation."""
    return quantize(x, scheme, axis=axis).tensor_scale


def dequantize_tree(tree: Tree, dtype: DTypeLike | None = None) -> Tree:
    """Applies `dequantize` to every quantized array in a pytree, and leaves the rest alone.

    Examples:
        >>> lp.dequantize_tree({"w": lp.quantize(jnp.ones(2), "int8"), "step": 3})
        {'step': 3, 'w': Array([1., 1.], dtype=float32)}
    """
    nnx.check_pytree(tree)
    return jax.tree.map(
        lambda x: dequantize(x, dtype) if is_quantized(x) else x, tree, is_leaf=is_quantized
    )


def fake_quantize(x: Tree, scheme: Rules, **options: Any) -> Tree:
    """Quantizes and dequantizes, and passes gradients straight through, also where it clips.

    For an array, the arguments and the handling of NaN, infinity and zero are `quantize`'s.
    For any other pytree they are `quantize_tree`'s.

    Examples:
        >>> loss = lambda w: lp.fake_quantize(w, "mxfp4").sum()
        >>> jax.value_and_grad(loss)(jnp.array([0.3, 6.2]))
        (Array(6.5, dtype=float32), Array([1., 1.], dtype=float32))
    """
    convert: Any = quantize if isinstance(x, jax.Array | np.ndarray) else quantize_tree

    def frozen(v: Leaf) -> Leaf:
        return lax.stop_gradient(v) if isinstance(v, jax.core.Tracer) else v

    def restore(old: Leaf, new: Leaf) -> Leaf:
        if is_quantized(old) or not is_quantized(new):
            return old
        return straight_through(old, dequantize(new))

    quantized = convert(jax.tree.map(frozen, x), scheme, **options)
    return jax.tree.map(restore, x, quantized, is_leaf=is_quantized)
