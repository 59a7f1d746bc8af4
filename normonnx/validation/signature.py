"""What a model declares of its inputs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from normonnx.errors import InputError
from normonnx.graph.load import Model
from normonnx.graph.shapes import numpy_type


@dataclass(frozen=True)
class Input:
    name: str
    #: None for a sequence, a map or an optional.
    dtype: np.dtype | None
    #: A size, or the name of a dynamic one, which may be "?". None if the rank is unknown.
    dims: tuple[int | str, ...] | None
    has_default: bool

    def require_shape(self, shape: Sequence[int]) -> None:
        if self.dims is None:
            return
        pairs = zip(self.dims, shape, strict=False)
        if len(shape) != len(self.dims) or any(isinstance(d, int) and d != s for d, s in pairs):
            wanted, found = (", ".join(map(str, dims)) for dims in (self.dims, shape))
            raise InputError(f"the input {self.name!r} must have shape ({wanted}), not ({found})")


def inputs_of(model: Model) -> dict[str, Input]:
    graph = model.proto.graph
    stored = {tensor.name for tensor in graph.initializer}
    # Before IR version 4 an initializer is listed as an input, but cannot be fed.
    fed = (i for i in graph.input if i.name not in stored or model.proto.ir_version >= 4)
    return {info.name: _input(info, info.name in stored or _is_optional(info)) for info in fed}


def _is_optional(info: onnx.ValueInfoProto) -> bool:
    return info.type.HasField("optional_type")


def _input(info: onnx.ValueInfoProto, has_default: bool) -> Input:
    tensor = info.type.tensor_type
    dims = tuple(
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or "?"
        for dim in tensor.shape.dim
    )
    known = dims if tensor.HasField("shape") else None
    return Input(info.name, numpy_type(tensor.elem_type), known, has_default)
