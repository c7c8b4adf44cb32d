"""Runs an unchanged function in any number format."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxlowp._checks import check_choice
from jaxlowp._types import Key, Tree
from jaxlowp._warnings import warn
from jaxlowp.codec.operations import Target
from jaxlowp.codec.rounding import Mode
from jaxlowp.codec.stochastic import check_mode, seed_for
from jaxlowp.formats import Format
from jaxlowp.formats.names import FORMATS, FormatLike, full_name, get_format, names_of
from jaxlowp.ops.tensor_cores import CHIPS, Chip
from jaxlowp.program.tracing import Invocation
from jaxlowp.quant.array import is_quantized
from jaxlowp.transform.core.notes import Changed, Opaque, TooNarrow, Unordered, of_kind, warn_of
from jaxlowp.transform.core.wrapper import transformed
from jaxlowp.transform.simulate.accumulate import Accumulator
from jaxlowp.transform.simulate.interpreter import Simulate
from jaxlowp.transform.simulate.minifloats import as_minifloats, is_minifloat, shared_target


def simulate(
    fn: Callable,
    fmt: FormatLike | None = None,
    *,
    rounding: Mode = "nearest_even",
    saturate: bool = False,
    accumulate: FormatLike | Chip | None = None,
    key: Key | None = None,
) -> Callable:
    """Makes `fn` round each float argument, constant and result of an operation to a format.

    Arrays keep their dtypes. Arguments and constants go to the nearest value. `+ - * /` and `sqrt`
    round the exact result once, other functions round float32's, and moving data rounds nothing.
    Integers are left alone. A draw from `jax.random` and a part under `full_precision` run as
    written, and only their results are rounded. NaN, infinity, zero and overflow behave as in
    `encode`. But a constant of -1e9 or less, or `finfo`'s max, only means "very large", and becomes
    ±max where it would overflow. So does an infinite one, in a format that has no infinity.

    `simulate(jax.grad(f))` rounds the backward pass too, and `jax.grad(simulate(f))` passes
    straight through. A warning names each operation that it cannot look into, such as an FFT.

    Args:
        fn: A function that JAX can trace, or a model. Arguments that are Python floats
            become arrays, and other leaves that are no arrays pass through.
        fmt: A format or its name. With None and `Minifloat` arguments, their format and mode apply,
            and the results are `Minifloat`s. With neither, only `accumulate` has an effect.
        rounding: Any mode of `encode`, for results and for partial sums.
        saturate: Whether overflow gives ±max.
        accumulate: How sums, cumulative sums, matrix products and convolutions add. None sums in
            float32 and rounds once. A format adds the terms in order, and rounds each partial sum.
            A chip, such as `"h100"`, multiplies as `tensor_core_matmul` does.
        key: A JAX random key, for stochastic rounding.

    Examples:
        >>> lp.simulate(lambda x: x + 1 - x, "float16")(jnp.array([1024.0, 2048.0])).tolist()
        [1.0, 0.0]
        >>> float(lp.simulate(jnp.sum, accumulate="bfloat16")(jnp.ones(1000)))
        256.0
    """
    mode = check_mode(rounding, key)
    if not isinstance(saturate, bool | np.bool_):
        raise TypeError(f"saturate must be True or False, not {saturate!r}.")
    chosen = None if fmt is None else get_format(fmt)
    sums = None if accumulate is None else _accumulator(accumulate)

    def run(call: Invocation) -> Any:
        own = None if chosen else shared_target(call)
        settings = mode, bool(saturate)
        if own:
            settings = own.mode if mode == "nearest_even" else mode, own.saturate or bool(saturate)
        elif not (chosen or isinstance(sums, Format)) and settings != ("nearest_even", False):
            warn("rounding and saturate have no effect without a format.")
        simulated = own.format if own else chosen
        target = simulated and Target(simulated, *settings)
        accumulator = Target(sums, *settings) if isinstance(sums, Format) else sums

        call, seed = call.with_floats_as_arrays(), None if key is None else seed_for(key, key)
        interpreter = Simulate(target, accumulator).with_state(seed)
        traced = call.trace(lambda x: bool(own) and is_minifloat(x))
        exact = _is_in_quantized_array(call)
        inputs = [
            x.astype(np.float32)
            if is_minifloat(x)
            else x
            if exact[i]
            else interpreter.round_argument(x)
            for i, x in traced.inputs.items()
        ]
        outputs = interpreter.run(traced.jaxpr, inputs)
        for kind, problem in _PROBLEMS.items():
            warn_of(interpreter.notes, kind, problem)
        if not (own or of_kind(interpreter.notes, Changed)):
            warn(f"simulate changed nothing: {_why_unchanged(target, accumulator)}.")
        result = traced.results(outputs)
        return as_minifloats(result, own) if own else result

    return transformed(fn, run)


_PROBLEMS = {
    Opaque: "simulate cannot look into these operations, so it rounds only their results",
    Unordered: "simulate cannot give these sums the accumulator, so they add as written",
    TooNarrow: "These operations have a dtype that cannot hold the format, so they round twice",
}


def _accumulator(spec: FormatLike | Chip) -> Format | Chip:
    if isinstance(spec, str) and not full_name(spec).startswith("binary"):
        name = check_choice("accumulator", spec, [*CHIPS, *names_of(FORMATS)])
        spec = CHIPS.get(name, name)
    return spec if isinstance(spec, Chip) else get_format(spec)


def _is_in_quantized_array(tree: Tree) -> list[bool]:
    """Whether each leaf is part of a quantized array. Rounding a scale would change the weights."""
    nodes = jax.tree.leaves(tree, is_quantized)
    return [is_quantized(node) for node in nodes for _ in jax.tree.leaves(node)]


def _why_unchanged(target: Target | None, accumulator: Accumulator | None) -> str:
    if target is not None:
        return "the function has no floats to round"
    if accumulator is None:
        return "it was given neither fmt nor accumulate"
    return "the function has no sum or product of floats that the accumulator can take"
