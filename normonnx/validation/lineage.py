"""Which values of the main graph depend on which."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator

from normonnx.graph.graph import Graph
from normonnx.graph.nodes import Node, Value
from normonnx.tensors import is_float

_RANDOM = ("Random", "Multinomial", "Bernoulli")
_STEPS = ("Round", "Floor", "Ceil", "Sign", "Mod", "Hardmax", "Atan", "ThresholdedRelu", "Shrink")


def operands(node: Node, data_only: bool = False) -> list[Value]:
    """The values of its scope that the node or its bodies read, if wanted for more than a shape."""
    read: list[Value] = []
    for inner in with_inner(node):
        read += [v for v in inner.inputs if v and (not data_only or inner.reads_data(v))]
        read += [value for body in inner.bodies for value in body.outputs]
    return [each for each in read if node.scope.values.get(each.name) is each]


def parents(value: Value) -> list[Value]:
    return operands(value.producer, data_only=True) if value.producer else []


def children(value: Value) -> list[Value]:
    return [each for node in value.readers for each in outermost(node).outputs if each]


def reachable(
    values: Iterable[Value], step: Callable[[Value], list[Value]], stops: Container[Value] = ()
) -> set[Value]:
    """The values, and all that steps lead to. No step is taken from one of `stops`."""
    found = set(values)
    pending = list(found)
    while pending:
        value = pending.pop()
        new = set() if value in stops else set(step(value)) - found
        found |= new
        pending += new
    return found


def ancestors(values: Iterable[Value]) -> set[Value]:
    """The values, and all that they are computed from."""
    return reachable(values, parents)


def random_node(graph: Graph, name: str) -> Node | None:
    """A node that draws random numbers for this tensor."""
    producers = {each.producer for each in ancestors([graph.main.values[name]])}
    upstream = (node for node in graph.main.ordered() if node in producers)
    return next((n for node in upstream for n in with_inner(node) if is_random(graph, n)), None)


def has_steps(graph: Graph, names: Iterable[str]) -> bool:
    """Whether the least change of a float can make one of these tensors jump."""
    for value in ancestors(graph.main.values[name] for name in names):
        for node in with_inner(value.producer) if value.producer and not value.is_constant else ():
            data = [each for each in node.inputs if each and node.reads_data(each)]
            reads_floats = any(is_float(each.dtype) and not each.is_constant for each in data)
            gives_others = any(each and not is_float(each.dtype) for each in node.outputs)
            if node.op in _STEPS or (reads_floats and gives_others):
                return True
    return False


def is_random(graph: Graph, node: Node) -> bool:
    if node.op == "Dropout" and node.input(2):
        return graph.constants.scalar(node.inputs[2]) != 0
    return node.op.startswith(_RANDOM)


def outermost(node: Node) -> Node:
    """The node of the main graph that is, or holds, this one."""
    while node.scope.owner is not None:
        node = node.scope.owner
    return node


def with_inner(node: Node) -> Iterator[Node]:
    yield node
    for body in node.bodies:
        for inner in body.nodes:
            yield from with_inner(inner)
