"""Folding BatchNorm and other constant affine maps into the linear layer before or after them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx

from normonnx.emit.builder import Builder
from normonnx.graph.arithmetic import MOVES
from normonnx.graph.graph import Graph
from normonnx.graph.nodes import Node, Value, in_order
from normonnx.passes.linear import Linear, folded, read_linear, why_fixed
from normonnx.passes.plan import Action
from normonnx.passes.probe_sizes import Probe
from normonnx.passes.rewriter import Rewriter, sources
from normonnx.passes.views import (
    flattened,
    flattening,
    has_constant_settings,
    moved_axis,
    passes_on,
)
from normonnx.progress import track
from normonnx.reasons import Cause, Reason, Refusal
from normonnx.recognize.affine import STORED_OPS, Affine, chains_before, read_step
from normonnx.sizes import Shape, count, is_static
from normonnx.tensors import HALF_TYPES

#: The most elements of a shared weight that is copied for the sake of a fold.
LARGEST_COPY = 2**22
#: The largest mean that is moved behind a multiplication, in deviations. The second holds in half
#: precision, and where no variance says what a deviation is.
LARGEST_OFFSET, LARGEST_SMALL_OFFSET = 64, 4
CANCELLATION = Reason(
    Cause.PRECISION, "it may cancel a large mean, and folding that would lose precision"
)


@dataclass(frozen=True)
class _Fold:
    layer: Linear
    chain: Affine
    is_before: bool
    #: The nodes between and among them that move the channel axis at most.
    views: Sequence[Node] = ()

    @property
    def x(self) -> Value:
        return self.chain.x if self.is_before else self.layer.x

    @property
    def nodes(self) -> list[Node]:
        return in_order([self.layer.node, *self.views, *self.chain.nodes])


def fold_all(rewriter: Rewriter) -> None:
    _fold_backward(rewriter)
    if _fold_forward(rewriter):
        _fold_backward(rewriter)  # A MatMul may now have two biases.


def _fold_backward(rewriter: Rewriter) -> None:
    for layer in _layers(rewriter, "Folding"):
        fold = _longest_after(rewriter, layer)
        if fold and not _is_own_bias(layer, fold.chain):
            _attempt(rewriter, fold)


def _fold_forward(rewriter: Rewriter) -> bool:
    has_folded = False
    for layer in _layers(rewriter, "Folding forward"):
        chain, views = None, flattening(layer, rewriter.protected)
        x = views[0].inputs[0] if views else layer.x
        for found in chains_before(rewriter.graph, x, x.rank or layer.rank, rewriter.protected):
            longer = flattened(found, layer) if views else found
            if not longer.fits(layer.input_axis, layer.inputs) or _may_broadcast(longer):
                break
            if longer.shift.any() and layer.reads_padding:
                text = f"the {layer.node.op} after it reads padding"
                rewriter.refuse(longer.nodes[:1], Reason(Cause.NO_LAYER, text))
                break
            if cancels(rewriter, longer):
                rewriter.refuse(longer.nodes[:1], CANCELLATION)
                break
            # A MatMul with no bias would need an Add for the shift, so one node gains nothing.
            needs_add = layer.node.op == "MatMul" and longer.shift.any()
            if not needs_add or longer.has_norm_op or len(longer.nodes) > 1:
                chain = longer
        if chain:
            has_folded |= _attempt(rewriter, _Fold(layer, chain, True, views))
    return has_folded


def cancels(rewriter: Rewriter, chain: Affine) -> bool:
    """Whether the chain may keep digits that one multiplication and one addition would lose."""
    first = chain.nodes[0]
    if chain.x.dtype in HALF_TYPES:
        return chain.offset > LARGEST_SMALL_OFFSET
    if not _is_exact(rewriter.graph, first):
        return chain.offset > LARGEST_OFFSET
    for match in (each.match for each in rewriter.norms_in([first]) if each.match):
        mean, var = map(match.norm.parameters.get, ("mean", "var"))
        if match.has_true_statistics and isinstance(var, np.ndarray):
            offset = np.abs(mean / np.sqrt(var + match.norm.epsilon)).max()
            return max(offset, np.abs(chain.shift).max()) > LARGEST_OFFSET
    # The user's own data is exact, and may lie as close to its mean as it likes.
    if _is_given(chain.x) and chain.shift.any():
        return True
    return chain.offset > LARGEST_SMALL_OFFSET


def _is_given(value: Value) -> bool:
    """Whether this is an input of the model, at most rearranged or cast."""
    while value.producer and value.producer.op in (*MOVES, "Cast", "Split", "Pad", "Dropout"):
        value = value.producer.inputs[0]
    return value.producer is None


def _is_exact(graph: Graph, node: Node) -> bool:
    """Whether the node can keep every digit of an input that lies close to its mean."""
    if node.op not in ("Mul", "Div"):
        return True
    step = read_step(graph, node)
    return step is None or bool((np.abs(np.frexp(step.scale)[0]) == 0.5).all())


def _layers(rewriter: Rewriter, task: str) -> Iterator[Linear]:
    for node in track(list(rewriter.graph.nodes()), task):
        if node.is_alive and (layer := read_linear(node)):
            yield layer


def _longest_after(rewriter: Rewriter, layer: Linear) -> _Fold | None:
    """Follow the layer's channels through affine steps and views."""
    value, rank, axis = layer.node.output, layer.rank, layer.output_axis
    fold: _Fold | None = None
    views: list[Node] = []
    is_measured = False
    while (node := value.sole_reader()) and node not in rewriter.protected:
        # A node that reads only the shape gets it from the new output, so that must be the same.
        is_measured = is_measured or len(value.readers) > 1
        if is_measured and (views or value.shape is None):
            break
        if step := read_step(rewriter.graph, node, rank):
            if not step.fits(axis, layer.outputs):
                text = f"its channels are not those of the {layer.node.op} before it"
                rewriter.refuse([node], Reason(Cause.NO_LAYER, text))
                break
            chain = replace(fold.chain, axis=None).then(step) if fold else step
            assert chain
            is_per_channel = chain.size > 1 or step.axis is not None
            fold = _Fold(layer, replace(chain, axis=axis if is_per_channel else None), False, views)
        elif (moved := moved_axis(node, axis)) and has_constant_settings(node):
            views, rank, axis = [*views, node], node.output.rank, moved
        else:
            break
        value = node.output
    return fold


