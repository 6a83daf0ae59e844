"""The double of the GPU defers its work, and catches each misuse that it claims to."""

import importlib
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import ml_dtypes
import numpy as np
import onnx
import pytest

from tests.support.doubles.activation import FOLDER, doubled
from tests.support.harness import parse_model

SCALE = "g (float[N,2] x) => (float[N,2] y) <float[2] w = {2, 3}> { y = Mul(x, w) }"
NONZERO = "g (float[N,2] x) => (int64[2,K] y) { y = NonZero(x) }"
RESHAPE = "g (float[N,2] x, int64[2] s) => (float[A,B] y) { y = Reshape(x, s) }"


class Rig:
    """A pushed context, a stream, two device buffers and a pinned one, used correctly."""

    def __init__(self, gpu, folder):
        self.gpu, self.folder, self.errors = gpu, folder, []
        self.cuda = importlib.import_module("pycuda.driver")
        self.driver = importlib.import_module("cuda.bindings.driver")
        self.cuda.init()
        self.cuda.Device(0).retain_primary_context().push()
        self.stream, self.other = self.cuda.Stream(1), self.cuda.Stream(1)
        self.x, self.y, self.block = (self.cuda.mem_alloc(4096) for _ in range(3))
        self.host = self.cuda.pagelocked_empty(16, np.uint8)
        self.use("tensorrt")

    def use(self, library):
        self.trt = importlib.import_module(library)
        errors = self.errors
        self.logger = self.derive("ILogger", log=lambda _, text: errors.append(text))

    def derive(self, base, **methods):
        members = {name: staticmethod(method) for name, method in methods.items()}
        return type("Derived", (getattr(self.trt, base),), members)()

    def build(self, graph=SCALE, streaming=False):
        onnx.save(parse_model(graph), path := self.folder / "model.onnx")
        builder = self.trt.Builder(self.logger)
        network, config = builder.create_network(0), builder.create_builder_config()
        assert self.trt.OnnxParser(network, self.logger).parse(path.read_bytes())
        for most in (4, 64):
            profile = builder.create_optimization_profile()
            profile.set_shape("x", (1, 2), (2, 2), (most, 2))
            profile.set_shape_input("s", (1, 1), (2, 2), (8, 8))
            config.add_optimization_profile(profile)
        if streaming:
            config.set_flag(self.trt.BuilderFlag.WEIGHT_STREAMING)
        return builder.build_serialized_network(network, config)

    def load(self, plan=None, allocator=None):
        runtime = self.trt.Runtime(self.logger)
        runtime.gpu_allocator = allocator
        return runtime.deserialize_cuda_engine(plan or self.build())

    def context(self, strategy="USER_MANAGED", engine=None):
        choice = getattr(self.trt.ExecutionContextAllocationStrategy, strategy)
        context = (engine or self.load()).create_execution_context(choice)
        context.set_input_shape("x", (2, 2))
        context.set_tensor_address("x", int(self.x))
        context.set_tensor_address("y", int(self.y))
        if strategy == "USER_MANAGED":
            context.set_device_memory(int(self.block), 4096)
        return context

    def send(self, values, dtype=np.float32):
        self.host.view(dtype)[: len(values)] = values
        self.cuda.memcpy_htod_async(int(self.x), self.host, self.stream)

    def receive(self, dtype=np.float32):
        self.cuda.memcpy_dtoh_async(self.host, int(self.y), self.stream)
        self.stream.synchronize()
        return self.host.view(dtype).tolist()

    def run(self, context):
        return context.execute_async_v3(self.stream.handle)

    def capture(self, context):
        mode = self.driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        self.driver.cuStreamBeginCapture(self.stream.handle, mode)
        self.run(context)
        status, graph = self.driver.cuStreamEndCapture(self.stream.handle)
        return None if status else self.driver.cuGraphInstantiate(graph, 0)[1]

    def launch(self, graph):
        return self.driver.cuGraphLaunch(graph, self.stream.handle)[0]

    def caught(self, text):
        assert text in self.gpu.misuses[0]
        self.gpu.misuses.clear()


def in_a_thread(function, *arguments):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function, *arguments).result()


@pytest.fixture
def rig(tmp_path):
    with doubled() as gpu:
        rig = Rig(gpu, tmp_path)
        yield rig
        rig.cuda.Context.pop()


