"""What a model file holds survives, however it is stored."""

import errno
import os

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from support import assert_close, feeds_for, noise, op_counts, parse, run, statistics

import normonnx
from normonnx.graph import save as saving
from normonnx.graph.weights import Weights


def foldable(extra="", outputs="", **options):
    text = f"""g (float[2,64] x) => (float[2,64] y{outputs}) {{
        p = MatMul(x, u) r = Relu(p) t = Gemm(r, w)
        y = BatchNormalization(t, s, b, m, v) {extra} }}"""
    return parse(text, u=noise(64, 64), w=noise(64, 64, seed=1), **statistics(64), **options)


def store(path, external=True, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(foldable(), path, save_as_external_data=external, **{"location": "w.bin"} | options)
    return path


def assert_right(path):
    model = foldable()
    assert_close(run(path, feeds_for(model)), run(model, feeds_for(model)))


def test_nothing_else_is_lost():
    model = foldable(
        "z = vendor.Op(x, sparse, tiny, nibbles)", ", float[2] z", domains=', "vendor" : 3'
    )
    graph = model.graph
    model.doc_string, model.model_version, model.producer_name, graph.doc_string = "a", 7, "b", "c"
    for owner in (model, graph, graph.node[0], graph.node[2], graph.input[0], graph.initializer[0]):
        owner.metadata_props.add(key="key", value="value")
    graph.input[0].type.denotation = "TEXT"
    graph.node[-1].attribute.add(name="empty", type=onnx.AttributeProto.INTS)
    values, indices = (
        numpy_helper.from_array(noise(1), "sparse"),
        numpy_helper.from_array(np.array([2])),
    )
    graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [4]))
    graph.initializer.add(
        name="tiny", data_type=TensorProto.FLOAT8E4M3FNUZ, dims=[2], raw_data=b"ab"
    )
    graph.initializer.add(name="nibbles", data_type=TensorProto.INT4, dims=[4], raw_data=b"ab")
    graph.input.append(helper.make_tensor_value_info("u", TensorProto.FLOAT, [64, 64]))
    optional = helper.make_optional_type_proto(graph.input[0].type)
    graph.input.append(helper.make_value_info("maybe", optional))
    model.functions.add(name="Unused", domain="vendor", overload="one")

    result = normonnx.optimize(model).model
    assert result.graph.node[2].metadata_props == graph.node[2].metadata_props
    assert [result.graph.node[i] for i in (0, 1, 3)] == [graph.node[i] for i in (0, 1, 4)]
    for each in (model, result):
        kept = [t for t in each.graph.initializer if t.name in ("u", "tiny", "nibbles")]
        del each.graph.node[:], each.graph.initializer[:]
        each.graph.initializer.extend(kept)
    assert result == model


def test_the_same_input_gives_the_same_bytes(tmp_path):
    source = store(tmp_path / "in.onnx", external=False)
    for origin, name in ((source, "a"), (foldable(), "b"), (tmp_path / "a", "c")):
        normonnx.optimize(origin).save(tmp_path / name)
    assert len({(tmp_path / name).read_bytes() for name in "abc"}) == 1


@pytest.mark.parametrize("options", [{}, {"all_tensors_to_one_file": False, "location": None}])
def test_external_data_stays_external(tmp_path, options):
    source = store(tmp_path / "dépôt one" / "módel 1.ONNX", **options)
    normonnx.optimize(source).save(output := tmp_path / "ou t.onnx")
    assert output.stat().st_size < 4096
    assert_right(output)
    assert "BatchNormalization" not in op_counts(onnx.load(output))
    feeds = feeds_for(foldable())
    assert_close(normonnx.Session(source).run(None, feeds), run(source, feeds))


@pytest.mark.parametrize("location", ["w.bin", "in.onnx.data", "out.onnx.data"])
@pytest.mark.parametrize("name", ["in.onnx", "out.onnx"])
def test_the_data_of_the_input_is_never_damaged(tmp_path, name, location):
    source = store(tmp_path / "in.onnx", location=location)
    data = (tmp_path / location).read_bytes()
    normonnx.optimize(source).save(tmp_path / name)
    assert (tmp_path / location).read_bytes() == data
    assert_right(source)
    assert_right(tmp_path / name)