def _may_broadcast(chain: Affine) -> bool:
    """Whether the first node could make its input larger."""
    first = chain.nodes[0]
    if first.op in STORED_OPS:
        return False
    if chain.x.shape is None:
        return any(value.rank for value in first.inputs)
    return chain.x.shape != first.output.shape


def _is_own_bias(layer: Linear, chain: Affine) -> bool:
    is_one_add = len(chain.nodes) == 1 and chain.nodes[0].op in ("Add", "Sub")
    return layer.node.op == "MatMul" and is_one_add


def _attempt(rewriter: Rewriter, fold: _Fold) -> bool:
    try:
        _apply(rewriter, fold)
    except Refusal as refusal:
        rewriter.refuse(fold.chain.nodes, refusal.reason)
        return False
    side = "after" if fold.is_before else "before"
    rewriter.record(fold.chain.nodes, Action.FOLDED, f"into the {fold.layer.node.op} {side} it")
    return True


def _apply(rewriter: Rewriter, fold: _Fold) -> None:
    layer, chain = fold.layer, fold.chain
    if reason := why_fixed(layer, fold.x):
        raise Refusal(*reason)
    if layer.node in rewriter.repeated:
        text = "another layer computes the same, and ONNX Runtime runs them once"
        raise Refusal(Cause.SHARED, text)
    if (chain.scale != 1).any():
        _reserve_copy(rewriter, layer, chain)
    with np.errstate(all="ignore"):
        weight, bias = folded(rewriter.graph.constants, layer, chain, fold.is_before)
    b, node = rewriter.builder(layer.node.label), _copy(layer.node)
    x = _viewed(rewriter, b, chain.x.name, fold.views) if fold.is_before else layer.x.name
    b.nodes.append(node)
    node.input[layer.node.inputs.index(layer.x)] = x
    if weight is not None:
        node.input[layer.node.inputs.index(layer.weight)] = b.constant(
            weight, weight.dtype, "weight"
        )
    result = node.output[0] = b.name("output")
    if bias is not None and node.op_type == "MatMul":
        bias = bias.reshape(-1, *(1,) * (-1 - layer.output_axis))
        result = b.op("Add", result, b.constant(bias, bias.dtype, "bias"))
    elif bias is not None:
        node.input[2:] = [b.constant(bias, bias.dtype, "bias")]
        for attribute in node.attribute:
            if attribute.name == "beta":
                attribute.f = 1.0
    if not fold.is_before:
        result = _viewed(rewriter, b, result, fold.views)
    b.rename(result, fold.nodes[-1].output.name)
    rewriter.replace(fold.nodes[-1:], b, _probe(fold), at=layer.node)


