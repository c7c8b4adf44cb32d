"""The parts of a program that run as written. Only what leaves them is rounded."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence

import numpy as np
from jax.extend.core import JaxprEqn

from jaxlowp._jax.jaxprs import operation_name, result_types
from jaxlowp._jax.names import REARRANGING, SELECTING
from jaxlowp.program import origins
from jaxlowp.program.selection import full_precision_call, scope_entry
from jaxlowp.transform.core.boxes import Value, is_box

OURS = "jaxlowp"
SIMULATED = "jaxlowp_simulated"  # the name of the scope around a simulation in a format


@dataclasses.dataclass
class Unrounded:
    """A value in a region. Equations outside that region read it rounded."""

    value: Value
    region: Hashable
    round: Callable[[], Value]

    @functools.cached_property
    def rounded(self) -> Value:
        return self.round()


def read(x: Value, region: Hashable | None) -> Value:
    if not isinstance(x, Unrounded):
        return x
    return x.value if x.region == region else x.rounded


def region_of(eqn: JaxprEqn) -> Hashable | None:
    if (entry := scope_entry(eqn, SIMULATED) or full_precision_call(eqn)) is not None:
        return entry
    if origins.is_in_our_numerics(eqn):
        return OURS
    return "random" if origins.is_random_draw(eqn) else None


def is_left_alone(eqn: JaxprEqn) -> bool:
    """Whether even its sums stay as written. Those of our own matmuls do not."""
    return region_of(eqn) not in (None, OURS)


def gives_scales(eqn: JaxprEqn, inputs: Sequence[Value]) -> bool:
    """Whether one of our equations makes or moves a quantized array, whose scales stay exact."""
    moves = operation_name(eqn) in (REARRANGING | SELECTING)
    is_settled = not any(isinstance(x, Unrounded) or is_box(x) for x in inputs)
    return (moves and is_settled) or any(aval.dtype == np.uint8 for aval in result_types(eqn))
