"""The `subgraph` form: plain arithmetic, with a centred variance taken in float32 or better."""

from __future__ import annotations

from typing import Any

import numpy as np

from normonnx.choices import Kind
from normonnx.emit.builder import Builder
from normonnx.emit.parts import Site, framed, wide
from normonnx.norm import Norm
from normonnx.sizes import count
from normonnx.tensors import Tensor


def emit_primitives(b: Builder, norm: Norm, x: Tensor) -> list[str]:
    return framed(b, norm, x, wide(x.dtype), arithmetic)


def arithmetic(site: Site) -> str:
    return site.affine(_normalized(site))


def _normalized(site: Site) -> str:
    b, norm, x = site.b, site.norm, site.x.name
    match norm.kind:
        case Kind.BATCH if norm.has_stored_statistics:
            return _stored_unit(site)
        case Kind.BATCH | Kind.INSTANCE:
            return _unit(site, x, norm.axes)
        case Kind.LAYER:
            return _unit(site, x, b.setting("axes", norm.axes))
        case Kind.GROUP:
            return site.grouped(lambda view: _unit(site, view, [2]))
        case Kind.RMS:
            mean_square = b.reduce("ReduceMean", _square(site, x), b.setting("axes", norm.axes))
            return _divide_by_deviation(site, x, mean_square)
        case Kind.WEIGHT:
            squares = b.reduce("ReduceSum", _square(site, x), b.setting("axes", norm.axes))
            return b.op("Div", x, b.op("Sqrt", squares))
        case Kind.MEAN_ONLY:
            return b.op("Sub", x, site.broadcast("mean"))
        case Kind.BATCH_INSTANCE:
            gate = site.broadcast("gate")
            instance = b.op("Mul", _unit(site, x, norm.axes), b.op("Sub", site.constant(1), gate))
            return b.op("Add", b.op("Mul", _stored_unit(site), gate), instance)
        case Kind.SWITCHABLE:
            return _switchable(site)


def _unit(site: Site, x: str, axes: Any) -> str:
    _, centred, variance = _moments(site, x, axes, site.norm.correction)
    return _divide_by_deviation(site, centred, variance)


def _stored_unit(site: Site) -> str:
    centred = site.b.op("Sub", site.x.name, site.broadcast("mean"))
    return _divide_by_deviation(site, centred, site.broadcast("var"))


def _switchable(site: Site) -> str:
    b, x, norm = site.b, site.x.name, site.norm
    if site.rank == 2:
        instance_mean, instance_var = x, None
    else:
        instance_mean, _, instance_var = _moments(site, x, norm.axes, norm.correction)
    layer_mean, _, layer_var = _moments(site, instance_mean, [1], 0)
    if instance_var:
        layer_var = b.op("Add", layer_var, b.reduce("ReduceMean", instance_var, [1]))
    mean = _mix(site, "mean", instance_var and instance_mean, layer_mean)
    variance = _mix(site, "var", instance_var, layer_var)
    return _divide_by_deviation(site, b.op("Sub", x, mean), variance)


def _mix(site: Site, name: str, instance: str | None, layer: str) -> str:
    b, weights = site.b, site.norm.parameters[f"{name}_weights"]
    total = None
    for index, statistic in enumerate((instance, layer, site.broadcast(name))):
        if statistic is None:
            continue
        if isinstance(weights, np.ndarray):
            weight = site.constant(weights[index])
        else:
            weight = b.op("Gather", b.tensor(weights, site.x.dtype), b.ints([index]))
        term = b.op("Mul", statistic, weight)
        total = b.op("Add", total, term) if total else term
    assert total
    return total


def _moments(site: Site, x: str, axes: Any, correction: int) -> tuple[str, str, str]:
    b = site.b
    mean = b.reduce("ReduceMean", x, axes)
    centred = b.op("Sub", x, mean)
    variance = b.reduce("ReduceMean", _square(site, centred), axes)
    if correction:
        variance = b.op("Mul", variance, _bessel_factor(site, x, axes))
    return mean, centred, variance


def _bessel_factor(site: Site, x: str, axes: list[int]) -> str:
    b, dtype, correction = site.b, site.x.dtype, site.norm.correction
    if site.x.shape is not None and x == site.x.name and b.knows_settings:
        values = count(site.x.shape[axis] for axis in axes)
        if isinstance(values, int) and values > correction:
            return site.constant(values / (values - correction))
    sizes = b.cast(b.op("Gather", b.op("Shape", x), b.ints(axes)), np.int64, dtype)
    total = b.op("ReduceProd", sizes, keepdims=0)
    return b.op("Div", total, b.op("Sub", total, b.number("correction", correction, dtype)))


def _square(site: Site, x: str) -> str:
    # ONNX Runtime fuses layer and RMS norm again only if they use Pow, which is slow otherwise.
    # Its fusion swallows a Cast in front as well, and the model then fails to load.
    was_cast = any(n.op_type == "Cast" and site.x.name in n.output for n in site.b.nodes)
    if site.norm.kind in (Kind.LAYER, Kind.RMS) and not was_cast:
        return site.b.op("Pow", x, site.constant(2))
    return site.b.op("Mul", x, x)


def _divide_by_deviation(site: Site, x: str, variance: str) -> str:
    return site.b.op("Div", x, site.b.op("Sqrt", site.b.op("Add", variance, site.epsilon())))
