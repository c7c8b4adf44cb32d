"""Checks the bits that the current device computes against references on the host."""

import dataclasses
import itertools
from collections.abc import Iterable
from typing import NamedTuple

import jax
import numpy as np

from jaxlowp._display import Table, Tabular, progress_bar
from jaxlowp.analysis.verify import cases
from jaxlowp.backends.kernels import trial
from jaxlowp.formats.names import FORMATS, FormatLike, get_format
from jaxlowp.quant.scheme import PRESETS


class Check(NamedTuple):
    """The outcome for one format or scheme, or a kernel that failed its trial."""

    name: str
    values: int
    mismatches: int
    first_mismatch: str | None


@dataclasses.dataclass(frozen=True, repr=False)
class Verification(Tabular):
    """What `verify` found. It prints as a table, and is true if nothing differed."""

    device: str
    checks: tuple[Check, ...]

    def __bool__(self) -> bool:
        return not any(check.mismatches for check in self.checks)

    def table(self) -> Table:
        rows = [
            (c.name, c.first_mismatch or "ok", f"{c.values:,}", f"{c.mismatches:,}")
            for c in self.checks
        ]
        return Table(self.device, ["format", "result", "values", "mismatches"], rows, labels=2)


def device_name() -> str:
    device = jax.devices()[0]
    return f"{device.device_kind} ({device.platform}), jax {jax.__version__}"


def verify(
    formats: Iterable[FormatLike] | FormatLike | None = None,
    *,
    exhaustive: bool = False,
    progress: bool = True,
) -> Verification:
    """Checks the codecs, the scaled division, the presets and their products on the default device.

    The inputs are every value and midpoint with their neighbours, subnormals, infinities, NaN and
    random bits, in every deterministic mode. Signs of zero count; NaN payloads do not. Above 16
    bits, the values are a sample from each binade.
    Presets are tried along both axes of a matrix, in bfloat16 and float32 and with stochastic
    rounding. That uses the device's kernels, and one that failed its trial counts as a mismatch.
    A product may differ by the rounding of its sum, and of float32 operands on a GPU or TPU.

    Args:
        formats: The formats to check, with the presets that use them. By default, all that
            `jaxlowp formats` lists.
        exhaustive: Whether to also round all 2**32 float32 patterns to nearest in each format.
        progress: Whether to show a progress bar.

    Examples:
        >>> bool(lp.verify("int2"))
        True
    """
    specs = FORMATS if formats is None else formats
    chosen = [get_format(s) for s in ([specs] if isinstance(specs, FormatLike) else specs)]
    if not chosen:
        raise ValueError("formats must name one or more formats.")
    schemes = [s for s in PRESETS.values() if s.element in chosen]
    steps = len(schemes) + len(chosen) * (1 + exhaustive * len(cases.ALL_PATTERNS))
    checks = []
    with progress_bar("Verifying", steps, progress) as advance, np.errstate(all="ignore"):
        for fmt in chosen:
            sweep = cases.sweep_cases(fmt, advance) if exhaustive else ()
            checks.append(_tally(fmt.name, itertools.chain(cases.format_cases(fmt), sweep)))
            advance()
        for scheme in schemes:
            matrices = cases.matrix_cases(scheme, jax.default_backend() != "cpu")
            checks.append(_tally(scheme.name, itertools.chain(cases.rule_cases(scheme), matrices)))
            advance()
    # XLA stood in for these, so the checks above say nothing of them.
    failed = [failure for failure in trial.failures() if failure.scheme.element in chosen]
    checks += [Check(f.kernel, 1, 1, f"failed its trial: {f.cause}") for f in failed]
    return Verification(device_name(), tuple(checks))


def _tally(name: str, tried: Iterable[cases.Case]) -> Check:
    count, mismatches, first = 0, 0, None
    for call, x, got, want in tried:
        got, want = (np.asarray(v, np.float32).ravel() for v in (got, want))
        wrong = (got.view(np.uint32) != want.view(np.uint32)) & ~(np.isnan(got) & np.isnan(want))
        count, mismatches = count + wrong.size, mismatches + int(np.count_nonzero(wrong))
        if first is None and wrong.any():
            i = wrong.argmax()
            first = f"{call} of {x.reshape(wrong.size, -1)[i].tolist()}: {got[i]}, not {want[i]}"
    return Check(name, count, mismatches, first)
