"""Lossy conversions of a model. They import ONNX Runtime, so only child processes import them."""
