"""Checks against what others define: Triton, its clients, ONNX and OpenAPI."""
