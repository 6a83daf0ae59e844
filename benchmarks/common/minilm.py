"""Copies of all-MiniLM-L6-v2 that can be told apart, and traffic for them."""

import json
import os
import subprocess
import sys

import numpy as np
import onnx
import tritonclient.http as triton

from trtserve.repository.discovery.hub import HubFile

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

MIB = 1 << 20
OUTPUT = "last_hidden_state"
PROFILES = [
    {"name": "short", "dims": {"batch_size": [1, 4, 8], "sequence_length": [1, 16, 32]}},
    {"name": "long", "dims": {"batch_size": [1, 4, 8], "sequence_length": [33, 128, 256]}},
]


def original():
    return HubFile.parse("hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx").fetch()


def write_copies(repository, count):
    """Copy i adds i to the last bias, so it has files of its own, and answers i higher."""
    model = onnx.load(original())
    (last,) = (node for node in model.graph.node if OUTPUT in node.output)
    (bias,) = (each for each in model.graph.initializer if each.name in last.input)
    values = onnx.numpy_helper.to_array(bias)
    for index in range(count):
        bias.CopyFrom(onnx.numpy_helper.from_array(values + np.float32(index), bias.name))
        (folder := repository / f"m{index}").mkdir(parents=True)
        onnx.save(model, folder / "model.onnx")
        (folder / "config.yaml").write_text(json.dumps({"profiles": PROFILES, "contexts": 2}))


def plan(*arguments):
    """It also fills the cache."""
    command = [sys.executable, "-m", "trtserve", "plan", *map(str, arguments)]
    command += ["--json", "--log-level", "warning"]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE).stdout)


class Traffic:
    """Requests of the given shapes, whose answers are checked against ONNX Runtime's own."""

    def __init__(self, shapes):
        import onnxruntime

        session, random = onnxruntime.InferenceSession(original()), np.random.default_rng(0)
        self._cases = {}
        for shape in shapes:
            ids = random.integers(1000, 30000, shape)
            arrays = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
            self._cases[shape] = arrays, session.run(None, arrays)[0]

    def send(self, client, index, shape):
        """Returns the server's explanation. Raises if the request fails, or its answer is wrong."""
        arrays, expected = self._cases[shape]
        inputs = [
            triton.InferInput(name, list(shape), "INT64").set_data_from_numpy(array)
            for name, array in arrays.items()
        ]
        result = client.infer(f"m{index}", inputs, parameters={"explain": True})
        if np.abs(result.as_numpy(OUTPUT) - index - expected).max() > 1e-3:
            raise ValueError(f"model m{index} gave a wrong answer")
        return result.get_response()["parameters"]


def connect(url):
    return triton.InferenceServerClient(url.removeprefix("http://"), network_timeout=300)
