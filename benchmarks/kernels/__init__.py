"""The CPU kernels against ONNX Runtime, OpenVINO and PyTorch: `python -m benchmarks.kernels`."""

import normonnx  # noqa: F401  First, so that ONNX Runtime's telemetry is off.
