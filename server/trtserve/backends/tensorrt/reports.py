"""TensorRT's logger and error recorder. Most of its calls say why they failed only through these.

Streams share an engine, so an error belongs to the thread on which it is reported.
"""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from trtserve.backends.tensorrt.bindings import trt

logger = logging.getLogger(__name__)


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
    """This thread's errors. The first is the cause; the rest often only follow from it."""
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
    """With a recorder attached, errors come with their codes, and skip the logger."""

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
