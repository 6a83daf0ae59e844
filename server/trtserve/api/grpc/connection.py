"""One connection to the gRPC port: httpunk's HTTP/2, with gRPC's rules on pings and age.

grpcio's own servers take ten times as long over a call, and receive each message whole before they
tell its size. We use the library below its public interface, so its version is pinned.
"""

import asyncio
import fcntl
import math
import random
import re
import struct
import termios
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any

from grpc import StatusCode
from httpunk import H2Reason, HTTPunkError
from httpunk._httpunk import H2Codec, H2FrameHeaders, H2ProtocolError
from httpunk.asyncio import H2ServerProtocol
from httpunk.h2.server import ServerConnection

from trtserve.api.grpc.backlog import FREE_BYTES, Backlog
from trtserve.api.grpc.rpc import WRITE_TIMEOUT_S, Rpc
from trtserve.api.grpc.service import Service
from trtserve.api.intake import Intake
from trtserve.config.server import ServerConfig

_MAX_HANDSHAKE_S = 120.0
_MAX_METADATA_BYTES = 1 << 14
_FIELD_BYTES = 32  # what HTTP/2 counts for each header, beside its name and value
_LARGE_METADATA = f"the metadata exceed the maximum, {_MAX_METADATA_BYTES} bytes"
_ABANDONED_HEADERS = re.compile("header (block|list) size|too_many_continuations")
# The pauses in which a full server lets a connection's calls catch up with what has come.
_CATCHING_UP_S = (0, 0, 0, 0.002, 0.01, 0.04, 0.1, 0.1, 0.25)

_LIMITS = {
    "max_concurrent_streams": 4096,
    # What may be on its way, and so what a gRPC stream that isn't being read can leave waiting.
    "initial_window_size": 1 << 20,
    "initial_connection_window_size": 64 << 20,
    "max_frame_size": 1 << 18,
    "max_header_list_size": 1 << 18,  # `_has_large_metadata` relies on this
    # Otherwise what is still on its way for calls that we have ended counts against the peer.
    "max_local_error_reset_streams": None,
    "auto_date_header": False,
}
_PING = b"\0\0\x08\x06\0\0\0\0\0keepaliv"  # a whole frame, since the library sends none
_SETTINGS_ACK: Any = H2Codec().receive(b"\0\0\0\4\1\0\0\0\0")[0]
_IDLE_PING_INTERVAL_NS = 7200 * 10**9  # gRPC's, where pings without calls aren't permitted
_AGE_JITTER = 0.1  # so that connections which came together don't leave together
_QUIET_S = 0.5
# With bytes still in the kernel's queue: long enough for TCP to send a lost packet again.
_STALLED_S = 2.0


def handshake_limit_s(config: ServerConfig) -> float:
    """Returns the time for TLS's handshake, and again for HTTP/2's."""
    return min(config.read_timeout_ns / 1e9 or math.inf, _MAX_HANDSHAKE_S)


class _Streams(ServerConnection):
    """Starts a call for each of the library's streams, and cancels it when the stream is reset."""

    owner: "GrpcConnection"
    has_answered = False  # a call sets it whenever it sends
    _partial_bytes = 0  # of the latest reads, if they have ended no frame
    _long_headers: object = None  # a frame of them that took more such bytes than metadata may

    async def start(self) -> None:
        """Applies our limits at once. grpcio makes use of them before it acknowledges them."""
        await super().start()
        super().recv_settings(_SETTINGS_ACK)

    def receive(self, data: bytes) -> list[Any]:
        """Notes headers that are long on the wire. The library gives all their pieces as one."""
        try:
            frames = super().receive(data)
        except H2ProtocolError as error:
            # Later headers may refer to those that it has given up on, so the connection must end.
            if _ABANDONED_HEADERS.search(error.args[-1]):
                self.owner.send_away(_LARGE_METADATA.encode())
            raise
        if not frames:
            self._partial_bytes += len(data)
        elif self._partial_bytes:
            if self._partial_bytes > _MAX_METADATA_BYTES and type(frames[0]) is H2FrameHeaders:
                self._long_headers = frames[0]
            self._partial_bytes = 0
        return frames

    def _has_large_metadata(self, frame: Any) -> bool:
        """The library silently drops the header that passes its limit, and all that follow.

        Then either those before it pass our limit, or that one has 240 KiB. Packed, that is still
        150 KiB, and the first and last reads of it have at most 64 KiB each.
        """
        if frame is self._long_headers:
            self._long_headers = None
            return True
        fields = frame.headers.raw_items()
        size_bytes = sum(map(len, chain(*fields))) + _FIELD_BYTES * len(fields)
        return size_bytes + len(frame.path or "") + len(frame.authority or "") > _MAX_METADATA_BYTES

    def recv_settings(self, frame: Any) -> tuple[bool, list[object], int]:
        return (False, [], 0) if frame.ack else super().recv_settings(frame)

    def recv_window_update(self, frame: Any) -> list[object]:
        """Ignores a call that has crossed our GOAWAY. The library would take it for a fault."""
        return [] if frame.stream_id > self.max_stream_id else super().recv_window_update(frame)

    def recv_reset(self, frame: Any) -> Any:
        return None if frame.stream_id > self.max_stream_id else super().recv_reset(frame)

    def _on_request(self, st: Any, frame: Any, eof: bool) -> None:
        self.accepted(st.id)
        self.owner.start_call(st, frame, eof, is_refused=self._has_large_metadata(frame))

    def _notify_stopped(self, handle: Any, stop: Any, notify_body: bool) -> None:  # type: ignore[override]
        _cancel(handle)
        super()._notify_stopped(handle, stop, notify_body)

    def _notify_reset(self, handle: Any, stop: Any) -> None:  # type: ignore[override]
        _cancel(handle)
        super()._notify_reset(handle, stop)

    def _signal_ready(self) -> None:
        self.owner.has_shaken_hands = True

    def recv_ping(self, frame: Any) -> int:
        if not frame.ack:
            self.owner.note_ping()
        return super().recv_ping(frame)


