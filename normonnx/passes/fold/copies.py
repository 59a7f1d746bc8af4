"""Writing a node anew, with other inputs."""

from __future__ import annotations

from collections.abc import Sequence

import onnx

from normonnx.emit.builder import Builder
from normonnx.graph.nodes import Node


def add_copy(b: Builder, node: Node, first_inputs: Sequence[str]) -> str:
    """Add the node with its first inputs replaced, and return the new name of its one output."""
    proto = onnx.NodeProto()
    proto.CopyFrom(node.proto)
    proto.input[:] = [*first_inputs, *node.proto.input[len(first_inputs) :]]
    proto.output[:] = [b.name("output")]
    b.nodes.append(proto)
    return proto.output[0]
