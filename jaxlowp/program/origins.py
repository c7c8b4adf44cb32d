"""Finds out whose code created an equation, from its traceback."""

import os
import re
from collections.abc import Iterator
from types import CodeType

from jax.extend.core import JaxprEqn

from jaxlowp._frameworks import equinox
from jaxlowp._frameworks.recognize import JAX_FILE, OUR_FOLDER
from jaxlowp._jax import calls
from jaxlowp._jax.jaxprs import open_jaxpr

_LINEAR_ALGEBRA = re.compile(r"[/\\]jax[/\\].*[/\\](\w*linalg|polynomial|eigh|qdwh|svd)\.py$")
# These are also in `jnp.linalg`, but are ordinary matmuls.
_PLAIN_PRODUCTS = {"matmul", "multi_dot", "symmetric_product", "tensordot", "vecdot"}
_RANDOM = re.compile(r"[/\\]jax[/\\]_src[/\\]random(\.py$|[/\\])")
_ARRAY_FUNCTIONS = re.compile(r"[/\\]jax[/\\]_src[/\\](numpy|nn|lax|ops)[/\\]")
# These are tuned to their dtype's range, or take its bits apart.
_SPECIAL_FILES = re.compile(r"[/\\]jax[/\\]_src[/\\]scipy[/\\](special|bessel|betaln|gamma)\.py$")
_SPECIAL_FUNCTIONS = {"hypot", "frexp", "ldexp", "i0", "sinc"}
_OUR_NUMERICS = tuple(OUR_FOLDER + name + os.sep for name in ("codec", "quant", "backends", "ops"))
# Frames beyond one of these may belong to an earlier call whose trace was cached.
_TRACING = re.compile("trace_to_(sub)?jaxpr")


def frames(eqn: JaxprEqn) -> Iterator[tuple[CodeType, int]]:
    """Each frame's code and instruction, from the innermost to the function that was traced."""
    if traceback := eqn.source_info.traceback:
        for code, instruction in zip(*traceback.raw_frames(), strict=True):
            if _TRACING.match(code.co_name) and JAX_FILE.search(code.co_filename):
                return
            yield code, instruction


def _jax_frames(eqn: JaxprEqn) -> tuple[list[CodeType], CodeType | None]:
    """Returns JAX's own frames, innermost first, and the frame that called into JAX, if any."""
    own: list[CodeType] = []
    for code, _ in frames(eqn):
        if not JAX_FILE.search(code.co_filename):
            return own, code
        own.append(code)
    return own, None


def is_in_linear_algebra(eqn: JaxprEqn) -> bool:
    """Whether the equation comes from one of JAX's solvers or matrix functions.

    Equations from a user's function that was passed to a solver do not count.
    """
    if eqn.primitive.name == "custom_linear_solve":  # which may hold the user's own products
        return False
    return any(
        _LINEAR_ALGEBRA.search(code.co_filename) and code.co_name not in _PLAIN_PRODUCTS
        for code in _jax_frames(eqn)[0]
    )


def is_random_draw(eqn: JaxprEqn) -> bool:
    """Whether it is part of a function of `jax.random`."""
    files = [_function_file(eqn), *(code.co_filename for code in _jax_frames(eqn)[0])]
    return any(map(_RANDOM.search, files))


def is_in_our_numerics(eqn: JaxprEqn) -> bool:
    """Whether it is part of a conversion, quantization or product of this package."""
    caller = _jax_frames(eqn)[1]
    files = _function_file(eqn), caller.co_filename if caller else ""
    is_ours = eqn.primitive.name.startswith("jaxlowp_")
    return is_ours or any(file.startswith(_OUR_NUMERICS) for file in files)


def is_special_function(eqn: JaxprEqn) -> bool:
    """Whether it is a jit of JAX's for one mathematical function, such as `hypot`."""
    is_listed = is_array_function(eqn) and eqn.params["name"].lstrip("_") in _SPECIAL_FUNCTIONS
    return is_listed or bool(_SPECIAL_FILES.search(_function_file(eqn)))


def is_in_mean(eqn: JaxprEqn) -> bool:
    """Whether it is the sum or the division of `jnp.mean`."""
    names = (code.co_name.lstrip("_") for code in _jax_frames(eqn)[0])
    return eqn.primitive.name in ("reduce_sum", "div") and "mean" in names


def is_plumbing(eqn: JaxprEqn) -> bool:
    """Whether it is a framework's primitive that only passes values on."""
    return equinox.is_plumbing(eqn.primitive.name, eqn.params)


def is_solver(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name == "custom_linear_solve" or eqn.primitive.name in equinox.TRACEABLE


def call_or_solver(eqn: JaxprEqn) -> calls.HigherOrder | None:
    """`as_call`, for the transformations that also follow the steps of a linear solver."""
    return calls.as_solver(eqn) if is_solver(eqn) else calls.as_call(eqn)


def is_one_operation(eqn: JaxprEqn) -> bool:
    """Whether a user sees it as one step, whatever is inside it."""
    return is_random_draw(eqn) or is_in_our_numerics(eqn) or is_special_function(eqn)


def is_array_function(eqn: JaxprEqn) -> bool:
    """Whether the equation is a jit in JAX's array library, such as `jnp.where`.

    Such a jit is traced once, so the tracebacks inside it point at its first caller.
    """
    return bool(_ARRAY_FUNCTIONS.search(_function_file(eqn)))


def _function_file(eqn: JaxprEqn) -> str:
    """Where the function of a jit is defined."""
    if eqn.primitive.name not in ("jit", "pjit"):
        return ""
    return getattr(open_jaxpr(eqn.params["jaxpr"]).debug_info, "func_filename", None) or ""
