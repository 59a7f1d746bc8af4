"""One rule per op: from the meanings of its inputs to the meaning of its output."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from normonnx.graph.arithmetic import listed
from normonnx.graph.nodes import Node
from normonnx.kinds import LP_FLOOR
from normonnx.recognize import layout as layouts
from normonnx.recognize import limits
from normonnx.recognize.algebra import (
    AtLeast,
    Chunks,
    Extreme,
    Mean,
    NoMeaning,
    Polynomial,
    X,
    is_mean_square,
)
from normonnx.recognize.layout import Layout, Piece, Pieces
from normonnx.recognize.trace import NO_RANK, OPERATIONS, Meaning, Rule, Trace
from normonnx.sizes import Dim, count, is_whole, ratio, resolve_reshape

Operation = Callable[[Polynomial, Polynomial], Polynomial]
#: The default of every norm op, as the float32 that a runtime takes it for.
_DEFAULT_EPSILON = 9.999999747378752e-06


def epsilon_of(node: Node) -> float:
    epsilon = node.attributes.get("epsilon", _DEFAULT_EPSILON)
    if not isinstance(epsilon, float) or not math.isfinite(epsilon):
        raise NoMeaning("its epsilon is not a finite number")
    return epsilon


def is_training(node: Node) -> bool:
    """Whether a BatchNormalization takes the batch's own statistics."""
    if "training_mode" in node.attributes:
        return bool(node.attributes["training_mode"])
    return any(node.outputs[1:])


def takes_statistics(node: Node) -> bool:
    if node.op == "BatchNormalization":
        return is_training(node)
    return node.op in REDUCTIONS or node.op in NORM_OPS or node.op in EXTREMES


def bounds(trace: Trace, node: Node) -> tuple[Meaning, float, float]:
    """The input and the limits of a Relu, Clip or Max."""
    if node.op == "Relu":
        return trace.first(node), 0, math.inf
    if node.op == "Max":
        traced = [value for value in node.inputs if value in trace.meanings]
        others = [value for value in node.inputs if value not in trace.meanings]
        low = trace.graph.constants.scalar(others[0]) if len(others) == len(traced) == 1 else None
        if low is None or len(others[0].shape) > len(trace.meanings[traced[0]].layout):
            raise NoMeaning("its lower limit is not one constant")
        return trace.meanings[traced[0]], low, math.inf
    ends = [
        trace.graph.constants.scalar(value) if value else node.attributes.get(name, default)
        for value, name, default in (
            (node.input(1), "min", -math.inf),
            (node.input(2), "max", math.inf),
        )
    ]
    if ends[0] is None or ends[1] is None:
        raise NoMeaning("its limits are not constant")
    return trace.first(node), ends[0], ends[1] if ends[1] < 3e38 else math.inf


def _combine(operation: Operation, left: Meaning, right: Meaning) -> Meaning:
    layout = layouts.broadcast(left.layout, right.layout)
    if layout is None:
        raise NoMeaning("a statistic is broadcast across other axes than it was taken over")
    return Meaning(operation(left.polynomial, right.polynomial), layout)


def _binary(operation: Operation) -> Rule:
    def rule(trace: Trace, node: Node) -> Meaning:
        traced = next(trace.meanings[value] for value in node.inputs if value in trace.meanings)
        others = [v for v in node.inputs if v not in trace.meanings and not v.is_constant]
        is_raw = traced.polynomial.atoms == trace.meanings[trace.root].polynomial.atoms
        # A residual stream would be followed for as long as it goes on.
        if others and is_raw and operation in (operator.add, operator.sub):
            raise NoMeaning("another tensor is added to its input")
        result, *rest = (trace.operand(value, traced.layout) for value in node.inputs)
        if node.op == "Div" and all(isinstance(a, Mean) for a in result.polynomial.atoms):
            # TensorFlow keeps one count for each statistic.
            counts = trace.graph.constants.get(node.inputs[1])
            if counts is not None and counts.size > 1 and counts.min() == counts.max():
                rest = [Meaning(Polynomial.of(counts.flat[0]), rest[0].layout)]
        for other in rest:
            result = _combine(operation, result, other)
        return result

    return rule