def _viewed(rewriter: Rewriter, b: Builder, name: str, views: Sequence[Node]) -> str:
    for view in views:
        if not passes_on(view):
            operands = [b.ints(rewriter.graph.constants.get(each)) for each in view.inputs[1:]]
            b.nodes.append(node := _copy(view))
            node.input[:] = name, *operands
            name = node.output[0] = b.name("view")
    return name


def _probe(fold: _Fold) -> Probe:
    if all(map(passes_on, fold.views)):
        return Probe(fold.nodes, {fold.x: _small_input(fold.layer)})
    shape = fold.x.shape or ()
    free_axes = set(range(len(shape))) - {len(shape) + fold.layer.input_axis}
    return Probe(fold.nodes, {fold.x: shape}, {0} if fold.is_before else free_axes)


def _reserve_copy(rewriter: Rewriter, layer: Linear, chain: Affine) -> None:
    weight = layer.weight
    own = sources(weight, [layer.node])
    shared = sum(count(each.shape) for each in sources(weight) if each not in own)
    if shared > (LARGEST_COPY if chain.axis is not None else LARGEST_COPY >> 6):
        raise Refusal(
            Cause.SHARED, "other nodes read the layer's weight, and a copy would be large"
        )
    rewriter.reserve_room(weight, layer.node)


def _small_input(layer: Linear) -> Shape:
    """The smallest shape that shows all that the layer does, borders included."""
    node, attributes = layer.node, layer.node.attributes
    if node.op == "Gemm":
        rows = max(layer.bias.dims[0], 2) if layer.bias and layer.bias.rank == 2 else 2
        return (layer.inputs, rows) if layer.input_axis == -2 else (rows, layer.inputs)
    if node.op == "MatMul":
        shape = [2] * (layer.rank or 2)
        shape[layer.input_axis] = layer.inputs
        return tuple(shape)
    kernel = layer.weight.dims[2:]
    dilations, strides = (attributes.get(n) or [1] * len(kernel) for n in ("dilations", "strides"))
    if "output_shape" in attributes:
        pairs = zip(attributes["output_shape"][-len(kernel) :], strides, strict=False)
        fitting = (1, layer.inputs, *(-(-size // max(stride, 1)) for size, stride in pairs))
        return layer.x.shape if is_static(layer.x.shape) else fitting  # type: ignore[return-value]
    # The padding of a ConvTranspose is cut from its output.
    least = 2 + 2 * max(attributes.get("pads") or [0]) * (node.op == "ConvTranspose")
    return 1, layer.inputs, *((k - 1) * d + least for k, d in zip(kernel, dilations, strict=False))


def _copy(node: Node) -> onnx.NodeProto:
    proto = onnx.NodeProto()
    proto.CopyFrom(node.proto)
    return proto
