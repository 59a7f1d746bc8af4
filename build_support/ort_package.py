"""Chooses the package's ONNX Runtime at build time, as a dynamic-metadata provider.

An extra cannot do this: it only adds requirements, and onnxruntime and onnxruntime-gpu overwrite
each other's files.
"""

import os
import shutil
from collections.abc import Mapping
from typing import Any

Settings = Mapping[str, Any]


def dynamic_metadata(settings: Settings, project: Mapping[str, Any]) -> dict[str, list[str]]:
    return {"dependencies": [settings["gpu"] if settings["cuda"] else settings["cpu"]]}


def dynamic_wheel(settings: Settings) -> dict[str, bool]:
    """Wheels from one sdist may differ in their dependencies."""
    return {"dependencies": True}


def get_requires_for_dynamic_metadata(settings: Settings) -> list[str]:
    """The user's own CUDA toolkit comes first, since it fits their driver."""
    has_nvcc = shutil.which(os.environ.get("CUDACXX", "nvcc")) is not None
    return [settings["nvcc"]] if settings["cuda"] and not has_nvcc else []
