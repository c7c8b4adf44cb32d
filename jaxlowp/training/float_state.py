"""Which leaves of an optimizer's state are no statistics of gradients, and must not be rounded."""

import re
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.extend.core import JaxprEqn

from jaxlowp._types import Tree
from jaxlowp._warnings import warn
from jaxlowp.program.dependence import Labels, dependencies

# These optimizers take differences of stored values, which rounding errors would swamp.
_EXACT = (
    optax.ScaleByLBFGSState,
    optax.ScaleByZoomLinesearchState,
    optax.ScaleByBacktrackingLinesearchState,
)
_USUAL_ARGUMENTS = {"value", "grad", "value_fn", "grad_fn", "obj_fn"}  # of optax's optimizers


def must_stay_float(
    inner: optax.GradientTransformationExtraArgs, params: Tree, state: Tree, warns: bool
) -> set[int]:
    """The positions of such leaves. `warns` is for an `update` that cannot be traced."""
    parts = jax.tree.leaves(state, lambda node: isinstance(node, _EXACT))
    exact = [isinstance(part, _EXACT) for part in parts for _ in jax.tree.leaves(part)]
    if any(exact):
        warn("The state of L-BFGS and line searches stays float, as they need it exact.")
    copies = dependencies(inner.init, params)
    found = {i for i, reasons in enumerate(zip(exact, copies, strict=True)) if any(reasons)}
    try:
        return found | _follow_parameters(inner, params, state)
    except Exception as error:  # It may work once it has the caller's arguments and axis names.
        if warns:
            warn(
                "quantize_state cannot tell whether some state averages the parameters, since "
                f"tracing update raised {error!r}. Name any such state in skip."
            )
        return found


def _follow_parameters(
    inner: optax.GradientTransformationExtraArgs, params: Tree, state: Tree
) -> set[int]:
    """The leaves that the parameters reach, in any number of steps, and the gradients never."""
    sources = _sources(inner, params, state)
    from_grads, from_params = (_reached(sources, len(sources) + n) for n in range(2))
    return from_params - from_grads


def _sources(
    inner: optax.GradientTransformationExtraArgs, params: Tree, state: Tree
) -> list[Labels]:
    """What each new leaf depends on, among the old leaves, the gradients and the parameters."""
    leaves, structure = jax.tree.flatten(state)
    grads = params.fast if isinstance(params, optax.LookaheadParams) else params
    names, cause = set[str](), None

    def step(*args: Tree) -> Tree:
        *old, grads, params = args
        extra = {name: _stand_in(name, grads) for name in names}
        return inner.update(grads, jax.tree.unflatten(structure, old), params, **extra)[1]

    while True:
        try:
            with jax.numpy_dtype_promotion("standard"):
                return dependencies(step, *leaves, grads, params, passes=_is_no_test)
        except Exception as error:
            # A chain hides the signatures of its elements, but an error names what they lack.
            is_named = isinstance(error, KeyError) or "required" in str(error)
            lacking = set(re.findall(r"'(\w+)'", str(error))) if is_named else set()
            if not lacking:
                lacking, cause = _USUAL_ARGUMENTS, cause or error
            if lacking <= names:
                raise cause or error from None
            names |= lacking


def _is_no_test(eqn: JaxprEqn) -> bool:
    """Whether it passes values on. An average that only waits for finite gradients has none."""
    return not all(getattr(x.aval, "dtype", None) == jnp.bool_ for x in eqn.outvars)


def _stand_in(name: str, grads: Tree) -> Any:
    """An extra argument, by its name. What a loss function yields counts as a gradient."""

    def loss(params: Tree, *_: Any, **__: Any) -> jax.Array:
        return optax.tree.vdot(grads, jax.tree.map(jnp.square, params)).real

    if name.endswith("fn"):
        return (lambda *_, **__: grads) if "grad" in name else loss
    return grads if "grad" in name and "norm" not in name else jnp.ones(())


def _reached(sources: list[Labels], start: int) -> set[int]:
    found = {start}
    while more := {i for i, labels in enumerate(sources) if labels & found} - found:
        found |= more
    return found - {start}
