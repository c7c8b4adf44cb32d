"""What a transformation did and did not do, and the warnings that follow from it."""

import dataclasses
from collections.abc import Iterable
from typing import Any, Self, TypeVar

from jax.extend.core import JaxprEqn

from jaxlowp._jax.jaxprs import operation_name
from jaxlowp._types import Axes
from jaxlowp._warnings import warn
from jaxlowp.program.sites import Site


@dataclasses.dataclass(frozen=True)
class WeightUse:
    """A weight reached a product, ragged product, convolution or lookup.

    Attributes:
        leaf: The leaf's index among the arguments.
        kind: Which of those it reached.
        axes: The leaf's axes that suit its blocks there.
        gives_activations: Whether the result is a layer's output, and not more weights.
        multiplied_as: The two operands of a product, and what the device multiplies them in.
        spared: Whether it is under `full_precision`.
    """

    leaf: int
    kind: str
    axes: Axes
    gives_activations: bool = True
    multiplied_as: str = ""
    spared: bool = False


@dataclasses.dataclass(frozen=True)
class Located:
    """A note about an operation, and where that is."""

    operation: str
    site: Site

    @classmethod
    def at(cls, eqn: JaxprEqn, *fields: Any) -> Self:
        return cls(operation_name(eqn), Site.of(eqn), *fields)

    @property
    def where(self) -> str:
        return f"{self.operation} at {self.site.where}" if self.site.where else self.operation


@dataclasses.dataclass(frozen=True)
class FloatFallback(Located):
    """An operation needed a weight as floats.

    Attributes:
        leaf: The leaf's index among the arguments.
        shape: That of the part that was needed.
        decoded: Whether the weight was packed until then.
        as_bias: Whether it served as a bias or a norm's scale, which should stay float.
    """

    leaf: int
    shape: tuple[int, ...]
    decoded: bool
    as_bias: bool


@dataclasses.dataclass(frozen=True)
class Requantized:
    """An argument was updated as floats, and all of it was quantized again."""

    leaf: int


@dataclasses.dataclass(frozen=True)
class Opaque(Located):
    """The rules would have changed something inside a call that the interpreter cannot enter."""


@dataclasses.dataclass(frozen=True)
class Changed:
    """The rules changed an equation."""


@dataclasses.dataclass(frozen=True)
class Unordered(Located):
    """A sum that does not use the accumulator that was asked for."""


@dataclasses.dataclass(frozen=True)
class TooNarrow(Located):
    """An operation whose dtype cannot hold the format that it was rounded to."""


@dataclasses.dataclass(frozen=True)
class LostConstant(Located):
    """A constant that overflows the format or vanishes in it. Its `operation` is the value."""


@dataclasses.dataclass(frozen=True)
class Switched:
    """The run-time flag at this position decides whether something is rounded."""

    position: int


Note = (
    WeightUse
    | FloatFallback
    | Requantized
    | Opaque
    | Changed
    | Unordered
    | TooNarrow
    | LostConstant
    | Switched
)
N = TypeVar("N", bound=Note)

_MOST_LISTED = 8  # calls in one warning


def of_kind(notes: Iterable[Note], kind: type[N]) -> list[N]:
    """The notes of one class, in order and without repeats."""
    return list(dict.fromkeys(note for note in notes if isinstance(note, kind)))


def warn_of_opaque_calls(notes: Iterable[Note], name: str, consequence: str) -> None:
    """Warns of the calls that the transformation `name` could not enter."""
    warn_of(notes, Opaque, f"{name} cannot look into these calls, so {consequence}")


def warn_of(notes: Iterable[Note], kind: type[Located], problem: str) -> None:
    """Warns of `problem` if there are notes of that class, and lists their operations."""
    if places := list(dict.fromkeys(note.where for note in notes if isinstance(note, kind))):
        more = [f"and {len(places) - _MOST_LISTED} more"] if len(places) > _MOST_LISTED else []
        warn(f"{problem}: {'; '.join(places[:_MOST_LISTED] + more)}.")


def by_reason(reasons: Iterable[tuple[str, str]]) -> str:
    """Lists the names of leaves grouped by their reason, since a model's layers often share one."""
    groups: dict[str, list[str]] = {}
    for name, reason in reasons:
        groups.setdefault(reason, []).append(name or "params")
    return "; ".join(f"{', '.join(names)} ({reason})" for reason, names in groups.items())
