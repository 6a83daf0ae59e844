"""What a build edits, and what it says when it fails: on the real TensorRT-RTX, and the double."""

import json
import re
import subprocess

import numpy as np
import pytest

from tests.support.builds import RTX, real_rtx
from tests.support.crowding import add_heavy, ask, leave_free, loaded
from tests.support.doubles.activation import doubled
from tests.support.edit_cases import EDITED, ROWS
from tests.support.harness import parse_model, run_command, write_model
from tests.support.two_layers import two_layers
from trtserve.backends.selection import open_compilers
from trtserve.backends.tensorrt.diagnosis import device_failure
from trtserve.cli.build import runtime_of
from trtserve.compiler.cache.store import BuildCache
from trtserve.config.server import ServerConfig
from trtserve.errors import DeviceError, DeviceFullError, OutOfMemoryError, TrtserveError
from trtserve.repository import admission
from trtserve.repository.artifact import compile_source
from trtserve.repository.catalog import Catalog

EXCLUSIVE_PROCESS = 3
NOISE = r"(?i)assert|\.cpp|driver|cuda|error code|min, opt and max|myelin|without an answer"
SQUARE = "g (float[n, 3, side, side] x) => (float[n, 3, side, side] y) {y = Relu(x)}"
RENAMED = {"axes": {"x": ["n", None, "height", "width"]}}
NMS = "<int64[1] most = {3}, float[1] overlap = {0.5}>"
# By name: a graph, and the cause of its refusal.
REFUSED = {
    "nms": (
        f"""(float[1, 6, 4] boxes, float[1, 1, 6] scores) => (int64[K, 3] y) {NMS}
        {{y = NonMaxSuppression(boxes, scores, most, overlap)}}""",
        "lacks the operator NonMaxSuppression",
    ),
    "nms_among_others": (
        f"""(float[N, 6, 4] x) => (int64[K] y, float[N, 1, 6] scores) {NMS} {{
        boxes = Sigmoid(x) t = Transpose<perm=[0, 2, 1]>(x) one = Constant<value_ints=[1]>()
        scores = ReduceMax(t, one) [pick] kept = NonMaxSuppression(boxes, scores, most, overlap)
        two = Constant<value_int=2>() y = Gather<axis=1>(kept, two)}}""",
        "node 'pick' (NonMaxSuppression): this library lacks the operator NonMaxSuppression",
    ),
    "uint8": (
        """(uint8[N, 4, 4, 3] x) => (float[N, 3, 4, 4] y)
        {t = Transpose<perm=[0, 3, 1, 2]>(x) y = Cast<to=1>(t)}""",
        "the Transpose node that gives 't': 'x' is UINT8",
    ),
    "after_an_edit": (
        f"""{ROWS} <int64[1] size = {{4}}>
        {{c = CenterCropPad<axes=[1]>(x, size) i = NonZero(c) y = Cast<to=1>(i)}}""",
        "lacks the operator NonZero",
    ),
    "edit_fails": (
        f"{ROWS} {{q, s, zero = DynamicQuantizeLinear(x) y = Cast<to=1>(q)}}",
        "lacks the operator DynamicQuantizeLinear. Serve the float model",
    ),
    "float_shape": (
        "(float a, float b, float c) => (float[K] y) {y = Range(a, b, c)}",
        "the values of 'a' decide a shape",
    ),
    "limit": (
        "(float[N, 8000] x) => (float[] y) <int64[1] k = {5000}> {y, i = TopK(x, k)}",
        "K exceeds the maximum value allowed (3840)",
    ),
    "malformed": (
        f"{ROWS} <bool yes = {{1}}> {{y = If(yes)}}",
        "then_branch",
    ),
    "computed_shape": (
        """(bool[4] x) => (int64[K] y) <int64 zero = {0}, int64 one = {1}>
        {k = Cast<to=7>(x) count = ReduceSum<keepdims=0>(k) y = Range(zero, count, one)}""",
        "the values of 'count' decide a shape",
    ),
    "passed_through": ("(float[N] x) => (float[N] x) {}", "both an input and an output"),
}


@pytest.fixture
def device():
    return "double"


def attention():
    """TensorRT-RTX 1.7 crashes on it as it stands."""
    model = parse_model("g (float[N, 2, T, 8] x) => (float[N, 2, T, 8] y) {y = Attention(x, x, x)}")
    model.opset_import[0].version = 23
    return model


def compile_only(repository):
    config = ServerConfig.model_validate({"device": "cuda:0", "memory_budget": "100MiB"})
    (source,) = Catalog([str(repository)], config, None).read_all()
    with open_compilers(config, []) as (compiler,):
        runtime = runtime_of(compiler, BuildCache(repository / ".cache"), config)
        compiled = compile_source(source, runtime)
        return compiled, compiler.build_key(compiled.recipe)


