"""The trial: a kernel is used on a device only after it has compiled and matched XLA there."""

import concurrent.futures
import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import numpy as np

from jaxlowp._jax.compat import enable_x64, quiet_triton, versions
from jaxlowp._types import Tree
from jaxlowp._warnings import warn
from jaxlowp.backends.kernels.samples import SAMPLES, Expected, KernelSample
from jaxlowp.backends.xla import Xla
from jaxlowp.quant.scheme import Scheme

SWITCH = "JAXLOWP_KERNELS"
_LONGEST_CAUSE = 500  # characters; a compiler may quote the whole kernel


class Failure(NamedTuple):
    kernel: str
    scheme: Scheme
    cause: str


Kind = tuple[str, Xla, KernelSample]
_compiled: dict[Kind, set[tuple]] = {}  # for each kind that matched XLA, the shapes that compiled
_failures: dict[Kind, Failure] = {}
_lock = threading.Lock()


def failures() -> list[Failure]:
    """The kernels that have failed in this process."""
    return list(_failures.values())


def passes(
    name: str, kernel: Callable, xla: Xla, device: jax.Device, args: tuple, static: dict[str, Tree]
) -> bool:
    """Whether `kernel(*args, **static)` may stand in for `xla`. The arguments may be tracers.

    Each sample is compared once. Each new shape is compiled, since it decides the memory needed.
    """
    sample = SAMPLES[name].like(*args, **static)
    kind, shapes = (name, xla, sample), tuple(x.shape for x in jax.tree.leaves(args))
    with _lock:
        known = kind in _failures
        if not known and shapes not in _compiled.get(kind, ()):
            like = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), args)
            fn = functools.partial(kernel, **static)
            compare = None if kind in _compiled else functools.partial(sample.expected, xla)
            # A new thread is outside the caller's trace, mesh and axis names.
            with concurrent.futures.ThreadPoolExecutor(1) as thread:
                cause = thread.submit(_find_fault, fn, like, compare, device).result()
            if cause is None:
                _compiled.setdefault(kind, set()).add(shapes)
            else:
                title = f"{name} kernel for {sample.weight}"
                _failures[kind] = Failure(title, sample.weight.scheme, cause)
        failure = _failures.get(kind)
    if failure is None:
        return True
    message = (
        f"jaxlowp's {failure.kernel} failed its trial on {device.device_kind} "
        f"({versions(device)}): {failure.cause}"
    )
    if jax.process_count() > 1:
        raise RuntimeError(
            f"{message}\nProcesses must all compile the same program, so this one cannot fall back "
            f"to XLA alone. Set {SWITCH}=0 for all of them."
        )
    if not known:
        advice = f"XLA is used instead. Please report this; {SWITCH}=0 turns all kernels off."
        warn(f"{message}\n{advice}")
    return False


def _find_fault(
    kernel: Callable, like: tuple, expect: Callable[[], Expected] | None, device: jax.Device
) -> str | None:
    step = f"compiling it for shapes {[x.shape for x in jax.tree.leaves(like)]}"
    try:
        with _default_settings(device):
            jax.jit(kernel).lower(*like).compile()
            if expect is None:
                return None
            step = "running XLA on a sample"
            expected = expect()
            step = "running it on a sample"
            return _difference(jax.jit(kernel)(*expected.args), expected)
    except Exception as error:  # Pallas and the compilers raise every kind
        text = " ".join(str(error).split())[:_LONGEST_CAUSE]
        return f"{step} raised {type(error).__name__}: {text}"


@contextlib.contextmanager
def _default_settings(device: jax.Device) -> Iterator[None]:
    """Restores JAX's defaults, since a new thread still sees the user's global settings."""
    with (
        jax.default_device(device),
        jax.transfer_guard("allow"),
        jax.disable_jit(False),
        jax.debug_nans(False),
        jax.debug_infs(False),
        jax.numpy_rank_promotion("allow"),
        enable_x64(False),
        np.errstate(all="ignore"),
        quiet_triton(),
    ):
        yield


def _difference(result: Tree, expected: Expected) -> str | None:
    """Describes the first mismatch, or returns None.

    Without a tolerance, signs of zero must match. NaN payloads never need to.
    """
    pairs = zip(jax.tree.leaves_with_path(result), jax.tree.leaves(expected.result), strict=True)
    for (path, ours), theirs in pairs:
        got, want = (np.asarray(v).astype(np.float64) for v in (ours, theirs))
        same = (got == want) & (np.signbit(got) == np.signbit(want))
        if expected.tolerance is not None:
            same |= np.isfinite(want) & (np.abs(got - want) <= expected.tolerance)
        if (wrong := ~same & ~(np.isnan(got) & np.isnan(want))).any():
            first = tuple(np.argwhere(wrong)[0].tolist())
            position = f"result{jax.tree_util.keystr(path)}{list(first)}"
            count = f"{wrong.sum()} of {wrong.size} values differ from XLA's"
            return f"{count}; {position} is {got[first]}, not {want[first]}"
    return None
