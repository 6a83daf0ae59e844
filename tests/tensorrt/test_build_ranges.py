"""The ranges that a TensorRT build gets: the batch axis's default, and a Triton config's own."""

import json
import re

import pytest

from tests.support.builds import RTX, real_rtx
from tests.support.harness import parse_model, run_command, write_model
from tests.support.triton_models import SEQUENCES, add, declare
from trtserve.backends.onnx.file import read_onnx_file
from trtserve.compiler.resolve.bounds import bound_profiles
from trtserve.compiler.resolve.config import as_served
from trtserve.compiler.resolve.ranges import gpu_profiles
from trtserve.config.server import ServerConfig
from trtserve.errors import ConfigError, NeedsRangesError
from trtserve.repository.catalog import Catalog

POINTS = """g (float[points, 5] x) => (float[1, 5] y) <int64[1] axis = {0}>
    {y = ReduceMax(x, axis)}"""


def only_source(repository):
    (source,) = Catalog([str(repository)], ServerConfig(), None).read_all()
    return source


def bounded(tmp_path, tensors, config, names=()):
    """The profile of a model with these inputs and outputs. `names` go to the inputs' axis 0."""
    model = parse_model(f"g {tensors} {{}}")
    for value, name in zip(model.graph.input, names, strict=False):
        value.type.tensor_type.shape.dim[0].dim_param = name
    file = read_onnx_file(write_model(tmp_path, "m", model, config))
    (profile,) = bound_profiles(as_served(file, only_source(tmp_path).config, ServerConfig()), 32)
    return profile


def with_profiles(least, usual, most):
    given = zip(("min", "opt", "max"), (least, usual, most), strict=True)
    parameters = "".join(
        f'parameters {{ key: "trt_profile_{point}_shapes" value: "{text}" }}\n'
        for point, text in given
        if text is not None
    )
    return f"""optimization {{ execution_accelerators {{ gpu_execution_accelerator {{
        name: "tensorrt" {parameters} }} }} }}\n"""


@pytest.mark.parametrize(
    ("tensors", "config", "reason"),
    [
        ("(float[N, 5] x) => (float[1, 5] y)", {}, "no output has it: 'y' has the shape [1, 5]"),
        ("(float[?, 5] x) => (float y)", {}, "no output has it"),
        ("(float[N, 5] x) => (float[M, N] y)", {}, "no output has it"),
        ("(float[samples] x) => (float[frames, 80] y)", {}, "[frames, 80]"),
        ("(float[N, 5] x) => (float[N, 5] y, float z)", {"outputs": {"z": {}}}, "'z' has"),
        ("(float[N, 5] x) => (float[N, 5] y)", {"max_batch_size": 0}, "max_batch_size is 0"),
        ("(float[num_nodes, 5] x) => (float[num_nodes, 7] y)", {}, "named 'num_nodes'"),
        ("(float[SeqLen, 5] x) => (float[SeqLen, 7] y)", {}, "named 'SeqLen'"),
        ("(float[N, N] x) => (float[N, N] y)", {}, "axis 1 of 'x' is named 'N'"),
        ("(float[T, batch] x) => (float[T, batch] y)", {}, "axis 1 of 'x' is named 'batch'"),
        ("(float[batch] x, float[K] k) => (float[batch] y)", {}, "'batch' in one input and 'K'"),
    ],
)
def test_an_axis_that_is_no_batch_gets_no_default(tmp_path, tensors, config, reason):
    with pytest.raises(NeedsRangesError, match=f"isn't taken for a batch.*{re.escape(reason)}"):
        bounded(tmp_path, tensors, config)


