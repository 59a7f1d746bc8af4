"""A small network that holds every norm, spelled out as exporters leave them."""

from __future__ import annotations

import itertools

import numpy as np
import onnx
from onnx import helper, numpy_helper

from normonnx.choices import Kind
from normonnx.emit.builder import Builder
from normonnx.emit.primitives import emit_primitives
from normonnx.emit.request import Request
from normonnx.emit.standard import emit_standard
from normonnx.kinds import KINDS, Over
from normonnx.tensors import FLOAT32, Tensor

_CHANNELS, _SIDE, _OPSET = 32, 48, 17
_IMAGE = (2, _CHANNELS, _SIDE, _SIDE)
_TOKENS = (2, _CHANNELS, _SIDE * _SIDE)


def demo_model() -> onnx.ModelProto:
    """Its input `x` is an image of shape (2, 3, 48, 48). The weights are seeded."""
    numbers, random = itertools.count(), np.random.default_rng(0)
    b = Builder(_OPSET, lambda stem: f"{stem}_{next(numbers)}")

    def norm(kind: Kind, x: str, shape: tuple[int, ...], activation: str | None = None) -> str:
        size = shape[{Over.RUN: -1, Over.REST: 0}.get(KINDS[kind].over, 1)]
        params = {
            name: random.uniform(0.3, 0.9, 3 if name.endswith("_logits") else size)
            for name in KINDS[kind].parameters
        }
        request = Request(params, 8 if kind is Kind.GROUP else None, activation=activation)
        emit = emit_standard if kind in (Kind.BATCH, Kind.GROUP) else emit_primitives
        return emit(b, request.norm(kind, shape), Tensor(x, FLOAT32, shape))[0]

    def weight(*shape: int) -> str:
        return b.constant(random.normal(0, np.prod(shape[1:]) ** -0.5, shape), FLOAT32, "weight")

    def pointwise(x: str) -> str:
        return b.op("Conv", x, weight(_CHANNELS, _CHANNELS, 1, 1))

    y = b.op("Conv", "x", weight(_CHANNELS, 3, 3, 3), pads=[1] * 4)
    y = norm(Kind.BATCH, y, _IMAGE, "relu")
    y = norm(Kind.MEAN_ONLY, pointwise(y), _IMAGE, "relu")
    shape = (_CHANNELS, _CHANNELS, 1, 1)
    y = b.op("Conv", y, norm(Kind.WEIGHT, weight(*shape), shape))
    y = norm(Kind.GROUP, y, _IMAGE, "silu")
    y = norm(Kind.GLOBAL_RESPONSE, pointwise(y), _IMAGE)
    for kind in (Kind.INSTANCE, Kind.BATCH_INSTANCE, Kind.SWITCHABLE):
        y = norm(kind, pointwise(y), _IMAGE, "relu")
    y = norm(Kind.LAYER, b.op("Reshape", pointwise(y), b.ints(_TOKENS)), _TOKENS, "gelu")
    y = b.op("Tanh", norm(Kind.RMS, y, _TOKENS))
    b.rename(norm(Kind.L2, y, _TOKENS), "y")

    x, y_info = (
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, dims)
        for name, dims in (("x", (2, 3, _SIDE, _SIDE)), ("y", _TOKENS))
    )
    data = [numpy_helper.from_array(array, name) for name, array in b.data.items()]
    graph = helper.make_graph(b.nodes, "demo", [x], [y_info], data)
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", _OPSET)])
