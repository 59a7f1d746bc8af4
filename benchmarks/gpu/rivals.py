"""The workloads in PyTorch, on its native ops wherever it has them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from kernels.cases import DEFAULTS, Call
from torch import Tensor
from torch.nn import functional

_EPSILON = DEFAULTS["epsilon"]


def function_of(call: Call) -> Callable[..., list[Tensor]]:
    """Takes the op's inputs in order, all in the type of X, and returns its outputs."""
    norm = _norm(call)

    def with_residual(x: Tensor, residual: Tensor, *parameters: Tensor) -> list[Tensor]:
        total = x + residual
        return [norm(total, *parameters), total]

    def with_snake(*inputs: Tensor) -> list[Tensor]:
        y = norm(*inputs[:-2])
        frequency, amplitude = (_per_channel(parameter, y) for parameter in inputs[-2:])
        return [y + amplitude * (frequency * y).sin().square()]

    if "residual" in call.inputs:
        return with_residual
    if call.suffix == "Snake":
        return with_snake
    activate = {"": lambda y: y, "Relu": functional.relu, "Silu": functional.silu}[call.suffix]
    return lambda *inputs: [activate(norm(*inputs))]


def _norm(call: Call) -> Callable[..., Tensor]:
    if "ChannelsLast" in call.norm and "Response" not in call.norm:
        inputs = call.inputs | {"X": np.moveaxis(call.x, -1, 1)}
        first = _norm(replace(call, norm=call.norm.replace("ChannelsLast", ""), inputs=inputs))
        return lambda x, *p: first(x.movedim(-1, 1), *p).movedim(1, -1).contiguous()
    if "floor" in call.attributes:
        return _guarded(call)
    groups = call.attributes.get("num_groups", call.x.shape[1])

    def group(x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
        return torch.group_norm(x, groups, scale, bias, _EPSILON)

    def layer(x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
        (axis,) = call.attributes["axes"]
        size = (x.shape[axis],)
        y = torch.layer_norm(x.movedim(axis, -1), size, scale.view(-1), bias.view(-1), _EPSILON)
        return y.movedim(-1, axis).contiguous()

    return {
        "GroupNorm": group,
        "InstanceNorm": group,
        "AdaIN": group,
        "GlobalResponseNorm": lambda x, *p: _global_response(
            x, (2, 3), 1, *(_per_channel(each, x) for each in p)
        ),
        "ChannelsLastGlobalResponseNorm": lambda x, *p: _global_response(x, (1, 2), -1, *p),
        "LayerNorm": layer,
        "RMSNorm": lambda x, scale: torch.rms_norm(x, scale.shape, scale, _EPSILON),
        "WeightNorm": lambda x, scale: torch._weight_norm(x, scale),
        "BatchNorm": _batch,
        "BatchStatsNorm": lambda x, *p: functional.batch_norm(x, None, None, *p, training=True),
        "MeanOnlyBatchNorm": lambda x, bias, mean: x + _per_channel(bias - mean, x),
        "BatchInstanceNorm": _batch_instance,
        "SwitchableNorm": _switchable,
    }[call.norm.removeprefix("Add")]


def _guarded(call: Call) -> Callable[..., Tensor]:
    """PyTorch has no op with a floor or an offset."""
    epsilon, floor, offset = (call.attributes[name] for name in ("epsilon", "floor", "offset"))
    is_by_channel = "axes" not in call.attributes
    groups = call.attributes.get("num_groups", call.x.shape[1])
    axes = call.attributes.get("axes", [0, 2] if "BatchStats" in call.norm else [2])

    def norm(x: Tensor, *parameters: Tensor) -> Tensor:
        view = x.reshape(len(x), groups, -1) if is_by_channel else x
        if call.norm == "L2Norm":
            moment = view.square().sum(axes, keepdim=True)
        elif "RMS" in call.norm:
            moment = view.square().mean(axes, keepdim=True)
        else:
            moment, mean = torch.var_mean(view, axes, correction=0, keepdim=True)
            view = view - mean
        unit = (view / ((moment + epsilon).sqrt().clamp_min(floor) + offset)).view(x.shape)
        scale, *bias = (_per_channel(each, x) if is_by_channel else each for each in parameters)
        return torch.addcmul(bias[0], unit, scale) if bias else unit * scale

    return norm


def _global_response(
    x: Tensor, spatial: tuple[int, ...], channels: int, scale: Tensor, bias: Tensor
) -> Tensor:
    lengths = torch.linalg.vector_norm(x, dim=spatial, keepdim=True)
    response = lengths / (lengths.mean(channels, keepdim=True) + _EPSILON)
    return torch.addcmul(bias, x, scale * response + 1)


def _per_channel(parameter: Tensor, x: Tensor) -> Tensor:
    return parameter.view(-1, *[1] * (x.ndim - 2))


def _batch(x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, var: Tensor) -> Tensor:
    return functional.batch_norm(x, mean, var, scale, bias, eps=_EPSILON)


def _batch_instance(
    x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, var: Tensor, gate: Tensor
) -> Tensor:
    instance = torch.group_norm(x, x.shape[1], scale * (1 - gate), None, _EPSILON)
    return _batch(x, scale * gate, bias, mean, var) + instance


def _switchable(x: Tensor, scale: Tensor, bias: Tensor, *mixed: Tensor) -> Tensor:
    batch_mean, batch_var, a, b = mixed
    planes = x.flatten(2)
    var, mean = torch.var_mean(planes, 2, correction=0)
    spread, layer_mean = torch.var_mean(mean, 1, correction=0, keepdim=True)
    layer_var = var.mean(1, keepdim=True) + spread
    factor = scale * (b[0] * var + b[1] * layer_var + b[2] * batch_var + _EPSILON).rsqrt()
    shift = bias - factor * (a[0] * mean + a[1] * layer_mean + a[2] * batch_mean)
    return torch.addcmul(shift[..., None], planes, factor[..., None]).view_as(x)