@real_rtx
def test_a_refusal_gives_its_cause_and_nothing_else(tmp_path):
    for name, (graph, _) in REFUSED.items():
        write_model(tmp_path, name, f"g {graph}")
    result = run_command("check", tmp_path, "--json", *RTX)
    models = {each["name"]: each for each in json.loads(result.stdout)["models"]}
    for name, (_, cause) in REFUSED.items():
        error = models[name]["error"].replace(str(tmp_path), "")
        assert (models[name]["status"], cause in error) == ("unsupported", True), error
        assert error.count("\n") <= 1, error
        assert not re.search(NOISE, error)
    assert not re.search(NOISE, result.stderr.replace(str(tmp_path), ""))


@real_rtx
def test_rtx_builds_what_needs_only_a_harmless_edit(tmp_path):
    for name, (graph, _) in EDITED.items():
        write_model(tmp_path, name, f"g {graph}")
    unequal = [{"dims": {"height": [8, 16, 32], "width": [8, 24, 64]}}]
    write_model(tmp_path, "renamed", SQUARE, RENAMED | {"profiles": unequal})
    shapes = {"x": {"min": [1, 3, 8, 8], "opt": [1, 3, 8, 16], "max": [1, 3, 32, 64]}}
    write_model(tmp_path, "unequal", SQUARE, {"profiles": [{"shapes": shapes}]})
    write_model(
        tmp_path, "no_rank", "g (float[] x) => (float[] y) {y = Neg(x)}", {"axes": {"x": ["n"]}}
    )
    write_model(tmp_path, "attention", attention(), {"profiles": [{"dims": {"T": [1, 8, 16]}}]})
    result = run_command("check", tmp_path, "--json", *RTX)
    models = json.loads(result.stdout)["models"]
    assert [each.get("error") for each in models] == [None] * (len(EDITED) + 4)
    assert not re.search(NOISE, result.stderr.replace(str(tmp_path), ""))


def test_edited_and_renamed_models_serve(host):
    sizes = [{"dims": {"height": [1, 2, 4], "width": [1, 2, 4]}}]
    host.add("renamed", SQUARE, profiles=sizes, **RENAMED)
    host.add("no_rank", "g (float[] x) => (float[] y) {y = Neg(x)}", axes={"x": ["n"]})
    graph = "g (float[N, T] x) => (float[N, T] y) {y = Neg(x) unread = NoSuchOp(x)}"
    host.add("edited", graph, profiles=[{"dims": {"T": 2}}])
    host.start()
    oblong = np.ones((1, 3, 2, 4), np.float32)
    np.testing.assert_array_equal(host.infer("renamed", x=oblong).outputs["y"], oblong)
    assert host.infer("no_rank", x=np.float32([1, 2])).outputs["y"].tolist() == [-1, -2]
    assert host.infer("edited", x=np.float32([[1, 2]])).outputs["y"].tolist() == [[-1, -2]]


def test_a_key_changes_only_where_the_stored_plan_tied_axes_wrongly(tmp_path):
    """Those with just these fields are the first release's, whose entries must hit."""
    released = ["target", "axes", "shape_tensors", "ranges", "tuning", "weight_streaming"]
    released += ["allow_host_code", "plugins"]

    def fields(names, **dims):
        write_model(tmp_path, "m", SQUARE, {"axes": {"x": names}, "profiles": [{"dims": dims}]})
        return list(json.loads(compile_only(tmp_path)[1]))

    with doubled():
        assert fields(["batch", None, "edge", "edge"], edge=[1, 2, 4]) == released
        assert fields(["n", None, "h", "w"], h=[1, 2, 4], w=[1, 2, 4]) == [*released, "untied"]


@pytest.mark.parametrize(
    ("errors", "warnings", "kind"),
    [
        (
            ["[defaultAllocator.cpp::allocate::31] Error Code 1: Cuda Runtime (out of memory)"],
            [],
            DeviceFullError,
        ),
        (["Error Code 2: OutOfMemory (no further information)"], [], DeviceFullError),
        (["Error Code 1: Myelin (AUTOTUNER ERROR: ran out of memory)"], [], DeviceFullError),
        (["CUDA initialization failure with error: 2"], [], DeviceFullError),
        (
            ["Error Code 10: Internal Error (Could not find any implementation for node a.)"],
            ["Requested amount of GPU memory (8 bytes) could not be allocated."],
            DeviceFullError,
        ),
        (["Error Code 2: OutOfMemory (Host memory allocation failed)"], [], OutOfMemoryError),
        (["CUDA initialization failure with error: 222"], [], DeviceError),
        (
            ["Error Code 1: Cuda Runtime (an illegal memory access was encountered)"],
            [],
            DeviceError,
        ),
        (
            ["Error Code 10: Internal Error (Could not find any implementation for node a.)"],
            [],
            None,
        ),
        (
            ["Error Code 4: API Usage Error (wrong type)", "Error Code 1: Cuda Runtime (x)"],
            [],
            None,
        ),
    ],
)
def test_tensorrts_words_for_a_failure_of_the_device(errors, warnings, kind):
    failure = device_failure("m", errors, warnings)
    assert (failure and type(failure)) is kind