@pytest.mark.parametrize(
    ("tensors", "config", "names"),
    [
        ("(float[N] x) => (float[N] y)", {}, []),
        ("(float[?, 4] x) => (float[] y)", {}, []),
        ("(float[N, 4] x) => (float[Gemmy_dim_0, 2] y, float loss)", {}, []),
        ("(float[n_samples, 4] x) => (float[n_samples] y)", {}, []),
        ("(float[batch, 4] x) => (float[1, detections] y)", {}, []),
        ("(float[batch_size, 4] x) => (float[batch_size] y)", {"max_batch_size": 0}, []),
        ("(float[frames, 4] x) => (float[frames] y)", {"max_batch_size": 32}, []),
        ("(float[frames, 4] x) => (float[frames] y)", {"axes": {"x": ["batch", None]}}, []),
        ("(float[A] a, float[B] b) => (float[C] y)", {}, ["unk__12", "unk__14"]),
        ("(float[A] a, float[B] b) => (float[C] y)", {}, ["s77", "p2o.DynamicDimension.0"]),
        ("(float[A] a, float[B] b) => (float[C] y)", {}, ["a_dynamic_axes_1", "batch"]),
    ],
)
def test_a_batch_keeps_its_default(tmp_path, tensors, config, names):
    ranges = bounded(tmp_path, tensors, config, names).ranges
    assert {axes[0] for axes in ranges.values()} == {(1, 32, 32)}


@pytest.mark.parametrize(
    ("lists", "message"),
    [
        (("x:1x1", None, "x:8x9"), "trt_profile_opt_shapes: got 0 shapes for 'x', expected 1"),
        (("x:1x1,x:1x9", "x:1x1", "x:1x1"), "trt_profile_opt_shapes: got 1 shapes"),
        (("x:1,1", "x:1x1", "x:1x1"), "trt_profile_min_shapes: got '1', expected a form"),
        (("x:1x1", "x:9x1", "x:8x1"), r"trt_profile_\*_shapes.*got min 1, opt 9, max 8"),
        (("x:1", "x:1", "x:1"), r"trt_profile_\*_shapes.*got 1 axes, expected 2"),
        (("x:-1x1", "x:1x1", "x:1x1"), "a negative size"),
        (("X:1x1", "X:1x1", "X:1x1"), "no such input. Did you mean 'x'"),
    ],
)
def test_a_fault_in_tritons_profiles_names_its_parameter(tmp_path, lists, message):
    def read():
        source = only_source(tmp_path)
        with source.locating_faults():
            gpu_profiles(read_onnx_file(path).signature, source.config)

    path = add(tmp_path, "m", SEQUENCES, with_profiles(*lists))
    with pytest.raises(ConfigError, match=message):
        read()


def test_tritons_profiles_leave_the_cpu_open_ended(tmp_path):
    add(tmp_path, "m", SEQUENCES, with_profiles("x:1x1", "x:2x4", "x:8x9"))
    (model,) = json.loads(run_command("check", tmp_path, "--json").stdout)["models"]
    assert (model["ignored"], model["profiles"][0]["ranges"]) == ([], {"x": [None, None]})


@real_rtx
def test_rtx_builds_for_the_ranges_that_are_meant(tmp_path):
    add(tmp_path, "points", POINTS, "max_batch_size: 0\n" + declare("input", "x", [-1, 5]))
    two = with_profiles("x:1x1,x:1x65", "x:4x32, x:2x128,", "x:8x64,x:4x512")
    add(tmp_path, "two", SEQUENCES, "max_batch_size: 8\n" + two)
    add(tmp_path, "yaml", SEQUENCES, two, {"profiles": [{"dims": {"L": 7}}]})
    graph = """g (float[N, 1] "x:0", int64[2] size, int64[2] plain) => (float[A, B] y, int64[2] z)
        {y = Expand("x:0", size) z = Neg(plain)}"""
    lists = (f"x:0:{n}x3,size:{n}x{n + 1},plain:2,/inner/Add_output_0:{n}" for n in (1, 2, 3))
    add(tmp_path, "values", graph, with_profiles(*lists))
    report = json.loads(run_command("check", tmp_path, "--json", *RTX).stdout)
    points, two, values, yaml = report["models"]

    assert points["profiles"][0]["ranges"]["x"][0][2] == 4096  # probed, and no batch's default
    assert [each["ranges"]["x"] for each in two["profiles"]] == [
        [[1, 4, 8], [1, 32, 64]],
        [[1, 2, 4], [65, 128, 512]],
    ]
    assert two["ignored"] == []
    assert values["profiles"][0]["ranges"] == {
        "x:0": [[1, 2, 3], [1, 1, 1]],
        "size": [[1, 2, 3], [2, 3, 4]],
        "plain": [[2, 2, 2]],
    }
    assert [each["ranges"]["x"] for each in yaml["profiles"]] == [[[1, 32, 32], [7, 7, 7]]]
