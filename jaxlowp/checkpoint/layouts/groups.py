"""Finds which group of a compressed-tensors config a module is in, within limits of time."""

import functools
import math
import re
import time
from typing import Any

from jaxlowp._types import Settings
from jaxlowp.checkpoint.documents import expect

_SECONDS, _SECONDS_A_MODULE, _LONGEST_PATTERN = 2.0, 0.002, 1_000_000  # for all regular expressions


class Groups:
    """Finds each module's group. As in the library, a name beats a pattern, which beats a class."""

    def __init__(self, groups: list[Settings]) -> None:
        self.only, self.seconds = groups[0] if len(groups) == 1 else None, _SECONDS
        self.groups = {
            expect(target, str, "A target"): group
            for group in ([] if self.only else groups)
            for target in expect(group.get("targets"), list, "targets")
        }
        self.classes = [t for t in self.groups if t.isidentifier() and t[0].isupper()]

    @functools.cached_property
    def patterns(self) -> dict[str, Any]:
        return {t: _compile(t[3:]) for t in sorted(self.groups) if t.startswith("re:")}

    def group(self, module: str) -> Settings:
        if found := self.only or self.groups.get(module):
            return found
        patterns, start = self.patterns, time.perf_counter()
        self.seconds += _SECONDS_A_MODULE
        for target, pattern in patterns.items():
            try:
                left = self.seconds - (time.perf_counter() - start)
                matched = pattern.match(module, timeout=max(left, 1e-6))
            except TimeoutError:
                raise ValueError(
                    f"The target {target!r:.80} ran past the time limit for regular expressions."
                ) from None
            if matched:
                break
        else:
            if len(self.classes) != 1:
                raise ValueError(
                    f"No config group names it, and the classes {self.classes} do not settle it."
                )
            target = self.classes[0]
        self.seconds -= time.perf_counter() - start
        return self.groups[target]


def _compile(pattern: str) -> Any:
    import regex  # unlike `re`, it takes a time limit

    # Compiling has no time limit, and it writes out each counted repetition.
    counts = [int(n[:9]) for n in re.findall(r"\{(\d+)", pattern)]
    if len(pattern) * math.prod(max(n, 1) for n in counts) > _LONGEST_PATTERN:
        raise ValueError(f"The target {pattern!r:.80} is over the limit of size for a pattern.")
    try:
        return regex.compile(pattern)
    except (regex.error, RecursionError) as error:
        raise ValueError(f"A target is not a regular expression: {error}.") from None
