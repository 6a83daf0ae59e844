"""Repositories of Python models, which trtserve and Triton are both given unchanged."""

import shutil
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.speed.peers.workloads import Workload

CODE = Path(__file__).with_name("hosted") / "pipeline_model.py"
CALLS = 100  # in each request, one after another, so that its time is theirs
TINY, PICTURE = [16], [3, 224, 224]


def tiny(folder):
    return _workload(folder / "double", TINY, lambda x: 2 * x, {"double": (TINY, TINY)})


def ensemble(folder):
    """The picture passes through two steps, and the third reduces it."""
    steps = {"double": (PICTURE, PICTURE), "shift": (PICTURE, PICTURE), "mean": (PICTURE, [3])}
    return _workload(folder / "steps", PICTURE, lambda x: (2 * x + 1).mean((2, 3)), steps)


def calls(folder):
    models = {"shift": (TINY, TINY), "calls": (TINY, TINY)}
    return _workload(folder / "calls", TINY, lambda x: x + CALLS, models)


def _workload(path, dims, expected, models):
    random = np.random.default_rng(0)
    requests = [
        {"x": random.integers(0, 256, (1, *dims)).astype(np.float32) / 256} for _ in range(32)
    ]
    answers = [expected(each["x"]) for each in requests]
    return Workload(path, requests, answers, partial(_write, path.name, models))


def _write(name, models, repository, batch=0, delay_us=0):
    """With no `batch`, each request gets a call of its own."""
    rows = f"max_batch_size: {batch or 1}"
    for model, (dims_in, dims_out) in models.items():
        (version := repository / model / "1").mkdir(parents=True)
        shutil.copy(CODE, version / "model.py")
        lines = ['backend: "python"', rows, "instance_group { count: 1 kind: KIND_CPU }"]
        lines += [f'parameters {{ key: "calls" value {{ string_value: "{CALLS}" }} }}']
        if batch:
            lines += [f"dynamic_batching {{ max_queue_delay_microseconds: {delay_us} }}"]
        (version.parent / "config.pbtxt").write_text("\n".join(lines + _tensors(dims_in, dims_out)))
    if name not in models:
        (version := repository / name / "1").mkdir(parents=True)
        tensors = ["x", *list(models)[:-1], "y"]
        steps = [
            f'step {{ model_name: "{model}" model_version: -1 '
            f'input_map {{ key: "x" value: "{taken}" }} '
            f'output_map {{ key: "y" value: "{given}" }} }}'
            for model, taken, given in zip(models, tensors, tensors[1:], strict=False)
        ]
        lines = ['platform: "ensemble"', rows, "ensemble_scheduling {", *steps, "}"]
        (version.parent / "config.pbtxt").write_text("\n".join(lines + _tensors(PICTURE, dims_out)))


def _tensors(dims_in, dims_out):
    return [
        f'input {{ name: "x" data_type: TYPE_FP32 dims: {dims_in} }}',
        f'output {{ name: "y" data_type: TYPE_FP32 dims: {dims_out} }}',
    ]
