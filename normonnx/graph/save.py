"""Writing a model, one weight at a time."""

from __future__ import annotations

import filecmp
import io
import itertools
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import onnx

from normonnx.errors import ModelError
from normonnx.files import PathLike, atomic_output, staged
from normonnx.graph import wire
from normonnx.graph.load import Model, load
from normonnx.graph.weights import (
    SMALLEST_DETACHED,
    all_tensors,
    is_detached,
    mark_embedded,
    point_to,
)
from normonnx.progress import track

#: Protobuf's limit, less room for the headers of the fields.
LARGEST_EMBEDDED = 2**31 - 2**24
# Aligned data can be mapped into memory by the runtime.
_ALIGNMENT = 4096
_MOST_SIZES = 2**16


def save(model: Model, path: PathLike) -> None:
    """Write the model in the style that it came in, or with external data past 2 GB."""
    if model.is_external or _is_too_large(model):
        _save_external(model.copy(), Path(path))
    else:
        with atomic_output(path) as file:
            _write_embedded(model.copy(), file)


@contextmanager
def runnable(model: Model) -> Iterator[bytes | str]:
    """What a runtime can load: the model's bytes or, for a large one, a temporary file's path."""
    if not _is_too_large(model):
        buffer = io.BytesIO()
        _write_embedded(model.copy(), buffer)
        yield buffer.getvalue()
        return
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        save(model, path := os.path.join(folder, "model.onnx"))
        yield path


def _is_too_large(model: Model) -> bool:
    sizes = (
        model.weights.size(tensor) if is_detached(tensor) else tensor.ByteSize()
        for tensor in all_tensors(model.proto)
    )
    nodes = sum(node.ByteSize() for node in model.proto.graph.node if node.op_type != "Constant")
    return sum(sizes) + nodes > LARGEST_EMBEDDED


def _write_embedded(model: Model, file: BinaryIO) -> None:
    proto, weights = model.proto, model.weights
    initializers = list(proto.graph.initializer)
    del proto.graph.initializer[:]
    for tensor in filter(is_detached, all_tensors(proto)):
        weights.embed(tensor)
    graph = proto.graph.SerializeToString()
    # OpenVINO takes bytes for ONNX only if they begin with three different fields.
    start = onnx.ModelProto(ir_version=proto.ir_version).SerializeToString()
    proto.ClearField("ir_version")
    proto.ClearField("graph")

    heads, total = [], len(graph)
    for tensor in initializers:
        head, size = _initializer_head(model, tensor)
        heads.append(head)
        total += len(head) + size
    file.writelines([start, wire.header(wire.GRAPH, total), graph])
    for tensor, head in zip(track(initializers, "Writing"), heads, strict=True):
        file.write(head)
        if is_detached(tensor):
            file.writelines(weights.chunks(tensor))
    file.write(proto.SerializeToString())


def _initializer_head(model: Model, tensor: onnx.TensorProto) -> tuple[bytes, int]:
    """The bytes of an initializer up to its detached data, and the size of that data."""
    if is_detached(tensor):
        size, bare = model.weights.size(tensor), onnx.TensorProto()
        bare.CopyFrom(tensor)
        mark_embedded(bare)
        head = bare.SerializeToString() + wire.header(wire.RAW_DATA, size)
    else:
        size, head = 0, tensor.SerializeToString()
    return wire.header(wire.INITIALIZER, len(head) + size) + head, size


def _save_external(model: Model, path: Path) -> None:
    """Two files cannot be replaced at once, so the data takes a name that nothing relies on."""
    for tensor in all_tensors(model.proto):
        if is_detached(tensor) and _may_be_sizes(tensor):
            model.weights.embed(tensor)
    tensors = [
        tensor
        for tensor in all_tensors(model.proto)
        if is_detached(tensor) or len(tensor.raw_data) >= SMALLEST_DETACHED
        if not _may_be_sizes(tensor)
    ]
    outdated = _own_data_files(path) - set(model.weights.paths)
    with staged(path) as temporary:
        places = []
        with temporary.open("xb") as file:
            for tensor in track(tensors, "Writing"):
                file.write(bytes(-file.tell() % _ALIGNMENT))
                offset = file.tell()
                detached = is_detached(tensor)
                file.writelines(model.weights.chunks(tensor) if detached else [tensor.raw_data])
                places.append((offset, file.tell() - offset))
        data_path = _data_name(path, temporary)
        for tensor, (offset, length) in zip(tensors, places, strict=True):
            point_to(tensor, location=data_path.name, offset=offset, length=length)
        with atomic_output(path) as output:
            output.write(model.proto.SerializeToString())
            output.flush()
            if tensors and not data_path.exists():
                temporary.replace(data_path)
    for old in outdated - {data_path.resolve()}:
        with suppress(OSError):
            old.unlink()


def _may_be_sizes(tensor: onnx.TensorProto) -> bool:
    """Shape inference refuses external data, for example as the sizes of a Split."""
    is_short_list = len(tensor.dims) == 1 and tensor.dims[0] <= _MOST_SIZES
    return is_short_list and tensor.data_type == onnx.TensorProto.INT64


def _data_name(path: Path, content: Path) -> Path:
    """MODEL.data, or else MODEL.1.data and so on: the first that is free or holds the same."""
    names = (path.with_name(f"{path.name}{f'.{n}' if n else ''}.data") for n in itertools.count())
    return next(
        name
        for name in names
        if not os.path.lexists(name) or (name.is_file() and filecmp.cmp(name, content, False))
    )


def _own_data_files(path: Path) -> set[Path]:
    """The data files that the model now at `path` uses and that are named after it."""
    if path.is_symlink() or not os.path.isfile(path):
        return set()
    try:
        used = load(path).weights.paths
    except ModelError:
        return set()
    pattern = re.compile(re.escape(path.name) + r"(\.\d+)?\.data")
    return {each for each in used if pattern.fullmatch(each.name)}
