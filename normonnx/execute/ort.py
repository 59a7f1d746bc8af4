"""Opening a model in ONNX Runtime."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import onnx
import onnxruntime as ort

from normonnx import ops
from normonnx.errors import ModelError, NormOnnxError
from normonnx.execute.library import library_path
from normonnx.graph.load import Model
from normonnx.graph.save import runnable

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_FATAL_ONLY = 4

# Registering the library twice with the same options is an error.
_registered: weakref.WeakSet[ort.SessionOptions] = weakref.WeakSet()


def plain_options() -> ort.SessionOptions:
    """Optimizations off: what such a session computes is the meaning of a model."""
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = _FATAL_ONLY
    return options


def with_kernels(options: ort.SessionOptions) -> ort.SessionOptions:
    if options not in _registered:
        options.register_custom_ops_library(library_path())
        _registered.add(options)
    return options


def uses_kernels(model: Model) -> bool:
    return any(each.domain == ops.DOMAIN for each in model.proto.opset_import)


def open_session(
    model: Model,
    options: ort.SessionOptions | None = None,
    providers: Sequence[Any] | None = None,
    *,
    kernels: bool = True,
) -> ort.InferenceSession:
    """Without `kernels`, custom ops run as their function bodies."""
    options = options or ort.SessionOptions()
    if kernels and uses_kernels(model):
        with_kernels(options)
    with runnable(model) as source, translating_errors("ONNX Runtime cannot load the model"):
        return ort.InferenceSession(source, options, providers or [CPU], enable_fallback=False)


@contextmanager
def translating_errors(context: str) -> Iterator[None]:
    try:
        yield
    except NormOnnxError:
        raise
    except Exception as error:  # ONNX Runtime's errors share no other base.
        raise ModelError(f"{context}: {str(error).strip()}") from error


def loads(proto: onnx.ModelProto) -> bool:
    options = plain_options()
    options.intra_op_num_threads = 1
    try:
        open_session(Model(proto), options)
    except ModelError:
        return False
    return True


@cache
def newest_opset() -> int:
    """The newest opset that the installed ONNX Runtime loads."""
    graph = onnx.parser.parse_graph("g (float x) => (float y) { y = Neg(x) }")
    for opset in range(onnx.defs.onnx_opset_version(), 21, -1):
        imports = [onnx.helper.make_opsetid("", opset)]
        if loads(onnx.helper.make_model(graph, ir_version=8, opset_imports=imports)):
            return opset
    return 21
