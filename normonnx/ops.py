"""The signatures of the custom ops, as docs/custom-ops.md specifies them."""

from __future__ import annotations

from dataclasses import dataclass, replace

from normonnx.choices import Activation, Kind
from normonnx.kinds import KINDS

DOMAIN = "normonnx"
VERSION = 1


@dataclass(frozen=True)
class CustomOp:
    name: str
    #: The inputs after X.
    parameters: tuple[str, ...]
    attributes: tuple[str, ...] = ("epsilon",)
    channels_last: bool = False
    #: Whether the scale and the bias of an op with channels may be (N, C).
    is_per_sample: bool = False
    activation: Activation | None = None
    #: The op's name without its activation.
    stem: str = ""

    @property
    def kind(self) -> Kind:
        return _KIND_OF[self.stem or self.name]

    @property
    def has_residual(self) -> bool:
        return "residual" in self.parameters

    def with_activation(self, activation: Activation) -> CustomOp | None:
        """None if the op has no such epilogue."""
        is_snake = activation is Activation.SNAKE
        has_planes = KINDS[self.kind].has_channels and not self.channels_last
        if self.has_residual or self.name == "WeightNorm" or (is_snake and not has_planes):
            return None
        return replace(
            self,
            name=self.name + activation.title().replace("-", ""),
            parameters=self.parameters + ("frequency", "amplitude") * is_snake,
            attributes=self.attributes + ("alpha",) * (activation is Activation.LEAKY_RELU),
            activation=activation,
            stem=self.name,
        )


_KIND_OF = {name: kind for kind, record in KINDS.items() for name in record.custom_ops}
_AFFINE = ("scale", "bias")
_STORED = (*_AFFINE, "mean", "var")
_AXES = ("epsilon", "axes")
_GROUPS = ("epsilon", "num_groups")
_CORRECTION = ("epsilon", "correction")

_PLAIN = (
    CustomOp("BatchNorm", _STORED),
    CustomOp("BatchStatsNorm", _AFFINE),
    CustomOp("MeanOnlyBatchNorm", ("bias", "mean"), ()),
    CustomOp("InstanceNorm", _AFFINE),
    CustomOp("AdaIN", _AFFINE, _CORRECTION, is_per_sample=True),
    CustomOp("GroupNorm", _AFFINE, _GROUPS, is_per_sample=True),
    CustomOp("ChannelsLastGroupNorm", _AFFINE, _GROUPS, is_per_sample=True, channels_last=True),
    CustomOp("BatchInstanceNorm", (*_STORED, "gate")),
    CustomOp("SwitchableNorm", (*_STORED, "mean_weights", "var_weights"), _CORRECTION),
    CustomOp("LayerNorm", _AFFINE, _AXES),
    CustomOp("RMSNorm", ("scale",), _AXES),
    CustomOp("AddLayerNorm", ("residual", *_AFFINE), _AXES),
    CustomOp("AddRMSNorm", ("residual", "scale"), _AXES),
    CustomOp("WeightNorm", ("scale",), ("axes",)),
)

OPS = {
    op.name: op
    for plain in _PLAIN
    for op in (plain, *map(plain.with_activation, Activation))
    if op is not None
}
