"""Reading a model, with its large weights left on disk."""

from __future__ import annotations

import mmap
import os
from dataclasses import dataclass, field, replace
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from normonnx.errors import InputError, ModelError
from normonnx.files import PathLike
from normonnx.graph import wire
from normonnx.graph.weights import (
    SMALLEST_DETACHED,
    Weights,
    all_tensors,
    byte_size,
    is_detached,
)

# Marks tensors whose data was cut out of the model's own file. No path holds a NUL.
_OWN_FILE = "\0"


@dataclass
class Model:
    """A protobuf whose large tensors are detached, and the store that has their data."""

    proto: onnx.ModelProto
    weights: Weights = field(default_factory=Weights)
    #: Whether the model kept its weights in separate files.
    is_external: bool = False

    def copy(self) -> Model:
        """A model to edit, which shares the weights."""
        proto = onnx.ModelProto()
        proto.CopyFrom(self.proto)
        return replace(self, proto=proto)

    def embedded(self) -> onnx.ModelProto:
        """An ordinary ModelProto that holds all its data."""
        proto = self.copy().proto
        for tensor in filter(is_detached, all_tensors(proto)):
            self.weights.embed(tensor)
        return proto


ModelSource = PathLike | bytes | onnx.ModelProto | Model


def load(source: ModelSource) -> Model:
    """A model that the caller may edit. The source is never changed."""
    if isinstance(source, Model):
        return source.copy()
    path = Path(source) if isinstance(source, str | os.PathLike) else None
    label = str(path or "the model")
    try:
        if path:
            model = _read_file(path)
        elif isinstance(source, bytes):
            model = Model(onnx.ModelProto.FromString(source))
        elif isinstance(source, onnx.ModelProto):
            model = Model(source).copy()
        else:
            raise InputError(f"a model is a path, bytes or a ModelProto, not {type(source)}")
    except OSError as error:
        raise ModelError(f"cannot read {label}: {error.strerror}") from error
    except DecodeError as error:
        raise ModelError(
            f"{label} is not an ONNX model, or is truncated, corrupt or nested too deeply"
        ) from error
    if not model.proto.HasField("graph"):
        raise ModelError(f"{label} holds no graph: it is not an ONNX model, or is truncated")
    if not model.proto.opset_import:
        raise ModelError(f"{label} names no opset: it is truncated, or older than IR version 3")
    for tensor in filter(is_detached, all_tensors(model.proto)):
        _locate(model, tensor, path)
    return model


def _read_file(path: Path) -> Model:
    if path.is_dir():
        raise ModelError(f"{path} is a folder, not a model file")
    if path.stat().st_size == 0:
        raise ModelError(f"{path} is empty")
    weights = Weights()
    file = weights.open(path.resolve())
    assert not isinstance(file, Path)
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        _refuse_pointer(path, data[:64])
        if data[4:8] == b"ORTM":
            raise ModelError(f"{path} is in ONNX Runtime's own format; use the ONNX original")
        skeleton = wire.cut_weights(data, SMALLEST_DETACHED, _own_file_reference)
    return Model(onnx.ModelProto.FromString(skeleton), weights)


def _own_file_reference(offset: int, length: int) -> bytes:
    tensor = onnx.TensorProto(data_location=onnx.TensorProto.EXTERNAL)
    tensor.external_data.add(key=_OWN_FILE, value=f"{offset} {length}")
    return tensor.SerializeToString()


def _refuse_pointer(path: Path, start: bytes) -> None:
    if start.startswith(b"version https://git-lfs"):
        raise ModelError(f"{path} is a Git LFS pointer, not the data; run `git lfs pull`")


def _locate(model: Model, tensor: onnx.TensorProto, path: Path | None) -> None:
    """Hand an external tensor over to the store."""
    entries = {entry.key: entry.value for entry in tensor.external_data}
    expected = byte_size(tensor)
    is_own = path is not None and _OWN_FILE in entries
    try:
        if path and is_own:
            data_path = path.resolve()
            offset, length = map(int, entries[_OWN_FILE].split())
        else:
            model.is_external = True
            data_path = _data_path(entries.get("location", ""), path)
            offset, available = int(entries.get("offset", 0)), data_path.stat().st_size
            length = int(entries.get("length", 0)) or expected or available - offset
            if min(offset, length) < 0 or offset + length > available:
                with data_path.open("rb") as file:
                    _refuse_pointer(data_path, file.read(64))
                raise ModelError(
                    f"external data {data_path} is too short: it has {available} bytes, and "
                    f"tensor {tensor.name!r} ends at byte {offset + length}"
                )
        if expected is not None and length != expected:
            raise ModelError(f"tensor {tensor.name!r} has {length} bytes, but needs {expected}")
        model.weights.attach(tensor, model.weights.open(data_path), offset, length)
    except ModelError:
        raise
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read the external data of {tensor.name!r}: {error}") from error
    if length < SMALLEST_DETACHED:
        model.weights.embed(tensor)


def _data_path(location: str, model_path: Path | None) -> Path:
    # In Hugging Face's cache the model and its data are both links into a folder of blobs.
    folders = [model_path.parent, model_path.resolve().parent] if model_path else [Path.cwd()]
    folders = [folder.resolve() for folder in folders]
    candidates = [(folder / location).resolve() for folder in folders]
    path = next(filter(Path.exists, candidates), candidates[0])
    if not any(path.is_relative_to(folder) for folder in folders):
        raise ModelError(f"external data {location!r} is outside the model's folder")
    if not path.is_file():
        hint = "" if model_path else "; pass the model's path, or load it with its data"
        raise ModelError(f"external data {location!r} is missing from {folders[0]}{hint}")
    return path
