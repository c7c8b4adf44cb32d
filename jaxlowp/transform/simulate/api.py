"""Runs an unchanged function in any number format."""

import contextlib
from collections.abc import Callable
from typing import Any

import jax

from jaxlowp._types import Key
from jaxlowp.codec.rounding import Mode
from jaxlowp.formats.names import FormatLike
from jaxlowp.ops.tensor_cores import Chip
from jaxlowp.program.skipping import Patterns, as_patterns, select
from jaxlowp.program.tracing import Invocation
from jaxlowp.transform.core.wrapper import transformed
from jaxlowp.transform.simulate.minifloats import as_minifloats
from jaxlowp.transform.simulate.regions import SIMULATED
from jaxlowp.transform.simulate.settings import Settings


def simulate(
    fn: Callable,
    fmt: FormatLike | None = None,
    *,
    rounding: Mode = "nearest_even",
    saturate: bool = False,
    accumulate: FormatLike | Chip | None = None,
    key: Key | None = None,
    skip: Patterns = (),
) -> Callable:
    """Makes `fn` round each float argument, constant and result of an operation to a format.

    Arrays keep their dtypes. Arguments and constants go to the nearest value. `+ - * /` and `sqrt`
    round the exact result once, other functions round float32's, and moving data rounds nothing.
    Integers are left alone. A draw from `jax.random` and a part under `full_precision` run as
    written, and only their results are rounded. NaN, infinity, zero and overflow behave as in
    `encode`. But a constant of -1e9 or less, or `finfo`'s max, only means "very large", and becomes
    ±max where it would overflow. So does an infinite one, in a format that has no infinity.
    `finfo`'s tiny becomes the format's. Any other constant that is lost gets a warning.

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
            `"tpu"`, or a GPU such as `"h100"`, multiplies as that chip does at each matmul's own
            `precision`.
        key: A JAX random key, for stochastic rounding.
        skip: One pattern or several, for operations that run as written and arguments that stay
            unrounded. Each is a `"file.py:line"`, or a regular expression that is found in a
            layer's name or in the path of a parameter or an argument. `blame` finds a set.

    Examples:
        >>> lp.simulate(lambda x: x + 1 - x, "float16")(jnp.array([1024.0, 2048.0])).tolist()
        [1.0, 0.0]
        >>> float(lp.simulate(jnp.sum, accumulate="bfloat16")(jnp.ones(1000)))
        256.0
    """
    settings, patterns = Settings.of(fmt, rounding, saturate, accumulate, key), as_patterns(skip)

    def run(call: Invocation) -> Any:
        simulation = settings.prepare(call)
        traced = simulation.traced
        selected = select(simulation.call, traced, patterns)
        with jax.named_scope(SIMULATED) if simulation.target else contextlib.nullcontext():
            outputs, _ = simulation.run(list(traced.inputs.values()), *selected)
        result = traced.results(outputs)
        return as_minifloats(result, simulation.minifloats) if simulation.minifloats else result

    return transformed(fn, run)
