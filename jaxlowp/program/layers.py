"""Which layer an operation belongs to.

Linen and Haiku put each layer in a named scope. NNX, Equinox and plain functions do not, so there
an operation is named after the parameters that it reads, or else those that were read last.
"""

import collections
import itertools
from collections.abc import Sequence

from jaxlowp._frameworks.recognize import CLASS_SCOPE
from jaxlowp.program.graph import Graph, Node, sources

Path = tuple[str, ...]


def assign_layers(
    graph: Graph, names: Sequence[str], arguments: Sequence[Path], results: Sequence[Path]
) -> None:
    """Completes each row's site, from the arguments' names and each leaf's path within its tree."""
    operands = {n: [x for x in sources(n.operands) if x.row is not None] for n in graph.rows}
    owners = {n: "/".join(path[:-1]) for n, path in zip(graph.arguments, arguments, strict=True)}
    for node in graph.rows:
        if _named_layer(node):
            owners |= {x: "" for x in operands[node] if x in owners}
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
    for node in graph.rows:
        # A batch is an argument too, but a bare array.
        parameters = (named[x] for x in operands[node] if "/" in named.get(x, ""))
        parameter = named.get(node) or next(parameters, "")
        node.site = node.site._replace(owner=layers[node], parameter=parameter)


def _named_layer(node: Node) -> bool:
    return any(not name.startswith(CLASS_SCOPE) for name in node.site.scopes)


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
