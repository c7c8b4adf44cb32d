"""Describes each of JAX's higher-order primitives as one of a few kinds of call.

Primitives are matched by name, and their parameters differ between versions of JAX. Nothing
outside this file depends on either.
"""

import dataclasses
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeVar

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn

from jaxlowp._jax.jaxprs import (
    AnyJaxpr,
    bind_equation,
    open_jaxpr,
    operand_types,
    operation_name,
    walk,
)
from jaxlowp._types import Mesh

T = TypeVar("T")
Shardings = tuple[jax.sharding.Sharding | None, ...]


@dataclasses.dataclass(frozen=True)
class HigherOrder:
    """An equation that runs `body`."""

    body: AnyJaxpr

    @property
    def jaxprs(self) -> tuple[AnyJaxpr, ...]:
        return (self.body,)


@dataclasses.dataclass(frozen=True)
class Call(HigherOrder):
    """A plain call, such as a jit. It equals its body, apart from any shardings."""

    in_shardings: Shardings = ()
    out_shardings: Shardings = ()


@dataclasses.dataclass(frozen=True)
class Remat(HigherOrder):
    prevent_cse: bool
    policy: Callable | None


@dataclasses.dataclass(frozen=True)
class CustomDerivative(HigherOrder):
    """A `custom_jvp` or `custom_vjp` call. Its first `constants` inputs get no gradient."""

    has_jvp: bool
    constants: int = 0


@dataclasses.dataclass(frozen=True)
class CustomVmap(HigherOrder):
    pass


@dataclasses.dataclass(frozen=True)
class Scan(HigherOrder):
    """A `lax.scan`.

    `stacked` says of each input whether each step gets a slice of it. Of the other inputs, the last
    `carried` are the carry.
    """

    stacked: tuple[bool, ...]
    carried: int
    length: int
    reverse: bool
    unroll: int | bool

    def split(self, inputs: Sequence[T]) -> tuple[list[T], list[T], list[T]]:
        """Splits the inputs into the constants, the carry and the scanned arrays."""
        pairs = list(zip(inputs, self.stacked, strict=True))
        unsliced = [x for x, stacked in pairs if not stacked]
        first = len(unsliced) - self.carried
        return unsliced[:first], unsliced[first:], [x for x, stacked in pairs if stacked]

    def join(self, shared: Sequence[T], carry: Sequence[T], slices: Sequence[T]) -> list[T]:
        """Undoes `split`, giving the inputs of the body in their order."""
        kinds = iter([*shared, *carry]), iter(slices)
        return [next(kinds[stacked]) for stacked in self.stacked]


@dataclasses.dataclass(frozen=True)
class While(HigherOrder):
    test: AnyJaxpr
    test_constants: int
    body_constants: int

    @property
    def jaxprs(self) -> tuple[AnyJaxpr, ...]:
        return self.body, self.test

    def split(self, inputs: list[T]) -> tuple[list[T], list[T], list[T]]:
        """Splits the inputs into the condition's constants, the body's constants and the carry."""
        first, last = self.test_constants, self.test_constants + self.body_constants
        return inputs[:first], inputs[first:last], inputs[last:]


@dataclasses.dataclass(frozen=True)
class Cond(HigherOrder):
    """A `lax.cond` or `lax.switch`. `body` is its first branch."""

    others: tuple[AnyJaxpr, ...]

    @property
    def jaxprs(self) -> tuple[AnyJaxpr, ...]:
        return self.body, *self.others


@dataclasses.dataclass(frozen=True)
class ShardMap(HigherOrder):
    mesh: Mesh
    in_specs: tuple[jax.P, ...]
    out_specs: tuple[jax.P, ...]
    axis_names: frozenset[str]
    check_vma: bool


@dataclasses.dataclass(frozen=True)
class Pmap(HigherOrder):
    """A `pmap` in older JAX. Newer versions trace it as a jit of a `shard_map`."""

    axis_name: Hashable
    axis_size: int | None
    in_axes: tuple[int | None, ...]
    out_axes: tuple[int | None, ...]
    devices: tuple[jax.Device, ...] | None
    backend: str | None


def _body(eqn: JaxprEqn) -> AnyJaxpr:
    return next(eqn.params[name] for name in ("jaxpr", "call_jaxpr", "call") if name in eqn.params)


