"""The CUDA layer alone, on pycuda and on cuda-bindings. On a GPU these need no TensorRT."""

import threading
from contextlib import closing
from importlib import import_module
from types import SimpleNamespace

import numpy as np
import pytest

from tests.support.devices import ON_CUDA, available
from tests.support.doubles.activation import doubled
from tests.support.harness import at_once
from trtserve.errors import ConfigError, DeviceError, DeviceFullError, DeviceLostError

MIB = 1 << 20


def modules():
    names = ("driver", "cuda", "gauges")
    return [import_module(f"trtserve.backends.tensorrt.{name}") for name in names]


@pytest.fixture(params=["pycuda", "cuda-bindings"])
def name(request):
    return request.param


@pytest.fixture(params=ON_CUDA)
def layer(request, name, caplog):
    with available(request.param, with_builder=False):
        driver, cuda, gauges = modules()
        gpu = driver.find_gpu(0)
        try:
            opened = cuda.Cuda(gpu, layer=name)
        except ConfigError as error:
            pytest.skip(str(error))
        with closing(opened), closing(gauges.Gauges(gpu)) as readings:
            assert opened.layer_name == name
            yield SimpleNamespace(driver=driver, gpu=gpu, cuda=opened, gauges=readings)
        assert not caplog.get_records("call") + caplog.records  # as of a free that failed


def open_first(name, **options):
    driver, cuda, _ = modules()
    return closing(cuda.Cuda(driver.find_gpu(0), layer=name, **options))


def round_trip(cuda, content):
    stream, address = cuda.stream, cuda.allocate(content.size + 256)
    try:
        stream.grow_staging(content.size + 256)
        stream.staging[256 : 256 + content.size] = content
        stream.upload(address, 256, 256 + content.size)
        stream.wait()
        stream.staging[:] = 0
        stream.download(address, 256, 256 + content.size)
        stream.wait()
        return stream.staging[256 : 256 + content.size].copy()
    finally:
        cuda.free(address)


def test_the_gpu_is_identified_and_one_that_is_absent_is_named(layer):
    assert layer.gpu.name.isprintable()
    assert len(layer.gpu.uuid) == len("GPU-") + 36
    assert layer.gpu.compute_capability >= (5, 0)
    count = layer.driver.gpu_count()
    with pytest.raises(ConfigError, match=f"there is no GPU {count}: CUDA sees {count}"):
        layer.driver.find_gpu(count)


def test_each_thread_copies_through_its_own_stream(layer):
    together = threading.Barrier(4, timeout=60)

    def stream(seed):
        content = np.random.default_rng(seed).integers(0, 256, 3 * MIB + seed, np.uint8)
        with layer.cuda.open_stream():
            together.wait()
            assert np.array_equal(round_trip(layer.cuda, content), content)
            together.wait()
            return layer.cuda.stream.handle

    assert len(set(at_once(stream, range(4))) - {0}) == 4


def test_an_inner_stream_is_the_outer_one(layer):
    with layer.cuda.open_stream():
        outer = layer.cuda.stream
        with layer.cuda.open_stream():
            assert layer.cuda.stream is outer
        assert round_trip(layer.cuda, np.ones(3, np.uint8)).tolist() == [1, 1, 1]


def test_calls_go_to_the_gpu_of_the_innermost_stream(name):
    content = np.arange(9, dtype=np.uint8)
    with doubled(device_count=2, devices=[{}, {"name": "Small", "total_bytes": 99 * MIB}]) as gpu:
        driver, cuda, gauges = modules()
        first, second = driver.find_gpu(0), driver.find_gpu(1)
        assert (driver.gpu_count(), second.name, first.uuid != second.uuid) == (2, "Small", True)
        a, b = (cuda.Cuda(each, layer=name) for each in (first, second))
        with closing(a), closing(b), a.open_stream():
            with b.open_stream():
                with a.open_stream():
                    assert np.array_equal(round_trip(a, content), content)
                assert np.array_equal(round_trip(b, content), content)
                on_a, on_b = a.allocate(2 * MIB), b.allocate(1000)
            assert np.array_equal(round_trip(a, content), content)
            assert (gpu.used_bytes_on(0), gpu.used_bytes_on(1)) == (2 * MIB, 1000)
            free_bytes = 97 * MIB - gpu.cuda_context_bytes  # a small block takes a whole 2 MiB
            with closing(gauges.Gauges(second)) as readings:
                assert readings.read().free_bytes == free_bytes
            assert driver.total_and_free_bytes(second) == (99 * MIB, free_bytes)
            a.free(on_a)
            b.free(on_b)
        assert (gpu.used_bytes, gpu.primary_refs) == (0, 0)


