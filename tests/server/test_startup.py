"""What a plain start on the CPU leaves unimported. Each of these costs time and memory."""

import os

from tests.support.harness import serving, tensor, write_model

NEVER = {
    *("cuda", "pycuda", "pynvml", "tensorrt", "tensorrt_lean", "tensorrt_rtx"),
    *("grpc", "tritonclient", "huggingface_hub", "httpx", "tqdm", "ruamel.yaml"),
    *("onnxruntime", "onnx.reference", "numpy.ma", "PIL", "tokenizers"),
    "trtserve.compiler.precision.graphs",
}


def imported_until_an_answer(*arguments):
    with serving(*arguments, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}) as server:
        server.post("tiny", tensor("x", "FP32", [1, 2], [1, -1])).raise_for_status()
    lines = (line for line in server.log if line.startswith("import time:"))
    return {line.rpartition("|")[2].strip() for line in lines}


def test_a_plain_start_imports_only_what_it_needs(tmp_path):
    model = write_model(tmp_path, "tiny", "g (float[N,2] x) => (float[N,2] y) {y = Relu(x)}")
    arguments = (f"tiny={model}", "--cache-dir", tmp_path / "cache")
    building, cached = (imported_until_an_answer(*arguments) for _ in range(2))
    assert not NEVER & (building | cached)
    assert "filelock" in building - cached
