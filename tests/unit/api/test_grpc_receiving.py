"""Calls take turns to send their messages, and are turned away if the host runs out of memory."""

import asyncio

import grpc
import pytest

from trtserve.api.grpc.receiving import Receiver
from trtserve.errors import InvalidRequestError, UnavailableError
from trtserve.host_limits import HostLimits


@pytest.mark.parametrize(
    ("first_bytes", "later_bytes", "answers"),
    [(1 << 30, 1 << 29, "abc"), (1 << 20, 1 << 20, "abc"), (1 << 30, 1 << 20, "a!!")],
    ids=["falling", "short", "short and falling"],
)
def test_only_the_oldest_call_goes_on_while_memory_runs_out(
    monkeypatch, first_bytes, later_bytes, answers
):
    looks, free_bytes = [], [first_bytes]

    def total_and_free_bytes(self):
        looks.append(None)
        return 2 << 30, free_bytes[-1]

    monkeypatch.setattr(HostLimits, "total_and_free_bytes", total_and_free_bytes)

    async def main():
        receiver, arrivals = Receiver(None, 1 << 20), asyncio.Queue()

        async def echo(_, context):
            arrivals.put_nowait(None)
            try:
                return await receiver.message(context)
            except UnavailableError:
                return b"!"

        server, handler = grpc.aio.server(), grpc.stream_unary_rpc_method_handler(echo)
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("s", {"m": handler})])
        port = server.add_insecure_port("127.0.0.1:0")
        await server.start()
        options, is_sending = [("grpc.enable_http_proxy", 0)], asyncio.Event()

        async def late(content):
            await is_sending.wait()
            yield content

        async with grpc.aio.insecure_channel(f"127.0.0.1:{port}", options) as channel:
            calls = []
            for content in (b"a", b"b", b"c"):
                calls.append(channel.stream_unary("/s/m")(late(content)))
                await arrivals.get()
            looks.clear()
            free_bytes.append(later_bytes)
            while not looks:
                await asyncio.sleep(0.01)
            is_sending.set()
            got = b"".join([await call for call in calls])
        await server.stop(None)
        return got.decode()

    assert asyncio.run(asyncio.wait_for(main(), 60)) == answers


class Call:
    """One whose message comes when the test says."""

    def __init__(self):
        self.is_read, self.message = asyncio.Event(), asyncio.get_running_loop().create_future()

    async def read(self):
        self.is_read.set()
        return await self.message


def test_calls_are_read_as_far_as_there_is_room_and_an_idle_one_gives_way(monkeypatch):
    monkeypatch.setattr(HostLimits, "total_and_free_bytes", lambda _: (512 << 20, 210 << 20))
    monkeypatch.setattr("trtserve.api.grpc.receiving._STILL_S", 3600)
    monkeypatch.setattr("trtserve.api.grpc.receiving._MAX_RESERVED_S", 3600)

    async def main():
        receiver, calls = Receiver(None, 16 << 20), [Call() for _ in range(4)]
        tasks = [asyncio.create_task(receiver.message(each)) for each in calls]
        await calls[1].is_read.wait()
        await asyncio.sleep(0.05)
        assert [each.is_read.is_set() for each in calls] == [True, True, False, False]
        calls[0].message.set_result(b"a")
        await calls[2].is_read.wait()
        assert (await tasks[0], calls[3].is_read.is_set()) == (b"a", False)
        monkeypatch.setattr("trtserve.api.grpc.receiving._STILL_S", 0)
        calls[3].message.set_result(b"d")
        assert await tasks[3] == b"d"

    asyncio.run(asyncio.wait_for(main(), 60))


def test_a_read_outlives_a_call_that_gives_up():
    """The library frees a message only if its read is left to finish."""

    async def main():
        call = Call()
        with pytest.raises(InvalidRequestError, match="took too long"):
            await Receiver(0.01, 1 << 20).message(call)
        assert (call.is_read.is_set(), call.message.cancelled()) == (True, False)

    asyncio.run(asyncio.wait_for(main(), 60))


def test_a_small_call_does_not_wait_behind_those_that_hold_the_room(monkeypatch):
    monkeypatch.setattr(HostLimits, "total_and_free_bytes", lambda _: (512 << 20, 1 << 20))
    monkeypatch.setattr("trtserve.api.grpc.receiving._STILL_S", 3600)
    monkeypatch.setattr("trtserve.api.grpc.receiving._MAX_RESERVED_S", 3600)

    async def main():
        receiver, (first, second, small) = Receiver(None, 16 << 20), [Call() for _ in range(3)]
        tasks = [asyncio.create_task(receiver.message(each)) for each in (first, second)]
        await first.is_read.wait()
        small.message.set_result(b"live?")
        assert await receiver.message(small, is_small=True) == b"live?"
        assert (second.is_read.is_set(), tasks[1].done()) == (False, False)

    asyncio.run(asyncio.wait_for(main(), 60))
