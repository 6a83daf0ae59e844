"""Runs the node cases that `onnx` generates on ONNX Runtime directly."""

import ctypes

import numpy as np
import onnx
import onnxruntime

from trtserve.backends.onnx.file import ELEMENT_TYPES


def fits_the_protocol(value):
    declared = (
        value.type.optional_type.elem_type if value.type.HasField("optional_type") else value.type
    )
    return declared.tensor_type.elem_type in ELEMENT_TYPES.values()


def as_array(value):
    array = (
        onnx.numpy_helper.to_array(value)
        if isinstance(value, onnx.TensorProto)
        else np.asarray(value)
    )
    return array.astype(object) if array.dtype.kind in "US" else array


def run_directly(session, inputs):
    """ONNX Runtime's Python API takes and gives BF16 only as OrtValues, and strings only not so."""
    tensors = [*session.get_inputs(), *session.get_outputs()]
    if not any("bfloat16" in each.type for each in tensors):
        return session.run(None, inputs)
    values = {
        name: onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(
            array, onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        )
        for name, array in inputs.items()
    }
    return [
        np.frombuffer(
            ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes()),
            onnx.helper.tensor_dtype_to_np_dtype(value.element_type()),
        ).reshape(value.shape())
        for value in session.run_with_ort_values(None, values)
    ]


def expected_outputs(case, inputs):
    """None if ONNX Runtime can't load the case, and an exception if it can't run it."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    try:
        session = onnxruntime.InferenceSession(case.model.SerializeToString(), options)
    except Exception:
        return None
    try:
        arrays = run_directly(session, inputs)
    except Exception as error:
        return error
    pairs = zip(session.get_outputs(), arrays, strict=True)
    return {output.name: array for output, array in pairs if array is not None}
