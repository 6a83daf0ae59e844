"""One end of a connection between two of the server's own processes: messages, and calls.

Both ends are forks of one process, over sockets that have no name, so messages are pickled. Nothing
that a Python model or a caller wrote is ever unpickled. Only the event loop uses a link.
"""

import asyncio
import inspect
import itertools
import logging
import os
import pickle
import select
import socket
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from trtserve.errors import TrtserveError, UnavailableError
from trtserve.spec.tensors import DTYPES
from trtserve.transport import Channel, Frame

logger = logging.getLogger(__name__)

_CODEC = partial(pickle.dumps, protocol=pickle.HIGHEST_PROTOCOL), pickle.loads


def core_is_down() -> UnavailableError:
    return UnavailableError("the server's core has ended, and is being restarted. Try again")


class Link:
    def __init__(
        self,
        connection: socket.socket,
        handlers: Mapping[str, Callable[..., None]],
        services: Mapping[str, Callable[..., Any]],
        on_end: Callable[[], None],
        loop: asyncio.AbstractEventLoop | None = None,
    ) -> None:
        """`handlers` take the messages, by kind. `services` answer the calls, or are awaited."""
        connection.setblocking(False)
        self.channel = Channel(connection, DTYPES, _CODEC)
        self.frame = Frame([], {}, DTYPES)  # of the message that is being handled
        self.is_open = True
        self._handlers: dict[str, Callable[..., None]] = {
            **handlers,
            "ask": self._serve,
            "reply": self._take_reply,
            "forget": self._forget,
        }
        self._services, self._on_end = services, on_end
        self._loop = loop or asyncio.get_running_loop()
        self._next_number = itertools.count().__next__
        self._asked: dict[int, asyncio.Future[bytes]] = {}
        self._serving: dict[int, asyncio.Task[None]] = {}
        self._unhandled: deque[Frame] = deque()
        self._will_flush = self._is_blocked = self._has_ended = False
        self._loop.add_reader(connection.fileno(), self._read)

    def tell(self, *message: object) -> None:
        """Sends a message, together with the others of this turn of the loop."""
        self.channel.outbox.append(message)
        if not self._will_flush:
            self._will_flush = True
            self._loop.call_soon(self.flush)

    def flush(self) -> None:
        self._will_flush = False
        if not self.is_open:
            self.channel.outbox.clear()
            return
        try:
            is_blocked = not self.channel.flush()
        except ConnectionError:  # reading will find its end
            is_blocked = False
        except Exception:
            logger.exception("a message to another of the server's processes can't be sent")
            is_blocked, self._has_ended = False, True
            self._loop.call_soon(self._handle)
        if is_blocked and not self._is_blocked:
            self._loop.add_writer(self.channel.socket.fileno(), self.flush)
        elif self._is_blocked and not is_blocked:
            self._loop.remove_writer(self.channel.socket.fileno())
        self._is_blocked = is_blocked

    async def ask(self, service: str, *arguments: object) -> Any:
        """Calls one of the other end's services, and returns its result or raises its error."""
        if not self.is_open:
            raise core_is_down()
        reply = self._asked[number := self._next_number()] = self._loop.create_future()
        self.tell("ask", number, service, arguments)
        try:
            return _result(await reply)
        finally:
            if self._asked.pop(number, None):
                self.tell("forget", number)

    def call(self, service: str, *arguments: object) -> Any:
        """Does what `ask` does, and holds up the loop meanwhile. It is for quick services.

        Messages that come first are handled in a later turn, so no other code runs in between.
        """
        number, waiting = self._next_number(), select.poll()
        self.channel.outbox.append(("ask", number, service, arguments))
        while self.is_open and not self._has_ended:
            self.flush()
            if self._has_ended:
                break
            waiting.register(self.channel.socket, select.POLLIN | select.POLLOUT * self._is_blocked)
            waiting.poll()
            frames = self._receive()
            self._loop.call_soon(self._handle)
            for frame in frames:
                for message in frame.messages:
                    if message[0] == "reply" and message[1] == number:
                        return _result(message[2])
        raise core_is_down()

    def drain(self) -> None:
        """Handles all that the other process has sent, now that it has ended, and closes."""
        while self.is_open and not self._has_ended and self._receive():
            pass
        self._has_ended = True
        self._handle()

    def close(self) -> None:
        if not self.is_open:
            return
        self.is_open = False
        self._loop.remove_reader(self.channel.socket.fileno())
        self._loop.remove_writer(self.channel.socket.fileno())
        self.channel.close()
        for task in self._serving.values():
            task.cancel()
        for reply in self._asked.values():
            if not reply.done():
                reply.set_exception(core_is_down())
        self._on_end()

    def _read(self) -> None:
        self._receive()
        self._handle()

    def _receive(self) -> list[Frame]:
        try:
            frames = self.channel.receive()
        except BlockingIOError:
            return []
        except (EOFError, ConnectionError):
            self._has_ended = True
            return []
        except Exception:  # what follows can't be trusted either
            logger.exception("a message from another of the server's processes can't be read")
            self._has_ended = True
            return []
        self._unhandled.extend(frames)
        return frames

    def _handle(self) -> None:
        handlers, idle = self._handlers, self.frame
        while self._unhandled and self.is_open:
            self.frame = self._unhandled.popleft()
            for message in self.frame.messages:
                try:
                    handlers[message[0]](*message[1:])
                except Exception:  # its sender would wait for ever, so the link starts anew
                    logger.exception("a message of the kind '%s' failed", message[0])
                    self.close()
                    break
        self.frame = idle  # or its blocks wouldn't go back
        if self._has_ended:
            self.close()

    def _serve(self, number: int, service: str, arguments: tuple[object, ...]) -> None:
        async def finish(work: Any) -> None:
            try:
                self.tell("reply", number, pickle.dumps((await work, None)))
            except Exception as error:
                self.tell("reply", number, _failure(service, error))
            finally:
                del self._serving[number]

        try:
            result = self._services[service](*arguments)
            if not inspect.isawaitable(result):
                self.tell("reply", number, pickle.dumps((result, None)))
                return
        except Exception as error:
            self.tell("reply", number, _failure(service, error))
            return
        self._serving[number] = self._loop.create_task(finish(result))

    def _take_reply(self, number: int, content: bytes) -> None:
        if (reply := self._asked.pop(number, None)) and not reply.done():
            reply.set_result(content)

    def _forget(self, number: int) -> None:
        if task := self._serving.get(number):
            self._loop.call_soon(task.cancel)  # by when it has begun, and so will clean up


class Descriptors:
    """Carries file descriptors beside a link, each under a number that a message then names."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self.socket = connection
        self._received: dict[int, int] = {}
        self._next_number = itertools.count().__next__

    def send(self, descriptor: int) -> int:
        number = self._next_number()
        with suppress(OSError):  # the other end has gone, or will find this one missing
            socket.send_fds(self.socket, [b"%d" % number], [descriptor])
        return number

    def take(self, number: int) -> int:
        with suppress(BlockingIOError):
            while number not in self._received:
                text, descriptors, _, _ = socket.recv_fds(self.socket, 32, 1)
                if not text:
                    break
                for each in descriptors:
                    os.set_inheritable(each, False)
                    self._received[int(text)] = each
        if number not in self._received:
            raise UnavailableError("the server has too many open files")
        return self._received.pop(number)


def _result(content: bytes) -> Any:
    result, error = pickle.loads(content)
    if error:
        raise error
    return result


def _failure(service: str, error: Exception) -> bytes:
    if not isinstance(error, TrtserveError):
        logger.error("a call of %s failed", service, exc_info=error)
        error = TrtserveError("the call failed; the server's log has the cause")
    return pickle.dumps((None, error))