def test_staging_only_grows(layer):
    with layer.cuda.open_stream():
        sizes = []
        for size_bytes in (10, 6 * MIB, 10, 6 * MIB + 1):
            layer.cuda.stream.grow_staging(size_bytes)
            sizes.append(layer.cuda.pinned_bytes)
    assert sizes == [MIB, 6 * MIB, 6 * MIB, 9 * MIB]


def test_the_next_thread_gets_a_closed_stream_with_its_staging(layer):
    def load(size_bytes):
        with layer.cuda.open_stream():
            found_bytes = layer.cuda.stream.staging.size
            assert round_trip(layer.cuda, np.ones(size_bytes, np.uint8)).all()
            return layer.cuda.stream, found_bytes

    first, _ = load(5 * MIB)
    assert at_once(load, [MIB]) == [(first, 6 * MIB)]
    assert layer.cuda.pinned_bytes == 6 * MIB


def test_no_more_than_64_mib_of_staging_is_kept(layer):
    together = threading.Barrier(3, timeout=60)

    def load(size_bytes):
        with layer.cuda.open_stream():
            layer.cuda.stream.grow_staging(size_bytes)
            together.wait()

    at_once(load, [40 * MIB, 40 * MIB, 65 * MIB])
    assert layer.cuda.pinned_bytes == 40 * MIB


def test_closing_gives_back_the_kept_streams(name):
    with doubled() as gpu:
        streams = import_module("fake_gpu.streams")._streams
        with open_first(name) as cuda:
            with cuda.open_stream():
                cuda.stream.grow_staging(1)
            assert (gpu.pinned_bytes, len(streams)) == (MIB, 1)
        assert (gpu.pinned_bytes, len(streams), gpu.primary_refs) == (0, 0, 0)


@pytest.mark.parametrize("is_managed", [False, True], ids=["plain", "managed"])
def test_threads_that_allocate_and_free_at_once_keep_their_own_bytes(layer, name, is_managed):
    """cuda-bindings lets go of the GIL in these calls, and the driver reuses an address at once."""

    def churn(seed):
        for turn in range(40):
            with cuda.open_stream():
                content = np.full(1000 + turn, seed * 40 + turn, np.uint8)
                assert np.array_equal(round_trip(cuda, content), content)

    with open_first(name, is_managed=is_managed) as cuda:
        at_once(churn, range(4))
        assert MIB <= cuda.pinned_bytes <= 4 * MIB


@pytest.mark.parametrize("is_managed", [False, True], ids=["plain", "managed"])
def test_whatever_would_break_a_capture_holds_captures_off(name, is_managed, monkeypatch):
    with doubled():
        gate = import_module("trtserve.backends.tensorrt.driver").GATE
        memory, streams = map(import_module, ("fake_gpu.memory", "fake_gpu.streams"))
        seen = []

        def watch(owner, call):
            def watched(*arguments, **keywords):
                with gate.capturing() as may_capture:
                    seen.append((call, may_capture))
                return real(*arguments, **keywords)

            real = getattr(owner, call)
            monkeypatch.setattr(owner, call, watched)

        calls = {"allocate": memory, "allocate_pinned": memory, "free": memory.Block}
        calls |= {"Queue": streams, "destroy": streams}
        for call, owner in calls.items():
            watch(owner, call)
        with open_first(name, is_managed=is_managed) as cuda, cuda.open_stream():
            for size_bytes in (1, 2 * MIB):
                round_trip(cuda, np.ones(size_bytes, np.uint8))
        assert set(seen) == {(call, False) for call in calls}


@pytest.mark.parametrize(
    ("code", "kind"),
    [(400, DeviceError), (214, DeviceLostError), (700, DeviceLostError), (999, DeviceLostError)],
)
def test_a_failure_is_the_devices_and_some_are_fatal(name, code, kind):
    with doubled() as gpu, open_first(name) as cuda, cuda.open_stream():
        address = cuda.allocate(512)
        cuda.stream.grow_staging(512)
        gpu.fault(code)
        for call in (
            lambda: cuda.allocate(512),
            lambda: cuda.stream.upload(address, 0, 8),
            lambda: cuda.stream.download(address, 0, 8),
            cuda.stream.wait,
        ):
            with pytest.raises(kind):
                call()
        cuda.free(address)


