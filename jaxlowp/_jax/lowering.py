"""Facts about a program that JAX knows only when it lowers it."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any

import jax
from jax.interpreters import mlir

from jaxlowp._types import Mesh


def platforms(ctx: mlir.LoweringRuleContext) -> Sequence[str]:
    return ctx.platforms or ctx.module_context.platforms


def is_exported(ctx: mlir.LoweringRuleContext) -> bool:
    return ctx.module_context.lowering_parameters.for_export


def is_unsharded(ctx: mlir.LoweringRuleContext) -> bool:
    """Whether the compiler will partition nothing, as on one device or inside `shard_map`."""
    if isinstance(axes := ctx.module_context.axis_context, mlir.SPMDAxisContext):
        return partitions_nothing(axes.mesh, axes.manual_axes)
    return is_on_one_device(ctx)


def is_on_one_device(ctx: mlir.LoweringRuleContext) -> bool:
    axes = ctx.module_context.axis_context
    return isinstance(axes, mlir.ShardingContext) and axes.num_devices == 1


def partitions_nothing(mesh: Mesh, manual_axes: Collection[str]) -> bool:
    return set(manual_axes) == set(mesh.axis_names) or (mesh.size == 1 and not manual_axes)


def is_transposed(value: Any) -> bool:
    """Whether a lowered array comes from swapping the last two axes of another."""
    source: Any = getattr(value.owner, "operation", None)  # an argument has none
    if source is None or source.name != "stablehlo.transpose":
        return False
    *leading, row, column = source.attributes["permutation"]
    return [*leading, column, row] == list(range(len(leading) + 2))


def has_kernel(program: jax.stages.Lowered) -> bool:
    """Whether it calls Pallas, on any platform. JAX names each operation after its primitive."""
    return 'pallas_call"' in program.as_text(debug_info=True)


def for_any_libtpu(ctx: Any) -> Any:
    """Returns a lowering context that serializes TPU kernels in the older format of exports.

    Without a TPU attached, JAX 0.12.2 would write a format that its own libtpu cannot read. With
    one, JAX asks the installed libtpu which format it reads.
    """
    module = ctx.module_context
    if jax.__version_info__ < (0, 12, 2) or "tpu" not in module.platforms:
        return ctx
    if jax.default_backend() == "tpu":
        return ctx
    settings = dataclasses.replace(module.lowering_parameters, for_export=True)
    return ctx.replace(module_context=module.replace(lowering_parameters=settings))
