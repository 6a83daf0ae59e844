"""What a batch costs in calls into the bindings, and how streams overlap. All on the double."""

import asyncio
from collections import Counter
from contextlib import contextmanager
from importlib import import_module

import numpy as np
import pytest

from tests.support.two_layers import assert_right, rows, two_layers
from trtserve.errors import InvalidRequestError
from trtserve.spec.profiles import Strategy
from trtserve.spec.tensors import DTYPES

# The inputs of a text encoder, and one output.
ENCODER = """g (float[N, L] a, float[N, L] b, float[N, L] c) => (float[N, L] y) {
    ab = Add(a, b) y = Mul(ab, c)}"""
SHORT_AND_LONG = [
    {"dims": {"N": [1, 4, 8], "L": [1, 64, 128]}},
    {"dims": {"N": [1, 4, 8], "L": [129, 200, 256]}},
]
# A batch runs only when it is full, so which requests share one is certain.
FULL_BATCHES = {"enabled": True, "max_delay": "600s"}

COPIES_AND_WAIT = Counter(
    ["memcpy_htod_async", "memcpy_dtoh_async", "Event.record", "Event.synchronize"]
)
RUN = COPIES_AND_WAIT + Counter(["execute_async_v3"])
REPLAY = COPIES_AND_WAIT + Counter(["cuGraphLaunch"])
ASKING = Counter(["infer_shapes", "get_tensor_shape"])
SIZING = Counter(["update_device_memory_size_for_shapes", "set_device_memory"])
SWITCH = Counter(["set_optimization_profile_async", "Event.record", "Event.synchronize"])

REALLOCATING = Counter(["mem_alloc", "_Allocation.free"])

each_strategy = pytest.mark.parametrize("strategy", list(Strategy))


@pytest.fixture
def device():
    return "double"


@pytest.fixture(autouse=True)
def _no_passing_failures(gpu):
    """Each one costs calls, which these tests count."""
    gpu.fail_every = 0


def start_with_grown_blocks(host, streams):
    """Growing one takes a free, which would wait for a run that a test holds on another stream."""
    device = host.start(streams=streams, device={"enable_express_stream": False}).device
    memory = device.scheduler.memory
    with device.loading(), device.budget.reserve(streams << 21, memory.pool.account) as room:
        for stream in range(streams):
            memory.pool.block(stream, 1 << 20, room)
            memory.buffers.block(stream, 1 << 20, room)


@pytest.fixture
def encode(host, gpu):
    """Runs one batch of that shape, checks its answer, and returns the calls that it took."""
    random = np.random.default_rng(0)

    def encode(*shape):
        a, b, c = random.integers(-9, 9, (3, *shape)).astype(np.float32)
        gpu.calls.clear()
        np.testing.assert_array_equal(host.infer("m", a=a, b=b, c=c).outputs["y"], (a + b) * c)
        return gpu.calls.copy()

    return encode


@contextmanager
def recording(gpu):
    gpu.timeline = timeline = import_module("fake_gpu.timeline").Timeline()
    try:
        yield timeline
    finally:
        timeline.release_all()
        gpu.timeline = None


def setting(shapes, addresses, strategy=None):
    calls = Counter(set_input_shape=shapes, set_tensor_address=addresses)
    return calls + (SIZING if strategy is Strategy.USER_MANAGED else Counter())


@each_strategy
def test_a_batch_tells_tensorrt_only_what_has_changed(host, encode, strategy):
    host.add("m", ENCODER, strategy=strategy, profiles=SHORT_AND_LONG, contexts=1)
    host.start(streams=1)
    for shape in [(8, 256), (8, 128), (3, 101)]:  # the first two leave the blocks large enough
        encode(*shape)
    assert encode(3, 101) == RUN
    assert encode(5, 77) == RUN + ASKING + setting(3, 3, strategy)
    assert encode(3, 101) == RUN + setting(3, 3, strategy)
    assert encode(3, 102) == RUN + ASKING + setting(3, 0, strategy)  # within the same 256 bytes


