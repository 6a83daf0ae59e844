"""The event loop of the core's process: it serves the workers, and reports to the supervisor."""

import asyncio
import os
import pickle
import socket
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import psutil
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from trtserve import events
from trtserve.core.client import CoreClient
from trtserve.core.core import Core
from trtserve.core.event_loop import TICK_S, freeze_heap, run_loop
from trtserve.memory.host import HostBudget
from trtserve.processes.link import Descriptors, Link
from trtserve.processes.remote_core import Facts
from trtserve.processes.seat import Seat
from trtserve.processes.shared import SharedState
from trtserve.processes.worker_session import WorkerSession
from trtserve.repository.catalog import Found
from trtserve.repository.servable import Servable
from trtserve.spec.tensors import DTYPES

_TIDY_S = 1.0
_COUNTS_WAIT_S = 0.25  # a worker that is stuck mustn't hold up the reports
_AS_THEY_ARE = (
    *("resolve", "require_available", "require_ready", "require_room", "is_decoupled"),
    *("capacity", "revision", "view", "has_sequences", "lose_chunk", "task_models"),
    *("name_under_v1", "has_model", "describe", "capabilities", "triton_config"),
)


class CoreHost:
    """Takes the front end's place beside the core. It serves until the supervisor says to stop."""

    def __init__(self, core: Core, found: Found, seat: Seat) -> None:
        self._found = found
        self._core, self._seat, self._shared = core, seat, seat.shared
        self._sessions: list[WorkerSession] = []
        self._is_over = False
        core.repository.on_change = seat.shared.note_change
        core.reports.register(_ProcessMetrics(seat.shared))

    def run(self, on_open: Callable[[Mapping[str, str]], None]) -> None:
        run_loop(self._core, self._serve(on_open))

    def force(self) -> None:
        self._is_over = True

    def note_started(self) -> None:
        """Says that the loads at start-up have ended. Any thread may call it."""
        self._tell_from_any_thread("started")

    async def _serve(self, on_open: Callable[[Mapping[str, str]], None]) -> None:
        core, shared, self._loop = self._core, self._shared, asyncio.get_running_loop()
        tally = shared.tally("pending", shared.core_number)
        memory = HostBudget(core.config.max_pending_bytes, "unanswered requests", tally)
        client, services = CoreClient(core, memory), self._services()
        descriptors = Descriptors(self._seat.descriptors)

        def add_worker(number: int) -> None:
            connection = socket.socket(fileno=descriptors.take(number))
            self._sessions.append(WorkerSession(connection, client, services, self._review))

        handlers: dict[str, Callable[..., None]] = {
            "worker": add_worker,
            "serve": on_open,
            "stop": self.force,
            "events": events.journal.adopt,
        }
        self._control = Link(self._seat.control, handlers, {}, self.force)
        core.repository.on_loaded = self._note_loaded
        core.repository.on_reread = self._note_reread
        events.journal.on_new = self._pass_on_events
        core.repository.on_unloaded = partial(self._tell_from_any_thread, "unloaded")
        if not self._seat.history.is_restart:
            self._control.tell("found", {k: pickle.dumps(x) for k, x in self._found.items()})
        freeze_heap()
        self._control.tell("opened", core.config, core.has_gpu)
        tidied_s = 0.0
        while not (self._is_over or core.failure):
            if shared.stopping[0]:
                core.begin_stop()
            shared.beats[shared.core_number] += 1
            core.watch_runs()
            if tidies := (now_s := time.monotonic()) - tidied_s > _TIDY_S:
                tidied_s = now_s
                self._pass_on_events()
            for session in self._sessions:
                session.tend(tidies=tidies)
            await asyncio.sleep(TICK_S)
        self._control.flush()
        for session in list(self._sessions):
            session.link.flush()
            session.link.close()
        core.cancel_loads()
        client.close()

    def _note_loaded(self, servable: Servable) -> None:
        sources = pickle.dumps(list(servable.sources.values()))
        self._tell_from_any_thread("loaded", servable.name, sources, servable.is_only_a_step)

    def _note_reread(self, servable: Servable) -> None:
        sources = pickle.dumps(list(servable.sources.values()))
        self._tell_from_any_thread("reread", servable.name, sources)

    def _pass_on_events(self) -> None:
        """Has the supervisor keep them, so that the next core can tell what led to a crash."""
        if changed := events.journal.take_changed():
            self._tell_from_any_thread("events", changed)

    def _tell_from_any_thread(self, *message: object) -> None:
        """Sends it at once, and so before the answer to whatever call has caused it."""

        def tell() -> None:
            self._control.tell(*message)
            self._control.flush()

        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(tell)

    def _review(self) -> None:
        self._sessions = [each for each in self._sessions if each.link.is_open]
        if self._shared.stopping[0] and all(each.is_drained for each in self._sessions):
            self._core.cancel_loads()

    def _services(self) -> dict[str, Callable[..., Any]]:
        core, reports = self._core, self._core.reports
        slow: list[Callable[..., Any]] = [core.index, core.trim, core.shapes, reports.memory]
        slow += [reports.timeline, reports.model_status]
        return {
            **{name: getattr(core, name) for name in _AS_THEY_ARE},
            **{each.__name__: partial(asyncio.to_thread, each) for each in slow},
            **{
                each.__name__: partial(self._report, each)
                for each in (
                    reports.status,
                    reports.events,
                    reports.packed_metrics,
                    reports.statistics,
                )
            },
            "facts": self._facts,
            "validate": self._validate,
            "text_model": self._text_model,
            "load": lambda name, config, on_demand: core.load(name, config, on_demand=on_demand),
            "unload": lambda name, with_steps: core.unload(name, with_steps=with_steps),
            "why_not_ready": lambda: core.why_not_ready,
        }

    async def _report(self, write: Callable[..., object], *arguments: object) -> object:
        """Writes a report once every worker has sent the counts of the calls it has answered."""
        pings = asyncio.gather(
            *(x.link.ask("ping") for x in self._sessions), return_exceptions=True
        )
        with suppress(TimeoutError):
            await asyncio.wait_for(pings, _COUNTS_WAIT_S)
        return await asyncio.to_thread(write, *arguments)

    def _facts(self, name: str, version: str | None) -> Facts | None:
        core = self._core
        resolved = core.resolve_if_ready(name, version)
        if not (resolved and (instance := core.repository.find(name).loaded(version))):
            return None
        # An ensemble's steps may come to have sequences, with no change to its own epoch.
        sources = core.repository.find(name).sources.values()
        has_sequences = core.has_sequences(name) or any(x.config.ensemble for x in sources)
        capacity, is_decoupled = core.capacity(name, version), core.is_decoupled(name, version)
        return Facts(
            resolved, instance.revision, instance.view, capacity, is_decoupled, has_sequences
        )

    def _validate(self, name: str, version: str | None, outlines: Any, outputs: Any) -> None:
        inputs = {
            key: np.broadcast_to(np.empty((), DTYPES[datatype]), shape)
            for key, (datatype, shape) in outlines.items()
        }
        self._core.validate(name, version, inputs, outputs)

    async def _text_model(self, name: str, known: int | None) -> tuple[bytes | None, int] | None:
        """Returns a text model with its revision, or only that if the worker has it already."""
        if (found := await self._core.text_model(name)) is None:
            return None
        text, revision = found
        return None if revision == known else await asyncio.to_thread(pickle.dumps, text), revision


class _ProcessMetrics(Collector):
    def __init__(self, shared: SharedState) -> None:
        self._shared = shared

    def collect(self) -> Iterator[Metric]:
        shared = self._shared
        restarts = CounterMetricFamily(
            "trtserve_server_restarts", "Restarts of the core or of a worker.", labels=["process"]
        )
        resident = GaugeMetricFamily(
            "trtserve_server_resident_bytes",
            "The host memory that the core or a worker has resident.",
            labels=["process"],
        )
        for number, process_id in enumerate(shared.process_ids):
            label = ["core" if process_id == os.getpid() else f"worker-{number}"]
            restarts.add_metric(label, shared.restart_counts[number])
            with suppress(psutil.Error):
                if process_id:
                    resident.add_metric(label, psutil.Process(process_id).memory_info().rss)
        yield from (restarts, resident)
