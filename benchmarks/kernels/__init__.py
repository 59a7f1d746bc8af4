"""The CPU kernels against ONNX Runtime, OpenVINO and PyTorch: `python -m benchmarks.kernels`."""