def test_an_input_that_keeps_its_shape_is_left_alone(host, gpu):
    graph = "g (float[K] k, float[N] x) => (float[N] y) {s = ReduceSum(k) y = Mul(x, s)}"
    host.add("m", graph, profiles=[{"dims": {"K": [1, 4, 9], "N": [1, 4, 9]}}])
    host.start(streams=1).infer("m", k=np.ones(3, np.float32), x=np.ones(5, np.float32))
    gpu.calls.clear()
    answer = host.infer("m", k=np.ones(3, np.float32), x=np.ones(2, np.float32))
    assert answer.outputs["y"].tolist() == [3, 3]
    assert gpu.calls["set_input_shape"] == 1


@each_strategy
def test_a_graph_takes_the_place_of_the_enqueue(host, encode, strategy):
    options = {"cuda_graphs": True}
    host.add("m", ENCODER, strategy=strategy, profiles=SHORT_AND_LONG, options=options)
    host.start(streams=1)
    for _ in range(6):
        encode(3, 101)
    assert encode(3, 101) == REPLAY


@pytest.mark.parametrize(
    ("strategy", "calls"),
    [
        (Strategy.STATIC, RUN + SWITCH + setting(3, 4)),
        (Strategy.ON_PROFILE_CHANGE, RUN + SWITCH + setting(3, 4) + REALLOCATING),
        (Strategy.USER_MANAGED, RUN),  # each profile has its own contexts
    ],
)
def test_a_context_that_switches_profile_is_told_everything_again(host, encode, strategy, calls):
    host.add("m", ENCODER, strategy=strategy, profiles=SHORT_AND_LONG, contexts=1)
    host.start(streams=1)
    for shape in [(8, 256), (3, 101), (3, 201)]:
        encode(*shape)
    assert encode(3, 101) == calls


@each_strategy
def test_a_context_that_moves_to_another_stream_gets_only_new_addresses(host, gpu, strategy):
    host.add("m", ENCODER, strategy=strategy, profiles=SHORT_AND_LONG, contexts=1)
    host.add("other", ENCODER, profiles=SHORT_AND_LONG)
    start_with_grown_blocks(host, streams=2)
    inputs = dict.fromkeys("abc", np.ones((3, 101), np.float32))

    async def hop_between_streams(timeline):
        """One stream is always held, so each request has to take the other."""
        held, calls = [], None
        for name in ("other", "m", "other", "m"):
            gpu.calls.clear()
            reply = host.send(name, inputs)
            timeline.wait_until_held(len(held) + 1)
            held.append(([step for step in timeline.steps if step.is_held][-1], reply))
            calls = gpu.calls.copy()
            if len(held) == 2:
                run, reply = held.pop(1 if name == "m" else 0)
                timeline.release(run)
                await reply
        timeline.release_all()
        await held[0][1]
        return calls

    with recording(gpu) as timeline:
        calls = asyncio.run(hop_between_streams(timeline))
    leasing = Counter(set_device_memory=int(strategy is Strategy.USER_MANAGED))
    assert calls == RUN + setting(0, 4) + leasing


def test_the_layouts_that_are_remembered_are_bounded(host, encode, monkeypatch):
    host.add("m", ENCODER, profiles=SHORT_AND_LONG)
    host.start(streams=1)
    monkeypatch.setattr("trtserve.backends.tensorrt.context._MAX_LAYOUTS", 4)
    for length in range(50, 55):
        encode(3, length)
    assert encode(3, 50) >= ASKING


@each_strategy
def test_shapes_that_the_model_refuses_are_refused_each_time_and_leave_no_mark(host, strategy):
    graph = "g (float[K] k, float[N] x) => (float[N] y) {y = Add(x, k)}"
    host.add("m", graph, strategy=strategy, profiles=[{"dims": {"K": [1, 4, 9], "N": [1, 4, 9]}}])
    host.start(streams=1)
    three, five = np.ones(3, np.float32), np.ones(5, np.float32)
    for _ in range(2):
        assert host.infer("m", k=three, x=three).outputs["y"].tolist() == [2, 2, 2]
        with pytest.raises(InvalidRequestError, match="TensorRT failed on"):
            host.infer("m", k=three, x=five)


