"""Cutting nodes out of a model, and running them by themselves."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np
import onnx
import onnxruntime as ort
from onnx import TensorProto, helper

from normonnx import ops
from normonnx.emit.functions import add_functions
from normonnx.execute.library import has_library
from normonnx.execute.ort import newest_opset, open_session, plain_options, translating_errors
from normonnx.graph.load import Model

_OTHER_FLOATS = (TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE)
_TYPE_ATTRIBUTES = ("to", "dtype", "stash_type")
_MOST_SESSIONS = 128


def cut_out(
    whole: Model,
    nodes: Iterable[onnx.NodeProto],
    inputs: Mapping[str, np.ndarray],
    outputs: Iterable[str],
    initializers: Iterable[TensorProto] = (),
) -> Model:
    """A model of these nodes, with the opsets, functions and weights of `whole`.

    Its inputs take the types and ranks of the arrays.
    """
    source = whole.proto
    proto = onnx.ModelProto(
        ir_version=max(source.ir_version, 8),
        opset_import=source.opset_import,
        functions=source.functions,
        graph=onnx.GraphProto(name="fragment", node=nodes, initializer=initializers),
    )
    for name, array in inputs.items():
        dtype = helper.np_dtype_to_tensor_dtype(array.dtype)
        proto.graph.input.append(helper.make_tensor_value_info(name, dtype, [None] * array.ndim))
    proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
    return replace(whole, proto=proto)


class FragmentRunner:
    """Runs nodes in float32, with optimizations off.

    Every tensor is an input and is renamed, so that the layers of a model share sessions.
    """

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
        names, feeds = {"": ""}, {}
        for node in nodes:
            for name in node.input:
                if name not in names:
                    names[name] = f"t{len(names)}"
                    feeds[names[name]] = arrays[name]
            for name in node.output:
                names.setdefault(name, f"t{len(names)}")
        versions = {node.domain: ops.VERSION if node.domain == ops.DOMAIN else 1 for node in nodes}
        versions.pop("ai.onnx", None)
        versions[""] = min(opset, newest_opset())
        imports = [helper.make_opsetid(*each) for each in versions.items()]
        renamed = [_in_float32(node, names) for node in nodes]
        empty = Model(onnx.ModelProto(opset_import=imports))
        model = cut_out(empty, renamed, feeds, [names[name] for name in outputs])
        session = self._session(model.proto.SerializeToString())
        with translating_errors("ONNX Runtime cannot run the nodes"):
            return session.run(None, feeds)


def _in_float32(node: onnx.NodeProto, names: Mapping[str, str]) -> onnx.NodeProto:
    copy = onnx.NodeProto(op_type=node.op_type, domain=node.domain, attribute=node.attribute)
    copy.input.extend(names[name] for name in node.input)
    copy.output.extend(names[name] for name in node.output)
    for attribute in copy.attribute:
        if attribute.name in _TYPE_ATTRIBUTES and attribute.i in _OTHER_FLOATS:
            attribute.i = TensorProto.FLOAT
    return copy


def _open(serialized: bytes) -> ort.InferenceSession:
    options = plain_options(threads=1)
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False
    proto = onnx.ModelProto.FromString(serialized)
    if not has_library():
        add_functions(proto)
    return open_session(Model(proto), options)
