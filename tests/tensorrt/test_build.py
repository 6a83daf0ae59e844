"""`trtserve build`: on the real TensorRT-RTX, which needs no GPU, and on the double."""

import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress

import onnx
import psutil
import pytest
from filelock import FileLock

from tests.support.builds import RTX, build, real_rtx
from tests.support.doubles.activation import doubled
from tests.support.harness import TRTSERVE, at_once, parse_model, run_command, serving, write_model
from tests.support.paths import ROOT
from tests.support.triton_tools import until
from tests.support.two_layers import SMALL_AND_LARGE, two_layers
from trtserve.backends.contract import Description
from trtserve.backends.tensorrt.bindings import is_installed

MIB = 1 << 20
ENGINES = ROOT / "engines"


@pytest.fixture
def gpu(cache, monkeypatch):
    monkeypatch.setenv("TRTSERVE_DEVICE", "cuda:0")
    with doubled() as gpu:
        yield gpu


def header(cache):
    newest = max(cache.glob("*/files/model.plan"), key=lambda path: path.stat().st_mtime_ns)
    return sys.modules["fake_gpu"].read_header(newest)


@real_rtx
def test_the_example_builds_into_a_real_plan(cache):
    assert build(ENGINES, *RTX)
    (plan,) = cache.glob("*/files/model.plan")
    assert plan.read_bytes()[:4] == b"vtrt"
    described = Description.read(plan.parent)
    assert plan.stat().st_size > described.weights_bytes > 80 * MIB
    assert [axis.name for axis in described.signature.inputs[0].axes] == [
        "batch_size",
        "sequence_length",
    ]
    assert [ranges["input_ids"][1].max for ranges in described.ranges] == [16, 64, 128, 512]
    assert MIB < described.activation_bytes[0] < described.activation_bytes[3]
    assert not build(ENGINES, *RTX)


@real_rtx
@pytest.mark.parametrize(
    ("graph", "config", "words"),
    [
        (
            "g (float[2] x) => (float[2] y) {a = Neg(x) [odd] y = NoSuchOp(a)}",
            {},
            ["node 'odd' (NoSuchOp)", "lacks the operator", "--device cpu"],
        ),
        (
            "g (float[N, A] a, float[N, B] b) => (float[N, A] y) {y = Add(a, b)}",
            {"profiles": [{"dims": {"A": 3, "B": 5}}]},
            ["can't build it", "min, opt and max shapes", "TensorRT says: broadcast"],
        ),
        (
            "g (float[N] x) => (float[N] y) {y = Neg(x)}",
            {"profiles": [{"dims": {"N": [1, 1, 1 << 31]}}]},
            ["Lower its max"],
        ),
        ("g (double[2] x) => (double[2] y) {y = Neg(x)}", {}, ["lacks FP64"]),
        ("g (float[] x) => (float[] y) {y = Neg(x)}", {}, ["at least its rank"]),
    ],
    ids=["operator", "profile", "huge", "datatype", "rank"],
)
def test_what_rtx_cannot_build_is_named(tmp_path, cache, graph, config, words):
    write_model(tmp_path, "m", graph, config)
    result = run_command("check", tmp_path, "--json", *RTX)
    (model,) = json.loads(result.stdout)["models"]
    assert (result.returncode, model["status"] in ("unsupported", "invalid")) == (1, True)
    assert [word for word in words if word not in model["error"]] == []
    assert "driver version" not in model["error"]
    assert not list(cache.glob("*/files"))


@real_rtx
@pytest.mark.parametrize(
    ("graph", "named"),
    [
        ("g (float[N, T, 4] x) => (float[N, T, 4] y) {y = Neg(x)}", ["'N', 'T'"]),
        ("g (float[3, ?] x) => (float[3, ?] y) {y = Neg(x)}", ["axis 1 of 'x'"]),
        (
            """g (float[1, 1, T] x, int64[3] "to: 0", int64[1] n) => (
                float[A, B, C] y, float[D] z, float[E, F, G] w)
            {y = Transpose(x) one = Constant<value_floats=[1.0]>() z = Expand(one, n)
             w = Expand(one, "to: 0")}""",
            ["'T'", "values of 'to: 0', 'n'"],
        ),
    ],
    ids=["named", "unnamed", "shape-tensors"],
)
@pytest.mark.parametrize("has_folder", [True, False], ids=["folder", "file"])
def test_missing_ranges_come_with_yaml_that_works(tmp_path, cache, graph, named, has_folder):
    given = [{"name": "a", "strategy": "static"}, {"name": "b"}]
    path = write_model(tmp_path, "m", graph, {"profiles": given})
    arguments, config = [tmp_path], tmp_path / "m" / "config.yaml"
    if not has_folder:
        config = tmp_path / "server.yaml"
        config.write_text(json.dumps({"models": {"model": {"profiles": given}}}))
        arguments = [path, "--config", config]
    for names in named:
        error = run_command("build", *arguments, *RTX).stderr
        assert names in error
        assert (str(config) if has_folder else "--config FILE") in error
        config.write_text(error.partition("\n\n")[2])
    assert build(*arguments, *RTX)
    assert "strategy: static" in config.read_text()


