"""Products and convolutions in 16 bits, with everything else as the program has it."""

from collections.abc import Callable
from typing import Any

from jaxlowp._types import DTypeLike
from jaxlowp._warnings import warn
from jaxlowp.codec.dtypes import compute_dtype
from jaxlowp.program.tracing import Invocation
from jaxlowp.transform.autocast.activations import NarrowActivations
from jaxlowp.transform.autocast.interpreter import Autocast
from jaxlowp.transform.core.notes import Changed, of_kind, warn_of_opaque_calls
from jaxlowp.transform.core.wrapper import transformed


def autocast(fn: Callable, dtype: DTypeLike, *, activations: bool = False) -> Callable:
    """Makes the products and convolutions in `fn` read `dtype`, in the backward pass too.

    They accumulate in float32, and all else keeps the dtype that the program gave it. So
    parameters, gradients, norms and softmax stay in float32. An operand past the range of `dtype`
    becomes infinity, which a loss scaler sees; NaN and zero stay as they are.

    It leaves alone a product that sums over one element or none, one that itself asks for the
    highest precision, and JAX's linear algebra. It warns if a call hides a product from it, or if
    there is nothing to change.

    Args:
        fn: A function that JAX can trace, or a model. Leaves that are no arrays pass through.
        dtype: Usually float16 or bfloat16.
        activations: Whether the results of products, and the elementwise work that follows them,
            are in `dtype` too, which saves memory. Sums, squares, logarithms, statistics and loops'
            carries stay float32, and the results of `fn` keep their dtypes.

    Examples:
        >>> lp.autocast(jnp.dot, "bfloat16")(jnp.array([1.001, 1.0]), jnp.array([3.0, 1.0]))
        Array(4., dtype=float32)
    """
    narrow = compute_dtype(dtype, "dtype")
    if not isinstance(activations, bool):
        raise TypeError(f"activations must be True or False, not {activations!r}.")

    def run(call: Invocation) -> Any:
        interpreter = NarrowActivations(narrow) if activations else Autocast(narrow)
        traced = interpreter.trace(call)
        inputs = map(interpreter.box_argument, traced.inputs.values())
        outputs = interpreter.run_unboxed(None, traced.jaxpr, *inputs)
        warn_of_opaque_calls(interpreter.notes, "autocast", "their products keep their dtype")
        if not of_kind(interpreter.notes, Changed):
            warn(
                "autocast changed nothing: the function has no product or convolution of floats "
                "that it may narrow."
            )
        return traced.results(outputs)

    return transformed(fn, run)
