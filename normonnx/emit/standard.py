"""The `op` form: the highest-level standard ops that an opset has for a norm."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np

from normonnx.choices import Kind
from normonnx.emit.builder import Builder
from normonnx.emit.parts import Site, filled, framed, wide
from normonnx.emit.primitives import arithmetic
from normonnx.norm import Norm
from normonnx.tensors import FLOAT16, FLOAT64, Operand, Tensor, calculate, tensors_in

#: The opset that brought each kind's op. Opsets 18 to 20 have a deprecated GroupNormalization.
FIRST_OPSET = {Kind.LAYER: 17, Kind.GROUP: 21, Kind.RMS: 23}


def emit_standard(b: Builder, norm: Norm, x: Tensor, group_op: bool = False) -> list[str]:
    """`group_op` allows GroupNormalization, which ONNX Runtime runs slowly and inaccurately."""
    norm = norm.biased(x.shape)
    dtype = FLOAT16 if _stays_in_float16(norm, x, b.opset) else wide(x.dtype)
    return framed(b, norm, x, dtype, partial(_highest_level, group_op=group_op))


def why_no_op(norm: Norm, x: Tensor, opset: int) -> str | None:
    """Why the statistics of this norm would be spelled out in the `op` form."""
    kind, norm = norm.kind, norm.biased(x.shape)
    if kind in (Kind.WEIGHT, Kind.MEAN_ONLY, Kind.SWITCHABLE):
        return "ONNX has no op for it"
    if norm.correction:
        return "no op takes an unbiased variance over a dynamic count"
    if x.dtype == FLOAT64 and not (kind is Kind.BATCH and norm.has_stored_statistics):
        return "its op would not keep float64 precision"
    if kind in (Kind.LAYER, Kind.RMS):
        if norm.axes[-1] not in (-1, len(x.shape or ()) - 1):
            return "ONNX has no op for an inner axis"
        if opset < FIRST_OPSET[kind]:
            return f"its op needs opset {FIRST_OPSET[kind]}"
    elif kind is Kind.BATCH and not norm.has_stored_statistics:
        # In that mode ONNX Runtime writes to constants, so one NaN spoils every later run.
        return "ONNX has an op for it only in training mode"
    return None


def _highest_level(site: Site, group_op: bool) -> str:
    b, norm, x = site.b, site.norm, site.x.name
    if norm.kind is Kind.WEIGHT:
        return site.affine(b.op("Div", x, b.reduce("ReduceL2", x, norm.axes)))
    if why_no_op(norm, site.x, b.opset):
        return arithmetic(site)
    epsilon = b.setting("epsilon", float(norm.epsilon))
    if norm.kind in (Kind.LAYER, Kind.RMS):
        return _over_trailing_axes(site, epsilon)
    if norm.kind is Kind.BATCH:
        return _batch(site, epsilon)
    if norm.kind is Kind.BATCH_INSTANCE:
        return _batch_instance(site, epsilon)
    if norm.kind is Kind.GROUP and not (group_op and b.opset >= FIRST_OPSET[Kind.GROUP]):
        return site.affine(site.grouped(partial(_instances_of_groups, site, epsilon)))

    inside, outside = _split_affine(site, all(_rank(site, name) <= 1 for name in ("scale", "bias")))
    inputs = x, inside.per_channel("scale"), inside.per_channel("bias")
    if norm.kind is Kind.GROUP:
        y = b.op("GroupNormalization", *inputs, epsilon=epsilon, num_groups=norm.groups)
    else:
        y = b.op("InstanceNormalization", *inputs, epsilon=epsilon)
    return outside.affine(y)


def _over_trailing_axes(site: Site, epsilon: float) -> str:
    b, norm, x = site.b, site.norm, site.x
    axis = -len(norm.axes)
    # Runtimes differ in whether the op's parameters may broadcast, so they get the plain shape.
    inside, outside = _split_affine(site, all(_rank(site, n) <= -axis for n in ("scale", "bias")))
    inputs = [x.name]
    for name in ("scale", "bias") if "bias" in inside.norm.parameters else ("scale",):
        operand = filled(inside.operand(name), x.shape and x.shape[axis:])
        inputs.append(b.tensor(operand, x.dtype, name))
        if operand.shape == ():
            inputs[-1] = b.op("Expand", inputs[-1], b.op("Shape", x.name, start=axis))
    op = "LayerNormalization" if norm.kind is Kind.LAYER else "RMSNormalization"
    return outside.affine(b.op(op, *inputs, axis=axis, epsilon=epsilon))


def _batch(site: Site, epsilon: float) -> str:
    inputs = map(site.per_channel, ("scale", "bias", "mean", "var"))
    return site.b.op("BatchNormalization", site.x.name, *inputs, epsilon=epsilon)


def _batch_instance(site: Site, epsilon: float) -> str:
    scale, gate = site.operand("scale"), site.operand("gate")
    rest = calculate("Add", calculate("Mul", gate, np.array(-1.0)), np.array(1.0))
    batch = replace(site, norm=site.norm.with_parameters(scale=calculate("Mul", scale, gate)))
    share = calculate("Mul", scale, rest)
    inputs = site.per_channel("scale", share), site.per_channel("bias", np.zeros(()))
    instance = site.b.op("InstanceNormalization", site.x.name, *inputs, epsilon=epsilon)
    return site.b.op("Add", _batch(batch, epsilon), instance)


def _instances_of_groups(site: Site, epsilon: float, view: str) -> str:
    b, groups = site.b, site.norm.groups
    ones, zeros = (b.repeated(value, "num_groups", groups, site.x.dtype) for value in (1, 0))
    return b.op("InstanceNormalization", view, ones, zeros, epsilon=epsilon)


def _split_affine(site: Site, fits: bool) -> tuple[Site, Site]:
    """The site with the parameters that go into the op, and with those that come after it."""
    bare = replace(site, norm=replace(site.norm, parameters={}))
    return (site, bare) if fits else (bare, site)


def _rank(site: Site, name: str) -> float:
    shape = site.operand(name).shape
    return np.inf if shape is None else len(shape)


def _stays_in_float16(norm: Norm, x: Tensor, opset: int) -> bool:
    """Whether the op takes float32 statistics by itself, and float16 holds its parameters."""
    is_safe = norm.kind in (Kind.LAYER, Kind.RMS) or (
        norm.kind is Kind.BATCH and norm.has_stored_statistics
    )
    if x.dtype is None or x.dtype != FLOAT16 or not is_safe or why_no_op(norm, x, opset):
        return False
    return all(map(_is_float16, norm.parameters.values()))


def _is_float16(operand: Operand) -> bool:
    if isinstance(operand, np.ndarray):
        with np.errstate(over="ignore"):
            return np.array_equal(operand.astype(FLOAT16), operand)
    return all(tensor.dtype == FLOAT16 for tensor in tensors_in(operand))