@real_rtx
def test_rtx_builds_each_kind_of_model_that_the_backend_suite_runs(tmp_path, cache):
    untied = parse_model("g (float[A] a, float[B] b) => (float[C] y) {y = Concat<axis=0>(a, b)}")
    for value in untied.graph.input:
        value.type.tensor_type.shape.dim[0].dim_param = "?"
    apart = {name: {"min": [n], "opt": [n], "max": [n]} for name, n in (("a", 2), ("b", 3))}
    write_model(tmp_path, "untied", untied, {"profiles": [{"shapes": apart}]})
    write_model(tmp_path, "streamed", two_layers(), {"weight_streaming": "50%"})
    write_model(tmp_path, "fixed", "g (float[2] x, float k) => (float[2] y) {y = Mul(x, k)}")
    write_model(
        tmp_path, "default", "g (float[2] x, float[2] k = {1, 2}) => (float[2] y) {y = Mul(x, k)}"
    )
    onnx.save(two_layers(), tmp_path / "external.onnx", save_as_external_data=True, location="w")
    assert build(tmp_path, *RTX, "--memory-budget", "300MB")
    assert len(list(cache.glob("*/files/model.plan"))) == 5


@real_rtx
def test_a_real_build_is_held_to_its_workspace(tmp_path, cache):
    write_model(tmp_path, "m", two_layers(), {"profiles": [{"dims": {"N": 200_000}}]})
    result = run_command("build", tmp_path, *RTX, "--memory-budget", "20MiB")
    assert result.returncode == 1
    assert "Raise --memory-budget" in result.stderr
    assert "in a workspace of" in result.stderr
    assert build(tmp_path, *RTX, "--memory-budget", "1GiB")


@pytest.mark.parametrize("backend", ["tensorrt-rtx", "tensorrt-lean"])
@pytest.mark.parametrize("command", ["serve", "build", "doctor"])
def test_with_no_gpu_the_real_libraries_neither_crash_nor_use_the_cpu(
    tmp_path, monkeypatch, command, backend
):
    if not is_installed(backend.replace("-", "_")):
        pytest.skip(f"needs {backend}")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    (tmp_path / "m.plan").write_bytes(b"ftrt")
    sources = [] if command == "doctor" else [tmp_path]
    result = run_command(command, *sources, "--device", "cuda:0", "--backend", backend)
    assert result.returncode == (1 if command == "doctor" else 2)
    assert "cuda:0 can't be used" in result.stdout + result.stderr
    assert "NVIDIA driver" in result.stdout + result.stderr


def test_the_key_covers_what_changes_a_plan_and_nothing_else(tmp_path, gpu):
    def rebuilds(model=None, **config):
        write_model(tmp_path, "m", model or two_layers(), {"profiles": SMALL_AND_LARGE} | config)
        return build(tmp_path)

    assert rebuilds()
    renamed = [each | {"name": f"new {each['name']}"} for each in SMALL_AND_LARGE]
    assert not rebuilds(profiles=renamed, strategy="static", options={"cuda_graphs": True})
    assert rebuilds(profiles=SMALL_AND_LARGE[:1])
    assert rebuilds(weight_streaming=True)
    assert rebuilds(allow_host_code=True)
    for number in (1, 2):
        command = ["cc", "-shared", "-x", "c", "-", "-o", tmp_path / "m" / "lib.so"]
        subprocess.run(command, input=b"int version = %d;" % number, check=True)
        assert rebuilds(plugins=["lib.so"])
    assert build(tmp_path, "--force")
    assert rebuilds("g (float[N, 256] x) => (float[N, 256] y) {y = Neg(x)}")
    gpu.version = "10.16.1.11"
    assert rebuilds()
    gpu.compute_capability = (9, 0)
    assert rebuilds()


