"""Norms of constants, such as weight norm and weight standardization, become plain weights."""

from __future__ import annotations

import numpy as np

from normonnx.graph.nodes import Node
from normonnx.passes.linear import why_quantized
from normonnx.passes.probe_sizes import Probe
from normonnx.passes.rewriter import Rewriter
from normonnx.reasons import Cause, Refusal
from normonnx.recognize.match import Match
from normonnx.recognize.rules import VIEWS
from normonnx.sizes import is_static
from normonnx.tensors import FLOAT64


def fold_weight(rewriter: Rewriter, match: Match) -> None:
    if reason := why_quantized(match.source):
        raise Refusal(*reason)
    constants, nodes = rewriter.graph.constants, [*match.context]
    values = {tensor.name: constants.get(tensor) for tensor in match.inputs}
    if any(array is None for array in values.values()):
        raise Refusal(Cause.NOT_CONSTANT, "its input cannot be computed")
    with np.errstate(all="ignore"):
        try:
            weight = match.evaluate(values)  # type: ignore[arg-type]
        except ValueError as error:
            text = f"its parameters do not fit its input: {error}"
            raise Refusal(Cause.UNKNOWN_SHAPE, text) from error
        while (view := nodes[-1].output.sole_reader()) and _is_reshape(view):
            nodes.append(view)
            weight = weight.reshape(view.output.dims)
        output = nodes[-1].output
        weight = weight.astype(output.dtype)
    if not np.isfinite(weight.astype(FLOAT64) if weight.itemsize < 4 else weight).all():
        raise Refusal(Cause.OUT_OF_RANGE, f"its result is not finite in {output.dtype}")
    rewriter.reserve_room(match.source, *nodes)
    b = rewriter.builder(match.label)
    if rewriter.graph.can_store(output, nodes[-1].scope):
        b.data[output.name] = weight
    else:
        b.rename(b.constant(weight, output.dtype, "weight"), output.name)
    rewriter.replace(nodes[-1:], b, Probe(nodes))


def _is_reshape(node: Node) -> bool:
    return node.op in VIEWS and node.op != "Transpose" and is_static(node.output.shape)
