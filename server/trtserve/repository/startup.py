"""Loads the models that the server starts with, and says when it is ready."""

import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from functools import partial

from trtserve.config.server import ServerConfig
from trtserve.errors import DeviceLostError, LoadCancelledError, TrtserveError
from trtserve.repository import pacing
from trtserve.repository.admission import Ticket
from trtserve.repository.catalog import Found
from trtserve.repository.manager import Manager
from trtserve.repository.polling import Poller
from trtserve.repository.servable import Servable
from trtserve.repository.watch import Reading

_MAX_FILES_WAIT_S = 30.0  # for files that are being written
_FILES_POLL_S = 0.25
_EARLIER_FAILURE_WAIT_S = 5.0


def _rank(found: Reading) -> int:
    """Puts the models that call others last: Python models, and then ensembles."""
    if not isinstance(found, list) or found[0].config.is_engine:
        return 0
    return 2 if found[0].config.ensemble else 1


def fails_alone(found: Reading, config: ServerConfig) -> bool:
    """Says whether the other models serve if this one fails at start-up.

    A pretrained model hangs on what its user doesn't control, such as the hub and its gates.
    """
    is_asked = config.exit_on_error is True and "exit_on_error" in config.model_fields_set
    if is_asked or not config.exit_on_error:
        return not is_asked
    return bool(found[0].pretrained) if isinstance(found, list) else found.is_of_pretrained


class Startup:
    """Runs the loads at start-up, and keeps what readiness depends on.

    Any thread may ask it, and tell it of a model that has been mended or unloaded.
    """

    def __init__(self, models: Found, config: ServerConfig) -> None:
        wanted = (each for each in models.items() if config.preloads(each[0]))
        self.models = dict(sorted(wanted, key=lambda each: _rank(each[1])))
        self.has_ended = config.load != "all" and not (config.preload or config.peers)
        self.is_stopping = False
        self.failed: frozenset[str] = frozenset()
        self._unfinished: frozenset[str] = frozenset()  # whose files are being written
        self._due = set(self.models)  # that no call has loaded or unloaded first
        self._failing_alone = {x for x, found in models.items() if fails_alone(found, config)}
        self._model_count = len(models)
        self._config = config
        self._lock = threading.Lock()  # among those who change the sets

    @property
    def why_not_ready(self) -> str | None:
        """Why the start-up keeps the server from being ready. Later loads can only mend that."""
        if not self.has_ended:
            return "models are loading"
        needs_all = self._config.strict_readiness or self._config.exit_on_error
        if needs_all and (unfinished := self._unfinished):
            return f"model '{min(unfinished)}' waits for files that are being written"
        if self._config.strict_readiness and (failed := self.failed):
            return f"model '{min(failed)}' failed to load"
        return None

    def is_due(self, name: str) -> bool:
        """Says whether a model's load at start-up is still wanted. Ask on that model's worker."""
        return name in self._due

    def ends_with(self, name: str) -> bool:
        """Says whether that model's failure at start-up stops the server."""
        return name not in self._failing_alone or (
            bool(self._config.exit_on_error) and self._model_count == 1
        )

    def note_failure(self, name: str, error: TrtserveError) -> None:
        if not isinstance(error, LoadCancelledError):
            with self._lock:
                self.failed |= {name}

    def stop_awaiting(self, name: str) -> None:
        """Takes a model out of the start-up and its readiness: it has been loaded or unloaded."""
        with self._lock:
            self._due.discard(name)
            self.failed, self._unfinished = self.failed - {name}, self._unfinished - {name}

    def run(
        self,
        manager: Manager,
        servables: Callable[[], Mapping[str, Servable]],
        load: Callable[[str, Reading, Ticket], Future[None]],
        poller: Poller | None,
    ) -> None:
        """Loads the models, several at a time. Raises the failure that must end the server."""
        first, loads = servables(), dict[str, Future[None]]()
        fatal: Future[None] = Future()  # done once a load has failed so

        def note_end(name: str, done: Future[None]) -> None:
            with self._lock:
                if self._is_fatal(name, done) and not fatal.done():
                    fatal.set_result(None)

        for name, found in self.models.items():
            if poller and not poller.take_at_start(name, found):
                with self._lock:
                    self._unfinished |= self._due & {name}
                continue
            ticket = manager.ticket(first[name], is_at_start=True)
            pacing.await_turn(ticket, manager.width, lambda: fatal.done() or self.is_stopping)
            if fatal.done() or self.is_stopping:
                ticket.close()
                break
            loads[name] = load(name, found, ticket)
            loads[name].add_done_callback(partial(note_end, name))
        for each in loads.values():
            wait([each, fatal], return_when="FIRST_COMPLETED")
        self._raise_first_fatal(loads, manager)
        if self._config.exit_on_error and 0 < self._model_count == len(self.failed):
            raise TrtserveError("every model has failed to load")
        if poller:
            self._await_files(poller, servables)
        self.models, self.has_ended = {}, True

    def note_poll(self, poller: Poller, servables: Mapping[str, Servable]) -> None:
        """Takes note of the models whose files a poll has found complete, and has loaded."""
        with self._lock:
            ended = {name for name in self._unfinished if not poller.waits_for(name)}
            known = (servables[name] for name in ended if name in servables)
            self.failed |= {each.name for each in known if each.sources and not each.copies}
            self._unfinished -= ended

    def _is_fatal(self, name: str, done: Future[None]) -> bool:
        if not done.done() or (error := done.exception()) is None:
            return False
        if isinstance(error, DeviceLostError) or not isinstance(error, TrtserveError):
            return True
        is_called_off = self.is_stopping or isinstance(error, LoadCancelledError)
        return self.ends_with(name) and not is_called_off

    def _raise_first_fatal(self, loads: Mapping[str, Future[None]], manager: Manager) -> None:
        """Reports the first model in order that fails, unless an earlier one takes too long."""
        if not any(map(self._is_fatal, loads, loads.values())):
            return
        deadline_s = time.monotonic() + _EARLIER_FAILURE_WAIT_S
        for name, done in loads.items():
            wait([done], max(deadline_s - time.monotonic(), 0))
            if self._is_fatal(name, done):
                manager.cancel_all("another model has failed to load")
                error = done.exception()
                assert error is not None
                raise error.within(f"model '{name}'") if isinstance(error, TrtserveError) else error

    def _await_files(self, poller: Poller, servables: Callable[[], Mapping[str, Servable]]) -> None:
        """Polls often for a while, and leaves the rest of the wait to the usual polls."""
        deadline_s = time.monotonic() + _MAX_FILES_WAIT_S
        while self._unfinished and time.monotonic() < deadline_s and not self.is_stopping:
            time.sleep(_FILES_POLL_S)
            poller.poll()
            wait(poller.loads)
            self.note_poll(poller, servables())
