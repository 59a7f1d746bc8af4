"""Norms of constants, such as weight norm and weight standardization, become plain weights."""

from __future__ import annotations

import numpy as np

from normonnx.graph.nodes import Node
from normonnx.passes.linear import why_quantized
from normonnx.passes.probe import Probe
from normonnx.passes.report import Action
from normonnx.passes.rewriter import Rewriter, Verdict, outcome
from normonnx.recognize.match import Match
from normonnx.recognize.rules import VIEWS
from normonnx.sizes import is_static
from normonnx.tensors import FLOAT64


def is_of_constant(match: Match) -> bool:
    return all(each.is_constant for each in match.inputs)


def fold_weight(rewriter: Rewriter, match: Match) -> Verdict:
    objection = why_quantized(match.source) or _fold(rewriter, match)
    return outcome(objection, Action.FOLDED, "into a weight")


def _fold(rewriter: Rewriter, match: Match) -> str | None:
    constants, nodes = rewriter.graph.constants, [*match.context]
    values = {tensor.name: constants.get(tensor) for tensor in match.inputs}
    if any(array is None for array in values.values()):
        return "its input cannot be computed"
    with np.errstate(all="ignore"):
        try:
            weight = match.evaluate(values)  # type: ignore[arg-type]
        except ValueError as error:
            return f"its parameters do not fit its input: {error}"
        while (view := nodes[-1].output.sole_reader()) and _is_reshape(view):
            nodes.append(view)
            weight = weight.reshape(view.output.dims)
        output = nodes[-1].output
        weight = weight.astype(output.dtype)
    if not np.isfinite(weight.astype(FLOAT64) if weight.itemsize < 4 else weight).all():
        return f"its result is not finite in {output.dtype}"
    if objection := rewriter.why_no_room(match.source, *nodes):
        return objection
    b = rewriter.builder(match.label)
    if rewriter.graph.can_store(output, nodes[-1].scope):
        b.data[output.name] = weight
    else:
        b.rename(b.constant(weight, output.dtype, "weight"), output.name)
    return rewriter.replace(nodes[-1:], b, Probe(nodes))


def _is_reshape(node: Node) -> bool:
    return node.op in VIEWS and node.op != "Transpose" and is_static(node.output.shape)