def _call(eqn: JaxprEqn) -> Call:
    shardings = (
        tuple(s if isinstance(s, jax.sharding.Sharding) else None for s in eqn.params.get(name, ()))
        for name in ("in_shardings", "out_shardings")
    )
    return Call(_body(eqn), *shardings)


def _remat(params: dict[str, Any]) -> Remat:
    prevent_cse = params["prevent_cse"]  # Either one flag for all operands, or one for each.
    prevents = prevent_cse if isinstance(prevent_cse, bool) else any(prevent_cse)
    return Remat(params["jaxpr"], prevents, params["policy"])


def _scan(eqn: JaxprEqn, params: dict[str, Any]) -> Scan:
    # The parameters that say what is stacked differ between versions of JAX; the ranks do not.
    def stacked(outside: Any, inside: Any) -> tuple[bool, ...]:
        return tuple(a.aval.ndim > b.aval.ndim for a, b in zip(outside, inside, strict=True))

    body = params["jaxpr"]
    carried = stacked(eqn.outvars, open_jaxpr(body).outvars).count(False)
    settings = (params[name] for name in ("length", "reverse", "unroll"))
    return Scan(body, stacked(eqn.invars, open_jaxpr(body).invars), carried, *settings)


def _while(eqn: JaxprEqn) -> While:
    names = "body_jaxpr", "cond_jaxpr", "cond_nconsts", "body_nconsts"
    return While(*(eqn.params[name] for name in names))


def _shard_map(eqn: JaxprEqn) -> ShardMap:
    params = eqn.params
    specs = tuple(params["in_specs"]), tuple(params["out_specs"])
    axes = params["newly_manual_axes" if "newly_manual_axes" in params else "manual_axes"]
    return ShardMap(_body(eqn), params["mesh"], *specs, axes, params["check_vma"])


def _pmap(eqn: JaxprEqn) -> Pmap:
    params = eqn.params
    size = params["global_axis_size"] if params["is_explicit_global_axis_size"] else None
    rest = (params[name] for name in ("in_axes", "out_axes", "devices", "backend"))
    return Pmap(_body(eqn), params["axis_name"], size, *rest)


def _hijax(eqn: JaxprEqn) -> HigherOrder | None:
    """A primitive of `jax.experimental.hijax` expands to others, and has rules of its own."""
    from jax.experimental import hijax

    primitive = eqn.params["_prim"]

    def expand(*inputs: jax.Array) -> Any:
        return primitive.expand(*primitive.in_tree.unflatten(inputs))

    match operation_name(eqn):
        case "RematTraced":
            return _remat(primitive.params)
        case "Scan3":
            return _scan(eqn, primitive.params)
        case "CheckpointName" | "CheckpointNameFwd":
            return None
    body = jax.make_jaxpr(expand)(*operand_types(eqn))
    if operation_name(eqn) == "Einsum":  # its derivative is that of its products
        return Call(body)
    has_jvp = (
        type(primitive).jvp is not hijax.HiPrim.jvp and operation_name(eqn) != "CustomVJPTraced"
    )
    return CustomDerivative(body, has_jvp)


_TABLE: dict[str, Callable[[JaxprEqn], HigherOrder | None]] = {
    **dict.fromkeys(("jit", "pjit", "closed_call", "core_call", "eval_jaxpr", "composite"), _call),
    **dict.fromkeys(("remat2", "checkpoint"), lambda eqn: _remat(eqn.params)),
    "custom_jvp_call": lambda eqn: CustomDerivative(_body(eqn), True, eqn.params["num_consts"]),
    "custom_vjp_call": lambda eqn: CustomDerivative(_body(eqn), False, eqn.params["num_consts"]),
    "custom_vmap_call": lambda eqn: CustomVmap(_body(eqn)),
    "scan": lambda eqn: _scan(eqn, eqn.params),
    "while": _while,
    "cond": lambda eqn: Cond(eqn.params["branches"][0], tuple(eqn.params["branches"][1:])),
    "shard_map": _shard_map,
    "xla_pmap": _pmap,
    "call_hi_primitive": _hijax,
}
# Calls that have no jaxpr to look into, and primitives that multiply matrices in their own way.
_FOREIGN_CALLS = {"call_exported", "call_tf", "ffi_call", "io_callback", "pure_callback"}
_FOREIGN_PRODUCTS = re.compile(
    r"bc\w+dot_general|(csr|coo)_(mat|spm)|scaled_(dot|matmul)|dot_product_attention"
    r"|dot_general_ext|symmetric_product"
)


