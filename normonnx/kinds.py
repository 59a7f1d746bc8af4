"""One record for each kind of norm. Other modules ask it, and do not name kinds."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto

from normonnx import reference
from normonnx.choices import Kind


class Over(Enum):
    """The family of axes that statistics are taken over."""

    #: One run of neighbouring axes. Parameters broadcast against the input.
    RUN = auto()
    #: All but one such run. Parameters broadcast too.
    REST = auto()
    #: The rest have an input of (N, C, positions...), and parameters per channel.
    POSITIONS = auto()
    GROUPS = auto()
    BATCH = auto()


@dataclass(frozen=True)
class KindRecord:
    over: Over
    #: The arrays that `export` takes.
    parameters: tuple[str, ...]
    reference: Callable[..., reference.Array]
    #: The names in `ops.py`. The first that suits a norm is its kernel.
    custom_ops: tuple[str, ...]
    standard_op: str | None = None
    first_opset: int = 0
    is_centred: bool = True
    has_epsilon: bool = True
    #: Whether the squares are summed, and not averaged.
    sums: bool = False
    lowest_rank: int = 2

    @property
    def has_channels(self) -> bool:
        return self.over not in (Over.RUN, Over.REST)


_AFFINE = ("scale", "bias")
_STORED = (*_AFFINE, "mean", "var")

KINDS = {
    Kind.BATCH: KindRecord(
        Over.BATCH,
        _STORED,
        reference.batch_norm,
        ("BatchNorm", "BatchStatsNorm"),
        "BatchNormalization",
    ),
    Kind.LAYER: KindRecord(
        Over.RUN,
        _AFFINE,
        reference.layer_norm,
        ("LayerNorm", "AddLayerNorm"),
        "LayerNormalization",
        first_opset=17,
        lowest_rank=1,
    ),
    Kind.INSTANCE: KindRecord(
        Over.POSITIONS,
        _AFFINE,
        reference.instance_norm,
        ("InstanceNorm", "AdaIN"),
        "InstanceNormalization",
        lowest_rank=3,
    ),
    # Opsets 18 to 20 have a deprecated GroupNormalization.
    Kind.GROUP: KindRecord(
        Over.GROUPS,
        _AFFINE,
        reference.group_norm,
        ("GroupNorm", "ChannelsLastGroupNorm"),
        "GroupNormalization",
        first_opset=21,
    ),
    Kind.WEIGHT: KindRecord(
        Over.REST,
        ("scale",),
        reference.weight_norm,
        ("WeightNorm",),
        is_centred=False,
        has_epsilon=False,
        sums=True,
    ),
    Kind.MEAN_ONLY: KindRecord(
        Over.BATCH,
        ("bias", "mean"),
        reference.mean_only_batch_norm,
        ("MeanOnlyBatchNorm",),
        has_epsilon=False,
    ),
    Kind.BATCH_INSTANCE: KindRecord(
        Over.POSITIONS,
        (*_STORED, "gate"),
        reference.batch_instance_norm,
        ("BatchInstanceNorm",),
        "InstanceNormalization",
        lowest_rank=3,
    ),
    Kind.SWITCHABLE: KindRecord(
        Over.POSITIONS,
        (*_STORED, "mean_logits", "var_logits"),
        reference.mixed_statistics_norm,
        ("SwitchableNorm",),
    ),
    Kind.RMS: KindRecord(
        Over.RUN,
        ("scale",),
        reference.rms_norm,
        ("RMSNorm", "AddRMSNorm"),
        "RMSNormalization",
        first_opset=23,
        is_centred=False,
        lowest_rank=1,
    ),
}


def statistics_axes(kind: Kind, rank: int, channels_last: bool = False) -> tuple[int, ...]:
    """`Norm.axes` for the kinds that have a channel axis."""
    spatial = tuple(range(1, rank - 1) if channels_last else range(2, rank))
    return {Over.BATCH: (0, *spatial), Over.GROUPS: tuple(range(1, rank))}.get(
        KINDS[kind].over, spatial
    )
