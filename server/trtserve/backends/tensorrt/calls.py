"""Checks calls into TensorRT, which fail by returning False or None, or only by a report.

A failure is the library's or the device's, unless its report shows that the shapes were at fault.
"""

import logging
from collections.abc import Callable
from typing import NoReturn, Self

from trtserve.backends.contract import ShortOfMemoryError
from trtserve.backends.tensorrt import driver
from trtserve.backends.tensorrt.allocator import Draw, LedgerAllocator
from trtserve.backends.tensorrt.bindings import trt
from trtserve.backends.tensorrt.diagnosis import DEVICE_FULL, RUN_DEVICE_FAULT, RUN_SHAPE_FAULT
from trtserve.backends.tensorrt.logs import Report, collect_into
from trtserve.errors import DeviceError, DeviceFullError, InvalidRequestError

logger = logging.getLogger(__name__)

# From a call that is given nothing but shapes, these codes blame the shapes.
_ARGUMENT_CODES = (
    trt.ErrorCodeTRT.INVALID_ARGUMENT,
    trt.ErrorCodeTRT.INVALID_CONFIG,
    trt.ErrorCodeTRT.FAILED_EXECUTION,
    trt.ErrorCodeTRT.FAILED_COMPUTATION,
)


class Calls:
    """Checks a group of calls into TensorRT.

    Inside its `with`, this thread's allocations go to the draw and its errors to `reports`.
    """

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

    def fail(self, action: str, *, is_refusal: bool = False) -> NoReturn:
        self.raise_if_starved(action)
        kind = InvalidRequestError if is_refusal else DeviceError
        raise kind(f"TensorRT failed {action}: {self._cause}")

    def fail_on_shapes(self, action: str) -> NoReturn:
        """Raises for a failure to set input shapes. It blames the request if the report does."""
        is_refusal = any(each.code in _ARGUMENT_CODES for each in self.reports[:1])
        is_refusal = is_refusal and not RUN_DEVICE_FAULT.search(self._cause)
        self.fail(action, is_refusal=is_refusal or bool(RUN_SHAPE_FAULT.search(self._cause)))

    def fail_run(self, action: str) -> NoReturn:
        """Raises for a failed enqueue.

        The input shapes have passed by now, so only one that the data decides can be wrong.
        """
        self.fail(action, is_refusal=bool(RUN_SHAPE_FAULT.search(self._cause)))

    def raise_if_starved(self, action: str) -> None:
        """Raises if the device is lost or memory ran out, which TensorRT's words would hide."""
        driver.raise_if_lost(f"{action}: {self._cause}")
        if self.draw.failure:
            raise self.draw.failure
        if self.draw.missing_bytes:
            raise ShortOfMemoryError(missing_bytes=self.draw.missing_bytes)
        for code, text in self.reports:
            if code == trt.ErrorCodeTRT.FAILED_ALLOCATION or DEVICE_FULL.search(text):
                raise DeviceFullError(
                    f"TensorRT failed {action}, because the GPU ran out of memory though the "
                    f"budget had room. Another process may have taken it. TensorRT says: {text}"
                )

    def raise_if_device_failed(self, action: str) -> None:
        """Raises if the device is at fault, for a call whose other failures are those of a file."""
        self.raise_if_starved(action)
        if RUN_DEVICE_FAULT.search(self._cause):
            self.fail(action)

    def pass_on(self) -> None:
        """Logs the reports of calls that succeeded all the same."""
        for report in self.reports:
            logger.warning("TensorRT: %s", report.text)
        self.reports.clear()

    @property
    def _cause(self) -> str:
        return self.reports[0].text if self.reports else "it gave no reason"
