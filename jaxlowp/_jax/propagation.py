"""Hints for the compiler's sharding propagation. They do nothing in an unpartitioned program."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy
from jax.interpreters import mlir

from jaxlowp._jax.lowering import is_exported, is_unsharded
from jaxlowp._types import Tree

_BACKWARD = 2  # in Shardy's `PropagationDirection`


def sharded_by_use(tree: Tree) -> Tree:
    """Makes the compiler reshard arrays here, to the sharding that their consumers need."""
    return jax.tree.map(_BY_USE.bind, tree)


def sharded_like(y: jax.Array, model: Callable[..., jax.Array], *args: Tree) -> jax.Array:
    """Gives `y` the sharding that `model(*args)` would get, without computing that."""
    leaves, structure = jax.tree.flatten(args)
    return _LIKE.bind(
        y, *leaves, model=lambda *leaves: model(*jax.tree.unflatten(structure, leaves))
    )


def _propagates(ctx: mlir.LoweringRuleContext) -> bool:
    shardy = jax.config.values.get("jax_use_shardy_partitioner", True)
    # The old pmap compiles one program for each device, with no partitioner.
    partitioned = isinstance(
        ctx.module_context.axis_context, mlir.SPMDAxisContext | mlir.ShardingContext
    )
    return shardy and partitioned and not (is_unsharded(ctx) or is_exported(ctx))


def _lower_by_use(ctx: mlir.LoweringRuleContext, x: Any) -> list:
    if not _propagates(ctx):
        return [x]
    direction = ir.IntegerAttr.get(ir.IntegerType.get_signless(32), _BACKWARD)
    return [sdy.PropagationBarrierOp(x, direction).result]


def _lower_like(ctx: mlir.LoweringRuleContext, y: Any, *leaves: Any, model: Callable) -> Any:
    def select(y: jax.Array, *leaves: jax.Array) -> jax.Array:
        # XLA folds the constant condition only after propagating shardings, and then drops the
        # unused branch. `shard_alike` would also tie together all the calls of one jitted function.
        return lax.select(sharded_by_use(np.True_), y, model(*leaves))

    return (
        mlir.lower_fun(select, multiple_results=False)(ctx, y, *leaves) if _propagates(ctx) else [y]
    )


def _identity(name: str, lower: Callable) -> Primitive:
    """Makes an identity primitive. It is only bound during lowering, so it needs no other rules."""
    primitive = Primitive(name)
    primitive.def_abstract_eval(lambda x, *_, **__: x)
    mlir.register_lowering(primitive, lower, cacheable=False)
    return primitive


_BY_USE = _identity("jaxlowp_sharded_by_use", _lower_by_use)
_LIKE = _identity("jaxlowp_sharded_like", _lower_like)
