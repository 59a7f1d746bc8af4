"""Sizes in `value_info` that date from before a model's inputs were changed.

Such a model often runs. But ONNX Runtime believes them where a new node asks for a shape.
"""

from __future__ import annotations

from collections.abc import Sequence

from normonnx.graph.nodes import Scope


def drop_stale_sizes(scopes: Sequence[Scope]) -> None:
    """If one size contradicts the inputs, only those that follow from the inputs are kept."""
    main = scopes[0]
    given = {dim for info in main.proto.input for dim in main.values[info.name].shape or ()}
    unconfirmed = [
        (declared, inferred)
        for scope in scopes
        for info in scope.proto.value_info
        if (value := scope.values.get(info.name)) and value.shape
        for declared, inferred in zip(info.type.tensor_type.shape.dim, value.shape, strict=False)
        if declared.dim_value > 0 and declared.dim_value != inferred
    ]
    if any(isinstance(inferred, int) or inferred in given for _, inferred in unconfirmed):
        for declared, _ in unconfirmed:
            declared.ClearField("dim_value")
