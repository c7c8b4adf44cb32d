"""The jaxpr interpreter. It rebuilds control flow around whatever its rules do to an equation."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from jaxlowp._jax import calls
from jaxlowp._jax.compat import vary
from jaxlowp._jax.jaxprs import (
    AnyJaxpr,
    bind_equation,
    is_mutable,
    operand_types,
    walk,
    with_param_of,
)
from jaxlowp._types import Mesh, Tree
from jaxlowp.ops.products.primitive import seeing_our_matmuls
from jaxlowp.program.skipping import Selection
from jaxlowp.program.tracing import Invocation, Traced
from jaxlowp.transform.core import custom_rules
from jaxlowp.transform.core.boxes import Value, is_box
from jaxlowp.transform.core.caching import traced_once
from jaxlowp.transform.core.notes import Located, Note, Opaque


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Notes:
    """Carries notes out of a jit, as static data in its result, so that cache hits repeat them."""

    notes: tuple[Note, ...]


@dataclasses.dataclass(eq=False)
class StateCell:
    """Holds a pytree that the rules replace as they go, always with one of the same type."""

    value: Tree = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Interpreter:
    """The base of all transformations. A subclass says which equations it changes, and how.

    In place of an array, it may pass a `Box` from one equation to the next.

    Attributes:
        looping: Whether it is inside a loop.
        linear: Whether it is in a custom derivative, which must stay linear.
        selection: Which equations of the jaxpr that it runs are skipped, if any may be.
        notes: A log of what it has done, from which warnings are made.
        state: Arrays that it carries into and out of all control flow, but not custom rules.
    """

    looping: bool = False
    linear: bool = False
    selection: Selection | None = None
    notes: list[Note] = dataclasses.field(default_factory=list, compare=False)
    state: StateCell = dataclasses.field(default_factory=StateCell, compare=False)

    # The rules.

    def applies_to(self, eqn: JaxprEqn, inputs: list[Value]) -> bool:
        """Whether the rules may change this equation, or one inside it."""
        raise NotImplementedError

    def apply(self, eqn: JaxprEqn, inputs: list[Value]) -> Sequence[Value] | None:
        """Computes an equation that the rules apply to, except a call. None runs it unchanged."""
        raise NotImplementedError

    def run_unchanged(self, eqn: JaxprEqn, inputs: list[Value]) -> Sequence[Value]:
        return bind_equation(eqn, *(self.unbox(x, eqn) for x in inputs))

    def call_in(self, eqn: JaxprEqn) -> calls.HigherOrder | None:
        """The call to enter for an equation, if any."""
        return calls.as_call(eqn)

    def would_change(self, eqn: JaxprEqn) -> bool:
        """Whether the rules would change anything in an opaque call, which then gets a warning."""
        return True

    def remat_policy(self, policy: Callable | None) -> Callable | None:
        """Adapts a remat policy, so that it saves the same matmuls after the rules have run."""
        return policy and seeing_our_matmuls(policy)

    def backward_rule(self, inputs: list[Value]) -> Callable[[Callable, list], Tree]:
        """Runs the pullback of a `custom_vjp` of these inputs. It must not hold their tracers."""
        return functools.partial(dataclasses.replace(self, linear=True).call, operator.call)

    # Hooks for boxes, where control flow needs more of them than being a pytree.

    def unbox(self, x: Value, eqn: JaxprEqn | None) -> Value:
        """A plain array, for an equation that cannot take a box, or for a result."""
        return x

    def as_carry(self, x: Value, eqn: JaxprEqn, position: int, before: Value) -> Value:
        """Prepares a loop's changing carry, whose structure must stay as it was `before` a step."""
        return self.unbox(x, eqn)

    def sliceable(self, x: Value, eqn: JaxprEqn) -> Value:
        """Restates a value so that a scan can slice each leaf along its first axis."""
        return x

    def stackable(self, x: Value, eqn: JaxprEqn) -> Value:
        """Restates a value so that a scan can stack each leaf."""
        return x

    def shardable(self, x: Value, spec: jax.P, mesh: Mesh, eqn: JaxprEqn) -> tuple[Value, Tree]:
        """Restates a value so that `shard_map` can split each leaf, and returns their specs too."""
        return x, spec

    def for_custom_rule(self, x: Value, eqn: JaxprEqn) -> Value:
        """Restates a value so that only its first leaf has a gradient, and all share their axes."""
        return x

    # Hooks for the state in `shard_map` and `pmap`.

    def state_in_shard(self, state: Tree, axes: frozenset[str]) -> Tree:
        """The state that each device starts from."""
        return state

    def merged_state(self, states: Tree) -> Tree:
        """Merges the states of all devices, which are stacked along the first axis."""
        return self.state.value

    # The walk.

    def trace(self, call: Invocation) -> Traced:
        return call.trace(is_box)

    def call(self, fn: Callable, *args: Tree) -> Tree:
        """`fn(*args)` under the rules. Boxes may be among the arguments and the results."""
        traced = self.trace(Invocation(args, {}, fn))
        return traced.results(self.run(traced.jaxpr, list(traced.inputs.values())))

    def run(self, jaxpr: AnyJaxpr, inputs: Sequence[Value]) -> list[Value]:
        return walk(jaxpr, inputs, self.equation)

    def run_unboxed(self, eqn: JaxprEqn | None, jaxpr: AnyJaxpr, *inputs: Value) -> list[Value]:
        return [self.unbox(x, eqn) for x in self.run(jaxpr, inputs)]

    def equation(self, eqn: JaxprEqn, inputs: list[Value]) -> Sequence[Value]:
        with eqn.ctx.manager:
            if not self.applies_to(eqn, inputs):
                return self.run_unchanged(eqn, inputs)
            if call := self.call_in(eqn):
                call = (self.selection and self.selection.call_in(eqn)) or call
                start, results = len(self.notes), self.within(eqn).enter(eqn, call, inputs)
                self.notes[start:] = [_inside(eqn, note) for note in self.notes[start:]]
                return results
            if (outputs := self.apply(eqn, inputs)) is not None:
                return outputs
            if calls.is_opaque(eqn) and self.would_change(eqn):
                self.notes.append(Opaque.at(eqn))
            return self.run_unchanged(eqn, inputs)

    def within(self, eqn: JaxprEqn) -> Self:
        """The same rules and state, for the equations that make up this one."""
        if self.selection is None:
            return self
        return dataclasses.replace(self, selection=self.selection.inside(eqn))

    def enter(self, eqn: JaxprEqn, call: calls.HigherOrder, inputs: list[Value]) -> Sequence[Value]:
        match call:
            case calls.Remat() | calls.Pmap():
                return self.rebuild(eqn, call, inputs)
            case calls.CustomDerivative():
                return custom_rules.with_derivative(self, eqn, call, inputs)
            case calls.CustomVmap():
                return custom_rules.with_vmap(self, eqn, call, inputs)
            case calls.Scan() if any(map(is_mutable, operand_types(eqn))):
                # Under `jax_scan3`, jit drops a scan whose only results are in its carry.
                return self.rebuild(eqn, call, inputs)

        def run(given: tuple[Tree, list[Value]]) -> tuple[Tree, list[Value], _Notes]:
            own = dataclasses.replace(self, notes=[], state=StateCell(given[0]))
            outputs = list(own.rebuild(eqn, call, given[1]))
            return own.state.value, outputs, _Notes(tuple(own.notes))

        given = self.state.value, inputs
        self.state.value, outputs, noted = traced_once(call, self.with_state(None), run, given)
        self.notes.extend(noted.notes)
        return outputs

    def with_state(self, state: Tree) -> Self:
        """The same rules, with a state of their own."""
        return dataclasses.replace(self, state=StateCell(state))

    def rebuild(
        self, eqn: JaxprEqn, call: calls.HigherOrder, inputs: list[Value]
    ) -> Sequence[Value]:
        """Makes a call again, with its jaxprs under the rules."""
        match call:
            case calls.Scan():
                return self._in_loop()._scan(eqn, call, inputs)
            case calls.While():
                return self._in_loop()._while(eqn, call, inputs)
            case calls.Cond():
                return self._cond(eqn, call, inputs)
            case calls.ShardMap():
                return self._shard_map(eqn, call, inputs)
            case calls.Pmap():
                return self._pmap(eqn, call, inputs)
            case calls.Remat():
                return self._remat(eqn, call, inputs)
        assert isinstance(call, calls.Call)
        return self._call(eqn, call, inputs)

    def _in_loop(self) -> Self:
        return dataclasses.replace(self, looping=True)

    def _body(
        self, jaxpr: AnyJaxpr, state: Tree, inputs: Sequence[Value], unbox: JaxprEqn | None = None
    ) -> tuple[Tree, list[Value]]:
        """`run` as a pure function of the state. If `unbox` is an equation, results are unboxed."""
        own = self.with_state(state)
        outputs = own.run_unboxed(unbox, jaxpr, *inputs) if unbox else own.run(jaxpr, inputs)
        return own.state.value, outputs

    def _call(self, eqn: JaxprEqn, call: calls.Call, inputs: list[Value]) -> Sequence[Value]:
        if not any(call.in_shardings + call.out_shardings):
            return self.run(call.body, inputs)
        ins = [None if is_box(x) else s for x, s in zip(inputs, call.in_shardings, strict=True)]
        self.state.value, outputs = jax.jit(
            functools.partial(self._body, call.body, unbox=eqn),
            in_shardings=(None, ins),
            out_shardings=(None, list(call.out_shardings)),
        )(self.state.value, list(inputs))
        return outputs

    def _remat(self, eqn: JaxprEqn, call: calls.Remat, inputs: list[Value]) -> Sequence[Value]:
        again = jax.checkpoint(
            lambda: self._body(call.body, self.state.value, inputs),
            prevent_cse=call.prevent_cse,
            policy=self.remat_policy(call.policy),
        )
        self.state.value, outputs = with_param_of(eqn, "differentiated", again)
        return outputs

    def _cond(self, eqn: JaxprEqn, call: calls.Cond, inputs: list[Value]) -> Sequence[Value]:
        (index, *operands), state = inputs, self.state.value
        branches = [functools.partial(self._body, b, state, operands, eqn) for b in call.jaxprs]
        self.state.value, outputs = with_param_of(
            eqn, "branches_platforms", lambda: lax.switch(index, branches)
        )
        return outputs

    def _carry(
        self, eqn: JaxprEqn, unchanged: list[bool], old: list[Value], new: list[Value]
    ) -> list[Value]:
        """Builds the next carry. A value keeps its box if the body passes it on unchanged."""
        rows = enumerate(zip(unchanged, old, new, strict=False))
        return [a if stays else self.as_carry(b, eqn, i, a) for i, (stays, a, b) in rows]

    def _scan(self, eqn: JaxprEqn, call: calls.Scan, inputs: list[Value]) -> Sequence[Value]:
        shared, carry, stacked = call.split(inputs)
        unchanged = _unchanged(call.body, call.split(range(len(inputs)))[1])

        def step(before: tuple[Tree, list[Value]], slices: list[Value]) -> tuple[Tree, list]:
            state, carry = before
            state, outputs = self._body(call.body, state, call.join(shared, carry, slices))
            results = [self.stackable(x, eqn) for x in outputs[len(carry) :]]
            return (state, self._carry(eqn, unchanged, carry, outputs)), results

        (self.state.value, carry), results = lax.scan(
            step,
            (self.state.value, self._carry(eqn, unchanged, carry, carry)),
            [self.sliceable(x, eqn) for x in stacked],
            call.length,
            call.reverse,
            call.unroll,
        )
        return carry + results

    def _while(self, eqn: JaxprEqn, call: calls.While, inputs: list[Value]) -> Sequence[Value]:
        for_test, for_body, carry = call.split(inputs)
        unchanged = _unchanged(call.body, range(len(for_body), len(for_body + carry)))

        def tested(state: Tree, carry: list[Value]) -> tuple[jax.Array, Tree, list[Value]]:
            """Evaluates the condition in the body, since a loop's own cannot change the state."""
            state, (going,) = self._body(call.test, state, for_test + carry)
            return jnp.asarray(going), state, carry

        def step(before: tuple[jax.Array, Tree, list[Value]]) -> tuple:
            going, state, carry = before
            state, outputs = self._body(call.body, state, for_body + carry)
            new = self._carry(eqn, unchanged, carry, outputs)
            if not going.shape:
                return tested(state, new)

            # Under vmap, the loop goes on until the last member of the batch has stopped.
            def choose(a: jax.Array, b: jax.Array) -> jax.Array:
                return jnp.where(lax.expand_dims(going, range(going.ndim, jnp.ndim(a))), a, b)

            pairs = zip(unchanged, new, carry, strict=True)
            return tested(state, [a if s else jax.tree.map(choose, a, b) for s, a, b in pairs])

        start = tested(self.state.value, self._carry(eqn, unchanged, carry, carry))
        _, self.state.value, carry = lax.while_loop(lambda now: now[0].any(), step, start)
        return carry

    def _shard_map(
        self, eqn: JaxprEqn, call: calls.ShardMap, inputs: list[Value]
    ) -> Sequence[Value]:
        pairs = [
            self.shardable(*pair, call.mesh, eqn)
            for pair in zip(inputs, call.in_specs, strict=True)
        ]
        axes = frozenset(call.axis_names)

        def body(state: Tree, *shards: Value) -> tuple:
            state, outputs = self._body(call.body, self.state_in_shard(state, axes), shards, eqn)
            return jax.tree.map(lambda x: vary(x, axes)[None], state), *outputs

        states, *outputs = jax.shard_map(
            body,
            mesh=call.mesh,
            in_specs=(jax.P(), *(spec for _, spec in pairs)),
            out_specs=(jax.P(tuple(a for a in call.mesh.axis_names if a in axes)), *call.out_specs),
            axis_names=call.axis_names,
            check_vma=call.check_vma,
        )(self.state.value, *(x for x, _ in pairs))
        self.state.value = self.merged_state(states)
        return outputs

    def _pmap(self, eqn: JaxprEqn, call: calls.Pmap, inputs: list[Value]) -> Sequence[Value]:
        def mapped(x: Value, axis: int | None) -> Value:
            if axis is None:
                return x
            return self.sliceable(self.call(lambda x: jnp.moveaxis(x, axis, 0), x), eqn)

        states, outputs = jax.pmap(
            lambda state, *shards: self._body(call.body, state, shards, eqn),
            call.axis_name,
            in_axes=(None, *(None if axis is None else 0 for axis in call.in_axes)),
            out_axes=(0, list(call.out_axes)),
            devices=call.devices,
            backend=call.backend,
            axis_size=call.axis_size,
        )(self.state_in_shard(self.state.value, frozenset()), *map(mapped, inputs, call.in_axes))
        self.state.value = self.merged_state(states)
        return outputs


def _inside(call: JaxprEqn, note: Note) -> Note:
    if not isinstance(note, Located):
        return note
    return dataclasses.replace(note, site=note.site.inside(call))


def _unchanged(body: AnyJaxpr, carry: Sequence[int]) -> list[bool]:
    """For each carry, given as an index into the inputs, whether the body returns it unchanged."""
    return [
        position == source for position, source in zip(carry, calls.forwarded(body), strict=False)
    ]
