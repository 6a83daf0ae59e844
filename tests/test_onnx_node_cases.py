"""Every node case that `onnx` generates: served, against ONNX Runtime called directly."""

import ctypes
import warnings
from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest
import tritonclient.http as triton
from onnx.backend.test.case.node import collect_testcases

from harness import serving
from trtserve.backends.onnx.file import ELEMENT_TYPES

onnxruntime.set_default_logger_severity(4)

PART_COUNT = 4  # Each compile starts a process, so all of them would near a test's time limit.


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


def comparable(outputs):
    """Bit for bit."""
    return {
        name: (array.dtype, array.shape, array.tobytes())
        if array.dtype != object
        else (
            array.shape,
            [each.encode() if isinstance(each, str) else each for each in array.flat],
        )
        for name, array in outputs.items()
    }


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings(action="ignore"):
        return collect_testcases()


@pytest.mark.parametrize("part", range(PART_COUNT))
def test_served_answers_equal_direct_ones(tmp_path, cases, part):
    counts, served = Counter(), {}
    for case in cases[part::PART_COUNT]:
        graph = case.model.graph
        if not all(map(fits_the_protocol, [*graph.input, *graph.output])):
            counts["not tensors of the protocol's datatypes"] += 1
            continue
        pairs = zip(graph.input, case.data_sets[0][0], strict=True)
        inputs = {each.name: as_array(value) for each, value in pairs if value is not None}
        if (expected := expected_outputs(case, inputs)) is None:
            counts["ONNX Runtime can't load"] += 1
            continue
        onnx.save(case.model, tmp_path / f"{case.name}.onnx")
        served[case.name] = inputs, expected

    wrong = {}
    with serving(tmp_path) as server:
        for name, (inputs, expected) in served.items():
            try:
                outputs, _ = server.infer(name, inputs)
            except triton.InferenceServerException as error:
                if isinstance(expected, Exception) and error.status() == "400":
                    counts["fail in both"] += 1
                else:
                    wrong[name] = error
                continue
            if isinstance(expected, Exception):
                wrong[name] = f"served, but directly it fails: {expected}"
            elif comparable(outputs) == comparable(expected):
                counts["identical"] += 1
            else:
                wrong[name] = "differs"
    print(dict(counts))
    assert wrong == {}
    assert counts["identical"] > 1500 / PART_COUNT
