"""Scripts that count which ONNX models the real TensorRT-RTX builds."""
