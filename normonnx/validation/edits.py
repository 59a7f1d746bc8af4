"""How the nodes of two models differ, as far as can be told without running them."""

from __future__ import annotations

from dataclasses import replace
from itertools import islice

import numpy as np

from normonnx.execute.compare import Check, compare
from normonnx.graph.graph import Graph
from normonnx.graph.nodes import Node, Value
from normonnx.tensors import is_float


def named(node: Node) -> str:
    return f"{node.proto.op_type} {node.label!r}"


def edits(original: Graph, changed: Graph, name: str) -> list[str]:
    """What has changed in the node that computes this tensor of the original."""
    before, other = original.main.values[name].producer, changed.main.values.get(name)
    if before is None or other is None or (after := other.producer) is None:
        return ["it is no longer computed"]
    if before.op != after.op or len(before.inputs) != len(after.inputs):
        return [f"it was rewritten, and now comes from {named(after)}"]
    found = [
        f"its {key} is {_setting(after, key)}, and was {_setting(before, key)}"
        for key in sorted({*before.attributes, *after.attributes})
        if before.attributes.get(key) != after.attributes.get(key)
    ]
    for old, new in zip(before.inputs, after.inputs, strict=True):
        was, now = _stored(original, old), _stored(changed, new)
        if was is not None and now is not None:
            if not np.array_equal(was, now) and (check := compare("", "", now, was, 0)).failed:
                found.append(f"its constant {new.name!r} changed: {check.where}")
        elif old and new and old.name != new.name:
            found.append(f"it reads {new.name!r} in place of {old.name!r}")
    return found


def sole_edit(original: Graph, changed: Graph) -> str | None:
    """The result of the only node that was edited. Several edits may make up for each other."""
    results = (next(filter(None, node.outputs), None) for node in original.main.ordered())
    computed = (value.name for value in results if value and not value.is_constant)
    names = list(islice((name for name in computed if edits(original, changed, name)), 2))
    return names[0] if len(names) == 1 and names[0] in changed.main.values else None


def edited_weight(original: Graph, changed: Graph, name: str) -> Check | None:
    """The check of the one weight that is all that has changed in the node."""
    before, after = (graph.main.values[name].producer for graph in (original, changed))
    if not before or not after or before.op != after.op or len(edits(original, changed, name)) != 1:
        return None
    for old, new in zip(before.inputs, after.inputs, strict=False):
        was, now = _stored(original, old), _stored(changed, new)
        if was is None or now is None or not is_float(was.dtype) or was.shape != now.shape:
            continue
        if (check := compare(new.name, "weight", now, was)).failed:
            cause = "it was edited, although these inputs hardly show it in the outputs"
            return replace(check, place=named(before), cause=cause)
    return None


def _stored(graph: Graph, value: Value | None) -> np.ndarray | None:
    """An initializer that the caller may override counts too."""
    if value and value.initializer is not None and is_float(value.dtype):
        return graph.model.weights.read(value.initializer)
    return graph.constants.get(value)


def _setting(node: Node, name: str) -> str:
    value = node.attributes.get(name, "not set")
    if hasattr(value, "SerializeToString"):
        return "another"
    return f"{value:.6g}" if isinstance(value, float) else str(value)
