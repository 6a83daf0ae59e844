"""The operators that ONNX Runtime knows. Only a child process imports this."""

from onnxruntime.capi import _pybind_state


def known_operators() -> frozenset[str]:
    """Its C API has no such list."""
    return frozenset(schema.name for schema in _pybind_state.get_all_operator_schema())
