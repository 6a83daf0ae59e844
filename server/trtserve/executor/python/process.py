"""One process of a Python model: its start, its messages, its output and its end.

Only the runtime's loop uses it.
"""

import asyncio
import codecs
import fcntl
import itertools
import logging
import os
import re
import signal
import socket
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from subprocess import DEVNULL, Popen
from typing import Any, NamedTuple

from trtserve import stub
from trtserve.errors import TrtserveError
from trtserve.spec.tensors import DTYPES
from trtserve.transport import Channel

logger = logging.getLogger(__name__)

STUB_FOLDER = Path(stub.__file__).parent

_LAST_WORDS_S = 0.1  # for a process to write its traceback, or to end by itself
_EXIT_POLL_S = 0.005
_OUTPUT_READ_BYTES = 1 << 13
_MAX_LINE_CHARACTERS = 1 << 14
_MAX_LAST_READS = 16


class Interpreter(NamedTuple):
    command: tuple[str, ...]  # which takes Python's own arguments
    environ: Mapping[str, str]  # beside the server's
    hold: object = None  # keeps an environment that was unpacked from being removed


class ProcessEndedError(TrtserveError):
    """A process has ended before it replied."""


class Process:
    def __init__(self, model: str, interpreter: Interpreter, environ: Mapping[str, str]) -> None:
        """Starts it. `handlers` are given a frame and a message's fields, by the message's kind."""
        self.handlers: dict[str, Callable[..., None]] = {"reply": self._reply, "log": self._log}
        self.after_reading: Callable[[], None] | None = None  # once, if a handler sets it
        self.on_end: list[Callable[[], None]] = []  # once it takes and gives no more messages
        self.is_open = True
        self._model = model
        self._loop = asyncio.get_running_loop()
        self.ended: asyncio.Future[str] = self._loop.create_future()  # with how, once it has gone
        self._numbers = itertools.count()
        self._replies: dict[int, asyncio.Future[Any]] = {}
        self._is_reading = self._is_blocked = False
        with ExitStack() as ours, ExitStack() as theirs:
            own_end, other_end = socket.socketpair()
            ours.enter_context(own_end)
            theirs.enter_context(other_end)
            lifeline, self._lifeline = _pipe(theirs, ours)
            (stdout, to_stdout), (stderr, to_stderr) = _pipe(ours, theirs), _pipe(ours, theirs)
            script = STUB_FOLDER / "launch.py"
            try:
                self._child = Popen(
                    [*interpreter.command, "-u", script, str(other_end.fileno())],
                    stdin=DEVNULL,
                    stdout=to_stdout,
                    stderr=to_stderr,
                    pass_fds=(other_end.fileno(), lifeline),
                    env={**os.environ, **interpreter.environ, **environ},
                    start_new_session=True,  # out of Ctrl-C's reach, and a group to end as one
                )
            except OSError as error:
                text = f"{interpreter.command[0]} can't be started: {error.strerror}"
                raise TrtserveError(text) from None
            _kill_group_at_hang_up(lifeline, self._child.pid)
            ours.pop_all()
        self.pid = self._child.pid
        own_end.setblocking(False)
        self.channel = Channel(own_end, DTYPES)
        self._loop.add_reader(own_end.fileno(), self._read)
        self._stdout = _Output(model, stdout, logging.INFO)
        self._stderr = _Output(model, stderr, logging.WARNING)

    def send(self, *message: object) -> None:
        """Sends a message. Those sent while its own are being handled go together afterwards."""
        if self.is_open:
            self.channel.outbox.append(message)
            if not self._is_reading:
                self.flush()

    def flush(self) -> None:
        try:
            is_blocked = self.is_open and not self.channel.flush()
        except OSError:  # reading will find its end
            is_blocked = False
        if is_blocked and not self._is_blocked:
            self._loop.add_writer(self.channel.socket.fileno(), self.flush)
        elif self._is_blocked and not is_blocked and self.is_open:
            self._loop.remove_writer(self.channel.socket.fileno())
        self._is_blocked = is_blocked

    async def ask(self, kind: str, *arguments: object) -> Any:
        """Gives an order, and returns its result. Raises TrtserveError if that has failed."""
        number, reply = next(self._numbers), self._loop.create_future()
        self._replies[number] = reply
        try:
            self.send(kind, number, *arguments)
            await asyncio.wait([reply, self.ended], return_when=asyncio.FIRST_COMPLETED)
        finally:
            del self._replies[number]
        if not reply.done():
            said = f". Its last words: {self._stderr.last_line}" * bool(self._stderr.last_line)
            raise ProcessEndedError(f"its process {self.ended.result()} during {kind}{said}")
        result, refusal = reply.result()
        if refusal is not None:
            raise TrtserveError(f"{kind} failed: {refusal}")
        return result

    def check_alive(self) -> None:
        """Notices its end, even if something that it has started keeps the socket open."""
        if self.is_open and self._has_exited():
            self._read()
            self.end()

    def end(self, cause: str | None = None, *, with_traceback: bool = False) -> None:
        """Ends it, with all that it has started. `cause` says how, in place of its exit status."""
        if not self.is_open:
            return
        self.is_open = False
        self._loop.remove_reader(self.channel.socket.fileno())
        self._loop.remove_writer(self.channel.socket.fileno())
        if with_traceback:
            os.kill(self.pid, signal.SIGUSR1)
        self._ending = self._loop.create_task(self._reap(cause, with_traceback or not cause))
        for callback in self.on_end:
            callback()

    async def _reap(self, cause: str | None, is_patient: bool) -> None:
        end_s = self._loop.time() + _LAST_WORDS_S
        while is_patient and self._loop.time() < end_s and not self._has_exited():
            await asyncio.sleep(_EXIT_POLL_S)
        with suppress(OSError):  # its id is still its own, since it hasn't been waited for
            os.killpg(self.pid, signal.SIGKILL)
        while (status := self._child.poll()) is None:
            await asyncio.sleep(_EXIT_POLL_S)
        os.close(self._lifeline)
        self.channel.close()
        self._stdout.close()
        self._stderr.close()
        self.handlers, self.on_end, self.after_reading = {}, [], None
        if status < 0:
            self.ended.set_result(cause or f"was ended by a signal ({signal.strsignal(-status)})")
        else:
            self.ended.set_result(cause or f"exited with status {status}")

    def _has_exited(self) -> bool:
        if sys.platform != "linux":
            return self._child.poll() is not None
        return os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None

    def _read(self) -> None:
        self._is_reading = True
        try:
            for frame in self.channel.receive():
                for kind, *fields in frame.messages:
                    self.handlers[kind](frame, *fields)
        except BlockingIOError:
            pass
        except (EOFError, ConnectionError):
            self.end()
        except Exception as error:
            logger.debug("model '%s': a message can't be read", self._model, exc_info=True)
            self.end(f"was ended for a message that can't be read ({error!r:.200})")
        finally:
            if after_reading := self.after_reading:
                self.after_reading = None
                after_reading()
            self._is_reading = False
            if self.channel.outbox:
                self.flush()

    def _reply(self, frame: object, number: int, result: Any, refusal: str | None) -> None:
        if reply := self._replies.get(number):
            reply.set_result((result, refusal))

    def _log(self, frame: object, level: int, text: str) -> None:
        _log(self._model, min(max(level, logging.DEBUG), logging.ERROR), text)