def _cancel(stream: Any) -> None:
    if isinstance(stream.body_send, Rpc):
        stream.body_send.cancel()


async def _refuse_metadata(rpc: Rpc) -> None:
    """It is a task like any call's, so that a chunk which came with it ends its sequence."""
    rpc.finish(StatusCode.RESOURCE_EXHAUSTED, _LARGE_METADATA)


class GrpcConnection(H2ServerProtocol):
    """Only the event loop uses it. It is in `opened` while it is open."""

    _transport: Any

    def __init__(
        self, service: Service, intake: Intake, config: ServerConfig, opened: "set[GrpcConnection]"
    ) -> None:
        super().__init__()
        self.has_shaken_hands = False
        self._service, self._intake, self._opened = service, intake, opened
        self._settings = config.grpc
        self._streams: Any = None
        self._calls: set[Rpc] = set()
        self._backlog = Backlog(intake.reading)
        self._ended = asyncio.Event()
        self._began_s = self._heard_s = self._moved_s = self._loop.time()
        self._handshake_s = handshake_limit_s(config)
        age_s = config.grpc.max_connection_age_ns / 1e9 or math.inf
        self._old_s = self._began_s + age_s * random.uniform(1 - _AGE_JITTER, 1 + _AGE_JITTER)
        self._leaving_s: float | None = None  # since when it has been told to go
        self._pinged_s: float | None = None  # by us, with no answer yet
        self._ping_count = self._strike_count = 0  # both since we last sent a message
        self._peer_pinged_s = -math.inf
        self._unsent_bytes = 0

    def connection_made(self, transport: Any) -> None:
        self._opened.add(self)
        super().connection_made(transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._opened.discard(self)
        self._ended.set()
        super().connection_lost(exc)
        for rpc in self._calls:
            rpc.cancel()

    def data_received(self, data: bytes) -> None:
        self._heard_s, self._pinged_s = self._loop.time(), None
        super().data_received(data)

    def eof_received(self) -> bool:
        super().eof_received()
        return False  # HTTP/2 has no use for half a connection

    async def receive_some(self, max_bytes: int = 1 << 16) -> Any:
        """Reads nothing from a peer that doesn't read, whose pings' answers would pile up."""
        if self._backlog.charge():
            await self._shed_backlog()
        if self._writing_paused:
            await self.drain_future()
        elif self._buffered:
            await asyncio.sleep(0)  # a flood of tiny frames takes turns with the other connections
        return await super().receive_some(max_bytes)

    async def _shed_backlog(self) -> None:
        """Stops reading for a moment, and then refuses the calls that have the most unread.

        It can't wait for longer: what would let those calls go on may be among the bytes to come.
        """
        for pause_s in _CATCHING_UP_S:
            await asyncio.sleep(pause_s)
            if not self._backlog.charge():
                return
        for rpc in sorted(self._calls, key=lambda each: -each.unread_bytes):
            if self._backlog.size_bytes > FREE_BYTES:
                rpc.refuse_unread(self._backlog.refusal())

    async def _serve(self) -> None:
        self._streams = streams = _Streams(self, backend=self._backend, **_LIMITS)
        streams.owner = self
        with suppress(OSError, HTTPunkError):
            await self._streams.start()
            await self._streams.next_request()  # none comes this way, so it waits for the end
            if not streams.is_failed():
                # Closing on what the peer has yet to send could lose its last answers.
                self._leaving_s = self._leaving_s or self._loop.time()
                await self._ended.wait()
        await self._streams.close()
        del streams.owner
        self._streams = None  # or its buffers would wait for the cycle collector

    def start_call(self, stream: Any, frame: Any, has_all: bool, *, is_refused: bool) -> None:
        service = self._service
        rpc = Rpc(self._streams, stream, frame, self._intake, self._backlog, service.lose_unread)
        self._calls.add(rpc)
        if has_all:
            rpc.send(None)
        work = _refuse_metadata(rpc) if is_refused else service.handle(rpc)
        rpc.start(task := self._loop.create_task(work))
        task.add_done_callback(partial(self._end_call, rpc))

    def note_ping(self) -> None:
        """Counts a strike against a peer that pings too often, and sends it away after too many."""
        own, now_s = self._settings, self._loop.time()
        self._forget_pings_if_answered()
        is_idle = not (self._calls or own.keepalive_permit_without_calls)
        interval_ns = _IDLE_PING_INTERVAL_NS if is_idle else own.min_ping_interval_ns
        self._strike_count += now_s - self._peer_pinged_s < interval_ns / 1e9
        self._peer_pinged_s = now_s
        if 0 < own.max_ping_strikes == self._strike_count - 1:
            self.send_away(b"too_many_pings")  # clients ping less often after these words

    def send_away(self, why: bytes) -> None:
        """Ends the connection and its calls, with words that clients put in their errors."""
        last_id, calm = self._streams.last_processed_id, int(H2Reason.ENHANCE_YOUR_CALM)
        self._transport.write(H2Codec().serialize_go_away(last_id, calm, why))
        self._streams._fail(None)

    def leave(self) -> None:
        """Tells the peer to make no more calls here. `sweep` closes it once it is quiet."""
        if self._leaving_s is None and self._streams:
            self._leaving_s = self._moved_s = self._loop.time()
            self._streams._after(self._streams.begin_graceful_shutdown())

    def sweep(self, now_s: float, *, is_stopping: bool) -> None:
        """Keeps its timers. It is called a few times a second."""
        own = self._settings
        if is_stopping or now_s > self._old_s:
            self.leave()
        if (unsent_bytes := self._count_unsent()) != self._unsent_bytes:
            self._unsent_bytes, self._moved_s = unsent_bytes, now_s
        is_stalled = unsent_bytes and now_s - self._moved_s > WRITE_TIMEOUT_S
        is_mute = not self.has_shaken_hands and now_s - self._began_s > self._handshake_s
        is_dead = self._pinged_s and 0 < own.keepalive_timeout_ns < (now_s - self._pinged_s) * 1e9
        leaving_s = now_s - (self._leaving_s or now_s)
        is_too_old = now_s > self._old_s and 0 < own.max_connection_age_grace_ns < leaving_s * 1e9
        quiet_s = _STALLED_S if unsent_bytes or not is_stopping else _QUIET_S
        if is_stalled or is_mute or is_dead or is_too_old:
            self.drop()
        elif self._leaving_s is None:
            self._ping_if_due(now_s)
        elif any(each.is_held or not is_stopping for each in self._calls):
            self._moved_s = now_s
        elif (is_stopping or not unsent_bytes) and now_s - self._moved_s > quiet_s:
            self.drop()  # a port scanner or a client that has hung would never leave

    def drop(self) -> None:
        self._transport.abort()

    def _ping_if_due(self, now_s: float) -> None:
        own = self._settings
        self._forget_pings_if_answered()
        if (
            0 < own.keepalive_time_ns < (now_s - self._heard_s) * 1e9
            and self._pinged_s is None
            and self.has_shaken_hands
            and (self._calls or own.keepalive_permit_without_calls)
            and not 0 < own.max_pings_without_data <= self._ping_count
            and not self._transport.is_closing()
        ):
            self._transport.write(_PING)  # between two of the library's writes, which are whole
            self._pinged_s, self._ping_count = now_s, self._ping_count + 1

    def _forget_pings_if_answered(self) -> None:
        if self._streams and self._streams.has_answered:
            self._streams.has_answered = False
            self._ping_count, self._strike_count, self._peer_pinged_s = 0, 0, -math.inf

    def _count_unsent(self) -> int:
        """Counts what we and the kernel still hold for the peer."""
        size_bytes: int = self._transport.get_write_buffer_size()
        with suppress(OSError, ValueError, AttributeError):  # it is closing
            descriptor = self._transport.get_extra_info("socket").fileno()
            size_bytes += struct.unpack("i", fcntl.ioctl(descriptor, termios.TIOCOUTQ, bytes(4)))[0]
        return size_bytes

    def _end_call(self, rpc: Rpc, task: asyncio.Task[None]) -> None:
        self._calls.discard(rpc)
        rpc.close()
