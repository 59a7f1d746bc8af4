"""PyTorch networks, through both exporters. The end of a name says which, and how."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import diffusers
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
