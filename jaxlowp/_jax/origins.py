"""Finds out whose code created an equation, from its traceback and its name stack."""

import os
import re
import sysconfig
from collections.abc import Iterator
from types import CodeType

from jax.extend.core import JaxprEqn

from jaxlowp._jax.jaxprs import open_jaxpr

_JAX_FILE = re.compile(r"[/\\]jax[/\\](_src|experimental)[/\\]|[/\\]contextlib\.py$")
_LINEAR_ALGEBRA = re.compile(r"[/\\]jax[/\\].*[/\\](\w*linalg|polynomial|eigh|qdwh|svd)\.py$")
# These are also in `jnp.linalg`, but are ordinary matmuls.
_PLAIN_PRODUCTS = {"matmul", "multi_dot", "tensordot", "vecdot"}
_RANDOM = re.compile(r"[/\\]jax[/\\]_src[/\\]random(\.py$|[/\\])")
_ARRAY_FUNCTIONS = re.compile(r"[/\\]jax[/\\]_src[/\\](numpy|nn|lax|ops)[/\\]")
_OUR_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_OUR_NUMERICS = tuple(_OUR_FOLDER + name + os.sep for name in ("codec", "quant", "backends", "ops"))
_FRAMEWORKS = "flax|equinox|haiku|keras|optax|chex|jaxtyping|beartype|typeguard|einops"
_FRAMEWORK_FILE = re.compile(rf"-packages[/\\]({_FRAMEWORKS})[/\\]|^<frozen ")
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
# Frames beyond one of these may belong to an earlier call whose trace was cached.
_TRACING = re.compile("trace_to_(sub)?jaxpr")
_TRANSFORMED = re.compile(r"\b(jvp|transpose|vmap)\(|\)")
_JAXS_SCOPES = {"", "checkpoint", "remat2", "rematted_computation", "while", "body", "cond"}


def _jax_frames(eqn: JaxprEqn) -> tuple[list[CodeType], CodeType | None]:
    """Returns JAX's own frames, innermost first, and the frame that called into JAX, if any."""
    traceback = eqn.source_info.traceback
    frames: list[CodeType] = traceback.raw_frames()[0] if traceback else []
    for depth, code in enumerate(frames):
        if not _JAX_FILE.search(code.co_filename):
            return frames[:depth], code
        if _TRACING.match(code.co_name):
            return frames[:depth], None
    return frames, None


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


def source_lines(eqn: JaxprEqn) -> tuple[str, str]:
    """Returns the innermost `file:line` in user code, and the innermost in a framework like Flax.

    Either is empty if the traceback has no such frame inside the function that was traced.
    """
    in_framework = ""
    for code, line in _frames_outside_jax(eqn):
        file = code.co_filename
        in_python = file.startswith(_STANDARD_LIBRARY) and "-packages" not in file
        if _FRAMEWORK_FILE.search(file) or file.startswith(_OUR_FOLDER) or in_python:
            in_framework = in_framework or f"{file}:{line}"
        else:
            return f"{file}:{line}", in_framework
    return "", in_framework


def framework_layer(eqn: JaxprEqn) -> str:
    """The innermost framework layer around the equation, such as `LayerNorm.__call__`, or ""."""
    codes = (code for code, _ in _frames_outside_jax(eqn) if code.co_name == "__call__")
    return next((c.co_qualname for c in codes if _FRAMEWORK_FILE.search(c.co_filename)), "")


def _frames_outside_jax(eqn: JaxprEqn) -> Iterator[tuple[CodeType, int]]:
    if not (traceback := eqn.source_info.traceback):
        return
    for code, instruction in zip(*traceback.raw_frames(), strict=True):
        if not _JAX_FILE.search(code.co_filename):
            yield code, traceback.code_addr2line(code, instruction)
        elif _TRACING.match(code.co_name):
            return


def scopes(eqn: JaxprEqn) -> list[str]:
    """The names of the `jax.named_scope`s around the equation, without those that JAX adds."""
    names = _TRANSFORMED.sub("", str(eqn.source_info.name_stack)).split("/")
    return [name for name in names if name not in _JAXS_SCOPES and "->" not in name]  # an einsum


def scope_entry(eqn: JaxprEqn, name: str) -> int | None:
    """Identifies the `with jax.named_scope(name)` block around the equation, or returns None."""
    return next((id(s) for s in eqn.source_info.name_stack.stack if s.name == name), None)


def is_recomputed(eqn: JaxprEqn) -> bool:
    """Whether it is forward work that remat does again during the backward pass."""
    return "rematted_computation" in str(eqn.source_info.name_stack)
