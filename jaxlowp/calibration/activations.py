"""Runs a function with each weight's activations quantized or not, by flags given at run time."""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from jaxlowp._types import Tree
from jaxlowp.ops.trees import dequantize_tree
from jaxlowp.program.tracing import Invocation
from jaxlowp.quant.array import is_quantized
from jaxlowp.quant.recipe import Recipe
from jaxlowp.transform.core.boxes import Value
from jaxlowp.transform.weights.box import Weight, is_weight
from jaxlowp.transform.weights.packed import Packed


@dataclasses.dataclass(frozen=True)
class Switchable(Packed):
    """Its state has a flag for each weight's leaf."""

    def product(self, eqn: JaxprEqn, inputs: list[Value]) -> Sequence[Value] | None:
        if (rounded := super().product(eqn, inputs)) is None:
            return None
        flags = [self.state.value[s.leaf] for x in inputs if is_weight(x) for s in x.sources]
        return [jnp.where(jnp.stack(flags).any(), rounded[0], self.run_unchanged(eqn, inputs)[0])]


def with_switches(fn: Callable, recipes: dict[int, Recipe]) -> Callable:
    """`fn`, whose first argument is now its parameters and a flag for each of the recipes."""

    def run(given: tuple[Tree, dict[int, jax.Array]], batch: Tree) -> Tree:
        params, flags = given
        traced = Invocation((params, batch), {}, fn).trace(is_quantized)
        inputs = [
            Weight.of(i, x, recipes[i]) if i in recipes else dequantize_tree(x)
            for i, x in traced.inputs.items()
        ]
        return traced.results(
            Switchable().with_state(flags).run_unboxed(None, traced.jaxpr, *inputs)
        )

    return run
