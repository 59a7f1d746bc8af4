"""Finding the norms that take statistics of their input, and the custom ops."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass, field, replace

import numpy as np

from normonnx import ops
from normonnx.choices import Activation, Kind
from normonnx.graph.graph import Graph
from normonnx.graph.nodes import Node, Value
from normonnx.norm import OVER_AXES
from normonnx.recognize import rules
from normonnx.recognize.activations import HARD_SWISH, activations_of
from normonnx.recognize.algebra import X
from normonnx.recognize.classify import deviations
from normonnx.recognize.custom import read_custom
from normonnx.recognize.match import Match, NearMiss
from normonnx.recognize.regions import matches_in
from normonnx.recognize.trace import LONGEST_PATH, Trace
from normonnx.tensors import is_float

_STRIPPED = {*rules.VIEWS, *rules.CASTS, "Identity"}


@dataclass
class Found:
    matches: list[Match] = field(default_factory=list)
    near_misses: list[NearMiss] = field(default_factory=list)
    #: The nodes of all the matches.
    taken: set[Node] = field(default_factory=set)

    def add(self, item: Match | NearMiss) -> None:
        if isinstance(item, NearMiss):
            self.near_misses.append(item)
        else:
            self.matches.append(item)
            self.taken.update(item.nodes)


def find_norms(graph: Graph, for_kernels: bool = False) -> Found:
    """With `for_kernels`, a match takes in all that a kernel can: residual, scales, activation."""
    found = Found()
    traces: dict[tuple[Value, object], Trace] = {}
    explained: set[Node] = set()
    for node in graph.nodes():
        if node.proto.domain == ops.DOMAIN:
            found.add(read_custom(graph, node))
        if not _takes_statistics(node) or node in found.taken:
            continue
        root = _root(graph, node, found.taken)
        if root and (root, node.scope) not in traces:
            trace = traces[root, node.scope] = Trace(graph, root)
            trace.follow(node.scope, rules.NORM_RULES, found.taken, _is_last)
            items = list(matches_in(trace, for_kernels)) or _dead_ends(trace)
            continues_a_miss = root.producer in explained and root.producer not in found.taken
            for item in items:
                is_new = explained.isdisjoint(item.nodes) and not continues_a_miss
                if isinstance(item, Match) or is_new:
                    found.add(item)
                    explained.update(item.nodes)
        if node.op in rules.NORM_OPS and node not in explained:
            stops = traces[root, node.scope].stops if root else {}
            unknown = "the shapes or types of its inputs are unknown, or do not fit a norm"
            found.add(NearMiss([node], stops.get(node, unknown)))
    found.near_misses = [m for m in found.near_misses if found.taken.isdisjoint(m.nodes[-1:])]
    if for_kernels:
        for index, match in enumerate(found.matches):
            if match.traces and not match.obstacle and not match.source.is_constant:
                found.matches[index] = match = _extended(graph, match, found.taken)
                found.taken.update(match.nodes)
    return found


def _takes_statistics(node: Node) -> bool:
    if node.op == "BatchNormalization":
        return rules.is_training(node)
    return node.op in rules.REDUCTIONS or node.op in rules.NORM_OPS


def _is_last(trace: Trace, value: Value) -> bool:
    """Whether the value is normalized, and is needed by something that cannot be in that norm."""
    polynomial = trace.meanings[value].polynomial
    return (
        X in polynomial.atoms
        and any(n.op not in rules.NORM_RULES or _takes_statistics(n) for n in value.data_readers())
        and bool(deviations(polynomial))
    )


def _root(graph: Graph, anchor: Node, taken: Container[Node]) -> Value | None:
    """The tensor that the anchor takes statistics of, before any square, view or widening cast."""
    chain: list[Node] = []
    value, squared = anchor.inputs[0], False
    expects_square = anchor.op in ("ReduceMean", "ReduceSum", "GlobalAveragePool")
    while (node := value.producer) and node not in taken and node.scope is anchor.scope:
        is_square = _is_square(graph, node)
        is_part = is_square if expects_square else node.op == "Abs" and chain and squared
        if node.op not in _STRIPPED and not is_part:
            break
        source = node.inputs[0]
        if (
            not is_float(source.dtype)
            or not is_float(value.dtype)
            or len(chain) > LONGEST_PATH // 4
        ):
            break
        if source.dtype != value.dtype and source.dtype.itemsize >= value.dtype.itemsize:
            break
        chain.append(node)
        value = source
        squared, expects_square = squared or is_square, expects_square and not is_square
    # Start as far up as the views can be followed.
    for start in range(len(chain), -1, -1):
        root = chain[start - 1].inputs[0] if start else anchor.inputs[0]
        if is_float(root.dtype) and 0 not in (root.shape or ()):
            trace = Trace(graph, root)
            if all(trace.apply(rules.NORM_RULES[n.op], n) for n in reversed(chain[:start])):
                return root
    return None


def _is_square(graph: Graph, node: Node) -> bool:
    if node.op == "Pow":
        return graph.constants.scalar(node.inputs[1]) == 2
    return node.op == "Mul" and node.inputs[0] is node.inputs[1]


def _dead_ends(trace: Trace) -> list[Match | NearMiss]:
    """A near miss, if the trace got as far as a statistic and then stopped for a stated reason."""
    for node, reason in trace.stops.items():
        traced = [value for value in node.inputs if value in trace.meanings]
        nodes = list(dict.fromkeys(n for value in traced for n in trace.ancestors(value)))
        if any(each.op in rules.REDUCTIONS for each in nodes):
            return [NearMiss([*nodes, node], reason)]
    return []


def _extended(graph: Graph, match: Match, taken: set[Node]) -> Match:
    if match.norm.kind is Kind.WEIGHT:
        return match
    return _with_activation(graph, match, taken) or _with_residual(match, taken) or match


def _with_activation(graph: Graph, match: Match, taken: set[Node]) -> Match | None:
    norm, y = match.norm, match.output
    for activated in activations_of(graph, y, match.nodes[-1].scope, taken):
        has_planes = norm.kind not in OVER_AXES and not norm.channels_last
        if activated.name == HARD_SWISH or (activated.name == Activation.SNAKE and not has_planes):
            continue
        if not y.is_output and set(activated.nodes).issuperset(y.data_readers()):
            norm = norm.with_parameters(**activated.parameters)
            norm = replace(norm, activation=Activation(activated.name), alpha=activated.alpha)
            nodes, traces = [*match.nodes, *activated.nodes], [*match.traces, activated.trace]
            return _with_casts(replace(match, norm=norm, nodes=nodes, traces=traces))
    return None


def _with_casts(match: Match) -> Match:
    """A kernel widens its input and rounds its output by itself."""
    x, last = match.x, match.output.sole_reader()
    first = x.producer if isinstance(x, Value) and x is not match.traces[0].root else None
    if not (first and last and first.op in rules.CASTS and last.op in rules.CASTS):
        return match
    if first.inputs[0].dtype != last.output.dtype:
        return match
    return replace(match, x=first.inputs[0], nodes=[*match.nodes, last])


def _with_residual(match: Match, taken: set[Node]) -> Match | None:
    norm, total = match.norm, match.x
    if not isinstance(total, Value) or total is not match.traces[0].root or not total.shape:
        return None
    add = total.producer
    if add is None or add.op != "Add" or add in taken or add.scope is not match.nodes[-1].scope:
        return None
    # The fused node takes the place of the Add, where computed parameters may not exist yet.
    is_constant = all(isinstance(each, np.ndarray) for each in norm.parameters.values())
    is_rows = norm.kind in (Kind.LAYER, Kind.RMS) and norm.axes[-1] == len(total.shape) - 1
    if not is_rows or not is_constant or not all(_may_fill(value, total) for value in add.inputs):
        return None
    norm = norm.with_parameters(residual=add.inputs[1])
    return replace(match, norm=norm, x=add.inputs[0], nodes=[add, *match.nodes], residual=add)


def _may_fill(term: Value, total: Value) -> bool:
    """Whether a term is likely to have the shape of the sum. The kernels broadcast it if not."""
    if term.is_constant or term.rank != total.rank:
        return False
    pairs = zip(term.shape or (), total.shape or (), strict=True)
    return all(size != 1 or whole == 1 for size, whole in pairs)
