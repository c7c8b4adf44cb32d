"""Groups a jaxpr's equations into stretches, which `walk` takes both as equations and as jaxprs."""

import collections
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Var

from jaxlowp._jax.jaxprs import AnyJaxpr, open_jaxpr


@dataclasses.dataclass(eq=False)
class Stretch:
    """Some equations. `readers` has those outside that read each output, and None for a result."""

    invars: Sequence[Var]
    outvars: Sequence[Any]
    eqns: Sequence[Any]
    readers: Sequence[list[JaxprEqn | None]] = ()
    constvars: Sequence[Var] = ()
    consts: Sequence[Any] = ()
    source_info = source_info_util.new_source_info()


def in_stretches(closed: AnyJaxpr, joins: Callable[[JaxprEqn], bool]) -> Any:
    """The same program, with the equations that `joins` accepts grouped. They must be pure.

    A stretch grows until another equation reads one of its results. `joins` is called in order.
    """
    jaxpr, readers = open_jaxpr(closed), collections.defaultdict[Var, list](list)
    for eqn in jaxpr.eqns:
        for var in _variables(eqn.invars):
            readers[var].append(eqn)
    for var in _variables(jaxpr.outvars):
        readers[var].append(None)
    steps: list[JaxprEqn | Stretch] = []
    pending: dict[JaxprEqn, None] = {}
    made: dict[Var, None] = {}

    def close() -> None:
        read = (v for eqn in pending for v in _variables(eqn.invars) if v not in made)
        outside = {v: [eqn for eqn in readers[v] if eqn not in pending] for v in made}
        live = {v: found for v, found in outside.items() if found}
        steps.append(Stretch([*dict.fromkeys(read)], [*live], [*pending], [*live.values()]))
        pending.clear()
        made.clear()

    for eqn in jaxpr.eqns:
        if joins(eqn):
            pending[eqn] = None
            made.update(dict.fromkeys(eqn.outvars))
            continue
        if any(var in made for var in _variables(eqn.invars)):
            close()
        steps.append(eqn)
    if pending:
        close()
    consts = getattr(closed, "consts", ())
    return Stretch(jaxpr.invars, jaxpr.outvars, steps, (), jaxpr.constvars, consts)


def _variables(atoms: Sequence[Any]) -> list[Var]:
    return [atom for atom in atoms if isinstance(atom, Var)]
