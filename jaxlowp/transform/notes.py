"""What a transformation did and did not do, and the warnings that follow from it."""

import dataclasses
import warnings
from collections.abc import Iterable, Sequence
from typing import TypeVar

from jaxlowp._types import Axes


@dataclasses.dataclass(frozen=True)
class WeightUse:
    """A weight reached a product, ragged product, convolution or lookup.

    Attributes:
        leaf: The leaf's index among the arguments.
        kind: Which of those it reached.
        axes: The leaf's axes that suit its blocks there.
        gives_activations: Whether the result is a layer's output, and not more weights.
    """

    leaf: int
    kind: str
    axes: Axes
    gives_activations: bool = True


@dataclasses.dataclass(frozen=True)
class Located:
    """A note about an operation, and the line of the user's code that made it."""

    operation: str
    line: str

    @property
    def where(self) -> str:
        return f"{self.operation} at {self.line}" if self.line else self.operation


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


Note = WeightUse | FloatFallback | Opaque | Changed | Unordered | TooNarrow
N = TypeVar("N", bound=Note)

_MOST_LISTED = 8  # calls in one warning


def of_kind(notes: Iterable[Note], kind: type[N]) -> list[N]:
    """The notes of one class, in order and without repeats."""
    return list(dict.fromkeys(note for note in notes if isinstance(note, kind)))


def warn_of_opaque_calls(
    notes: Iterable[Note], name: str, consequence: str, stacklevel: int = 5
) -> None:
    """Warns of the calls that the transformation `name` could not enter."""
    warn_of(notes, Opaque, f"{name} cannot look into these calls, so {consequence}", stacklevel)


def warn_of(notes: Iterable[Note], kind: type[Located], problem: str, stacklevel: int = 4) -> None:
    """Warns of `problem` if there are notes of that class, and lists their operations."""
    if positions := list(dict.fromkeys(note.where for note in notes if isinstance(note, kind))):
        warnings.warn(f"{problem}: {_listed(positions)}.", stacklevel=stacklevel)


def by_reason(reasons: dict[str, str]) -> str:
    """Lists leaves grouped by their reason, since a model's layers often share one."""
    groups: dict[str, list[str]] = {}
    for name, reason in reasons.items():
        groups.setdefault(reason, []).append(name or "params")
    return "; ".join(f"{', '.join(names)} ({reason})" for reason, names in groups.items())


def _listed(items: Sequence[str]) -> str:
    more = len(items) - _MOST_LISTED
    return "; ".join(items[:_MOST_LISTED]) + (f"; and {more} more" if more > 0 else "")
