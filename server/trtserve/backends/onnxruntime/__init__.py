"""ONNX Runtime on the CPU, run inside blocks that the server owns."""
