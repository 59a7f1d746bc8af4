"""The type and shape of each value, node by node.

ONNX's own rule is used for most ops. Going node by node adds what its whole-graph inference lacks:
shapes computed from other shapes, and a rank that is known again after an op that lost it.
Annotations in the file are often stale. They count only where nothing can be inferred, and only
for the type and the rank.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from normonnx import ops
from normonnx.errors import ModelError
from normonnx.graph.arithmetic import listed
from normonnx.graph.constants import MOST_SIZES, Constants
from normonnx.graph.nodes import Node, Scope, Value
from normonnx.sizes import Dim, Size, count, is_static, resolve_reshape, symbol

_SAME_AS_INPUT = {
    *("Abs", "Clip", "Erf", "Exp", "Gelu", "HardSigmoid", "HardSwish", "Identity", "LeakyRelu"),
    *("Neg", "Reciprocal", "Relu", "Sigmoid", "Sin", "Softmax", "Sqrt", "Tanh"),
    *("BatchNormalization", "GroupNormalization", "InstanceNormalization", "LayerNormalization"),
    *("MeanVarianceNormalization", "RMSNormalization", "SimplifiedLayerNormalization"),
    *(f"{ops.DOMAIN}::{name}" for name in ops.OPS),
    *(f"com.microsoft::{prefix}Gelu" for prefix in ("", "Bias", "Fast", "Quick")),
    *(f"com.microsoft::Skip{prefix}LayerNormalization" for prefix in ("", "Simplified")),
}
_BROADCASTING = {"Add", "Sub", "Mul", "Div", "Pow"}
#: The first two inputs of these have one type, so an unknown one follows from the other.
_OF_ONE_TYPE = {"Add", "Sub", "Mul", "Div", "Conv", "ConvTranspose", "Gemm", "MatMul"}
_RUNTIME_ONLY = {"SimplifiedLayerNormalization"}


@cache
def schema_of(op: str, domain: str, version: int) -> onnx.defs.OpSchema | None:
    try:
        return onnx.defs.get_schema(op, version, domain)
    except onnx.defs.SchemaError:
        return None


def numpy_type(element_type: int) -> np.dtype | None:
    try:
        return helper.tensor_dtype_to_np_dtype(element_type)
    except KeyError:
        return None


class Shapes:
    def __init__(self, opsets: dict[str, int], constants: Constants) -> None:
        self._opsets, self._constants = opsets, constants
        self._numbers = itertools.count()
        self._inferred: dict[Any, list[onnx.TypeProto | None]] = {}
        self._verified: set[Any] = set()

    def unknown(self) -> Size:
        return symbol(f"?{next(self._numbers)}")

    def declare_input(self, value: Value, declared: onnx.TypeProto, scope: Scope) -> None:
        self._read(value, declared, {})
        dims = declared.tensor_type.shape.dim
        names = [dim.dim_param for dim in dims]
        if scope.owner is not None:
            self._forget_sizes(value)
        elif value.shape is not None:
            # A name such as "?" stands for any size, not for the same size wherever it appears.
            value.shape = tuple(
                symbol(name) if names.count(name) == 1 and _is_a_name(name) else dim
                for name, dim in zip(names, value.shape, strict=True)
            )

    def inherit(self, body: Scope, owner: Node) -> None:
        """Give the inputs of a Loop or Scan body what the owner's inputs say of them."""
        inner = [body.values[info.name] for info in body.proto.input]
        if owner.op not in ("Loop", "Scan") or len(inner) != len(owner.inputs):
            return
        states = len(inner) - owner.attributes.get("num_scan_inputs", 0)
        axes = owner.attributes.get("scan_input_axes")
        for index, (value, outer) in enumerate(zip(inner, owner.inputs, strict=True)):
            if outer is not None and value.dtype is None:
                value.dtype = outer.dtype
            if owner.op == "Scan" and outer is not None and outer.shape:
                dims = list(outer.shape)
                if index >= states:
                    del dims[(axes[index - states] if axes else 0) % len(dims)]
                value.shape = tuple(dims)

    def infer(self, node: Node) -> None:
        schema = self._verify(node)
        outputs = [value for value in node.outputs if value]
        for value in outputs:
            value.dtype = value.shape = None
        first = node.input(0)
        if node.op in _OF_ONE_TYPE and schema:
            for value, other in itertools.permutations(node.inputs[:2]):
                value.dtype = other.dtype if value.dtype is None else value.dtype
        if node.op == "If":
            self._merge_branches(node)
        elif node.op in ("Loop", "Scan") and node.bodies:
            self._leave_body(node, node.bodies[0])
        elif first and node.op in _SAME_AS_INPUT and node.outputs and node.output:
            for value in outputs if node.proto.domain == ops.DOMAIN else [node.output]:
                value.dtype, value.shape = first.dtype, first.shape
            if node.op in ("RMSNormalization", "SimplifiedLayerNormalization"):
                node.output.dtype = node.inputs[-1] and node.inputs[-1].dtype
        elif schema and first and node.op in _BROADCASTING:
            node.output.dtype = first.dtype
            self._assign(node.output, _broadcast(first.shape, node.inputs[1].shape))
        elif schema and not node.bodies:
            self._ask_onnx(node, schema)
            self._refine(node)
        for value in outputs:
            if value.shape is None and value.name in node.scope.declared:
                dtype = value.dtype
                self._read(value, node.scope.declared[value.name], {})
                value.dtype = value.dtype if dtype is None else dtype
                self._forget_sizes(value)

    def _verify(self, node: Node) -> onnx.defs.OpSchema | None:
        """The node's schema. Passes rely on a standard node having the inputs that it requires."""
        domain = node.proto.domain if "::" in node.op else ""
        version = self._opsets.get(domain, 0)
        schema = schema_of(node.proto.op_type, domain, version)
        if node.op in _RUNTIME_ONLY:
            schema = schema_of("RMSNormalization", "", 23)
        elif schema is None and not domain and schema_of(node.op, "", 10**6):
            # ONNX Runtime ran LayerNormalization long before the standard had it.
            schema = schema_of(node.op, "", 10**6)
        if schema is None or domain:
            return schema
        given = tuple(value is not None for value in node.inputs)
        types = tuple((each.name, each.type) for each in node.proto.attribute)
        signature = node.op, given, types, bool(node.outputs and node.output)
        if signature not in self._verified:
            if problem := _violation(node, schema):
                raise ModelError(f"node {node.label!r} is not a valid {node.op}: {problem}")
            self._verified.add(signature)
        return schema

    def _ask_onnx(self, node: Node, schema: onnx.defs.OpSchema) -> None:
        if node.op == "Constant" and isinstance(
            tensor := node.attributes.get("value"), onnx.TensorProto
        ):
            node.output.dtype, node.output.shape = numpy_type(tensor.data_type), tuple(tensor.dims)
            return
        if _crashes_onnx(node):
            return
        # Symbols and names are made local to the question, so that its answer can be reused.
        names: dict[Size, str] = {}
        inputs = tuple(value and self._describe(value, names) for value in node.inputs)
        attributes = tuple(each.SerializeToString() for each in node.proto.attribute)
        key = node.op, inputs, attributes, len(node.outputs)
        if key not in self._inferred:
            self._inferred[key] = self._infer_with_onnx(node, schema, inputs)
        sizes = {name: size for size, name in names.items()}
        for value, inferred in zip(node.outputs, self._inferred[key], strict=True):
            if value and inferred:
                self._read(value, inferred, sizes)

    def _describe(self, value: Value, names: dict[Size, str]) -> tuple[Any, ...]:
        shape: Any = value.shape and tuple[Any, ...](
            dim if isinstance(dim, int) else names.setdefault(dim, f"d{len(names)}")
            for dim in value.shape
        )
        is_small = value.is_constant and len(shape or ()) < 2 and count(shape or ()) <= MOST_SIZES
        data = self._constants.get(value) if is_small else None
        container = value.container and value.container.SerializeToString()
        element_type = 0 if value.dtype is None else helper.np_dtype_to_tensor_dtype(value.dtype)
        return element_type, shape, None if data is None else data.tobytes(), container

    def _infer_with_onnx(
        self, node: Node, schema: onnx.defs.OpSchema, inputs: Sequence[Any]
    ) -> list[onnx.TypeProto | None]:
        local = onnx.NodeProto(
            op_type=node.proto.op_type,
            domain=schema.domain,
            input=[f"i{index}" if each else "" for index, each in enumerate(inputs)],
            output=[f"o{index}" for index in range(len(node.outputs))],
            attribute=node.proto.attribute,
        )
        types, data = {"": onnx.TypeProto()}, {}
        for name, described in zip(local.input, inputs, strict=True):
            if described:
                element_type, shape, content, container = described
                types[name] = helper.make_tensor_type_proto(element_type, shape)
                if container:
                    types[name].ParseFromString(container)
                if content is not None:
                    array = np.frombuffer(content, numpy_type(element_type)).reshape(shape)
                    data[name] = numpy_helper.from_array(array, name)
        opsets = [helper.make_opsetid(*item) for item in self._opsets.items()]
        try:
            found = onnx.shape_inference.infer_node_outputs(
                schema, local, types, data, opset_imports=opsets
            )
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
            found = {}
        return [found.get(name) for name in local.output]

    def _refine(self, node: Node) -> None:
        """Add what follows from a partly known shape operand, or from a weight."""
        if not node.inputs or not node.outputs or node.inputs[0] is None or node.output is None:
            return
        first, second, output = node.inputs[0], node.input(1), node.output
        if node.op in ("Reshape", "Expand") and second and second.rank == 1:
            sizes, length = self._constants.sizes(second), (second.shape or ())[0]
            if not isinstance(length, int) or length > MOST_SIZES:
                return
            target = [None] * length if sizes is None else sizes.tolist()
            output.dtype = first.dtype
            if node.op == "Reshape":
                allow_zero = node.attributes.get("allowzero", 0)
                self._assign(output, resolve_reshape(first.shape, target, allow_zero))
            else:
                self._assign(output, _broadcast(first.shape, target))
        elif node.op == "Flatten" and first.shape is not None:
            axis = node.attributes.get("axis", 1)
            output.shape = count(first.shape[:axis]), count(first.shape[axis:])
        elif node.op == "Slice" and first.shape is not None and not is_static(output.shape):
            axes = listed(node.attributes, "axes", self._constants.get(node.input(3)))
            if axes and output.shape is not None and len(output.shape) == first.rank > 0:
                cut = {axis % first.rank for axis in axes}
                pairs = enumerate(zip(output.shape, first.shape, strict=True))
                output.shape = tuple(new if axis in cut else old for axis, (new, old) in pairs)
        elif output.shape is not None:
            return
        elif node.op in ("Conv", "ConvTranspose") and second and (second.rank or 0) > 2:
            weight: Any = second.shape
            groups = node.attributes.get("group", 1)
            channels = weight[0] if node.op == "Conv" else weight[1] * groups
            output.dtype = second.dtype
            self._assign(output, [None, channels, *[None] * (len(weight) - 2)])
        elif node.op == "Transpose" and "perm" in node.attributes:
            self._assign(output, [None] * len(node.attributes["perm"]))

    def _merge_branches(self, node: Node) -> None:
        for value, *results in zip(node.outputs, *(b.outputs for b in node.bodies), strict=False):
            if value and results:
                value.dtype, value.container = results[0].dtype, results[0].container
                shapes = [result.shape for result in results]
                if len({result.rank for result in results}) == 1 and shapes[0] is not None:
                    columns = zip(*shapes, strict=True)
                    self._assign(value, [c[0] if len(set(c)) == 1 else None for c in columns])

    def _leave_body(self, node: Node, body: Scope) -> None:
        """The outputs of a Loop or Scan get types and ranks. Sizes may change with each turn."""
        skipped, scanned = node.op == "Loop", node.attributes.get("num_scan_inputs", 0)
        initial = node.inputs[2 * skipped : len(node.inputs) - scanned]
        rows = itertools.zip_longest(node.outputs, body.outputs[skipped:], initial)
        for index, (value, result, start) in enumerate(rows):
            if not value or not result:
                continue
            value.dtype, value.container = result.dtype, result.container
            is_stacked = index >= len(initial)
            is_steady = is_stacked or (start and start.rank == result.rank)
            if result.rank is not None and is_steady and self._opsets.get("", 0) >= 9:
                self._assign(value, [None] * (result.rank + is_stacked))

    def _read(self, value: Value, type_: onnx.TypeProto, sizes: dict[str, Size]) -> None:
        if not type_.HasField("tensor_type"):
            value.container = type_ if type_.WhichOneof("value") else None
            return
        value.dtype = numpy_type(type_.tensor_type.elem_type)
        if type_.tensor_type.HasField("shape"):
            dims = [
                d.dim_value
                if d.HasField("dim_value") and d.dim_value >= 0
                else sizes.get(d.dim_param)
                for d in type_.tensor_type.shape.dim
            ]
            self._assign(value, dims)

    def _forget_sizes(self, value: Value) -> None:
        self._assign(value, None if value.shape is None else [None] * len(value.shape))

    def _assign(self, value: Value, dims: Sequence[Dim | None] | None) -> None:
        if dims is not None:
            value.shape = tuple(self.unknown() if dim is None else dim for dim in dims)


