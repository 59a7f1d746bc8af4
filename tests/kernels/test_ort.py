"""The ops as ONNX Runtime sees them."""

import pytest

from kernels.cases import DTYPES, EMPTY, EVERY_OP, assert_matches
from kernels.runners import run_in_ort


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("case", EVERY_OP + EMPTY, ids=str)
def test_every_op_is_registered(case, dtype):
    call = case.call(dtype)
    assert_matches(call, run_in_ort(call))