def test_an_rtx_plan_built_with_no_gpu_serves_on_the_gpus_that_it_targets(tmp_path, cache, gpu):
    write_model(tmp_path, "m", two_layers())
    gpu.has_driver = False
    assert build(tmp_path, *RTX)
    gpu.has_driver = True
    assert not build(tmp_path, *RTX)
    gpu.compute_capability = (7, 5)
    assert build(tmp_path, *RTX)
    assert header(cache)["compute_capabilities"]


def test_a_build_gets_limits_and_the_timings_of_earlier_ones(tmp_path, cache, gpu):
    def rebuild(rows):
        write_model(tmp_path, "m", two_layers(), {"profiles": [{"dims": {"N": rows}}]})
        assert build(tmp_path, "--memory-budget", "100MiB")
        return header(cache)

    first = rebuild(1)
    assert 99 * MIB < first["memory_pool_limits"]["WORKSPACE"] < 100 * MIB
    assert first["memory_pool_limits"]["TACTIC_DRAM"] == 64 * MIB
    assert (first["had_timing_cache"], rebuild(2)["had_timing_cache"]) == (False, True)
    (timings,) = cache.glob("timings-*")
    timings.write_bytes(b"damaged")
    assert (rebuild(3)["had_timing_cache"], rebuild(4)["had_timing_cache"]) == (False, True)


def test_a_damaged_entry_is_rebuilt_even_at_the_same_size(tmp_path, cache, gpu):
    write_model(tmp_path, "m", two_layers())
    assert build(tmp_path)
    (plan,) = cache.glob("*/files/model.plan")
    content = plan.read_bytes()
    plan.write_bytes(content[:-100] + bytes(reversed(content[-100:])))
    assert build(tmp_path)
    assert plan.read_bytes()[-100:] == content[-100:]


def test_two_processes_build_an_entry_once(tmp_path, gpu):
    gpu.build_delay_s = 1
    write_model(tmp_path, "m", two_layers())
    assert sorted(at_once(build, [tmp_path] * 2)) == [False, True]


def test_builds_of_different_models_take_turns(tmp_path, cache, gpu):
    write_model(tmp_path, "m", two_layers())
    cache.mkdir(parents=True)
    command = [*TRTSERVE, "build", tmp_path]
    with (
        FileLock(cache / "builder.lock") as others_build,
        subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process,
    ):
        has_waited = any("waiting for another build" in line for line in process.stderr)
        others_build.release()
        assert process.wait(timeout=60) == 0
    assert has_waited


