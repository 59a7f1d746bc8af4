"""PyTorch networks, through both exporters. The end of a name says which, and how."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import diffusers
import light
import torch
import transformers
from torch import nn

_OPTIONS: dict[str, dict[str, Any]] = {
    "dy": {},
    "dyraw": {"optimize": False},
    "ts": {"dynamo": False, "opset_version": 17},
    "ts13": {"dynamo": False, "opset_version": 13},
    "tsraw": {"dynamo": False, "opset_version": 17, "do_constant_folding": False},
}


class _Network(nn.Module):
    """A library's model with example inputs, and with its main output alone."""

    def __init__(self, inner: nn.Module, **examples: torch.Tensor) -> None:
        super().__init__()
        self.inner, self.examples = inner, examples

    def forward(self, *tensors: torch.Tensor) -> torch.Tensor:
        return self.inner(**dict(zip(self.examples, tensors, strict=True)))[0]


def _untrained(model: nn.Module) -> nn.Module:
    """Fresh scales and biases are all alike, and exporters would merge or drop them."""
    for vector in model.parameters():
        if vector.ndim == 1:
            vector.data += torch.randn_like(vector) / 5
    return model


def _vision(model: nn.Module) -> _Network:
    return _Network(model, pixel_values=torch.randn(1, 3, 224, 224))


def _resnet50() -> _Network:
    return _vision(
        transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    )


def _classifier(family: str) -> _Network:
    config = transformers.AutoConfig.for_model(family, num_labels=1000)
    return _vision(_untrained(transformers.AutoModelForImageClassification.from_config(config)))


def _t5_encoder() -> _Network:
    load = transformers.T5EncoderModel.from_pretrained
    model = load("google-t5/t5-small", attn_implementation="eager")
    return _Network(model, input_ids=torch.arange(96)[None])


def _unet() -> _Network:
    attention = ("", "", "Attn")
    model = diffusers.UNet2DModel(
        block_out_channels=(64, 128, 256),
        down_block_types=tuple(f"{each}DownBlock2D" for each in attention),
        up_block_types=tuple(f"{each}UpBlock2D" for each in reversed(attention)),
    )
    return _Network(_untrained(model), sample=torch.randn(1, 3, 64, 64), timestep=torch.tensor([1]))


def _convnextv2() -> _Network:
    config = transformers.ConvNextV2Config(hidden_sizes=[48, 96, 192, 384], depths=[2, 2, 6, 2])
    return _vision(_untrained(transformers.ConvNextV2Model(config)))


def _light(build: Callable[[], nn.Module], *shape: int) -> Callable[[], _Network]:
    return lambda: _Network(_InTuple(_untrained(build())), x=torch.randn(shape))


class _InTuple(nn.Sequential):
    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor]:
        return (super().forward(x),)


class _NoNorm(nn.Module):
    def forward(self, x: torch.Tensor, *_: object) -> torch.Tensor:
        return x


def _twin(build: Callable[[], _Network]) -> _Network:
    """The network with its norms deleted. It computes something else, and shows what they cost."""
    network = build()
    for name, layer in list(network.named_modules()):
        if re.search("Norm|GRN", type(layer).__name__):
            network.set_submodule(name, getattr(layer, "activation", _NoNorm()))
    return network


def _write(build: Callable[[], _Network], options: dict[str, Any], path: Path) -> None:
    torch.manual_seed(0)
    network = build().eval()
    names, tensors = list(network.examples), tuple(network.examples.values())
    torch.onnx.export(
        network, tensors, path, input_names=names, external_data=False, verbose=False, **options
    )


NETWORKS: dict[str, Callable[[Path], None]] = {
    f"{name}_{exporter}": partial(_write, build, _OPTIONS[exporter])
    for name, build, exporters in (
        ("resnet50", _resnet50, ("tsraw", "dyraw")),
        ("t5_encoder", _t5_encoder, ("ts", "dy")),
        ("unet", _unet, ("ts", "dy")),
        ("bit", partial(_classifier, "bit"), ("ts", "dy")),
        ("convnext", partial(_classifier, "convnext"), ("ts13", "dy")),
    )
    for exporter in exporters
}

_IMAGE, _SOUND = (1, 3, 224, 224), (1, 1, 16_000)
_WITH_TWINS = {
    "bit": partial(_classifier, "bit"),
    "convnextv2": _convnextv2,
    "unet": _unet,
    "codec_group": _light(light.codec_group, *_SOUND),
    "decoder_l2": _light(light.decoder_l2, *_IMAGE),
    "mobilenet_group": _light(light.mobilenet_group, *_IMAGE),
    "resnet_group": _light(light.resnet_group, *_IMAGE),
    "restorer_layer": _light(light.restorer_layer, *_IMAGE),
    "separator_group": _light(light.separator_group, *_SOUND),
    "unet_instance": _light(light.unet_instance, *_IMAGE),
}
#: Each of these as NAME_dy, and its twin as NAME_free_ts.
TWINS: dict[str, Callable[[Path], None]] = {}
for _name, _build in _WITH_TWINS.items():
    TWINS[f"{_name}_dy"] = partial(_write, _build, _OPTIONS["dy"])
    TWINS[f"{_name}_free_ts"] = partial(_write, partial(_twin, _build), _OPTIONS["ts"])
