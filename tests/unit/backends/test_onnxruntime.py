"""The block allocator, and the limits that the host sets."""

import ctypes
import mmap
import random
import subprocess
import sys

import numpy as np
import pytest

from trtserve.backends.onnxruntime import c_api, values
from trtserve.backends.onnxruntime.environment import environment
from trtserve.backends.onnxruntime.host import HostAllocator
from trtserve.host_limits import HostLimits

SPAN_BYTES = 64


def test_allocations_are_first_fit_and_never_overlap():
    allocator = c_api.create_allocator(environment().default_allocator)
    table = ctypes.cast(allocator, ctypes.POINTER(ctypes.c_void_p))
    allocate = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(table[1])
    free = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(table[2])
    host, choices = HostAllocator(), random.Random(0)
    base = host.allocate(1 << 24)
    spans, sizes, peak_bytes, top_bytes = {}, {}, 0, 0  # by offset: a span's end, and its size

    c_api.begin_block(base, 1 << 24)
    try:
        for _ in range(5000):
            if spans and choices.random() < 0.49:
                start = choices.choice(list(spans))
                del spans[start], sizes[start]
                free(allocator, base + start + SPAN_BYTES)
                continue
            size = choices.choice([0, 1, 64, 65, choices.randrange(9000)])
            span_bytes = SPAN_BYTES + -(-size // SPAN_BYTES) * SPAN_BYTES
            start = 0
            for used in sorted(spans):
                if used - start >= span_bytes:
                    break
                start = spans[used]
            assert allocate(allocator, size) == base + start + SPAN_BYTES
            ctypes.memset(base + start + SPAN_BYTES, 0xFF, size)
            spans[start], sizes[start] = start + span_bytes, size
            peak_bytes = max(peak_bytes, sum(sizes.values()))
            top_bytes = max(top_bytes, spans[start])
    finally:
        usage = c_api.end_block()
        host.free(base)
    assert (usage.live_bytes, usage.peak_live_bytes) == (sum(sizes.values()), peak_bytes)
    assert usage.needed_bytes == top_bytes + SPAN_BYTES


@pytest.mark.parametrize(
    ("count", "offset", "part_count", "is_copied"),
    [(1 << 18, 0, 1, False), (1 << 18, 1, 1, True), (1 << 18, 0, 2, True), (16, 0, 1, True)],
)
def test_only_one_large_aligned_array_is_used_where_it_lies(count, offset, part_count, is_copied):
    part = np.frombuffer(mmap.mmap(-1, 4 * count + 1), np.float32, count, offset)
    part[:] = 1
    form = values.form_of("FP32", (count * part_count,))
    layout = values.Layout(values.c_strings(["x"]), [("x", 0, form)], form.size_bytes, False)
    block, inputs = mmap.mmap(-1, form.size_bytes), values.Inputs(environment())
    copy = np.frombuffer(block, np.float32)
    inputs.gather(layout, {"x": [part] * part_count}, block, copy.ctypes.data)
    assert (copy.all(), inputs.is_lent) == (is_copied, not is_copied)
    inputs.release()


def test_telemetry_is_off_before_the_library_loads():
    program = """if True:
        import os, sys
        os.environ["ORT_DISABLE_TELEMETRY"] = "0"
        def watch(event, arguments):
            if event == "ctypes.dlopen" and "onnxruntime/capi" in str(arguments[0]):
                print(os.environ["ORT_DISABLE_TELEMETRY"], "onnxruntime" in sys.modules)
        sys.addaudithook(watch)
        from trtserve.backends.onnxruntime.backend import OnnxRuntimeBackend
        from trtserve.config.device import DeviceSettings
        OnnxRuntimeBackend(DeviceSettings())"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "1 False\n"


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/pod/box",
            "sys/fs/cgroup/pod/box/cpu.max": "max 100000",
            "sys/fs/cgroup/pod/box/memory.max": "max",
            "sys/fs/cgroup/pod/cpu.max": "50000 100000",
            "sys/fs/cgroup/pod/memory.max": "5000",
            "sys/fs/cgroup/pod/memory.stat": "anon 1000\nfile 3000",
        },
        {
            "proc/self/cgroup": "4:memory:/not/mounted\n2:cpu,cpuacct:/",
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "100000",
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "5000",
            "sys/fs/cgroup/memory/memory.stat": "total_cache 3000\ntotal_rss 1000",
        },
    ],
    ids=["v2", "v1"],
)
def test_cgroup_limits_bind(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    limits = HostLimits(tmp_path)
    assert (limits.cores(), limits.total_and_free_bytes()) == (1, (5000, 4000))
