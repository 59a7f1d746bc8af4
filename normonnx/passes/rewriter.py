"""What the passes share: checking a rewrite, making it, and keeping the record."""

from __future__ import annotations

from collections.abc import Sequence

from normonnx.choices import Target
from normonnx.emit.builder import Builder
from normonnx.graph.functions import walk
from normonnx.graph.graph import Graph
from normonnx.graph.nodes import Node, Value
from normonnx.passes.hazards import crash_prone_nodes, reads_misjudged_size
from normonnx.passes.probe import Probe, Prober
from normonnx.passes.report import Action, Entry, Report
from normonnx.sizes import count

#: Before this opset, arithmetic did not broadcast as NumPy does.
LOWEST_OPSET = 7
#: How many bytes folding may add to a model, by copying shared weights and storing computed ones.
MOST_GROWTH = 256 << 20

#: What was done, and what it became or why it was left.
Verdict = tuple[Action, str]


class Rewriter:
    def __init__(self, graph: Graph, report: Report, check: bool) -> None:
        self.graph, self.report = graph, report
        #: The nodes of norms and activations, which no fold may take apart.
        self.protected: set[Node] = set()
        #: The layers that a runtime would merge, which a fold would keep it from doing.
        self.repeated: set[Node] = set()
        self._prober = Prober(graph) if check else None
        self._crash_prone = crash_prone_nodes(graph)
        self._growth = 0

    @property
    def target(self) -> Target:
        return self.report.target

    def builder(self, label: str) -> Builder:
        return Builder(self.graph.opset, self.graph.fresh, f"{label}/")

    def replace(
        self,
        old: Sequence[Node],
        b: Builder,
        probe: Probe,
        protect: bool = False,
        at: Node | None = None,
    ) -> str | None:
        """Replace the nodes with what `b` holds, or return why not. See `Graph.replace`."""
        produced = {name for node in b.nodes for name in node.output} | b.data.keys()
        outputs = [value for node in old for value in node.outputs if value]
        outputs = [value for value in outputs if value.name in produced]
        if not self._crash_prone.isdisjoint(probe.nodes):
            return "ONNX Runtime could crash at load on the float16 Transpose and MatMul beside it"
        if reads_misjudged_size(walk(b.nodes), (v for node in probe.nodes for v in node.inputs)):
            return "ONNX Runtime may misjudge the size of its input, which the new nodes would read"
        if self._prober and (objection := self._prober.objection(probe, b, outputs)):
            return objection
        added = self.graph.replace(old, b.nodes, b.data, at)
        if protect:
            self.protected.update(added, *(body.nodes for node in added for body in node.bodies))
        self._release(probe.nodes, [*probe.shapes, *outputs])
        return None

    def _release(self, nodes: Sequence[Node], stand_ins: Sequence[Value]) -> None:
        """Drop old nodes that stay only because another node asks for their shape or type."""
        for node in reversed(nodes):
            value = node.output
            if not node.is_alive or value.is_output or value.data_readers():
                continue
            for reader in list(value.readers):
                if stand_in := next((v for v in stand_ins if _serves(v, value, reader)), None):
                    self.graph.redirect(reader, value, stand_in)
            if not value.readers and not node.uses_extra_outputs():
                self.graph.replace([node], [], {})

    def record(self, entry: Entry) -> None:
        self.report.entries.append(entry)

    def why_no_room(self, weight: Value, *readers: Node) -> str | None:
        """Takes the room for a new weight in the place of this one, if there is any."""
        growth = _bytes(weight) - sum(map(_bytes, sources(weight, readers)))
        if self._growth + growth > MOST_GROWTH:
            return f"new weights would grow the model by more than {MOST_GROWTH >> 20} MiB"
        self._growth += max(growth, 0)
        return None


def outcome(objection: str | None, action: Action, detail: str) -> Verdict:
    return (Action.LEFT, objection) if objection else (action, detail)


def sources(constant: Value, going: Sequence[Node] = ()) -> list[Value]:
    """The stored tensors that a constant is computed from, or only those that go with `going`."""
    found, seen, pending = [], set(going), [constant]
    while pending:
        value = pending.pop()
        node = value.producer
        readers = value.readers
        if going and (value.is_output or len(readers) > len(seen) or not seen.issuperset(readers)):
            continue
        if node is None or node.op == "Constant":
            found.append(value)
        elif node not in seen:
            seen.add(node)
            pending += [each for each in node.inputs if each and node.reads_data(each)]
    return list(dict.fromkeys(found))


def _serves(stand_in: Value, value: Value, reader: Node) -> bool:
    producer = stand_in.producer
    if producer and producer.scope is value.producer.scope:  # type: ignore[union-attr]
        while reader.scope is not producer.scope and reader.scope.owner:
            reader = reader.scope.owner
        if producer.position > reader.position:
            return False
    return value.shape is not None and (stand_in.shape, stand_in.dtype) == (
        value.shape,
        value.dtype,
    )


def _bytes(value: Value) -> int:
    return count(value.shape) * value.dtype.itemsize if value.is_constant else 0
