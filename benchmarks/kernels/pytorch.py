"""A workload in PyTorch, on its native ops wherever it has them."""

from __future__ import annotations

from collections.abc import Callable
from types import SimpleNamespace

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.kernels.workloads import Workload

_EPSILON = 1e-5


def function_of(workload: Workload) -> Callable[..., Tensor]:
    p = SimpleNamespace(**{k: torch.from_numpy(a) for k, a in workload.parameters().items()})
    per_channel = (-1,) + (1,) * (len(workload.shape) - 2)
    norm = _norm(workload, p, per_channel)
    if workload.residual:
        return lambda x, residual: norm(x + residual)
    match workload.activation:
        case "relu":
            return lambda x: norm(x).relu_()
        case "silu":
            return lambda x: functional.silu(norm(x), inplace=True)
        case "gelu":
            return lambda x: functional.gelu(norm(x))
        case "snake":
            rate = p.frequency.view(per_channel)
            return lambda x: (y := norm(x)).addcdiv_((y * rate).sin_().square_(), rate)
    return norm


def _norm(
    workload: Workload, p: SimpleNamespace, per_channel: tuple[int, ...]
) -> Callable[[Tensor], Tensor]:
    match workload.kind:
        case "group" | "instance":
            # group_norm is PyTorch's fastest instance norm too.
            groups = workload.groups if workload.kind == "group" else workload.shape[1]
            return lambda x: torch.group_norm(x, groups, p.scale, p.bias)
        case "layer":
            size = p.scale.shape
            if not workload.channels_first:
                return lambda x: torch.layer_norm(x, size, p.scale, p.bias)
            return lambda x: (
                torch.layer_norm(x.movedim(1, -1), size, p.scale, p.bias)
                .movedim(-1, 1)
                .contiguous()
            )
        case "rms":
            return lambda x: torch.rms_norm(x, p.scale.shape, p.scale, _EPSILON)
        case "l2":
            axis = 1 if workload.channels_first else -1
            scale = p.scale.view(per_channel) if workload.channels_first else p.scale
            return lambda x: functional.normalize(x, dim=axis).mul_(scale)
        case "global-response":
            return lambda x: _global_response(
                x, p.scale.view(per_channel), p.bias.view(per_channel)
            )
        case "batch":
            return lambda x: functional.batch_norm(x, None, None, p.scale, p.bias, training=True)
        case "mean-only":
            shift = (p.bias - p.mean).view(per_channel)
            return lambda x: x + shift
        case "weight":
            return lambda x: torch._weight_norm(x, p.scale.view(*per_channel, 1))
        case "batch-instance":
            batch, instance = p.scale * p.gate, p.scale * (1 - p.gate)
            return lambda x: functional.batch_norm(x, p.mean, p.var, batch, p.bias).add_(
                torch.group_norm(x, len(instance), instance)
            )
    return lambda x: _switchable(x, p)


def _global_response(x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    lengths = torch.linalg.vector_norm(x, dim=(2, 3), keepdim=True)
    return torch.addcmul(bias, x, scale * lengths / (lengths.mean(1, keepdim=True) + 1e-6) + 1)


def _switchable(x: Tensor, p: SimpleNamespace) -> Tensor:
    planes = x.flatten(2)
    mean = planes.mean(2)
    var = (planes - mean[..., None]).square_().mean(2)
    layer_mean = mean.mean(1, keepdim=True)
    layer_var = (var + (mean - layer_mean).square()).mean(1, keepdim=True)
    a, b = p.mean_logits.softmax(0), p.var_logits.softmax(0)
    scale = p.scale * (b[0] * var + b[1] * layer_var + b[2] * p.var + _EPSILON).rsqrt()
    shift = p.bias - scale * (a[0] * mean + a[1] * layer_mean + a[2] * p.mean)
    return (planes * scale[..., None]).add_(shift[..., None]).view_as(x)
