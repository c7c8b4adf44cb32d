"""Which results of a program depend on the values of which inputs."""

from collections.abc import Callable, Sequence

import jax
from jax.extend.core import JaxprEqn

from jaxlowp._jax import calls
from jaxlowp._jax.jaxprs import AnyJaxpr, walk
from jaxlowp._types import Tree
from jaxlowp.program.tracing import Invocation

Labels = frozenset[int]


def propagate(
    jaxpr: AnyJaxpr, inputs: Sequence[Labels], passes: Callable[[JaxprEqn], bool] = lambda _: True
) -> list[Labels]:
    """Gives each output the labels of the inputs that reach it through equations that pass them.

    Choosing a branch, or how long a loop runs, does not count.
    """

    def loop(body: AnyJaxpr, carry: list[Labels], inputs_of: Callable) -> list[Labels]:
        outputs = propagate(body, inputs_of(carry), passes)
        grown = list(map(frozenset.union, carry, outputs))
        return carry + outputs[len(carry) :] if grown == carry else loop(body, grown, inputs_of)

    def step(eqn: JaxprEqn, given: list[Labels]) -> list[Labels]:
        match call := calls.as_call(eqn):
            case None:
                return [Labels().union(*given) if passes(eqn) else Labels()] * len(eqn.outvars)
            case calls.Cond():
                branches = (propagate(branch, given[1:], passes) for branch in call.jaxprs)
                return list(map(frozenset.union, *branches))
            case calls.Scan():
                shared, start, stacked = call.split(given)
                return loop(call.body, start, lambda carry: call.join(shared, carry, stacked))
            case calls.While():
                _, shared, start = call.split(given)
                return loop(call.body, start, lambda carry: shared + carry)
        return propagate(call.body, given, passes)

    return walk(jaxpr, inputs, step, lambda *_: Labels())


def dependencies(
    fn: Callable, *args: Tree, passes: Callable[[JaxprEqn], bool] = lambda _: True
) -> list[Labels]:
    """For each leaf of `fn(*args)`, the positions of the arguments whose values it depends on."""
    # With flat leaves, Flax variables cannot be mistaken for state that changed.
    leaves, structure = jax.tree.flatten(args)
    owners = [Labels([n]) for n, arg in enumerate(args) for _ in jax.tree.leaves(arg)]
    flat = Invocation(
        (leaves,), {}, lambda x: jax.tree.leaves(fn(*jax.tree.unflatten(structure, x)))
    )
    traced = flat.trace()
    found = traced.results(propagate(traced.jaxpr, [owners[i] for i in traced.inputs], passes))
    return [x if isinstance(x, frozenset) else Labels() for x in found]
