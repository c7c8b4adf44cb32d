"""Whose code made an equation, read from its traceback and its name stack."""

import os
import re
import sysconfig
from collections.abc import Iterator
from types import CodeType

from jax.extend.core import JaxprEqn

from jaxlowp._jax.jaxprs import open_jaxpr

_JAX_FILE = re.compile(r"[/\\]jax[/\\](_src|experimental)[/\\]|[/\\]contextlib\.py$")
_LINEAR_ALGEBRA = re.compile(r"[/\\]jax[/\\].*[/\\](\w*linalg|polynomial|eigh|qdwh|svd)\.py$")
_PLAIN_PRODUCTS = {"matmul", "multi_dot", "tensordot", "vecdot"}  # which `jnp.linalg` also has
_RANDOM = re.compile(r"[/\\]jax[/\\]_src[/\\]random(\.py$|[/\\])")
_ARRAY_FUNCTIONS = re.compile(r"[/\\]jax[/\\]_src[/\\](numpy|nn|lax|ops)[/\\]")
_OUR_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_OUR_NUMERICS = tuple(_OUR_FOLDER + name + os.sep for name in ("codec", "quant", "backends", "ops"))
_FRAMEWORKS = "flax|equinox|haiku|keras|optax|chex|jaxtyping|beartype|typeguard|einops"
_FRAMEWORK_FILE = re.compile(rf"-packages[/\\]({_FRAMEWORKS})[/\\]|^<frozen ")
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_TRACING = re.compile("trace_to_(sub)?jaxpr")  # the frames beyond may be those of another call
_TRANSFORMED = re.compile(r"\b(jvp|transpose|vmap)\(|\)")
_JAXS_SCOPES = {"", "checkpoint", "remat2", "rematted_computation", "while", "body", "cond"}


def _jax_frames(eqn: JaxprEqn) -> tuple[list[CodeType], CodeType | None]:
    """JAX's own frames from the innermost on, and any frame that called into them."""
    traceback = eqn.source_info.traceback
    frames: list[CodeType] = traceback.raw_frames()[0] if traceback else []
    for depth, code in enumerate(frames):
        if not _JAX_FILE.search(code.co_filename):
            return frames[:depth], code
        if _TRACING.match(code.co_name):
            return frames[:depth], None
    return frames, None


def is_in_linear_algebra(eqn: JaxprEqn) -> bool:
    """Whether one of JAX's solvers or matrix functions made it, and not a function given to one."""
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
    """Whether it is a jit such as `jnp.where`, whose equations point at their first caller."""
    return bool(_ARRAY_FUNCTIONS.search(_function_file(eqn)))


def _function_file(eqn: JaxprEqn) -> str:
    """Where the function of a jit is defined."""
    if eqn.primitive.name not in ("jit", "pjit"):
        return ""
    return getattr(open_jaxpr(eqn.params["jaxpr"]).debug_info, "func_filename", None) or ""


def source_lines(eqn: JaxprEqn) -> tuple[str, str]:
    """The innermost `file:line` in the user's code, and that in a framework such as Flax.

    Either is empty if the function that was traced for this equation's jaxpr has none.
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
    """The innermost layer of a framework that it is in, as in `LayerNorm.__call__`, if any."""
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
    """The names of the `jax.named_scope`s round it, without those that JAX adds."""
    names = _TRANSFORMED.sub("", str(eqn.source_info.name_stack)).split("/")
    return [name for name in names if name not in _JAXS_SCOPES and "->" not in name]  # an einsum


def scope_entry(eqn: JaxprEqn, name: str) -> int | None:
    """A number shared by the equations from one `with jax.named_scope(name)`, and else None."""
    return next((id(s) for s in eqn.source_info.name_stack.stack if s.name == name), None)


def is_recomputed(eqn: JaxprEqn) -> bool:
    """Whether it is forward work that remat does again during the backward pass."""
    return "rematted_computation" in str(eqn.source_info.name_stack)
