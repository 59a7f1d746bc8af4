"""Checking each norm against its oracle, on the input that it really received."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import onnxruntime as ort

from normonnx.errors import ModelError, ValidationError
from normonnx.execute.compare import Check, worse
from normonnx.execute.runners import Runner, ort_runner
from normonnx.execute.taps import Arrays, Subject, Taps
from normonnx.graph.graph import Graph
from normonnx.graph.load import Model
from normonnx.progress import track
from normonnx.validation.inputs import FeedSet
from normonnx.validation.oracles import Oracle, find_oracles


class NormChecks:
    """`model` gives out what `judge` needs, in whichever runtime it is run."""

    def __init__(
        self, graph: Graph, tolerance: float | None = None, in_bodies: bool = True
    ) -> None:
        self.oracles, self._graph, self._tolerance = find_oracles(graph), graph, tolerance
        self._reachable = [
            oracle
            for oracle in self.oracles
            if oracle.is_reachable and (in_bodies or oracle.scope is graph.main)
        ]
        self._taps = Taps(graph, [(oracle.scope, oracle.tapped) for oracle in self._reachable])
        self.model = self._taps.model

    def runs(self, feeds: Arrays, results: Arrays) -> Iterator[tuple[Oracle, Arrays]]:
        """Each oracle with its tensors, for each time that its scope ran."""
        for index, oracle in enumerate(track(self._reachable, "Checking norms")):
            yield from ((oracle, values) for values in self._taps.read(index, feeds, results))

    def run(self, runner: Runner, feeds: FeedSet) -> list[Check]:
        """The worst check of each norm."""
        if not self.oracles:
            return []
        try:
            return self._run_tapped(runner, feeds)
        except ModelError:
            if all(oracle.scope is self._graph.main for oracle in self._reachable):
                raise
        # tract refuses an If whose branches give out two shapes, as those that are tapped do.
        return NormChecks(self._graph, self._tolerance, in_bodies=False)._run_tapped(runner, feeds)

    def _run_tapped(self, runner: Runner, feeds: FeedSet) -> list[Check]:
        run = runner(self.model)
        worst: list[Check] = []
        for label in track(feeds.sources, "Running the norms"):
            given = feeds.read(label)
            checks = [replace(check, feeds=label) for check in self.judge(given, run(given))]
            worst = list(map(worse, worst or checks, checks))
        return worst

    @np.errstate(all="ignore")
    def judge(self, feeds: Arrays, results: Arrays) -> list[Check]:
        checks: dict[Oracle, Check] = {}
        for oracle, values in self.runs(feeds, results):
            check = oracle.check(values, self._tolerance)
            checks[oracle] = worse(checks.get(oracle, check), check)
        for oracle in self._reachable:
            checks.setdefault(oracle, oracle.unchecked("these inputs do not reach it"))
        hidden = "its tensors cannot be read out of its subgraph"
        return [checks.get(each) or each.unchecked(hidden) for each in self.oracles]


class NormChecker:
    """Runs a second session beside the user's, in which the norms' tensors are outputs."""

    def __init__(self, model: Model, open_session: Callable[[Model], ort.InferenceSession]) -> None:
        self._checks = NormChecks(Subject(model).graph)
        self._run = ort_runner(open_session)(self._checks.model) if self._checks.oracles else None

    def check(self, feeds: Mapping[str, Any]) -> None:
        """Raises ValidationError, which names the first norm that is off."""
        if self._run is None:
            return
        arrays = {n: v.numpy() if isinstance(v, ort.OrtValue) else v for n, v in feeds.items()}
        checks = self._checks.judge(arrays, self._run(arrays))
        if failures := [check for check in checks if check.failed]:
            more = f" {len(failures) - 1} more are off." if len(failures) > 1 else ""
            raise ValidationError(f"{failures[0]}{more}")
