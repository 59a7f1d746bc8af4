"""ReduceL2, which NPUs lack, inside the norms that could not be rewritten as a whole."""

from __future__ import annotations

from normonnx.emit.parts import wide
from normonnx.graph.arithmetic import listed
from normonnx.graph.nodes import Node
from normonnx.passes.plan import REDUCE_L2, Action, Decision, Plan
from normonnx.passes.probe_sizes import Probe
from normonnx.passes.rewriter import Rewriter
from normonnx.reasons import Refusal
from normonnx.tensors import is_float


def lower_lengths(rewriter: Rewriter, plan: Plan) -> None:
    left = (node for each in plan if each.action is Action.LEFT for node in each.nodes)
    for node in dict.fromkeys(node for node in left if node.op == "ReduceL2" and node.is_alive):
        try:
            _lower(rewriter, node)
        except Refusal as refusal:
            rewriter.record_left([node], refusal.reason, REDUCE_L2)


def _lower(rewriter: Rewriter, node: Node) -> None:
    x, b = node.inputs[0], rewriter.builder(node.label)
    axes = listed(node.attributes, "axes", rewriter.graph.constants.get(node.input(1)))
    if not axes or not is_float(x.dtype) or x.is_constant or x.shape is None:
        return
    widened = b.cast(x.name, x.dtype, wide(x.dtype))
    squares = b.op("Mul", widened, widened)
    total = b.reduce("ReduceSum", squares, axes, keepdims=node.attributes.get("keepdims", 1))
    b.rename(b.cast(b.op("Sqrt", total), wide(x.dtype), x.dtype), node.output.name)
    rewriter.replace([node], b, Probe([node], {x: x.shape}, range(len(x.shape))), protect=True)
    rewriter.add(Decision(REDUCE_L2, [node], Action.LOWERED, "to arithmetic"))
