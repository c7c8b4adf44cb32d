"""The wrapper through which every transformation is entered."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from jaxlowp._frameworks import nnx
from jaxlowp._frameworks.enclosing import enclosing_module
from jaxlowp.ops.trees import dequantize_tree
from jaxlowp.program.tracing import Invocation


def transformed(fn: Callable, run: Callable[[Invocation], Any]) -> Callable:
    """Makes a function like `fn`, which hands each of its calls to `run`.

    If `fn` is a model or a model's method, its parameters and state are arguments of the call too.
    Inside a Linen or Haiku module it refuses to change that module's state, since whatever `fn`
    stored there while it was traced would be a leaked tracer.
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function, not {type(fn).__name__}.")
    model = nnx.as_pytree(fn)

    @functools.wraps(fn, updated=())  # without the attributes of a module or a jitted function
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        call = Invocation(args, kwargs, model)
        if (module := enclosing_module()) is None:
            return run(call)
        if module.initializing:
            return dequantize_tree(call).run()
        before, result = jax.tree.leaves(module.state()), run(call)
        if list(map(id, jax.tree.leaves(module.state()))) != list(map(id, before)):
            raise ValueError(
                "The transformed function changes the state of the Linen or Haiku module that "
                "calls it, as BatchNorm, sow and hk.next_rng_key do. That change would be lost. "
                "Transform the whole model's apply function instead."
            )
        return result

    return wrapper
