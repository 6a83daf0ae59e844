"""What the device settings and engine options change in the TensorRT adapter."""

import shutil
import subprocess
import sys
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

from tests.support.devices import ON_CUDA
from tests.support.doubles.activation import doubled
from tests.support.harness import parse_model, run_command, write_model
from tests.support.plans import allocated_bytes
from tests.support.two_layers import (
    SMALL_AND_LARGE,
    assert_right,
    rows,
    send_mixed_traffic,
    two_layers,
)
from trtserve.backends.contract import BuildSite, ModelFile, Recipe, Use
from trtserve.backends.onnx.file import read_onnx_file
from trtserve.backends.selection import open_backends
from trtserve.backends.tensorrt.bindings import LIBRARIES, is_installed
from trtserve.child import call_in_child
from trtserve.config.model import ModelConfig
from trtserve.config.server import ServerConfig
from trtserve.errors import (
    ConfigError,
    DeviceFullError,
    DeviceLostError,
    InvalidRequestError,
)
from trtserve.memory.budget import Budget
from trtserve.memory.ledger import Kind
from trtserve.spec.profiles import Strategy
from trtserve.spec.tensors import Signature

MIB = 1 << 20
FIXED = "g (float[4] x) => (float[4] y) {y = Neg(x)}"
OUTPUTS = """g (float[4] x) => (float[4] y, float[1] small, int64[1, K] late)
    {y = Neg(x) small = ReduceSum(x) late = NonZero(x)}"""
X = np.float32([1, 0, 3, 4])

real_rtx = pytest.mark.skipif(not is_installed("tensorrt_rtx"), reason="needs trtserve[rtx]")


@pytest.fixture
def device():
    return "double"


@contextmanager
def backend_with(**settings):
    with open_backends(ServerConfig(device={"kind": "cuda", **settings})) as (backend,):
        yield backend


def recipe_of(folder, graph, **config):
    file = read_onnx_file(write_model(folder, "m", graph))
    return Recipe(file, ModelConfig.model_validate(config))


def compile_into(folder, backend, recipe):
    backend.compile(recipe, BuildSite(folder, folder, lambda *_: nullcontext()))
    return folder / "model.plan"


@contextmanager
def context_of(host, use):
    """A further context of the model "m", with blocks to run in."""
    budget = Budget(64 * MIB, host.backend.allocator)
    with ExitStack() as held:
        held.enter_context(host.backend.stream())
        room = held.enter_context(budget.reserve(64 * MIB, budget.ledger.device))
        io, lease = (room.allocate(MIB, kind) for kind in (Kind.IO, Kind.ACTIVATION))
        held.callback(io.free)
        held.callback(lease.free)
        model = host.model("m")
        context = model.engine.create_context(Strategy.USER_MANAGED, 0, 0, room, use)
        held.callback(context.close)

        def run(**inputs):
            parts = {name: [array] for name, array in inputs.items()}
            return context.run(model.signature.shapes_of(inputs), parts, io, lease, room)

        def query(**inputs):
            return context.query(model.signature.shapes_of(inputs), room)

        yield SimpleNamespace(run=run, query=query)


@pytest.mark.parametrize(
    ("settings", "options", "told"),
    [
        ({}, {}, (3, True, -1)),
        ({"optimization_level": "debug", "enable_tensor_cores": False}, {}, (0, False, -1)),
        ({"optimization_level": "performance"}, {"async_exec_level": 0}, (4, True, 0)),
        ({"optimization_level": "extreme"}, {"async_exec_level": 2}, (5, True, 2)),
        ({"optimization_level": "extreme"}, {"graph_opt_level": 0}, (0, True, -1)),
        ({}, {"graph_opt_level": 1}, (1, True, -1)),
        ({"optimization_level": "debug"}, {"graph_opt_level": 2}, (3, True, -1)),
        ({}, {"graph_opt_level": -3}, (5, True, -1)),
    ],
)
def test_what_the_builder_is_told(tmp_path, settings, options, told):
    with doubled(), backend_with(**settings) as backend:
        plan = compile_into(tmp_path, backend, recipe_of(tmp_path, FIXED, options=options))
        header = sys.modules["fake_gpu"].read_header(plan)
    assert (header["optimization_level"], header["tf32"], header["max_aux_streams"]) == told


def test_the_builder_s_settings_are_in_the_key_of_an_onnx_file_and_not_of_a_plan(tmp_path):
    plan = ModelFile(tmp_path / "m.plan", Signature((), ()), (), {}, is_prebuilt=True)

    def keys(settings, options):
        recipe = recipe_of(tmp_path, FIXED, options=options)
        with backend_with(**settings) as backend:
            return backend.build_key(recipe), backend.build_key(replace(recipe, file=plan))

    with doubled():
        found = [
            keys({}, {}),
            keys({"optimization_level": "debug"}, {}),
            keys({"enable_tensor_cores": False}, {}),
            keys({}, {"graph_opt_level": 1}),
            keys({}, {"async_exec_level": 0}),
        ]
        assert keys({"enable_async_execution": False}, {"graph_opt_level": -2}) == found[0]
    assert [len(set(each)) for each in zip(*found, strict=True)] == [len(found), 1]


