"""Every difference between the supported versions of JAX."""

import contextlib
import functools
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.experimental
import jax.numpy as jnp
import numpy as np
from jax import lax

# Before 0.12 the CPU backend drops barriers before it fuses.
CPU_DROPS_BARRIERS = jax.__version_info__ < (0, 12, 0)
# Before 0.12 the CPU backend has no fast matmul of int8 matrices.
CPU_MULTIPLIES_INT8 = jax.__version_info__ >= (0, 12, 0)
# Older CPU backends compile some transposed bfloat16 matmuls that they then cannot run.
CPU_MULTIPLIES_BFLOAT16 = jax.__version_info__ >= (0, 12, 0)
# Before 0.12 the TPU compiler writes a broadcast to memory if it is then reshaped, as scales are
# when they are repeated over their blocks.
TPU_STORES_BROADCASTS = jax.__version_info__ < (0, 12, 0)

# `jnp.asarray` takes any pytree for a nested list, and fails obscurely on a `QuantizedArray`.
# Just before that, it looks for CUDA's array interface.
ARRAY_READS_LEAVES = jax.__version_info__ < (0, 8, 0)

# A scan on an Explicit mesh cannot stack what a gradient saves inside `auto_axes`.
SCAN_MIXES_MESHES = jax.__version_info__ < (0, 12, 0)

# The value of jit's `inline` that inlines during tracing. In newer JAX, True no longer does.
INLINE: Any = jax.Inline.JAX_EARLY if hasattr(jax, "Inline") else True

# Our GPU kernels use Pallas's Triton backend, which is gone in 0.12.2. They are checked from 0.11
# on: on 0.7.2 they cannot be compiled without a card.
GPU_KERNELS = (0, 11, 0) <= jax.__version_info__ < (0, 12, 2)

enable_x64: Any = (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64


def versions(device: jax.Device) -> str:
    """The versions of jaxlowp, JAX and the device's runtime, for a bug report."""
    ours = ", ".join(f"{name} {_version(name)}" for name in ("jaxlowp", "jax", "jaxlib"))
    return f"{ours}, runtime {' '.join(device.client.platform_version.split())}"


def _version(package: str) -> str:
    return sys.modules[package].__version__  # all three are imported, perhaps from a checkout


def outermost_jit(fn: Callable, **options: Any) -> Callable:
    """`jax.jit` for a function that is never called inside another trace.

    It avoids a bug before JAX 0.8.2: a large matmul on the CPU caches a repacked copy of an
    argument, reuses that for any later argument at the same address, and so gives wrong results.
    """

    @functools.cache
    def jitted() -> Callable:  # made late, since importing must not start a backend
        stale = jax.__version_info__ < (0, 8, 2) and jax.default_backend() == "cpu"
        settings = {"xla_cpu_use_xnnpack": False} if stale else None
        return jax.jit(fn, compiler_options=settings, **options)

    return lambda *args, **kwargs: jitted()(*args, **kwargs)


def jit_drops_carries() -> bool:
    """Whether jit drops a scan of which only the carry is used, as it does under `jax_scan3`."""
    return bool(jax.config.values.get("jax_scan3"))


def scan(step: Callable, carry: Any, xs: jax.Array) -> tuple[Any, Any]:
    """A `lax.scan` that jit never drops, for loops that are never differentiated."""
    if not jit_drops_carries():
        return lax.scan(step, carry, xs)

    def advance(state: tuple) -> tuple:
        i, carry, ys = state
        carry, y = step(carry, xs[i])
        return i + 1, carry, jax.tree.map(lambda stack, new: stack.at[i].set(new), ys, y)

    shapes = jax.eval_shape(step, carry, xs[0])[1]
    ys = jax.tree.map(lambda y: jnp.zeros((len(xs), *y.shape), y.dtype), shapes)
    return lax.while_loop(lambda state: state[0] < len(xs), advance, (0, carry, ys))[1:]


def manual_axes(x: jax.Array | np.ndarray) -> frozenset[str]:
    """The `shard_map` axes along which `x` differs."""
    return varying_axes(jax.typeof(x))


def varying_axes(aval: Any) -> frozenset[str]:
    return aval.manual_axis_type.varying if hasattr(aval, "manual_axis_type") else aval.vma


def vary(x: jax.Array, axes: frozenset[str]) -> jax.Array:
    """Marks `x` as differing along `shard_map` axes, over which its gradient is then summed."""
    if not (missing := tuple(sorted(axes - manual_axes(x)))):
        return x
    mark: Any = getattr(lax, "pcast", None)
    return mark(x, missing, to="varying") if mark else lax.pvary(x, missing)  # type: ignore[attr-defined]


def kernel_output(
    shape: tuple[int, ...], dtype: jax.typing.DTypeLike, like: jax.Array
) -> jax.ShapeDtypeStruct:
    """Describes a Pallas kernel's result, which in `shard_map` differs where `like` does."""
    aval = jax.typeof(like)
    name = "manual_axis_type" if hasattr(aval, "manual_axis_type") else "vma"
    return jax.ShapeDtypeStruct(
        shape,
        dtype,
        sharding=aval.sharding.update(spec=jax.P()) if manual_axes(like) else None,
        **{name: getattr(aval, name)},
    )


@contextlib.contextmanager
def quiet_triton() -> Iterator[None]:
    """Hides Triton's deprecation, about which our users can do nothing."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The Pallas Triton backend", DeprecationWarning)
        yield


def not_inlined(fn: Callable) -> Callable:
    """`jax.jit`, which XLA optimizes once for all its calls on a CPU. Older JAX inlines it."""
    late: dict = {"inline": jax.Inline.XLA_LATE} if hasattr(jax, "Inline") else {}
    return jax.jit(fn, **late)
