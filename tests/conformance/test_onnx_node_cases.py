"""Every node case that `onnx` generates: served, against ONNX Runtime called directly."""

import warnings
from collections import Counter

import onnx
import onnxruntime
import pytest
import tritonclient.http as triton
from onnx.backend.test.case.node import collect_testcases

from tests.support.harness import serving
from tests.support.node_cases import as_array, expected_outputs, fits_the_protocol

onnxruntime.set_default_logger_severity(4)

PART_COUNT = 4  # Each compile starts a process, so all of them would near a test's time limit.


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
    # In the shared cache, these entries would slow down every later test's trimming.
    with serving(tmp_path, "--cache-dir", tmp_path / ".cache") as server:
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