def elementwise(function: Callable[[Polynomial], Polynomial]) -> Rule:
    def rule(trace: Trace, node: Node) -> Meaning:
        polynomial, layout = trace.first(node)
        return Meaning(function(polynomial), layout)

    return rule


def _pow(trace: Trace, node: Node) -> Meaning:
    base = trace.first(node)
    exponent = trace.operand(node.inputs[1], base.layout)
    if (number := exponent.polynomial.number()) is None:
        raise NoMeaning("its exponent is not one constant")
    return _combine(lambda value, _: value**number, base, exponent)


def _limit(trace: Trace, node: Node) -> Meaning:
    """Relu, Clip, Max and Min: a lower limit on a deviation, or else a step to an extreme."""
    if node.op in ("Max", "Min") and len(node.inputs) == 2:
        traced = next(trace.meanings[value] for value in node.inputs if value in trace.meanings)
        left, right = (trace.operand(value, traced.layout) for value in node.inputs)
    else:
        left, low, high = bounds(trace, node)
        if high != math.inf or not math.isfinite(low):
            raise NoMeaning("it clips a value from above")
        right = Meaning(Polynomial.of(low), ())
    layout = _combine(lambda first, _: first, left, right).layout
    for value, limit in itertools.permutations((left.polynomial, right.polynomial)):
        if (limited := limits.limited(value, limit, is_upper=node.op == "Min")) is not None:
            return Meaning(limited, layout)
    operands = left.polynomial, right.polynomial
    if any(X in each.atoms for each in operands):
        raise NoMeaning("it clips something other than a statistic")
    is_positive = node.op != "Min" and any(map(limits.is_positive, operands))
    return Meaning(Polynomial.of(Extreme(layouts.flat(layout), is_positive)), layout)


def _chosen(trace: Trace, node: Node) -> Meaning:
    """A Where whose condition is constant, as in TensorFlow's division that gives no NaN."""
    condition = trace.graph.constants.get(node.inputs[0])
    if condition is None or condition.any() != condition.all():
        raise NoMeaning("it chooses between values with a Where")
    traced = next(trace.meanings[value] for value in node.inputs if value in trace.meanings)
    if_true, if_false = (trace.operand(value, traced.layout) for value in node.inputs[1:])
    chosen = _combine(lambda first, second: first if condition.all() else second, if_true, if_false)
    return _combine(
        lambda first, _: first,
        chosen,
        Meaning(chosen.polynomial, trace.align(condition.shape, chosen.layout)),
    )


def _padded(trace: Trace, node: Node) -> Meaning:
    """Zeros at the end of the last axis, so that a pool can sum it in chunks."""
    polynomial, layout = trace.first(node)
    constants = trace.graph.constants
    *others, zeros = listed(node.attributes, "pads", constants.get(node.input(1))) or [-1]
    is_plain = node.attributes.keys() <= {"pads", "mode"} and not any(node.inputs[2:])
    if (
        any(others)
        or zeros < 0
        or not is_plain
        or node.attributes.get("mode", b"constant") != b"constant"
    ):
        raise NoMeaning("it pads its input")
    return Meaning(Polynomial.of(Chunks(_total_of(polynomial), zeros)), layout)


def _pooled(trace: Trace, node: Node) -> Meaning:
    polynomial, layout = trace.first(node)
    window, chunks = node.attributes["kernel_shape"], _chunks_of(polynomial)
    usual = {
        "strides": window,
        "pads": [0, 0],
        "dilations": [1],
        "auto_pad": b"NOTSET",
        "ceil_mode": 0,
    }
    is_plain = "strides" in node.attributes and len(window) == 1
    is_plain &= all(node.attributes.get(name, each) == each for name, each in usual.items())
    # A last window that is not whole is dropped, so it must hold only zeros.
    if not is_plain or chunks is None or chunks.zeros < window[0] - 1:
        raise NoMeaning("it takes its statistics over a window, and not over whole axes")
    return Meaning(Polynomial.of(Chunks(chunks.of * (1 / window[0]), 0)), layout)


