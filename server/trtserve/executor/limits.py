"""How much of a device the server may hold: its configured limits, and less while it is full."""

import logging
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from trtserve.backends.contract import Backend, DeviceGauges
from trtserve.config.server import ServerConfig
from trtserve.errors import ConfigError, DeviceLostError, TrtserveError
from trtserve.memory.budget import PAGE_BYTES, Budget
from trtserve.units import format_size, parse_share_bytes

logger = logging.getLogger(__name__)

MAX_TRIES = 6  # of one load or request that keeps meeting a full device
# The margin is for rounding, and for what a library takes unannounced. It starts at this, doubles
# with each try, and goes back when the device hasn't run out for a while.
_LEAST_MARGIN_BYTES = 4 << 20
_MARGIN_SHARE_OF_TOTAL = 1 / 256
_MARGIN_LIFE_S = 60.0


class Pressure:
    """Shrinks the budget while the device has less to give than the ledger believes.

    The device's own figure is heeded only after it has really run out, since on some devices "free"
    leaves out memory that an allocation would get. From then on the budget follows that figure,
    until the device has room for all of it again.

    Any thread may call, but not under the device's lock: reading the gauges can be slow.
    """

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
        """Notes that the device has run out of memory, and widens the margin with each retry."""
        with self._lock:
            self._doublings = max(self._doublings, earlier_tries)
            self._full_at_s = time.monotonic()
        self.refresh()

    def give_up(self) -> None:
        """Resets the free-memory margin, after larger ones have failed to cure the error."""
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


class Limits(NamedTuple):
    budget_bytes: int
    pool_bytes: int | None  # None: what the budget leaves


def limits_of(backend: Backend, config: ServerConfig, first: Backend) -> Limits:
    """Works out a device's budget and its pool's limit.

    Sizes are written for the server's `first` device, so a CPU beside GPUs has them cut down.
    """
    gauges, pool = backend.gauges(), config.device.memory_pool_size
    is_host = backend.capabilities.device_kind == "cpu"
    budget_bytes = config.budget_bytes(gauges.total_bytes, gauges.free_bytes, is_host=is_host)
    if is_beside := backend.capabilities.device_kind != first.capabilities.device_kind:
        default = config.model_copy(update={"memory_budget": None})
        budget_bytes = min(
            budget_bytes,
            default.budget_bytes(gauges.total_bytes, gauges.free_bytes, is_host=is_host),
        )
    if pool is None:
        return Limits(budget_bytes, None)
    if (pool_bytes := parse_share_bytes(pool, budget_bytes)) > budget_bytes and not is_beside:
        text = (
            f"got {pool}, above the budget of {backend.device.id}, {format_size(budget_bytes)}. "
            "Lower it, or raise --memory-budget"
        )
        raise ConfigError.at((("device", "memory_pool_size"), text))
    return Limits(budget_bytes, max(pool_bytes // PAGE_BYTES, 1) * PAGE_BYTES)