def test_work_runs_only_as_far_as_it_is_waited_for(rig):
    context = rig.context()
    rig.send([0, 0, 0, 0])
    rig.host.view(np.float32)[:] = [1, 2, 3, 4]  # The copy has not happened yet.
    assert rig.run(context)
    event = rig.cuda.Event(0).record(rig.stream)
    rig.cuda.memcpy_dtoh_async(rig.host, int(rig.y), rig.stream)
    event.synchronize()
    assert rig.driver.cuStreamQuery(rig.stream.handle) == (600,)
    assert rig.host.view(np.float32).tolist() == [1, 2, 3, 4]
    rig.stream.synchronize()
    assert rig.host.view(np.float32).tolist() == [2, 6, 6, 12]


def test_a_graph_replays_on_new_data(rig):
    context = rig.context()
    rig.run(context)
    graph = rig.capture(context)
    rig.send([1, 1, 2, 2])
    assert rig.launch(graph) == 0
    assert rig.receive() == [2, 3, 4, 6]
    assert (rig.gpu.enqueues, rig.gpu.captures, rig.gpu.graph_launches) == (1, 1, 1)
    rig.gpu.fail_captures = True
    assert rig.capture(context) is None


def test_bf16(rig):
    plan = rig.build("g (bfloat16[N,2] x) => (bfloat16[N,2] y) { y = Add(x, x) }")
    context = rig.context(engine=rig.load(plan))
    rig.send([1, 2, 3, 4], ml_dtypes.bfloat16)
    rig.run(context)
    assert rig.receive(ml_dtypes.bfloat16)[:4] == [2, 4, 6, 8]


def test_shape_tensors_are_read_from_the_host(rig):
    context = rig.context(engine=rig.load(rig.build(RESHAPE)))
    assert context.infer_shapes() == ["s"]
    shape = np.array([4, 1])
    context.set_tensor_address("s", shape.ctypes.data)
    assert context.get_tensor_shape("y") == (4, 1)
    rig.run(context)
    graph = rig.capture(context)
    rig.stream.synchronize()
    shape[:] = 3
    with pytest.raises(RuntimeError):
        context.infer_shapes()
    assert not rig.run(context)
    assert rig.launch(graph) != 0
    rig.caught("stale graph")


def test_data_dependent_outputs_and_a_context_shared_by_threads(rig):
    context = rig.context(engine=rig.load(rig.build(NONZERO)))
    assert context.get_tensor_shape("y") == (2, -1)
    shapes, addresses = [], [0, int(rig.y), int(rig.y)]
    allocator = rig.derive(
        "IOutputAllocator",
        reallocate_output=lambda *_: addresses.pop(0),
        notify_shape=lambda _, dims: shapes.append(tuple(dims)),
    )
    context.set_output_allocator("y", allocator)
    rig.send([0, 0, 5, 0])
    assert [rig.run(context), rig.run(context)] == [False, True]
    assert (shapes, rig.receive(np.int64)) == ([(2, 1)], [1, 0])
    assert rig.capture(context) is None
    allocator.notify_shape = lambda *_: in_a_thread(context.set_input_shape, "x", (1, 2))
    rig.run(context)
    rig.stream.synchronize()
    rig.caught("two threads")


@pytest.mark.parametrize(
    ("switch", "calls"),
    [("new_then_free", "+-+-"), ("free_then_new", "-+-+"), ("never_shrinks", "+-")],
)
def test_memory_goes_through_the_allocator_and_comes_back(rig, switch, calls):
    rig.gpu.switch, held, seen = switch, {}, []

    def allocate(size, alignment, flags):
        block = rig.cuda.mem_alloc(size)
        held[int(block)] = block
        seen.append("+")
        return int(block)

    def deallocate(address):
        held.pop(address).free()
        seen.append("-")
        return True

    allocator = rig.derive("IGpuAllocator", allocate=allocate, deallocate=deallocate)
    context = rig.context("ON_PROFILE_CHANGE", rig.load(allocator=allocator))
    seen.clear()
    for profile in (1, 0):
        context.set_optimization_profile_async(profile, rig.stream.handle)
    assert "".join(seen) == calls
    assert not in_a_thread(context.set_input_shape, "x", (1, 2))
    rig.caught("no current context")
    del context
    assert (held, rig.gpu.live_contexts) == ({}, 0)


