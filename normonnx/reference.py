"""What each norm means, in float64 NumPy.

`x` is (N, C, spatial...) wherever a norm has channels. Per-channel parameters have shape (C), or
(N, C) per sample. A scale or bias of None is left out. `epsilon_place` is "inside" the root,
"outside" it, or "floor" for a lower limit on the root.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from normonnx.choices import Place
from normonnx.errors import InputError

Array = NDArray[np.float64]
Axes = int | Sequence[int]

GELU_TANH_FACTOR = math.sqrt(2 / math.pi)
GELU_TANH_CUBIC = 0.044715


def batch_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    mean: ArrayLike | None = None,
    var: ArrayLike | None = None,
    epsilon: float = 1e-5,
    epsilon_place: str = "inside",
) -> Array:
    """Normalize with the stored `mean` and `var` or, without them, with the batch's own."""
    x = _with_channels(x)
    if mean is None and var is None:
        moments = _moments(x, (0, *_spatial(x)))
    elif mean is None or var is None:
        raise InputError("batch norm takes both mean and var, or neither")
    else:
        moments = _per_channel(mean, x, "mean"), _per_channel(var, x, "var")
    return _channel_affine(_unit(x, *moments, epsilon, epsilon_place), scale, bias)


def layer_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    axis: Axes = -1,
    epsilon: float = 1e-5,
    correction: int = 0,
    epsilon_place: str = "inside",
) -> Array:
    """Normalize from `axis` to the last, or over exactly the axes of a sequence."""
    x = _float64(x)
    moments = _moments(x, _axes(axis, x), correction)
    return _affine(_unit(x, *moments, epsilon, epsilon_place), scale, bias)


def instance_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    epsilon: float = 1e-5,
    correction: int = 0,
    epsilon_place: str = "inside",
) -> Array:
    x = _with_channels(x)
    moments = _moments(x, _spatial(x), correction)
    return _channel_affine(_unit(x, *moments, epsilon, epsilon_place), scale, bias)


def group_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    groups: int = 1,
    epsilon: float = 1e-5,
    epsilon_place: str = "inside",
) -> Array:
    x = _with_channels(x)
    if groups < 1 or x.shape[1] % groups:
        raise InputError(f"{groups} groups do not divide {x.shape[1]} channels")
    grouped = x.reshape(len(x), groups, math.prod(x.shape[1:]) // groups)
    unit = layer_norm(grouped, epsilon=epsilon, epsilon_place=epsilon_place)
    return _channel_affine(unit.reshape(x.shape), scale, bias)


def weight_norm(
    v: ArrayLike,
    scale: ArrayLike | None = None,
    axis: Axes | None = 0,
    epsilon: float = 0.0,
    epsilon_place: str = "floor",
) -> Array:
    """Give each slice along the kept `axis` (one, several or None) the length `scale`."""
    v = _float64(v)
    kept = () if axis is None else _axes([axis] if isinstance(axis, int) else axis, v)
    one_per_slice = [size if axis in kept else 1 for axis, size in enumerate(v.shape)]
    if scale is not None and np.size(scale) == math.prod(one_per_slice):
        scale = np.reshape(scale, one_per_slice)
    return l2_norm(v, scale, sorted(set(range(v.ndim)) - set(kept)), epsilon, epsilon_place)


def l2_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    axis: Axes = -1,
    epsilon: float = 1e-12,
    epsilon_place: str = "floor",
) -> Array:
    """Divide by the length along `axis` alone, or along the axes of a sequence."""
    x = _float64(x)
    squares = np.square(x).sum(_axes([axis] if isinstance(axis, int) else axis, x), keepdims=True)
    return _affine(_unit(x, np.zeros(()), squares, epsilon, epsilon_place), scale, None)


def global_response_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    epsilon: float = 1e-6,
) -> Array:
    """Weigh each channel by its length over the channels' mean length, and add the input."""
    x = _with_channels(x)
    with np.errstate(all="ignore"):
        length = np.sqrt(np.square(x).sum(_spatial(x), keepdims=True))
        return _channel_affine(x * length / (_mean(length, (1,)) + epsilon), scale, bias) + x


