"""Shrinks the budget while the device has less to give than the ledger believes.

The device's own figure is heeded only after it has really run out, since on some devices "free"
leaves out memory that an allocation would get. From then on the budget follows that figure, until
the device has room for all of it again.
"""

import logging
import threading
import time
from collections.abc import Callable

from trtserve.backends.contract import DeviceGauges
from trtserve.errors import DeviceLostError, TrtserveError
from trtserve.memory.budget import Budget

logger = logging.getLogger(__name__)

MAX_TRIES = 6  # of one load or request that keeps meeting a full device
# The margin is for rounding, and for what a library takes unannounced. It starts at this, doubles
# with each try, and goes back when the device hasn't run out for a while.
_LEAST_MARGIN_BYTES = 4 << 20
_MARGIN_SHARE_OF_TOTAL = 1 / 256
_MARGIN_LIFE_S = 60.0


class Pressure:
    """Any thread may call, but not under the device's lock: reading the gauges can be slow."""

    def __init__(
        self,
        budget: Budget,
        read_gauges: Callable[[], DeviceGauges],
        on_lost: Callable[[DeviceLostError], None],
    ) -> None:
        # Of the usable budget, what loads and evictions keep free. A run may use it: better that
        # it tries than that it is refused.
        self.margin_bytes = 0
        self._budget = budget
        self._read_gauges = read_gauges
        self._on_lost = on_lost
        self._doublings = 0
        self._full_at_s: float | None = None  # None: the ledger is believed
        self._lock = threading.Lock()

    def note_full(self, earlier_tries: int) -> None:
        """The device has just run out, for work that had met that so many times before."""
        with self._lock:
            self._doublings = max(self._doublings, earlier_tries)
            self._full_at_s = time.monotonic()
        self.refresh()

    def give_up(self) -> None:
        """No margin helped, so the failure may not have been for want of one."""
        with self._lock:
            self._doublings = 0
        self.refresh()

    def refresh(self) -> None:
        """Follows the device's figure. It never raises, since streams call it between jobs."""
        if self._full_at_s is None:
            return
        try:
            self._follow_gauges()
        except DeviceLostError as error:
            self._on_lost(error)
        except TrtserveError as error:
            logger.warning("the device's free memory couldn't be read: %s", error)

    def _follow_gauges(self) -> None:
        with self._lock:
            if self._full_at_s is None:
                return
            if time.monotonic() - self._full_at_s > _MARGIN_LIFE_S:
                self._doublings = 0
            budget = self._budget
            committed_bytes, gauges = budget.committed_beside(self._read_gauges)
            least_bytes = max(int(gauges.total_bytes * _MARGIN_SHARE_OF_TOTAL), _LEAST_MARGIN_BYTES)
            lacking_bytes = budget.limit_bytes - committed_bytes - gauges.free_bytes
            budget.withhold(max(lacking_bytes, 0))
            with_margin_bytes = max(lacking_bytes + (least_bytes << self._doublings), 0)
            self.margin_bytes = with_margin_bytes - budget.withheld_bytes
            if not (budget.withheld_bytes or self.margin_bytes):
                self._full_at_s, self._doublings = None, 0
