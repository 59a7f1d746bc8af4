"""The `subgraph` form: plain arithmetic, with a centred variance taken in float32 or better."""

from __future__ import annotations

from typing import Any

import numpy as np

from normonnx.choices import Kind, Place
from normonnx.emit.builder import Builder
from normonnx.emit.parts import Frame, framed, wide
from normonnx.kinds import Over
from normonnx.norm import Norm
from normonnx.sizes import count
from normonnx.tensors import Tensor


def emit_primitives(b: Builder, norm: Norm, x: Tensor) -> list[str]:
    return framed(b, norm, x, wide(x.dtype), arithmetic, norm.record.over is not Over.GROUPS)


def arithmetic(frame: Frame) -> str:
    b, norm, x = frame.b, frame.norm, frame.x.name
    if not norm.takes_statistics:
        return _scaled(frame) if _has_neutral_statistics(norm) else frame.affine(_stored(frame))
    if norm.kind in _SPECIAL:
        return _SPECIAL[norm.kind](frame)
    if norm.record.over is Over.GROUPS:
        return frame.affine(frame.grouped(lambda view: _unit(frame, view, [2])))
    axes = norm.axes if norm.record.has_channels else b.setting("axes", norm.axes)
    return frame.affine(_unit(frame, x, axes))


def _unit(frame: Frame, x: str, axes: Any) -> str:
    record = frame.norm.record
    if record.is_centred:
        _, x, variance = _moments(frame, x, axes, frame.norm.correction)
    else:
        reduction = "ReduceSum" if record.sums else "ReduceMean"
        variance = frame.b.reduce(reduction, _square(frame, x), axes)
    return _divide_by_deviation(frame, x, variance)


def _stored(frame: Frame) -> str:
    centred = frame.b.op("Sub", frame.x.name, frame.broadcast("mean"))
    if "var" not in frame.norm.parameters:
        return centred
    return _divide_by_deviation(frame, centred, frame.broadcast("var"))


def _has_neutral_statistics(norm: Norm) -> bool:
    mean, var = norm.parameters["mean"], norm.parameters.get("var")
    is_constant = isinstance(mean, np.ndarray) and isinstance(var, np.ndarray)
    return is_constant and not np.any(mean) and bool(np.all(np.add(var, norm.epsilon) == 1))  # type: ignore[arg-type]


def _scaled(frame: Frame) -> str:
    scale = frame.operand("scale")
    if isinstance(scale, np.ndarray) and (scale == 1).all():
        return frame.b.op("Add", frame.x.name, frame.broadcast("bias"))
    return frame.affine(frame.x.name)


def _batch_instance(frame: Frame) -> str:
    b, gate = frame.b, frame.broadcast("gate")
    instance = _unit(frame, frame.x.name, frame.norm.axes)
    instance = b.op("Mul", instance, b.op("Sub", frame.constant(1), gate))
    return frame.affine(b.op("Add", b.op("Mul", _stored(frame), gate), instance))


def _switchable(frame: Frame) -> str:
    b, x, norm = frame.b, frame.x.name, frame.norm
    if frame.rank == 2:
        instance_mean, instance_var = x, None
    else:
        instance_mean, _, instance_var = _moments(frame, x, norm.axes, norm.correction)
    layer_mean, _, layer_var = _moments(frame, instance_mean, [1], 0)
    if instance_var:
        layer_var = b.op("Add", layer_var, b.reduce("ReduceMean", instance_var, [1]))
    mean = _mix(frame, "mean", instance_var and instance_mean, layer_mean)
    variance = _mix(frame, "var", instance_var, layer_var)
    return frame.affine(_divide_by_deviation(frame, b.op("Sub", x, mean), variance))


def _mix(frame: Frame, name: str, instance: str | None, layer: str) -> str:
    b, weights = frame.b, frame.norm.parameters[f"{name}_weights"]
    total = None
    for index, statistic in enumerate((instance, layer, frame.broadcast(name))):
        if statistic is None:
            continue
        if isinstance(weights, np.ndarray):
            weight = frame.constant(weights[index])
        else:
            weight = b.op("Gather", b.tensor(weights, frame.x.dtype), b.ints([index]))
        term = b.op("Mul", statistic, weight)
        total = b.op("Add", total, term) if total else term
    assert total
    return total


def _moments(frame: Frame, x: str, axes: Any, correction: int) -> tuple[str, str, str]:
    b = frame.b
    mean = b.reduce("ReduceMean", x, axes)
    centred = b.op("Sub", x, mean)
    variance = b.reduce("ReduceMean", _square(frame, centred), axes)
    if correction:
        variance = b.op("Mul", variance, _bessel_factor(frame, x, axes))
    return mean, centred, variance


def _bessel_factor(frame: Frame, x: str, axes: list[int]) -> str:
    b, dtype, correction = frame.b, frame.x.dtype, frame.norm.correction
    if frame.x.shape is not None and x == frame.x.name and b.knows_settings:
        values = count(frame.x.shape[axis] for axis in axes)
        if isinstance(values, int) and values > correction:
            return frame.constant(values / (values - correction))
    sizes = b.cast(b.op("Gather", b.op("Shape", x), b.ints(axes)), np.int64, dtype)
    total = b.op("ReduceProd", sizes, keepdims=0)
    return b.op("Div", total, b.op("Sub", total, b.number("correction", correction, dtype)))


def _square(frame: Frame, x: str) -> str:
    # ONNX Runtime fuses layer and RMS norm again only if they use Pow, which is slow otherwise.
    # Its fusion swallows a Cast in front as well, and the model then fails to load.
    was_cast = any(n.op_type == "Cast" and frame.x.name in n.output for n in frame.b.nodes)
    norm = frame.norm
    is_fusable = norm.record.over is Over.RUN and norm.epsilon_place is Place.INSIDE
    if is_fusable and not norm.record.sums and not frame.b.has_every_epsilon and not was_cast:
        return frame.b.op("Pow", x, frame.constant(2))
    return frame.b.op("Mul", x, x)


def _divide_by_deviation(frame: Frame, x: str, variance: str) -> str:
    return frame.b.op("Div", x, _deviation(frame, variance))


def _deviation(frame: Frame, variance: str) -> str:
    b, norm = frame.b, frame.norm
    places = [norm.epsilon_place] if norm.epsilon or norm.record.has_epsilon else []
    if b.has_every_epsilon:
        places = list(Place)
    if Place.INSIDE in places:
        variance = b.op("Add", variance, frame.epsilon())
    deviation = b.op("Sqrt", variance)
    if Place.FLOOR in places:
        deviation = frame.at_least(deviation, frame.epsilon("floor"))
    if Place.OUTSIDE in places:
        deviation = b.op("Add", deviation, frame.epsilon("offset"))
    return deviation


def _global_response(frame: Frame) -> str:
    b, x = frame.b, frame.x.name
    length = b.op("Sqrt", b.reduce("ReduceSum", b.op("Mul", x, x), frame.norm.axes))
    mean = b.reduce("ReduceMean", length, [frame.channel_axis])
    share = b.op("Div", length, b.op("Add", mean, frame.epsilon()))
    return b.op("Add", frame.affine(b.op("Mul", x, share)), x)


#: The kinds that are more than one set of moments.
_SPECIAL = {
    Kind.BATCH_INSTANCE: _batch_instance,
    Kind.SWITCHABLE: _switchable,
    Kind.GLOBAL_RESPONSE: _global_response,
}
