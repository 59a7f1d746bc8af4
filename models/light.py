"""Small networks whose layers are light, so that their norms are a large share of the time."""

from __future__ import annotations

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional


class Skip(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class ChannelLayerNorm(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(channels))
        self.bias = nn.Parameter(torch.zeros(channels))

    def forward(self, x: Tensor) -> Tensor:
        deviation = x - x.mean(1, keepdim=True)
        unit = deviation * (deviation.pow(2).mean(1, keepdim=True) + 1e-6).rsqrt()
        return self.weight[:, None, None] * unit + self.bias[:, None, None]


class ChannelL2Norm(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.full([channels], channels**0.5))

    def forward(self, x: Tensor) -> Tensor:
        return functional.normalize(x, dim=1) * self.weight[:, None, None]


def _conv(inputs: int, outputs: int, size: int = 1, stride: int = 1, groups: int = 1) -> nn.Module:
    return nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups)


def _separable(channels: int) -> list[nn.Module]:
    return [_conv(channels, channels, 3, groups=channels), _conv(channels, channels)]


def mobilenet_group() -> nn.Module:
    """Inverted residuals with group norm and ReLU6. Few of the widths are whole blocks."""

    def inverted(inputs: int, outputs: int, stride: int) -> list[nn.Module]:
        wide = 4 * inputs
        layers = [_conv(inputs, wide), nn.GroupNorm(8, wide), nn.ReLU6()]
        layers += [_conv(wide, wide, 3, stride, wide), nn.GroupNorm(8, wide), nn.ReLU6()]
        return [*layers, _conv(wide, outputs), nn.GroupNorm(8, outputs)]

    layers = [_conv(3, 16, 3, 2), nn.GroupNorm(8, 16), nn.ReLU6()]
    for inputs, outputs in pairwise((16, 24, 40, 80, 160)):
        layers += inverted(inputs, outputs, 2)
        layers += [Skip(*inverted(outputs, outputs, 1)) for _ in range(2)]
    return nn.Sequential(*layers)


def resnet_group() -> nn.Module:
    """Basic blocks, which end in a norm, an Add and a ReLU."""
    layers = [_conv(3, 32, 3, 2), nn.GroupNorm(16, 32), nn.ReLU()]
    for inputs, width in pairwise((32, 32, 64, 128)):
        layers += [_conv(inputs, width, 3, 2), nn.GroupNorm(16, width), nn.ReLU()]
        for _ in range(2):
            first = [_conv(width, width, 3), nn.GroupNorm(16, width), nn.ReLU()]
            layers += [Skip(*first, _conv(width, width, 3), nn.GroupNorm(16, width)), nn.ReLU()]
    return nn.Sequential(*layers)


class _Level(nn.Module):
    def __init__(self, inputs: int, width: int, depth: int) -> None:
        super().__init__()

        def layer(channels: int) -> nn.Module:
            norm = nn.InstanceNorm2d(width, affine=True)
            return nn.Sequential(_conv(channels, width, 3), norm, nn.LeakyReLU())

        self.down, self.up = layer(inputs), layer(3 * width if depth else width)
        self.below = _Level(width, 2 * width, depth - 1) if depth else None

    def forward(self, x: Tensor) -> Tensor:
        x = self.down(x)
        if self.below:
            coarse = self.below(functional.max_pool2d(x, 2))
            x = torch.cat([x, functional.interpolate(coarse, scale_factor=2.0)], 1)
        return self.up(x)


def unet_instance() -> nn.Module:
    """A shallow U-Net for segmentation."""
    return nn.Sequential(_Level(3, 16, 2), _conv(16, 4))


def decoder_l2() -> nn.Module:
    """An image decoder with L2 norm over channels, and SiLU."""
    layers = [_conv(3, 128, 4, 4)]
    for inputs, width in (128, 128), (128, 64):
        layers += [nn.Upsample(scale_factor=2.0)] * (width < inputs) + [_conv(inputs, width)]
        layers += [Skip(ChannelL2Norm(width), nn.SiLU(), *_separable(width)) for _ in range(4)]
    return nn.Sequential(*layers, _conv(64, 3, 3))


def restorer_layer() -> nn.Module:
    """Image restoration with layer norm over channels, at half the resolution."""
    blocks = [
        Skip(ChannelLayerNorm(48), _conv(48, 96), nn.ReLU(), *_separable(96), _conv(96, 48))
        for _ in range(6)
    ]
    return nn.Sequential(_conv(3, 48, 3, 2), *blocks, _conv(48, 12, 3), nn.PixelShuffle(2))


def codec_group() -> nn.Module:
    """An audio encoder with a norm over channels and time, and ELU."""
    layers: list[nn.Module] = [nn.Conv1d(1, 32, 7, padding=3)]
    for inputs, width in pairwise((32, 64, 128, 256)):
        layers += [nn.GroupNorm(1, inputs), nn.ELU(), nn.Conv1d(inputs, inputs, 3, padding=1)]
        layers += [nn.GroupNorm(1, inputs), nn.ELU(), nn.Conv1d(inputs, width, 8, 4, 2)]
    return nn.Sequential(*layers)


def separator_group() -> nn.Module:
    """Speech separation, where each norm follows a PReLU."""
    layers: list[nn.Module] = [nn.Conv1d(1, 96, 20, 10)]
    for dilation in (1, 2, 4, 8, 16, 32):
        depthwise = nn.Conv1d(384, 384, 3, padding=dilation, dilation=dilation, groups=384)
        widening = [nn.Conv1d(96, 384, 1), nn.PReLU(), nn.GroupNorm(1, 384)]
        narrowing = [nn.PReLU(), nn.GroupNorm(1, 384), nn.Conv1d(384, 96, 1)]
        layers.append(Skip(*widening, depthwise, *narrowing))
    return nn.Sequential(*layers)
