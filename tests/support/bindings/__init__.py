"""Checks of the TensorRT adapter against the real Python bindings. None of them needs a GPU."""
