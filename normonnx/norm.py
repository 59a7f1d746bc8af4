"""The one description of a norm: moments over some axes, a scale, a shift, an activation."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from normonnx import reference
from normonnx.choices import Activation, Kind
from normonnx.sizes import Dim, count, may_be_zero
from normonnx.tensors import Operand, calculate, evaluate

#: The kinds that have no channel axis. Their parameters broadcast against the input.
OVER_AXES = (Kind.LAYER, Kind.RMS, Kind.WEIGHT)


@dataclass(frozen=True, eq=False)
class Norm:
    """A norm, apart from how a graph spells it.

    Parameters have the names and shapes of docs/custom-ops.md. The scale and the bias may also be
    scalars or be left out. Batch norm without `mean` and `var` takes the batch's own statistics.
    """

    kind: Kind
    #: The axes that the statistics of the input are taken over, in ascending order. They are
    #: negative where the rank is unknown. Group norm's include the channel axis.
    axes: tuple[int, ...] = ()
    parameters: Mapping[str, Operand] = field(default_factory=dict)
    epsilon: float = 1e-5
    groups: int = 1
    channels_last: bool = False
    #: 1 if the variance is divided by one less than the count.
    correction: int = 0
    activation: Activation | None = None
    #: The slope of leaky ReLU.
    alpha: float = 0.01

    @property
    def has_stored_statistics(self) -> bool:
        return "mean" in self.parameters

    def may_reduce_nothing(self, shape: Sequence[Dim] | None) -> bool:
        """Whether an axis of the statistics may be empty. One that a parameter spans is not."""
        axes = [axis for axis in self.axes if axis or self.kind in OVER_AXES]
        sizes = (
            {a % len(shape) - len(shape): shape[a] for a in axes} if shape else dict.fromkeys(axes)
        )
        for name in self.parameters.keys() & {"scale", "bias"}:
            spanned = self.parameters[name].shape or ()
            if self.kind not in OVER_AXES:
                spanned = spanned[-1:] + (1,) * (0 if self.channels_last else len(shape or ()) - 2)
            for axis, size in enumerate(spanned, -len(spanned)):
                if size != 1 and not may_be_zero(size):
                    sizes.pop(axis, None)
        return any(size is None or may_be_zero(size) for size in sizes.values())

    def with_parameters(self, **parameters: Operand) -> Norm:
        return replace(self, parameters={**self.parameters, **parameters})

    def with_variance_factor(self, factor: float) -> Norm:
        """The norm whose variance is multiplied by `factor`, with that moved into scale and ε."""
        scale = np.array(1 / math.sqrt(factor))
        if "scale" in self.parameters:
            scale = calculate("Mul", self.parameters["scale"], scale)  # type: ignore[assignment]
        return replace(self.with_parameters(scale=scale), epsilon=self.epsilon / factor)

    def biased(self, shape: Sequence[Dim] | None) -> Norm:
        """The same function with no correction, if the count of values is known and allows it."""
        if not self.correction or self.kind is Kind.SWITCHABLE or shape is None:
            return self
        values = count(shape[axis] for axis in self.axes)
        if not isinstance(values, int) or (values := values // self.groups) <= self.correction:
            return self
        return replace(self.with_variance_factor(values / (values - self.correction)), correction=0)

    def evaluate(self, x: np.ndarray, values: Mapping[str, np.ndarray] | None = None) -> np.ndarray:
        """The float64 reference. `values` holds the tensors that parameters are computed from."""
        norm = self.biased(x.shape)
        arrays = {name: evaluate(each, values or {}) for name, each in norm.parameters.items()}
        if "residual" in arrays:
            x = (x.astype(np.float64) + arrays["residual"]).astype(x.dtype)
        y = norm._normalize(np.moveaxis(x, -1, 1) if self.channels_last else x, arrays)
        if self.activation is Activation.SNAKE:
            y = reference.snake(y, arrays["frequency"], arrays["amplitude"])
        elif self.activation:
            y = reference.activate(y, self.activation, self.alpha)
        return np.moveaxis(y, 1, -1) if self.channels_last else y

    def _normalize(self, x: np.ndarray, arrays: dict[str, Any]) -> np.ndarray:
        scale, bias, mean, var = map(arrays.get, ("scale", "bias", "mean", "var"))
        match self.kind:
            case Kind.BATCH:
                return reference.batch_norm(x, scale, bias, mean, var, self.epsilon)
            case Kind.LAYER:
                return reference.layer_norm(
                    x, scale, bias, self.axes, self.epsilon, self.correction
                )
            case Kind.INSTANCE:
                return reference.instance_norm(x, scale, bias, self.epsilon, self.correction)
            case Kind.GROUP:
                return reference.group_norm(x, scale, bias, self.groups, self.epsilon)
            case Kind.WEIGHT:
                kept = sorted(set(range(x.ndim)) - {axis % x.ndim for axis in self.axes})
                return reference.weight_norm(x, scale, kept)
            case Kind.MEAN_ONLY:
                return reference.mean_only_batch_norm(x, bias, arrays["mean"])
            case Kind.BATCH_INSTANCE:
                gate = arrays["gate"]
                return reference.batch_instance_norm(x, scale, bias, mean, var, gate, self.epsilon)
            case Kind.SWITCHABLE:
                weights = arrays["mean_weights"], arrays["var_weights"]
                return reference.mixed_statistics_norm(
                    x, scale, bias, mean, var, *weights, self.epsilon, self.correction
                )
            case Kind.RMS:
                return reference.rms_norm(x, scale, self.axes, self.epsilon)


def statistics_axes(kind: Kind, rank: int, channels_last: bool = False) -> tuple[int, ...]:
    """`Norm.axes` for the kinds that have a channel axis."""
    spatial = tuple(range(1, rank - 1) if channels_last else range(2, rank))
    if kind in (Kind.BATCH, Kind.MEAN_ONLY):
        return (0, *spatial)
    return tuple(range(1, rank)) if kind is Kind.GROUP else spatial
