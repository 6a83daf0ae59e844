"""Lookup tables of 4 MiB, for tests that load, evict and swap models."""

import numpy as np
import onnx

from tests.support.harness import parse_model, run_command, tensor, write_model

MIB = 1 << 20
WEIGHT_COUNT = MIB  # 4 MiB of weights
X = tensor("x", "INT64", [1], [7])
UP_TO_FOUR = {"profiles": [{"dims": {"N": [1, 1, 4]}}]}


def lookup(value, weight_count=WEIGHT_COUNT):
    """Its answer tells which file it came from."""
    model = parse_model("g (int64[N] x) => (float[N] y) {y = Gather(table, x)}")
    table = np.full(weight_count, value, np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(table, "table"))
    return model


def write_lookups(folder, count, **configs):
    """Models "0", "1" and so on, compiled already, so that the budget needn't hold a build."""
    for index in range(count):
        write_model(folder, str(index), lookup(index), UP_TO_FOUR | configs.get(f"_{index}", {}))
    assert run_command("build", folder).returncode == 0


def control(server, action, name):
    return server.http.post(f"/v2/repository/models/{name}/{action}")