def test_ordinary_failures_are_reported_and_are_no_misuse(rig):
    engine = rig.load()
    assert not rig.context(engine=engine).set_input_shape("x", (5, 2))
    assert "does not satisfy" in rig.errors.pop()
    rig.gpu.neighbour_bytes += rig.gpu.card.free_bytes
    assert engine.create_execution_context() is None
    assert "Cuda Runtime (out of memory)" in rig.errors.pop()
    rig.gpu.neighbour_bytes -= 3 << 20
    with pytest.raises(rig.cuda.MemoryError):
        rig.cuda.mem_alloc((2 << 20) + 1)  # It would take two granules.
    rig.cuda.mem_alloc(2 << 20).free()
    assert rig.load(b"junk") is None
    config = rig.trt.Builder(rig.logger).create_builder_config()
    config.set_memory_pool_limit(rig.trt.MemoryPoolType.TACTIC_DRAM, 3000)
    assert "power of two" in rig.errors.pop()
    with pytest.raises(AttributeError):
        engine.weight_streaming_budget = 0


@pytest.mark.parametrize(
    ("knob", "value", "phrase"),
    [
        ("version", "10.3.0", "not compatible with this version"),
        ("compute_capability", (7, 5), "incompatible device"),
        ("needs_host_code", True, "getEngineHostCodeAllowed() is false"),
        ("needs_plugin", "libmine.so", "Cannot find plugin"),
    ],
)
def test_foreign_plans_are_refused(rig, knob, value, phrase):
    usual = getattr(rig.gpu, knob)
    setattr(rig.gpu, knob, value)
    plan = rig.build()
    setattr(rig.gpu, knob, usual)
    assert rig.load(plan) is None
    assert phrase in rig.errors[0]


def test_engines_contexts_and_graphs_take_memory_that_no_allocator_sees(rig):
    card, before = rig.gpu.card, rig.gpu.card.outside_bytes
    context = rig.context()
    made = card.outside_bytes
    rig.run(context)
    ran = card.outside_bytes
    graph = rig.capture(context)
    assert before < made < ran < card.outside_bytes
    rig.stream.synchronize()
    rig.driver.cuGraphExecDestroy(graph)
    del context
    assert card.outside_bytes == before


def test_a_free_waits_for_the_device_and_breaks_another_threads_capture(rig):
    def free_something():
        rig.cuda.Device(0).retain_primary_context().push()
        rig.cuda.mem_alloc(16).free()
        rig.cuda.Context.pop()

    rig.run(context := rig.context())
    assert rig.driver.cuStreamQuery(rig.stream.handle) == (600,)
    in_a_thread(free_something)
    assert (rig.driver.cuStreamQuery(rig.stream.handle), rig.gpu.stalls) == ((0,), 1)
    assert rig.capture(context)
    mode = rig.driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
    rig.driver.cuStreamBeginCapture(rig.stream.handle, mode)
    in_a_thread(free_something)
    assert rig.driver.cuStreamEndCapture(rig.stream.handle)[0] == 901


def test_enqueues_fail_now_and_then(rig):
    rig.gpu.fail_every, context = 3, rig.context()
    assert [rig.run(context) for _ in range(4)] == [True, True, False, True]
    assert "Myelin" in rig.errors.pop()
    rig.stream.synchronize()


def test_a_fault_is_sticky(rig):
    rig.gpu.fault_on_value, context = 13, rig.context()
    rig.send([13])
    assert rig.run(context)
    assert rig.driver.cuStreamQuery(0) == (0,)
    with pytest.raises(rig.cuda.LogicError, match="illegal memory access"):
        rig.stream.synchronize()
    assert rig.driver.cuStreamQuery(0) == (700,)
    assert not rig.run(context)


def overlap(rig, context):
    second, output = rig.context(), rig.cuda.mem_alloc(16)
    second.set_tensor_address("y", int(output))
    rig.run(context)
    second.execute_async_v3(rig.other.handle)


def outgrow(rig, context):
    context.set_device_memory(int(rig.block), context.update_device_memory_size_for_shapes())
    context.set_input_shape("x", (3, 2))
    rig.run(context)


def shrink_without_an_update(rig, context):
    context.set_device_memory(int(rig.block), context.update_device_memory_size_for_shapes())
    context.set_input_shape("x", (1, 2))
    rig.run(context)


