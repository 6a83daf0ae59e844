"""Instances that no stream runs, and whose tensors their configs declare."""

import time
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from trtserve.backends.contract import DeviceInfo
from trtserve.compiler.validation import DeclaredFitter
from trtserve.config.model import ModelConfig
from trtserve.errors import InvalidRequestError, UnsupportedRequestError
from trtserve.executor.stats import Histogram, ModelStats
from trtserve.memory.ledger import Account
from trtserve.profiler.checks.batching import Batching
from trtserve.scheduler.batcher import DynamicBatcher
from trtserve.scheduler.footprint import Footprint
from trtserve.scheduler.requests import Request
from trtserve.spec.ensemble import Graph
from trtserve.spec.messages import Steps
from trtserve.spec.views import View


@dataclass(frozen=True)
class Declaration:
    """One version of such a model, as far as running it goes."""

    name: str
    version: str
    revision: int
    config: ModelConfig
    view: View
    is_decoupled: bool


def declared_batching(config: ModelConfig, view: View) -> Batching:
    """Says whether requests share a call. Much code expects only one, so its config must ask."""
    if config.ensemble:
        return Batching(False, "its steps are batched by their own models")
    if not view.max_batch_size:
        return Batching(False, "its max_batch_size is 0")
    if config.batching.enabled in (True, "by_graph"):
        return Batching(True, "its config asks for it", view.max_batch_size)
    return Batching(False, "its config has no dynamic_batching, or `batching.enabled: true`")


class ProcessId(NamedTuple):
    name: str  # of the instance, which outlives a restart
    pid: int


class DeclaredInstance:
    """What a Python model's instance and an ensemble's share, in the shape of an engine's."""

    profiles = profile_accounts = ()
    wanted_run_bytes = 0
    is_suspect = False

    def __init__(
        self, declared: Declaration, device_info: DeviceInfo, account: Account, stats: ModelStats
    ) -> None:
        config = declared.config
        self.declared = declared
        self.name, self.version, self.revision = declared.name, declared.version, declared.revision
        self.view = declared.view
        self.batching = declared_batching(config, self.view)
        self.pinned = config.pinned
        self.device_info = device_info
        self.account = account
        self.stats = stats
        self.footprint = Footprint.declared(config.memory_bytes or 0)
        self.holds_memory = bool(config.memory_bytes)
        self.fitter = DeclaredFitter(self.view, {k for k, x in config.inputs.items() if x.ragged})
        self.queue = DynamicBatcher(config.queue, config.batching, lambda _: 0)
        self.running_count = 0
        self.used_ns = time.monotonic_ns()
        self.last_used_s: float | None = None

    @property
    def in_flight(self) -> int:
        return self.queue.depth + self.running_count

    @property
    def processes(self) -> list[ProcessId]:
        return []

    @property
    def why_not_ready(self) -> str | None:
        return None

    def validate(self, request: Request) -> None:
        if self.declared.is_decoupled and not request.extras.is_streamed:
            raise UnsupportedRequestError(  # with Triton's words, which clients match on
                "this call doesn't support models with decoupled transaction policy. Use a gRPC "
                "stream, generate_stream, or from Python, exec(decoupled=True)"
            )
        request.fit = self.fitter.fit(request.inputs)
        self.used_ns = time.monotonic_ns()

    def submit(self, request: Request, *, is_accepted: bool) -> bool:
        """Queues a request that has been validated. Returns False if the instance is retiring."""
        raise NotImplementedError

    async def ask_readiness(self) -> str | None:
        """Says why it isn't ready, after asking the model's own code."""
        return self.why_not_ready

    def waits_for(self, call_ids: Collection[int]) -> bool:
        """Says whether its work in hand depends on any of those calls, even through others."""
        return False

    def flush(self) -> None:
        """Has its batches run at once from now on."""

    def drain(self) -> None:
        """Waits until it has no work."""

    def retire(self) -> None:
        """Takes no more requests, drains it and closes it."""

    def close(self) -> None:
        """Gives back all that it holds."""


class EnsembleInstance(DeclaredInstance):
    """An ensemble's graph. It queues nothing: each request goes back to its sender, as steps."""

    def __init__(
        self,
        declared: Declaration,
        graph: Graph,
        device_info: DeviceInfo,
        account: Account,
        stats: ModelStats,
    ) -> None:
        super().__init__(declared, device_info, account, stats)
        self.graph = graph
        keys = sorted((step.number, step.model) for step in graph.steps)
        stats.step_ns = {key: stats.step_ns.get(key) or Histogram() for key in keys}

    def steps(self, request: Request) -> Steps:
        if self.name in (outer := request.extras.ensembles):  # which only reloads can bring about
            raise InvalidRequestError(f"it is a step of itself: {' -> '.join((*outer, self.name))}")
        self.last_used_s = time.time()
        return Steps(
            self.graph,
            self.version,
            self.revision,
            self.view,
            request.fit.rows,
            request.timeout_ns,
            request.arrived_ns,
        )
