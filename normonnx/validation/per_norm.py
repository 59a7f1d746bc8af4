"""Checking each norm against its oracle, on the input that it really received."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import onnxruntime as ort

from normonnx.errors import ValidationError
from normonnx.execute.compare import Check, worse
from normonnx.execute.runners import ort_runner
from normonnx.execute.taps import Arrays, Subject, Taps, can_tap
from normonnx.graph.graph import Graph
from normonnx.graph.load import Model
from normonnx.progress import track
from normonnx.validation.oracles import Oracle, find_oracles


class NormChecks:
    """`model` gives out what `judge` needs, in whichever runtime it is run."""

    def __init__(self, graph: Graph, tolerance: float | None = None) -> None:
        self.oracles, self._tolerance = find_oracles(graph), tolerance
        self._reachable = [oracle for oracle in self.oracles if can_tap(graph, oracle.scope)]
        self._taps = Taps(graph, [(oracle.scope, oracle.tapped) for oracle in self._reachable])
        self.model = self._taps.model

    def runs(self, feeds: Arrays, results: Arrays) -> Iterator[tuple[Oracle, Arrays]]:
        """Each oracle with its tensors, for each time that its scope ran."""
        for index, oracle in enumerate(track(self._reachable, "Checking norms")):
            yield from ((oracle, values) for values in self._taps.read(index, feeds, results))

    @np.errstate(all="ignore")
    def judge(self, feeds: Arrays, results: Arrays) -> tuple[list[Check], dict[Oracle, str]]:
        """One check for each oracle, and the warnings."""
        checks: dict[Oracle, Check] = {}
        cautions = {}
        for oracle, values in self.runs(feeds, results):
            check = oracle.check(values, self._tolerance)
            checks[oracle] = worse(checks.get(oracle, check), check)
            if caution := oracle.warning(values):
                cautions[oracle] = caution
        for oracle in self._reachable:
            checks.setdefault(oracle, oracle.unchecked("these inputs do not reach it"))
        hidden = "its tensors cannot be read out of its subgraph"
        return [checks.get(each) or each.unchecked(hidden) for each in self.oracles], cautions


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
        checks, cautions = self._checks.judge(arrays, self._run(arrays))
        for caution in cautions.values():
            warnings.warn(caution, RuntimeWarning, stacklevel=3)
        if failures := [check for check in checks if check.failed]:
            more = f" {len(failures) - 1} more are off." if len(failures) > 1 else ""
            raise ValidationError(f"{failures[0]}{more}")
