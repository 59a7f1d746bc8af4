"""Validating a model: two checks in each runtime, and one against the model's original."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable
from dataclasses import replace

from normonnx.choices import Runtime
from normonnx.errors import InputError, ModelError
from normonnx.execute.compare import Check, Status, worse
from normonnx.execute.runners import Runner, runner_for
from normonnx.execute.taps import Subject
from normonnx.files import Sources
from normonnx.graph.load import ModelSource, files_of, load
from normonnx.progress import track
from normonnx.validation.against import compare_models, require_same_interface
from normonnx.validation.generate import InputShapes
from normonnx.validation.inputs import FeedSet, FeedSource, read_feeds
from normonnx.validation.oracles import Oracle
from normonnx.validation.outputs import BaselineOutputs, OutputComparison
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
    # Generated inputs suit the original, so that a model which takes less than that is caught.
    feeds = read_feeds((original or subject).model, inputs, shapes, seed)

    verdicts = [compare_models(original, subject, feeds, tolerance)] if original else []
    warnings: dict[Oracle, str] = {}
    expected: BaselineOutputs | ModelError
    try:
        expected = BaselineOutputs(subject, feeds)
    except ModelError as error:
        expected = error
    for name, runner in runners.items():
        verdict = Verdict(name)
        try:
            verdict.outputs = _outputs(expected, subject, runner, feeds, tolerance)
            verdict.norms = _norms(norms, runner, feeds, warnings)
        except ModelError as error:
            verdict.error = f"{error}{_GENERATED_HINT if inputs is None else ''}"
        verdicts.append(verdict)
    label = os.fspath(model) if isinstance(model, str | os.PathLike) else "the model"
    sources = files_of(subject.model) | files_of(original and original.model) | Sources.of(inputs)
    return ValidationReport(label, list(feeds.sources), verdicts, list(warnings.values()), sources)


def _outputs(
    expected: BaselineOutputs | ModelError,
    subject: Subject,
    runner: Runner,
    feeds: FeedSet,
    tolerance: float | None,
) -> list[Check]:
    if isinstance(expected, BaselineOutputs):
        return OutputComparison(expected, subject, runner, tolerance).in_runtime()
    # With no baseline, the runtime must still be able to run the untouched model.
    runner(subject.model)(next(iter(feeds)))
    return [
        Check(info.name, "output", Status.NOT_COMPARABLE, cause=f"there is no baseline: {expected}")
        for info in subject.model.proto.graph.output
    ]


def _norms(
    norms: NormChecks, runner: Runner, feeds: FeedSet, warnings: dict[Oracle, str]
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
