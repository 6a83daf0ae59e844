"""Regions, their registry and the steps of a copy, on real shared-memory objects."""

import asyncio
import ctypes
import errno
import mmap
import os
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from tests.support.shared_memory import shared_object
from trtserve.api import shared_copies
from trtserve.api.intake import Call, Intake
from trtserve.api.shared_memory import region as region_module
from trtserve.api.shared_memory import registry as registry_module
from trtserve.api.shared_memory.region import Region
from trtserve.api.shared_memory.registry import Registry
from trtserve.config.server import ServerConfig
from trtserve.errors import InvalidRequestError
from trtserve.protocol.shared_tensors import Place, SharedTensors
from trtserve.spec.tensors import DTYPES

PAGE = mmap.PAGESIZE


@pytest.fixture(params=["directly", "in a sandbox"])
def path(request, monkeypatch):
    def forbidden(*_):
        ctypes.set_errno(errno.EPERM)
        return -1

    if request.param == "in a sandbox":
        monkeypatch.setattr(region_module, "_TO_MAPPING", forbidden)
        monkeypatch.setattr(region_module, "_FROM_MAPPING", forbidden)
    with shared_object(bytes(64 * PAGE)) as path:
        yield path


def test_a_write_changes_only_its_own_bytes(path):
    content, start = os.urandom(40 * PAGE + 3), PAGE + 5
    with closing(Region("r", path.name, start, len(content) + 7)) as region:
        region.write(7, memoryview(content))
        region.read(7, memoryview(copy := bytearray(len(content))))
        with pytest.raises(InvalidRequestError, match=r"Invalid offset \+ byte size"):
            region.write(8, memoryview(content))
    assert copy == content
    assert path.read_bytes() == (bytes(start + 7) + content).ljust(64 * PAGE, b"\0")


@pytest.mark.parametrize("left_bytes", [0, PAGE, 20 * PAGE + 1, 64 * PAGE - 1])
def test_a_shrunk_object_fails_a_copy_and_stays_shrunk(path, left_bytes):
    with closing(Region("r", path.name, 0, 64 * PAGE)) as region:
        os.truncate(path, left_bytes)
        for copy in (region.read, region.write):
            with pytest.raises(InvalidRequestError, match="has been shrunk"):
                copy(0, memoryview(bytearray(64 * PAGE)))
    assert path.stat().st_size == left_bytes


@pytest.mark.parametrize(("limit", "value"), [("MAX_REGIONS", 2), ("MAX_MAPPED_BYTES", 16)])
def test_regions_are_bounded_with_those_that_only_a_request_still_holds(monkeypatch, limit, value):
    monkeypatch.setattr(registry_module, limit, value)

    async def check(key):
        registry = Registry(is_on=True)
        registry.register("a", key, 0, 8)
        held = registry.acquire("a")
        registry.unregister("a")
        registry.register("a", key, 8, 8)
        with pytest.raises(InvalidRequestError, match="Unregister some"):
            registry.register("b", key, 0, 8)
        registry.release([held])
        registry.register("b", key, 0, 8)
        assert [(x.name, x.offset) for x in registry.status("")] == [("a", 8), ("b", 0)]
        registry.unregister("")

    with shared_object(bytes(16)) as path:
        before = set(Path("/proc/self/fd").iterdir())
        asyncio.run(check(path.name))
        assert set(Path("/proc/self/fd").iterdir()) <= before


@pytest.mark.parametrize("cause", ["its caller leaves", "its call ends"])
def test_a_long_write_lets_the_loop_turn_and_stops_with_its_call(cause):
    size_bytes, watched = 32 << 20, []

    async def check(path):
        call = Call(None, Intake(ServerConfig()), watched.append)
        call.answer = object()
        with closing(Region("r", path.name, 0, size_bytes)) as region, path.open("rb", 0) as file:
            call.regions = {"r": region}
            shared = SharedTensors(outputs={"y": Place("r", 0, size_bytes)})
            outputs = {"y": np.ones(size_bytes, DTYPES["UINT8"])}
            task = asyncio.create_task(
                shared_copies.write_outputs(call, shared, outputs, size_bytes)
            )
            while os.pread(file.fileno(), 1, 0) != b"\1" and not task.done():
                await asyncio.sleep(0)
            if cause == "its caller leaves":
                watched[-1].cancel()
            else:
                call.regions = None
            written_bytes = file.read().count(1)
            await asyncio.wait([task])
        assert task.cancelled()
        return written_bytes

    with shared_object(bytes(size_bytes)) as path:
        assert 0 < asyncio.run(check(path)) == path.read_bytes().count(1) < size_bytes