def mean_only_batch_norm(x: ArrayLike, bias: ArrayLike | None, mean: ArrayLike) -> Array:
    x = _with_channels(x)
    return _channel_affine(x - _per_channel(mean, x, "mean"), None, bias)


def batch_instance_norm(
    x: ArrayLike,
    scale: ArrayLike | None,
    bias: ArrayLike | None,
    mean: ArrayLike | None,
    var: ArrayLike | None,
    gate: ArrayLike,
    epsilon: float = 1e-5,
) -> Array:
    """Mix the outputs of batch and instance norm. The gate is not clipped."""
    x = _with_channels(x)
    gate = _per_channel(gate, x, "gate")
    batch = batch_norm(x, mean=mean, var=var, epsilon=epsilon)
    with np.errstate(all="ignore"):
        mixed = gate * batch + (1 - gate) * instance_norm(x, epsilon=epsilon)
    return _channel_affine(mixed, scale, bias)


def switchable_norm(
    x: ArrayLike,
    scale: ArrayLike | None,
    bias: ArrayLike | None,
    mean: ArrayLike | None,
    var: ArrayLike | None,
    mean_logits: ArrayLike,
    var_logits: ArrayLike,
    epsilon: float = 1e-5,
    correction: int = 0,
) -> Array:
    """Mix instance, layer and batch statistics by the softmax of the logits.

    Two logits mean (layer, batch) for a matrix and (instance, layer) otherwise. `correction=1`
    divides the instance variance by S - 1, or a matrix's layer variance by C - 1.
    """
    x = _with_channels(x)
    weights = switchable_weights(mean_logits, x.ndim), switchable_weights(var_logits, x.ndim)
    return mixed_statistics_norm(x, scale, bias, mean, var, *weights, epsilon, correction)


def switchable_weights(logits: ArrayLike, rank: int) -> Array:
    """The softmax of two or three logits, as weights of instance, layer and batch statistics."""
    logits = _float64(logits)
    if logits.shape not in ((2,), (3,)):
        raise InputError(f"switchable norm takes 2 or 3 logits, not shape {logits.shape}")
    if len(logits) == 2:
        logits = np.insert(logits, 0 if rank == 2 else 2, -np.inf)
    weights = np.exp(logits - logits.max())
    return weights / weights.sum()


def mixed_statistics_norm(
    x: ArrayLike,
    scale: ArrayLike | None,
    bias: ArrayLike | None,
    mean: ArrayLike | None,
    var: ArrayLike | None,
    mean_weights: ArrayLike,
    var_weights: ArrayLike,
    epsilon: float = 1e-5,
    correction: int = 0,
) -> Array:
    """Switchable norm after its softmax. Without `mean` and `var` it takes the batch's own."""
    x = _with_channels(x)
    is_matrix = x.ndim == 2
    instance_mean, instance_var = _moments(x, _spatial(x), 0 if is_matrix else correction)
    layer_mean, spread = _moments(instance_mean, (1,), correction if is_matrix else 0)
    layer_var = spread + _mean(instance_var, (1,))
    if mean is None or var is None:
        batch_mean, spread = _moments(instance_mean, (0,))
        batch_var = spread + _mean(instance_var, (0,))
    else:
        batch_mean, batch_var = _per_channel(mean, x, "mean"), _per_channel(var, x, "var")
    a, b = _float64(mean_weights), _float64(var_weights)
    with np.errstate(all="ignore"):
        mixed_mean = a[0] * instance_mean + a[1] * layer_mean + a[2] * batch_mean
        mixed_var = b[0] * instance_var + b[1] * layer_var + b[2] * batch_var
    return _channel_affine(_unit(x, mixed_mean, mixed_var, epsilon), scale, bias)


def rms_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    axis: Axes = -1,
    epsilon: float = 1e-5,
    epsilon_place: str = "inside",
) -> Array:
    """`axis` is as in `layer_norm`."""
    x = _float64(x)
    mean_square = _mean(np.square(x), _axes(axis, x))
    return _affine(_unit(x, np.zeros(()), mean_square, epsilon, epsilon_place), scale, None)


