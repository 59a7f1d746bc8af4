"""Taking out an Identity that a rewrite left."""

from __future__ import annotations

from normonnx.graph.graph import Graph
from normonnx.graph.nodes import Node


def drop_identity(graph: Graph, identity: Node) -> None:
    """Its readers read its input. One that names an output of its graph has to stay."""
    if identity.output.is_output:
        return
    for reader in list(identity.output.readers):
        graph.redirect(reader, identity.output, identity.inputs[0])
    graph.replace([identity], [], {})