def test_writing_again_leaves_no_old_data_behind(tmp_path):
    source = store(tmp_path / "in" / "in.onnx")
    for skip in ([], ["fold"], []):
        normonnx.optimize(source, skip=skip).save(tmp_path / "out.onnx")
        assert len(list(tmp_path.glob("*.data"))) == 1
    assert_right(tmp_path / "out.onnx")


def test_a_large_result_goes_external_by_itself(tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "LARGEST_EMBEDDED", 10_000)
    normonnx.optimize(foldable()).save(tmp_path / "out.onnx")
    assert (tmp_path / "out.onnx.data").exists()
    assert_right(tmp_path / "out.onnx")
    feeds = feeds_for(foldable())
    session = normonnx.Session(foldable(), validate=True)
    assert_close(session.run(None, feeds), run(foldable(), feeds))


def test_the_hugging_face_cache(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots" / "main" / "onnx"
    store(blobs / "1f")
    (blobs / "w.bin").rename(blobs / "2e")
    snapshot.mkdir(parents=True)
    (snapshot / "model.onnx").symlink_to("../../../blobs/1f")
    (snapshot / "w.bin").symlink_to("../../../blobs/2e")
    normonnx.optimize(snapshot / "model.onnx").save(tmp_path / "out.onnx")
    assert_right(tmp_path / "out.onnx")


@pytest.mark.parametrize("external", [False, True])
def test_a_full_disk_leaves_the_old_output_whole(tmp_path, monkeypatch, external):
    source = store(tmp_path / "in" / "in.onnx", external)
    normonnx.optimize(source, skip=["fold"]).save(output := tmp_path / "out.onnx")
    before, result = sorted(tmp_path.iterdir()), normonnx.optimize(source)

    def full(*_):
        yield b"a start"
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(Weights, "chunks", full)
    with pytest.raises(normonnx.OutputError, match="No space"):
        result.save(output)
    assert sorted(tmp_path.iterdir()) == before
    assert_right(output)


def test_only_the_weights_that_fold_are_read(tmp_path, monkeypatch):
    names, read = set(), Weights.read
    monkeypatch.setattr(Weights, "read", lambda self, t: names.add(t.name) or read(self, t))
    normonnx.inspect(store(tmp_path / "in.onnx"))
    assert "w" in names
    assert "u" not in names


def test_edits_to_the_result_are_saved(tmp_path):
    result = normonnx.optimize(foldable())
    result.model.doc_string = "edited"
    result.save(tmp_path / "out.onnx")
    assert onnx.load(tmp_path / "out.onnx").doc_string == "edited"


@pytest.mark.parametrize("target", ["standard", "kernels"])
def test_an_opset_newer_than_we_know(target):
    model = foldable(
        "n = LayerNormalization(y, s) z = FutureOp(n)", ", float[2] z", opset=99, ir_version=99
    )
    result = normonnx.optimize(model, target)
    assert result.report.count("folded") == 1
    assert result.report.count("left") == 0
    assert (result.model.ir_version, result.model.opset_import[0].version) == (99, 99)


def test_nodes_out_of_order():
    model = foldable()
    nodes = list(model.graph.node)[::-1]
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    assert normonnx.optimize(model).model == normonnx.optimize(foldable()).model


def test_a_long_chain_needs_no_recursion():
    steps = " ".join(f"t{n + 1} = Mul(t{n}, k) c{n + 1} = Neg(c{n})" for n in range(1500))
    text = f"""g (float[2,4] x) => (float[2,4] y)
               {{ t0 = Gemm(x, w) {steps} y = Add(t1500, c1500) }}"""
    model = parse(text, w=noise(4, 4), k=-1.0, c0=noise(4))
    result = normonnx.optimize(model).model
    assert op_counts(result) == {"Gemm": 1}
    assert_close(run(result, feeds_for(model)), run(model, feeds_for(model)))
