"""Which library and GPU are chosen, and what is said to install. On the double, unless `real`."""

import json
import re
import sys
import tomllib
from importlib import import_module

import numpy as np
import pytest
from packaging.requirements import Requirement

from tests.support.devices import WITHOUT_PYCUDA
from tests.support.doubles.activation import doubled
from tests.support.harness import run_command, serving, write_model
from tests.support.paths import ROOT
from tests.support.two_layers import assert_right, rows, two_layers
from trtserve.backends.selection import open_backends, open_compilers
from trtserve.backends.tensorrt.bindings import LIBRARIES, is_installed
from trtserve.config.server import ServerConfig
from trtserve.errors import ConfigError
from trtserve.spec.profiles import Strategy

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]
MODULES = {"tensorrt": "tensorrt", "rtx": "tensorrt_rtx", "lean": "tensorrt_lean"}
PASCAL, VOLTA, HOPPER, BLACKWELL = (6, 1), (7, 0), (9, 0), (12, 0)
NEGATE = "g (float[N, 2] x) => (float[N, 2] y) {y = Neg(x)}"


def installed(*extras, without=(), **knobs):
    absent = [module for extra, module in MODULES.items() if extra not in extras]
    return doubled(absent=[*absent, "pycuda", *without], **knobs)


def chosen(device="auto", needs_builder=False, **settings):
    """The library, and its devices."""
    config = ServerConfig(device=device, **settings)
    with open_backends(config, needs_builder=needs_builder) as backends:
        return backends[0].capabilities.name, *(each.device.id for each in backends)


def cards(*capabilities):
    devices = [{"compute_capability": each} for each in capabilities]
    return {"device_count": len(devices), "devices": devices}


def need_real(module):
    if not is_installed(module):
        pytest.skip(f"needs {module}")
    if import_module("trtserve.backends.tensorrt.choice").has_gpu():
        pytest.skip("needs a machine with no GPU")


@pytest.fixture(autouse=True)
def _logs(caplog):
    caplog.set_level("INFO")


# What is installed, the machine, the objection, and the install that mends it.
UNFIT = [
    ("rtx", {"driver_version": 12080}, "driver 580 or later.*CUDA 12.8", "'.[rtx-cu12]'"),
    ("lean", {"driver_version": 12080}, "driver 580 or later", "'.[lean-cu12]'"),
    ("tensorrt", {"driver_version": 12020}, "driver 580 or later", "'.[tensorrt-cu12]'"),
    (
        "tensorrt",
        {"driver_version": 12000, "cuda_major": 12},
        "driver 535 or later",
        "'.[tensorrt-cu12]' 'tensorrt-cu12<11'",
    ),
    ("rtx", cards(HOPPER), r"8\.9, 12\.0 or 12\.1.*capability 9\.0", "'.[tensorrt]'"),
    ("rtx", cards(HOPPER) | {"driver_version": 12080}, "9.0", "'.[tensorrt-cu12]'"),
    ("rtx", cards((10, 0)), "capability 10.0", "'.[tensorrt]'"),
    ("rtx", cards(VOLTA), "capability 7.0", "'.[tensorrt-cu12]' 'tensorrt-cu12<10.5'"),
    ("lean", cards(VOLTA), "7.5 or higher", "'.[lean-cu12]' 'tensorrt-lean-cu12<10.5'"),
    (
        "tensorrt",
        cards(BLACKWELL) | {"version": "10.7.0", "cuda_major": 12},
        "first release for Blackwell",
        "'.[tensorrt]'",
    ),
    ("tensorrt", cards(PASCAL), "7.5 or higher.*No release of TensorRT", None),
    ("tensorrt", {"driver_version": 11080, "cuda_major": 12}, "Upgrade the driver", None),
    ("tensorrt", {"compute_mode": 2}, "prohibits its use", None),
    ("tensorrt", {"compute_mode": 3, "owner_pid": 1}, "exclusive-process mode, and isn't", None),
]


