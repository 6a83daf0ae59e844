"""Calls a function in a child process, which ends when this one does.

The child's log records and errors come back as if they were this process's own.
"""

import ctypes
import logging
import math
import os
import pickle
import pkgutil
import signal
import sys
import threading
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from logging.handlers import QueueHandler
from pathlib import Path
from subprocess import PIPE, Popen
from typing import IO, TYPE_CHECKING, Any

from trtserve.errors import TooSlowError, TrtserveError

if TYPE_CHECKING:
    from trtserve.child_memory import Allowance

_PR_SET_PDEATHSIG = 1
# Start-up code, such as a sitecustomize module, may print before the child has its say.
_START = b"trtserve child messages\n"


def call_in_child(
    function: str,
    *arguments: object,
    activity: str,
    environ: Mapping[str, str] | None = None,
    allowance: "Allowance | None" = None,
    time_limit_s: float = 0,
) -> Any:
    """Calls `function`, given as "module:name", which only the child imports.

    `activity` leads a message. The child is ended with an OutOfMemoryError before it exhausts the
    host, or if it outgrows an `allowance` that can't be raised. A cancelled load ends it too, as
    does a time limit other than 0.
    """
    from trtserve import cancellation  # a child does without these two
    from trtserve.child_memory import POLL_S, MemoryCap

    call = arguments, logging.getLogger(__package__).getEffectiveLevel()
    with ExitStack() as held:
        cap = MemoryCap(activity, allowance, held)
        # Out of Ctrl-C's reach: it ends when its standard input does, even if we are killed.
        with Popen(
            [sys.executable, "-P", "-m", __name__, function],
            stdin=PIPE,
            stdout=PIPE,
            # ONNX Runtime's telemetry is on by default, and a child may import it.
            env={**os.environ, "ORT_DISABLE_TELEMETRY": "1", **(environ or {})},
            start_new_session=True,
        ) as child:
            assert child.stdin is not None
            answers: list[object] = []
            talk = threading.Thread(target=_talk, args=(child, call, answers), daemon=True)
            talk.start()
            end_s = time.monotonic() + (time_limit_s or math.inf)
            try:
                while talk.is_alive():
                    cancellation.check()
                    cap.enforce(child.pid)
                    if time.monotonic() > end_s:
                        raise TooSlowError(
                            f"{activity} took longer than {time_limit_s:g} s, and was stopped"
                        )
                    talk.join(POLL_S)
                if not answers:
                    child.wait()
            finally:
                child.kill()
                status = child.wait()
                talk.join()
                with suppress(BrokenPipeError):
                    child.stdin.close()
    if answers:
        if isinstance(answers[0], BaseException):
            raise answers.pop()  # type: ignore[misc]
        return answers[0]
    cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
    raise TrtserveError(f"{activity} ended without an answer: {cause}")


def _talk(child: Popen[bytes], call: object, answers: list[object]) -> None:
    """Sends the call, and appends its result or its error, unless the child ends first."""
    assert child.stdin is not None
    assert child.stdout is not None
    try:
        pickle.dump(call, child.stdin)
        child.stdin.flush()
        answers.append(_answer(child.stdout))
    except (EOFError, BrokenPipeError, pickle.UnpicklingError):
        child.stdout.read()
    except Exception as error:
        answers.append(error)


def _answer(messages: IO[bytes]) -> object:
    for line in messages:
        if line.endswith(_START):
            break
    while isinstance(message := pickle.load(messages), logging.LogRecord):
        if (logger := logging.getLogger(message.name)).isEnabledFor(message.levelno):
            logger.handle(message)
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


def _await_parents_end() -> None:
    os.read(sys.stdin.fileno(), 1)  # the parent writes no more, so this returns when it has gone
    os._exit(1)


def end_with_parent() -> None:
    """Has Linux kill this process with its parent, even while it is stopped."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))


def _yield_to_parent() -> None:
    """Has Linux kill it first if memory runs out."""
    if sys.platform == "linux":
        end_with_parent()
        with suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("1000")


def _main() -> None:
    _yield_to_parent()
    parent = _Parent()
    logging.getLogger().addHandler(QueueHandler(parent))  # type: ignore[arg-type]
    logging.captureWarnings(True)
    try:
        arguments, log_level = pickle.load(sys.stdin.buffer)
    except (EOFError, pickle.UnpicklingError):  # the parent has been killed
        os._exit(1)
    logging.getLogger(__package__).setLevel(log_level)
    threading.Thread(target=_await_parents_end, daemon=True).start()
    try:
        parent.put_nowait(pkgutil.resolve_name(sys.argv[1])(*arguments))
    except (TrtserveError, OSError) as error:
        parent.put_nowait(error)
    os._exit(0)


if __name__ == "__main__":
    _main()
