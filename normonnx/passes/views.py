"""Following a layer's channels through the nodes that only reshape, transpose or pass them on."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import replace
from typing import Any

import numpy as np

from normonnx.graph.nodes import Node
from normonnx.passes.linear import Linear
from normonnx.recognize.affine import Affine
from normonnx.recognize.rules import VIEWS
from normonnx.sizes import count


def passes_on(node: Node) -> bool:
    """Whether the node's output is its input."""
    if node.op == "Dropout":
        return node.input(2) is None and not node.uses_extra_outputs()
    return node.op in ("Identity", "Cast") and node.output.dtype is node.inputs[0].dtype


def has_constant_settings(view: Node) -> bool:
    return all(value and value.is_constant for value in view.inputs[1:])


def moved_axis(node: Node, axis: int) -> int | None:
    if node.op not in VIEWS and not passes_on(node):
        return None
    before, after = node.inputs[0].shape, node.output.shape
    if not before or not after or -axis > len(before):
        return None
    if node.op == "Transpose":
        order = list(node.attributes.get("perm", range(len(before))[::-1]))
        is_valid = sorted(order) == list(range(len(before)))
        return order.index(len(before) + axis) - len(after) if is_valid else None
    return next(
        (
            moved
            for moved in range(-1, -len(after) - 1, -1)
            if after[moved] == before[axis] and count(after[moved:]) == count(before[axis:])
        ),
        None,
    )


def flattening(layer: Linear, excluded: Container[Node]) -> list[Node]:
    """The nodes that merge the last axes of a tensor into the layer's input, or pass it on."""
    value, views = layer.x, list[Node]()
    while (node := value.producer) and len(value.readers) == 1 and value.sole_reader():
        source = node.input(0)
        if node in excluded or not source or not source.shape or not value.shape:
            break
        is_merge = node.op in ("Flatten", "Reshape") and has_constant_settings(node)
        is_merge = is_merge and layer.input_axis == -1 and value.shape[:-1] == source.shape[:1]
        if not passes_on(node) and not (is_merge and count(source.shape[1:]) == layer.inputs):
            break
        value, views = source, [node, *views]
    return views


def flattened(chain: Affine, layer: Linear) -> Affine:
    """The chain with a scale and a shift for each input of the layer, if its axis was merged."""
    shape: Any = chain.output.shape
    if chain.axis is None or chain.axis == -len(shape) or len(shape) == layer.x.rank:
        return chain
    ones = (1,) * (-1 - chain.axis)
    scale, shift = (
        np.broadcast_to(each.reshape(-1, *ones), shape[1:]).ravel()
        for each in (chain.scale, chain.shift)
    )
    return replace(chain, scale=scale, shift=shift, axis=-1)