def _chunks_of(polynomial: Polynomial) -> Chunks | None:
    chunks = [atom for atom in polynomial.atoms if isinstance(atom, Chunks)]
    if not chunks:
        return None
    factor = polynomial.multiple_of(Polynomial.of(chunks[0]))
    if factor is None or len(polynomial.terms) > 1:
        raise NoMeaning("it computes with partial sums")
    return Chunks(chunks[0].of * factor, chunks[0].zeros)


def _total_of(polynomial: Polynomial) -> Polynomial:
    """A polynomial with the same sum along the last axis."""
    chunks = _chunks_of(polynomial)
    return polynomial if chunks is None else chunks.of


def _pieces(meaning: Meaning, axes: Sequence[int]) -> Pieces:
    return layouts.union(*(meaning.layout[axis] for axis in axes))


def _reduction(function: Callable[[Polynomial, Pieces], Polynomial] | None) -> Rule:
    """Without a function, the result is an extreme."""

    def rule(trace: Trace, node: Node) -> Meaning:
        meaning = trace.first(node)
        rank, given = len(meaning.layout), trace.graph.constants.get(node.input(1))
        if node.input(1) and given is None:
            raise NoMeaning("its axes are not constant")
        if node.op == "GlobalAveragePool":
            named = list(range(2, rank))
        else:
            everything = [] if node.attributes.get("noop_with_empty_axes") else list(range(rank))
            named = listed(node.attributes, "axes", given) or everything
        axes, keeps = trace.axes(named, meaning), node.attributes.get("keepdims", 1)
        if not axes or not (keeps or trace.knows_rank):
            raise NoMeaning("it reduces no axis" if not axes else NO_RANK)
        layout = tuple(
            () if axis in axes else pieces
            for axis, pieces in enumerate(meaning.layout)
            if keeps or axis not in axes
        )
        polynomial = meaning.polynomial
        if node.op == "ReduceSum" and axes == [rank - 1]:
            polynomial = _total_of(polynomial)
        if function is None:
            return Meaning(Polynomial.of(Extreme(layouts.flat(layout))), layout)
        return Meaning(function(polynomial, _pieces(meaning, axes)), layout)

    return rule


def _sum(value: Polynomial, over: Pieces) -> Polynomial:
    return value.mean(over) * layouts.size_of(over)


def _view(trace: Trace, node: Node) -> Meaning:
    meaning = trace.first(node)
    if not trace.knows_rank:
        raise NoMeaning(NO_RANK)
    layout = _rearranged(trace, node, meaning.layout)
    if layout is None or _chunks_of(meaning.polynomial):
        raise NoMeaning("a Reshape in it cuts across axes, or its sizes are not known")
    return Meaning(meaning.polynomial, layout)


def _rearranged(trace: Trace, node: Node, layout: Layout) -> Layout | None:
    shape, attributes = layouts.sizes(layout), node.attributes
    if node.op == "Transpose":
        order = attributes.get("perm", range(len(layout))[::-1])
        is_valid = sorted(order) == list(range(len(layout)))
        return tuple(layout[axis] for axis in order) if is_valid else None
    if node.op == "Flatten":
        axis = attributes.get("axis", 1)
        return layouts.reshaped(layout, (count(shape[:axis]), count(shape[axis:])))
    if node.op in ("Squeeze", "Unsqueeze"):
        axes = listed(attributes, "axes", trace.graph.constants.get(node.input(1)))
        return _with_unit_axes(layout, axes, node.op == "Unsqueeze") if axes else None
    target = trace.graph.constants.sizes(node.input(1))
    if target is None or target.ndim != 1 or None in target.tolist():
        return None
    if node.op == "Expand":
        layout = _repeated(layout, target.tolist())
        return layouts.broadcast(layout, trace.align(tuple(target), layout))
    dims = resolve_reshape(shape, target.tolist(), attributes.get("allowzero", 0))
    # One size that is fixed here but not in the input can only be what the others leave over.
    if None not in dims and 0 not in dims and count(dims) != count(shape):
        for axis, dim in enumerate(dims):
            whole = ratio(dim * count(shape), count(dims))
            if isinstance(dim, int) and is_whole(whole) and whole in shape and whole != dim:
                trace.implied[whole], dims[axis] = dim, whole
                break
    return layouts.reshaped(layout, dims)


