"""Chooses the backend that computes an operation, and whether it may use kernels."""

import contextlib
import contextvars
import functools
import os
import re
from collections.abc import Callable, Iterator, Sequence

import jax
from jax import lax
from jax.interpreters import mlir

from jaxlowp._checks import check_choice
from jaxlowp._jax import lowering
from jaxlowp._jax.compat import GPU_KERNELS
from jaxlowp._types import Tree
from jaxlowp.backends import cpu, gpu, gpu_rows, tpu
from jaxlowp.backends.kernels.trial import SWITCH
from jaxlowp.backends.xla import Xla
from jaxlowp.codec.scaling import divide_magnitudes

_SETTINGS = {"1": True, "on": True, "true": True, "0": False, "off": False, "false": False}
_suspended = contextvars.ContextVar("suspended", default=False)


@contextlib.contextmanager
def without_kernels() -> Iterator[None]:
    """Turns kernels off for programs that are lowered in this context and are not yet cached."""
    token = _suspended.set(True)
    try:
        yield
    finally:
        _suspended.reset(token)


def backend_for(
    platform: str, unsharded: bool, exported: bool = False, one_device: bool = False
) -> Xla:
    """Returns a platform's backend. Kernels need `unsharded`, since XLA cannot partition them."""
    if platform == "cpu":
        return cpu.Cpu(unsharded, shares_code=one_device and not exported)
    switched_on = _SETTINGS[check_choice(SWITCH, os.environ.get(SWITCH) or "1", _SETTINGS)]
    # An exported program may run on any device of its platform. Kernels index in 32 bits.
    allowed = switched_on and unsharded and not exported and not jax.config.jax_enable_x64
    allowed = allowed and not _suspended.get()
    if platform == "tpu":
        return tpu.Tpu(allowed and _devices_are(tpu.KINDS), device=_attached())
    if platform == "cuda":
        kernels = allowed and _devices_are(gpu.KINDS) and GPU_KERNELS
        # Splitting the sum of a sharded weight into parts could make XLA gather it.
        few_rows = gpu_rows.most_rows(_devices()[0].device_kind) if unsharded else 0
        return gpu.Gpu(kernels, device=_attached(), few_rows=few_rows)
    return Xla()


def _devices() -> Sequence[jax.Device | jax.sharding.AbstractDevice]:
    """The abstract device of the current mesh if it names one, or else the local devices."""
    described = jax.sharding.get_abstract_mesh().abstract_device
    return [described] if described else jax.local_devices()


def _attached() -> jax.Device | None:
    """An attached device of the kind that the program is compiled for, or None.

    A mesh of real devices also has an abstract device, so the two are matched by kind.
    """
    kind = _devices()[0].device_kind
    return next((device for device in jax.local_devices() if device.device_kind == kind), None)


def _devices_are(kinds: str) -> bool:
    return all(re.search(kinds, device.device_kind) for device in _devices())


def likely_backend(leaves: Sequence[jax.Array]) -> Xla:
    """Guesses the backend at trace time. If lowering chooses the same, the trace is reused."""
    kind = _devices()[0].device_kind
    platform = {"cpu": "cpu", "TPU": "tpu"}.get(kind.split()[0], "cuda")
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in leaves)]
    unsharded = all(lowering.partitions_nothing(mesh, mesh.manual_axes) for mesh in meshes)
    return backend_for(platform, unsharded, False, all(mesh.empty for mesh in meshes))


def platform_divide(top: jax.Array, bottom: jax.Array) -> jax.Array:
    """Divides float32 magnitudes exactly, with the hardware's division on a CPU.

    It uses none of our primitives, so users can call the codec inside their own Pallas kernels.
    """
    # In a TPU kernel, JAX 0.7.2 does not fall back to the default.
    portable = dict.fromkeys(("mosaic", "default"), divide_magnitudes)
    return lax.platform_dependent(top, bottom, cpu=cpu.divide, **portable)


def lowering_backends(ctx: mlir.LoweringRuleContext) -> dict[str, Xla]:
    """The backend for each platform that a program is being lowered for."""
    settings = lowering.is_unsharded(ctx), lowering.is_exported(ctx), lowering.is_on_one_device(ctx)
    return {name: backend_for(name, *settings) for name in lowering.platforms(ctx)}


def call_per_platform(
    backends: dict[str, Xla], impl: Callable[..., Tree], *leaves: jax.Array
) -> list:
    """Returns the leaves of `impl(backend, *leaves)`, for the platform that the program runs on."""
    impls = {platform: functools.partial(impl, b) for platform, b in backends.items()}
    if len(impls) > 1:
        return jax.tree.leaves(lax.platform_dependent(*leaves, **impls))
    return jax.tree.leaves(next(iter(impls.values()))(*leaves))
