"""Takes a model out of service when the device no longer runs it, and brings it back when it does.

All of it runs on the loader's thread.
"""

import logging
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from trtserve.errors import DeviceError, DeviceFullError, DeviceLostError, TrtserveError
from trtserve.executor.instance import Model
from trtserve.repository.admission import Room, retire
from trtserve.repository.manager import Lifecycle
from trtserve.repository.servable import Entry

logger = logging.getLogger(__name__)

PERIOD_S = 2.0  # between calls of `bring_back`, and before its first try at a model
_MAX_DELAY_S = 60.0


@dataclass
class _Retry:
    delay_s: float
    due_s: float


class Recovery:
    def __init__(self, lifecycle: Lifecycle, entries: Callable[[], Iterable[Entry]]) -> None:
        self._lifecycle = lifecycle
        self._entries = entries
        self._retries: dict[Entry, _Retry] = {}

    def examine(self, entry: Entry, model: Model) -> None:
        """A request keeps failing on it. A run on our own input shows which is at fault."""
        if model not in entry.models:
            return
        room = Room(model.device, self._entries, entry, is_last_resort=False)
        try:
            with model.device.loading():
                model.try_running(room.reserve)
        except DeviceLostError as error:
            model.device.fail(error)
        except (DeviceError, DeviceFullError) as error:
            logger.error("model '%s' no longer runs, so it is unloaded: %s", entry.name, error)
            retire(entry, "it no longer runs")
            for prepared in entry.prepared.values():
                prepared.has_stopped_running = True
            self._lifecycle.record_failure(entry, error)
            entry.failed_at_s = time.monotonic()
            if not entry.loads_on_demand:  # or a request will bring it back
                self._retries[entry] = _Retry(PERIOD_S, time.monotonic() + PERIOD_S)
        except TrtserveError as error:
            logger.info("model '%s' couldn't be examined: %s", entry.name, error)
        finally:
            model.is_suspect = False

    def forget(self, entry: Entry) -> None:
        self._retries.pop(entry, None)

    def bring_back(self) -> None:
        """Loads again those that are due, each after twice as long as the last time."""
        for entry, retry in list(self._retries.items()):
            if not entry.copies and retry.due_s <= time.monotonic():
                self._lifecycle.load_as_it_was(entry)
                retry.delay_s = min(2 * retry.delay_s, _MAX_DELAY_S)
                retry.due_s = time.monotonic() + retry.delay_s
            if entry.copies:
                self.forget(entry)
