"""Calls a function in a child process, which ends when this one does.

The child's log records and errors come back as if they were this process's own.
"""

import logging
import os
import pickle
import pkgutil
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from logging.handlers import QueueHandler
from typing import IO, Any

from trtserve.errors import TrtserveError

# Start-up code, such as a sitecustomize module, may print before the child has its say.
_START = b"trtserve child messages\n"


def call_in_child(
    function: str, *arguments: object, activity: str, environ: Mapping[str, str] | None = None
) -> Any:
    """`function` is "module:name", which only the child imports. `activity` leads a message."""
    # Out of Ctrl-C's reach: it ends when its standard input does, even if we are killed.
    with subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        # ONNX Runtime's telemetry is on by default, and a child may import it.
        env={**os.environ, "ORT_DISABLE_TELEMETRY": "1", **(environ or {})},
        start_new_session=True,
    ) as child:
        assert child.stdin is not None
        assert child.stdout is not None
        try:
            with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
                pickle.dump((function, arguments), child.stdin)
                child.stdin.flush()
                return _answer(child.stdout)
            child.stdout.read()
            status = child.wait()
        finally:
            child.kill()
            child.wait()
            with suppress(BrokenPipeError):
                child.stdin.close()
    cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
    raise TrtserveError(f"{activity} ended without an answer: {cause}")


def _answer(messages: IO[bytes]) -> Any:
    for line in messages:
        if line.endswith(_START):
            break
    while isinstance(message := pickle.load(messages), logging.LogRecord):
        if (logger := logging.getLogger(message.name)).isEnabledFor(message.levelno):
            logger.handle(message)
    if isinstance(message, BaseException):
        raise message
    return message


class _Parent:
    def __init__(self) -> None:
        self._pipe = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # libraries print
        self._pipe.write(_START)
        self._lock = threading.Lock()

    def put_nowait(self, message: object) -> None:
        with self._lock:
            pickle.dump(message, self._pipe)
            self._pipe.flush()


def _end_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)  # the parent writes no more, so this returns when it has gone
    os._exit(1)


def _main() -> None:
    parent = _Parent()
    logging.getLogger().addHandler(QueueHandler(parent))  # type: ignore[arg-type]
    logging.captureWarnings(True)
    try:
        function, arguments = pickle.load(sys.stdin.buffer)
    except (EOFError, pickle.UnpicklingError):  # the parent has been killed
        os._exit(1)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    try:
        parent.put_nowait(pkgutil.resolve_name(function)(*arguments))
    except (TrtserveError, OSError) as error:
        parent.put_nowait(error)
    os._exit(0)


if __name__ == "__main__":
    _main()
