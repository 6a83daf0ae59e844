"""The process that was started: it holds the ports, forks the others, and replaces any that dies.

It has no thread and never opens a device, which is what makes forking it safe. A fork has all its
imports, settings, keys and certificates, so a worker is replaced in milliseconds.
"""

import asyncio
import ctypes
import faulthandler
import logging
import math
import os
import selectors
import signal
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from trtserve import crash_marks, events
from trtserve.api.auth.keys import KeyFile
from trtserve.api.shared_memory.region import Region
from trtserve.api.shared_memory.registry import Registry
from trtserve.api.sockets import Sockets
from trtserve.child import end_with_parent
from trtserve.config.server import ServerConfig
from trtserve.errors import TrtserveError
from trtserve.processes.forked import End, Forked
from trtserve.processes.history import History
from trtserve.processes.link import Descriptors, Link
from trtserve.processes.regions import RegionLoans
from trtserve.processes.seat import Seat
from trtserve.processes.shared import SharedState

logger = logging.getLogger(__name__)

_TICK_S = 0.05
_RESTART_PERIOD_S = 1.0  # at the least, between two starts of one process
_MAX_FAILED_STARTS = 5  # of the core, in a row
_LAST_ANSWERS_S = 10.0  # past the grace period, after which a worker counts as stuck
_CLOSING_S = 60.0  # for the core to finalize its models
_FORCED_S = 3.0  # in place of both, after a second Ctrl-C
_FROZEN_S = 60.0  # for a worker's loop to stand still; for the core's, past the watchdog's limit
_BLAMED_SHARE = 0.25  # of a failed start, if a model may be set aside for it in the end
_PR_SET_NAME = 15


