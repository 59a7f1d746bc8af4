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
from normonnx.passes.rewriter import Rewriter, outcome
from normonnx.recognize.affine import STORED_OPS, Affine, extensions, read_step, read_stored
from normonnx.recognize.match import Match
from normonnx.recognize.stored import as_norm
from normonnx.tensors import FLOAT32, FLOAT64

NO_LAYER = "no linear layer is beside it"
# A power of two, so that the variance that goes with it is exact and the deviation is 1.
_NEUTRAL_EPSILON = 2.0**-16


def settle(rewriter: Rewriter, objections: Objections, may_merge: bool) -> None:
    for node, chain in _chains(rewriter):
        if chain and (len(chain.nodes) > 1 or chain.has_norm_op):
            reason = next(filter(None, map(objections.get, chain.nodes)), None)
            _settle_chain(rewriter, chain, reason, may_merge)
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
            for longer in extensions(graph, step, None, rewriter.protected):
                if longer.axis not in (None, 1 - (step.x.rank or 0)):
                    break
                chain = longer
        seen.update(chain.nodes if chain else ())
        yield node, chain


def _settle_chain(rewriter: Rewriter, chain: Affine, reason: str | None, may_merge: bool) -> None:
    match, target = as_norm(rewriter.graph, chain), rewriter.target
    if not match and not chain.has_norm_op and (chain.axis is None or chain.x.rank == 2):
        return
    why = reason or _why_unfolded(chain.nodes)
    is_exact = chain.x.dtype in (FLOAT32, FLOAT64) and not cancels(chain)
    if target is Target.PRIMITIVES and chain.has_norm_op and is_exact:
        verdict = outcome(_merge(rewriter, chain, _scale_and_shift), Action.LOWERED, "to Mul, Add")
    elif len(chain.nodes) == 1 or not (may_merge and is_exact):
        for node in chain.nodes:
            if node.op in STORED_OPS:
                _settle_op(rewriter, node, why)
        if chain.has_norm_op:
            return
        verdict = Action.LEFT, CANCELLATION if cancels(chain) else why
    elif target is Target.PRIMITIVES:
        verdict = Action.KEPT, "already arithmetic"
    elif match and match.norm.kind is Kind.MEAN_ONLY:
        verdict = _mean_only(rewriter, match, why)
    else:
        verdict = outcome(
            _merge(rewriter, chain, _batch_norm), Action.FUSED, "into one BatchNormalization"
        )
    entries = entries_for(rewriter, chain, *verdict)
    if verdict[0] is not Action.KEPT or entries[0].kind != AFFINE:
        rewriter.report.entries += entries


def _mean_only(rewriter: Rewriter, match: Match, why: str) -> tuple[Action, str]:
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


def _why_unfolded(nodes: tuple[Node, ...]) -> str:
    x = next(
        each for each in nodes[0].inputs if not each.is_constant or each is nodes[0].inputs[-1]
    )
    y = nodes[-1].output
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
    shape[1] = chain.size
    probe = Probe(chain.nodes, {chain.x: tuple(shape)}, {0, *range(2, len(shape))})
    return rewriter.replace(chain.nodes[-1:], b, probe, protect=True)


def _batch_norm(b: Builder, chain: Affine) -> str:
    """ONNX Runtime runs this in one pass, and in the layout of the convolutions around it."""
    arrays: dict[str, Any] = {
        "scale": chain.scale,
        "bias": chain.shift,
        "mean": 0,
        "var": 1 - _NEUTRAL_EPSILON,
    }
    inputs = [
        b.constant(np.broadcast_to(array, chain.size), chain.x.dtype, name)
        for name, array in arrays.items()
    ]
    return b.op("BatchNormalization", chain.x.name, *inputs, epsilon=_NEUTRAL_EPSILON)


def _scale_and_shift(b: Builder, chain: Affine) -> str:
    y, ones = chain.x.name, (1,) * ((chain.x.rank or 0) - 2)
    for op, name, array in (("Mul", "scale", chain.scale), ("Add", "bias", chain.shift)):
        if op == "Add" or (array != 1).any():
            y = b.op(op, y, b.constant(array.reshape(-1, *ones), chain.x.dtype, name))
    return y