def activate(y: ArrayLike, name: str, alpha: float = 0.01) -> Array:
    """Apply relu, leaky-relu (with slope `alpha`), silu, gelu or gelu-tanh."""
    y = _float64(y)
    with np.errstate(all="ignore"):
        match name:
            case "relu":
                return np.maximum(y, 0)
            case "leaky-relu":
                return np.where(y >= 0, y, alpha * y)
            case "silu":
                return y / (1 + np.exp(-y))
            case "gelu":
                return y / 2 * (1 + np.vectorize(math.erf, otypes=[float])(y / math.sqrt(2)))
            case "gelu-tanh":
                return y / 2 * (1 + np.tanh(GELU_TANH_FACTOR * (y + GELU_TANH_CUBIC * y * y * y)))
    raise InputError(f"unknown activation {name!r}")


def snake(y: ArrayLike, frequency: ArrayLike, amplitude: ArrayLike) -> Array:
    y = _with_channels(y)
    with np.errstate(all="ignore"):
        wave = np.sin(_per_channel(frequency, y, "frequency") * y)
        return y + _per_channel(amplitude, y, "amplitude") * np.square(wave)


def _float64(values: ArrayLike) -> Array:
    return np.asarray(values).astype(np.float64, copy=False)


def _with_channels(x: ArrayLike) -> Array:
    x = _float64(x)
    if x.ndim < 2:
        raise InputError(f"this norm needs an input of (N, C, ...), not shape {x.shape}")
    return x


def _spatial(x: Array) -> tuple[int, ...]:
    return tuple(range(2, x.ndim))


def _axes(axis: Axes, x: Array) -> tuple[int, ...]:
    listed = [axis] if isinstance(axis, int) else list(axis)
    if any(not -x.ndim <= each < x.ndim for each in listed):
        raise InputError(f"axis {axis} is out of range for rank {x.ndim}")
    if isinstance(axis, int):
        return tuple(range(axis % x.ndim, x.ndim))
    return tuple(each % x.ndim for each in listed)


def _mean(x: Array, axes: tuple[int, ...], correction: int = 0) -> Array:
    count = math.prod(x.shape[axis] for axis in axes)
    with np.errstate(all="ignore"):
        return x.sum(axes, keepdims=True) / (count - correction)


def _moments(x: Array, axes: tuple[int, ...], correction: int = 0) -> tuple[Array, Array]:
    mean = _mean(x, axes)
    with np.errstate(all="ignore"):
        centred = np.asarray(x - mean)
        return mean, _mean(np.square(centred, out=centred), axes, correction)


def _unit(x: Array, mean: Array, var: Array, epsilon: float, place: str = "inside") -> Array:
    with np.errstate(all="ignore"):
        match Place(place):
            case Place.INSIDE:
                deviation = np.sqrt(var + epsilon)
            case Place.OUTSIDE:
                deviation = np.sqrt(var) + epsilon
            case Place.FLOOR:
                deviation = np.maximum(np.sqrt(var), epsilon)
        centred = np.asarray(x - mean)
        return np.divide(centred, deviation, out=centred)


def _per_channel(values: ArrayLike, x: Array, name: str) -> Array:
    values = _float64(values)
    samples, channels = x.shape[:2]
    if values.shape not in ((), (channels,), (1, channels), (samples, channels)):
        raise InputError(f"{name} has shape {values.shape}, but the input has {channels} channels")
    return values.reshape(values.shape + (1,) * (x.ndim - 2))


def _channel_affine(y: Array, scale: ArrayLike | None, bias: ArrayLike | None) -> Array:
    return _affine(
        y,
        None if scale is None else _per_channel(scale, y, "scale"),
        None if bias is None else _per_channel(bias, y, "bias"),
    )


def _affine(y: Array, scale: ArrayLike | None, bias: ArrayLike | None) -> Array:
    for name, values, apply in (("scale", scale, np.multiply), ("bias", bias, np.add)):
        if values is None:
            continue
        try:
            values = np.broadcast_to(_float64(values), y.shape)
        except ValueError:
            raise InputError(f"{name} of shape {np.shape(values)} does not fit {y.shape}") from None
        with np.errstate(all="ignore"):
            y = apply(y, values)
    return y
