"""Comparing the outputs of a model with a baseline: its own, or that of its original."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from typing import Any

from normonnx.errors import InputError, ModelError, ValidationError
from normonnx.execute.compare import Check, Status, worse
from normonnx.execute.runners import Runner, open_baseline, open_unoptimized
from normonnx.execute.taps import Subject
from normonnx.graph.load import Model
from normonnx.progress import track
from normonnx.validation.baseline import Baseline
from normonnx.validation.edits import edited_weight, sole_edit
from normonnx.validation.inputs import FeedSet, FeedSource, read_feeds
from normonnx.validation.locate import TensorComparison
from normonnx.validation.signature import inputs_of


class OutputChecks:
    """Runs the baseline once, and then any number of others. One session is open at a time."""

    def __init__(self, original: Subject, feeds: FeedSet, tolerance: float | None) -> None:
        self._original, self._feeds, self._tolerance = original, feeds, tolerance
        self._baseline = Baseline(original)
        self._expected = self._outputs(original, open_baseline, "Running the baseline")

    def judge(self, other: Subject, runner: Runner) -> list[Check]:
        """The worst check of each output. The first that failed is followed to its place."""
        worst: dict[str, Check] = {}
        for label, found in self._outputs(other, runner, "Running the model").items():
            feeds, expected = self._feeds.read(label), self._expected[label]
            for check in self._baseline.judge_outputs(feeds, found, expected, self._tolerance):
                check = replace(check, feeds=label)
                worst[check.name] = worse(worst.get(check.name, check), check)
        checks = list(worst.values())
        excused = [check for check in checks if check.status is Status.NOT_COMPARABLE]
        if excused:
            tensors = TensorComparison(self._baseline, other, runner, self._feeds, excused[0].feeds)
            # A runtime that ran the model may still refuse further outputs.
            with suppress(ModelError):
                checks += tensors.last_comparable([each.name for each in excused], self._tolerance)
        for index, check in enumerate(checks):
            if check.failed:
                tensors = TensorComparison(self._baseline, other, runner, self._feeds, check.feeds)
                checks[index] = tensors.located(check)
                break
        return checks

    def judge_edit(self, other: Subject, runner: Runner) -> list[Check]:
        """The one node in which the models differ, which the outputs need not show."""
        name = sole_edit(self._original.graph, other.graph)
        if name is None:
            return []
        if weight := edited_weight(self._original.graph, other.graph, name):
            return [weight]
        tensors = TensorComparison(
            self._baseline, other, runner, self._feeds, next(iter(self._feeds.sources))
        )
        (check,) = tensors.compare([name], self._tolerance).values()
        if check.kind == "output" or check.status is Status.NOT_COMPARABLE:
            return []
        return [tensors.located(check) if check.failed else check]

    def _outputs(self, subject: Subject, runner: Runner, task: str) -> dict[str, dict[str, Any]]:
        run = runner(subject.model)
        return {label: run(self._feeds.read(label)) for label in track(self._feeds.sources, task)}


def require_same_interface(original: Model, changed: Model) -> None:
    def required(model: Model) -> str:
        inputs = (each for each in inputs_of(model).values() if not each.has_default)
        return ", ".join(sorted(f"{each.name!r} ({each.dtype})" for each in inputs))

    if (was := required(original)) != (now := required(changed)):
        raise InputError(f"the models take different inputs: the original {was}, the other {now}")
    outputs = {info.name for info in changed.proto.graph.output}
    if missing := [info.name for info in original.proto.graph.output if info.name not in outputs]:
        raise InputError(f"the original has an output {missing[0]!r}, and the other model has not")


def require_same(original: Model, changed: Model, inputs: FeedSource | FeedSet) -> str:
    """Raises ValidationError if an output differs. Returns a line on what was compared."""
    outputs = OutputChecks(Subject(original), read_feeds(original, inputs), None)
    checks = outputs.judge(Subject(changed), open_unoptimized)
    if failure := next((check for check in checks if check.failed), None):
        raise ValidationError(f"on {failure.feeds}, {failure}")
    passed = [check for check in checks if check.status is Status.PASSED]
    parts = [str(check) for check in checks if check.status is Status.NOT_COMPARABLE]
    for kind, noun in (("output", "output"), ("tensor", "inner tensor")):
        if errors := [check.error or 0 for check in passed if check.kind == kind]:
            subject = f"1 {noun} is" if len(errors) == 1 else f"{len(errors)} {noun}s are"
            parts.append(f"{subject} the same within {max(errors):.1e} of the largest value")
    return "; ".join(parts if passed else [*parts, "nothing could be compared"])
