"""Takes a model out of service when the device no longer runs it, and brings it back later."""

import logging
import time
from dataclasses import dataclass
from functools import partial

from trtserve import cancellation, events
from trtserve.errors import DeviceError, DeviceFullError, DeviceLostError, TrtserveError
from trtserve.executor.executor import DeviceExecutor
from trtserve.executor.instance import ModelInstance
from trtserve.repository.admission import Ticket
from trtserve.repository.manager import Manager
from trtserve.repository.servable import Servable
from trtserve.repository.workers import Workers

logger = logging.getLogger(__name__)

PERIOD_S = 2.0  # between calls of `bring_back`, and before its first try at a model
_MAX_DELAY_S = 60.0


@dataclass
class _Retry:
    delay_s: float
    due_s: float


class Recovery:
    """Examines a model on which runs keep failing, and loads it again if need be.

    Any thread may call. The work is done in each model's own turn.
    """

    def __init__(self, manager: Manager, workers: Workers) -> None:
        self._manager = manager
        self._workers = workers
        self._retries: dict[Servable, _Retry] = {}

    def examine(self, servable: Servable, device: DeviceExecutor, instance: ModelInstance) -> None:
        """Finds out whether a model or a request is at fault, by a run on our own input."""
        self._workers.submit(servable.name, partial(self._examine, servable, device, instance))

    def bring_back(self) -> None:
        """Loads again those that are due, each after twice as long as the last time."""
        for servable, retry in self._retries.copy().items():
            if retry.due_s <= time.monotonic() and not self._workers.is_busy(servable.name):
                self._workers.submit(servable.name, partial(self._retry, servable))

    def forget(self, servable: Servable) -> None:
        self._retries.pop(servable, None)

    def _examine(self, servable: Servable, device: DeviceExecutor, instance: ModelInstance) -> None:
        manager = self._manager
        try:
            with manager.ticket(servable) as ticket:
                manager.run(ticket, partial(_try_running, ticket, device, instance))
        except DeviceLostError as error:
            device.fail(error)
        except (DeviceError, DeviceFullError) as error:
            events.record(
                events.Kind.UNLOAD,
                servable.name,
                f"model '{servable.name}' no longer runs, so it is unloaded: {error}",
                size_bytes=servable.held_bytes,
                level=logging.ERROR,
            )
            manager.admission.evict(servable, "it no longer runs")
            for artifact in servable.artifacts.values():
                artifact.has_stopped_running = True
            manager.record_failure(servable, error, must_wait=True)
            if not servable.loads_on_demand:  # or a request will bring it back
                self._retries[servable] = _Retry(PERIOD_S, time.monotonic() + PERIOD_S)
        except TrtserveError as error:
            logger.info("model '%s' couldn't be examined: %s", servable.name, error)
        finally:
            instance.is_suspect = False

    def _retry(self, servable: Servable) -> None:
        if (retry := self._retries.get(servable)) and not servable.copies:
            self._manager.load_as_it_was(servable)
            retry.delay_s = min(2 * retry.delay_s, _MAX_DELAY_S)
            retry.due_s = time.monotonic() + retry.delay_s
        if servable.copies:
            self.forget(servable)


def _try_running(ticket: Ticket, device: DeviceExecutor, instance: ModelInstance) -> None:
    cancellation.begin_step("a trial run")
    with ticket.admission.changed:  # from here on, being a suspect keeps it from being evicted
        if instance not in ticket.servable.instances:
            return
    with device.loading():
        instance.try_running(device.budget.ledger, ticket.claim(device, may_evict=False).reserve)
