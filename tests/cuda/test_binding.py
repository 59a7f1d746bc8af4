"""What the CUDA ops do with ORT's stream and scratch, and with errors."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from kernels.cases import Case, assert_matches
from kernels.runners import single_node_model
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument

from .devices import H100

SPLIT = Case("SwitchableNorm", (2, 3, 40)).call()


@pytest.fixture
def session(emulator):
    return emulator.binder.open(single_node_model(SPLIT))


def test_launches_on_the_stream_of_ort_and_returns_its_scratch(emulator, session):
    """The emulated runtime refuses every other stream, and has no call that allocates or waits."""
    emulator.configure(H100)
    assert_matches(SPLIT, session.run(None, SPLIT.inputs))
    assert emulator.last_plan().scratch_bytes > 0
    assert emulator.live_scratch_buffers() == 0


@pytest.mark.parametrize("launch", [1, 2, 3])
def test_a_failed_launch_becomes_a_status(emulator, session, launch):
    emulator.configure(H100, failing_launch=launch)
    with pytest.raises(Fail, match="SwitchableNorm: CUDA: unspecified launch failure"):
        session.run(None, SPLIT.inputs)
    assert emulator.live_scratch_buffers() == 0
    assert_matches(SPLIT, session.run(None, SPLIT.inputs))


def test_a_bad_shape_is_refused_before_any_launch(emulator, session):
    emulator.configure(H100)
    with pytest.raises(InvalidArgument, match=r"scale has shape \(4\)"):
        session.run(None, SPLIT.with_inputs(scale=np.ones(4)).inputs)
    assert emulator.last_plan().launches == 0


def test_concurrent_runs_share_no_scratch(emulator, session):
    emulator.configure(H100)
    calls = [SPLIT.with_inputs(X=SPLIT.x * factor) for factor in range(1, 33)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda call: session.run(None, call.inputs), calls))
    for call, outputs in zip(calls, results, strict=True):
        assert_matches(call, outputs)
