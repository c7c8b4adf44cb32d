"""Shares out a budget of bits among a model's weights."""

import math
import numbers
import re
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from jaxlowp._checks import check_batches
from jaxlowp._types import Tree
from jaxlowp.calibration.squared_gradients import as_model, squared_error, squared_gradients
from jaxlowp.quant.array import abstract, is_quantized
from jaxlowp.quant.blocks import BlockAxes
from jaxlowp.quant.paths import named_leaves
from jaxlowp.quant.scheme import Scheme, SchemeLike, get_scheme
from jaxlowp.transform.weights.usage import weight_usage


def choose_schemes(
    fn: Callable[[Tree, Tree], Tree],
    params: Tree,
    batches: Iterable[Tree],
    schemes: Sequence[SchemeLike],
    *,
    bits: float,
) -> dict[str, tuple[SchemeLike, BlockAxes]]:
    """Rules that spend bits where they lower the squared error of `fn(params, batch)` most.

    Each leaf that `quantize_model` would quantize gets a scheme and an axis. Its error is
    estimated from gradients of random projections of the output, so `fn` must be differentiable.
    NaN or infinity in those gradients or the weights is an error; a leaf with a zero gradient
    gets the smallest scheme.

    Args:
        fn: For the KL divergence of a classifier or language model, let it return
            `jnp.exp(jax.nn.log_softmax(logits) / 2)`.
        params: Any pytree. A stack of layers is one leaf, and gets one scheme.
        batches: Sample inputs.
        schemes: Those to choose from.
        bits: The most that a value of those leaves may take on average, with the scales.

    Examples:
        >>> w = jax.random.normal(jax.random.key(0), (64, 64))
        >>> fn = lambda p, x: x @ p["a"] + 9 * x @ p["b"]
        >>> lp.choose_schemes(fn, {"a": w, "b": w}, [w], ["mxfp4", "mxfp8"], bits=7)
        {'^a$': ('mxfp4', -2), '^b$': ('mxfp8', -2)}
    """
    if isinstance(schemes, str | Scheme) or not (schemes := list(schemes)):
        raise ValueError(f"schemes must be a list of schemes to choose from, not {schemes!r}.")
    if not isinstance(bits, numbers.Real) or math.isnan(bits):
        raise TypeError(f"bits must be a number, not {bits!r}.")
    batches, (names, leaves, _) = check_batches(batches), named_leaves(params)
    options = {}
    for i, usage in weight_usage(fn, params, batches[0]).items():
        axes = [
            (s, usage.choose_axis(get_scheme(s))) for s in schemes if not is_quantized(usage.leaf)
        ]
        if own := [(s, axis) for s, axis in axes if axis is not None]:
            options[i] = own
    if not options:
        raise ValueError("No float leaf of params reaches a product, convolution or lookup.")

    costs = {
        i: [8 * abstract(x.shape, get_scheme(s), axis, x.dtype).nbytes for s, axis in own]
        for i, own in options.items()
        for x in [leaves[i]]
    }
    count, least = sum(leaves[i].size for i in options), sum(map(min, costs.values()))
    if bits * count < least:
        raise ValueError(f"bits is {bits}, but the smallest schemes take {least / count:.3f}.")
    picks = choose_options(fn, params, batches, options, costs, bits * count - least)
    return {f"^{re.escape(names[i])}$": options[i][pick] for i, pick in picks.items()}


def choose_options(
    fn: Callable[[Tree, Tree], Tree],
    params: Tree,
    batches: list[Tree],
    options: Mapping[int, Sequence[tuple[SchemeLike, BlockAxes]]],
    costs: dict[int, list[int]],
    spare: float,
) -> dict[int, int]:
    """Picks one of each leaf's schemes and axes, for at most `spare` bits over the cheapest."""
    names, leaves, structure = named_leaves(params)
    model, errors = as_model(fn, leaves, structure, options), {}
    for i, squares in squared_gradients(model, batches).items():
        w = model.weights[i]
        errors[i] = [float(squared_error(w, squares, get_scheme(s), a)) for s, a in options[i]]
        if not np.isfinite(errors[i]).all():
            raise ValueError(f"{names[i]} or its gradient holds NaN or infinity.")
    return _spend(costs, errors, spare)


def _spend(
    costs: dict[int, list[int]], errors: dict[int, list[float]], spare: float
) -> dict[int, int]:
    """Starts from the cheapest choices, and greedily takes the upgrade that gains most a bit."""
    picks = {i: int(np.lexsort((errors[i], costs[i]))[0]) for i in costs}
    while steps := [
        ((errors[i][now] - error) / extra, extra, i, option)
        for i, now in picks.items()
        for option, error in enumerate(errors[i])
        if error < errors[i][now] and 0 < (extra := costs[i][option] - costs[i][now]) <= spare
    ]:
        _, extra, i, picks[i] = max(steps)
        spare -= extra
    return picks
