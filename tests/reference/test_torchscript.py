"""TorchScript models, against PyTorch's own answers. They need a PyTorch that still loads them."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from tests.support.harness import run_command, serving, tensor

SCRIPT = """
import sys
from typing import Dict, List
import torch

class Pair(torch.nn.Module):
    def forward(self, first, second):
        return first + second, first - second

class ByDict(torch.nn.Module):
    def forward(self, given: Dict[str, torch.Tensor]):
        return given["a"] - given["b"]

class Words(torch.nn.Module):
    def forward(self, words: List[str]):
        return [word.upper() for word in words]

class Mixing(torch.nn.Module):
    def forward(self, x):
        return x - x.mean(0)

torch.manual_seed(0)
linear = torch.nn.Linear(2, 2)
models = {"indexed": Pair(), "named": Pair(), "ordered": Pair(), "by_dict": ByDict()}
models.update(words=Words(), mixing=Mixing(), linear=linear, mistyped=linear)
for name, model in models.items():
    torch.jit.script(model).save(f"{sys.argv[1]}/{name}/1/model.pt")
print(linear(torch.arange(16.0).reshape(8, 2)).tolist())
"""
BATCHED = "max_batch_size: 8 dynamic_batching { max_queue_delay_microseconds: 200000 }"
CONFIGS = {
    "indexed": (["IN__1", "IN__0"], ["OUT__1", "OUT__0"], ""),
    "named": (["second", "first"], ["sum", "difference"], ""),
    "ordered": (["a", "b"], ["sum", "difference"], ""),
    "by_dict": (["b", "a"], ["difference"], ""),
    "words": (["words"], ["upper"], ""),
    "mixing": (["x"], ["y"], BATCHED),
    "linear": (["x"], ["y"], BATCHED),
    "mistyped": (["x"], ["y"], ""),
}


@pytest.fixture(scope="module")
def repository(tmp_path_factory, pytestconfig):
    """The folder, and the linear model's answers."""
    folder = tmp_path_factory.mktemp("models")
    python = pytestconfig.getoption("--torchscript-python").absolute()
    for name, (inputs, outputs, more) in CONFIGS.items():
        (folder / name / "1").mkdir(parents=True)
        kind = "STRING" if name == "words" else "FP32"
        lines = ['platform: "pytorch_libtorch"', more]
        lines += [f'input {{ name: "{x}" data_type: TYPE_{kind} dims: -1 }}' for x in inputs]
        kind = "INT32" if name == "mistyped" else kind
        lines += [f'output {{ name: "{x}" data_type: TYPE_{kind} dims: -1 }}' for x in outputs]
        (folder / name / "config.pbtxt").write_text("\n".join(lines))
        (folder / name / "config.yaml").write_text(json.dumps({"python": str(python)}))
    (script := folder / ".make.py").write_text(SCRIPT)
    return folder, json.loads(subprocess.check_output([python, "-W", "ignore", script, folder]))


@pytest.fixture(scope="module")
def server(repository):
    flags = "--device", "cpu", "--load", "on-demand"
    with serving(repository[0], *flags, logs_tracebacks=True) as server:
        yield server


def outputs_of(response):
    return {each["name"]: each["data"] for each in response.raise_for_status().json()["outputs"]}


@pytest.mark.parametrize(
    ("model", "first", "second", "expected"),
    [
        ("indexed", "IN__0", "IN__1", {"OUT__0": [7], "OUT__1": [3]}),
        ("named", "first", "second", {"sum": [7], "difference": [3]}),
        ("ordered", "a", "b", {"sum": [7], "difference": [3]}),
        ("by_dict", "a", "b", {"difference": [3]}),
    ],
)
def test_tensors_are_matched_by_tritons_rules(server, model, first, second, expected):
    inputs = tensor(second, "FP32", [1], [2]), tensor(first, "FP32", [1], [5])
    assert outputs_of(server.post(model, *inputs)) == expected


def test_strings_are_lists(server):
    response = server.post("words", tensor("words", "BYTES", [2], ["a", "bc"]))
    assert outputs_of(response) == {"upper": ["A", "BC"]}


@pytest.mark.parametrize("model", ["linear", "mixing"])
def test_each_caller_gets_what_it_would_alone(server, repository, model):
    def send(row):
        x = tensor("x", "FP32", [1, 2], [2 * row, 2 * row + 1])
        return outputs_of(server.post(model, x))["y"]

    for _ in range(3):
        with ThreadPoolExecutor(8) as threads:
            answers = list(threads.map(send, range(8)))
        expected = repository[1] if model == "linear" else np.zeros((8, 2))
        np.testing.assert_allclose(answers, expected, atol=1e-5)
    assert ("batching is now off" in "".join(server.log)) is (model == "mixing")


def test_an_output_of_another_type_or_a_failed_forward_is_an_error(server):
    assert "is TYPE_FP32, and its config has TYPE_INT32" in (
        server.post("mistyped", tensor("x", "FP32", [2], [0, 0])).text
    )
    assert "forward failed" in server.post("linear", tensor("x", "FP32", [1, 1], [0])).text


@pytest.mark.skipif(hasattr(torch.jit, "load"), reason="this PyTorch still loads TorchScript")
def test_a_pytorch_without_torchscript_is_named_as_the_cause(repository, tmp_path):
    (tmp_path / "m").mkdir()
    for name in ("1", "config.pbtxt"):
        (tmp_path / "m" / name).symlink_to(repository[0] / "linear" / name)
    for command in (["check"], ["serve", "--port", 0]):
        result = run_command(*command, tmp_path, "--device", "cpu")
        assert "no longer loads TorchScript" in result.stdout + result.stderr
