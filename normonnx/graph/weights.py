"""Where the bytes of large tensors are while a model is worked on: in files, until asked for."""

from __future__ import annotations

import math
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from normonnx.errors import ModelError, OutputError

#: Tensors of fewer bytes stay in the model's protobuf.
SMALLEST_DETACHED = 1024
_CHUNK = 4 << 20
_HELD_IN_MEMORY = 16 << 20
_MOST_OPEN_FILES = 100


@dataclass(frozen=True)
class _Span:
    source: IO[bytes] | Path
    offset: int
    length: int


class Weights:
    """The data of detached tensors. Such a tensor is marked external, with a number as its place.

    Files are held open, so a model survives its own file being replaced.
    """

    def __init__(self) -> None:
        self.paths: dict[Path, IO[bytes] | Path] = {}
        self._spans: list[_Span] = []
        self._files = ExitStack()
        self._spill = self._files.enter_context(tempfile.SpooledTemporaryFile(_HELD_IN_MEMORY))  # noqa: SIM115
        weakref.finalize(self, self._files.close)

    def open(self, path: Path) -> IO[bytes] | Path:
        if path not in self.paths:
            has_room = len(self.paths) < _MOST_OPEN_FILES
            self.paths[path] = self._files.enter_context(path.open("rb")) if has_room else path
        return self.paths[path]

    def attach(self, tensor: TensorProto, source: IO[bytes] | Path, offset: int, size: int) -> None:
        point_to(tensor, location=len(self._spans))
        self._spans.append(_Span(source, offset, size))

    def store(self, name: str, array: np.ndarray) -> TensorProto:
        if array.nbytes < SMALLEST_DETACHED:
            return numpy_helper.from_array(array, name)
        data_type = helper.np_dtype_to_tensor_dtype(array.dtype)
        tensor = TensorProto(name=name, dims=array.shape, data_type=data_type)
        try:
            self.attach(tensor, self._spill, self._spill.seek(0, 2), array.nbytes)
            self._spill.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
            self._spill.flush()
        except OSError as error:
            folder = tempfile.gettempdir()
            raise OutputError(f"cannot write new weights to {folder}: {error.strerror}") from error
        return tensor

    def size(self, tensor: TensorProto) -> int:
        return self._span(tensor).length

    def read(self, tensor: TensorProto) -> np.ndarray:
        try:
            if not is_detached(tensor):
                return numpy_helper.to_array(tensor)
            data = np.empty(self.size(tensor), np.uint8)
            with self._reading(tensor) as file:
                _check_length(tensor, file.readinto(data.data), len(data))
            dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
            return data.view(dtype).reshape(tuple(tensor.dims))
        except (ValueError, TypeError, KeyError) as error:
            raise ModelError(f"the data of tensor {tensor.name!r} is damaged: {error}") from error

    def chunks(self, tensor: TensorProto) -> Iterator[bytes]:
        size = self.size(tensor)
        with self._reading(tensor) as file:
            for done in range(0, size, _CHUNK):
                chunk = file.read(min(_CHUNK, size - done))
                _check_length(tensor, len(chunk), min(_CHUNK, size - done))
                yield chunk

    def embed(self, tensor: TensorProto) -> None:
        tensor.raw_data = b"".join(self.chunks(tensor))
        mark_embedded(tensor)

    def _span(self, tensor: TensorProto) -> _Span:
        return self._spans[int(tensor.external_data[0].value)]

    @contextmanager
    def _reading(self, tensor: TensorProto) -> Iterator[Any]:
        span = self._span(tensor)
        with ExitStack() as stack:
            file = span.source
            if isinstance(file, Path):
                file = stack.enter_context(file.open("rb"))
            file.seek(span.offset)
            yield file


def is_detached(tensor: TensorProto) -> bool:
    return tensor.data_location == TensorProto.EXTERNAL


def point_to(tensor: TensorProto, **entries: object) -> None:
    tensor.ClearField("raw_data")
    del tensor.external_data[:]
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=str(value))


def mark_embedded(tensor: TensorProto) -> None:
    tensor.ClearField("data_location")
    del tensor.external_data[:]


def byte_size(tensor: TensorProto) -> int | None:
    """What the shape and type call for. None for packed or unknown types."""
    name = TensorProto.DataType.DESCRIPTOR.values_by_number.get(tensor.data_type)
    whole_bytes = tensor.data_type <= TensorProto.BFLOAT16 or (name and "FLOAT8" in name.name)
    if not whole_bytes or tensor.data_type <= 0 or tensor.data_type == TensorProto.STRING:
        return None
    return math.prod(tensor.dims) * helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize


def all_tensors(model: onnx.ModelProto) -> Iterator[TensorProto]:
    """Every tensor: initializers and attributes, in subgraphs and functions too."""
    pending: list[Any] = [*reversed(model.functions), model.graph]
    while pending:
        graph = pending.pop()
        sparse = list(getattr(graph, "sparse_initializer", ()))
        yield from getattr(graph, "initializer", ())
        for node in graph.node:
            for attribute in node.attribute:
                if attribute.type == onnx.AttributeProto.TENSOR and attribute.HasField("t"):
                    yield attribute.t
                elif attribute.type == onnx.AttributeProto.TENSORS:
                    yield from attribute.tensors
                elif attribute.type == onnx.AttributeProto.SPARSE_TENSOR:
                    sparse.append(attribute.sparse_tensor)
            pending += subgraphs(node)
        for each in sparse:
            yield from (each.values, each.indices)


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    graphs: list[onnx.GraphProto] = []
    for attribute in node.attribute:
        if attribute.type == onnx.AttributeProto.GRAPH and attribute.HasField("g"):
            graphs.append(attribute.g)
        elif attribute.type == onnx.AttributeProto.GRAPHS:
            graphs += attribute.graphs
    return graphs


def _check_length(tensor: TensorProto, found: int, expected: int) -> None:
    if found != expected:
        raise ModelError(f"the file that holds {tensor.name!r} was cut short while in use")
