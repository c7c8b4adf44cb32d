"""Where an equation is in the user's program, from its traceback and its name stack."""

import dis
import os
import re
from types import CodeType
from typing import NamedTuple

from jax.extend.core import JaxprEqn

from jaxlowp._frameworks.recognize import (
    FRAMEWORK_FILE,
    JAX_FILE,
    NAMING_FILE,
    OUR_FOLDER,
    is_users_file,
)
from jaxlowp.program.origins import frames, is_array_function

OURS = "jaxlowp"
_TRACING_FILE = re.compile(r"jaxlowp[/\\](_\w+|program|transform|analysis)[/\\]")
_RECOMPUTED = "rematted_computation"  # the scope in which remat repeats forward work
_NO_LAYER = re.compile(f"^jaxlowp_|^{_RECOMPUTED}$|->")  # an einsum names a scope by its subscripts
_OPERATORS = {"BINARY_OP", "BINARY_SUBSCR", "COMPARE_OP", "UNARY_NEGATIVE"}  # Python's instructions
_OVERLOAD = re.compile(r"__[ri]?(add|sub|mul|matmul|truediv|pow|neg|abs)__")
_HELPER = re.compile(r"<|_(?!_call__)")  # a lambda, a comprehension or a private function


class Site(NamedTuple):
    """Where an equation is.

    Attributes:
        line: The innermost `file:line` of the user's code, or "".
        framework_line: The same in a framework, such as Flax, or else `OURS` if jaxlowp made it.
        scopes: The names of the `jax.named_scope`s around it. Linen and Haiku give each layer one.
        framework_layer: The innermost framework layer around it, such as `LayerNorm.__call__`.
        transposed: Whether it runs during a backward pass.
        recomputed: Whether it is forward work that remat repeats there.
        scopes_name_layers: Whether a framework that names each layer made it.
        parameters: The paths of the parameters that it reads. `layers.py` finds this and the next.
        owner: The path of the part of the parameters to which it belongs, if scopes do not say.
    """

    line: str = ""
    framework_line: str = ""
    scopes: tuple[str, ...] = ()
    framework_layer: str = ""
    transposed: bool = False
    recomputed: bool = False
    scopes_name_layers: bool = False
    parameters: tuple[str, ...] = ()
    owner: str = ""

    @classmethod
    def of(cls, eqn: JaxprEqn) -> "Site":
        """An equation's site within its own jaxpr."""
        outside = [(code, at) for code, at in frames(eqn) if not JAX_FILE.search(code.co_filename)]
        own = [frame for frame in outside if is_users_file(frame[0].co_filename)]
        others = outside[: outside.index(own[0])] if own else outside
        ours = [code.co_filename for code, _ in others if code.co_filename.startswith(OUR_FOLDER)]
        library = OURS if any(not _TRACING_FILE.search(file) for file in ours) else ""
        layers = (c for c, _ in outside if FRAMEWORK_FILE.search(c.co_filename))
        stack = eqn.source_info.name_stack.stack
        names = [entry.name for entry in stack if type(entry).__name__ == "Scope"]
        return cls(
            _line(eqn, _past_overloads(own)),
            _line(eqn, [f for f in others if f[0].co_filename not in ours]) or library,
            tuple(name for name in names if not _NO_LAYER.search(name)),
            next((code.co_qualname for code in layers if code.co_name == "__call__"), ""),
            is_transposed(eqn),
            _RECOMPUTED in names,
            any(NAMING_FILE.search(code.co_filename) for code, _ in outside),
        )

    def inside(self, call: JaxprEqn) -> "Site":
        """This site, as it is seen from outside a call that contains it."""
        # The jit of a function like `jnp.where` is traced once, with its first caller's frames.
        return Site.of(call) if is_array_function(call) else self.within(Site.of(call))

    def within(self, outer: "Site") -> "Site":
        merged = Site._make(a or b for a, b in zip(self, outer, strict=True))
        return merged._replace(scopes=outer.scopes + self.scopes)

    @property
    def where(self) -> str:
        return self.line or self.framework_line

    @property
    def parameter(self) -> str:
        return next(iter(self.parameters), "")

    @property
    def layer(self) -> str:
        return "/".join(filter(None, (self.owner, *self.scopes)))

    @property
    def backward(self) -> bool:
        return self.transposed and not self.recomputed


def short_place(where: str) -> str:
    """A `file:line` without its folders."""
    return os.path.basename(where) if is_line(where) else where


def is_line(where: str) -> bool:
    return bool(re.fullmatch(r".+:\d+", where))


def is_transposed(eqn: JaxprEqn) -> bool:
    """Whether an equation is part of a backward pass."""
    stack = eqn.source_info.name_stack.stack
    return any((type(entry).__name__, entry.name) == ("Transform", "transpose") for entry in stack)


def _line(eqn: JaxprEqn, found: list[tuple[CodeType, int]]) -> str:
    if not found or not (traceback := eqn.source_info.traceback):
        return ""
    return f"{found[0][0].co_filename}:{traceback.code_addr2line(*found[0])}"


def _past_overloads(own: list[tuple[CodeType, int]]) -> list[tuple[CodeType, int]]:
    """Drops the inner frames that only implement an operator, for the line that uses it."""
    start = 0
    for depth, (code, at) in enumerate(own[1:], 1):
        callee = own[depth - 1][0].co_name
        if dis.opname[code.co_code[at]] in _OPERATORS or _OVERLOAD.fullmatch(callee):
            start = depth
        elif not _HELPER.match(callee):
            break
    return own[start:]
