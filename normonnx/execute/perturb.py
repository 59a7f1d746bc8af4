"""A model that rounds differently on every run, to learn how much that alone moves its results."""

from __future__ import annotations

import onnx

from normonnx import ops
from normonnx.emit.builder import Builder
from normonnx.graph.graph import Graph
from normonnx.graph.load import Model
from normonnx.graph.nodes import Node, Value
from normonnx.recognize import rules
from normonnx.tensors import FLOAT32, HALF_TYPES, is_float, resolution

#: Ops whose order of summation is up to the runtime, and those that magnify a rounding. Plain
#: arithmetic is left alone, since models also compute shapes with it.
_SHAKEN = {
    *("Conv", "ConvTranspose", "MatMul", "Gemm", "Einsum", "LSTM", "GRU", "RNN", "Attention"),
    *("CumSum", "DFT", "STFT", "Softmax", "LogSoftmax", "Sin", "Cos", "Exp", "Tanh", "Sigmoid"),
    *("QuantizeLinear", "DynamicQuantizeLinear", *rules.NORM_OPS),
}
#: Their error is a share of a spectrum's peak, which gives a part that should be 0 either sign.
_FOURIER = ("DFT", "STFT")
_ROUNDINGS = 4


def shaken(model: Model) -> Model:
    graph = Graph(model.copy())
    for seed, node in enumerate([node for node in graph.nodes() if _is_shaken(node)]):
        b = Builder(graph.opset, graph.fresh, "shake/")
        proto = onnx.NodeProto()
        proto.CopyFrom(node.proto)
        if is_float(node.inputs[0].dtype):
            proto.input[0] = _jittered(b, node.inputs[0], proto.input[0], 2 * seed)
        b.nodes.append(proto)
        if node.output and is_float(node.output.dtype):
            proto.output[0] = b.name("exact")
            moved = _jittered(b, node.output, proto.output[0], 2 * seed + 1, node.op in _FOURIER)
            b.rename(moved, node.output.name)
        graph.replace([node], b.nodes, b.data)
    return graph.finish(close_calls=False)


def _is_shaken(node: Node) -> bool:
    if not node.input(0) or node.inputs[0].is_constant:
        return False
    is_statistic = node.op in rules.REDUCTIONS and node.op != "ReduceSum"
    return is_statistic or node.op in _SHAKEN or node.proto.domain == ops.DOMAIN


def _jittered(b: Builder, like: Value, name: str, seed: int, is_spectrum: bool = False) -> str:
    """The tensor with each element moved by a few roundings."""
    is_half = like.dtype in HALF_TYPES
    dtype = FLOAT32 if is_half else like.dtype
    size = resolution(like.dtype) * (1 if is_half else _ROUNDINGS)
    wide = b.cast(name, like.dtype, dtype)
    shares = b.op("RandomUniformLike", wide, low=-size, high=size, seed=float(seed + 1))
    sizes = b.reduce("ReduceMax", b.op("Abs", wide), [-2, -1]) if is_spectrum else wide
    return b.cast(b.op("Add", wide, b.op("Mul", sizes, shares)), dtype, like.dtype)
