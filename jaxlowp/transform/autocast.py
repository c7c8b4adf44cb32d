"""Products and convolutions in 16 bits, with everything else as the program has it."""

import warnings
from collections.abc import Callable
from typing import Any

import jax

from jaxlowp._types import DTypeLike
from jaxlowp.codec.dtypes import compute_dtype
from jaxlowp.transform.enclosing import guard_module_state
from jaxlowp.transform.notes import Changed, of_kind, warn_of_opaque_calls
from jaxlowp.transform.rules.activations import NarrowActivations
from jaxlowp.transform.rules.autocast import FULL_PRECISION, Autocast
from jaxlowp.transform.tracing import wraps


def autocast(fn: Callable, dtype: DTypeLike, *, activations: bool = False) -> Callable:
    """Makes the products and convolutions in `fn` read `dtype`, in the backward pass too.

    They accumulate in float32, and all else keeps the dtype that the program gave it. So
    parameters, gradients, norms and softmax stay in float32. An operand past the range of `dtype`
    becomes infinity, which a loss scaler sees; NaN and zero stay as they are.

    It leaves alone a product that sums over one element or none, one that itself asks for the
    highest precision, and JAX's linear algebra. It warns if a call hides a product from it, or if
    there is nothing to change.

    Args:
        fn: A function that JAX can trace. Leaves that are no arrays pass through.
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

    def run(*args: Any, **kwargs: Any) -> Any:
        rules = NarrowActivations(narrow) if activations else Autocast(narrow)
        traced = rules.trace(fn, args, kwargs)
        outputs = rules.run_unboxed(None, traced.jaxpr, *map(rules.box_argument, traced.inputs))
        warn_of_opaque_calls(rules.notes, "autocast", "their products keep their dtype")
        if not of_kind(rules.notes, Changed):
            warnings.warn(
                "autocast changed nothing: the function has no product or convolution of floats "
                "that it may narrow.",
                stacklevel=3,
            )
        return traced.results(outputs)

    return guard_module_state(fn, run)


def full_precision(fn: Callable) -> Callable:
    """Marks a function for `autocast` and `simulate` to leave alone. It changes no value.

    Examples:
        >>> x, exact = jnp.array([1.001, 1.0]), lp.full_precision(jnp.dot)
        >>> [float(y) > 2 for y in lp.autocast(lambda x: (x @ x, exact(x, x)), "bfloat16")(x)]
        [False, True]
    """

    @wraps(fn)
    def marked(*args: Any, **kwargs: Any) -> Any:
        with jax.named_scope(FULL_PRECISION):
            return fn(*args, **kwargs)

    return marked
