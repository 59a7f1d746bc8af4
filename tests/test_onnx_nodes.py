"""ONNX's own node tests, whose parameters are inputs of the graph."""

import re
import warnings
from functools import cache

import numpy as np
import onnx
from support import op_counts, run

import normonnx
from normonnx.execute.ort import newest_opset

NAMES = re.compile(r"test_(batchnorm|instancenorm|(group|layer|rms)_normalization)")


@cache
def node_tests():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        return [case for case in collect_testcases(None) if NAMES.match(case.name)]


def test_every_node_test_passes_through_the_kernels():
    passed = set()
    for case in node_tests():
        (inputs, expected), model = case.data_sets[0], case.model
        feeds = {info.name: array for info, array in zip(model.graph.input, inputs, strict=True)}
        try:
            run(model, {name: array.copy() for name, array in feeds.items()})
        except Exception:
            continue
        result = normonnx.optimize(model, "kernels")
        onnx.checker.check_model(result.model)
        for library in (False, True):
            copies = {name: array.copy() for name, array in feeds.items()}
            for found, wanted in zip(
                run(result.model, copies, library=library), expected, strict=True
            ):
                np.testing.assert_allclose(found, wanted, 1e-3, 1e-5, err_msg=case.name)
        if "group" in case.name or "instance" in case.name or "rms" in case.name:
            assert result.model.functions, (case.name, str(result.report))
            assert "ReduceMean" not in op_counts(result.model), case.name
        passed.add(NAMES.match(case.name)[1])
    # The tests of instance and RMS norm are written at opsets 22 and 23.
    assert len(passed) == 3 + (newest_opset() >= 22) + (newest_opset() >= 23)
