"""Writes a model as files that run without this package: ONNX, and torch's exported program."""
