"""The type and shape of each value, node by node.

ONNX's own rule is used for most ops. Going node by node adds what its whole-graph inference lacks:
shapes computed from other shapes, and a rank that is known again after an op that lost it.
Only facts are kept: what the runtime enforces of the inputs, and what follows from that beyond
doubt. Of the file's other annotations, only the element types count.
"""

from __future__ import annotations

import copy
import itertools
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from normonnx import ops
from normonnx.errors import ModelError
from normonnx.graph import contrib
from normonnx.graph.annotations import claims_unconfirmed_size, element_type
from normonnx.graph.arithmetic import listed
from normonnx.graph.constants import MOST_SIZES, Constants
from normonnx.graph.disputed import disputed_axes, resize_scales
from normonnx.graph.nodes import Node, Scope, Value
from normonnx.graph.ranks import BROADCASTING, SAME_AS_INPUT, proven_ranks
from normonnx.sizes import (
    Dim,
    Shape,
    Size,
    Symbol,
    are_named_alike,
    count,
    is_static,
    may_be_zero,
    renamed,
    resolve_reshape,
    symbol,
)
from normonnx.tensors import FLOAT32

#: The first two inputs of these have one type, so an unknown one follows from the other.
_OF_ONE_TYPE = {"Add", "Sub", "Mul", "Div", "Conv", "ConvTranspose", "Gemm", "MatMul"}
_RUNTIME_ONLY = {"SimplifiedLayerNormalization"}


@cache
def schema_of(op: str, domain: str, version: int) -> onnx.defs.OpSchema | None:
    try:
        return onnx.defs.get_schema(op, version, domain)
    except onnx.defs.SchemaError:
        return None


def numpy_type(data_type: int) -> np.dtype | None:
    try:
        return helper.tensor_dtype_to_np_dtype(data_type)
    except KeyError:
        return None


