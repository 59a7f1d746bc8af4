"""X and the residual broadcast against each other."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes
from onnx import TensorProto, helper

from kernels.cases import DTYPES, Case, assert_matches
from kernels.runners import make_model, make_node, open_session, run_directly


def broadcasting(norm, x, residual, wants_sum=True):
    shapes = {"X": x, "residual": residual}
    return Case(norm, np.broadcast_shapes(x, residual), shapes=shapes, wants_sum=wants_sum)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(
    norm=st.sampled_from(["AddLayerNorm", "AddRMSNorm"]),
    shapes=mutually_broadcastable_shapes(num_shapes=2, min_side=0, max_side=19, max_dims=3),
    wants_sum=st.booleans(),
    dtype=st.sampled_from(DTYPES),
)
def test_either_may_be_the_smaller(run, norm, shapes, wants_sum, dtype):
    if shapes.result_shape:
        call = broadcasting(norm, *shapes.input_shapes, wants_sum).call(dtype)
        assert_matches(call, run(call))


@pytest.mark.parametrize("x", [(1, 70, 500), (3, 1, 500), (3, 70, 1), (500,), ()], ids=str)
def test_a_sum_of_many_tasks(run, x):
    for shapes in (x, (3, 70, 500)), ((3, 70, 500), x):
        call = broadcasting("AddLayerNorm", *shapes).call()
        assert_matches(call, run(call))


def test_the_larger_may_be_overwritten():
    call = broadcasting("AddRMSNorm", (3, 7, 20), (7, 20), wants_sum=False).call()
    copy = call.with_inputs(X=call.x)
    assert_matches(call, run_directly(copy, [copy.x]))
    call = broadcasting("AddRMSNorm", (7, 20), (3, 7, 20)).call()
    copy = call.with_inputs(residual=call.inputs["residual"])
    assert_matches(call, run_directly(copy, [call.blank_outputs()[0], copy.inputs["residual"]]))


@pytest.mark.parametrize(
    ("x", "residual"),
    [
        (["B", 4, 8], ["B", 4, 8]),
        (["A", 4, 8], ["B", 4, 8]),
        ([1, 4, 8], ["B", 4, 8]),
        ([1, 4, 8], [3, "T", 8]),
        ([1, 4, 8], [None, 4, 8]),
        ([1, 4, 8], None),
    ],
    ids=str,
)
@pytest.mark.parametrize("swapped", [False, True])
def test_ort_neither_plans_with_nor_overwrites_the_smaller(x, residual, swapped):
    """The inputs come out of a node, so that ORT is free to reuse their buffers."""
    order = slice(None, None, -1 if swapped else 1)
    call = broadcasting("AddRMSNorm", *[(1, 4, 8), (3, 4, 8)][order], wants_sum=False).call()
    declared = dict(zip(call.inputs, [*[x, residual][order], [8]], strict=True))
    nodes = [
        helper.make_node("Neg", ["X"], ["a"]),
        helper.make_node("Neg", ["residual"], ["b"]),
        make_node(call, ["a", "b", "scale"], ["normalized", ""]),
        helper.make_node("Neg", ["normalized"], ["Y"]),
        helper.make_node("Shape", ["normalized"], ["shape"]),
    ]
    inputs = [helper.make_tensor_value_info(n, TensorProto.FLOAT, s) for n, s in declared.items()]
    outputs = map(helper.make_empty_tensor_value_info, ["Y", "shape"])
    y, shape = open_session(make_model(nodes, inputs, outputs)).run(None, call.inputs)
    assert shape.tolist() == [3, 4, 8]
    assert_matches(call, [y])
