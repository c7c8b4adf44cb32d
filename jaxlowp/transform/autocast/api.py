"""Products and convolutions in 16 bits, with everything else as the program has it."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxlowp._types import DTypeLike
from jaxlowp._warnings import warn
from jaxlowp.codec.dtypes import compute_dtype
from jaxlowp.program.skipping import Patterns, as_patterns, select
from jaxlowp.program.tracing import Invocation
from jaxlowp.transform.autocast.activations import NarrowActivations
from jaxlowp.transform.autocast.interpreter import Autocast
from jaxlowp.transform.autocast.primitive import Casts
from jaxlowp.transform.core.notes import Changed, of_kind, warn_of_opaque_calls
from jaxlowp.transform.core.wrapper import transformed


def autocast(
    fn: Callable,
    dtype: DTypeLike,
    *,
    activations: bool = False,
    scale_gradients: bool = True,
    skip: Patterns = (),
) -> Callable:
    """Makes the products and convolutions in `fn` read `dtype`, in the backward pass too.

    They accumulate in float32, and all else keeps the dtype that the program gave it. So
    parameters, gradients, norms and softmax stay in float32. An operand of the forward pass that is
    past the range of `dtype` becomes infinity. NaN, infinity and zero stay as they are.

    It leaves alone a product that sums over one element or none, one that itself asks for the
    highest precision or for an algorithm with more bits, and JAX's linear algebra. It warns if a
    call hides a product from it, or if there is nothing to change.

    Args:
        fn: A function that JAX can trace, or a model. Leaves that are no arrays pass through.
        dtype: Usually float16 or bfloat16.
        activations: Whether the results of products are rounded to `dtype` too, which saves memory.
            The work between them stays in float32, and the backward pass computes it again.
        scale_gradients: In float16, whether each gradient is multiplied by a power of two that
            suits its largest value before a product reads it, and the result divided by that. No
            gradient then vanishes or overflows for its size, and no loss scale is needed.
        skip: One pattern or several, for the matmuls to leave as they are. Each is a
            `"file.py:line"`, or a regular expression that is found in a layer's name or in the path
            of a parameter that the matmul reads.

    Examples:
        >>> lp.autocast(jnp.dot, "bfloat16")(jnp.array([1.001, 1.0]), jnp.array([3.0, 1.0]))
        Array(4., dtype=float32)
        >>> loss = lp.autocast(lambda w: 2.0**-40 * (w @ jnp.ones(2)), "float16")
        >>> (jax.grad(loss)(jnp.ones(2)) * 2.0**40).tolist()
        [1.0, 1.0]
    """
    narrow = compute_dtype(dtype, "dtype")
    for name, flag in {"activations": activations, "scale_gradients": scale_gradients}.items():
        if not isinstance(flag, bool):
            raise TypeError(f"{name} must be True or False, not {flag!r}.")
    patterns = as_patterns(skip)
    scales = scale_gradients and narrow == np.float16
    casts = Casts(narrow, scales, keeps_wide=scales and not activations)

    def run(call: Invocation) -> Any:
        interpreter = NarrowActivations(casts) if activations else Autocast(casts)
        traced = interpreter.trace(call)
        interpreter = dataclasses.replace(interpreter, selection=select(call, traced, patterns)[0])
        outputs = interpreter.run_unboxed(None, traced.jaxpr, *traced.inputs.values())
        warn_of_opaque_calls(interpreter.notes, "autocast", "their products keep their dtype")
        if not of_kind(interpreter.notes, Changed):
            warn(
                "autocast changed nothing: the function has no product or convolution of floats "
                "that it may narrow."
            )
        return traced.results(outputs)

    return transformed(fn, run)
