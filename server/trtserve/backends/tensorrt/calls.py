"""Checks calls into TensorRT, which fail by returning False or None, or only by a report."""

import logging
from collections.abc import Callable
from typing import NoReturn, Self

from trtserve.backends.contract import ShortOfMemoryError
from trtserve.backends.tensorrt import driver
from trtserve.backends.tensorrt.allocator import Draw, LedgerAllocator
from trtserve.backends.tensorrt.bindings import trt
from trtserve.backends.tensorrt.reports import Report, collect_into
from trtserve.errors import InvalidRequestError, TrtserveError

logger = logging.getLogger(__name__)

# On a device that still works, these mean that the model can't take the shapes or the values.
_REFUSALS = (
    trt.ErrorCodeTRT.INVALID_ARGUMENT,
    trt.ErrorCodeTRT.INVALID_CONFIG,
    trt.ErrorCodeTRT.FAILED_EXECUTION,
    trt.ErrorCodeTRT.FAILED_COMPUTATION,
)


class Calls:
    """Inside its `with`, this thread's allocations go to the draw and its errors to `reports`."""

    def __init__(
        self,
        allocator: LedgerAllocator,
        draw: Draw,
        on_success: Callable[[Draw], None] | None = None,
    ) -> None:
        self.draw = draw
        self.reports: list[Report] = []
        self._allocator = allocator
        self._on_success = on_success

    def __enter__(self) -> Self:
        self._allocator.begin_draw(self.draw)
        self._outer_reports = collect_into(self.reports)
        return self

    def __exit__(self, failure: type[BaseException] | None, *details: object) -> None:
        collect_into(self._outer_reports)
        self._allocator.end_draw()
        if failure is None:
            self.pass_on()
            if self._on_success:
                self._on_success(self.draw)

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