class _Output:
    """Logs each line of a process's standard output or error."""

    def __init__(self, model: str, descriptor: int, level: int) -> None:
        self.last_line = ""
        self._model, self._descriptor, self._level = model, descriptor, level
        self._decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
        self._unfinished = ""
        os.set_blocking(descriptor, False)
        asyncio.get_running_loop().add_reader(descriptor, self._read)

    def close(self) -> None:
        for _ in range(_MAX_LAST_READS):
            if not self._read():
                break
        self._write([self._unfinished])
        asyncio.get_running_loop().remove_reader(self._descriptor)
        os.close(self._descriptor)

    def _read(self) -> bool:
        try:
            content = os.read(self._descriptor, _OUTPUT_READ_BYTES)
        except BlockingIOError:
            return False
        if not content:
            asyncio.get_running_loop().remove_reader(self._descriptor)
        *lines, self._unfinished = re.split(
            "[\r\n]", self._unfinished + self._decoder.decode(content)
        )
        if len(self._unfinished) > _MAX_LINE_CHARACTERS:
            lines.append(self._unfinished)
            self._unfinished = ""
        self._write(lines)
        return bool(content)

    def _write(self, lines: list[str]) -> None:
        for line in filter(str.strip, lines):
            self.last_line = line.strip()[:300]
            _log(self._model, self._level, line)


def _log(model: str, level: int, text: str) -> None:
    text = text.encode(errors="backslashreplace").decode()
    logger.log(level, "model '%s': %s", model, text, extra={"fields": {"model": model}})


def _pipe(reader: ExitStack, writer: ExitStack) -> tuple[int, int]:
    ends = os.pipe()
    reader.callback(os.close, ends[0])
    writer.callback(os.close, ends[1])
    return ends


def _kill_group_at_hang_up(descriptor: int, group: int) -> None:
    """Has Linux kill a process group when the pipe's other end closes, as it does when we end.

    Unlike a watching thread, this needs no GIL. Unlike PR_SET_PDEATHSIG, it also reaches what the
    model has started.
    """
    if sys.platform == "linux":
        fcntl.fcntl(descriptor, fcntl.F_SETOWN, -group)
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_ASYNC)
