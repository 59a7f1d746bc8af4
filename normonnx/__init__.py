"""Find, fold, fuse, export and validate normalization layers in ONNX models."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from normonnx.errors import (
    InputError,
    ModelError,
    NormOnnxError,
    OutputError,
    RuntimeUnavailableError,
    ValidationError,
)

if TYPE_CHECKING:
    from normonnx import reference
    from normonnx.emit.export import append_norm, export
    from normonnx.passes.calibrate import calibrate
    from normonnx.passes.optimize import inspect, optimize
    from normonnx.runtime.bench import bench
    from normonnx.runtime.library import library_path
    from normonnx.runtime.session import Session
    from normonnx.validation.validate import validate

# ONNX Runtime's wheels report to Microsoft unless this is set when they are imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

# Imported on first use, so that `normonnx --help` does not wait for onnx and onnxruntime.
_HOMES = {
    "Session": "runtime.session",
    "append_norm": "emit.export",
    "bench": "runtime.bench",
    "calibrate": "passes.calibrate",
    "export": "emit.export",
    "inspect": "passes.optimize",
    "library_path": "runtime.library",
    "optimize": "passes.optimize",
    "validate": "validation.validate",
}

__all__ = [
    "InputError",
    "ModelError",
    "NormOnnxError",
    "OutputError",
    "RuntimeUnavailableError",
    "Session",
    "ValidationError",
    "append_norm",
    "bench",
    "calibrate",
    "export",
    "inspect",
    "library_path",
    "optimize",
    "reference",
    "validate",
]


def __getattr__(name: str) -> Any:
    if name == "reference":
        return import_module("normonnx.reference")
    if name in _HOMES:
        return getattr(import_module(f"normonnx.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'normonnx' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
