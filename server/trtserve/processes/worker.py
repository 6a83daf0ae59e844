"""A worker's process: an ordinary front end, whose core is in another process."""

import asyncio
import socket
from collections.abc import Callable

from uvicorn.loops.auto import auto_loop_factory

from trtserve import heap
from trtserve.api.auth.keys import KeyFile
from trtserve.api.auth.tls import Tls
from trtserve.api.front_end import FrontEnd
from trtserve.api.intake import Intake, Sharing
from trtserve.processes.link import Descriptors, Link
from trtserve.processes.regions import RemoteRegistry
from trtserve.processes.remote_core import RemoteCore
from trtserve.processes.seat import Seat
from trtserve.repository.paths import PathHider

_BEAT_S = 0.5


def run_worker(seat: Seat, keys: KeyFile | None, tls: Tls | None, paths: PathHider) -> None:
    heap.bound_freed_heap()
    with asyncio.Runner(loop_factory=auto_loop_factory()) as runner:
        runner.run(_serve(seat, keys, tls, paths))


async def _serve(seat: Seat, keys: KeyFile | None, tls: Tls | None, paths: PathHider) -> None:
    config, shared, descriptors = seat.config, seat.shared, Descriptors(seat.descriptors)
    core = RemoteCore(config, shared, paths)
    if seat.core:
        core.attach(seat.core)
    regions = RemoteRegistry(descriptors, is_on=config.allow_client_shm)
    reading, pending, decoding = (
        shared.tally(each, seat.number) for each in ("reading", "pending", "decoding")
    )
    connections = {each: shared.tally(each, seat.number) for each in ("http", "grpc")}
    sharing = Sharing(reading, pending, decoding, shared.decoding_turn, regions, connections)
    front_end = FrontEnd(core, keys, tls, Intake(config, sharing))
    link_count = int(seat.core is not None)

    def attach(number: int) -> None:
        nonlocal link_count
        link_count += 1
        core.attach(socket.socket(fileno=descriptors.take(number)))

    def beat() -> None:
        shared.beats[seat.number] += 1
        if not core.is_attached:  # a link can break while the core lives
            regions.link.tell("reconnect", link_count)
        asyncio.get_running_loop().call_later(_BEAT_S, beat)

    handlers: dict[str, Callable[..., None]] = {
        "core": attach,
        "drop region": regions.drop,
        "force": front_end.force,
    }
    regions.link = Link(seat.control, handlers, {}, front_end.force)
    beat()
    assert seat.sockets is not None
    await front_end.serve(seat.sockets, lambda _: None)
    core.detach()
