"""Works out what a replica tells the fronts of its models."""

import asyncio
import hashlib
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from trtserve.core.core import Core
from trtserve.ray_serve.messages import Report

_IDLE_S = 60.0  # after which a model weighs half, as it can be evicted at little cost
_SHARE_DIGITS = 2  # significant ones. With more, every run might change the report.


class Reporter:
    """Only the event loop calls it."""

    def __init__(self, core: Core, place: Callable[[], tuple[int, int]]) -> None:
        """`place` gives the replica's rank, and how many replicas there should be."""
        self.place = place
        self.names: frozenset[str] = frozenset()  # as of the last report
        self._core = core
        self._servables: object = None  # from which the names were taken
        self._asked: Counter[str] = Counter()  # requests under way, for known models
        self._ever_held: set[str] = set()
        self._last = Report(serial=0, rank=0, replica_count=0, names_digest="", held={})
        self._turn = asyncio.Lock()  # or an older report might get the higher serial

    @contextmanager
    def asked_for(self, model: str | None) -> Iterator[None]:
        if model is None or model in self._ever_held or not self._core.has_model(model):
            yield
            return
        self._asked[model] += 1
        try:
            yield
        finally:
            self._asked -= Counter([model])

    async def report(self) -> Report:
        async with self._turn:
            # A first load may be a long build, so it counts. One after an eviction doesn't, or
            # busy models would never leave a replica that has too many.
            loading = dict.fromkeys(self._asked.keys() - self._ever_held, 0.0)
            shares = await asyncio.to_thread(self._shares)
            self._ever_held.update(shares)
            report = self._last.copy()
            report["rank"], report["replica_count"] = self.place()
            report["held"] = loading | shares
            if (servables := self._core.repository.servables) is not self._servables:
                self._servables, self.names = servables, frozenset(servables)
                text = ascii(sorted(self.names))
                report["names_digest"] = hashlib.sha256(text.encode()).hexdigest()[:16]
            if report != self._last:
                report["serial"] += 1
                self._last = report
            return self._last

    def _shares(self) -> dict[str, float]:
        memory, now_s = self._core.reports.memory(), time.time()
        budget_bytes = sum(each.budget_bytes for each in memory.devices)
        shares: dict[str, float] = {}
        for each in memory.models:
            is_idle = not each.pinned and now_s - (each.last_used or 0) > _IDLE_S
            share = each.committed_bytes / budget_bytes / (2 if is_idle else 1)
            shares[each.model] = shares.get(each.model, 0) + share
        return {name: float(f"{share:.{_SHARE_DIGITS}g}") for name, share in shares.items()}
