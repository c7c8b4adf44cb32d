"""Operations as primitives, whose backend is chosen when they are lowered.

While a function is traced, JAX does not yet know its platform, whether it will be partitioned, or
whether it is being exported.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxlowp._compat import for_any_libtpu, quiet_triton
from jaxlowp._types import Tree
from jaxlowp.backends.xla import Xla
from jaxlowp.ops.choose import likely_backend, lowering_backends, on_each
from jaxlowp.ops.meshes import is_explicit, on_auto_axes, result_type

Form = Callable[..., Tree]  # of a backend, then pytrees of arrays


def operation(name: str, rewrite: Callable[..., Form] = lambda *_, form, **__: form) -> Primitive:
    """A primitive for `bind`. `rewrite` may replace its form, having seen the lowered operands."""
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_abstract_eval(lambda *_, likely, **__: likely.out_avals)

    @primitive.def_impl
    def run_eagerly(*leaves: jax.Array, **params: Any) -> list[jax.Array]:
        with jax.disable_jit(False):
            return jax.jit(functools.partial(primitive.bind, **params))(*leaves)

    def lower(ctx: mlir.LoweringRuleContext, *values: Any, **params: Any) -> Any:
        form, backends = rewrite(*values, **params), lowering_backends(ctx)

        def run(*leaves: jax.Array) -> list[jax.Array]:
            return jax.tree.leaves(on_each(backends, form, *leaves))

        with quiet_triton(), jax.numpy_rank_promotion("allow"):
            return mlir.lower_fun(run)(for_any_libtpu(ctx), *values)

    # JAX would wrap a cached rule in a function, and hide where its operands come from.
    mlir.register_lowering(primitive, lower, cacheable=False)
    return primitive


def bind(primitive: Primitive, form: Form, *args: Tree, **params: Any) -> Tree:
    """Stages `form(backend, *args)`, for the backend that lowering will choose."""
    leaves, structure = jax.tree.flatten(args)

    @functools.partial(jax.jit, static_argnames="backend")
    def flat(backend: Xla, *leaves: jax.Array) -> Tree:
        with jax.numpy_rank_promotion("allow"):  # forms broadcast, whatever the user has set
            return form(backend, *jax.tree.unflatten(structure, leaves))

    guess = functools.partial(flat, likely_backend(leaves))
    likely, result = jax.make_jaxpr(guess, return_shape=True)(*leaves)
    outputs = primitive.bind(*leaves, form=flat, likely=likely, **params)
    return jax.tree.unflatten(jax.tree.structure(result), outputs)


def scheduled(form: Form, *args: Tree) -> Tree:
    """`form(backend, *args)`, on whichever backend the program gets. It passes no gradient."""

    def typed(backend: Xla, *args: Tree) -> Tree:
        like = result_type(functools.partial(form, Xla()), *args) if is_explicit(args) else None
        return on_auto_axes(functools.partial(form, backend), like)(*args)

    return bind(_scheduled, typed, *args)


def without_gradient(outputs: Sequence[jax.Array]) -> tuple[Sequence[jax.Array], list[ad.Zero]]:
    return outputs, [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in outputs]


def _map(
    leaves: Sequence[jax.Array], axes: Sequence[int | None], *, form: Form, **_: Any
) -> tuple[list[jax.Array], list[int]]:
    def mapped(backend: Xla, *leaves: jax.Array) -> Tree:
        return jax.vmap(functools.partial(form, backend), tuple(axes))(*leaves)

    outputs = jax.tree.leaves(bind(_scheduled, mapped, *leaves))
    return outputs, [0] * len(outputs)


_scheduled = operation("jaxlowp_scheduled")
ad.primitive_jvps[_scheduled] = lambda x, _, **p: without_gradient(_scheduled.bind(*x, **p))
batching.primitive_batchers[_scheduled] = _map
