"""Moving a model to another opset.

ONNX's version converter drops functions and metadata, and changes the meaning of some ops. So it
gets one node at a time, norms are rewritten here, and each conversion is probed.
"""

from __future__ import annotations

import copy
from collections.abc import Mapping
from functools import lru_cache, partial
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper, version_converter
from onnx.shape_inference import InferenceError

from normonnx import ops
from normonnx.emit.builder import Builder, require_opset
from normonnx.emit.primitives import emit_primitives
from normonnx.emit.standard import emit_standard
from normonnx.errors import ModelError
from normonnx.execute.ort import loads, newest_opset
from normonnx.graph.graph import Graph, delete_where
from normonnx.graph.load import Model
from normonnx.graph.nodes import Node, Value
from normonnx.graph.shapes import schema_of
from normonnx.passes import fuse
from normonnx.passes.probe import Probe, Prober
from normonnx.passes.report import Action, Entry, Report
from normonnx.passes.rewriter import LOWEST_OPSET, Rewriter
from normonnx.recognize.find import find_norms
from normonnx.recognize.rules import NORM_OPS
from normonnx.sizes import count

#: The first opset from which each of these ops differs only in the types that it takes.
_UNCHANGED_SINCE = {"If": 1, "Loop": 1, "Scan": 9, "Constant": 1}
_FLATTENED_BEFORE_13 = ("Softmax", "LogSoftmax", "Hardmax")
_MOST_ELEMENTS_SHOWN = 64
_ITSELF = "itself"


def convert_opset(model: Model, opset: int, report: Report, check: bool) -> None:
    require_opset(opset, LOWEST_OPSET)
    graph = Graph(model)
    if graph.opset in (0, opset):
        return
    _spell_out_norms(Rewriter(graph, report, check), opset)
    prober = Prober(graph) if check and graph.opset >= LOWEST_OPSET else None
    conversions = [
        (n, _converted(graph, n, opset, prober))
        for n in list(graph.nodes())
        if _differs(graph, n, opset)
    ]
    graph.opsets[""] = opset
    # Last first, so that a constant which a conversion makes needless is not brought back.
    for node, b in reversed(conversions):
        if node.is_alive:
            graph.replace([node], b.nodes, b.data)
    proto = graph.finish(close_calls=False).proto
    # Calls were opened up, and the custom ops get new bodies.
    delete_where(proto.functions, lambda each: each.domain != ops.DOMAIN or each.name in ops.OPS)
    for each in proto.opset_import:
        each.version = opset if each.domain in ("", "ai.onnx") else each.version


def _spell_out_norms(rewriter: Rewriter, opset: int) -> None:
    """Norm ops that the new opset lacks, and GroupNormalization, whose scale changed at 21."""
    graph = rewriter.graph
    for match in find_norms(graph).matches:
        changed = {n.op for n in match.nodes if n.op in NORM_OPS and _differs(graph, n, opset)}
        if "GroupNormalization" in changed:
            emit = partial(emit_standard, group_op=False)
        elif any(schema_of(op, "", opset) is None for op in changed):
            emit = partial(emit_primitives)
        else:
            continue
        if why := match.obstacle or fuse.rewrite(
            rewriter, match, fuse.emitted(rewriter, match, emit)
        ):
            raise ModelError(f"cannot move {match.label!r} to opset {opset}: {why}")
        rewriter.record(Entry.of_match(match, Action.LOWERED, f"for opset {opset}"))


def _differs(graph: Graph, node: Node, opset: int) -> bool:
    old, new = (schema_of(node.op, "", version) for version in (graph.opset, opset))
    if old is None or node.proto.domain not in ("", "ai.onnx"):
        return False
    is_tensor = node.op != "Constant" or "value" in node.attributes or opset >= 12
    if is_tensor and min(opset, graph.opset) >= _UNCHANGED_SINCE.get(node.op, np.inf):
        return False
    return new is None or new.since_version != old.since_version