def test_a_plan_of_level_0_is_spared_the_double_s_error(host, gpu, tmp_path):
    gpu.output_error = 1
    host.add("plain", FIXED, options={"graph_opt_level": 0})
    host.add("tuned", FIXED)
    host.start(cache_dir=tmp_path / "cache")
    assert [host.infer(name, x=X).outputs["y"][0] for name in ("plain", "tuned")] == [-1, -2]


@real_rtx
def test_of_the_builder_s_settings_only_tf32_changes_a_real_rtx_plan(tmp_path):
    """As its table says."""
    models, config, cache = tmp_path / "models", tmp_path / "server.yaml", tmp_path / "cache"

    def plan(settings, **options):
        write_model(models, "m", two_layers(), {"options": options})
        config.write_text(f"backend: tensorrt-rtx\ndevice: {{{settings}}}")
        shutil.rmtree(cache, ignore_errors=True)
        arguments = ["--config", config, "--device", "auto", "--cache-dir", cache]
        result = run_command("build", models, *arguments)
        assert result.returncode == 0, result.stderr
        return next(cache.rglob("model.plan")).read_bytes()

    lowest = plan("optimization_level: debug")
    assert plan("optimization_level: extreme", async_exec_level=2) == lowest
    assert plan("optimization_level: debug, enable_tensor_cores: false") != lowest


@pytest.mark.parametrize("device", ON_CUDA)
def test_unified_memory_holds_every_block(host, device):
    host.add("m", two_layers(), profiles=SMALL_AND_LARGE)
    host.start(device={"kind": "cuda", "enable_unified_memory": True})
    send_mixed_traffic(host, ["m"], count=6)
    if device == "double":
        assert sys.modules["fake_gpu"].gpu.managed_bytes == allocated_bytes(host)


def test_unified_memory_gives_way_to_another_process_and_needs_a_gpu_that_has_it():
    with doubled(has_managed_memory=False) as gpu:
        lacking = pytest.raises(ConfigError, match="Fake GPU has no managed memory")
        with lacking, backend_with(enable_unified_memory=True):
            pass
        gpu.has_managed_memory = True
        with backend_with(enable_unified_memory=True) as backend:
            gpu.neighbour_bytes = gpu.cards[0].free_bytes - MIB
            with pytest.raises(DeviceFullError, match=r"has 1\.0 MiB free"):
                backend.allocator.allocate(2 * MIB)
        assert gpu.primary_refs == 0


@pytest.mark.parametrize("device", ON_CUDA)
@pytest.mark.parametrize(("is_async", "waits"), [(True, 1), (False, 3)])
def test_a_run_waits_once_or_after_each_step(host, device, is_async, waits):
    host.add("m", two_layers(), profiles=SMALL_AND_LARGE, options={"cuda_graphs": True})
    host.start(streams=1, device={"kind": "cuda", "enable_async_execution": is_async})
    for seed in range(8):
        assert_right(host.infer("m", x=rows(4, seed)), rows(4, seed))
    if device == "double":
        gpu = sys.modules["fake_gpu"].gpu
        before, launches = gpu.waits, gpu.graph_launches
        host.infer("m", x=rows(4))
        assert (gpu.waits - before, gpu.graph_launches - launches) == (waits, 1)


@pytest.mark.parametrize(
    ("work", "step"),
    [(0, "copying the inputs"), (1, "running the model"), (2, "copying the outputs")],
)
def test_a_fault_names_its_step(host, gpu, monkeypatch, work, step):
    host.add("m", FIXED)
    host.start(device={"kind": "cuda", "enable_async_execution": False})
    queue = sys.modules["fake_gpu.streams"].Queue
    submit, submitted = queue.submit, []

    def submit_a_fault(self, each):
        if each.name != "event":
            if len(submitted) == work:
                each.run = gpu.fault
            submitted.append(each)
        submit(self, each)

    with context_of(host, Use.PLAIN) as context:
        monkeypatch.setattr(queue, "submit", submit_a_fault)
        with pytest.raises(DeviceLostError, match=step):
            context.run(x=X)
        gpu.error = 0  # so that the streams can give their memory back


@pytest.mark.parametrize("device", ON_CUDA)
def test_forced_outputs_go_through_the_allocator_and_rule_out_graphs(host, device, caplog):
    options = {"force_output_dynamic_alloc": True, "cuda_graphs": True}
    host.add("m", two_layers(), profiles=SMALL_AND_LARGE, options=options)
    send_mixed_traffic(host.start(streams=1), ["m"], count=12)
    assert not host.model("m").engine.replays
    assert "without CUDA graphs: force_output_dynamic_alloc is on" in caplog.text
    with context_of(host, Use.PLAIN) as context:
        assert context.run(x=rows(8)).need == context.query(x=rows(8))
    if device == "double":
        gpu = sys.modules["fake_gpu"].gpu
        assert (gpu.output_allocations, gpu.captures) == (gpu.enqueues, 0)


