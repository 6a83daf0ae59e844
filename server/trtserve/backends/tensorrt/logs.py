"""Collects TensorRT's messages. Most of its calls say why they failed only through these.

Streams share an engine, so an error belongs to the thread on which it is reported.
"""

import logging
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from trtserve.backends.tensorrt.bindings import trt
from trtserve.backends.tensorrt.diagnosis import cause_in

logger = logging.getLogger(__name__)

_LAST_NOTE_COUNT = 20


class Report(NamedTuple):
    code: trt.ErrorCodeTRT
    text: str


class _Thread(threading.local):
    reports: list[Report] | None = None


_thread = _Thread()


def collect_into(reports: list[Report] | None) -> list[Report] | None:
    """Sends this thread's errors there, or with None to the log. Returns where they went before."""
    outer, _thread.reports = _thread.reports, reports
    return outer


@contextmanager
def collecting() -> Iterator[list[Report]]:
    """Collects this thread's errors. The first is the cause; the rest often only follow from it."""
    reports: list[Report] = []
    outer = collect_into(reports)
    try:
        yield reports
    finally:
        collect_into(outer)


def _report(code: trt.ErrorCodeTRT, text: str) -> None:
    if _thread.reports is None:
        logger.error("TensorRT: %s", text)
    else:
        _thread.reports.append(Report(code, text))


class _Logger(trt.ILogger):
    def log(self, severity: trt.ILogger.Severity, msg: str) -> None:
        if int(severity) <= int(trt.ILogger.Severity.ERROR):
            _report(trt.ErrorCodeTRT.UNSPECIFIED_ERROR, msg)
        elif severity == trt.ILogger.Severity.WARNING:
            logger.warning("TensorRT: %s", msg)
        else:
            logger.debug("TensorRT: %s", msg)


class _Recorder(trt.IErrorRecorder):
    """Takes TensorRT's errors with their codes. With it attached, they skip the logger."""

    def report_error(self, code: trt.ErrorCodeTRT, text: str) -> bool:
        _report(code, text)
        return False  # not fatal: TensorRT goes on to fail the call in its usual way

    def get_num_errors(self) -> int:
        return len(_thread.reports or ())

    def get_error_code(self, index: int) -> trt.ErrorCodeTRT:
        return (_thread.reports or [])[index].code

    def get_error_desc(self, index: int) -> str:
        return (_thread.reports or [])[index].text

    def has_overflowed(self) -> bool:
        return False

    def clear(self) -> None:
        if _thread.reports:
            _thread.reports.clear()


# TensorRT keeps the first logger that it is given, for the life of the process.
LOGGER = _Logger()
RECORDER = _Recorder()


class _BuilderLogger(trt.ILogger):
    """Passes the messages of all the builder's threads to the current BuildLog."""

    def __init__(self) -> None:
        super().__init__()
        self.take: Callable[[int, str], None] = lambda severity, text: None

    def log(self, severity: trt.ILogger.Severity, msg: str) -> None:
        self.take(int(severity), msg)


_CHILD_LOGGER = _BuilderLogger()  # TensorRT keeps it for the life of the process


class BuildLog:
    """What TensorRT has logged since a build's last step began, kept to tell why it failed."""

    def __init__(
        self, on_step: Callable[[str], None] | None = None, reports: list[Report] | None = None
    ) -> None:
        """Starts collecting TensorRT's messages for one build.

        `on_step` is told what the library is about to do, so that a crash can be placed.

        A process has only one logger. So a build in the server's own uses the server's, which gives
        only the errors, through `reports`.
        """
        self._on_step = on_step or (lambda step: None)
        self._reports = [] if reports is None else reports
        self._notes: list[str] = []
        self.warnings: list[str] = []
        self.last_node = self.last_operator = ""  # that the parser has begun on
        self.logger: trt.ILogger = LOGGER
        if reports is None:
            self.logger, _CHILD_LOGGER.take = _CHILD_LOGGER, self._take

    def begin(self, step: str) -> None:
        self._on_step(step)
        self._reports.clear()
        self._notes, self.warnings = [], []
        self.last_node = self.last_operator = ""

    @property
    def errors(self) -> list[str]:
        return [report.text for report in self._reports]

    @property
    def cause(self) -> str:
        """The gist of the first error. The rest often only follow from it."""
        return (cause_in(self.errors[0]) if self._reports else "") or "it gave no reason"

    @property
    def last_notes(self) -> list[str]:
        return self._notes[-_LAST_NOTE_COUNT:]

    def sizes_bytes(self, title: str) -> list[int]:
        """Returns the sizes that the builder logged under that title.

        With no GPU to load the plan on, the log is the only source of its sizes.
        """
        found = (re.match(rf"Total {title} Memory: (\d+)", note) for note in self._notes)
        return [int(match[1]) for match in found if match]

    def _take(self, severity: int, text: str) -> None:
        if severity <= int(trt.ILogger.Severity.ERROR):
            self._reports.append(Report(trt.ErrorCodeTRT.UNSPECIFIED_ERROR, text))
        elif severity == int(trt.ILogger.Severity.INFO):
            self._notes.append(text)
        elif severity == int(trt.ILogger.Severity.WARNING):
            self.warnings.append(text)
        elif found := re.fullmatch(r"Parsing node: (.*) \[(\w+)\]", text):
            self.last_node, self.last_operator = found.groups()
            self._on_step(f"parsing node '{found[1]}' ({found[2]})")
