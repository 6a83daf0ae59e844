"""Every report on the server, each as a snapshot of plain data. Any thread may ask for one."""

import zlib
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.registry import Collector

from trtserve import events
from trtserve.observability import timeline
from trtserve.observability.custom_metrics import custom_text
from trtserve.observability.memory_report import MemoryReport, memory_report
from trtserve.observability.model_report import ModelReport, model_report
from trtserve.observability.prometheus import server_metrics
from trtserve.observability.statistics import Statistics, all_statistics, model_statistics
from trtserve.observability.status_report import status_json
from trtserve.observability.triton_metrics import TritonMetrics
from trtserve.observability.turns import Turns
from trtserve.repository.repository import Repository


@dataclass(frozen=True)
class EventsReport:
    events: list[events.Event]  # the oldest first


class Reports:
    """Writes the reports. Most take longer the more models there are, so keep them off the loop."""

    def __init__(self, repository: Repository) -> None:
        self._repository = repository
        self._triton = TritonMetrics(repository)
        self._registry = CollectorRegistry()
        ProcessCollector(registry=self._registry)
        self._timeline = timeline.Timeline(repository)
        self.sample_if_due = self._timeline.sample_if_due

    def register(self, collector: Collector) -> None:
        self._registry.register(collector)

    def memory(self) -> MemoryReport:
        return memory_report(self._repository)

    def status(self) -> bytes:
        """Returns a StatusReport, in JSON."""
        return status_json(self._repository)

    def model_status(self, name: str) -> ModelReport:
        return model_report(self._repository, name)

    def timeline(self) -> timeline.TimelineReport:
        return self._timeline.report()

    def events(self) -> EventsReport:
        report = EventsReport(events.journal.events())
        for each in report.events:
            each.message = self._repository.without_paths(each.message)
        return report

    def metrics(self) -> bytes:
        """Returns a scrape, in Prometheus's text format."""
        parts = server_metrics(self._repository, turns := Turns())
        parts += generate_latest(self._registry), self._triton.text(turns)
        parts.append(custom_text(self._repository.python.metrics, turns))
        return b"".join(parts)  # which lets go of the GIL while it copies

    def packed_metrics(self) -> bytes:
        """Returns a scrape for a worker. Copying megabytes to it would hold up both event loops."""
        return zlib.compress(self.metrics(), level=1)

    def statistics(self, name: str | None = None, version: str | None = None) -> Statistics:
        """Returns Triton's statistics of one model, or of all that serve."""
        if name is None:
            return all_statistics(self._repository)
        return model_statistics(self._repository, name, version)
