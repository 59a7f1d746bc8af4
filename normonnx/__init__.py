"""Find, fold, fuse, export and validate normalization layers in ONNX models."""