@pytest.mark.parametrize(
    ("said", "kind", "words"),
    [
        ("Cuda Runtime (out of memory)", DeviceFullError, "the GPU ran out of memory"),
        ("Cuda Runtime (unspecified launch failure)", DeviceError, "unspecified launch failure"),
        ("Internal Error (Assertion x != nullptr failed. )", DeviceError, "an internal error"),
    ],
)
def test_a_failure_of_the_device_or_library_is_not_the_models(tmp_path, said, kind, words):
    write_model(tmp_path, "m", two_layers())
    with doubled(build_error=said), pytest.raises(kind, match=words):
        compile_only(tmp_path)


def test_a_build_that_fills_the_gpu_evicts_and_is_made_again(host, gpu, monkeypatch):
    def retire_and_mend(self, instances):
        gpu.build_error = None
        retire(self, instances)

    add_heavy(host, "idle")
    host.add("new", "g (float[2] x) => (float[2] y) {y = Sinh(x)}")
    ask(host.start(load="on-demand"), "idle")
    leave_free(gpu, 40 << 20)
    gpu.build_error, retire = "Cuda Runtime (out of memory)", admission.Admission.retire
    monkeypatch.setattr(admission.Admission, "retire", retire_and_mend)
    assert host.infer("new", x=np.zeros(2, np.float32)).outputs["y"].tolist() == [0, 0]
    assert loaded(host) == {"new"}


def test_a_workspace_that_is_too_small_is_the_budgets_fault_or_the_gpus(tmp_path):
    """In the words of the real TensorRT-RTX, which test_build.py provokes."""
    write_model(tmp_path, "m", two_layers())
    with doubled(build_error="OutOfMemory (Requested size was 999000000 bytes.)") as gpu:
        with pytest.raises(TrtserveError, match=r"workspace of 99.* Raise --memory-budget"):
            compile_only(tmp_path)
        gpu.neighbour_bytes = gpu.cards[0].free_bytes - (50 << 20)
        with pytest.raises(DeviceFullError, match="all that the GPU has free"):
            compile_only(tmp_path)


def test_reading_a_plan_on_a_full_gpu_blames_the_gpu(tmp_path):
    write_model(tmp_path / "source", "m", two_layers())
    with doubled() as gpu:
        compiled, _ = compile_only(tmp_path / "source")
        (tmp_path / "plans").mkdir()
        (compiled.folder / "model.plan").rename(tmp_path / "plans" / "m.plan")
        gpu.neighbour_bytes = gpu.cards[0].free_bytes
        with pytest.raises(DeviceFullError, match="can't be read: the GPU ran out of memory"):
            compile_only(tmp_path / "plans")


@pytest.mark.parametrize(
    ("number", "kind", "words"),
    [
        (11, DeviceError, r"crashed \(Segmentation fault\) while starting the builder"),
        (9, OutOfMemoryError, "killed while starting the builder"),
    ],
)
def test_a_crash_says_what_the_library_was_doing(tmp_path, number, kind, words):
    write_model(tmp_path, "m", two_layers(), {"plugins": ["lib.so"]})
    source = b"int raise(int); __attribute__((constructor)) void f(void) { raise(%d); }" % number
    command = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", tmp_path / "m" / "lib.so"]
    subprocess.run(command, input=source, check=True)
    with doubled(), pytest.raises(kind, match=words):
        compile_only(tmp_path)


@pytest.mark.parametrize("backend", ["tensorrt", "tensorrt-rtx"])
def test_in_exclusive_process_mode_models_build_and_plans_load(host, gpu, tmp_path, backend):
    gpu.compute_mode = EXCLUSIVE_PROCESS
    host.add("built", "g (float[N] x) => (float[N] y) {y = Neg(x)}", precision="fp16")
    settings = {"backend": backend, "cache_dir": tmp_path / "cache"}
    assert host.start(**settings).infer("built", x=np.float32([2])).outputs["y"] == pytest.approx(
        [-2], 0.01
    )
    (plan,) = (tmp_path / "cache").glob("*/*/files/model.plan")
    (host.folder / "prebuilt.plan").write_bytes(plan.read_bytes())
    assert host.start(**settings).infer("prebuilt", x=np.float32([2])).outputs[
        "y"
    ] == pytest.approx([-2], 0.01)
    host.close()
    # `build` holds no context, so its child can have the GPU.
    flags = ["--device", "cuda:0", "--backend", backend, "--cache-dir", tmp_path / "other"]
    assert run_command("build", host.folder, *flags).returncode == 0


def test_in_exclusive_process_mode_a_failed_build_has_its_cause(host, gpu):
    gpu.compute_mode, gpu.build_error = EXCLUSIVE_PROCESS, "Cuda Runtime (a launch has failed)"
    host.add("m", "g (float[N] x) => (float[N] y) {y = Cosh(x)}")
    with pytest.raises(DeviceError, match="a launch has failed"):
        host.start()
