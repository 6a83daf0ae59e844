"""Checks calls into TensorRT, which fail by returning False or None, or only by a report."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NoReturn

from trtserve.backends.contract import ShortOfMemoryError
from trtserve.backends.tensorrt import driver
from trtserve.backends.tensorrt.allocator import Draw, LedgerAllocator
from trtserve.backends.tensorrt.bindings import trt
from trtserve.backends.tensorrt.reports import Report, collecting
from trtserve.errors import InvalidRequestError, TrtserveError

logger = logging.getLogger(__name__)

# On a device that still works, these mean that the model can't take the shapes or the values.
_REFUSALS = (
    trt.ErrorCodeTRT.INVALID_ARGUMENT,
    trt.ErrorCodeTRT.INVALID_CONFIG,
    trt.ErrorCodeTRT.FAILED_EXECUTION,
    trt.ErrorCodeTRT.FAILED_COMPUTATION,
)


@dataclass(eq=False)
class Calls:
    draw: Draw
    reports: list[Report]

    def check(self, succeeded: bool, action: str) -> None:
        if not succeeded or self.reports:
            self.fail(action)

    def fail(self, action: str, kind: type[TrtserveError] = TrtserveError) -> NoReturn:
        cause = self.reports[0].text if self.reports else "it gave no reason"
        self.raise_if_starved(cause)
        raise kind(f"TensorRT failed {action}: {cause}")

    def raise_if_starved(self, cause: str) -> None:
        """TensorRT's own words for a lost device or a refused allocation would mislead."""
        driver.raise_if_lost(cause)
        if self.draw.failure:
            raise self.draw.failure
        if self.draw.missing_bytes:
            raise ShortOfMemoryError(missing_bytes=self.draw.missing_bytes)

    def pass_on(self) -> None:
        """Logs the reports of calls that succeeded all the same."""
        for report in self.reports:
            logger.warning("TensorRT: %s", report.text)
        self.reports.clear()

    def fail_run(self, action: str, *, is_refusal: bool) -> NoReturn:
        is_refusal |= any(report.code in _REFUSALS for report in self.reports)
        self.fail(action, InvalidRequestError if is_refusal else TrtserveError)


@contextmanager
def calling(allocator: LedgerAllocator, draw: Draw) -> Iterator[Calls]:
    with allocator.drawing(draw), collecting() as reports:
        calls = Calls(draw, reports)
        yield calls
        calls.pass_on()