def select(rig, context, stream):
    context.set_optimization_profile_async(0, stream.handle)


def upload(rig, host):
    rig.cuda.memcpy_htod_async(int(rig.x) + 4088, host, rig.stream)


MISUSES = [
    ("too small", lambda r, c: c.set_device_memory(int(r.block), 100)),
    ("too small", outgrow),
    ("divided for other shapes", shrink_without_an_update),
    ("not given again", lambda r, c: (c.update_device_memory_size_for_shapes(), r.run(c))),
    ("no address", lambda r, c: (select(r, c, r.stream), c.set_input_shape("x", (1, 2)), r.run(c))),
    ("misaligned", lambda r, c: c.set_device_memory(int(r.block) + 256, 2048)),
    ("misaligned", lambda r, c: c.set_tensor_address("x", int(r.x) + 128)),
    ("device memory was freed while", lambda r, c: (r.run(c), r.block.free())),
    ("pinned memory was freed while", lambda r, c: (r.send([1]), r.host.base.free())),
    ("device memory was freed while", lambda r, c: r.run(r.context("STATIC"))),
    ("not in live device", lambda r, c: (r.block.free(), r.run(c))),
    ("overlapping run", overlap),
    ("outputs overlap", lambda r, c: (c.set_tensor_address("y", int(r.block)), r.run(c))),
    ("no address", lambda r, c: (c.set_tensor_address("y", 0), r.run(c))),
    ("out of bounds", lambda r, c: upload(r, r.host)),
    ("not in live pinned", lambda r, c: upload(r, np.zeros(8, np.uint8))),
    ("not set after the profile", lambda r, c: (select(r, c, r.stream), r.run(c))),
    (
        "another stream",
        lambda r, c: (select(r, c, r.other), c.set_input_shape("x", (1, 2)), r.run(c)),
    ),
    ("not user-managed", lambda r, c: r.context("STATIC").set_device_memory(int(r.block), 4096)),
    ("not user-managed", lambda r, c: r.context("STATIC").update_device_memory_size_for_shapes()),
    ("no plain enqueue", lambda r, c: (r.run(c), c.set_input_shape("x", (1, 2)), r.capture(c))),
    ("default stream", lambda r, c: c.execute_async_v3(0)),
    ("default stream", lambda r, c: r.cuda.memcpy_htod_async(int(r.x), r.host)),
    ("blocking stream", lambda r, c: r.cuda.Stream()),
    ("no current context", lambda r, c: in_a_thread(r.cuda.mem_alloc, 1)),
    ("no current context", lambda r, c: in_a_thread(r.driver.cuMemGetInfo)),
    ("freed twice", lambda r, c: (r.x.free(), r.x.free())),
    ("empty stack", lambda r, c: in_a_thread(r.cuda.Context.pop)),
    ("thread ended", lambda r, c: in_a_thread(r.cuda.Device(0).retain_primary_context().push)),
    ("no driver", lambda r, c: (setattr(r.gpu, "has_driver", False), r.trt.Runtime(r.logger))),
]


@pytest.mark.parametrize(("text", "misuse"), MISUSES, ids=[text for text, _ in MISUSES])
def test_misuse_is_caught(rig, capsys, text, misuse):
    context = rig.context()
    with suppress(rig.cuda.LogicError):
        misuse(rig, context)
    rig.stream.synchronize()
    rig.caught(text)
    assert "GPU MISUSE" in capsys.readouterr().err


ON_ANOTHER_GPU = {
    "use of a copy's": lambda r, held: r.cuda.memcpy_htod_async(int(r.x), r.host, r.cuda.Stream(1)),
    "freeing memory": lambda r, held: r.x.free(),
    "use of a stream": lambda r, held: r.stream.synchronize(),
    "freeing a stream": lambda r, held: delattr(r, "other"),
    "use of an event": lambda r, held: held["event"].synchronize(),
    "freeing an event": lambda r, held: held.pop("event"),
    "use of a graph": lambda r, held: r.driver.cuGraphExecDestroy(held["graph"]),
    "use of an engine": lambda r, held: held["engine"].create_execution_context(),
    "freeing an engine": lambda r, held: held.pop("engine"),
    "its execution context": lambda r, held: r.run(held["context"]),
    "freeing an execution context": lambda r, held: held.pop("context"),
}


