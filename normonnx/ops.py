"""The signatures of the custom ops, as docs/custom-ops.md specifies them."""

from __future__ import annotations

from dataclasses import dataclass, replace

from normonnx.choices import Activation, Kind
from normonnx.norm import OVER_AXES

DOMAIN = "normonnx"
VERSION = 1


@dataclass(frozen=True)
class CustomOp:
    name: str
    kind: Kind
    #: The inputs after X.
    parameters: tuple[str, ...]
    attributes: tuple[str, ...] = ("epsilon",)
    channels_last: bool = False
    activation: Activation | None = None

    @property
    def has_residual(self) -> bool:
        return "residual" in self.parameters

    def with_activation(self, activation: Activation) -> CustomOp | None:
        """None if the op has no such epilogue."""
        is_snake = activation is Activation.SNAKE
        has_planes = self.kind not in OVER_AXES and not self.channels_last
        if self.has_residual or self.kind is Kind.WEIGHT or (is_snake and not has_planes):
            return None
        return replace(
            self,
            name=self.name + activation.title().replace("-", ""),
            parameters=self.parameters + ("frequency", "amplitude") * is_snake,
            attributes=self.attributes + ("alpha",) * (activation is Activation.LEAKY_RELU),
            activation=activation,
        )


_AFFINE = ("scale", "bias")
_STORED = (*_AFFINE, "mean", "var")
_AXES = ("epsilon", "axes")
_GROUPS = ("epsilon", "num_groups")
_CORRECTION = ("epsilon", "correction")

_PLAIN = (
    CustomOp("BatchNorm", Kind.BATCH, _STORED),
    CustomOp("BatchStatsNorm", Kind.BATCH, _AFFINE),
    CustomOp("MeanOnlyBatchNorm", Kind.MEAN_ONLY, ("bias", "mean"), ()),
    CustomOp("InstanceNorm", Kind.INSTANCE, _AFFINE),
    CustomOp("AdaIN", Kind.INSTANCE, _AFFINE, _CORRECTION),
    CustomOp("GroupNorm", Kind.GROUP, _AFFINE, _GROUPS),
    CustomOp("ChannelsLastGroupNorm", Kind.GROUP, _AFFINE, _GROUPS, channels_last=True),
    CustomOp("BatchInstanceNorm", Kind.BATCH_INSTANCE, (*_STORED, "gate")),
    CustomOp(
        "SwitchableNorm", Kind.SWITCHABLE, (*_STORED, "mean_weights", "var_weights"), _CORRECTION
    ),
    CustomOp("LayerNorm", Kind.LAYER, _AFFINE, _AXES),
    CustomOp("RMSNorm", Kind.RMS, ("scale",), _AXES),
    CustomOp("AddLayerNorm", Kind.LAYER, ("residual", *_AFFINE), _AXES),
    CustomOp("AddRMSNorm", Kind.RMS, ("residual", "scale"), _AXES),
    CustomOp("WeightNorm", Kind.WEIGHT, ("scale",), ("axes",)),
)

OPS = {
    op.name: op
    for plain in _PLAIN
    for op in (plain, *map(plain.with_activation, Activation))
    if op is not None
}
