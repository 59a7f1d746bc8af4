"""The BatchNorms and affine chains that no linear layer took: merged, lowered, or explained."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from normonnx import ops
from normonnx.choices import Kind, Target
from normonnx.emit.builder import Builder
from normonnx.emit.custom import emit_custom, why_no_kernel
from normonnx.emit.primitives import emit_primitives
from normonnx.emit.standard import emit_standard
from normonnx.graph.nodes import Node
from normonnx.passes import fuse
from normonnx.passes.fold import CANCELLATION, Objections, cancels, entries_for
from normonnx.passes.linear import LINEAR_OPS, why_not_constant
from normonnx.passes.probe import Probe
from normonnx.passes.report import AFFINE, NEAR_MISS, Action, Entry
from normonnx.passes.rewriter import Rewriter, Verdict, outcome
from normonnx.recognize.affine import STORED_OPS, Affine, extensions, read_step, read_stored
from normonnx.recognize.match import Match
from normonnx.recognize.stored import as_norm
from normonnx.sizes import Dim, count
from normonnx.tensors import FLOAT32, FLOAT64, shape_of

NO_LAYER = "no linear layer is beside it"
_MERGED = "into one BatchNormalization"
# A power of two, so that the variance that goes with it is exact and the deviation is 1.
_NEUTRAL_EPSILON = 2.0**-16


def settle(rewriter: Rewriter, objections: Objections, may_merge: bool, in_session: bool) -> None:
    for node, chain in _chains(rewriter):
        if chain:
            why = next(filter(None, map(objections.get, chain.nodes)), None) or _why_unfolded(chain)
            match = as_norm(rewriter.graph, chain)
            if match or chain.has_norm_op:
                _settle_norm(rewriter, chain, match, why, may_merge)
            else:
                _settle_affine(rewriter, chain, why, may_merge and in_session)
        elif node.op in STORED_OPS:
            _settle_op(rewriter, node)


def _chains(rewriter: Rewriter) -> Iterator[tuple[Node, Affine | None]]:
    """Each node that no earlier chain holds, with the longest chain per channel that it begins."""
    graph, seen = rewriter.graph, set[Node]()
    for node in list(graph.nodes()):
        if node in seen or node in rewriter.protected or not node.is_alive:
            continue
        chain, step = None, read_step(graph, node)
        if step and (step.x.rank or 0) > 1:
            for longer in extensions(graph, step, rewriter.protected):
                if longer.axis not in (None, 1 - (step.x.rank or 0)):
                    break
                chain = longer
        seen.update(chain.nodes if chain else ())
        yield node, chain


def _settle_norm(
    rewriter: Rewriter, chain: Affine, match: Match | None, why: str, may_merge: bool
) -> None:
    is_lowering = rewriter.target is Target.PRIMITIVES
    if is_lowering and not chain.has_norm_op:
        verdict = Action.KEPT, "already arithmetic"
    elif is_lowering and _can_merge(rewriter, chain):
        verdict = outcome(_merge(rewriter, chain, _scale_and_shift), Action.LOWERED, "to Mul, Add")
    elif len(chain.nodes) > 1 and match and match.norm.kind is Kind.MEAN_ONLY:
        verdict = _mean_only(rewriter, match, why) if may_merge else (Action.LEFT, why)
    elif len(chain.nodes) > 1 and may_merge and _can_merge(rewriter, chain):
        verdict = outcome(_merge(rewriter, chain, _batch_norm), Action.FUSED, _MERGED)
    elif chain.has_norm_op:
        for node in chain.nodes:
            if node.op in STORED_OPS:
                _settle_op(rewriter, node, why)
        return
    else:
        verdict = Action.LEFT, CANCELLATION if cancels(rewriter.graph, chain) else why
    rewriter.report.entries += entries_for(rewriter, chain, *verdict)


def _settle_affine(rewriter: Rewriter, chain: Affine, why: str, may_merge: bool) -> None:
    """Arithmetic before a Conv takes ONNX Runtime out of its blocked layout. BatchNorm does not."""
    feeds_conv = any(node.op == "Conv" for node in chain.output.readers) and chain.x.rank == 4
    if may_merge and feeds_conv and len(chain.nodes) > 1 and _can_merge(rewriter, chain):
        verdict = outcome(_merge(rewriter, chain, _batch_norm), Action.FUSED, _MERGED)
    elif why != NO_LAYER and (chain.scale != 1).any() and chain.axis is not None:
        verdict = Action.LEFT, why
    else:
        return
    rewriter.record(Entry.of_nodes(AFFINE, chain.nodes, *verdict))


def _can_merge(rewriter: Rewriter, chain: Affine) -> bool:
    # An axis of unknown size may have size 1, which arithmetic broadcasts and a norm op does not.
    has_channels = chain.nodes[0].op in STORED_OPS or isinstance(shape_of(chain.x)[1], int)
    return (
        has_channels and chain.x.dtype in (FLOAT32, FLOAT64) and not cancels(rewriter.graph, chain)
    )


def _channels(chain: Affine) -> Dim:
    return shape_of(chain.x)[1] if chain.axis is None else chain.size


def _mean_only(rewriter: Rewriter, match: Match, why: str) -> Verdict:
    if rewriter.target is not Target.KERNELS or why_no_kernel(match.norm, match.source):
        return Action.LEFT, why
    objection = fuse.rewrite(rewriter, match, fuse.emitted(rewriter, match, emit_custom))
    return outcome(objection, Action.FUSED, f"into {ops.DOMAIN}::MeanOnlyBatchNorm")


def _settle_op(rewriter: Rewriter, node: Node, why: str | None = None) -> None:
    match, target = read_stored(rewriter.graph, node), rewriter.target
    if match is None:
        if node.op == "BatchNormalization":
            reason = "the shapes or types of its inputs are unknown, or do not fit a norm"
            rewriter.record(Entry.of_nodes(NEAR_MISS, [node], Action.LEFT, reason))
        return
    is_custom = node.proto.domain == ops.DOMAIN
    if target is Target.PRIMITIVES or (is_custom and target is Target.STANDARD):
        emit = emit_primitives if target is Target.PRIMITIVES else emit_standard
        objection = fuse.rewrite(rewriter, match, fuse.emitted(rewriter, match, emit))
        form = "arithmetic" if target is Target.PRIMITIVES else "standard ops"
        verdict = outcome(objection, Action.LOWERED, f"to {form}")
    elif is_custom:
        verdict = Action.KEPT, "already a kernel"
    else:
        varying = (why_not_constant(each, "a parameter") for each in node.inputs[1:])
        verdict = Action.LEFT, next(filter(None, varying), why or "its constants are not finite")
    rewriter.record(Entry.of_match(match, *verdict))


def _why_unfolded(chain: Affine) -> str:
    x, y = chain.x, chain.output
    if x.producer and x.producer.op in LINEAR_OPS:
        if x.sole_reader():
            return f"the {x.producer.op} before it has no plain weight"
        return f"the output of the {x.producer.op} before it has a second reader"
    if not y.sole_reader() and any(reader.op in LINEAR_OPS for reader in y.readers):
        return "its output has a second reader"
    return NO_LAYER


def _merge(rewriter: Rewriter, chain: Affine, emit: Callable[[Builder, Affine], str]) -> str | None:
    b = rewriter.builder(chain.nodes[-1].label)
    b.rename(emit(b, chain), chain.output.name)
    shape = list(chain.x.shape or ())
    shape[1] = _channels(chain)
    probe = Probe(chain.nodes, {chain.x: tuple(shape)}, {0, *range(2, len(shape))})
    return rewriter.replace(chain.nodes[-1:], b, probe)


def _batch_norm(b: Builder, chain: Affine) -> str:
    """ONNX Runtime runs this in one pass, and in the layout of the convolutions around it."""
    arrays: dict[str, Any] = {
        "scale": chain.scale,
        "bias": chain.shift,
        "mean": 0,
        "var": 1 - _NEUTRAL_EPSILON,
    }
    inputs = [
        b.constant(np.full(count([_channels(chain)]), array), chain.x.dtype, name)
        for name, array in arrays.items()
    ]
    return b.op("BatchNormalization", chain.x.name, *inputs, epsilon=_NEUTRAL_EPSILON)


def _scale_and_shift(b: Builder, chain: Affine) -> str:
    y, ones = chain.x.name, (1,) * ((chain.x.rank or 0) - 2)
    for op, name, array in (("Mul", "scale", chain.scale), ("Add", "bias", chain.shift)):
        if op == "Add" or (array != 1).any():
            y = b.op(op, y, b.constant(array.reshape(-1, *ones), chain.x.dtype, name))
    return y
