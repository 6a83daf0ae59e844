"""Exports a pretrained model to ONNX, in a child process. Only that child imports PyTorch."""
