"""Where TensorRT is installed: `trtserve doctor`, and the server's rate against a bare loop's."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnx

from gpu_kit.parts import is_rehearsal
from gpu_kit.parts.serving import phase_s


def _backend():
    return "tensorrt" if find_spec("tensorrt") else "tensorrt-rtx"


def _run(*arguments):
    """Its exit status and all that it printed, which also goes to the part's log as it comes."""
    command, lines = [sys.executable, *map(str, arguments)], []
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        for line in process.stdout:
            print(line, end="")
            lines.append(line.rstrip())
    return process.returncode, [line for line in lines if line] or ["it printed nothing"]


def doctor(findings):
    status, lines = _run("-m", "trtserve", "doctor", "--device", "cuda:0", "--backend", _backend())
    lead = next((line.strip() for line in lines if "FAILED" in line), lines[-1])
    findings.check("trtserve doctor", status == 0, "\n".join([lead, *lines]))


def _write_model(folder, width, layer_count=6):
    """A stack of products, about as much work for a row as a small encoder's for a short text."""
    random, steps, weights = np.random.default_rng(0), [], []
    for index in range(layer_count):
        values = random.normal(0, (2 / width) ** 0.5, (width, width)).astype(np.float32)
        weights.append(onnx.numpy_helper.from_array(values, f"w{index}"))
        steps.append(f"p{index} = MatMul(h{index}, w{index}) h{index + 1} = Relu(p{index})")
    model = onnx.parser.parse_model(
        f"""<ir_version: 9, opset_import: ["": 17]>
        g (float[rows, 16, {width}] h0) => (float[rows, 16, {width}] h{layer_count})
        {{{" ".join(steps)}}}"""
    )
    model.graph.initializer.extend(weights)
    folder.mkdir()
    onnx.save(model, folder / "model.onnx")
    (folder / "config.yaml").write_text("profiles: [{dims: {rows: [1, 1, 32]}}]")


def rate(findings):
    if is_rehearsal():  # the double fails an enqueue now and then, and a bare loop doesn't retry
        os.environ["FAKE_GPU"] = json.dumps({"fail_every": 0})
    _write_model(Path("products"), 64 if is_rehearsal() else 1024)
    seconds = phase_s(findings, 16)
    flags = ["--backend", _backend(), "--seconds", seconds, "--rounds", 2, "--json", "rates.json"]
    status, lines = _run("-m", "benchmarks.speed.bare_tensorrt", "products", *flags)
    name = "the server answers as a bare loop does"
    findings.check(name, status == 0, lines[-1] if status else "they agree to 1%")
    if status == 0:
        result = json.loads(Path("rates.json").read_text())
        for title, figures in result["rates"].items():
            findings.measure(title, f"{figures['per_s']:.0f} a second", **figures)
        if reason := result["without_trtexec"]:
            findings.measure("trtexec", f"not compared: {reason}")
