"""Operations as primitives, whose backend is chosen when they are lowered.

While a function is traced, JAX does not yet know its platform, whether it will be partitioned, or
whether it is being exported.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxlowp._jax.compat import quiet_triton
from jaxlowp._jax.jaxprs import Operation
from jaxlowp._jax.lowering import for_any_libtpu
from jaxlowp._types import Tree
from jaxlowp.backends.cpu import Cpu
from jaxlowp.backends.xla import Xla
from jaxlowp.ops.choose import call_per_platform, likely_backend, lowering_backends
from jaxlowp.ops.meshes import is_explicit, result_type, with_out_types
from jaxlowp.quant.recipe import Role

Implementation = Callable[..., Tree]  # Called as `impl(backend, *pytrees)`.


def backend_primitive(
    name: str, rewrite: Callable[..., Implementation] = lambda *_, impl, **__: impl
) -> Primitive:
    """Makes a primitive for `bind_with_backend`.

    `rewrite` sees the lowered operands, and may replace `impl`.
    """
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_abstract_eval(lambda *_, likely, **__: likely.out_avals)

    @primitive.def_impl
    def run_eagerly(*leaves: jax.Array, **params: Any) -> list[jax.Array]:
        with jax.disable_jit(False):
            return jax.jit(functools.partial(primitive.bind, **params))(*leaves)

    def lower(ctx: mlir.LoweringRuleContext, *values: Any, **params: Any) -> Any:
        impl, backends = rewrite(*values, **params), lowering_backends(ctx)
        run = functools.partial(call_per_platform, backends, impl)
        with quiet_triton(), jax.numpy_rank_promotion("allow"):
            return mlir.lower_fun(run)(for_any_libtpu(ctx), *values)

    # JAX would wrap a cached rule in a function, and hide where its operands come from.
    mlir.register_lowering(primitive, lower, cacheable=False)
    return primitive


def bind_with_backend(
    primitive: Primitive, impl: Implementation, *args: Tree, **params: Any
) -> Tree:
    """Binds a primitive that computes `impl(backend, *args)` with the backend chosen at lowering.

    `impl` is traced once now, with the likely backend, to find the types of its results.
    """
    leaves, structure = jax.tree.flatten(args)

    @functools.partial(jax.jit, static_argnames="backend")
    def flat(backend: Xla, *leaves: jax.Array) -> Tree:
        # Implementations rely on broadcasting, whatever the user has configured.
        with jax.numpy_rank_promotion("allow"):
            return impl(backend, *jax.tree.unflatten(structure, leaves))

    guess = functools.partial(flat, likely_backend(leaves))
    likely, result = jax.make_jaxpr(guess, return_shape=True)(*leaves)
    results = jax.tree.structure(result)
    outputs = primitive.bind(*leaves, impl=flat, likely=likely, results=results, **params)
    return jax.tree.unflatten(results, outputs)


def dispatch_to_backend(
    impl: Implementation, *args: Tree, purpose: Role | Operation | None = None
) -> Tree:
    """Computes `impl(backend, *args)` with the backend chosen at lowering. It has no gradient.

    `purpose` tells `audit` that it quantizes its first argument in that role, or tells a remat
    policy that it stands for that operation.
    """

    def typed(backend: Xla, *args: Tree) -> Tree:
        like = result_type(functools.partial(impl, Xla()), *args) if is_explicit(args) else None
        return with_out_types(functools.partial(impl, backend), like)(*args)

    return bind_with_backend(_dispatched, typed, *args, purpose=purpose)


def compiled_once(fn: Callable, arrays: dict[str, Tree], **static: Hashable) -> Tree:
    """`fn(**arrays, **static)`, whose like calls share their code on a CPU. It has no gradient."""
    likely = likely_backend(jax.tree.leaves(arrays))
    if not (isinstance(likely, Cpu) and likely.shares_code):
        return fn(**arrays, **static)
    return dispatch_to_backend(lambda on, given: on.compiled_once(fn, **static)(**given), arrays)


def without_gradient(outputs: Sequence[jax.Array]) -> tuple[Sequence[jax.Array], list[ad.Zero]]:
    return outputs, [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in outputs]


def _batch(
    leaves: Sequence[jax.Array],
    axes: Sequence[int | None],
    *,
    impl: Implementation,
    purpose: Any,
    **_: Any,
) -> tuple[list[jax.Array], list[int]]:
    if isinstance(purpose, Role) and axes[0]:  # so that the input has the layout of the result
        leaves, axes = [jnp.moveaxis(leaves[0], axes[0], 0), *leaves[1:]], [0, *axes[1:]]

    def mapped(backend: Xla, *leaves: jax.Array) -> Tree:
        return jax.vmap(functools.partial(impl, backend), tuple(axes))(*leaves)

    outputs = jax.tree.leaves(bind_with_backend(_dispatched, mapped, *leaves, purpose=purpose))
    return outputs, [0] * len(outputs)


_dispatched = backend_primitive("jaxlowp_dispatched")
ad.primitive_jvps[_dispatched] = lambda x, _, **p: without_gradient(_dispatched.bind(*x, **p))
batching.primitive_batchers[_dispatched] = _batch
