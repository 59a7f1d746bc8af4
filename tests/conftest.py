import pytest

# Importing the package turns ONNX Runtime's telemetry off, before a test imports that.
from normonnx.execute import library


@pytest.fixture
def without_library(monkeypatch):
    """The package as it is when installed without a compiler."""
    monkeypatch.setattr(library, "_find", lambda: None)
