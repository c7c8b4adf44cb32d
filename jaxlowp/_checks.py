"""Checks of static arguments that every layer shares."""

import contextlib
import difflib
import importlib
import numbers
from collections.abc import Iterable, Iterator, Mapping
from types import ModuleType
from typing import TypeVar, cast

Name = TypeVar("Name", bound=str)
T = TypeVar("T")


def check_choice(what: str, name: object, choices: Iterable[Name]) -> Name:
    """Returns the choice that `name` spells in any letter case, or lists them in an error."""
    choices = list(choices)
    listed = f"Choose from: {', '.join(choices)}."
    if not isinstance(name, str):
        raise TypeError(f"{what} must be a name, not {name!r}. {listed}")
    folded = name.strip().lower()
    if folded in choices:
        return cast(Name, folded)
    nearest = difflib.get_close_matches(folded, choices, n=1, cutoff=0.5)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    raise ValueError(f"Unknown {what} {name!r}.{hint} {listed}")


def check_integer(what: str, value: object, low: int | None = None, high: int | None = None) -> int:
    """Returns `value` as an int, given that it is one and lies within the inclusive limits."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{what} must be an integer, not {value!r}.")
    number = int(value)
    if (low is not None and number < low) or (high is not None and number > high):
        limits = f"at least {low}" if high is None else f"from {low} to {high}"
        raise ValueError(f"{what} must be {limits}, not {number}.")
    return number


def check_batches(batches: Iterable[T]) -> list[T]:
    if isinstance(batches, Mapping):
        raise TypeError("batches must be a list of batches, but is one dict. Pass [batch].")
    if not (listed := list(batches)):
        raise ValueError("batches is empty, and at least one is needed.")
    return listed


@contextlib.contextmanager
def prefix_errors(name: object) -> Iterator[None]:
    """Puts a leaf's or a file's name in front of the errors raised about it."""
    try:
        yield
    except (TypeError, ValueError) as error:
        if not str(name) or str(error).startswith(f"{name}:"):
            raise
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"{name}: {error}") from error


def import_extra(module: str, name: str) -> ModuleType:
    """Imports a module that comes with one of the package's extras."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise ImportError(f"This needs the {name!r} extra: pip install {package}") from error


def broadcasts_to(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    pairs = zip(shape[::-1], target[::-1], strict=False)
    return len(shape) <= len(target) and all(size in (1, wanted) for size, wanted in pairs)