def test_a_gpu_that_another_process_holds_is_named(name):
    with doubled(compute_mode=3, owner_pid=1):
        assert modules()[0].find_gpu(0).is_exclusive
        with pytest.raises(DeviceError, match=r"opening Fake GPU: .*nvidia-smi"):
            open_first(name)


def test_pycuda_is_the_first_choice_where_it_imports():
    with doubled(), open_first("auto") as cuda:
        assert cuda.layer_name == "pycuda"
    for absent in ("pycuda", "pycuda.driver"):
        with doubled(absent=[absent]):
            with open_first("auto") as cuda:
                assert cuda.layer_name == "cuda-bindings"
            with pytest.raises(ConfigError, match=r"device\.cuda_layer: .*pip install pycuda"):
                open_first("pycuda")


def test_a_figure_that_nvml_is_too_old_for_is_left_out():
    with doubled(driver_version=11080), open_first("auto"):
        driver, _, gauges = modules()
        with closing(gauges.Gauges(driver.find_gpu(0))) as readings:
            assert readings.read().observed_bytes is None


def test_a_mig_slice_has_its_own_figures_and_not_its_cards():
    with doubled(mig=True) as gpu:
        driver, _, gauges = modules()
        with closing(gauges.Gauges(driver.find_gpu(0))) as readings:
            assert readings.read().total_bytes == gpu.total_bytes
            assert readings.activity().power_w is None


def test_a_thread_with_no_stream_can_allocate_and_the_device_shows_it(layer):
    _, free_bytes = layer.driver.total_and_free_bytes(layer.gpu)
    (address,) = at_once(layer.cuda.allocate, [64 * MIB])
    assert address % 512 == 0
    assert free_bytes - layer.driver.total_and_free_bytes(layer.gpu)[1] >= 64 * MIB
    gauges = layer.gauges.read()
    assert gauges.total_bytes - gauges.free_bytes >= 64 * MIB
    at_once(layer.cuda.free, [address])
    assert layer.driver.total_and_free_bytes(layer.gpu)[1] > free_bytes - 64 * MIB


def test_the_device_goes_on_after_running_out_of_memory(layer):
    with layer.cuda.open_stream():
        with pytest.raises(DeviceFullError, match="CUDA ran out of memory"):
            layer.cuda.allocate(1 << 45)
        layer.driver.raise_if_lost("nothing")
        assert round_trip(layer.cuda, np.arange(9, dtype=np.uint8)).tolist() == list(range(9))


def test_managed_memory_is_copied_through_and_never_exceeds_what_is_free(layer, name):
    with open_first(name, is_managed=True) as cuda, cuda.open_stream():
        assert round_trip(cuda, np.arange(9, dtype=np.uint8)).tolist() == list(range(9))
        most_bytes = layer.driver.total_and_free_bytes(layer.gpu)[1] * 3 // 5
        for _ in range(2):
            address = cuda.allocate(most_bytes)  # untouched, so the driver still counts it as free
            with pytest.raises(DeviceFullError, match="of unified memory is needed"):
                cuda.allocate(most_bytes)
            at_once(cuda.free, [address])


def test_a_graph_runs_only_when_launched_and_sees_new_data(layer):
    with layer.cuda.open_stream():
        stream, address = layer.cuda.stream, layer.cuda.allocate(512)
        stream.grow_staging(512)

        def copy_first_half_to_second():
            stream.upload(address + 256, 0, 256)
            stream.download(address, 256, 512)
            return True

        stream.staging[:256], stream.staging[256:512] = 1, 0
        graph = layer.driver.Graph.capture(stream.handle, copy_first_half_to_second)
        stream.wait()
        assert not stream.staging[256:512].any()
        for value in (2, 3):
            stream.staging[:256] = value
            graph.launch(stream.handle)
            stream.wait()
            assert (stream.staging[256:512] == value).all()
        graph.close()
        layer.cuda.free(address)


def test_a_stream_works_after_a_capture_that_failed(layer):
    with layer.cuda.open_stream():
        assert layer.driver.Graph.capture(layer.cuda.stream.handle, lambda: False) is None
        assert round_trip(layer.cuda, np.ones(3, np.uint8)).tolist() == [1, 1, 1]
