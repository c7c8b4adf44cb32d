"""Puts off quantizing a trained weight, so that a scan holds one layer's codes at a time."""

from collections.abc import Iterator

from jax.extend.core import JaxprEqn

from jaxlowp._jax import calls
from jaxlowp.quant.blocks import spans_matrix
from jaxlowp.transform.core.boxes import Value
from jaxlowp.transform.weights.box import Weight, is_weight


def quantized_for(eqn: JaxprEqn, inputs: list[Value], looping: bool) -> Iterator[Value]:
    """Quantizes each pending weight, unless that gives the same codes after or inside `eqn`."""
    for position, w in enumerate(inputs):
        if not (is_weight(w) and w.pending):
            yield w
        elif _can_wait(w, eqn, position):
            yield w.replace()  # a copy, which may cache an inner tracer
        elif looping:
            yield w.quantized_in_loop
        else:
            yield w.quantized


def _can_wait(w: Weight, eqn: JaxprEqn, position: int) -> bool:
    assert w.recipe.weights
    call, scheme, is_stack = calls.as_call(eqn), w.recipe.weights.scheme, w.type.ndim > 2
    if isinstance(call, calls.Scan):
        return is_stack and call.stacked[position] and 0 not in w.pending_axes
    if eqn.primitive.name == "transpose":  # as when a scan runs along another axis than the first
        is_local = not (scheme.tensor_scale or spans_matrix(scheme))
        return is_stack and is_local and eqn.params["permutation"][0] != 0
    return eqn.primitive.name == "device_put" or isinstance(call, calls.Call | calls.Remat)
