"""A core behind a real link, for the servers that run inside a test, under --server-workers."""

import os
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

from trtserve.processes import link
from trtserve.processes.core_host import CoreHost
from trtserve.processes.history import History
from trtserve.processes.remote_core import RemoteCore
from trtserve.processes.seat import Seat
from trtserve.processes.shared import SharedState
from trtserve.transport import Channel


def has_workers():
    return os.environ.get("TRTSERVE_WORKERS", "0") != "0"


@contextmanager
def as_front_end_sees(core):
    """Yields a function for the front end's loop, which gives it that core or a worker's view."""
    if not has_workers():
        yield lambda: core
        return
    with ExitStack() as stack:
        control, carrier, session = (
            [stack.enter_context(each) for each in socket.socketpair(type=kind)]
            for kind in (socket.SOCK_STREAM, socket.SOCK_SEQPACKET, socket.SOCK_STREAM)
        )
        shared, channel = SharedState(1), Channel(control[0], {}, link._CODEC)
        channel.outbox.append(("worker", link.Descriptors(carrier[0]).send(session[0].fileno())))
        channel.flush()
        session[0].close()
        host = CoreHost(core, {}, Seat(1, core.config, shared, History(), control[1], carrier[1]))
        running = stack.enter_context(ThreadPoolExecutor(1)).submit(host.run, None)

        def connect():
            remote = RemoteCore(core.config, shared, SimpleNamespace(hide=core._without_paths))
            remote.attach(session[1])
            return remote

        try:
            yield connect
        finally:
            host.force()
            running.result(60)
