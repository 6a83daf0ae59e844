"""Reads and edits ONNX files, for any backend."""
