"""Tests of the TensorRT adapter: on the double, on the real bindings, and on a GPU."""
