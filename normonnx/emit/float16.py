"""The `float16-safe` form: arithmetic that stays in range when every node computes in float16.

A square overflows from 256 on. But a norm does not change when its input and its ε, taken in the
input's units, are divided by one positive number. So the input is first scaled to a known size.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from normonnx.choices import Kind, Place
from normonnx.emit.builder import Builder
from normonnx.emit.parts import Frame, framed, wide
from normonnx.emit.stages import Stages
from normonnx.kinds import Over
from normonnx.norm import Norm
from normonnx.sizes import Dim, count, ratio, symbol
from normonnx.tensors import FLOAT16, Operand, Tensor, calculate, shape_of

#: The smallest float16 that is not subnormal. Much hardware takes smaller ones for 0.
_SMALLEST = 2.0**-14
#: The largest size of a scaled input. Centring may double it, and a stage of squares still fits.
_PEAK = 8.0


def why_not_safe(x: Tensor, opset: int, takes_last_axes: bool = False) -> str | None:
    if opset < 8:
        return "its safe form needs opset 8"
    if x.shape is None and not (opset >= 11 and takes_last_axes):
        return "the rank of its input is not known"
    return None


def emit_float16_safe(b: Builder, norm: Norm, x: Tensor) -> list[str]:
    norm = norm.biased(x.shape)
    # bfloat16 has too few digits for the form, and ONNX Runtime has no arithmetic in it.
    dtype = x.dtype if x.dtype == FLOAT16 else wide(x.dtype)
    return framed(b, norm, x, dtype, _arithmetic, norm.record.over is not Over.GROUPS)


@dataclass(frozen=True)
class _Scaled:
    """(x - pivot) / scales, with the means to reduce it and with ε in the same units."""

    x: str
    stages: Stages
    pivot: str | None
    scales: list[str]
    epsilon: str | None


def _arithmetic(frame: Frame) -> str:
    norm, x = frame.norm, frame.x
    if not norm.takes_statistics:
        return frame.affine(_stored(frame))
    if x.shape is None:
        return _as_rows(frame)
    if norm.kind in _SPECIAL:
        return _SPECIAL[norm.kind](frame)
    if norm.record.over is not Over.GROUPS:
        return frame.affine(_unit(frame, x, norm.axes))
    samples, channels, *positions = shape_of(x)
    merged = [ratio(channels, norm.groups), *positions]
    shape = samples, norm.groups, count(merged)
    return frame.affine(
        frame.grouped(lambda view: _unit(frame, Tensor(view, x.dtype, shape), [2], merged))
    )


def _as_rows(frame: Frame) -> str:
    """Stages need a rank, so the trailing axes become the rows of a matrix."""
    b, norm, x = frame.b, frame.norm, frame.x
    rows = b.op("Flatten", x.name, axis=norm.axes[0])
    y = _unit(frame, Tensor(rows, x.dtype, (symbol("N"), symbol("S"))), [1])
    shapes = [operand.shape for operand in norm.parameters.values()]
    if len(norm.axes) == 1 and all(shape is not None and len(shape) <= 1 for shape in shapes):
        return frame.shaped_like_input(frame.affine(y))
    return frame.affine(frame.shaped_like_input(y))


def _unit(frame: Frame, x: Tensor, axes: Sequence[int], merged: Sequence[Dim] = ()) -> str:
    b, norm, record = frame.b, frame.norm, frame.norm.record
    peak = _peak_for_sum(x, axes) if record.sums else _PEAK
    scaled = _scale(frame, x, axes, record.is_centred, _epsilon_in_units(norm), peak, merged)
    y = scaled.x
    if record.is_centred:
        y = b.op("Sub", y, scaled.stages.reduce("ReduceMean", y))
    # With Pow, ONNX Runtime would take this for a plain norm, and fuse it with a default ε.
    squares = scaled.stages.reduce("ReduceSum" if record.sums else "ReduceMean", b.op("Mul", y, y))
    if norm.correction:
        squares = b.op("Mul", squares, scaled.stages.bessel_factor())
    if scaled.epsilon is None:
        return b.op("Div", y, b.op("Sqrt", squares))
    if norm.epsilon_place is Place.INSIDE:
        squares = b.op("Add", squares, b.op("Mul", scaled.epsilon, scaled.epsilon))
        return b.op("Div", y, b.op("Sqrt", squares))
    combine = "Max" if norm.epsilon_place is Place.FLOOR else "Add"
    return b.op("Div", y, b.op(combine, b.op("Sqrt", squares), scaled.epsilon))


def _scale(
    frame: Frame,
    x: Tensor,
    axes: Sequence[int],
    is_centred: bool,
    epsilon: float = 0.0,
    peak: float = _PEAK,
    merged: Sequence[Dim] = (),
) -> _Scaled:
    b, y, pivot = frame.b, x.name, None
    if is_centred:
        # The point of the range that is nearest to 0. Taking it off cannot overflow, keeps the
        # digits of data with a large mean, and leaves exactly 0 of constant input.
        high, low = (b.reduce(op, y, list(axes)) for op in ("ReduceMax", "ReduceMin"))
        pivot = b.op("Min", b.op("Max", low, frame.constant(0)), high)
        y, reach = (
            b.op("Sub", y, pivot),
            b.op("Max", b.op("Sub", high, pivot), b.op("Sub", pivot, low)),
        )
    else:
        reach = b.reduce("ReduceMax", b.op("Abs", y), list(axes))
    stages = Stages(b, x.dtype, shape_of(x), axes, merged)

    floors = _floors(epsilon, 2 if frame.norm.epsilon_place is Place.INSIDE else 1)
    if peak < 1:
        floors.append(1.0)  # One scale that is larger than the input could overflow.
    scales: list[str] = []
    shares = []
    for index, floor in enumerate(floors):
        if scales:
            reach = b.op("Div", reach, scales[-1])
        wanted = b.op("Mul", reach, frame.constant(1 / peak)) if index == len(floors) - 1 else reach
        scales.append(b.op("Max", wanted, frame.constant(floor)))
        y = b.op("Div", y, scales[-1])
        if epsilon:
            share = b.op("Div", frame.constant(floor), scales[-1])
            # Without the Abs, tract multiplies the floors together first, and gets 0.
            shares.append(b.op("Abs", share) if len(floors) > 1 else share)
    if not epsilon:
        return _Scaled(y, stages, pivot, scales, None)
    rest = frame.constant(epsilon / math.prod(floors))
    return _Scaled(y, stages, pivot, scales, _combined(b, "Mul", [rest, *shares]))


def _floors(epsilon: float, power: int) -> list[float]:
    """The least that each scaling divides by, such that ε to the power then fits float16.

    One scaling reaches an ε of 1e-12 under the root. A floor of 1e-12 on the root takes two.
    """
    if epsilon > _PEAK * _SMALLEST:
        return [2.0 ** math.floor(math.log2(epsilon / _PEAK))]
    floors = [_SMALLEST]
    while 0 < (epsilon / math.prod(floors)) ** power < _SMALLEST:
        floors.append(_SMALLEST)
    return floors


def _epsilon_in_units(norm: Norm) -> float:
    return math.sqrt(norm.epsilon) if norm.epsilon_place is Place.INSIDE else norm.epsilon


def _peak_for_sum(x: Tensor, axes: Sequence[int]) -> float:
    """A power of two whose square, once for each term, stays in range."""
    terms = count(shape_of(x)[axis] for axis in axes)
    terms = max(terms, 1) if isinstance(terms, int) else 2**19
    return min(_PEAK, 2.0 ** math.floor(math.log2(2**15 / terms) / 2))


def _stored(frame: Frame) -> str:
    """The variance and ε may each be out of range where the deviation is not."""
    norm = frame.norm
    centred = frame.b.op("Sub", frame.x.name, frame.broadcast("mean"))
    if "var" not in norm.parameters:
        return centred
    deviation = calculate("Sqrt", calculate("Add", norm.parameters["var"], np.array(norm.epsilon)))
    return frame.b.op("Div", centred, _per_channel(frame, deviation))


def _per_channel(frame: Frame, operand: Operand) -> str:
    return replace(frame, norm=frame.norm.with_parameters(deviation=operand)).broadcast("deviation")


def _batch_instance(frame: Frame) -> str:
    b, gate = frame.b, frame.broadcast("gate")
    instance = b.op(
        "Mul", _unit(frame, frame.x, frame.norm.axes), b.op("Sub", frame.constant(1), gate)
    )
    return frame.affine(b.op("Add", b.op("Mul", _stored(frame), gate), instance))


def _global_response(frame: Frame) -> str:
    """Only ratios of lengths matter, so all the channels of a sample share one scale."""
    b, norm, x, channel = frame.b, frame.norm, frame.x, frame.channel_axis
    peak = _peak_for_sum(x, norm.axes)
    scaled = _scale(frame, x, range(1, frame.rank), False, norm.epsilon, peak)
    shape = shape_of(x)
    positions = Stages(b, x.dtype, shape, norm.axes)
    length = b.op("Sqrt", positions.reduce("ReduceSum", b.op("Mul", scaled.x, scaled.x)))
    per_channel = [1 if axis in norm.axes else size for axis, size in enumerate(shape)]
    mean = Stages(b, x.dtype, per_channel, [channel]).reduce("ReduceMean", length)
    share = b.op("Div", length, b.op("Add", mean, scaled.epsilon) if scaled.epsilon else mean)
    return b.op("Add", frame.affine(b.op("Mul", x.name, share)), x.name)


def _switchable(frame: Frame) -> str:
    """Works with deviations, which fit float16 wherever the input does, and not with variances."""
    b, norm, x = frame.b, frame.norm, frame.x
    per_instance = replace(x, shape=(*shape_of(x)[:2], *(1,) * (frame.rank - 2)))
    # Each term goes with the number of its weight: 0 for instance, 1 for layer, 2 for batch.
    means = [(2, frame.broadcast("mean"))]
    deviations = [(2, _per_channel(frame, calculate("Sqrt", norm.parameters["var"])))]
    instance_mean = x.name
    if frame.rank > 2:
        instance_mean, deviation = _moments(frame, x, norm.axes, True, norm.correction)
        _, within = _moments(frame, replace(per_instance, name=deviation), [1], False)
        means.append((0, instance_mean))
        deviations += [(0, deviation), (1, within)]
    layer_mean, between = _moments(frame, replace(per_instance, name=instance_mean), [1], True)
    means.append((1, layer_mean))
    deviations.append((1, between))

    terms = [b.op("Mul", each, _weight(frame, "var", index, 0.5)) for index, each in deviations]
    floor = frame.constant(max(math.sqrt(norm.epsilon), _SMALLEST))
    largest = _combined(b, "Max", [*reversed(terms), floor])
    shares = [b.op("Div", t, largest) for t in (*terms, frame.constant(math.sqrt(norm.epsilon)))]
    total = _combined(b, "Add", [b.op("Mul", share, share) for share in shares])
    mixed = [b.op("Mul", each, _weight(frame, "mean", index, 1)) for index, each in reversed(means)]
    centred = b.op("Sub", x.name, _combined(b, "Add", mixed))
    return frame.affine(b.op("Div", b.op("Div", centred, largest), b.op("Sqrt", total)))


def _moments(
    frame: Frame, x: Tensor, axes: Sequence[int], is_centred: bool, correction: int = 0
) -> tuple[str, str]:
    """The mean, if centred, and the deviation, in the units of x."""
    b, scaled = frame.b, _scale(frame, x, axes, is_centred)
    y, mean, (scale,) = scaled.x, "", scaled.scales
    if scaled.pivot:
        offset = scaled.stages.reduce("ReduceMean", y)
        y, mean = b.op("Sub", y, offset), b.op("Add", b.op("Mul", offset, scale), scaled.pivot)
    variance = scaled.stages.reduce("ReduceMean", b.op("Mul", y, y))
    if correction:
        variance = b.op("Mul", variance, scaled.stages.bessel_factor())
    return mean, b.op("Mul", b.op("Sqrt", variance), scale)


def _combined(b: Builder, op: str, operands: Sequence[str]) -> str:
    return reduce(lambda left, right: b.op(op, left, right), operands)


def _weight(frame: Frame, statistic: str, index: int, power: float) -> str:
    b, weights = frame.b, frame.norm.parameters[f"{statistic}_weights"]
    if isinstance(weights, np.ndarray):
        return frame.constant(weights[index] ** power)
    weight = b.op("Gather", b.tensor(weights, frame.x.dtype), b.ints([index]))
    return weight if power == 1 else b.op("Sqrt", weight)


#: The kinds that are more than one set of moments.
_SPECIAL = {
    Kind.BATCH_INSTANCE: _batch_instance,
    Kind.SWITCHABLE: _switchable,
    Kind.GLOBAL_RESPONSE: _global_response,
}
