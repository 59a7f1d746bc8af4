"""Feeds for a model: read from files or generated, and checked against its inputs."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from normonnx.errors import InputError
from normonnx.files import PathLike, load_arrays
from normonnx.graph.load import Model
from normonnx.graph.weights import is_detached
from normonnx.tensors import BFLOAT16, FLOAT32
from normonnx.validation.generate import InputShapes, generate, generate_varied
from normonnx.validation.signature import Input, inputs_of

Feeds = dict[str, Any]
FeedSource = PathLike | Mapping[str, Any] | Sequence[Mapping[str, Any]] | None


@dataclass(frozen=True)
class FeedSet:
    """Feeds that are read one at a time, as often as they are iterated over."""

    inputs: dict[str, Input]
    sources: dict[str, Path | Mapping[str, Any]]

    def __iter__(self) -> Iterator[Feeds]:
        return map(self.read, self.sources)

    def read(self, label: str) -> Feeds:
        source = self.sources[label]
        if isinstance(source, Path):
            source = (
                _read_test_data(source, self.inputs) if source.is_dir() else load_arrays(source)
            )
        try:
            return _checked(source, self.inputs)
        except InputError as error:
            raise InputError(f"{label}: {error}") from None


def read_feeds(
    model: Model,
    source: FeedSource | FeedSet,
    shapes: InputShapes | None = None,
    seed: int = 0,
    varied: bool = True,
) -> FeedSet:
    """`source` is a mapping, several, an .npz file, a folder, or None for generated feeds."""
    if isinstance(source, FeedSet):
        return source
    inputs = inputs_of(model)
    if source is None:
        make = generate_varied if varied else generate
        return FeedSet(inputs, {"generated inputs": make(model, shapes or {}, seed)})
    if shapes:
        raise InputError("shapes are for generated inputs: give either shapes or inputs")
    if isinstance(source, Mapping):
        return FeedSet(inputs, {"the feeds": source})
    if isinstance(source, str | os.PathLike):
        return FeedSet(inputs, {str(path): path for path in _paths(Path(source))})
    listed: Any = source
    if not isinstance(source, Sequence) or not all(isinstance(each, Mapping) for each in listed):
        raise InputError("inputs are a path, a mapping from names to arrays, or a list of mappings")
    if not source:
        raise InputError("the list of feeds is empty")
    return FeedSet(inputs, {f"feeds {index}": each for index, each in enumerate(listed)})


def _paths(path: Path) -> list[Path]:
    if not path.is_dir() or (path / "input_0.pb").exists():
        return [path]
    archives = [each for each in path.glob("*.npz") if not each.name.startswith(".")]
    found = archives or [each for each in path.glob("test_data_set_*") if each.is_dir()]
    if not found:
        raise InputError(f"{path} holds no .npz files and no test_data_set_* folders")
    return sorted(found, key=_natural_order)


def _natural_order(path: Path) -> list[Any]:
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", path.name)]


def _read_test_data(folder: Path, inputs: dict[str, Input]) -> Feeds:
    """ONNX's test data. A tensor without the name of an input goes by its position."""
    required = [name for name, each in inputs.items() if not each.has_default]
    feeds = {}
    for index, path in enumerate(sorted(folder.glob("input_*.pb"), key=_natural_order)):
        try:
            tensor = onnx.TensorProto.FromString(path.read_bytes())
            if is_detached(tensor):
                raise ValueError("its data is in another file")
            by_position = tensor.name not in inputs and index < len(required)
            feeds[required[index] if by_position else tensor.name] = onnx.numpy_helper.to_array(
                tensor
            )
        except (OSError, DecodeError, ValueError, TypeError, KeyError) as error:
            raise InputError(f"cannot read {path} as a tensor: {error}") from error
    return feeds


def _checked(given: Mapping[str, Any], inputs: dict[str, Input]) -> Feeds:
    required = [name for name, each in inputs.items() if not each.has_default]
    known = ", ".join(map(repr, required)) or "none"
    if unknown := [name for name in given if name not in inputs]:
        raise InputError(f"the model has no input {unknown[0]!r}; its inputs are {known}")
    if missing := [name for name in required if name not in given]:
        raise InputError(f"the input {missing[0]!r} is missing; the model's inputs are {known}")
    return {name: _checked_value(value, inputs[name]) for name, value in given.items()}


def _checked_value(value: Any, wanted: Input) -> Any:
    if wanted.dtype is None:
        return value
    try:
        array = np.asarray(value)
    except (ValueError, TypeError) as error:
        raise InputError(f"the input {wanted.name!r} is not an array: {error}") from error
    # An .npz file stores bfloat16 as two bytes of no type.
    if wanted.dtype == BFLOAT16 and array.dtype in (FLOAT32, np.dtype("V2")):
        array = array.astype(BFLOAT16) if array.dtype == FLOAT32 else array.view(BFLOAT16)
    if (wanted.dtype.kind, array.dtype.kind) == ("O", "U") or not array.dtype.isnative:
        array = array.astype(object if array.dtype.kind == "U" else array.dtype.newbyteorder())
    if array.dtype != wanted.dtype:
        raise InputError(f"the input {wanted.name!r} must be {wanted.dtype}, not {array.dtype}")
    wanted.require_shape(array.shape)
    return np.asarray(array, order="C")
