"""Validating a model: two checks in each runtime, and one against the model's original."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable
from dataclasses import replace

from normonnx.choices import Runtime
from normonnx.errors import InputError, ModelError
from normonnx.execute.compare import Check, Status, worse
from normonnx.execute.runners import Runner, open_unoptimized, runner_for
from normonnx.execute.taps import Subject
from normonnx.graph.load import ModelSource, load
from normonnx.progress import track
from normonnx.validation.against import OutputChecks, require_same_interface
from normonnx.validation.generate import InputShapes
from normonnx.validation.inputs import FeedSet, FeedSource, read_feeds
from normonnx.validation.per_norm import NormChecks
from normonnx.validation.report import ValidationReport, Verdict

_GENERATED_HINT = " (The inputs were generated. If they are the cause, give shapes or real inputs.)"


def validate(
    model: ModelSource,
    *,
    against: ModelSource | None = None,
    runtimes: str | Iterable[str] = Runtime.ORT_CPU,
    inputs: FeedSource = None,
    shapes: InputShapes | None = None,
    seed: int = 0,
    tolerance: float | None = None,
) -> ValidationReport:
    """Check each norm against the float64 reference, and the outputs against a baseline.

    A failed check is in the report, and raises nothing. `tolerance` is a share of a tensor's
    largest value, in place of the one that follows from its type and conditioning.
    """
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise InputError(f"the tolerance must be a finite number, 0 or more, not {tolerance}")
    chosen = list(map(Runtime, [runtimes] if isinstance(runtimes, str) else runtimes))
    if not chosen:
        raise InputError("no runtime was given")
    runners = {runtime.value: runner_for(runtime) for runtime in chosen}
    subject = Subject(load(model))
    norms = NormChecks(subject.graph, tolerance)
    original = None if against is None else Subject(load(against))
    if original:
        require_same_interface(original.model, subject.model)
    feeds = read_feeds(subject.model, inputs, shapes, seed)

    verdicts = [_against(original, subject, feeds, tolerance)] if original else []
    warnings: dict[int, str] = {}
    outputs: OutputChecks | ModelError
    try:
        outputs = OutputChecks(subject, feeds, tolerance)
    except ModelError as error:
        outputs = error
    for name, runner in runners.items():
        verdict = Verdict(name)
        try:
            verdict.outputs = _outputs(outputs, subject, runner, feeds)
            verdict.norms = _norms(norms, runner, feeds, warnings)
        except ModelError as error:
            verdict.error = f"{error}{_GENERATED_HINT if inputs is None else ''}"
        verdicts.append(verdict)
    label = os.fspath(model) if isinstance(model, str | os.PathLike) else "the model"
    return ValidationReport(label, list(feeds.sources), verdicts, list(warnings.values()))


def _against(
    original: Subject, changed: Subject, feeds: FeedSet, tolerance: float | None
) -> Verdict:
    """Both run with optimizations off, so that a difference is the models' and no runtime's."""
    verdict = Verdict("against the original")
    try:
        outputs = OutputChecks(original, feeds, tolerance)
        verdict.outputs = outputs.judge(changed, open_unoptimized)
        if not verdict.failures and tolerance is None:
            listed = {check.name for check in verdict.outputs}
            edited = outputs.judge_edit(changed, open_unoptimized)
            verdict.outputs += [check for check in edited if check.name not in listed]
    except ModelError as error:
        verdict.error = str(error)
    return verdict


def _outputs(
    outputs: OutputChecks | ModelError, subject: Subject, runner: Runner, feeds: FeedSet
) -> list[Check]:
    if isinstance(outputs, OutputChecks):
        return outputs.judge(subject, runner)
    # With no baseline, the runtime must still be able to run the untouched model.
    runner(subject.model)(next(iter(feeds)))
    return [
        Check(info.name, "output", Status.NOT_COMPARABLE, cause=f"there is no baseline: {outputs}")
        for info in subject.model.proto.graph.output
    ]


def _norms(
    norms: NormChecks, runner: Runner, feeds: FeedSet, warnings: dict[int, str]
) -> list[Check]:
    """The worst check of each norm. Adds to the warnings."""
    if not norms.oracles:
        return []
    run = runner(norms.model)
    worst: list[Check] = []
    for label in track(feeds.sources, "Running the norms"):
        given = feeds.read(label)
        checks, cautions = norms.judge(given, run(given))
        checks = [replace(check, feeds=label) for check in checks]
        worst = list(map(worse, worst or checks, checks))
        warnings |= cautions
    return worst
