"""Who has held each device's memory over the last minutes: the body of GET /v2/memory/timeline."""

import heapq
import time
from collections import Counter, deque
from dataclasses import dataclass, field

from trtserve.executor.executor import DeviceExecutor
from trtserve.repository.repository import Repository

_PERIOD_S = 2.0
_SPAN_S = 900.0
_NAMED_MODELS = 10


@dataclass(frozen=True, kw_only=True)
class Sample:
    """It holds until the device's next one."""

    time: float = field(compare=False)
    device: str
    budget_bytes: int
    committed_bytes: int
    models: dict[str, int]  # the largest
    other_models_bytes: int


@dataclass(frozen=True)
class TimelineReport:
    time: float
    samples: list[Sample]


class Timeline:
    """The event loop calls `sample_if_due`, and any may call `report`."""

    def __init__(self, repository: Repository) -> None:
        self._repository = repository
        self._samples = {device: deque[Sample]() for device in repository.devices}
        self._due_s = 0.0

    def sample_if_due(self) -> None:
        if (now_s := time.monotonic()) < self._due_s:
            return
        self._due_s = now_s + _PERIOD_S
        for device, samples in self._samples.items():
            sample = self._read(device)
            if not samples or sample != samples[-1]:
                samples.append(sample)
            while len(samples) > 1 and samples[1].time < sample.time - _SPAN_S:
                samples.popleft()

    def report(self) -> TimelineReport:
        """Ends each device's samples with the present."""
        samples = [x for key, own in self._samples.items() for x in (*own.copy(), self._read(key))]
        return TimelineReport(time.time(), sorted(samples, key=lambda each: each.time))

    def _read(self, device: DeviceExecutor) -> Sample:
        """Reads the accounts without the ledger's lock, which every run takes."""
        held: Counter[str] = Counter()
        for servable in self._repository.servables.values():
            for each in servable.copies.get(device, {}).values():
                held[servable.name] += each.account.committed.now
        largest = dict(heapq.nlargest(_NAMED_MODELS, (+held).items(), key=lambda each: each[1]))
        return Sample(
            time=time.time(),
            device=device.info.id,
            budget_bytes=device.budget.limit_bytes,
            committed_bytes=max(device.budget.ledger.device.committed.now, held.total()),
            models=largest,
            other_models_bytes=held.total() - sum(largest.values()),
        )