def as_call(eqn: JaxprEqn) -> HigherOrder | None:
    """What an equation runs, if the table lists it."""
    read = _TABLE.get(eqn.primitive.name)
    return read(eqn) if read else None


def as_solver(eqn: JaxprEqn) -> CustomDerivative:
    """What a `custom_linear_solve` runs, or else a primitive whose implementation is plain JAX.

    Its derivative is another solve, and not that of these steps.
    """

    def solve(*inputs: jax.Array) -> Sequence[jax.Array]:
        if eqn.primitive.name != "custom_linear_solve":
            outputs = eqn.primitive.impl(*inputs, **eqn.params)
            return outputs if eqn.primitive.multiple_results else [outputs]
        counts = eqn.params["const_lengths"]
        constants = inputs[counts.matvec + counts.vecmat :][: counts.solve]
        given = [*constants, *inputs[sum(counts) :]]
        return walk(eqn.params["jaxprs"].solve, given, lambda e, xs: bind_equation(e, *xs))

    with eqn.ctx.manager:
        return CustomDerivative(jax.make_jaxpr(solve)(*operand_types(eqn)), has_jvp=True)


def combiner(eqn: JaxprEqn) -> list[str]:
    """The operations with which a generic `reduce` or `reduce_window` combines two elements."""
    is_generic = eqn.primitive.name in ("reduce", "reduce_window")
    return [e.primitive.name for e in equations([eqn.params["jaxpr"]])] if is_generic else []


def inner_jaxprs(eqn: JaxprEqn) -> Sequence[AnyJaxpr]:
    """Returns the jaxprs inside an equation, even if the table does not list its primitive."""
    if call := as_call(eqn):
        return call.jaxprs
    # The jaxpr in our own primitives is only a guess at the implementation.
    if eqn.primitive.name.startswith("jaxlowp_"):
        return ()
    params = (p for v in eqn.params.values() for p in (v if isinstance(v, tuple) else [v]))
    return [p for p in params if isinstance(p, Jaxpr | ClosedJaxpr)]


def outer_equations(jaxpr: AnyJaxpr) -> Sequence[JaxprEqn]:
    return open_jaxpr(jaxpr).eqns


def equations(
    jaxprs: Sequence[AnyJaxpr], skip: Callable[[JaxprEqn], bool] = lambda _: False
) -> Iterator[JaxprEqn]:
    """Yields the equations at any depth, leaving out those that `skip` accepts and their bodies."""
    for jaxpr in jaxprs:
        for eqn in outer_equations(jaxpr):
            if not skip(eqn):
                yield eqn
                yield from equations(inner_jaxprs(eqn), skip)


def is_foreign_product(eqn: JaxprEqn) -> bool:
    """Whether it multiplies matrices with neither JAX's usual primitives nor a jaxpr."""
    if eqn.primitive.name == "call_exported":
        return bool(re.search("dot_general|convolution", eqn.params["exported"].mlir_module()))
    return bool(_FOREIGN_PRODUCTS.match(eqn.primitive.name))


def is_opaque(eqn: JaxprEqn) -> bool:
    """Whether an equation that `as_call` does not know runs code that cannot be interpreted."""
    if eqn.primitive.name.startswith(("scatter", "reduce")):  # their jaxprs combine two scalars
        return False
    foreign = eqn.primitive.name in _FOREIGN_CALLS or is_foreign_product(eqn)
    return foreign or bool(inner_jaxprs(eqn))


def forwarded(jaxpr: AnyJaxpr) -> list[int | None]:
    """For each output, the index of the input that it passes on unchanged, or None.

    It looks through calls and scans.
    """

    def step(eqn: JaxprEqn, inputs: list[int | None]) -> list[int | None]:
        match call := as_call(eqn):
            case Call() | Remat():
                return walk(call.body, inputs, step, lambda *_: None)
            case Scan():
                _, carry, stacked = call.split(range(len(inputs)))
                positions = forwarded(call.body)
                kept = [
                    i if i == position else None
                    for i, position in zip(carry, positions, strict=False)
                ]
                kept += [
                    position if position in stacked else None
                    for position in positions[len(carry) :]
                ]
                return [None if i is None else inputs[i] for i in kept]
        return [None] * len(eqn.outvars)

    return walk(jaxpr, range(len(open_jaxpr(jaxpr).invars)), step, lambda *_: None)