class Supervisor:
    def __init__(self, config: ServerConfig, worker_count: int, keys: KeyFile | None) -> None:
        self._config, self._keys = config, keys
        self._shared = SharedState(worker_count)
        self._core_number = worker_count
        self._history = History()
        self._regions = Registry(is_on=config.allow_client_shm, close=self._close_region)
        # An epoll would be shared with each fork, which must be able to close its copy.
        self._loop = asyncio.SelectorEventLoop(selectors.PollSelector())
        self._children: dict[int, Forked] = {}
        self._started_s: dict[int, float] = {}
        self._sockets: Sockets | None = None
        self._is_core_open = self._has_core_started = self._has_ever_started = False
        self._failed_starts = 0.0
        self._stopping_s: float | None = None
        self._closing_s: float | None = None
        self._is_forced = self._has_told_force = False
        self._outcome: int | TrtserveError = 0

    def run(self) -> Seat | int:
        """Supervises, and returns the exit status. In each fork it returns that one's seat."""
        for each in (signal.SIGINT, signal.SIGTERM):
            signal.signal(each, self._on_signal)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # ignored, it would hide every death
        while self._children or not self._shared.stopping[0]:
            for number in self._due_numbers():
                if seat := self._fork(number):
                    return seat
            self._loop.run_until_complete(asyncio.sleep(_TICK_S))
            self._reap()
            self._pass_on_events()
            self._kill_frozen()
            if self._shared.stopping[0]:
                self._go_on_stopping()
            elif self._keys:
                self._keys.refresh(is_quiet=True)  # or a new worker might begin with a removed key
        self._loop.close()
        if isinstance(self._outcome, TrtserveError):
            raise self._outcome
        return self._outcome

    def _on_signal(self, number: int, frame: object) -> None:
        self._is_forced |= bool(self._shared.stopping[0]) and number == signal.SIGINT
        self._shared.stopping[0] = 1

    def _end_with(self, outcome: int | TrtserveError) -> None:
        self._outcome, self._is_forced, self._shared.stopping[0] = outcome, True, 1

    # Starting

    def _due_numbers(self) -> list[int]:
        if self._shared.stopping[0]:
            return []
        since_s = time.monotonic() - _RESTART_PERIOD_S
        wanted = range(self._core_number + 1) if self._sockets else [self._core_number]
        missing = [each for each in wanted if each not in self._children]
        return [each for each in missing if self._started_s.get(each, -math.inf) < since_s]

    def _fork(self, number: int) -> Seat | None:
        is_core, own_id = number == self._core_number, os.getpid()
        name = "the core" if is_core else f"worker {number}"
        control, descriptors = socket.socketpair(), socket.socketpair(type=socket.SOCK_SEQPACKET)
        to_core = self._connect_core() if self._is_core_open and not is_core else None
        stacks = os.memfd_create("trtserve-stacks")
        self._shared.restart_counts[number] += number in self._started_s
        self._started_s[number] = time.monotonic()
        sys.stdout.flush()
        try:
            process_id = os.fork()
        except OSError as error:
            logger.error("%s can't be started: %s", name, error.strerror)
            process_id = -1
        if process_id == 0:
            control[0].close()
            descriptors[0].close()
            self._become(number, own_id, stacks)
            sockets = None if is_core else self._sockets
            ends = control[1], descriptors[1], sockets, to_core
            return Seat(number, self._config, self._shared, self._history, *ends)
        for each in filter(None, (control[1], descriptors[1], to_core)):
            each.close()
        if process_id < 0:
            control[0].close()
            descriptors[0].close()
            os.close(stacks)
            return None
        loans = RegionLoans(self._regions, carrier := Descriptors(descriptors[0]))
        handlers: dict[str, Callable[..., None]] = {
            "opened": self._note_opened,
            "started": self._note_started,
            "found": self._history.note_found,
            "loaded": self._history.note_loaded,
            "reread": self._history.note_reread,
            "events": events.journal.adopt,
            "unloaded": self._history.note_unloaded,
            "reconnect": partial(self._reconnect, number),
            "release": loans.release,
        }
        link = Link(control[0], handlers, loans.services, lambda: None, self._loop)
        self._children[number] = Forked(
            name, process_id, link, carrier, loans, stacks, bool(to_core)
        )
        self._shared.process_ids[number] = process_id
        return None

    def _become(self, number: int, parent_id: int, stacks: int) -> None:
        """In a fork: lets go of all that is the supervisor's."""
        os.setsid()  # out of Ctrl-C's reach
        end_with_parent()
        if os.getppid() != parent_id:
            os._exit(1)
        # systemd signals every process at once, and the stop is the supervisor's to order.
        for each in (signal.SIGINT, signal.SIGTERM):
            signal.signal(each, lambda *_: None)
        faulthandler.enable(stacks)
        for child in self._children.values():
            child.close()
        self._regions.close_all()
        self._loop.close()
        name = "core" if number == self._core_number else f"w{number}"
        ctypes.CDLL(None).prctl(_PR_SET_NAME, f"trtserve-{name}".encode())
        if number == self._core_number:
            crash_marks.board = self._shared.board
            if self._sockets:
                self._sockets.close()

    def _connect_core(self) -> socket.socket:
        """Returns a worker's end of a new connection to the core."""
        core, (cores_end, workers_end) = self._children[self._core_number], socket.socketpair()
        with cores_end:
            core.link.tell("worker", core.descriptors.send(cores_end.fileno()))
        core.link.flush()
        return workers_end

    def _reconnect(self, number: int, link_count: int) -> None:
        """Gives a worker a new link to the core, unless one is on its way."""
        child = self._children[number]
        if self._is_core_open and link_count == child.link_count:
            child.link_count += 1
            with self._connect_core() as connection:
                child.link.tell("core", child.descriptors.send(connection.fileno()))

    def _note_opened(self, config: ServerConfig, has_gpu: bool) -> None:
        """Opens the ports, or leads their workers to a new core, now that it has its devices."""
        if self._shared.stopping[0]:
            return
        if self._sockets is None:
            # A GPU that is gone by a restart must not be taken for a machine that has none.
            device = config.device.model_copy(update={"kind": "cuda" if has_gpu else "cpu"})
            is_auto = config.device.kind == "auto"
            self._config = config.model_copy(update={"device": device}) if is_auto else config
            try:
                self._sockets = Sockets(config)
            except TrtserveError as error:
                self._end_with(error)
                return
        self._is_core_open = True
        for number, child in self._children.items():
            if number != self._core_number:
                self._reconnect(number, child.link_count)
        self._children[self._core_number].link.tell("serve", self._sockets.addresses)

    def _note_started(self) -> None:
        self._has_core_started = self._has_ever_started = True
        self._failed_starts = 0

    def _pass_on_events(self) -> None:
        """Tells the core of restarts. One that is forked later has them in its copy."""
        core, changed = self._children.get(self._core_number), events.journal.take_changed()
        if core and changed:
            core.link.tell("events", changed)

    def _close_region(self, region: Region) -> None:
        region.close()
        for child in self._children.values():
            if child.loans.recall(region):
                child.link.tell("drop region", region.serial)

    # Ending

    def _reap(self) -> None:
        """Sees to the processes that have ended. As a container's first, it gets orphans too."""
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                for number, child in list(self._children.items()):
                    if child.process_id == ended[0]:
                        self._bury(number, child, os.waitstatus_to_exitcode(ended[1]))

    def _kill_frozen(self) -> None:
        """Counts our own ticks, and no time, so that pausing the whole server kills nothing."""
        core, watchdog_s = self._children.get(self._core_number), self._config.watchdog_ns / 1e9
        for number, child in self._children.items():
            if child is core:
                is_watched, limit_s = self._is_core_open and watchdog_s > 0, watchdog_s + _FROZEN_S
            else:  # it may be waiting for the core
                is_watched, limit_s = not (core and core.still_s > _RESTART_PERIOD_S), _FROZEN_S
            before, child.beat = child.beat, self._shared.beats[number]
            child.still_s = child.still_s + _TICK_S if is_watched and child.beat == before else 0
            if child.still_s > limit_s and not self._closing_s:
                child.kill(f"it had stood still for {limit_s:.0f} s")

    def _bury(self, number: int, child: Forked, status: int) -> None:
        end = child.bury(status)
        del self._children[number]
        self._shared.forget(number)
        if end.stacks:
            logger.error("%s crashed:\n%s", child.name, end.stacks)
        if number == self._core_number:
            self._follow_core(end)
            self._is_core_open = self._has_core_started = False
        elif not self._shared.stopping[0]:
            events.record(events.Kind.RESTART, None, f"{end.text}, and is being replaced")
        elif end.status:
            logger.error("%s", end.text)

    def _follow_core(self, end: End) -> None:
        """Decides whether a core that has ended is restarted, or the server ends too."""
        marks, text = self._shared.board.take_marks(), end.text
        if self._shared.stopping[0]:
            if end.status and self._sockets and not self._outcome:
                self._outcome = end.status if end.status > 0 else TrtserveError(text)
            return
        may_restart = self._sockets and (self._has_ever_started or not self._config.exit_on_error)
        if end.status >= 0 and not may_restart:
            self._end_with(end.status or 1)  # it has said why
            return
        suspects, set_aside = self._history.note_crash(
            [] if end.is_from_outside else marks, end.thread_id, time.monotonic()
        )
        if suspects:
            text += f" while it was loading or running {', '.join(map(repr, suspects))}"
        if self._has_core_started or set_aside:
            self._failed_starts = 0
        else:
            self._failed_starts += _BLAMED_SHARE if suspects else 1
        if not may_restart:
            self._end_with(TrtserveError(text))
        elif self._failed_starts >= _MAX_FAILED_STARTS:
            self._end_with(TrtserveError(f"{text}, and keeps failing to start"))
        else:
            self._history.is_restart = True
            blamed = suspects[0] if len(suspects) == 1 else None
            events.record(events.Kind.RESTART, blamed, f"{text}, and is being restarted")
            if set_aside:
                text = f"model '{set_aside}' keeps crashing the core, and is set aside"
                events.record(events.Kind.UNLOAD, set_aside, text, level=logging.ERROR)

    def _go_on_stopping(self) -> None:
        """Lets the workers drain, and only then stops the core."""
        now_s, config = time.monotonic(), self._config
        if self._stopping_s is None:
            self._stopping_s = now_s
            if self._sockets:
                self._sockets.close()  # each port closes with the last worker's copy
        if self._is_forced and not self._has_told_force:
            self._has_told_force, self._stopping_s = True, now_s
            for number, child in self._children.items():
                if number != self._core_number:
                    child.link.tell("force")
        grace_s = (config.shutdown_delay_ns + config.grace_period_ns) / 1e9 + _LAST_ANSWERS_S
        grace_s, closing_s = (_FORCED_S, _FORCED_S) if self._is_forced else (grace_s, _CLOSING_S)
        core = self._children.get(self._core_number)
        workers = [each for each in self._children.values() if each is not core]
        if now_s - self._stopping_s > grace_s:
            for each in workers:
                each.kill("it didn't stop")
        if core and not workers:
            if self._closing_s is None:
                self._closing_s = now_s
                core.link.tell("stop")
            # One that has yet to open its devices has accepted nothing, and may be downloading.
            if not self._is_core_open:
                core.kill("")
            elif now_s - self._closing_s > closing_s:
                core.kill("it didn't stop")