def test_parts_are_joined_and_split_whether_empty_small_or_large(host):
    """In the one type that Python's buffer protocol can't describe."""
    graph = "g (bfloat16[N, L] x) => (bfloat16[N, L] y) {y = Identity(x)}"
    profiles = [{"dims": {"N": [1, 4, 8], "L": [0, 5, 1 << 15]}}]
    host.add("m", graph, profiles=profiles, batching=FULL_BATCHES)
    host.start(streams=1)
    random = np.random.default_rng(0)
    wholes = [random.integers(0, 9, (8, length)) for length in (0, 5, 6, 1 << 15, 30000)]
    parts = [part.astype(DTYPES["BF16"]) for each in wholes for part in np.split(each, [1, 4])]
    answers = host.at_once([("m", {"x": part}) for part in parts])
    for answer, part in zip(answers, parts, strict=True):
        np.testing.assert_array_equal(answer.outputs["y"], part, strict=True)
        assert answer.batch_rows == 8


def serve_full_batches(host, streams, **config):
    profiles = [{"dims": {"N": [1, 4, 8]}}]
    host.add("m", two_layers(), profiles=profiles, batching=FULL_BATCHES, **config)
    host.add("other", two_layers(), profiles=profiles)
    start_with_grown_blocks(host, streams)


async def send_two_batches(host, gpu, streams):
    """Holds the first's run until every stream has work, and then lets only that one end.

    Returns the signs of overlap, and the calls that were made until the first ended.
    """
    first, second = rows(8, seed=1), rows(8, seed=2)
    first_parts, second_parts = np.split(first, [3]), np.split(second, [2, 4])
    gpu.calls.clear()
    with recording(gpu) as timeline:
        first_replies = [host.send("m", {"x": part}) for part in first_parts]
        timeline.wait_until_held(1)
        second_replies = [host.send("m", {"x": part}) for part in second_parts]
        if len(host.model("m").groups[0].slots) > 1:
            timeline.wait_until_held(streams)  # or the other model, with its unused share, is first
        last_reply = host.send("other", {"x": rows(1)})  # for a stream that can't take the second
        timeline.wait_until_held(streams)
        calls = gpu.calls.copy()

        timeline.release(first_run := timeline.find("run", first))
        answers = await asyncio.gather(*first_replies)
        answered_at = timeline.now()
        timeline.release_all()
        answers += await asyncio.gather(*second_replies)
        await last_reply

    for answer, part in zip(answers, first_parts + second_parts, strict=True):
        assert_right(answer, part)
        assert answer.batch_rows == 8
    upload, second_run = timeline.find("upload", second), timeline.find("run", second)
    signs = {
        "the second was gathered and uploaded in time": upload.ended_at < first_run.ended_at,
        "the second was enqueued in time": second_run.queued_at < first_run.ended_at,
        "the first was split and answered during the second": (
            second_run.queued_at < first_run.ended_at < answered_at < second_run.ended_at
        ),
    }
    return signs, calls


@each_strategy
@pytest.mark.parametrize("cuda_graphs", [False, True])
def test_one_stream_gathers_and_answers_while_another_computes(host, gpu, strategy, cuda_graphs):
    serve_full_batches(host, streams=2, strategy=strategy, options={"cuda_graphs": cuda_graphs})
    for _ in range(6):
        signs, calls = asyncio.run(send_two_batches(host, gpu, streams=2))
        assert all(signs.values()), signs
    # Once both are warm, nothing is allocated or freed, which would hold the GIL.
    steady = REPLAY if cuda_graphs else RUN
    assert calls == steady + steady


@each_strategy
@pytest.mark.parametrize(("streams", "contexts"), [(1, 2), (2, 1)])
def test_with_one_stream_or_one_context_nothing_overlaps(host, gpu, strategy, streams, contexts):
    serve_full_batches(host, streams, strategy=strategy, contexts=contexts)
    signs, _ = asyncio.run(send_two_batches(host, gpu, streams))
    assert not any(signs.values()), signs