def _crashes_onnx(node: Node) -> bool:
    """onnx 1.19 divides by a stride of 0, and reads past an input of lower rank than its weight."""
    ranks = {value.rank for value in node.inputs[:2] if value} - {None}
    has_zero_stride = "strides" in node.attributes and 0 in np.ravel(node.attributes["strides"])
    return has_zero_stride or (node.op.startswith("Conv") and len(ranks) > 1)


def _is_a_name(text: Any) -> bool:
    is_word = isinstance(text, str) and text[:1].isalpha()
    return is_word and text.lower() not in ("none", "unk", "unknown", "dynamic")


def _broadcast(left: Sequence[Any] | None, right: Sequence[Any] | None) -> list[Any] | None:
    if left is None or right is None:
        return None
    dims = []
    for a, b in itertools.zip_longest(reversed(left), reversed(right), fillvalue=1):
        if a == 1 or b == 1 or a == b:
            dims.append(b if a == 1 else a)
        else:
            dims.append(next((dim for dim in (a, b) if isinstance(dim, int)), None))
    return dims[::-1]


def _violation(node: Node, schema: onnx.defs.OpSchema) -> str | None:
    optional = onnx.defs.OpSchema.FormalParameterOption.Optional
    if not schema.min_input <= len(node.inputs) <= schema.max_input:
        return f"it has {len(node.inputs)} inputs"
    for formal, value in zip(schema.inputs, node.inputs, strict=False):
        if value is None and formal.option != optional:
            return f"its input {formal.name} is missing"
    is_needed = schema.outputs and schema.outputs[0].option != optional and not node.bodies
    if is_needed and not (node.outputs and (node.output or schema.max_output > 5)):
        return "it has no output"
    given = {attribute.name: attribute.type for attribute in node.proto.attribute}
    for name, formal_attribute in schema.attributes.items():
        if name not in given and formal_attribute.required:
            return f"its attribute {name} is missing"
        wanted: Any = formal_attribute.type
        if name in given and given[name] != wanted.value:
            return f"its attribute {name} has the wrong type"
    return None
