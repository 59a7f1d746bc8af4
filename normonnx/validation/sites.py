"""The places in a model that are checked one by one: its norms, and what only looks like one."""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import onnx
from onnx import helper

from normonnx.errors import NormOnnxError
from normonnx.execute.compare import Check, Status, compare, worse
from normonnx.execute.runners import Run, open_baseline
from normonnx.execute.taps import Arrays
from normonnx.graph.graph import Graph
from normonnx.graph.nodes import Node, Scope, Value, in_order
from normonnx.recognize import rules
from normonnx.recognize.find import find_norms
from normonnx.recognize.match import Match, NearMiss, label_of
from normonnx.recognize.stored import stored_norms
from normonnx.recognize.trace import LONGEST_PATH, escaping
from normonnx.tensors import is_float, resolution
from normonnx.validation.conditioning import Conditioning

_FUSABLE = {*rules.ARITHMETIC, *rules.CASTS, *rules.REDUCTIONS, "Sqrt", "Reciprocal"}


@dataclass
class Site:
    graph: Graph
    nodes: list[Node]
    inputs: list[Value]
    outputs: list[Value]
    kind: str

    @property
    def scope(self) -> Scope:
        return self.nodes[-1].scope

    @property
    def name(self) -> str:
        return full_name(self.nodes)

    @property
    def tapped(self) -> list[Value]:
        return [*(value for value in self.inputs if not value.is_constant), *self.outputs]

    def unchecked(self, cause: str) -> Check:
        return Check(self.name, self.kind, Status.NOT_COMPARABLE, cause=cause)

    def check(self, values: Arrays, tolerance: float | None) -> Check:
        """Compare the outputs among the `tapped` values with what the inputs call for."""
        raise NotImplementedError

    def warning(self, values: Arrays) -> str | None:
        return None

    def _with_constants(self, values: Arrays) -> dict[str, np.ndarray]:
        constants = {value.name: self.graph.constants.get(value) for value in self.inputs}
        return {name: each for name, each in constants.items() if each is not None} | dict(values)


@dataclass
class NormSite(Site):
    """Its oracle is the float64 reference."""

    match: Match

    def check(self, values: Arrays, tolerance: float | None) -> Check:
        values = self._with_constants(values)
        try:
            found, expected = values[self.match.output.name], self.match.evaluate(values)
        except ValueError as error:
            return self.unchecked(f"its parameters do not fit its input: {error}")
        check = compare(self.name, self.kind, found, expected, tolerance)
        conditioning = Conditioning(self.match, values)
        if check.failed and tolerance is None and found.shape == expected.shape:
            check = compare(self.name, self.kind, found, expected, slack=conditioning.slack())
        if check.failed:
            return replace(check, cause=conditioning.cause(found, expected))
        for total in self.outputs[1:]:
            terms = (values[each.name].astype(np.float64) for each in self.nodes[0].inputs[:2])
            check = worse(
                check, compare(self.name, self.kind, values[total.name], sum(terms), tolerance)
            )
        return check

    def warning(self, values: Arrays) -> str | None:
        if not values[self.match.output.name].size:
            return None
        overflow = Conditioning(self.match, self._with_constants(values)).overflow()
        return overflow and f"{self.kind} {self.name!r}: {overflow}."