@pytest.mark.parametrize(("extra", "machine", "objection", "install"), UNFIT)
def test_a_gpu_that_cannot_work_is_refused_before_the_library_loads(
    caplog, extra, machine, objection, install
):
    with installed(extra, **machine):
        assert chosen() == ("onnxruntime", "cpu")
        (warning,) = (each.message for each in caplog.records if each.levelname == "WARNING")
        assert re.match(f"device auto: chose the CPU, because .*{objection}", warning)
        assert re.findall("pip install (.*)`", warning) == ([install] if install else [])
        with pytest.raises(ConfigError, match=f"cuda:0 can't be used: .*{objection}"):
            chosen("cuda:0")
        assert MODULES[extra] not in sys.modules
    assert not install or re.search(r"\[(.*)\]", install)[1] in EXTRAS


@pytest.mark.parametrize(
    ("extra", "machine"),
    [
        ("rtx", {"driver_version": 12080, "cuda_major": 12}),
        ("rtx", cards((7, 5)) | {"cuda_major": 12}),
        ("lean", cards(HOPPER)),
        ("tensorrt", {"compute_mode": 3}),
        ("tensorrt", cards(VOLTA) | {"version": "10.4.0", "cuda_major": 12}),
        ("tensorrt", {"version": "10.16.1.11", "cuda_major": 12, "driver_version": 12000}),
        ("tensorrt", cards(BLACKWELL) | {"version": "10.8.0.43", "cuda_major": 12}),
        ("tensorrt", {"cuda_major": None}),
        ("rtx", {"cuda_major": None}),
        ("rtx", {"rtx_version": "1.8.0.1"}),
    ],
)
def test_a_gpu_that_fits_is_taken(caplog, extra, machine):
    name = MODULES[extra].replace("_", "-")
    with installed(extra, **machine):
        assert chosen() == (name, "cuda:0")
    assert re.search(f"chose cuda:0, Fake GPU .* through cuda-bindings, with {name} 1", caplog.text)
    assert "WARNING" not in caplog.text


def test_the_twin_of_an_installed_wheel_comes_after_its_removal(caplog):
    with installed("rtx", driver_version=12080):
        chosen()
    assert "`pip uninstall -y tensorrt-rtx-cu13-libs && pip install '.[rtx-cu12]'`" in caplog.text


def test_the_next_library_is_taken_if_the_first_does_not_fit(caplog):
    with installed("tensorrt", "rtx", version="10.7.0", cuda_major=12, **cards(BLACKWELL)):
        assert chosen() == ("tensorrt-rtx", "cuda:0")
    assert "tensorrt 10.7.0 for CUDA 12 is older than" in caplog.text
    with installed("tensorrt", "rtx", version="10.2.0", cuda_major=12):
        assert chosen() == ("tensorrt-rtx", "cuda:0")
    assert "tensorrt 10.2.0 is too old" in caplog.text


def test_auto_takes_the_lean_runtime_only_where_there_may_be_plans(caplog):
    with installed("rtx", "lean", **cards(HOPPER)):
        assert chosen() == ("tensorrt-lean", "cuda:0")
        assert chosen(needs_builder=True) == ("onnxruntime", "cpu")
    assert re.search(r"ONNX files, .* 12\.1, and .*pip install '\.\[tensorrt\]'", caplog.text)


def test_rtx_is_tried_on_a_gpu_that_it_does_not_list_only_if_both_are_named(caplog):
    with installed("rtx", **cards(HOPPER)) as gpu:
        with pytest.raises(ConfigError, match=r"capability 9\.0"):
            chosen(backend="tensorrt-rtx")
        assert chosen("cuda:0", backend="tensorrt-rtx") == ("tensorrt-rtx", "cuda:0")
        assert "It is tried because --device and --backend ask for it" in caplog.text
        gpu.driver_version = 12080
        with pytest.raises(ConfigError, match="driver 580"):
            chosen("cuda:0", backend="tensorrt-rtx")