def _converted(graph: Graph, node: Node, opset: int, prober: Prober | None) -> Builder:
    b = Builder(opset, graph.fresh, f"{node.label}/")
    failure = f"cannot move the {node.op} {node.label!r} to opset {opset}"
    if node.op == "Constant" and (array := graph.constants.get(node.output)) is not None:
        b.rename(b.op("Constant", value=numpy_helper.from_array(array)), node.output.name)
        return b
    if node.bodies or node.op == "GroupNormalization":
        raise ModelError(f"{failure}: its meaning differs there")
    is_unclear = node.op in _FLATTENED_BEFORE_13 and node.inputs[0].rank is None
    if is_unclear and node.attributes.get("axis", -1) != -1 and opset < 13 <= graph.opset:
        raise ModelError(f"{failure}: its axis means another there, and its rank is unknown")
    # With neutral names, the layers of a model share their conversions, which are slow.
    own = dict.fromkeys(filter(None, (*node.proto.input, *node.proto.output)))
    neutral = {"": ""} | {name: f"t{index}" for index, name in enumerate(own)}
    try:
        result, is_relabelled = _convert(_alone(graph, node, neutral), opset, bool(prober))
    except ModelError as error:
        raise ModelError(f"{failure}: {error}") from error
    names = {new: old for old, new in neutral.items()}
    for tensor in result.initializer:
        if tensor.name not in names:
            array = numpy_helper.to_array(tensor)
            names[tensor.name] = b.constant(array, array.dtype)
    for new in map(copy.deepcopy, result.node):
        for name in new.output:
            names[name] = names[name] if name in names else b.name("converted")
        new.input[:], new.output[:] = ([names[n] for n in ns] for ns in (new.input, new.output))
        if new.name == _ITSELF:
            new.name, new.doc_string = node.proto.name, node.proto.doc_string
            new.metadata_props.extend(node.proto.metadata_props)
        elif new.name:
            new.name = b.name(new.op_type)
        if new.op_type == "Resize" and graph.opset < 11 <= opset:
            _keep_resize_meaning(new, _rounding(graph, node, failure))
        b.nodes.append(new)
    if is_relabelled:
        objection = Prober(graph).objection(Probe([node]), b, list(filter(None, node.outputs)))
    else:
        objection = prober.proven_difference(Probe([node]), b, node.outputs) if prober else None
    if objection:
        raise ModelError(f"{failure}: {objection}")
    return b


@lru_cache(256)
def _convert(serialized: bytes, opset: int, check: bool) -> tuple[onnx.GraphProto, bool]:
    """The model of one node at the new opset, and whether it was only relabelled."""
    alone = onnx.ModelProto.FromString(serialized)
    try:
        converted = version_converter.convert_version(alone, opset)
    except (RuntimeError, version_converter.ConvertError, InferenceError) as error:
        # The converter knows few ways down, though most ops only gained types and options.
        if _fits_as_it_is(alone, opset):
            return alone.graph, True
        raise ModelError(str(error).rpartition("failed: ")[2].strip()) from error
    if check and opset <= newest_opset() and not loads(converted) and loads(alone):
        raise ModelError("ONNX Runtime cannot load it there")
    return converted.graph, False


def _alone(graph: Graph, node: Node, names: Mapping[str, str]) -> bytes:
    """A model of the node, with the types and the small constants that the converter may need."""
    inputs, constants = [], []
    for value in dict.fromkeys(filter(None, node.inputs)):
        is_small = value.is_constant and count(value.shape) <= _MOST_ELEMENTS_SHOWN
        if is_small and (array := graph.constants.get(value)) is not None:
            constants.append(numpy_helper.from_array(array, names[value.name]))
        else:
            inputs.append(_info(value, names[value.name]))
    outputs = [_info(value, names[value.name]) for value in node.outputs if value]
    read, made = ([names[name] for name in each] for each in (node.proto.input, node.proto.output))
    renamed = helper.make_node(node.op, read, made, _ITSELF)
    renamed.attribute.extend(node.proto.attribute)
    body = helper.make_graph([renamed], "node", inputs, outputs, constants)
    opsets = [helper.make_opsetid("", graph.opset)]
    return helper.make_model(body, ir_version=8, opset_imports=opsets).SerializeToString()


def _fits_as_it_is(alone: onnx.ModelProto, opset: int) -> bool:
    """Relabels the model of one node, less the attributes that are new and at their defaults."""
    (node,) = alone.graph.node
    old, new = (schema_of(node.op_type, "", v) for v in (alone.opset_import[0].version, opset))
    if old is None or new is None:
        return False
    added = [
        each.default_value for name, each in old.attributes.items() if name not in new.attributes
    ]
    delete_where(node.attribute, lambda each: each in added)
    alone.opset_import[0].version = opset
    try:
        onnx.shape_inference.infer_shapes(alone, check_type=True, strict_mode=True)
    except InferenceError:
        return False
    return (
        all(each.name in new.attributes for each in node.attribute)
        and len(node.input) <= new.max_input
    )


def _info(value: Value, name: str) -> onnx.ValueInfoProto:
    if value.dtype is None:
        return onnx.ValueInfoProto(name=name, type=value.container)
    shape: Any = value.shape and [dim if isinstance(dim, int) else None for dim in value.shape]
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), shape)


def _rounding(graph: Graph, node: Node, failure: str) -> str:
    """At opset 10, the nearest element is the next one along axes that shrink."""
    if node.op != "Resize" or node.attributes.get("mode", b"nearest") != b"nearest":
        return "floor"
    scales = graph.constants.get(node.input(1))
    if scales is None or scales.min(initial=1) < 1 < scales.max(initial=1):
        raise ModelError(f"{failure}: it may round up along one axis, and down along another")
    return "ceil" if scales.min(initial=1) < 1 else "floor"


def _keep_resize_meaning(node: onnx.NodeProto, rounding: str) -> None:
    """The converter leaves out that Resize got other defaults at opset 11."""
    settings = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": rounding}
    delete_where(node.attribute, lambda each: each.name in settings)
    node.attribute.extend(helper.make_attribute(*each) for each in settings.items())