@dataclass
class NearMissSite(Site):
    """Optimizers take some of these for norms. The oracle is its nodes, run one by one."""

    reason: str

    def check(self, values: Arrays, tolerance: float | None) -> Check:
        values = self._with_constants(values)
        feeds = {value.name: values[value.name] for value in self.inputs}
        try:
            expected = self._run(feeds)
        except NormOnnxError as error:
            return self.unchecked(f"its nodes do not run alone: {error}")
        checks = []
        for name, wanted in expected.items():
            check = compare(self.name, self.kind, values[name], wanted, tolerance)
            if check.failed and tolerance is None:
                slack = self._sensitivity(feeds, name, wanted)
                check = compare(self.name, self.kind, values[name], wanted, slack=slack)
            checks.append(check)
        check = next((each for each in checks if each.failed), checks[-1])
        cause = (
            f"the runtime's optimizer takes these nodes for a norm, but {self.reason}. "
            "Lower its optimization level, or spell them another way"
        )
        return replace(check, cause=cause) if check.failed else check

    def _sensitivity(self, feeds: Arrays, name: str, expected: np.ndarray) -> float:
        """How far the result moves when the inputs move by a few roundings."""
        rng, moved = np.random.default_rng(0), dict(feeds)
        for value in self.inputs:
            if is_float(value.dtype) and not value.is_constant:
                factor = 1 + 8 * resolution(value.dtype) * rng.uniform(
                    -1, 1, feeds[value.name].shape
                )
                moved[value.name] = np.asarray(feeds[value.name] * factor).astype(value.dtype)
        distance = np.abs(self._run(moved)[name].astype(np.float64) - expected)
        return 2 * float(distance[np.isfinite(distance)].max(initial=0))

    @cached_property
    def _run(self) -> Run:
        def infos(values: list[Value]) -> Iterator[onnx.ValueInfoProto]:
            for value in values:
                element_type = helper.np_dtype_to_tensor_dtype(value.dtype)
                yield helper.make_tensor_value_info(value.name, element_type, None)

        whole = self.graph.model.proto
        proto = onnx.ModelProto(
            ir_version=whole.ir_version, opset_import=whole.opset_import, functions=whole.functions
        )
        nodes = [node.proto for node in self.nodes]
        proto.graph.CopyFrom(
            helper.make_graph(nodes, "site", [*infos(self.inputs)], [*infos(self.outputs)])
        )
        return open_baseline(replace(self.graph.model, proto=proto))


def full_name(nodes: Sequence[Node]) -> str:
    return " > ".join(filter(None, (nodes[-1].scope.path, label_of(nodes))))


def all_norms(graph: Graph) -> tuple[list[Match], list[NearMiss]]:
    found = find_norms(graph)
    return [*found.matches, *stored_norms(graph, found.taken)], found.near_misses


def find_sites(graph: Graph) -> list[Site]:
    """In the order of the graph."""
    matches, near_misses = all_norms(graph)
    sites: list[Site] = [_norm_site(graph, match) for match in matches]
    taken = {node for site in sites for node in site.nodes}
    for miss in near_misses:
        if miss.nodes[-1] not in taken and (site := _near_miss_site(graph, miss, taken)):
            sites.append(site)
            taken.update(site.nodes)
    return sorted(sites, key=lambda site: _position(site.nodes[-1]))


def _norm_site(graph: Graph, match: Match) -> NormSite:
    last = match.nodes[-1]
    inputs = [value for each in match.inputs if (value := last.scope.find(each.name))]
    outputs = last.outputs if "residual" in match.norm.parameters else [match.output]
    kind = f"{match.norm.kind} norm"
    return NormSite(graph, list(match.nodes), inputs, [*filter(None, outputs)], kind, match)


def _near_miss_site(graph: Graph, miss: NearMiss, taken: Container[Node]) -> NearMissSite | None:
    """The site takes in the arithmetic that follows, since a tap inside would stop a fusion."""
    nodes = set(miss.nodes)
    known = {value for node in nodes for value in (*node.inputs, *node.outputs)}
    pending = list(miss.nodes)
    while pending and len(nodes) < LONGEST_PATH:
        for node in [r for value in filter(None, pending.pop().outputs) for r in value.readers]:
            is_free = node not in nodes and node not in taken and node.scope is miss.nodes[0].scope
            is_closed = all(v is None or v in known or v.is_constant for v in node.inputs)
            if is_free and is_closed and node.op in _FUSABLE:
                nodes.add(node)
                known.update(node.outputs)
                pending.append(node)
    ordered = in_order(nodes)
    read = (value for node in ordered for value in filter(None, node.inputs))
    inputs = [value for value in dict.fromkeys(read) if value.producer not in nodes]
    outputs = escaping(nodes, ())
    if not outputs or any(value.dtype is None for value in (*inputs, *outputs)):
        return None
    return NearMissSite(graph, ordered, inputs, outputs, "near miss", miss.reason)


def _position(node: Node) -> tuple[int, ...]:
    owner = node.scope.owner
    return (*(_position(owner) if owner else ()), *node.position)
