"""One set of models, written twice: for Triton's python backend, and as ONNX for trtserve.

The config.pbtxt files are the same. They name no backend, so each server goes by the model's file.
"""

from typing import NamedTuple

import onnx

# By datatype: its name in ONNX's text form, and two values at the ends of its range.
DATATYPES = {
    "BOOL": ("bool", [True, False]),
    **{f"UINT{bits}": (f"uint{bits}", [0, 2**bits - 1]) for bits in (8, 16, 32, 64)},
    **{
        f"INT{bits}": (f"int{bits}", [-(2 ** (bits - 1)), 2 ** (bits - 1) - 1])
        for bits in (8, 16, 32, 64)
    },
    "FP16": ("float16", [-65504.0, 0.5]),
    "BF16": ("bfloat16", [-(2.0**127), 0.5]),
    "FP32": ("float", [-3.4e38, 0.1]),
    "FP64": ("double", [-1.7e308, 0.1]),
    "BYTES": ("string", ["", 'grüße "\\\n']),
}
PYTHON_MODEL = """
import triton_python_backend_utils as utils


class TritonPythonModel:
    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        try:
            given = {each.name(): each.as_numpy() for each in request.inputs()}
        except utils.TritonModelException:  # BF16, which numpy lacks
            return utils.InferenceResponse([utils.Tensor.from_dlpack("y", request.inputs()[0])])
        outputs = (lambda %s)(**given)
        return utils.InferenceResponse([utils.Tensor(*each) for each in outputs.items()])
"""


class Model(NamedTuple):
    config: str
    graph: str  # in ONNX's text form
    function: str = "x: {'y': x}"  # the same, as a lambda from inputs to outputs
    versions: tuple[int, ...] = (1,)
    labels: str = ""


def tensor(role, name, dims, extra="", datatype="FP32"):
    datatype = datatype.replace("BYTES", "STRING")
    return f'{role} {{ name: "{name}" data_type: TYPE_{datatype} dims: {dims} {extra} }}\n'


def echo(dims, axes, config="", *, datatype="FP32", extra="", **fields):
    kind = f"{DATATYPES[datatype][0]}[{axes}]"
    tensors = tensor("input", "x", dims, extra, datatype)
    tensors += tensor("output", "y", dims, extra, datatype)
    return Model(tensors + config, f"({kind} x) => ({kind} y) {{ y = Identity(x) }}", **fields)


def held(policy):
    """A lone request waits half a second for company, which lets the queue's policy show."""
    delay = "max_queue_delay_microseconds: 500000"
    batching = f"dynamic_batching {{ {delay} default_queue_policy {{ {policy} }} }}"
    return echo([2], "n, 2", f"max_batch_size: 8 {batching}")


MODELS = {name.lower(): echo([-1], "n", datatype=name) for name in DATATYPES} | {
    "pair": Model(
        "max_batch_size: 4 dynamic_batching {}\n"
        + "".join(tensor("input", name, [2]) for name in ("a", "b"))
        + "".join(tensor("output", name, [2]) for name in ("sum", "difference")),
        "(float[n, 2] a, float[n, 2] b) => (float[n, 2] sum, float[n, 2] difference)"
        "{ sum = Add(a, b) difference = Sub(a, b) }",
        "a, b: {'sum': a + b, 'difference': a - b}",
    ),
    "optional": Model(
        tensor("input", "x", [2])
        + tensor("input", "bias", [2], "optional: true")
        + tensor("output", "y", [2]),
        "(float[2] x, float[2] bias = {1, 1}) => (float[2] y) { y = Add(x, bias) }",
        "x, bias=1: {'y': x + bias}",
    ),
    "labelled": Model(
        "max_batch_size: 4 dynamic_batching {}\n"
        + tensor("input", "x", [4], "format: FORMAT_NONE")
        + tensor("output", "y", [4], 'label_filename: "labels.txt"')
        + 'parameters { key: "owner" value { string_value: "vision" } }',
        "(float[n, 4] x) => (float[n, 4] y) { y = Identity(x) }",
        labels="ant\nbee: queen\ncat\ndog\n",
    ),
    "reshaped": echo([4], "2, 2", extra="reshape { shape: [2, 2] }"),
    "scalars": echo([1], "n", "max_batch_size: 4 dynamic_batching {}", extra="reshape {}"),
    "matrix": echo([-1, -1], "n, m"),
    "word": echo([1], "1", datatype="BYTES"),
    "unbatched": echo([2], "n, 2", "max_batch_size: 4"),
    "versioned": echo(
        [2], "2", "version_policy { specific { versions: [1, 3] } }", versions=(1, 2, 3)
    ),
    "latest": echo([2], "2", versions=(2, 10)),
    "counted": echo(
        [2], "n, 2", 'max_batch_size: 4 dynamic_batching {} metric_tags { key: "team" value: "a" }'
    ),
    "ranked": echo(
        [2],
        "n, 2",
        "max_batch_size: 4 instance_group { count: 2 kind: KIND_CPU } dynamic_batching {"
        "preferred_batch_size: [2, 4] priority_levels: 2 default_priority_level: 2 }",
    ),
    "held": held(""),
    "held_one": held("max_queue_size: 1"),
    "held_briefly": held("default_timeout_microseconds: 20000"),
    "held_overridable": held("default_timeout_microseconds: 9000000 allow_timeout_override: true"),
}
NOT_PRELOADED = {
    "spare": echo([2], "n, 2", "max_batch_size: 4 dynamic_batching {}"),
    "bad_config": echo([2], "2", "no_such_field: 1"),
    "bad_file": echo([2], "2")._replace(graph="", function="?"),
}


def write_repository(folder, models, *, for_triton):
    for name, model in models.items():
        for version in model.versions:
            place = folder / name / str(version)
            place.mkdir(parents=True)
            if for_triton:
                (place / "model.py").write_text(PYTHON_MODEL % model.function)
            elif model.graph:
                text = f'<ir_version: 9, opset_import: ["": 19]> {name}_graph {model.graph}'
                onnx.save(onnx.parser.parse_model(text), place / "model.onnx")
            else:
                (place / "model.onnx").write_text("not a model")
        (folder / name / "config.pbtxt").write_text(model.config)
        if model.labels:
            (folder / name / "labels.txt").write_text(model.labels)
