"""The places where a right rewrite would still break a model in ONNX Runtime."""

from __future__ import annotations

from collections.abc import Iterable

import onnx

from normonnx import ops
from normonnx.graph.graph import Graph
from normonnx.graph.nodes import Node, Value
from normonnx.recognize.affine import ARITHMETIC, STORED_OPS
from normonnx.recognize.rules import CASTS, VIEWS
from normonnx.tensors import FLOAT16


def crash_prone_nodes(graph: Graph) -> set[Node]:
    """The nodes in and next to each path from a float16 Transpose of the first axis to a MatMul.

    ONNX Runtime can crash at load when it fuses those two. Whether it does depends on the nodes
    before, between and after them, so a model that loads keeps all of these as they are.
    """
    found: set[Node] = set()
    for node in graph.nodes():
        if node.op != "Transpose" or node.output.dtype != FLOAT16 or node.output.rank in (1, 2):
            continue
        if node.attributes.get("perm", [-1])[:1] != [0] and (path := _path_to_matmuls(node)):
            found |= path | _path_from_source(node)
    return found


def reads_misjudged_size(new: Iterable[onnx.NodeProto], inputs: Iterable[Value | None]) -> bool:
    """Whether ONNX Runtime could give a Shape or an If among the new nodes a wrong size."""
    return any(value and value.may_be_misjudged for value in inputs) and any(map(_asks_shape, new))


def _asks_shape(node: onnx.NodeProto) -> bool:
    if node.domain == ops.DOMAIN:
        # The function bodies of the ops with a channel axis reshape their input, and back.
        return "axes" not in ops.OPS[node.op_type].attributes
    return node.op_type in ("Shape", "If")


def _path_to_matmuls(transpose: Node) -> set[Node]:
    path, pending = {transpose}, [transpose]
    matmuls = []
    while pending:
        for reader in pending.pop().output.data_readers():
            if reader.op == "MatMul":
                matmuls.append(reader)
            elif reader not in path and _may_vanish(reader):
                path.add(reader)
                pending.append(reader)
    biases = (reader for each in matmuls for reader in each.output.readers if reader.op == "Add")
    return {*path, *matmuls, *biases} if matmuls else set()


def _path_from_source(node: Node) -> set[Node]:
    path = set()
    while producer := next((v.producer for v in node.inputs if v and not v.is_constant), None):
        path.add(producer)
        if not _may_vanish(producer):
            break
        node = producer
    return path


def _may_vanish(node: Node) -> bool:
    """Whether a fold, or the runtime's optimizer, could take the node away."""
    if node.op in ARITHMETIC:
        return any(value.is_constant for value in node.inputs)
    return node.op in (*VIEWS, *CASTS, *STORED_OPS, "Identity", "Dropout", "Expand")
