"""The one interpreter. It rebuilds control flow around whatever its rules do to an equation."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from jaxlowp._compat import mapped_axes
from jaxlowp._types import Mesh, Tree
from jaxlowp.ops.meshes import shard_count
from jaxlowp.ops.specs import partition_specs
from jaxlowp.quant import views
from jaxlowp.transform import derivatives, jaxprs
from jaxlowp.transform.jaxprs import bind, body, walk
from jaxlowp.transform.tracing import trace
from jaxlowp.transform.weights import Value, Weight, decode, is_weight


@dataclasses.dataclass(frozen=True, kw_only=True)
class Interpreter:
    """Values are arrays and `Weight`s. A subclass says which equations it changes, and how.

    Attributes:
        looping: Whether it is inside a loop.
        linear: Whether it is in a custom derivative, which must stay linear.
    """

    looping: bool = False
    linear: bool = False

    def concerns(self, eqn: JaxprEqn, inputs: list[Value]) -> bool:
        """Whether it may change an equation, or one inside it."""
        raise NotImplementedError

    def apply(self, eqn: JaxprEqn, inputs: list[Value]) -> Sequence[Value]:
        """Computes an equation that concerns it, and that is no call or control flow."""
        raise NotImplementedError

    def policy(self, policy: Callable | None) -> Callable | None:
        """What a remat policy must be to save the same products as before."""
        return policy

    def call(self, fn: Callable, *args: Tree) -> Tree:
        """`fn(*args)` under the rules. Weights may be among the arguments and the results."""
        traced = trace(fn, args, {}, is_weight)
        return traced.results(self.run(traced.program, traced.inputs))

    def run(self, program: jaxprs.Program, inputs: Sequence[Value]) -> list[Value]:
        return walk(program, inputs, self.equation)

    def equation(self, eqn: JaxprEqn, inputs: list[Value]) -> Sequence[Value]:
        with eqn.ctx.manager:
            if not self.concerns(eqn, inputs):
                return bind(eqn, *inputs)
            match eqn.primitive.name:
                case name if name in jaxprs.CALLS:
                    return self._call(eqn, inputs)
                case name if name in jaxprs.REMATS:
                    return self._remat(eqn, inputs)
                case name if name in jaxprs.CUSTOM_DERIVATIVES:
                    linear = dataclasses.replace(self, linear=True)
                    return derivatives.call(eqn, inputs, self.run, self.call, linear.call)
                case "scan":
                    return self._in_loop()._scan(eqn, inputs)
                case "while":
                    return self._in_loop()._while(eqn, inputs)
                case "cond":
                    return self._cond(eqn, inputs)
                case "shard_map":
                    return self._shard_map(eqn, inputs)
            return self.apply(eqn, inputs)

    def _in_loop(self) -> Self:
        return dataclasses.replace(self, looping=True)

    def _floats(self, eqn: JaxprEqn, program: jaxprs.Program, *inputs: Value) -> list[Value]:
        return [decode(x, eqn) for x in self.run(program, inputs)]

    def _call(self, eqn: JaxprEqn, inputs: list[Value]) -> Sequence[Value]:
        ins, outs = (
            [s if isinstance(s, jax.sharding.Sharding) else None for s in eqn.params.get(name, ())]
            for name in ("in_shardings", "out_shardings")
        )
        if not any(ins + outs):
            return self.run(body(eqn), inputs)
        ins = [None if is_weight(x) else s for x, s in zip(inputs, ins, strict=True)]
        call = functools.partial(self._floats, eqn, body(eqn))
        return jax.jit(call, in_shardings=tuple(ins), out_shardings=outs)(*inputs)

    def _remat(self, eqn: JaxprEqn, inputs: list[Value]) -> Sequence[Value]:
        prevent_cse = eqn.params["prevent_cse"]  # for all operands, or for each
        again = jax.checkpoint(
            lambda: self.run(body(eqn), inputs),
            prevent_cse=prevent_cse if isinstance(prevent_cse, bool) else any(prevent_cse),
            policy=self.policy(eqn.params["policy"]),
        )
        return _keeping(eqn, "differentiated", again)

    def _cond(self, eqn: JaxprEqn, inputs: list[Value]) -> Sequence[Value]:
        index, *operands = inputs
        branches = [
            functools.partial(self._floats, eqn, b, *operands) for b in eqn.params["branches"]
        ]
        return _keeping(eqn, "branches_platforms", lambda: lax.switch(index, branches))

    def _scan(self, eqn: JaxprEqn, inputs: list[Value]) -> Sequence[Value]:
        shared, carry, stacked = jaxprs.scan_inputs(eqn, inputs)
        stacked = [x.repacked(views.layered, eqn) if is_weight(x) else x for x in stacked]
        carry = _carried(eqn, body(eqn), len(shared), carry)

        def step(carry: list[Value], layer: list[Value]) -> tuple[list[Value], list[Value]]:
            outputs = self.run(body(eqn), shared + carry + layer)
            rest = outputs[len(carry) :]
            return _next(eqn, carry, outputs), [_stackable(x, eqn) for x in rest]

        settings = {name: eqn.params[name] for name in ("length", "reverse", "unroll")}
        carry, results = lax.scan(step, carry, stacked, **settings)
        return carry + results

    def _while(self, eqn: JaxprEqn, inputs: list[Value]) -> Sequence[Value]:
        test, program = eqn.params["cond_jaxpr"], eqn.params["body_jaxpr"]
        first = eqn.params["cond_nconsts"]
        last = first + eqn.params["body_nconsts"]

        def going(carry: list[Value]) -> jax.Array:
            return jnp.asarray(self.run(test, inputs[:first] + carry)[0])

        def step(carry: list[Value]) -> list[Value]:
            new = _next(eqn, carry, self.run(program, inputs[first:last] + carry))
            if not test.out_avals[0].ndim:
                return new
            # Under vmap, the loop goes on until the last member of the batch has stopped.
            keep = going(carry)
            return [
                a
                if is_weight(a)
                else jnp.where(lax.expand_dims(keep, range(keep.ndim, a.ndim)), a, b)
                for a, b in zip(new, carry, strict=True)
            ]

        carry = _carried(eqn, program, last - first, inputs[last:])
        return lax.while_loop(lambda carry: going(carry).any(), step, carry)

    def _shard_map(self, eqn: JaxprEqn, inputs: list[Value]) -> Sequence[Value]:
        mesh, specs = eqn.params["mesh"], list(eqn.params["in_specs"])
        for i, x in enumerate(inputs):
            if is_weight(x):
                inputs[i], specs[i] = _in_shards(x, specs[i], mesh, eqn)
        return jax.shard_map(
            lambda *shards: tuple(self._floats(eqn, body(eqn), *shards)),
            mesh=mesh,
            in_specs=tuple(specs),
            out_specs=tuple(eqn.params["out_specs"]),
            axis_names=mapped_axes(eqn.params),
            check_vma=eqn.params["check_vma"],
        )(*inputs)


def _keeping(eqn: JaxprEqn, param: str, rebuilt: Callable[[], Tree]) -> Tree:
    """Calls `rebuilt`, with a parameter of `eqn` that no public function takes put back."""
    if not eqn.params.get(param):
        return rebuilt()

    def step(new: JaxprEqn, inputs: list[Value]) -> list[Value]:
        changes = {param: eqn.params[param]} if new.primitive is eqn.primitive else {}
        return bind(new, *inputs, **changes)

    traced = trace(rebuilt, (), {})
    return traced.results(walk(traced.program, [], step))


def _carried(eqn: JaxprEqn, step: jaxprs.Program, shared: int, carry: list[Value]) -> list[Value]:
    """A weight stays one in a loop's carry if each step hands it on as it is."""
    kept = jaxprs.forwarded(step)
    return [x if kept[i] == shared + i else decode(x, eqn) for i, x in enumerate(carry)]


def _next(eqn: JaxprEqn, carry: list[Value], outputs: list[Value]) -> list[Value]:
    return [a if is_weight(a) else decode(b, eqn) for a, b in zip(carry, outputs, strict=False)]


def _stackable(x: Value, eqn: JaxprEqn) -> Value:
    """Stacked vectors would look like one matrix to a tensor scale or a tile."""
    return x.repacked(views.linewise, eqn) if is_weight(x) and x.type.ndim < 2 else x


def _in_shards(weight: Weight, spec: jax.P, mesh: Mesh, eqn: JaxprEqn) -> tuple[Weight, Weight]:
    """A weight whose shards hold whole blocks, and the specs of its leaves."""
    for axis, (names, size) in enumerate(zip(spec, weight.type.shape, strict=False)):
        if names:
            step = size // shard_count(mesh, names)
            weight = weight.repacked(functools.partial(views.cuttable, axis=axis, step=step), eqn)
    floats = None if weight.floats is None else spec
    packed = None if weight.packed is None else partition_specs(weight.packed, spec)
    return weight, dataclasses.replace(weight, floats=floats, packed=packed)  # type: ignore[arg-type]
