import contextlib

import onnx
import pytest
from onnxruntime.capi import onnxruntime_pybind11_state as ort_errors
from support import feeds_for, noise, op_counts, optimized, parse, positive, run, statistics

import normonnx
from normonnx.api.demo import demo_model
from normonnx.execute.ort import newest_opset
from normonnx.passes import opset as conversion


def moved(model, opset, target="standard", **options):
    result = optimized(model, target, opset=opset, **options).model
    assert result.opset_import[0].version == opset
    return result


@pytest.mark.parametrize("opset", [13, 18, 21, newest_opset()])
@pytest.mark.parametrize("target", ["standard", "kernels"])
def test_a_whole_network(opset, target):
    model = demo_model()
    onnx.helper.set_model_props(model, {"key": "value"})
    assert moved(model, opset, target).metadata_props == model.metadata_props


def test_custom_ops_get_bodies_for_the_new_opset():
    model = normonnx.export("layer", (2, 8), form="custom", opset=13)
    (function,) = moved(model, 21, "kernels").functions
    assert function.opset_import[0].version == 21


@pytest.mark.parametrize("opset", [17, 21])
def test_the_scale_of_group_normalization_18_is_per_group(opset):
    text = (
        "g (float[2,6,4] x) => (float[2,6,4] y) { y = GroupNormalization<num_groups=2>(x, s, b) }"
    )
    moved(parse(text, 18, s=positive(2), b=noise(2)), opset)


def test_a_norm_op_that_the_opset_lacks_is_spelled_out():
    text = "g (float[2,4] x) => (float[2,4] y) { y = LayerNormalization(x, s, b) }"
    assert "LayerNormalization" not in op_counts(moved(parse(text, **statistics(4)), 13))


@pytest.mark.parametrize(
    ("old", "body"),
    [
        (11, "y = Softmax<axis=1>(x)"),
        (10, 'y = Resize<mode="linear">(x, scales)'),
        (10, "y = Resize(x, scales)"),
        (9, "y = Upsample(x, scales)"),
        (9, "y = Slice<starts=[1], ends=[3], axes=[2]>(x)"),
        (7, "y = Clip<min=0.0, max=0.5>(x)"),
        (10, "y = Pad<pads=[0,0,1,1,0,0,1,1]>(x)"),
        (11, "y, z = Split<axis=1>(x)"),
        (11, "t = Unsqueeze<axes=[0]>(x) y = ReduceSum<axes=[1], keepdims=0>(t)"),
        (9, "y = Dropout<ratio=0.5>(x)"),
    ],
)
def test_ops_that_changed(old, body):
    text = f"g (float[2,4,3,3] x) => (float[?,?,?,?] y) {{ {body} }}"
    moved(parse(text, old, scales=[1, 1, 2, 1.5]), 18)


def test_subgraphs_and_functions():
    text = """g (float[2,4] x) => (float[2,1] y) {
        y = If<then_branch = a () => (float[2,1] t) { t = local.Mean(x) },
               else_branch = b () => (float[2,1] e) { e = ReduceMax<axes=[1]>(x) }>(flag) }
        <domain: "local", opset_import: ["" : 13]>
        Mean (x) => (y) { y = ReduceMean<axes=[1]>(x) }"""
    model = parse(text, 13, domains=', "local" : 1', flag=True)
    moved(model, 18, feeds=feeds_for(model))


def test_an_op_that_the_opset_lacks_is_named():
    model = parse("g (float[2] x) => (float[2] y) { y = Gelu(x) }", 20)
    with pytest.raises(normonnx.ModelError, match="cannot move the Gelu 'y'"):
        normonnx.optimize(model, opset=13)


def test_a_conversion_that_changes_the_result_is_refused(monkeypatch):
    def relabel(model, opset):
        return model

    monkeypatch.setattr(conversion, "_convert", conversion._convert.__wrapped__)
    monkeypatch.setattr(onnx.version_converter, "convert_version", relabel)
    model = parse("g (float[2,4,3] x) => (float[2,4,3] y) { y = Softmax<axis=1>(x) }", 11)
    with pytest.raises(normonnx.ModelError, match="probe"):
        normonnx.optimize(model, opset=13)


def test_opsets_out_of_range():
    model = parse("g (float[2] x) => (float[2] y) { y = Relu(x) }", 6, 3)
    with pytest.raises(normonnx.ModelError, match="opset 6"):
        normonnx.optimize(model)
    with pytest.raises(normonnx.InputError, match="999"):
        normonnx.optimize(model, opset=999)
    assert normonnx.optimize(model, opset=13).model.opset_import[0].version == 13


def resize(scales):
    text = "g (float[1,2,H,W] x) => (float[1,2,?,?] y) { y = Resize(x, s) }"
    return parse(text, 10, s=[1, 1, *scales])


@pytest.mark.parametrize("scale", [0.6, 1.7])
def test_the_nearest_element_stays_the_same(scale):
    moved(resize([scale, scale]), 17, feeds={"x": noise(1, 2, 5, 7)})


def test_conversions_that_cannot_be_shown_right_are_refused():
    softmax = "g (float[] x) => (float[] y) { y = Softmax<axis=1>(x) }"
    for model, cause in ((resize([0.6, 1.7]), "round"), (parse(softmax, 13), "rank is unknown")):
        with pytest.raises(normonnx.ModelError, match=cause):
            normonnx.optimize(model, opset=11)


@pytest.mark.skipif(newest_opset() < 22, reason="the op changed at opset 22")
def test_an_op_that_would_no_longer_run_is_refused():
    text = "g (float[2,4] x) => (float[2,4] y) { y = RandomNormalLike(x) }"
    with contextlib.suppress(ort_errors.NotImplemented):
        run(parse(text, 22), {"x": noise(2, 4)})
        pytest.skip("this ONNX Runtime has the op at opset 22")
    with pytest.raises(normonnx.ModelError, match="cannot load"):
        normonnx.optimize(parse(text), opset=22)