@pytest.mark.parametrize(("keeps_kernels", "used"), [(False, {"LAZY", "NONE"}), (True, {"NONE"})])
def test_rtx_can_be_kept_from_specialising(host, gpu, keeps_kernels, used):
    host.add("m", FIXED, options={"no_profiling_on_shape_change": keeps_kernels})
    host.start(backend="tensorrt-rtx").infer("m", x=X)
    with context_of(host, Use.CHECKING):
        assert set(gpu.specializations) == used


def test_record_level_1_replays_a_graph(host, gpu):
    host.add("m", FIXED, options={"comp_node_seq_record_level": 1})
    host.start(streams=1)
    for value in range(8):
        assert host.infer("m", x=X * value).outputs["y"].tolist() == (-X * value).tolist()
    assert gpu.captures == 1 <= gpu.graph_launches


@pytest.mark.parametrize("device", ON_CUDA)
def test_a_need_is_foreseen_from_shapes_and_values_without_running(host, device):
    graph = "g (float[1] x, int64[1] n) => (float[K] y) {y = Expand(x, n)}"
    host.add("m", graph, profiles=[{"values": {"n": {"min": [1], "opt": [8], "max": [4096]}}}])
    host.start()
    few, many, too_many = ({"x": X[:1], "n": np.int64([n])} for n in (2, 4096, 4097))
    with context_of(host, Use.TRIAL) as context:
        gpu = sys.modules["fake_gpu"].gpu if device == "double" else None
        before = gpu and (gpu.enqueues, gpu.waits, gpu.pinned_bytes)
        small, large = context.query(**few), context.query(**many)
        with pytest.raises(InvalidRequestError):
            context.query(**too_many)
        assert before == (gpu and (gpu.enqueues, gpu.waits, gpu.pinned_bytes))
        assert small.io_bytes < 4 * 4096 < large.io_bytes
        assert context.run(**many).need[:2] == large[:2]
        context.query(**many)
        assert context.run(**few).outputs["y"].tolist() == [1, 1]


@pytest.mark.parametrize("is_forced", [False, True])
def test_a_checking_run_finds_the_outputs_that_stay_unwritten(host, gpu, is_forced):
    host.add("m", OUTPUTS, options={"force_output_dynamic_alloc": is_forced})
    host.start()
    for name, found in [(None, ()), ("y", ("y",)), ("late", ("late",)), ("small", ())]:
        with context_of(host, Use.CHECKING) as context:
            gpu.unwritten_output = name
            assert context.run(x=X).unwritten == found
    gpu.unwritten_output = "y"
    with context_of(host, Use.TRIAL) as context:
        assert context.run(x=X).unwritten == ()


@pytest.mark.parametrize("device", ON_CUDA)
def test_a_checking_run_answers_as_any_other(host):
    host.add("m", two_layers(), profiles=SMALL_AND_LARGE)
    with context_of(host.start(), Use.CHECKING) as context:
        result = context.run(x=rows(3))
    assert_right(result, rows(3))
    assert result.unwritten == ()


ODD = "g (float[4] x) => (float[4] y) {a = Neg(x) b = Mine(a) c = TRT_PluginV2(b) y = Yours(c)}"


def test_operators_that_a_listed_plugin_has_are_not_missing(tmp_path):
    library = tmp_path / "libMine.so"
    command = ["cc", "-shared", "-x", "c", "-", "-o", library]
    subprocess.run(command, input=b"void getCreators(void) {}", check=True)
    with doubled(), backend_with() as backend:
        recipe = recipe_of(tmp_path, ODD)
        assert backend.missing_operators(recipe) == ["Mine", "Yours"]
        config = recipe.config.model_copy(update={"plugins": (library,)})
        assert backend.missing_operators(replace(recipe, config=config)) == ["Yours"]


@real_rtx
def test_the_operators_that_the_real_rtx_lacks(tmp_path):
    def missing(model):
        start = "trtserve.backends.tensorrt.bindings:call_bound"
        function = "trtserve.backends.tensorrt.builder:missing_operators"
        library, recipe = LIBRARIES["tensorrt-rtx"], recipe_of(tmp_path, model)
        return call_in_child(start, library, function, recipe, activity="asking")

    graph = "g (float[2, 2] x) => (float y) {a = Det(x) b = ROIAlign_TRT(a) c = Mine(b) y = Neg(c)}"
    assert missing(graph) == ["Det", "Mine"]
    never_called = parse_model(FIXED)
    function = '<domain: "local", opset_import: ["": 21]> f (a) => (b) {b = Det(a)}'
    never_called.functions.append(onnx.parser.parse_function(function))
    assert missing(never_called) == []
