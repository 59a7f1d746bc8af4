import numpy as np
import onnx
import onnxruntime as ort
import pytest
from support import assert_close, feeds_for, noise, parse, positive, run, statistics

import normonnx
from normonnx.api import session as session_module
from normonnx.api.demo import demo_model


@pytest.fixture(scope="module")
def demo():
    model = demo_model()
    return model, feeds_for(model), run(model, feeds_for(model))


@pytest.mark.parametrize("source", ["proto", "bytes", "path", "text"])
def test_it_takes_what_a_stock_session_takes(demo, source, tmp_path):
    model, feeds, expected = demo
    onnx.save(model, path := tmp_path / "model.onnx")
    sources = {"proto": model, "bytes": path.read_bytes(), "path": path, "text": str(path)}
    session = normonnx.Session(sources[source], providers=["CPUExecutionProvider"])
    assert isinstance(session, ort.InferenceSession)
    assert [(each.name, each.shape) for each in session.get_inputs()] == [("x", [2, 3, 48, 48])]
    assert_close(session.run(None, feeds), expected)
    assert session.report.count("left") == 0


def test_io_binding_and_new_providers(demo):
    model, feeds, expected = demo
    session = normonnx.Session(model)
    session.set_providers(["CPUExecutionProvider"])
    binding = session.io_binding()
    binding.bind_cpu_input("x", feeds["x"])
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    assert_close(binding.copy_outputs_to_cpu(), expected)


@pytest.mark.parametrize("is_registered", [False, True])
def test_options_serve_several_sessions(demo, is_registered):
    model, feeds, expected = demo
    options = ort.SessionOptions()
    if is_registered:
        options.register_custom_ops_library(normonnx.library_path())
    for _ in range(2):
        assert_close(normonnx.Session(model, options).run(["y"], feeds), expected)


def test_validation_passes_and_returns_only_the_outputs(demo):
    model, feeds, expected = demo
    assert_close(normonnx.Session(model, validate=True).run(None, feeds), expected)


def test_validation_names_the_norm_that_is_off():
    """ONNX Runtime's GroupNormalization loses its digits at a large mean."""
    text = (
        "g (float[2,4,9] x) => (float[2,4,9] y) { y = GroupNormalization<num_groups=2>(x, s, b) }"
    )
    model, feeds = parse(text, 21, 10, **statistics(4)), {"x": noise(2, 4, 9) + 1000}
    model.graph.node[0].name = "culprit"
    normonnx.Session(model, validate=True).run(None, feeds)
    with pytest.raises(normonnx.ValidationError, match="culprit"):
        normonnx.Session(model, validate=True, target="standard").run(None, feeds)


def test_a_near_miss_keeps_its_meaning():
    text = """g (float[2,3,16] x) => (float[2,3,16] y) {
        m = ReduceMean<axes=[-1]>(x) d = Sub(x, m) q = Pow(d, four) v = ReduceMean<axes=[-1]>(q)
        w = Add(v, eps) r = Sqrt(w) n = Div(d, r) p = Mul(n, s) y = Add(p, b) }"""
    model = parse(text, four=4.0, eps=1e-5, s=positive(16), b=noise(16))
    feeds = feeds_for(model)
    assert_close(normonnx.Session(model).run(None, feeds), run(model, feeds))


def test_a_fold_that_would_overflow_is_not_made_by_the_runtime_either():
    arrays = {
        "w": positive(4, 4, 1, 1) * 30,
        **statistics(4),
        "v": np.zeros(4),
        "s": np.full(4, 12),
    }
    text = """g (float16[1,4,3,3] x) => (float16[1,4,3,3] y)
              { t = Conv(x, w) y = BatchNormalization(t, s, b, m, v) }"""
    model = parse(text, **{name: array.astype(np.float16) for name, array in arrays.items()})
    feeds = {"x": (positive(1, 4, 3, 3) * 1e-3).astype(np.float16)}
    assert_close(normonnx.Session(model).run(None, feeds), run(model, feeds), 2e-3)


def test_scalars_before_a_padded_conv_stay_in_the_blocked_layout():
    text = """g (float[1,4,5,5] x) => (float[1,4,5,5] y)
              { p = Mul(x, k) q = Add(p, k) y = Conv<pads=[1,1,1,1]>(q, w) }"""
    model = parse(text, k=1.5, w=noise(4, 4, 3, 3))
    session, feeds = normonnx.Session(model), feeds_for(model)
    assert session.report.count("fused", "affine") == 1
    assert_close(session.run(None, feeds), run(model, feeds))
    assert normonnx.optimize(model, "kernels").model == model


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_without_cuda_kernels_it_uses_standard_ops_and_says_so(demo, monkeypatch):
    providers = ["CUDAExecutionProvider", "CPUExecutionProvider"]
    monkeypatch.setattr(ort, "get_available_providers", lambda: providers)
    monkeypatch.setattr(session_module, "has_cuda_kernels", lambda: False)
    with pytest.warns(RuntimeWarning, match="CUDA kernels were not built"):
        assert normonnx.Session(demo[0], providers=providers).report.target == "standard"
    monkeypatch.setattr(session_module, "has_cuda_kernels", lambda: True)
    assert normonnx.Session(demo[0], providers=providers).report.target == "kernels"


def test_a_model_that_the_runtime_refuses():
    model = parse("g (float[2] x) => (float[2] y) { y = other.Op(x) }", domains=', "other" : 1')
    with pytest.raises(normonnx.ModelError, match="cannot load"):
        normonnx.Session(model)


def test_provider_options_are_not_taken_for_validate():
    with pytest.raises(normonnx.InputError, match="by name"):
        normonnx.Session(normonnx.export("layer", (2, 4)), None, ["CPUExecutionProvider"], [{}])


def test_layers_that_repeat_each_other_are_left_for_the_runtime_to_merge():
    text = """g (float[2,4] x) => (float[2,4] y) {
        a = Gemm(x, w) b = Gemm(x, w) p = Mul(a, k) q = Div(b, k) y = Add(p, q) }"""
    model = parse(text, w=noise(4, 4), k=noise(4))
    assert normonnx.optimize(model).report.count("folded") == 2
    assert normonnx.Session(model).report.count("left") == 2
