"""Which values of the main graph depend on which."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from normonnx.graph.graph import Graph
from normonnx.graph.nodes import Node, Value

_RANDOM = ("Random", "Multinomial", "Bernoulli")


def parents(value: Value) -> list[Value]:
    """The values whose data its producer reads, with those that the producer's bodies read."""
    node = value.producer
    if node is None:
        return []
    read: list[Value] = [
        v for inner in _with_inner(node) for v in inner.inputs if v and inner.reads_data(v)
    ]
    read += [v for inner in _with_inner(node) for body in inner.bodies for v in body.outputs]
    return [each for each in read if node.scope.values.get(each.name) is each]


def ancestors(values: Iterable[Value]) -> set[Value]:
    """The values, and all that they are computed from."""
    found = set(values)
    pending = list(found)
    while pending:
        new = set(parents(pending.pop())) - found
        found |= new
        pending += new
    return found


def random_node(graph: Graph, name: str) -> Node | None:
    """A node that draws random numbers for this tensor."""
    producers = {each.producer for each in ancestors([graph.main.values[name]])}
    upstream = (node for node in graph.main.ordered() if node in producers)
    return next((n for node in upstream for n in _with_inner(node) if _is_random(graph, n)), None)


def outermost(node: Node) -> Node:
    """The node of the main graph that is, or holds, this one."""
    while node.scope.owner is not None:
        node = node.scope.owner
    return node


def _is_random(graph: Graph, node: Node) -> bool:
    if node.op == "Dropout" and node.input(2):
        return graph.constants.scalar(node.inputs[2]) != 0
    return node.op.startswith(_RANDOM)


def _with_inner(node: Node) -> Iterator[Node]:
    yield node
    for body in node.bodies:
        for inner in body.nodes:
            yield from _with_inner(inner)
