"""Every difference between the supported versions of JAX."""

import contextlib
import importlib.util
import warnings
from collections.abc import Iterator
from typing import Any

import jax
from jax import lax

# Before 0.12 the CPU backend drops barriers before it fuses.
CPU_DROPS_BARRIERS = jax.__version_info__ < (0, 12, 0)


def manual_axes(x: Any) -> frozenset[str]:
    """The `shard_map` axes along which `x` differs."""
    kind = jax.typeof(x)
    return kind.manual_axis_type.varying if hasattr(kind, "manual_axis_type") else kind.vma


def vary(x: jax.Array, axes: frozenset[str]) -> jax.Array:
    """Marks `x` as differing along `shard_map` axes, over which its gradient is then summed."""
    if not (missing := tuple(sorted(axes - manual_axes(x)))):
        return x
    mark: Any = getattr(lax, "pcast", None)
    return mark(x, missing, to="varying") if mark else lax.pvary(x, missing)  # type: ignore[attr-defined]


def kernel_output(shape: tuple[int, ...], dtype: Any, like: Any) -> jax.ShapeDtypeStruct:
    """Describes a Pallas kernel's result, which in `shard_map` differs where `like` does."""
    kind = jax.typeof(like)
    name = "manual_axis_type" if hasattr(kind, "manual_axis_type") else "vma"
    return jax.ShapeDtypeStruct(
        shape,
        dtype,
        sharding=kind.sharding.update(spec=jax.P()) if manual_axes(like) else None,
        **{name: getattr(kind, name)},
    )


def has_triton() -> bool:
    """Pallas's Triton backend is deprecated since 0.11, and some later version will lack it."""
    return importlib.util.find_spec("jax.experimental.pallas.triton") is not None


@contextlib.contextmanager
def quiet_triton() -> Iterator[None]:
    """Hides that deprecation, about which our users can do nothing."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The Pallas Triton backend", DeprecationWarning)
        yield
