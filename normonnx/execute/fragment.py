"""Running a few nodes by themselves in ONNX Runtime, in float32 and with its optimizations off."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache

import numpy as np
import onnx
import onnxruntime as ort
from onnx import TensorProto, helper

from normonnx import ops
from normonnx.execute.ort import newest_opset, open_session, plain_options, translating_errors
from normonnx.graph.load import Model

_OTHER_FLOATS = (TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE)
_TYPE_ATTRIBUTES = ("to", "dtype", "stash_type")
_MOST_SESSIONS = 128


class Runner:
    """Every tensor is an input and is renamed, so that the layers of a model share sessions."""

    def __init__(self) -> None:
        self._session = lru_cache(_MOST_SESSIONS)(_open)

    def run(
        self,
        nodes: Sequence[onnx.NodeProto],
        opset: int,
        arrays: Mapping[str, np.ndarray],
        outputs: Sequence[str],
    ) -> list[np.ndarray]:
        """Floating-point arrays must be float32. Raises ModelError if the nodes do not run."""
        if not nodes:
            return [arrays[name] for name in outputs]
        model, names, feeds = onnx.ModelProto(ir_version=8), {"": ""}, {}
        model.opset_import.add(domain="", version=min(opset, newest_opset()))
        for node in nodes:
            for name in node.input:
                if name not in names:
                    names[name], array = f"t{len(names)}", arrays[name]
                    feeds[names[name]] = array
                    dtype = helper.np_dtype_to_tensor_dtype(array.dtype)
                    info = helper.make_tensor_value_info(names[name], dtype, [None] * array.ndim)
                    model.graph.input.append(info)
            for name in node.output:
                names.setdefault(name, f"t{len(names)}")
            _append(model, node, names)
        model.graph.output.extend(onnx.ValueInfoProto(name=names[name]) for name in outputs)
        session = self._session(model.SerializeToString())
        with translating_errors("ONNX Runtime cannot run the nodes"):
            return session.run(None, feeds)


def _append(model: onnx.ModelProto, node: onnx.NodeProto, names: Mapping[str, str]) -> None:
    copy = model.graph.node.add(op_type=node.op_type, domain=node.domain)
    copy.input.extend(names[name] for name in node.input)
    copy.output.extend(names[name] for name in node.output)
    copy.attribute.extend(node.attribute)
    for attribute in copy.attribute:
        if attribute.name in _TYPE_ATTRIBUTES and attribute.i in _OTHER_FLOATS:
            attribute.i = TensorProto.FLOAT
    if node.domain == ops.DOMAIN and len(model.opset_import) == 1:
        model.opset_import.add(domain=ops.DOMAIN, version=ops.VERSION)


def _open(serialized: bytes) -> ort.InferenceSession:
    model = Model(onnx.ModelProto.FromString(serialized))
    options = plain_options()
    options.intra_op_num_threads = 1
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False
    return open_session(model, options)
