"""The TensorRT adapter against the real Python bindings, with no GPU and no driver.

Every name and argument list is taken from the adapter's source, so there is no list to keep up.
This shows that our calls fit the bindings, and nothing of what TensorRT or a GPU does with them.
"""

import json
import shutil
import sys
from functools import cache
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tests.support.bindings import libraries
from tests.support.bindings.libraries import RELEASES, Release, run, why_unavailable
from tests.support.paths import DOUBLES, ROOT

ADAPTER = ROOT / "server/trtserve/backends/tensorrt"
(NEWEST,) = (release for release in RELEASES if release.name == "11.4")

pytestmark = [
    pytest.mark.usefixtures("package_index"),
    pytest.mark.skipif(bool(why_unavailable()), reason=why_unavailable()),
]
every_release = pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)


def skip_unless_available(release: Release) -> None:
    if reason := why_unavailable(release):
        pytest.skip(reason)


def tool(name: str, *arguments: str | Path, env: dict[str, str] | None = None) -> str:
    """In a process of its own, since the releases share their module names and C++ types."""
    return run(
        sys.executable, "-m", f"tests.support.bindings.{name}", *arguments, env=env, cwd=ROOT
    )


@pytest.fixture(scope="module")
def on_host_driver(tmp_path_factory):
    return libraries.pycuda(tmp_path_factory.mktemp("driver"))


@pytest.fixture(scope="module")
def type_check(on_host_driver, tmp_path_factory):
    stubs = tmp_path_factory.mktemp("stubs")
    for module in ("pycuda.driver", "cuda.bindings.driver", "pynvml"):
        path = stubs / f"{module.replace('.', '/')}.pyi"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(tool("stubs", module, env=on_host_driver))
    for package in ("pycuda", "cuda", "cuda/bindings"):
        (stubs / package / "__init__.pyi").touch()
    # A process uses one library, so objects pass freely between rtx.py and the other modules.
    (stubs / "tensorrt_rtx.pyi").write_text("from tensorrt import *\n")

    @cache
    def check(release: Release, adapter: Path = ADAPTER) -> dict:
        skip_unless_available(release)
        # A new path each time, because mypy may take a file rewritten within a second for the same.
        folder = shutil.copytree(stubs, tmp_path_factory.mktemp("release"), dirs_exist_ok=True)
        stub = tool("stubs", release.module, env=libraries.tensorrt(release))
        (folder / "tensorrt.pyi").write_text(stub)
        found = json.loads(tool("usage", adapter, folder, libraries.CACHE / "mypy"))
        found["problems"] = [each for each in found["problems"] if applies(each, release)]
        return found

    return check


def applies(problem: str, release: Release) -> bool:
    if problem.startswith("rtx.py:"):
        return release.name == "rtx"
    return not (problem.startswith("builder.py:") and release.name == "lean")


def check_callbacks(release: Release, adapter: Path = ADAPTER) -> dict:
    skip_unless_available(release)
    return json.loads(tool("callbacks", adapter, release.module, env=libraries.tensorrt(release)))


@every_release
def test_our_names_and_arguments_exist(type_check, release):
    problems = type_check(release)["problems"]
    assert not problems, "\n".join(problems)


def test_each_optional_name_exists_in_some_release(type_check):
    results = [type_check(each)["optional"] for each in RELEASES if not why_unavailable(each)]
    assert results[0]
    assert not [place for place in results[0] if not any(each.get(place) for each in results)]


@every_release
def test_our_callbacks_are_the_ones_that_tensorrt_calls(release):
    found = check_callbacks(release)
    assert not found["problems"], "\n".join(found["problems"])
    assert {"IGpuAllocator", "IOutputAllocator", "IErrorRecorder"} <= set(found["interfaces"])


PLANTED_MODULE = """
from collections.abc import Callable
from typing import Any

import pycuda.driver as pycuda
import pynvml
from cuda.bindings import driver

from trtserve.backends.tensorrt.bindings import trt


def planted(
    engine: trt.ICudaEngine,
    context: trt.IExecutionContext,
    runtime: trt.Runtime,
    graph: driver.CUgraphExec,
    lost: Any,
    loose: Callable[..., int],
) -> None:
"""
# Each line, and what the complaint about it must say.
PLANTED_LINES = {
    "context.execute_asnyc_v3(0)": "has no attribute",
    "engine.device_memory_size": "has no attribute",
    "trt.BuilderFlag.FP16": "has no attribute",
    "engine.create_execution_context().nothing  # type: ignore": "has no attribute",
    "context.set_device_memory(0)": "Missing positional argument",
    "context.set_tensor_address(0, 'x')": "incompatible type",
    "engine.get_tensor_profile_values('x', 0)": "incompatible type",
    "context.execute_async_v3(stream=0)": "Unexpected keyword",
    "context.set_tensor_address('x', None)": "incompatible type",
    "engine.create_execution_context().set_input_shape([1], 'x')": "No overload",
    "engine.create_execution_context().set_input_shape(lost, [1])": "unknown type",
    "engine.num_io_tensors = 1": "read-only",
    "runtime.gpu_allocator.reallocate": "has no attribute",
    "runtime.error_recorder = trt.Logger()": "Incompatible types",
    "getattr(trt, 'init_libnvinfer_plugins', None)('')": "Missing positional argument",
    "pycuda.Device(0).retain_primary_contxt()": "has no attribute",
    "pycuda.mem_alloc(1, 2)": "Too many arguments",
    "pycuda.memcpy_htod_async(b'', 0)": "incompatible type",
    "driver.cuGraphInstantiate(0)": "Missing positional argument",
    "driver.cuGraphLaunch(0, graph)": "incompatible type",
    "status, free = driver.cuMemGetInfo()": "Too many values",
    "pynvml.nvmlDeviceGetMemoryInfo(0).totl": "has no attribute",
    "lost.anything": "unknown type",
    "loose(1)": "unknown type",
    "context.set_input_shape(lost, [1])": "unknown type",
    "pycuda.pagelocked_empty(1, 'u1').base": "unknown type",
    "return; context.nothing()": "not checked",
}


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(ADAPTER, tmp_path / ADAPTER.name)


