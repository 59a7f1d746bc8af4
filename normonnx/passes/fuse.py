"""Each norm that takes statistics of its input gets the form that the target asks for."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from normonnx import ops
from normonnx.choices import Kind, Target
from normonnx.emit.builder import Builder
from normonnx.emit.custom import emit_custom, why_no_kernel
from normonnx.emit.primitives import emit_primitives
from normonnx.emit.standard import FIRST_OPSET, emit_standard, why_no_op
from normonnx.graph.functions import walk
from normonnx.graph.graph import Graph
from normonnx.graph.nodes import Node
from normonnx.norm import OVER_AXES, Norm
from normonnx.passes.probe import Probe
from normonnx.passes.report import Action
from normonnx.passes.rewriter import Rewriter, Verdict, outcome
from normonnx.recognize import rules
from normonnx.recognize.match import Match
from normonnx.recognize.regions import NO_EPSILON
from normonnx.sizes import Size, Symbol, symbol
from normonnx.tensors import Tensor

Emitter = Callable[[Builder, Norm, Tensor], list[str]]
_FAIL_IF_EMPTY = rules.NORM_OPS.keys() - {"BatchNormalization"}
_TRAINING = "it is in training mode"


def fuse(rewriter: Rewriter, match: Match, group_op: bool) -> Verdict:
    if rewriter.target is Target.KERNELS:
        return _to_kernel(rewriter, match)
    if rewriter.target is Target.PRIMITIVES:
        return _to_primitives(rewriter, match)
    return _to_standard(rewriter, match, group_op)


def _to_kernel(rewriter: Rewriter, match: Match) -> Verdict:
    if _is_custom(match):
        return Action.KEPT, "already a kernel"
    if objection := why_no_kernel(match.norm, _input_type(match)):
        return Action.LEFT, objection
    if _is_in_training_mode(match):
        return Action.LEFT, _TRAINING
    b = emitted(rewriter, match, emit_custom)
    op = next(node.op_type for node in b.nodes if node.domain == ops.DOMAIN)
    return outcome(rewrite(rewriter, match, b), Action.FUSED, f"into {ops.DOMAIN}::{op}")


def _to_primitives(rewriter: Rewriter, match: Match) -> Verdict:
    has_op = _is_custom(match) or any(node.op in rules.NORM_OPS for node in match.nodes)
    if not has_op and set(match.warnings) <= {NO_EPSILON}:
        return Action.KEPT, "already arithmetic"
    b = emitted(rewriter, match, emit_primitives)
    return outcome(rewrite(rewriter, match, b), Action.LOWERED, "to arithmetic")


def _to_standard(rewriter: Rewriter, match: Match, group_op: bool) -> Verdict:
    graph, old_ops = rewriter.graph, {node.op for node in match.nodes}
    group_op = group_op and graph.opset >= FIRST_OPSET[Kind.GROUP]
    objection = why_no_op(match.norm, _input_type(match), graph.opset)
    if _is_in_training_mode(match):
        return Action.LEFT, _TRAINING
    if objection and not _is_custom(match):
        return Action.LEFT, objection
    # GroupNormalization is not brought in unasked, and is not taken away either.
    keeps_op = group_op or "GroupNormalization" in old_ops
    b = emitted(rewriter, match, partial(emit_standard, group_op=keeps_op))
    new_ops = sorted({node.op_type for node in walk(b.nodes)} & rules.NORM_OPS.keys())
    if _is_custom(match):
        return outcome(rewrite(rewriter, match, b), Action.LOWERED, "to standard ops")
    is_gain = not old_ops.isdisjoint(rules.REDUCTIONS) or "SimplifiedLayerNormalization" in old_ops
    is_gain = is_gain or (group_op and "GroupNormalization" in set(new_ops) - old_ops)
    if not is_gain and len(b.nodes) >= len(_going(graph, match, b)):
        return Action.KEPT, "already a standard op"
    return outcome(rewrite(rewriter, match, b), Action.FUSED, f"into {' and '.join(new_ops)}")


def emitted(rewriter: Rewriter, match: Match, emit: Emitter) -> Builder:
    """The new nodes, with the names of the old outputs."""
    b, x = rewriter.builder(match.label), _input_type(match)
    x.name = b.tensor(match.x, x.dtype)
    first = len(b.nodes)
    y, *sums = emit(b, match.norm, x)
    if _needs_guard(match, b):
        if sums:
            return emitted(rewriter, match, emit_primitives)
        y = b.unless_empty(x.name, y, first)
    b.rename(y, match.output.name)
    total = match.residual.output if match.residual else (match.nodes[-1].outputs[1:] or [None])[0]
    if (
        sums
        and total
        and (total.is_output or total.readers.keys() - _going(rewriter.graph, match, b))
    ):
        b.rename(sums[0], total.name)
    elif sums and b.nodes[-1].domain == ops.DOMAIN:
        # A call must list every output of its function. The kernel skips one with no name.
        b.nodes[-1].output[1] = ""
    return b


def rewrite(rewriter: Rewriter, match: Match, b: Builder) -> str | None:
    return rewriter.replace(_ends(match), b, _probe(match), protect=True)


def _needs_guard(match: Match, b: Builder) -> bool:
    """Whether the new nodes bring in an op that fails on an empty axis, and one may be empty."""
    old_ops, new_ops = {node.op for node in match.nodes}, {node.op_type for node in b.nodes}
    is_new = old_ops.isdisjoint(_FAIL_IF_EMPTY) and not new_ops.isdisjoint(_FAIL_IF_EMPTY)
    return is_new and match.norm.may_reduce_nothing(match.x.shape)


def _ends(match: Match) -> list[Node]:
    """The nodes whose outputs are made anew. The others go once nothing reads them."""
    return [*filter(None, [match.residual]), match.nodes[-1]]


def _going(graph: Graph, match: Match, b: Builder) -> set[Node]:
    return graph.unneeded(_ends(match), b.names_read())


def _probe(match: Match) -> Probe:
    norm, traces = match.norm, match.traces
    root = traces[0].root if traces else match.nodes[0].inputs[0]
    shape = traces[0].shape if traces else root.shape
    if shape is None:
        ranks = [len(each.shape or ()) for each in norm.parameters.values()]
        shape = tuple(symbol(Symbol("?", -axis)) for axis in range(max(-norm.axes[0], *ranks)))
    data = [each for each in match.inputs if each is norm.parameters.get("residual")]
    data += [match.source if match.residual else root]
    sizes = {size: number for trace in traces for size, number in trace.implied.items()}
    spanned = _spanned_axes(match, len(shape))
    for axis, size in spanned.items():
        if isinstance(shape[axis], Size) and size and root.shape == match.x.shape:
            sizes.setdefault(shape[axis], size)  # type: ignore[arg-type]
    free = set(range(len(shape))) - spanned.keys() if root.shape == match.x.shape else set()
    deviations = (1.0, math.sqrt(norm.epsilon)) if 1e-30 < norm.epsilon < 0.1 else (1.0,)
    return Probe(match.context, dict.fromkeys(data, shape), free, sizes, deviations)


def _spanned_axes(match: Match, rank: int) -> dict[int, int]:
    """The axes of the input that parameters vary along, with a size that suits them, or 0."""
    norm, spanned = match.norm, {}
    channel_axis = rank - 1 if norm.channels_last else 1
    if norm.kind not in OVER_AXES:
        spanned[channel_axis] = 2 * norm.groups if norm.groups > 1 else 0
    for name, operand in norm.parameters.items():
        if name != "residual" and not name.endswith("_weights"):
            axes = range(rank) if norm.kind in OVER_AXES else (0, channel_axis)
            for axis, size in zip(axes[::-1], (operand.shape or ())[::-1], strict=False):
                if size != 1:
                    spanned[axis] = size if isinstance(size, int) else spanned.get(axis, 0)
    return spanned


def _input_type(match: Match) -> Tensor:
    return Tensor("", match.output.dtype, match.x.shape)


def _is_custom(match: Match) -> bool:
    return match.nodes[0].proto.domain == ops.DOMAIN


def _is_in_training_mode(match: Match) -> bool:
    """Whether the op is batch norm of the input as it comes, and not another norm of a view."""
    is_plain = match.norm.kind is Kind.BATCH and not match.norm.has_stored_statistics
    return is_plain and any(node.op == "BatchNormalization" for node in match.nodes)
