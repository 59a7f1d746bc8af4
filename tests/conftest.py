# First, so that ONNX Runtime's telemetry is off before a test imports it.
import normonnx  # noqa: F401