@pytest.mark.parametrize("text", ON_ANOTHER_GPU)
def test_what_belongs_to_one_gpu_is_caught_on_another(rig, text):
    rig.gpu.device_count = 2
    held = {"context": rig.context(), "engine": rig.load(), "event": rig.cuda.Event(0)}
    rig.run(held["context"])
    held["graph"] = rig.capture(held["context"])
    rig.stream.synchronize()
    assert (rig.gpu.enqueues_on(0), rig.gpu.enqueues_on(1)) == (1, 0)
    rig.cuda.Device(1).retain_primary_context().push()
    with suppress(rig.cuda.LogicError):
        ON_ANOTHER_GPU[text](rig, held)
    rig.cuda.Context.pop()
    assert "of GPU 0 while GPU 1 is current" in rig.gpu.misuses[0]
    rig.caught(text)


def test_the_builder_takes_the_first_visible_gpu(rig, monkeypatch):
    rig.gpu.device_count, rig.gpu.devices = 2, [{}, {"compute_capability": (9, 0)}]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    header = sys.modules["fake_gpu"].read_header(in_a_thread(rig.build))
    assert header["compute_capabilities"] == [[9, 0]]


def test_plans_keep_the_error_that_they_were_built_with(rig):
    half = """g (float[N,2] x) => (float[N,2] y) <float16[1] h = {15360}>
        { w = Cast<to=1>(h) y = Mul(x, w) }"""
    rig.gpu.output_error, rig.gpu.half_error = 1, 0.5
    plans = rig.build(), rig.build(half)
    rig.gpu.output_error = rig.gpu.half_error = 0
    for plan, expected in zip(plans, ([4, 6, 4, 6], [3, 3, 3, 3]), strict=True):
        context = rig.context(engine=rig.load(plan))
        rig.send([1, 1, 1, 1])
        rig.run(context)
        assert rig.receive() == expected


@pytest.mark.parametrize(
    "change",
    [
        lambda r, held: held.clear(),
        lambda r, held: held[0].set_input_shape("x", (1, 2)),
        lambda r, held: held[0].set_optimization_profile_async(1, r.stream.handle),
        lambda r, held: held[0].set_tensor_address("y", int(r.y) + 256),
        lambda r, held: held[0].set_device_memory(int(r.block) + 512, 2048),
        lambda r, held: r.block.free(),
    ],
    ids=["destroyed", "shape", "profile", "address", "block", "freed"],
)
def test_a_stale_graph_is_caught(rig, change):
    held = [rig.context()]
    rig.run(held[0])
    graph = rig.capture(held[0])
    rig.stream.synchronize()
    change(rig, held)
    assert rig.launch(graph) != 0
    rig.caught("stale graph")


def test_the_streaming_budget_is_fixed_while_contexts_exist(rig):
    engine = rig.load(rig.build(streaming=True))
    engine.weight_streaming_budget_v2 = 4
    context = rig.context(engine=engine)
    assert rig.run(context)
    assert rig.capture(context) is None
    engine.weight_streaming_budget_v2 = 8
    rig.caught("while contexts exist")
    assert engine.weight_streaming_budget_v2 == 4


def test_the_variants(rig):
    plan = rig.build()
    rig.use("tensorrt_lean")
    assert rig.load(plan)
    assert not hasattr(rig.trt, "Builder")
    rig.use("tensorrt_rtx")
    assert rig.load(plan) is None
    engine = rig.load()
    config = engine.create_runtime_config()
    config.set_runtime_cache(cache := config.create_runtime_cache())
    context = engine.create_execution_context(config)
    assert context.is_stream_capturable(rig.stream.handle)
    del cache, context
    rig.caught("did not outlive")


def test_children_get_the_double_and_its_knobs_and_their_misuse_counts():
    code = (
        "import tensorrt, cuda.bindings.driver as d;"
        "print(tensorrt.__version__, d.__file__); d.cuInit(0); d.cuMemGetInfo()"
    )
    path = list(sys.path)
    with pytest.raises(AssertionError, match="no current context"), doubled(version="10.3"):
        printed = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert printed.startswith(f"10.3 {FOLDER}")
    assert sys.path == path
    assert "fake_gpu" not in sys.modules
