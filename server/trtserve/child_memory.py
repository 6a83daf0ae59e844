"""Caps a child process's memory, at what the budget grants and at what the host has free.

The child is watched rather than given an address-space limit. CUDA reserves far more addresses
than it uses, and ONNX Runtime answers a refused allocation by silently optimising less.
"""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from typing import NamedTuple

import psutil

from trtserve.errors import HostFullError, OutOfMemoryError
from trtserve.host_limits import free_memory_bytes
from trtserve.units import format_size

POLL_S = 0.005
# What a child can take between two looks at it.
_HOST_MARGIN_BYTES = 48 << 20
_HOST_CHECK_STEP_BYTES = 8 << 20
_LEAST_GROWTH_BYTES = 4 << 20


class Allowance(NamedTuple):
    """How much of a child's memory the budget is charged for, and how to ask it for more."""

    # Given the least, and whether more is welcome, it holds some bytes. None: there is no limit.
    make_room: Callable[[int, bool], AbstractContextManager[int | None]]
    expected_bytes: int  # reserved before the child starts
    own_bytes: int  # for its interpreter and libraries, which the budget isn't charged for


class MemoryCap:
    """Watches one child, on the thread that may reserve. `held` keeps its reservation."""

    def __init__(self, activity: str, allowance: Allowance | None, held: ExitStack) -> None:
        self._activity = activity
        self._allowance = allowance
        self._held = held
        self._reserved_bytes: int | None = None
        self._checked_bytes = 0  # what the child had when the host was last looked at
        if allowance:
            room = allowance.make_room(allowance.expected_bytes, False)
            self._reserved_bytes = held.enter_context(room)

    def enforce(self, pid: int) -> None:
        """Reserves more if the child has outgrown its share, or raises OutOfMemoryError."""
        with suppress(psutil.Error):  # it has ended
            child = psutil.Process(pid)
            memory = child.memory_info()
            # The kernel can drop the pages of files.
            used_bytes = memory.rss - memory.shared if sys.platform == "linux" else memory.rss
            self._require_host_memory(used_bytes)
            if self._allowance is None or self._reserved_bytes is None:
                return
            if used_bytes > self._allowance.own_bytes + self._reserved_bytes:
                child.suspend()  # since making room may take a while
                self._grow(self._allowance, used_bytes)
                child.resume()

    def _require_host_memory(self, used_bytes: int) -> None:
        if used_bytes < self._checked_bytes + _HOST_CHECK_STEP_BYTES:
            return
        self._checked_bytes = used_bytes
        if free_memory_bytes() < _HOST_MARGIN_BYTES:
            raise HostFullError(
                f"{self._activity} was stopped at {format_size(used_bytes)}, since the host or the "
                "container has no more memory. Free some, or run `trtserve build` on a larger "
                "machine"
            )

    def _grow(self, allowance: Allowance, used_bytes: int) -> None:
        charged_bytes = used_bytes - allowance.own_bytes
        least_bytes = charged_bytes + max(_LEAST_GROWTH_BYTES, charged_bytes // 8)
        self._held.close()  # so that the budget judges the whole
        try:
            self._reserved_bytes = self._held.enter_context(allowance.make_room(least_bytes, True))
        except OutOfMemoryError as error:
            lead = f"{self._activity} was stopped at {format_size(used_bytes)}"
            raise OutOfMemoryError(f"{lead}, since {error}") from None