class ShapeInference:
    def __init__(self, opsets: dict[str, int], constants: Constants) -> None:
        self._opsets, self._constants = opsets, constants
        self._numbers = itertools.count(1)
        self._inferred: dict[Any, list[onnx.TypeProto | None]] = {}
        self._proven: dict[Value, int] = {}
        self._verified: set[Any] = set()
        self._declared: dict[Scope, dict[str, onnx.TypeProto]] = {}
        self._interface: dict[str, onnx.TypeProto] = {}

    def unknown(self, name: str = "?", is_positive: bool = False) -> Size:
        return symbol(Symbol(name, next(self._numbers), is_positive))

    def enter(self, scope: Scope, inputs: Sequence[onnx.ValueInfoProto]) -> None:
        """Type the inputs of a scope, before any of its nodes."""
        proto = scope.proto
        self._declared[scope] = {i.name: i.type for i in (*proto.value_info, *proto.output)}
        if scope.owner is None:
            self._interface = {info.name: info.type for info in proto.output}
        for info in inputs:
            self._declare_input(scope.values[info.name], info.type, scope)
        if scope.owner:
            self._inherit(scope, scope.owner)

    def _declare_input(self, value: Value, declared: onnx.TypeProto, scope: Scope) -> None:
        self._read(value, declared, {})
        if value.container is not None:
            value.container = _shapeless(declared)
            value.may_be_misjudged = claims_unconfirmed_size(element_type(declared), value)
        elif scope.owner is not None:
            # A Loop makes its counter and its condition in the rank that the body declares.
            is_made = scope.owner.op == "Loop" and value.name in (
                i.name for i in scope.proto.input[:2]
            )
            value.shape = (1,) * (value.rank or 0) if is_made and value.shape is not None else None
        elif value.shape is not None:
            names = [dim.dim_param for dim in declared.tensor_type.shape.dim]
            # A name such as "?" stands for any size, not for the same size wherever it appears.
            value.shape = tuple(
                self.unknown(name) if names.count(name) == 1 and _is_a_name(name) else dim
                for name, dim in zip(names, value.shape, strict=True)
            )

    def _inherit(self, body: Scope, owner: Node) -> None:
        """Give the inputs of a Loop or Scan body what the owner's inputs say of them."""
        inner = [body.values[info.name] for info in body.proto.input]
        if owner.op not in ("Loop", "Scan") or len(inner) != len(owner.inputs):
            return
        states = len(inner) - owner.attributes.get("num_scan_inputs", 0)
        axes = owner.attributes.get("scan_input_axes")
        for index, (value, outer) in enumerate(zip(inner, owner.inputs, strict=True)):
            if outer is None:
                continue
            value.dtype = outer.dtype if value.dtype is None else value.dtype
            value.may_be_misjudged = outer.may_be_misjudged
            if owner.op == "Loop" and index >= 2 and outer.shape is not None:
                # Assumed here, and proved or withdrawn in `_leave_body`.
                self._assign(value, [None] * len(outer.shape))
            elif owner.op == "Scan" and outer.shape:
                dims = list(outer.shape)
                if index >= states:
                    del dims[(axes[index - states] if axes else 0) % len(dims)]
                value.shape = tuple(dims)

    def _forget_ranks(self, body: Scope) -> None:
        """Infer a body again, with nothing assumed of its states or those of the bodies in it."""
        first = 2 if body.owner and body.owner.op == "Loop" else 0
        for info in body.proto.input[first:]:
            body.values[info.name].shape = None
        for node in body.ordered():
            for inner in node.bodies:
                self._forget_ranks(inner)
            self.infer(node)
            self._constants.mark(node)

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
        elif first and node.op in SAME_AS_INPUT and node.outputs and node.output:
            for value in outputs if node.proto.domain == ops.DOMAIN else [node.output]:
                value.dtype, value.shape = first.dtype, first.shape
            if node.op == "RMSNormalization":
                node.output.dtype = node.inputs[-1] and node.inputs[-1].dtype
        elif node.op in contrib.RULES:
            self._follow_contrib_rule(node)
        elif schema and first and node.op in BROADCASTING:
            node.output.dtype = first.dtype
            self._assign(node.output, self._broadcast(first.shape, node.inputs[1].shape))
        elif schema and not node.bodies:
            self._ask_onnx(node, schema)
            self._refine(node)
            self._drop_disputed_sizes(node)
            self._mark_positive_sizes(node)
        read = [*node.inputs, *(value for body in node.bodies for value in body.outputs)]
        is_misled = any(value and value.may_be_misjudged for value in read)
        for value in outputs:
            value.may_be_misjudged |= is_misled
            self._assign_proven(value)
            if value.name in self._declared[node.scope]:
                self._read_annotation(value, node.scope)

    def prove_ranks(self, main: Scope) -> None:
        """Give values the ranks that their readers insist on, and infer what follows from those."""
        while proven := proven_ranks(main):
            self._proven |= proven
            for value in proven:
                self._assign_proven(value)
            self._infer_again(main)

    def _assign_proven(self, value: Value) -> None:
        if value.shape is None and value in self._proven:
            self._assign(value, [None] * self._proven[value])

    def _infer_again(self, scope: Scope) -> None:
        for node in scope.ordered():
            for body in node.bodies:
                self._inherit(body, node)
                self._infer_again(body)
            self.infer(node)
            self._constants.mark(node)

    def _follow_contrib_rule(self, node: Node) -> None:
        def standard(op: str, *shapes: Shape | None, **attributes: Any) -> Shape | None:
            stand_in = Node(helper.make_node(op, [], [], **attributes), node.scope, node.position)
            stand_in.inputs = [Value("", FLOAT32, shape) for shape in shapes]
            stand_in.outputs = [Value("")]
            if op == "Gather":
                stand_in.inputs[1].dtype = np.dtype(np.int64)
            with suppress(ModelError):
                self.infer(stand_in)
            return stand_in.output.shape

        results = contrib.RULES[node.op](node, standard)
        for value, (dtype, dims) in zip(node.outputs, results, strict=False):
            if value:
                value.dtype = dtype
                self._assign(value, dims)

    def _read_annotation(self, value: Value, scope: Scope) -> None:
        declared = self._declared[scope][value.name]
        if value.dtype is None and value.container is None:
            value.dtype = numpy_type(declared.tensor_type.elem_type)
            value.container = _shapeless(declared)
        # Other annotations are dropped where they could mislead. The model's interface stays.
        if scope.owner is None and value.name in self._interface:
            value.may_be_misjudged |= claims_unconfirmed_size(self._interface[value.name], value)

    def _drop_disputed_sizes(self, node: Node) -> None:
        axes = disputed_axes(node, self._constants)
        if not axes:
            return
        inferred = node.output.shape or ()
        declared = self._declared[node.scope].get(node.output.name, onnx.TypeProto())
        claims = [dim.dim_value for dim in declared.tensor_type.shape.dim]
        # Where the file contradicts onnx, ONNX Runtime believes neither.
        is_overruled = len(claims) == len(inferred) and all(
            claims[axis] not in (0, inferred[axis]) for axis in axes
        )
        shape = list(inferred)
        for axis in axes:
            shape[axis] = self.unknown(is_positive=inferred[axis] not in (0, 1))
        for value in filter(None, node.outputs):
            value.is_disputed, value.may_be_misjudged = True, not is_overruled
            value.shape = tuple(shape)

    def _mark_positive_sizes(self, node: Node) -> None:
        """Most norms follow a Conv, and so need no guard against an empty input."""
        if not node.outputs or not node.output or is_static(node.output.shape or ()):
            return
        shape = list(node.output.shape or ())
        for axis, size in enumerate(shape):
            is_new = all(size not in (value.shape or ()) for value in node.inputs if value)
            if (
                isinstance(size, Size)
                and may_be_zero(size)
                and is_new
                and self._is_never_empty(node, axis)
            ):
                shape[axis] = self.unknown(is_positive=True)
        node.output.shape = tuple(shape)

    def _is_never_empty(self, node: Node, axis: int) -> bool:
        if node.op in ("Conv", "ConvTranspose"):
            return axis >= 2
        if node.op in ("Resize", "Upsample"):
            grows = (resize_scales(node, self._constants) or {}).get(axis, 0) >= 1
        elif node.op == "Pad":
            pads = listed(node.attributes, "pads", self._constants.get(node.input(1)))
            grows = pads is not None and min(pads, default=0) >= 0
        else:
            grows = node.op in ("Concat", "DepthToSpace")
        before = node.inputs[0].shape or () if grows else ()
        return axis < len(before) and not may_be_zero(before[axis])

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
            is_known = schema.since_version <= version <= onnx.defs.onnx_opset_version()
            if problem := _violation(node, schema, is_known and node.op not in _RUNTIME_ONLY):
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
        data_type = 0 if value.dtype is None else helper.np_dtype_to_tensor_dtype(value.dtype)
        return data_type, shape, None if data is None else data.tobytes(), container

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
                data_type, shape, content, container = described
                types[name] = helper.make_tensor_type_proto(data_type, shape)
                if container:
                    types[name].ParseFromString(container)
                if content is not None:
                    array = np.frombuffer(content, numpy_type(data_type)).reshape(shape)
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
                self._assign(output, self._broadcast(first.shape, target))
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
                value.dtype, value.container = results[0].dtype, _shapeless(results[0].container)
                shapes = [result.shape for result in results]
                if len({result.rank for result in results}) == 1 and shapes[0] is not None:
                    columns = zip(*shapes, strict=True)
                    self._assign(value, [c[0] if len(set(c)) == 1 else None for c in columns])

    def _leave_body(self, node: Node, body: Scope) -> None:
        """The outputs of a Loop or Scan get types and ranks. Sizes may change with each turn."""
        skipped, scanned = node.op == "Loop", node.attributes.get("num_scan_inputs", 0)
        initial = node.inputs[2 * skipped : len(node.inputs) - scanned]
        states = [body.values[info.name] for info in body.proto.input[2 * skipped :]]
        turns = zip(states[: len(initial)], body.outputs[skipped:], strict=False)
        if skipped and any(state.rank not in (None, after.rank) for state, after in turns):
            self._forget_ranks(body)
        rows = itertools.zip_longest(node.outputs, body.outputs[skipped:], initial)
        for index, (value, result, start) in enumerate(rows):
            if not value or not result:
                continue
            value.dtype, value.container = result.dtype, _shapeless(result.container)
            is_stacked = index >= len(initial)
            is_steady = is_stacked or (start and start.rank == result.rank)
            if result.rank is not None and is_steady and self._opsets.get("", 0) >= 9:
                self._assign(value, [None] * (result.rank + is_stacked))

    def _read(self, value: Value, type_: onnx.TypeProto, sizes: dict[str, Size]) -> None:
        if not type_.HasField("tensor_type"):
            value.container = _shapeless(type_, keep_rank=True)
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

    def _broadcast(
        self, left: Sequence[Any] | None, right: Sequence[Any] | None
    ) -> list[Any] | None:
        if left is None or right is None:
            return None
        pairs = itertools.zip_longest(reversed(left), reversed(right), fillvalue=1)
        return [self._larger(a, b) for a, b in pairs][::-1]

    def _larger(self, left: Dim | None, right: Dim | None) -> Dim | None:
        if left == 1 or left == right:
            return right
        if right == 1 or isinstance(left, int):
            return left
        if isinstance(right, int):
            return right
        if left is None or right is None:
            return None
        is_positive = not may_be_zero(left) and not may_be_zero(right)
        if are_named_alike(left, right):
            return renamed(left, lambda each: Symbol(each.name, next(self._numbers), is_positive))
        return self.unknown(is_positive=is_positive)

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


def _shapeless(container: onnx.TypeProto | None, keep_rank: bool = False) -> onnx.TypeProto | None:
    """The type of a sequence, a map or an optional without its elements' sizes. Otherwise None."""
    if container is None or container.WhichOneof("value") in (None, "tensor_type"):
        return None
    container = copy.deepcopy(container)
    element = element_type(container)
    if element.HasField("tensor_type"):
        for dim in element.tensor_type.shape.dim:
            dim.Clear()
        if not keep_rank:
            element.tensor_type.ClearField("shape")
    return container


def _violation(node: Node, schema: onnx.defs.OpSchema, is_known: bool) -> str | None:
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
    # Other stray attributes are harmless, and ONNX Runtime's quantizer writes some.
    moved_to_inputs = {formal.name for formal in schema.inputs} - schema.attributes.keys()
    for name in given if is_known else ():
        if name in moved_to_inputs:
            return f"it has no attribute {name} at this opset"
    for name, formal_attribute in schema.attributes.items():
        if name not in given and formal_attribute.required:
            return f"its attribute {name} is missing"
        wanted: Any = formal_attribute.type
        if name in given and given[name] != wanted.value:
            return f"its attribute {name} has the wrong type"
    return None
