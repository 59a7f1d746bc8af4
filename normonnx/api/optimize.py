"""`optimize` and `inspect`: the passes, in order."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import onnx

from normonnx.choices import Kind, Pass, Target
from normonnx.emit.functions import add_functions
from normonnx.errors import ModelError
from normonnx.files import PathLike, Sources
from normonnx.graph.functions import walk
from normonnx.graph.graph import Graph
from normonnx.graph.load import Model, ModelSource, load
from normonnx.graph.save import Saved, save
from normonnx.passes import activations, fold, leftovers, weights
from normonnx.passes.fuse import fuse
from normonnx.passes.linear import repeated_layers
from normonnx.passes.report import HARD_SWISH, NEAR_MISS, Action, Entry, Report
from normonnx.passes.rewriter import LOWEST_OPSET, Rewriter
from normonnx.progress import track
from normonnx.recognize.affine import STORED_OPS
from normonnx.recognize.custom import ops_that_may_reduce_nothing
from normonnx.recognize.find import find_norms

if TYPE_CHECKING:
    from normonnx.validation.inputs import FeedSource


@dataclass(frozen=True)
class Settings:
    target: Target
    opset: int | None = None
    skipped: frozenset[Pass] = frozenset()
    group_op: bool = False
    check: bool = True
    #: The result goes straight to ONNX Runtime's CPU provider, and is never stored.
    in_session: bool = False


@dataclass(frozen=True)
class Result:
    #: The model with its large weights still on disk.
    stored: Model
    report: Report

    @cached_property
    def model(self) -> onnx.ModelProto:
        """The model with all its weights in memory."""
        return self.stored.embedded()

    def save(self, path: PathLike) -> Saved:
        """Write the model, with any changes made to `model`."""
        edited = self.__dict__.get("model")
        return save(self.stored if edited is None else self.stored.edited_as(edited), path)


def optimize(
    model: ModelSource,
    target: str = "standard",
    *,
    opset: int | None = None,
    inputs: FeedSource | None = None,
    skip: Iterable[str] = (),
    group_op: bool = False,
    check: bool = True,
) -> Result:
    """Fold what can be folded, and give every other norm the form that `target` names.

    Each rewrite is tried on seeded probes first, unless `check` is false. With `inputs`, the whole
    model is compared too, and a difference raises ValidationError. `skip` names passes to leave
    out, and `group_op` allows GroupNormalization. The model passed in is never changed.
    """
    skipped = frozenset(map(Pass, [skip] if isinstance(skip, str) else skip))
    settings = Settings(Target(target), opset, skipped, group_op, check)
    original = load(model)
    if inputs is None:
        return run_passes(original, settings)
    from normonnx.validation.against import require_same
    from normonnx.validation.inputs import read_feeds

    feeds = read_feeds(original, inputs)
    original.sources |= Sources(Sources.of(inputs).protected)
    result = run_passes(original.copy(), settings)
    result.report.comparison = require_same(original, result.stored, feeds)
    return result


def inspect(model: ModelSource, target: str = "standard", **options: Any) -> Report:
    """Each norm of the model, and what `optimize` would do with it. Nothing is written."""
    return optimize(model, target, **options).report


def run_passes(model: Model, settings: Settings) -> Result:
    """Edits the model in place."""
    report = Report(settings.target, nodes_before=_count_nodes(model))
    if settings.opset is not None:
        from normonnx.passes.opset import convert_opset

        convert_opset(model, settings.opset, report, settings.check)
    graph = Graph(model)
    if 0 < graph.opset < LOWEST_OPSET:
        raise ModelError(
            f"the model has opset {graph.opset}: optimize it with --opset {LOWEST_OPSET} or later"
        )
    _rewrite(Rewriter(graph, report, settings.check), settings)
    guarded = ops_that_may_reduce_nothing(graph)
    add_functions(graph.finish().proto, guarded)
    report.nodes_after = _count_nodes(model)
    return Result(model, report)


def _rewrite(rewriter: Rewriter, settings: Settings) -> None:
    skipped = settings.skipped
    found = find_norms(rewriter.graph, rewriter.target is Target.KERNELS)
    # Custom ops with stored statistics alone are affine maps, which may fold.
    matches = [
        match for match in found.matches if match.nodes[0].op not in STORED_OPS or match.traces
    ]
    rewriter.protected.update(node for match in matches for node in match.nodes)
    for miss in found.near_misses:
        rewriter.protected.update(miss.nodes)
        rewriter.record(Entry.of_nodes(NEAR_MISS, miss.nodes, Action.LEFT, miss.reason))
    for match in track(matches, "Rewriting norms"):
        name = Pass.WEIGHTS if weights.is_of_constant(match) else Pass.FUSE
        if name in skipped or match.obstacle:
            verdict = Action.LEFT, match.obstacle or f"the pass {name} was skipped"
        elif name is Pass.WEIGHTS:
            verdict = weights.fold_weight(rewriter, match)
        else:
            verdict = fuse(rewriter, match, settings.group_op)
        rewriter.record(Entry.of_match(match, *verdict))

    spelled = activations.spelled_activations(rewriter)
    rewriter.protected.update(node for each in spelled for node in each.nodes)
    if Pass.HARD_SWISH not in skipped:
        for each in spelled:
            if each.name == HARD_SWISH and each.nodes[-1].is_alive:
                activations.name_hard_swish(rewriter, each)
    if settings.in_session:
        rewriter.repeated.update(repeated_layers(rewriter.graph))
    may_fold = Pass.FOLD not in skipped
    objections = fold.fold_all(rewriter) if may_fold else {}
    leftovers.settle(rewriter, objections, may_fold, settings.in_session)
    if may_fold and rewriter.report.count(Action.LOWERED, Kind.BATCH):
        fold.fold_all(rewriter)  # The Mul of a lowered BatchNorm may fold where the whole did not.


def _count_nodes(model: Model) -> int:
    return sum(1 for _ in walk(model.proto.graph.node))