def test_planted_faults_are_rejected(type_check, copy):
    lines = ["getattr(engine, 'nothing', None)", *PLANTED_LINES]
    (copy / "planted.py").write_text(PLANTED_MODULE + "".join(f"    {each}\n" for each in lines))
    found = type_check(NEWEST, copy)
    first = PLANTED_MODULE.count("\n") + 1
    assert found["optional"][f"planted.py:{first}: nothing"] is False
    for number, (line, complaint) in enumerate(PLANTED_LINES.items(), first + 1):
        said = [each for each in found["problems"] if each.startswith(f"planted.py:{number}:")]
        assert any(complaint in each for each in said), (line, said)


@pytest.mark.parametrize(
    ("right", "wrong", "complaint"),
    [
        ("def get_num_errors(", "def num_errors(", "has no get_num_errors"),
        ("def deallocate(", "def free(", "has no deallocate"),
        ("def notify_shape(", "def notify_shapes(", "never looks for notify_shapes"),
        ("def phase_finish(self,", "def phase_finish(self, more,", "is called with 1 arguments"),
    ],
)
def test_planted_callbacks_are_rejected(copy, right, wrong, complaint):
    for path in copy.glob("*.py"):
        path.write_text(path.read_text().replace(right, wrong))
    assert any(complaint in each for each in check_callbacks(NEWEST, copy)["problems"])


@pytest.mark.parametrize(
    "module",
    [
        "tensorrt",
        "tensorrt_lean",
        "tensorrt_rtx",
        "pycuda.driver",
        "cuda.bindings.driver",
        "pynvml",
    ],
)
def test_the_doubles_invent_no_name(on_host_driver, module):
    sources = [(module, on_host_driver)]
    if module == "tensorrt":
        full = [each for each in RELEASES if each.wheel and not why_unavailable(each)]
        sources = [(each.module, libraries.tensorrt(each)) for each in full]
    real = {
        name for source, env in sources for name in json.loads(tool("surface", source, env=env))
    }
    on_doubles = libraries.environment(DOUBLES)
    doubled = set(json.loads(tool("surface", module, module, "fake_trt", env=on_doubles)))
    assert doubled
    assert not sorted(doubled - real)


def test_the_cuda_layer_on_the_real_bindings_over_a_double_of_the_driver(on_host_driver, tmp_path):
    report = tmp_path / "report.xml"
    # Uncaptured, so that what pycuda says as it frees things at exit reaches us.
    command = [Path(__file__).with_name("test_cuda.py"), "-m", "gpu", "-s", f"--junitxml={report}"]
    said = run(sys.executable, "-m", "pytest", *command, env=on_host_driver, with_stderr=True)
    counts = ElementTree.parse(report).find("testsuite").attrib
    assert int(counts["tests"]) > 0
    assert counts["skipped"] == "0", said
    assert "PyCUDA WARNING" not in said
    assert "could not be cleaned up" not in said


FAILING_CALLS = """
import sys
from trtserve.backends.tensorrt import cuda, driver
from trtserve.errors import TrtserveError

opened = cuda.Cuda(driver.find_gpu(0), layer=sys.argv[1])
for status in sys.argv[2:]:
    try:
        opened.allocate((1 << 50) + int(status))
    except TrtserveError as error:
        print(type(error).__name__)
opened.close()
"""


@pytest.mark.parametrize("layer", ["pycuda", "cuda-bindings"])
def test_a_status_is_told_from_the_real_bindings_error_alone(on_host_driver, layer):
    """This driver's failures don't last, so a later call can't reveal them."""
    statuses = ["1", "2", "214", "700", "999"]
    said = run(sys.executable, "-c", FAILING_CALLS, layer, *statuses, env=on_host_driver)
    assert said.split() == ["DeviceError", "DeviceFullError", *["DeviceLostError"] * 3]


def test_a_driver_from_before_cuda_12_is_not_taken_for_none(tmp_path):
    source, library = "int cuInit(int flags) { return 0; }", tmp_path / "libcuda.so.1"
    run("gcc", "-shared", "-o", library, "-xc", "-", input=source)
    code = "from trtserve.backends.tensorrt.driver import find_gpu; find_gpu(0)"
    with pytest.raises(AssertionError, match="the NVIDIA driver is older than CUDA 12"):
        run(sys.executable, "-c", code, env=libraries.environment(tmp_path))