def test_the_builder_sees_only_the_gpu_that_was_chosen(tmp_path, cache, gpu, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,3")
    write_model(tmp_path, "m", two_layers())
    assert build(tmp_path)
    assert header(cache)["visible_devices"] == "5"


def test_a_build_at_load_leaves_room_for_the_traffic(tmp_path, cache, gpu):
    write_model(tmp_path, "m", two_layers())
    with serving(tmp_path, "--memory-budget", "100MiB"):
        assert 70 * MIB < header(cache)["memory_pool_limits"]["WORKSPACE"] < 75 * MIB


def test_a_file_in_the_place_of_an_entry_is_replaced(tmp_path, cache):
    write_model(tmp_path, "m", two_layers())
    assert build(tmp_path)
    (entry,) = (path.parent for path in cache.glob("*/files"))
    shutil.rmtree(entry)
    entry.write_text("junk")
    assert build(tmp_path)


def test_one_model_that_fails_does_not_stop_the_rest(tmp_path, gpu):
    graph = "g (float[N, T] x) => (float[N, T] y) {y = Neg(x)}"
    write_model(tmp_path, "a", graph, {"profiles": [{"dims": {"N": 1}}]})
    write_model(tmp_path, "b", two_layers())
    result = run_command("build", tmp_path)
    assert result.returncode == 2
    assert "model 'a'" in result.stderr
    checked = json.loads(run_command("check", tmp_path, "--json").stdout)["models"]
    assert [each["status"] for each in checked] == ["needs ranges", "serves"]
    assert "b version 1: built" in result.stdout
    assert "[1..32, 256]" in result.stdout  # the default range of a batch axis


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_build_shows_progress_and_ends_with_its_command(tmp_path, cache, gpu, number):
    import termios

    gpu.build_delay_s = 200
    write_model(tmp_path, "m", two_layers())
    screen, terminal = os.openpty()
    termios.tcsetwinsize(terminal, (24, 100))
    with subprocess.Popen([*TRTSERVE, "build", tmp_path], stderr=terminal) as process:
        os.close(terminal)
        try:
            shown = b""
            while b"0%|" not in shown:
                shown += os.read(screen, 4096)
            (child,) = psutil.Process(process.pid).children()
            process.send_signal(number)
            assert process.wait(timeout=60) == (130 if number == signal.SIGINT else -number)
        finally:
            process.kill()
    with pytest.raises(OSError, match="Input/output"):  # once the child, too, has let go of it
        b"".join(iter(lambda: os.read(screen, 4096), None))
    os.close(screen)
    with suppress(psutil.NoSuchProcess):  # a process closes its files just before it ends
        while child.status() != psutil.STATUS_ZOMBIE:
            os.sched_yield()
    assert bool(list(cache.glob("*.partial"))) == (number == signal.SIGKILL)
    gpu.build_delay_s = 0
    assert build(tmp_path)


def test_a_build_that_is_a_containers_first_process_can_be_stopped(tmp_path, cache, gpu):
    first = ["unshare", "--user", "--map-root-user", "--pid", "--fork", "--kill-child"]
    if not shutil.which("unshare") or subprocess.run([*first, "true"]).returncode:
        pytest.skip("needs unshare, and leave to make a PID namespace")
    gpu.build_delay_s = 200
    write_model(tmp_path, "m", two_layers())
    with subprocess.Popen([*first, "--mount-proc", *TRTSERVE, "build", tmp_path]) as process:
        try:
            until(lambda: list(cache.glob("*.partial")))
            psutil.Process(process.pid).children()[0].terminate()
            assert process.wait(timeout=60) == 128 + signal.SIGTERM
        finally:
            process.kill()


def test_entries_stored_without_digests_still_hit(tmp_path, cache):
    write_model(tmp_path, "m", two_layers())
    assert build(tmp_path)
    (manifest,) = cache.glob("*/manifest.json")
    sizes = json.loads(manifest.read_text())["sizes_bytes"]
    manifest.write_text(json.dumps({"format_version": 1, "sizes_bytes": sizes}))
    assert not build(tmp_path)


def test_a_stored_description_reads_back(tmp_path):
    """This text is the stored format. It must open in every later release."""
    (tmp_path / "description.json").write_text("""{
        "signature": {
            "inputs": [{"name": "to", "datatype": "INT64", "axes": [{"size": 1, "name": null}],
                        "optional": false, "is_shape": true}],
            "outputs": [{"name": "y", "datatype": "FP32", "axes": [{"size": null, "name": "W"}],
                         "optional": false, "is_shape": false}]},
        "ranges": [{"to": [[1, 2, 3]]}], "activation_bytes": [512], "weights_bytes": 64}""")
    described = Description.read(tmp_path)
    assert described.signature.inputs[0].is_shape
    assert described.signature.outputs[0].axes[0].name == "W"
    assert described.ranges[0]["to"][0].max == 3
    assert (described.activation_bytes, described.weights_bytes) == ((512,), 64)


@real_rtx
@pytest.mark.parametrize(("precision", "most_mib"), [("fp16", 45), ("mixed", 45), ("int8", 24)])
def test_the_example_builds_in_lower_precision(tmp_path, cache, precision, most_mib):
    # One profile, since with several the builder keeps some weights in two layouts.
    config = {"precision": precision, "tolerance": 0.5 if precision == "int8" else 0.01}
    config["profiles"] = [{"dims": {"batch_size": [1, 1, 8], "sequence_length": [1, 16, 32]}}]
    (tmp_path / "s.yaml").write_text(json.dumps({"models": {"all-MiniLM-L6-v2": config}}))
    assert build(ENGINES, "--config", tmp_path / "s.yaml", *RTX)
    (plan,) = cache.glob("*/files/model.plan")
    assert plan.read_bytes()[:4] == b"vtrt"
    assert 20 * MIB < Description.read(plan.parent).weights_bytes < most_mib * MIB
