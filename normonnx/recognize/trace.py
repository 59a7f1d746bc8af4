"""Following a tensor through the nodes that read it, and giving each result its meaning."""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable, Container, Iterable, Mapping
from typing import NamedTuple

from normonnx.graph.graph import Graph
from normonnx.graph.nodes import Node, Scope, Value, in_order
from normonnx.recognize import layout as layouts
from normonnx.recognize.algebra import INPUT, Given, NoMeaning, Polynomial
from normonnx.recognize.layout import Axis, Layout
from normonnx.sizes import Dim, Size, Symbol, are_named_alike, count, symbol
from normonnx.tensors import is_float

#: The longest path through a norm, in nodes. It keeps the work per norm bounded.
LONGEST_PATH = 48
_ASSUMED_RANK = 5


class Meaning(NamedTuple):
    polynomial: Polynomial
    layout: Layout


Rule = Callable[["Trace", Node], Meaning]


class Trace:
    def __init__(self, graph: Graph, root: Value) -> None:
        self.graph, self.root = graph, root
        #: With no rank known, the trace assumes one, and allows only axes counted from the end.
        self.knows_rank = root.shape is not None
        assumed = tuple(symbol(Symbol("?", -axis)) for axis in range(_ASSUMED_RANK))
        self.shape = assumed if root.shape is None else root.shape
        self.meanings = {root: Meaning(INPUT, layouts.plain(self.shape))}
        #: Sizes of the root that are not fixed, but that a parameter of fixed size gives away.
        self.implied: dict[Size, int] = {}
        #: Why the trace ended at a node, where that may interest the user.
        self.stops: dict[Node, str] = {}

    def follow(
        self,
        scope: Scope,
        rules: Mapping[str, Rule],
        taken: Container[Node] = (),
        ends_at: Callable[[Trace, Value], bool] = lambda trace, value: False,
    ) -> None:
        queued: set[Node] = set()
        queue: list[tuple[tuple[int, ...], int, Node]] = []

        def enqueue(value: Value, depth: int) -> None:
            for node in value.readers:
                is_open = node.op in rules and node.scope is scope and node not in taken
                if is_open and node not in queued and depth < LONGEST_PATH:
                    queued.add(node)
                    heapq.heappush(queue, (node.position, depth, node))

        enqueue(self.root, 0)
        while queue:
            _, depth, node = heapq.heappop(queue)
            has_meaning = is_float(node.output.dtype) and self.apply(rules[node.op], node)
            if has_meaning and not ends_at(self, node.output):
                enqueue(node.output, depth + 1)

    def apply(self, rule: Rule, node: Node) -> bool:
        try:
            self.meanings[node.output] = rule(self, node)
        except (NoMeaning, OverflowError, ZeroDivisionError) as stop:
            if isinstance(stop, NoMeaning) and stop.args:
                self.stops[node] = stop.args[0]
            return False
        return True

    def first(self, node: Node) -> Meaning:
        """The meaning of the node's data input."""
        if node.inputs[0] not in self.meanings:
            raise NoMeaning
        return self.meanings[node.inputs[0]]

    def axes(self, listed: Iterable[int], meaning: Meaning) -> list[int]:
        rank = len(meaning.layout)
        if not self.knows_rank and any(axis >= 0 for axis in listed):
            raise NoMeaning("the rank of its input is not known")
        if any(not -rank <= axis < rank for axis in listed):
            raise NoMeaning
        return sorted({axis % rank for axis in listed})

    def operand(self, value: Value, beside: Layout, trailing: int = 0) -> Meaning:
        """The meaning of an input that is broadcast, with `trailing` axes of size 1 appended."""
        ones: Layout = ((),) * trailing
        if value in self.meanings:
            polynomial, layout = self.meanings[value]
            return Meaning(polynomial, layout + ones)
        if value.shape is None:
            raise NoMeaning
        if count(value.shape) == 1 and (sizes := self.graph.constants.sizes(value)) is not None:
            number = sizes.item()
            if number is None or not (isinstance(number, Size) or math.isfinite(number)):
                raise NoMeaning
            return Meaning(Polynomial.of(number), ((),) * len(value.shape) + ones)
        layout = self.align((*value.shape, *(1,) * trailing), beside)
        fill = None if value.is_constant else self.graph.constants.fill(value)
        if fill is not None and math.isfinite(fill):
            return Meaning(Polynomial.of(fill), layout)
        given = Given(value, tuple(filter(None, layout)), tuple(d for d in value.shape if d != 1))
        return Meaning(Polynomial.of(given), layout)

    def align(self, shape: tuple[Dim, ...], beside: Layout) -> Layout:
        """The pieces that a tensor of this shape meets when it is broadcast against `beside`."""
        # Beside a statistic, some axes are missing. Any view that the statistic fits has them.
        seen = (meaning.layout for meaning in reversed(self.meanings.values()))
        wider = (layouts.broadcast(beside, other) for other in seen if len(other) == len(beside))
        for frame in (each for source in ([beside], wider) for each in source if each is not None):
            padded: Layout = ((),) * (len(shape) - len(frame)) + frame
            pairs = list(zip(shape, padded[len(padded) - len(shape) :], strict=True))
            if all(_fits(size, axis) for size, axis in pairs):
                for size, axis in pairs:
                    whole = layouts.size_of(axis)
                    if isinstance(whole, Size) and isinstance(size, int) and size != 1:
                        self.implied[whole] = size
                return tuple(() if size == 1 else axis for size, axis in pairs)
        raise NoMeaning

    def ancestors(self, value: Value) -> list[Node]:
        """The nodes from the root to `value`."""
        found: set[Node] = set()
        pending = [value]
        while pending:
            current = pending.pop()
            node = current.producer
            if node and current is not self.root and current in self.meanings and node not in found:
                found.add(node)
                pending += [each for each in node.inputs if each and node.reads_data(each)]
        return in_order(found)

    def is_view(self, value: Value) -> bool:
        """Whether the value is the root, reshaped, transposed or cast."""
        return self.meanings[value].polynomial == INPUT


def escaping(nodes: Iterable[Node], results: Container[Value]) -> list[Value]:
    """The intermediate values that something other than the nodes needs."""
    inside = set(nodes)
    return [
        value
        for node in in_order(inside)
        for value in filter(None, node.outputs)
        if value not in results
        if value.is_output or not inside.issuperset(value.data_readers())
    ]


def _fits(size: Dim, axis: Axis) -> bool:
    whole = layouts.size_of(axis)
    if size == 1 or are_named_alike(size, whole):
        return True
    return isinstance(size, int) and size > 1 and isinstance(whole, Size)
