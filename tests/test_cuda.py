"""The CUDA layer alone. On a GPU these need pycuda, and no TensorRT."""

import threading
from contextlib import closing
from importlib import import_module
from types import SimpleNamespace

import numpy as np
import pytest

from devices import ON_CUDA, available
from doubles.activation import doubled
from harness import at_once
from trtserve.errors import ConfigError, OutOfMemoryError

MIB = 1 << 20


def modules():
    names = ("driver", "cuda", "gauges")
    return [import_module(f"trtserve.backends.tensorrt.{name}") for name in names]


@pytest.fixture(params=ON_CUDA)
def layer(request):
    with available(request.param, with_builder=False):
        driver, cuda, gauges = modules()
        gpu = driver.find_gpu(0)
        with closing(cuda.Cuda(gpu)) as opened, closing(gauges.Gauges(gpu)) as readings:
            yield SimpleNamespace(driver=driver, gpu=gpu, cuda=opened, gauges=readings)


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


def test_each_lane_copies_through_its_own_stream(layer):
    together = threading.Barrier(4, timeout=60)

    def lane(seed):
        content = np.random.default_rng(seed).integers(0, 256, 3 * MIB + seed, np.uint8)
        with layer.cuda.open_stream():
            together.wait()
            assert np.array_equal(round_trip(layer.cuda, content), content)
            together.wait()
            return layer.cuda.stream.handle

    assert len(set(at_once(lane, range(4))) - {0}) == 4


def test_an_inner_stream_is_the_outer_one(layer):
    with layer.cuda.open_stream():
        outer = layer.cuda.stream
        with layer.cuda.open_stream():
            assert layer.cuda.stream is outer
        assert round_trip(layer.cuda, np.ones(3, np.uint8)).tolist() == [1, 1, 1]
    assert layer.cuda.pinned_bytes == 0


def test_calls_go_to_the_gpu_of_the_innermost_stream():
    content = np.arange(9, dtype=np.uint8)
    with doubled(device_count=2, devices=[{}, {"name": "Small", "total_bytes": MIB}]) as gpu:
        driver, cuda, gauges = modules()
        first, second = driver.find_gpu(0), driver.find_gpu(1)
        assert (driver.gpu_count(), second.name, first.uuid != second.uuid) == (2, "Small", True)
        with closing(cuda.Cuda(first)) as a, closing(cuda.Cuda(second)) as b, a.open_stream():
            with b.open_stream():
                with a.open_stream():
                    assert np.array_equal(round_trip(a, content), content)
                assert np.array_equal(round_trip(b, content), content)
                on_a, on_b = a.allocate(2 * MIB), b.allocate(1000)
            assert np.array_equal(round_trip(a, content), content)
            assert (gpu.used_bytes_on(0), gpu.used_bytes_on(1)) == (2 * MIB, 1000)
            with closing(gauges.Gauges(second)) as readings:
                assert readings.read().free_bytes == MIB - 1000
            assert driver.total_and_free_bytes(second) == (MIB, MIB - 1000)
            a.free(on_a)
            b.free(on_b)
        assert (gpu.used_bytes, gpu.primary_refs) == (0, 0)


def test_staging_only_grows_and_goes_with_its_stream(layer):
    with layer.cuda.open_stream():
        sizes = []
        for size_bytes in (10, 6 * MIB, 10, 6 * MIB + 1):
            layer.cuda.stream.grow_staging(size_bytes)
            sizes.append(layer.cuda.pinned_bytes)
    assert sizes == [MIB, 6 * MIB, 6 * MIB, 9 * MIB]
    assert layer.cuda.pinned_bytes == 0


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
        with pytest.raises(OutOfMemoryError, match="CUDA ran out of memory"):
            layer.cuda.allocate(1 << 45)
        layer.driver.raise_if_lost("nothing")
        assert round_trip(layer.cuda, np.arange(9, dtype=np.uint8)).tolist() == list(range(9))


def test_managed_memory_is_copied_through_and_never_exceeds_what_is_free(layer):
    with closing(type(layer.cuda)(layer.gpu, is_managed=True)) as cuda, cuda.open_stream():
        assert round_trip(cuda, np.arange(9, dtype=np.uint8)).tolist() == list(range(9))
        most_bytes = layer.driver.total_and_free_bytes(layer.gpu)[1] * 3 // 5
        for _ in range(2):
            address = cuda.allocate(most_bytes)  # untouched, so the driver still counts it as free
            with pytest.raises(OutOfMemoryError, match="of unified memory is needed"):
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