def test_rtx_builds_for_other_gpus_beside_one_that_it_cannot_use(caplog):
    config = ServerConfig(device="auto", backend="tensorrt-rtx")
    with installed("rtx", **cards(HOPPER)), open_compilers(config, []) as (compiler,):
        assert compiler.gauges() is None
    assert "the plans are built with no GPU, because tensorrt-rtx 1.7" in caplog.text


def test_each_of_several_gpus_is_checked(caplog):
    several = {"enable_multi_gpu": True}
    with installed("rtx", **cards(PASCAL, (8, 6), HOPPER, (8, 9))):
        assert chosen() == ("tensorrt-rtx", "cuda:1")
        assert "cuda:0 is Fake GPU (compute capability 6.1)" in caplog.text
        assert chosen(several) == ("tensorrt-rtx", "cuda:1", "cuda:3")
        assert chosen(several | {"kind": "cuda"}) == ("tensorrt-rtx", "cuda:1", "cuda:3")
        assert chosen(several | {"preferred_gpu_ids": [3, 2]}) == ("tensorrt-rtx", "cuda:3")
        assert chosen({"device_id": 2}) == ("onnxruntime", "cpu")
        for named in ({"device_id": 2}, {"preferred_gpu_ids": [3, 2]}):
            with pytest.raises(ConfigError, match="cuda:2 is Fake GPU"):
                chosen(several | named | {"kind": "cuda"})


def test_of_two_libraries_the_one_that_fits_more_gpus_is_taken():
    machine = cards((8, 6), BLACKWELL) | {"version": "10.7.0", "cuda_major": 12}
    with installed("tensorrt", "rtx", **machine):
        assert chosen({"enable_multi_gpu": True}) == ("tensorrt-rtx", "cuda:0", "cuda:1")


def test_a_missing_library_is_named_with_the_line_for_this_driver():
    with installed("tensorrt", driver_version=12080), pytest.raises(ConfigError) as caught:
        chosen("cuda:0", backend="tensorrt-rtx")
    assert "not installed. In a clone of trtserve, run `pip install '.[rtx-cu12]'`" in str(
        caught.value
    )


def test_a_pycuda_that_does_not_import_is_passed_over_with_a_warning(caplog):
    with doubled(absent=["pycuda.driver"]):
        assert chosen() == ("tensorrt", "cuda:0")
        with pytest.raises(ConfigError, match=r"device\.cuda_layer: pycuda\.driver can't be"):
            chosen({"cuda_layer": "pycuda"})
    assert "cuda-bindings takes the place of pycuda, because pycuda.driver can't" in caplog.text


@pytest.mark.parametrize("device", [WITHOUT_PYCUDA])
def test_models_are_served_without_pycuda(host, gpu):
    for strategy in Strategy:
        host.add(strategy, two_layers(), strategy=strategy, options={"cuda_graphs": True})
    host.start(streams=1)
    for strategy in [*Strategy] * 6:
        assert_right(host.infer(strategy, x=rows(3)), rows(3))
    assert gpu.calls["cuMemcpyHtoDAsync"] > gpu.graph_launches > 0
    host.close()
    assert (gpu.used_bytes, gpu.pinned_bytes, gpu.primary_refs) == (0, 0, 0)


@pytest.mark.parametrize("library", LIBRARIES.values(), ids=LIBRARIES)
@pytest.mark.parametrize(("suffix", "cuda_major"), [("", 13), ("-cu12", 12)])
def test_each_extra_has_all_that_serving_imports_for_one_cuda(library, suffix, cuda_major):
    needs = {each.name: each for each in map(Requirement, EXTRAS[library.extra + suffix])}
    assert needs.keys() == {library.name + suffix, "cuda-bindings", "nvidia-ml-py"}
    admitted = needs["cuda-bindings"].specifier.filter(["12.9.5", "13.9.5", "14.9.5"])
    assert list(admitted) == [f"{cuda_major}.9.5"]


