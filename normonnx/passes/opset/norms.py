"""Norm ops that the new opset lacks, and GroupNormalization, whose scale changed at opset 21."""

from __future__ import annotations

from functools import partial

from normonnx.emit.primitives import emit_primitives
from normonnx.emit.standard import emit_standard
from normonnx.graph.graph import Graph
from normonnx.graph.shapes import schema_of
from normonnx.passes import fuse
from normonnx.passes.opset.move import Unmovable, differs
from normonnx.passes.report import Action, Entry, Report
from normonnx.passes.rewriter import Rewriter
from normonnx.recognize.find import find_norms
from normonnx.recognize.rules import NORM_OPS


def spell_out_norms(graph: Graph, opset: int, report: Report, check: bool) -> None:
    """ONNX's function bodies will not do for these: their variance is E[x²] - E[x]²."""
    rewriter = Rewriter(graph, report, check)
    for match in find_norms(graph).matches:
        changed = {n.op for n in match.nodes if n.op in NORM_OPS and differs(n, graph.opset, opset)}
        if "GroupNormalization" in changed:
            emit = partial(emit_standard, group_op=False)
        elif any(schema_of(op, "", opset) is None for op in changed):
            emit = partial(emit_primitives)
        else:
            continue
        why = match.obstacle or fuse.rewrite(rewriter, match, fuse.emitted(rewriter, match, emit))
        if why:
            raise Unmovable(f"cannot move {match.label!r} to opset {opset}: {why}")
        rewriter.record(Entry.of_match(match, Action.LOWERED, f"for opset {opset}"))
