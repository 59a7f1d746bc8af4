"""The benchmark's PyTorch rivals compute the ops that they are timed against."""

from dataclasses import replace

import pytest
from kernels.cases import assert_matches

torch = pytest.importorskip("torch")

from benchmarks.gpu.rivals import function_of  # noqa: E402
from benchmarks.gpu.workloads import WORKLOADS  # noqa: E402


def shrunk(shape):
    return tuple(
        min(size, 64 if axis == 1 or axis == len(shape) - 1 else 3)
        for axis, size in enumerate(shape)
    )


@pytest.mark.parametrize("case", [each.case for each in WORKLOADS], ids=str)
def test_a_rival_matches_the_reference(case):
    shapes = {name: shrunk(case.shape)[-len(shape) :] for name, shape in case.shapes.items()}
    call = replace(case, shape=shrunk(case.shape), shapes=shapes).call()
    outputs = function_of(call)(*map(torch.from_numpy, call.inputs.values()))
    assert_matches(call, [output.numpy() for output in outputs], 1e-4)
