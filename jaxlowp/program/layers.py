"""Which layer an operation belongs to.

Linen and Haiku put each layer in a named scope. NNX, Equinox and plain functions do not, so there
an operation is named after the parameters that it reads, or else those that were read last.
"""

import collections
import itertools
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from jaxlowp._jax.calls import HigherOrder
from jaxlowp._jax.names import SLICES
from jaxlowp._types import Tree
from jaxlowp.program.graph import Graph, Node, sources
from jaxlowp.program.sites import Site
from jaxlowp.program.tracing import Invocation, Traced, is_array
from jaxlowp.quant.paths import visible_leaves

Path = tuple[str, ...]


def named_graph(
    call: Invocation, traced: Traced, call_of: Callable[[JaxprEqn], HigherOrder | None]
) -> Graph:
    """The graph of a traced call, with each node's layer and parameters in its site."""
    graph = Graph(traced.jaxpr, call_of)
    # The leaves of a quantized array share its path.
    named = [(name, path) for name, path, x in call.named_leaves() for _ in _arrays(x)]
    outputs = [jax.ShapeDtypeStruct((), np.float32)] * len(graph.results)
    paths, leaves, _ = visible_leaves(traced.preview(outputs))
    results = [path for path, x in zip(paths, leaves, strict=True) for _ in _arrays(x)]
    results += [()] * (len(outputs) - len(results))  # changes to an NNX module have no path
    names = ["/".join((name, *path)) for name, path in named]
    _assign_layers(graph, names, [path for _, path in named], results)
    return graph


def _arrays(x: Tree) -> list[jax.Array]:
    return list(filter(is_array, jax.tree.leaves(x)))


def _owner(path: Path) -> str:
    """The layer of a parameter: its parent, unless it is one of a list."""
    return "/".join(path if len(path) > 1 and path[-1].isdigit() else path[:-1])


def _assign_layers(
    graph: Graph, names: Sequence[str], arguments: Sequence[Path], results: Sequence[Path]
) -> None:
    """Completes each row's site, from the arguments' names and each leaf's path within its tree."""
    operands = {n: [x for x in sources(n.operands) if x.row is not None] for n in graph.rows}
    owners = {n: _owner(path) for n, path in zip(graph.arguments, arguments, strict=True)}
    for node in graph.rows:
        if _named_layer(node):
            owners |= {x: "" for x in operands[node] if x in owners}
    own_layers = {x: node.site.layer for node in reversed(graph.rows) for x in operands[node]}
    by_path = dict(zip(arguments, owners.values(), strict=True))
    gradients = _gradient_owners(graph, operands, by_path, results)

    read = {n: next((owners[x] for x in operands[n] if owners.get(x)), "") for n in graph.rows}
    # A norm computes its statistics before it reads its own parameters.
    for node, following in reversed(list(itertools.pairwise(graph.rows))):
        layer = node.site.framework_layer
        if layer and layer == following.site.framework_layer and not node.site.transposed:
            read[node] = read[node] or read[following]

    layers: dict[Node, str] = collections.defaultdict(str)

    def precedence(x: Node) -> tuple:
        """The backward pass of an operation reads what its forward pass gave."""
        return bool(layers[x]), not x.site.transposed, x.row

    for node in graph.rows:
        inherited = layers[max(operands[node], key=precedence, default=node)]
        layers[node] = read[node] or gradients.get(node) or inherited
    named = dict(zip(graph.arguments, names, strict=True))
    # A batch is an argument too, but a bare array.
    parts: dict[Node, tuple[str, ...]] = {x: (name,) for x, name in named.items() if "/" in name}
    owner = ""
    for node in graph.nodes:
        if node in named:
            layer = owners[node] or own_layers.get(node, "") * (node in parts)
            node.site = Site(line=named[node], owner=layer, parameters=(named[node],))
            continue
        found = tuple(name for x in operands.get(node, ()) for name in parts.get(x, ()))
        if node.operation in {*SLICES, "convert_element_type"}:
            parts[node] = found
        owner = owner if node.row is None else layers[node]
        node.site = node.site._replace(owner=owner, parameters=found)


def _named_layer(node: Node) -> bool:
    return node.site.scopes_name_layers and bool(node.site.scopes)


def _gradient_owners(
    graph: Graph, operands: dict[Node, list[Node]], owners: dict[Path, str], results: Sequence[Path]
) -> dict[Node, str]:
    """The layer of each backward operation that reaches the gradients of only one layer."""
    reached: dict[Node, set[str]] = collections.defaultdict(set)
    for node, path in zip(graph.results, results, strict=True):
        tails = (path[start:] for start in range(len(path)))
        reached[node].update([owners[tail] for tail in tails if tail in owners][:1])
    for node in reversed(graph.rows):
        for operand in operands[node]:
            reached[operand].update(sorted(reached[node])[:2])  # two are as ambiguous as more
    return {n: min(found) for n, found in reached.items() if len(found) == 1 and n.site.transposed}
