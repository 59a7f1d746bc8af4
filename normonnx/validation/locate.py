"""Following an output that differs back to the first tensor that does."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from normonnx.errors import ModelError
from normonnx.execute.compare import Check, Status, compare
from normonnx.execute.runners import Runner, open_baseline
from normonnx.execute.taps import Subject
from normonnx.graph.nodes import Value
from normonnx.tensors import is_float
from normonnx.validation.baseline import Baseline
from normonnx.validation.edits import edits, named
from normonnx.validation.inputs import FeedSet
from normonnx.validation.lineage import ancestors, parents

#: Tensors are compared this many at a time, to bound the memory.
_SAMPLE = 96
#: A difference may grow on its way, so inner tensors get a tolerance this many times tighter.
_TIGHTER = 4
#: Perturbed runs in a search, where the verdict is settled and most tensors do differ.
_RUNS = 3
#: A tensor that needs this tolerance already feels the chaos that makes an output useless.
_NEAR_CHAOS = 1e-2


class TensorComparison:
    """The baseline, and the same or a changed model in some runtime, on one set of feeds."""

    def __init__(
        self, baseline: Baseline, other: Subject, runner: Runner, feeds: FeedSet, label: str
    ) -> None:
        self._baseline, self._other, self._runner = baseline, other, runner
        self._original, self._values = baseline.subject, baseline.subject.graph.main.values
        self._label, self._feeds = label, feeds.read(label)

    def compare(self, names: Sequence[str], tolerance: float | None) -> dict[str, Check]:
        found, expected = self._found(names), self._expected(names)
        checks = self._baseline.judge(self._feeds, found, expected, tolerance)
        return {name: replace(check, feeds=self._label) for name, check in checks.items()}

    def located(self, check: Check) -> Check:
        """A failed check, with its place and its cause."""
        known = {check.name: check}
        # If the runtime refuses further outputs, what is known so far still holds.
        with suppress(ModelError):
            while unknown := [n for n in self._suspects(check.name, known) if n not in known]:
                sample = _evenly(unknown)
                found = self._found([*sample, check.name])
                expected = self._expected([*sample, check.name])
                wanted = expected.pop(check.name)
                if _is_cured(check, found[check.name], wanted):
                    return self._blame_fusion(check, sample, wanted)
                tolerance = min(check.tolerance or 0, check.error or 0) / _TIGHTER or None
                known |= self._baseline.judge(self._feeds, found, expected, tolerance, runs=_RUNS)
        first = known[self._suspects(check.name, known)[-1]]
        node = self._values[first.name].producer
        if node is None:
            return check
        size = f"is off by {first.error:.2g}" if first.passes_at else "differs"
        cause = "the runtime computes this node, or one that it fused into it, differently"
        if self._other is not self._original:
            cause = "; ".join(edits(self._original.graph, self._other.graph, first.name))
        place = f"{named(node)}, whose tensor {first.name!r} {size}"
        return replace(check, place=place, cause=cause)

    def last_comparable(self, outputs: Sequence[str], tolerance: float | None) -> list[Check]:
        """Stand-ins for outputs that cannot be compared: the latest tensors that can be."""
        upstream = self._shared(ancestors(self._values[name] for name in outputs))
        inner = [name for name in upstream if not self._values[name].is_output]
        checks = self.compare(_evenly(inner), tolerance).values() if inner else ()
        usable = list(filter(_can_stand_in, checks))
        earlier = ancestors(each for c in usable for each in parents(self._values[c.name]))
        return [check for check in usable if self._values[check.name] not in earlier]

    def _suspects(self, culprit: str, known: dict[str, Check]) -> list[str]:
        """The earliest tensor known to differ, last, after those that could have caused it."""
        sound = {self._values[n] for n, check in known.items() if check.status is Status.PASSED}
        while True:
            nearest = set(parents(self._values[culprit]))
            upstream = ancestors(nearest)
            # Two models may give one name to different things, which a sound reader then clears.
            suspects = self._shared((upstream - ancestors(sound & upstream)) | nearest)
            earlier = next((n for n in suspects if n in known and known[n].failed), None)
            if earlier is None:
                return [*suspects, culprit]
            culprit = earlier

    def _shared(self, values: set[Value]) -> list[str]:
        """The names of the float tensors that both models compute, in order."""
        shared = []
        for value in values:
            other = self._other.graph.main.values.get(value.name)
            is_computed = value.producer and other and other.producer and not value.is_constant
            if is_computed and is_float(value.dtype) and value.dtype == other.dtype:  # type: ignore[union-attr]
                shared.append((value.producer.position, value.name))  # type: ignore[union-attr]
        return [name for _, name in sorted(shared)]

    def _found(self, names: Sequence[str]) -> dict[str, Any]:
        return self._runner(self._other.exposing(names))(self._feeds)

    def _expected(self, names: Sequence[str]) -> dict[str, Any]:
        results = open_baseline(self._original.exposing(names))(self._feeds)
        return {name: results[name] for name in names}

    def _blame_fusion(self, check: Check, cure: list[str], expected: Any) -> Check:
        """Giving out the tensors of `cure` switched off a faulty optimization. Find which did."""

        def is_enough(count: int) -> bool:
            return _is_cured(check, self._found([*cure[:count], check.name])[check.name], expected)

        name = cure[bisect_left(range(1, len(cure)), True, key=is_enough)]
        node = self._values[name].producer
        assert node is not None
        cause = (
            f"an optimization of the runtime: the fault goes away when {name!r} is an output too, "
            "which stops a fusion there. Make it one, or lower the runtime's optimization level"
        )
        return replace(check, place=named(node), cause=cause)


def _can_stand_in(check: Check) -> bool:
    """Of many tensors at the edge of chaos, some will narrowly miss their tolerance."""
    error, tolerance = check.error or 0, check.tolerance or 0
    is_at_edge = check.failed and tolerance > _NEAR_CHAOS and error < _TIGHTER * tolerance
    return check.status is not Status.NOT_COMPARABLE and not is_at_edge


def _is_cured(check: Check, found: Any, expected: Any) -> bool:
    """An error that merely wavers around the tolerance is not cured."""
    tolerance = min(check.tolerance or np.inf, (check.error or 0) / _TIGHTER)
    return not compare("", "", found, expected, tolerance if tolerance < np.inf else None).failed


def _evenly(names: list[str]) -> list[str]:
    picks = np.linspace(0, len(names) - 1, min(len(names), _SAMPLE)).round()
    return [names[int(pick)] for pick in picks]
