"""What TensorRT logs during a build, kept for telling why the build failed."""

import logging
import re
from collections.abc import Callable

from trtserve.backends.tensorrt.bindings import trt
from trtserve.backends.tensorrt.diagnosis import cause_in
from trtserve.backends.tensorrt.reports import LOGGER, Report

logger = logging.getLogger(__name__)

_LAST_NOTE_COUNT = 20


class _Logger(trt.ILogger):
    """For all the builder's threads."""

    def __init__(self) -> None:
        super().__init__()
        self.take: Callable[[int, str], None] = lambda severity, text: None

    def log(self, severity: trt.ILogger.Severity, msg: str) -> None:
        self.take(int(severity), msg)


_CHILD_LOGGER = _Logger()  # TensorRT keeps it for the life of the process


class BuildLog:
    """The messages since the last step began."""

    def __init__(
        self, on_step: Callable[[str], None] | None = None, reports: list[Report] | None = None
    ) -> None:
        """`on_step` is told what the library is about to do, so that a crash can be placed.

        A process has only one logger. So a build in the server's own uses the server's, which
        gives only the errors, through `reports`.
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
        """The first error. The rest often only follow from it."""
        return (cause_in(self.errors[0]) if self._reports else "") or "it gave no reason"

    @property
    def last_notes(self) -> list[str]:
        return self._notes[-_LAST_NOTE_COUNT:]

    def sizes_bytes(self, title: str) -> list[int]:
        """With no GPU to load the plan on, the log is the only source of its sizes."""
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
