"""Which kind a norm is, from the axes of its statistics and of its parameters."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace

from normonnx.choices import Kind
from normonnx.norm import Norm, statistics_axes
from normonnx.recognize import layout as layouts
from normonnx.recognize.algebra import NoMeaning
from normonnx.recognize.layout import Layout, Pieces
from normonnx.recognize.parameters import per_channel, require_same_sizes, reshaped, spans, spread
from normonnx.sizes import ratio
from normonnx.tensors import Operand, shape_of


def choose(
    norm: Norm, over: Pieces, layout: Layout, is_centred: bool, preferred: Sequence[Kind]
) -> Norm:
    """Give a norm its kind and axes. Its parameters come with the rank of `layout`."""
    if not is_centred:
        if "bias" in norm.parameters:
            raise NoMeaning
        return _over_axes(replace(norm, kind=Kind.RMS), over, layout)
    reduced = _reduced_axes(over, layout)
    spanned = set().union(*map(spans, norm.parameters.values()))
    looks_like_layer = reduced <= spanned if spanned else len(reduced) == 1 or 1 in reduced
    order = [Kind.INSTANCE, Kind.GROUP, Kind.BATCH, Kind.LAYER]
    if looks_like_layer and not (0 in reduced and len(layout) > 1):
        order.insert(0, Kind.LAYER)
    for kind in dict.fromkeys([*preferred, *order]):
        if kind is Kind.LAYER:
            with suppress(NoMeaning):
                return _over_axes(norm, over, layout)
            continue
        for channels_last in (False, True)[
            : 2 if len(layout) > 2 and kind is not Kind.BATCH else 1
        ]:
            with suppress(NoMeaning):
                candidate = replace(norm, kind=kind, channels_last=channels_last)
                return with_channels(candidate, over, layout)
    raise NoMeaning("no kind of norm has these axes")


def with_channels(norm: Norm, over: Pieces, layout: Layout) -> Norm:
    """The norm with the axes of its kind, if `over` is what those are."""
    rank, kind = len(layout), norm.kind
    if rank < (2 if kind in (Kind.GROUP, Kind.BATCH) else 3):
        raise NoMeaning
    axes = statistics_axes(kind, rank, norm.channels_last)
    channel_axis = rank - 1 if norm.channels_last else 1
    for axis, pieces in enumerate(layout):
        is_grouped = kind is Kind.GROUP and axis == channel_axis
        is_right = (
            layouts.covers(over, pieces) if axis in axes else not layouts.overlap(over, pieces)
        )
        if not is_grouped and not is_right:
            raise NoMeaning
    per_sample = kind in (Kind.INSTANCE, Kind.GROUP)
    parameters = {
        name: per_channel(operand, layout, channel_axis, per_sample)
        for name, operand in norm.parameters.items()
    }
    norm = replace(norm, axes=axes, parameters=parameters)
    if kind is not Kind.GROUP:
        return norm
    channels = layouts.size_of(layout[channel_axis])
    share = layouts.inner_share(layout[channel_axis], over)
    groups = share and ratio(channels, share)
    known = [channels, *(shape_of(each)[-1] for each in parameters.values() if each.shape)]
    # With the channels unknown, the Reshape may as well have cut through the middle of one.
    if not isinstance(groups, int) or not any(
        groups == 1 or (isinstance(size, int) and size % groups == 0) for size in known
    ):
        raise NoMeaning
    return replace(norm, groups=groups)


def weight(norm: Norm, over: Pieces, layout: Layout) -> Norm | None:
    with suppress(NoMeaning):
        reduced = _reduced_axes(over, layout, must_be_whole=True)
        kept = _run(_long_axes(layout) - reduced, layout)
        parameters = {}
        for name, operand in norm.parameters.items():
            if spans(operand) & reduced:
                return None
            operand = spread(operand, kept, layout) if spans(operand) else operand
            parameters[name] = _without_leading_ones(operand, len(layout))
        axes = tuple(axis for axis in range(len(layout)) if axis not in kept)
        return replace(norm, kind=Kind.WEIGHT, axes=axes, parameters=parameters)
    return None


def _over_axes(norm: Norm, over: Pieces, layout: Layout) -> Norm:
    reduced, long = _reduced_axes(over, layout, must_be_whole=True), _long_axes(layout)
    axes = _run(reduced, layout)
    if max(long) == axes[-1]:
        axes = range(axes[0], len(layout))
    outer = {axis for axis in long if axis < axes[0]}
    parameters = {}
    for name, operand in norm.parameters.items():
        spanned = spans(operand)
        # What has the shape of the input, such as a residual or a gate, is not a parameter.
        if spanned - reduced - outer or (spanned & reduced and outer and outer <= spanned):
            raise NoMeaning
        require_same_sizes(operand, _run(spanned & outer, layout), layout)
        operand = spread(operand, axes, layout) if spanned & reduced else operand
        parameters[name] = _without_leading_ones(operand, axes[0])
    return replace(norm, axes=tuple(axes), parameters=parameters)


def _long_axes(layout: Layout) -> set[int]:
    return {axis for axis, pieces in enumerate(layout) if pieces}


def _reduced_axes(over: Pieces, layout: Layout, must_be_whole: bool = False) -> set[int]:
    axes = {axis for axis, pieces in enumerate(layout) if layouts.overlap(over, pieces)}
    if must_be_whole and not (axes and all(layouts.covers(over, layout[a]) for a in axes)):
        raise NoMeaning
    return axes


def _run(axes: Iterable[int], layout: Layout) -> range:
    """The axes as neighbours, with those of size 1 between them."""
    chosen = set(axes)
    run = range(min(chosen), max(chosen) + 1) if chosen else range(0)
    if any(layout[axis] and axis not in chosen for axis in run):
        raise NoMeaning("its axes are not neighbours")
    return run


def _without_leading_ones(operand: Operand, keep_from: int) -> Operand:
    spanned = spans(operand)
    return reshaped(operand, shape_of(operand)[min(*spanned, keep_from) :] if spanned else ())