def _repeated(layout: Layout, target: list[Dim]) -> Layout:
    """A statistic of groups, (..., groups, 1), may be repeated for each channel of its group."""
    if len(layout) > 1 and layout[-2] and not layout[-1] and target[-1:] != [1]:
        groups = layout[-2][-1]
        within = Piece(groups.axis, 1, groups.stride)
        if target[-1:] == [within.size] and not layouts.overlap([within], layouts.flat(layout)):
            return (*layout[:-1], (within,))
    return layout


def _with_unit_axes(layout: Layout, axes: list[int], insert: bool) -> Layout | None:
    rank = len(layout) + len(axes) * insert
    chosen = {axis % rank for axis in axes if -rank <= axis < rank}
    if len(chosen) != len(axes) or (not insert and any(layout[axis] for axis in chosen)):
        return None
    rest = iter(layout)
    if insert:
        return tuple(() if axis in chosen else next(rest) for axis in range(rank))
    return tuple(pieces for axis, pieces in enumerate(layout) if axis not in chosen)


def _standardized(meaning: Meaning, over: Pieces, epsilon: float, centre: bool = True) -> Meaning:
    value = meaning.polynomial - meaning.polynomial.mean(over) if centre else meaning.polynomial
    return Meaning(value * ((value**2).mean(over) + epsilon) ** -0.5, meaning.layout)


def _affine(trace: Trace, node: Node, meaning: Meaning, beside: Layout, trailing: int) -> Meaning:
    """Apply the scale and bias of a norm op, which are laid out against `beside`."""
    for index, operation, neutral in ((1, operator.mul, 1), (2, operator.add, 0)):
        value = node.input(index)
        constant = trace.graph.constants.get(value)
        is_neutral = value is None or trace.graph.constants.fill(value) == neutral
        if value and not is_neutral and (constant is None or (constant != neutral).any()):
            parameter = trace.operand(value, beside, trailing)
            if layouts.broadcast(beside, parameter.layout) != beside:
                raise NoMeaning("its scale or bias is larger than its input")
            meaning = Meaning(operation(meaning.polynomial, parameter.polynomial), meaning.layout)
    return meaning


def _trailing_axes_norm(trace: Trace, node: Node) -> Meaning:
    if node.uses_extra_outputs():
        raise NoMeaning("its outputs of statistics are read")
    meaning = trace.first(node)
    (first,) = trace.axes([node.attributes.get("axis", -1)], meaning)
    over = _pieces(meaning, range(first, len(meaning.layout)))
    unit = _standardized(meaning, over, epsilon_of(node), node.op == "LayerNormalization")
    return _affine(trace, node, unit, meaning.layout, 0)


def _with_channels(trace: Trace, node: Node) -> tuple[Meaning, int]:
    """The input, and the number of its spatial axes."""
    meaning = trace.first(node)
    trace.axes([1], meaning)
    if node.uses_extra_outputs():
        raise NoMeaning("it is in training mode, and its running statistics are read")
    if any(value.rank != 1 for value in node.inputs[1:3]):
        raise NoMeaning("its scale or bias is not a vector")
    return meaning, len(meaning.layout) - 2


def _instance_norm(trace: Trace, node: Node) -> Meaning:
    meaning, spatial = _with_channels(trace, node)
    unit = _standardized(meaning, layouts.union(*meaning.layout[2:]), epsilon_of(node))
    return _affine(trace, node, unit, meaning.layout, spatial)


def _batch_norm(trace: Trace, node: Node) -> Meaning:
    meaning, spatial = _with_channels(trace, node)
    if is_training(node):
        over = layouts.union(meaning.layout[0], *meaning.layout[2:])
        unit = _standardized(meaning, over, epsilon_of(node))
    else:
        mean, var = (trace.operand(value, meaning.layout, spatial) for value in node.inputs[3:])
        inverse = Meaning((var.polynomial + epsilon_of(node)) ** -0.5, var.layout)
        unit = _combine(operator.mul, _combine(operator.sub, meaning, mean), inverse)
    return _affine(trace, node, unit, meaning.layout, spatial)


