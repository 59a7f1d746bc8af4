"""The `custom` form: one op of the domain `normonnx`."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from normonnx import ops
from normonnx.choices import Kind
from normonnx.emit.builder import Builder
from normonnx.emit.parts import Site, filled, framed
from normonnx.norm import OVER_AXES, Norm
from normonnx.sizes import symbol
from normonnx.tensors import FLOAT32, FLOAT64, Tensor


def why_no_kernel(norm: Norm, x: Tensor) -> str | None:
    norm = norm.biased(x.shape)
    if x.dtype == FLOAT64:
        return "the kernels would not keep float64 precision"
    is_contiguous = norm.axes[-1:] in ((-1,), (len(x.shape or ()) - 1,))
    takes_correction = norm.kind is Kind.SWITCHABLE or (
        is_contiguous and norm.kind is not Kind.BATCH
    )
    if norm.correction and (norm.channels_last or not takes_correction):
        return "no kernel takes an unbiased variance over a dynamic count"
    if norm.channels_last and norm.kind is Kind.INSTANCE and not _static_channels(norm, x):
        return "the number of channels is not known"
    return None


def emit_custom(b: Builder, norm: Norm, x: Tensor) -> list[str]:
    """Returns the output and, if there is a residual, the sum."""
    if norm.kind is not Kind.INSTANCE or norm.channels_last:
        norm = norm.biased(x.shape)
    if norm.correction and norm.kind in (Kind.GROUP, Kind.LAYER):
        return framed(b, norm, x, FLOAT32, _through_instances)
    if norm.channels_last and norm.kind is Kind.INSTANCE:
        norm = replace(norm, kind=Kind.GROUP, groups=_static_channels(norm, x))
    plain = _op_for(norm)
    op = (plain.with_activation(norm.activation) if norm.activation else None) or plain
    site = Site(b, norm, x)
    settings: dict[str, Any] = {
        "epsilon": float(norm.epsilon),
        "axes": norm.axes,
        "num_groups": norm.groups,
        "correction": norm.correction,
        "alpha": float(norm.alpha),
    }
    outputs = b.node(
        op.name,
        [x.name, *(_input(site, name) for name in op.parameters)],
        2 if op.has_residual else 1,
        ops.DOMAIN,
        dtype=b.element_type(x.dtype),
        **{name: settings[name] for name in op.attributes},
    )
    if norm.activation and not op.activation:
        wide = replace(site, x=replace(x, dtype=FLOAT32))
        outputs[0] = b.cast(wide.activate(b.cast(outputs[0], x.dtype, FLOAT32)), FLOAT32, x.dtype)
    return outputs


def _through_instances(site: Site) -> str:
    """Only instance norm's kernel takes a correction, so it gets a view of the groups or rows."""
    b, norm = site.b, site.norm
    shape = symbol("N"), norm.groups, symbol("S")
    unit = Norm(Kind.INSTANCE, (2,), {}, norm.epsilon, correction=norm.correction)

    def normalize(view: str) -> str:
        return emit_custom(b, unit, Tensor(view, FLOAT32, shape))[0]

    if norm.kind is Kind.GROUP:
        return site.affine(site.grouped(normalize))
    rows = Tensor(b.op("Flatten", site.x.name, axis=norm.axes[0]), FLOAT32, (shape[0], shape[2]))
    y = replace(site, x=rows).grouped(normalize)
    return site.affine(b.op("Reshape", y, b.op("Shape", site.x.name)))


def _op_for(norm: Norm) -> ops.CustomOp:
    is_per_sample = any(len(each.shape or ()) == 2 for each in norm.parameters.values())
    if norm.kind is Kind.INSTANCE:
        return ops.OPS["AdaIN" if norm.correction or is_per_sample else "InstanceNorm"]
    return next(
        op
        for op in ops.OPS.values()
        if (op.kind, op.channels_last) == (norm.kind, norm.channels_last)
        and op.has_residual == ("residual" in norm.parameters)
        and ("mean" in op.parameters) == norm.has_stored_statistics
    )


def _input(site: Site, name: str) -> str:
    norm, operand = site.norm, site.operand(name)
    if name == "residual":
        return site.b.tensor(operand, site.x.dtype, name)
    if norm.kind not in OVER_AXES:
        return site.per_channel(name, dtype=FLOAT32)
    if isinstance(operand, np.ndarray) and operand.shape == () and norm.kind is not Kind.WEIGHT:
        # With parameters of the plain shape, ONNX Runtime can fuse the function's body again.
        dims = site.x.shape and site.x.shape[norm.axes[0] :]
        if dims and len(dims) == len(norm.axes):
            operand = filled(operand, dims)
    return site.b.tensor(operand, FLOAT32, name)


def _static_channels(norm: Norm, x: Tensor) -> int:
    channels = Site(Builder(0, str), norm, x).channels
    return channels if isinstance(channels, int) else 0
