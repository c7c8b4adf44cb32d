"""The one chooser: which backend computes an operation, and whether it may use kernels.

While a function is traced, JAX does not yet know its platform, whether it will be partitioned, or
whether it is being exported. So an operation is a primitive, and is chosen when it is lowered.
"""

import functools
import os
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxlowp._checks import choose
from jaxlowp._compat import GPU_KERNELS, for_any_libtpu, quiet_triton
from jaxlowp.backends import cpu, gpu, tpu
from jaxlowp.backends.xla import Xla
from jaxlowp.codec.scaling import divide_magnitudes
from jaxlowp.ops.meshes import is_explicit, on_auto_axes, result_type

SWITCH = "JAXLOWP_KERNELS"
_SETTINGS = {"1": True, "on": True, "true": True, "0": False, "off": False, "false": False}

Form = Callable[..., Any]  # of a backend, then pytrees of arrays


def backend_for(platform: str, whole: bool, exported: bool = False) -> Xla:
    """`whole` says that each device holds its operands whole, as XLA cannot partition a kernel."""
    if platform == "cpu":
        return cpu.Cpu(whole)
    switched_on = _SETTINGS[choose(SWITCH, os.environ.get(SWITCH) or "1", _SETTINGS)]
    # An exported program may run on any device of its platform. Kernels index in 32 bits.
    allowed = switched_on and whole and not exported and not jax.config.jax_enable_x64
    if platform == "tpu":
        return tpu.Tpu(allowed and _devices_are(tpu.KINDS))
    if platform == "cuda":
        return gpu.Gpu(allowed and _devices_are(gpu.KINDS) and GPU_KERNELS)
    return Xla()


def _devices() -> Sequence[Any]:
    """The device that the program says it is for, or else those that it could run on."""
    described = jax.sharding.get_abstract_mesh().abstract_device
    return [described] if described else jax.local_devices()


def _devices_are(kinds: str) -> bool:
    return all(re.search(kinds, device.device_kind) for device in _devices())


def _likely_backend(leaves: Sequence[jax.Array]) -> Xla:
    """A guess while tracing. If lowering agrees, it need not trace again."""
    kind = _devices()[0].device_kind
    platform = {"cpu": "cpu", "TPU": "tpu"}.get(kind.split()[0], "cuda")
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in leaves)]
    return backend_for(platform, all(_is_whole(mesh, mesh.manual_axes) for mesh in meshes))


def _is_whole(mesh: Any, manual_axes: Any) -> bool:
    return set(manual_axes) == set(mesh.axis_names) or (mesh.size == 1 and not manual_axes)


def divider(top: jax.Array, bottom: jax.Array) -> jax.Array:
    """The codec's division. It is no primitive of ours, so that users' kernels can call it."""
    # In a TPU kernel, JAX 0.7.2 does not fall back to the default.
    portable = dict.fromkeys(("mosaic", "default"), divide_magnitudes)
    return lax.platform_dependent(top, bottom, cpu=cpu.divide, **portable)


def operation(name: str, rewrite: Callable[..., Form] = lambda *_, form, **__: form) -> Primitive:
    """A primitive for `bind`. `rewrite` may replace its form, having seen the lowered operands."""
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_abstract_eval(lambda *_, likely, **__: likely.out_avals)

    @primitive.def_impl
    def run_eagerly(*leaves: jax.Array, **params: Any) -> Any:
        with jax.disable_jit(False):
            return jax.jit(functools.partial(primitive.bind, **params))(*leaves)

    def lower(ctx: Any, *values: Any, **params: Any) -> Any:
        form, backends = rewrite(*values, **params), _backends(ctx)
        forms = {platform: functools.partial(form, b) for platform, b in backends.items()}

        def run(*leaves: jax.Array) -> list[jax.Array]:
            if len(forms) > 1:
                return jax.tree.leaves(lax.platform_dependent(*leaves, **forms))
            return jax.tree.leaves(next(iter(forms.values()))(*leaves))

        with quiet_triton(), jax.numpy_rank_promotion("allow"):
            return mlir.lower_fun(run)(for_any_libtpu(ctx), *values)

    # JAX would wrap a cached rule in a function, and hide where its operands come from.
    mlir.register_lowering(primitive, lower, cacheable=False)
    return primitive


def _backends(ctx: Any) -> dict[str, Xla]:
    """The backend for each platform that a program is being lowered for."""
    module = ctx.module_context
    if isinstance(axes := module.axis_context, mlir.SPMDAxisContext):
        whole = _is_whole(axes.mesh, axes.manual_axes)
    else:
        whole = isinstance(axes, mlir.ShardingContext) and axes.num_devices == 1
    exported = module.lowering_parameters.for_export
    return {name: backend_for(name, whole, exported) for name in ctx.platforms or module.platforms}


def bind(primitive: Primitive, form: Form, *args: Any, **params: Any) -> Any:
    """Stages `form(backend, *args)`, for the backend that lowering will choose."""
    leaves, structure = jax.tree.flatten(args)

    @functools.partial(jax.jit, static_argnames="backend")
    def flat(backend: Xla, *leaves: jax.Array) -> Any:
        with jax.numpy_rank_promotion("allow"):  # forms broadcast, whatever the user has set
            return form(backend, *jax.tree.unflatten(structure, leaves))

    guess = functools.partial(flat, _likely_backend(leaves))
    likely, result = jax.make_jaxpr(guess, return_shape=True)(*leaves)
    outputs = primitive.bind(*leaves, form=flat, likely=likely, **params)
    return jax.tree.unflatten(jax.tree.structure(result), outputs)


def scheduled(form: Form, *args: Any) -> Any:
    """`form(backend, *args)`, on whichever backend the program gets. It passes no gradient."""

    def typed(backend: Xla, *args: Any) -> Any:
        like = result_type(functools.partial(form, Xla()), *args) if is_explicit(args) else None
        return on_auto_axes(functools.partial(form, backend), like)(*args)

    return bind(_scheduled, typed, *args)


def without_gradient(outputs: Sequence[jax.Array]) -> tuple[Any, list[Any]]:
    return outputs, [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in outputs]


def _map(leaves: Sequence[jax.Array], axes: Sequence[Any], *, form: Form, **_: Any) -> Any:
    def mapped(backend: Xla, *leaves: jax.Array) -> Any:
        return jax.vmap(functools.partial(form, backend), tuple(axes))(*leaves)

    outputs = jax.tree.leaves(bind(_scheduled, mapped, *leaves))
    return outputs, [0] * len(outputs)


_scheduled = operation("jaxlowp_scheduled")
ad.primitive_jvps[_scheduled] = lambda x, _, **p: without_gradient(_scheduled.bind(*x, **p))
batching.primitive_batchers[_scheduled] = _map