def test_a_plain_install_says_what_to_install_and_builds_for_the_cpu(tmp_path):
    path = write_model(tmp_path, "m", NEGATE)
    with installed(without=["cuda", "pynvml"]):
        built = run_command("build", path, "--device", "auto")
        report = run_command("doctor", "--device", "cuda:0")
    assert "with onnxruntime" in built.stdout
    assert "chose the CPU, because tensorrt is not installed" in built.stderr
    assert report.returncode == 1
    assert re.search(r"GPU\n.*'\.\[tensorrt\]'.*older than 580.*'\.\[tensorrt-cu12", report.stdout)


def test_doctor_gives_the_line_for_an_old_driver_and_tests_the_cpu_with_batching():
    with installed("rtx", driver_version=12080):
        report = run_command("doctor", "--device", "auto")
    assert report.returncode == 0, report.stdout
    assert re.search(r"To serve on a GPU\n.*pip install '\.\[rtx-cu12\]'", report.stdout)
    assert "all that is missing" not in report.stdout
    assert re.search(r"with batching +ok: 48 of 48 .* [1-9]\d* shared a run", report.stdout)
    assert "No GPU was tested" in report.stdout


def test_the_driver_is_said_to_be_all_that_is_missing_only_if_it_is():
    def verdict():
        inventory = import_module("trtserve.backends.tensorrt.inventory")
        return inventory.what_is_missing(ServerConfig())

    with installed("rtx", without=["pynvml"], has_driver=False):
        assert verdict().startswith("pynvml is not installed")
    need_real("tensorrt_rtx")
    assert re.match("The NVIDIA driver is all that is missing.*driver 5[0-9]+ or", verdict())


@pytest.mark.parametrize("name", ["tensorrt-rtx", "tensorrt-lean"])
def test_a_real_library_that_is_asked_says_that_it_lacks_a_driver(name):
    compatibility = import_module("trtserve.backends.tensorrt.compatibility")
    library = LIBRARIES[name]
    need_real(library.module)
    asked = compatibility.call_in_child(
        f"{compatibility.__name__}:ask_library", library, None, activity="asking"
    )
    from_wheels = compatibility.find_installation(library)
    assert (asked.version, asked.refuses_driver) == (from_wheels.version, True)
    assert from_wheels.cuda_major in (12, 13)
    if library.is_rtx:
        assert asked.rtx_capabilities == from_wheels.rtx_capabilities
    gpu = import_module("trtserve.backends.tensorrt.driver").Gpu(0, "A GPU", "", (8, 6), "12.8")
    assert "goes only as far as CUDA 12.8" in asked.objection(gpu)


def test_with_real_rtx_and_no_gpu_build_serves_the_cpu_and_gpus_elsewhere(tmp_path, monkeypatch):
    models, cache = tmp_path / "models", tmp_path / "cache"
    monkeypatch.setenv("TRTSERVE_CACHE_DIR", str(cache))
    monkeypatch.delenv("TRTSERVE_DEVICE")
    write_model(models, "both", NEGATE)
    write_model(models, "text", "g (string[2] x) => (string[2] y) {y = Identity(x)}")
    need_real("tensorrt_rtx")
    built = run_command("build", models)
    assert built.returncode == 0, built.stderr
    assert re.findall(r"(?m)^(\w+) version 1: built with (\S+)", built.stdout) == [
        ("both", "onnxruntime"),
        ("text", "onnxruntime"),
        ("both", "tensorrt-rtx"),
    ]
    assert "not every plan for GPUs was built" in built.stderr
    entries = set(cache.glob("*/*/files"))
    assert json.loads(run_command("check", models, "--json").stdout)["valid"]
    with serving(models) as server:
        assert server.infer("both", {"x": np.ones((1, 2), np.float32)})[0]["y"].sum() == -2
    assert set(cache.glob("*/*/files")) == entries
