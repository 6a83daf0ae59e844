"""Calls whose messages are still arriving are turned away when the host runs out of memory."""

import asyncio

import grpc
import pytest

from trtserve.api.grpc_receiving import Receiver
from trtserve.errors import UnavailableError
from trtserve.host_limits import HostLimits


@pytest.mark.parametrize(("free_bytes", "answers"), [(1 << 30, "abc"), (1 << 20, "a!!")])
def test_only_the_oldest_call_goes_on_while_memory_is_short(monkeypatch, free_bytes, answers):
    looks = []

    def total_and_free_bytes(self):
        looks.append(None)
        return 2 << 30, free_bytes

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
            while not looks:
                await asyncio.sleep(0.01)
            is_sending.set()
            got = b"".join([await call for call in calls])
        await server.stop(None)
        return got.decode()

    assert asyncio.run(asyncio.wait_for(main(), 60)) == answers
