"""Folding a scale into the per-channel steps of a quantized weight, so that no integer changes."""

from __future__ import annotations

import numpy as np

from normonnx.emit.builder import Builder
from normonnx.graph.constants import Constants
from normonnx.graph.nodes import Node, Value
from normonnx.passes.fold.copies import add_copy
from normonnx.passes.linear import Linear, read_constant, require_in_range
from normonnx.reasons import Cause, Refusal
from normonnx.tensors import FLOAT64


def quantizers(weight: Value) -> list[Node]:
    """The DequantizeLinear that makes the weight, and the QuantizeLinear before it, if any."""
    nodes = []
    for op in ("DequantizeLinear", "QuantizeLinear"):
        if not weight.producer or weight.producer.op != op:
            break
        nodes.append(weight.producer)
        weight = weight.producer.inputs[0]
    return nodes


def write_weight(b: Builder, constants: Constants, layer: Linear, scale: np.ndarray) -> str:
    """Add the nodes that make the layer's weight times a scale per output channel."""
    dequantize, *quantize = nodes = quantizers(layer.weight)
    if not all(value.is_constant for node in nodes for value in node.inputs[1:] if value):
        raise _refusal("its steps are not plain constants")
    if not nodes[-1].inputs[0].is_constant:
        raise _refusal("its integers are not plain constants")
    if (scale == 1).all():
        return layer.weight.name
    if (scale <= 0).any():
        raise _refusal("a scale that is not positive would change its integers")
    steps = read_constant(constants, dequantize.inputs[1])
    axis = int(layer.inputs_first)
    if steps.size == 1 and np.ptp(scale) == 0:
        scale = scale.flat[0]
    elif not all(_is_per_channel(node, axis, layer) for node in nodes):
        raise _refusal("it has no step per output channel")
    require_in_range(np.abs(steps).astype(FLOAT64), scale, steps.dtype)
    new_steps = (steps * scale).astype(steps.dtype)
    name, codes = b.constant(new_steps, steps.dtype, "step"), dequantize.inputs[0].name
    for node in quantize:
        if not np.array_equal(read_constant(constants, node.inputs[1]), steps):
            raise _refusal("it is quantized and dequantized with different steps")
        weight = read_constant(constants, node.inputs[0])
        shape = (-1, *[1] * (weight.ndim - 1 - axis))
        # On the grid itself, no rounding of the products can move a weight to the next integer.
        on_grid = np.rint(weight / steps.reshape(shape)) * new_steps.reshape(shape)
        codes = add_copy(b, node, [b.constant(on_grid, weight.dtype, "weight"), name])
    return add_copy(b, dequantize, [codes, name])


def _is_per_channel(node: Node, axis: int, layer: Linear) -> bool:
    is_blocked = node.attributes.get("block_size", 0) > 0
    has_axis = node.attributes.get("axis", 1) % len(layer.weight.dims) == axis
    return has_axis and not is_blocked and node.inputs[1].shape == (layer.outputs,)


def _refusal(why: str) -> Refusal:
    return Refusal(Cause.QUANTIZED, f"the layer's weight is quantized, and {why}")