def _group_norm(trace: Trace, node: Node) -> Meaning:
    meaning, spatial = _with_channels(trace, node)
    samples, channels, *positions = meaning.layout
    groups: Any = node.attributes["num_groups"]
    split = groups > 0 and layouts.reshaped(
        (channels,), (groups, ratio(layouts.size_of(channels), groups))
    )
    if not split:
        raise NoMeaning("its groups do not divide the channels")
    unit = _standardized(meaning, layouts.union(split[1], *positions), epsilon_of(node))
    # Before opset 21 there is one scale and one bias per group.
    beside = meaning.layout if trace.graph.opset >= 21 else (samples, split[0], *positions)
    return _affine(trace, node, unit, beside, spatial)


def _mean_variance_norm(trace: Trace, node: Node) -> Meaning:
    meaning = trace.first(node)
    named = node.attributes.get("axes", [0, 2, 3]) or range(len(meaning.layout))
    if node.attributes.keys() - {"axes", "epsilon"}:
        raise NoMeaning("it has the attributes of the op that came before the standard one")
    over = _pieces(meaning, trace.axes(named, meaning))
    centred = meaning.polynomial - meaning.polynomial.mean(over)
    deviation = (centred**2).mean(over) ** 0.5 + node.attributes.get("epsilon", 1e-9)
    return Meaning(centred * deviation**-1, meaning.layout)


def _lp_norm(trace: Trace, node: Node) -> Meaning:
    meaning = trace.first(node)
    if node.attributes.get("p", 2) != 2:
        raise NoMeaning("it is an L1 norm, for which there is no kernel")
    over = _pieces(meaning, trace.axes([node.attributes.get("axis", -1)], meaning))
    squares = AtLeast(_sum(meaning.polynomial**2, over), LP_FLOOR**2)
    return Meaning(meaning.polynomial * Polynomial.of(squares) ** -0.5, meaning.layout)


ARITHMETIC: dict[str, Rule] = {
    **{op: _binary(OPERATIONS[op]) for op in ("Add", "Sum", "Sub", "Mul", "Div")},
    "Pow": _pow,
    "Neg": elementwise(OPERATIONS["Neg"]),
    "Identity": elementwise(lambda value: value),
}

CASTS = dict.fromkeys(("Cast", "CastLike"), ARITHMETIC["Identity"])
VIEWS = dict.fromkeys(("Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze"), _view)

SUMS: dict[str, Rule] = {
    "ReduceSum": _reduction(_sum),
    "ReduceSumSquare": _reduction(lambda value, over: _sum(value**2, over)),
    "ReduceL2": _reduction(lambda value, over: _sum(value**2, over) ** 0.5),
}
REDUCTIONS = SUMS | dict.fromkeys(("ReduceMean", "GlobalAveragePool"), _reduction(Polynomial.mean))

EXTREMES = dict.fromkeys(("ReduceMax", "ReduceMin"), _reduction(None))

NORM_OPS: dict[str, Rule] = {
    "BatchNormalization": _batch_norm,
    "GroupNormalization": _group_norm,
    "InstanceNormalization": _instance_norm,
    "LayerNormalization": _trailing_axes_norm,
    "RMSNormalization": _trailing_axes_norm,
    "SimplifiedLayerNormalization": _trailing_axes_norm,
    "MeanVarianceNormalization": _mean_variance_norm,
    "LpNormalization": _lp_norm,
}

NORM_RULES: dict[str, Rule] = {
    **ARITHMETIC,
    **CASTS,
    **VIEWS,
    **REDUCTIONS,
    **NORM_OPS,
    **EXTREMES,
    **dict.fromkeys(("Relu", "Clip", "Max", "Min"), _limit),
    "Where": _chosen,
    "Pad": _padded,
    "AveragePool": _pooled,
    "Expand": _view,
    "Sqrt": elementwise(OPERATIONS["Sqrt"]),
    "Reciprocal": elementwise(OPERATIONS["Reciprocal"]),
    "Abs": elementwise(lambda value: value if is_mean_square(value) else (value**2) ** 0.5),
}
