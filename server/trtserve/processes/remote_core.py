"""The core as a worker sees it: the same methods, carried out in the core's process.

What every request needs to know of a ready model is kept here, for as long as that model's epoch
stays the same. So the usual request is one message each way, and its count rides with a later one.
"""

import asyncio
import importlib
import pickle
import socket
import threading
import time
import zlib
from collections.abc import Callable, Collection, Coroutine, Mapping
from dataclasses import dataclass
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

from trtserve.config.model import ModelConfig
from trtserve.config.server import ServerConfig
from trtserve.core.core import Core, Deliver
from trtserve.errors import TrtserveError
from trtserve.observability.reports import Reports
from trtserve.processes.link import Link, core_is_down
from trtserve.processes.shared import SharedState
from trtserve.repository.paths import PathHider
from trtserve.repository.text.model import TextModel
from trtserve.spec.messages import NO_EXTRAS, Answer, Capacity, CoreRequest, Part, Receipt
from trtserve.spec.tensors import DATATYPES, Array
from trtserve.spec.views import View

P = ParamSpec("P")
T = TypeVar("T")

_NO_RECEIPT = Receipt(0, 0, 1.0)  # the core's process keeps the timers
_TIDY_S = 1.0
_KEEP_TEXT_S = 10.0  # a tokenizer that is unused for this long goes, unless its model is loaded


class Facts(NamedTuple):
    """What holds of a model for as long as it stays ready."""

    resolved: tuple[str, ModelConfig]
    revision: int
    view: View
    capacity: Capacity
    is_decoupled: bool
    has_sequences: bool


@dataclass
class _Text:
    model: TextModel
    revision: int
    used_s: float


def _called(method: Callable[Concatenate[Any, P], T]) -> Callable[Concatenate[Any, P], T]:
    """Makes a method that has the core's process carry out that one."""

    def forward(self: Any, /, *arguments: P.args, **_: P.kwargs) -> T:
        result: T = self._call(method.__name__, *arguments)
        return result

    return forward


def _asked(
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]:
    async def forward(self: Any, /, *arguments: P.args, **_: P.kwargs) -> T:
        result: T = await self._ask(method.__name__, *arguments)
        return result

    return forward


class _RemoteReports(Reports):
    def __init__(self, call: Callable[..., Any]) -> None:
        self._call = call

    memory = _called(Reports.memory)
    status = _called(Reports.status)
    model_status = _called(Reports.model_status)
    timeline = _called(Reports.timeline)
    events = _called(Reports.events)
    packed_metrics = _called(Reports.packed_metrics)
    statistics = _called(Reports.statistics)

    def metrics(self) -> bytes:
        return zlib.decompress(self.packed_metrics())


class RemoteCore(Core):
    """It is made on the worker's event loop. Other threads may call what only asks the core.

    While the core is down, requests and calls get an UnavailableError.
    """

    is_remote = True

    def __init__(self, config: ServerConfig, shared: SharedState, paths: PathHider) -> None:
        self.config, self.has_gpu, self.reports = config, False, _RemoteReports(self._call)
        self._without_paths = paths.hide
        self._shared, self._epochs = shared, shared.epochs
        self._loop, self._thread_id = asyncio.get_running_loop(), threading.get_ident()
        self._link: Link | None = None
        self._deliver: Deliver = lambda *_: None
        self._sent: set[int] = set()
        # By name and version: where its epoch stands, what that was, and what held then.
        self._facts: dict[tuple[str, str | None], tuple[int, int, Facts]] = {}
        self._origins: dict[int, tuple[Any, ...]] = {}  # what many answers have in common
        self._texts: dict[str, _Text] = {}
        self._fetches: dict[str, asyncio.Task[_Text | None]] = {}
        self._tidied_s = 0.0

    def attach(self, connection: socket.socket) -> None:
        """Takes the connection to a core, which replaces any earlier one."""
        if self._link:
            self._link.close()
        handlers: dict[str, Callable[..., None]] = {
            "answer": self._take_answer,
            "error": self._take_error,
            "origin": self._origins.__setitem__,
            "drop origin": self._origins.__delitem__,
        }
        self._link = Link(connection, handlers, {"ping": lambda: None}, self._lose_core)

    @property
    def is_attached(self) -> bool:
        return self._link is not None

    def detach(self) -> None:
        if self._link:
            self._link.flush()
            self._link.close()

    # Inference

    def connect(self, deliver: Deliver) -> int:
        self._deliver = deliver
        return 0

    def disconnect(self, client_id: int) -> None:
        for request_id in list(self._sent):
            self.abort(request_id)

    def submit(self, client_id: int, sent: CoreRequest) -> Receipt:
        """Sends a request. Unless it awaits its receipt, a refusal comes as its response."""
        if (link := self._link) is None:
            raise core_is_down()
        pack, extras = link.channel.pack, sent.extras
        link.tell(
            "submit",
            sent.id,
            sent.model,
            [pack(name, DATATYPES[array.dtype], array) for name, array in sent.inputs.items()],
            sent.version,
            tuple(sent.outputs),
            sent.timeout_ns,
            sent.priority,
            sent.size_bytes,
            sent.is_alone,
            None if extras is NO_EXTRAS else tuple(extras),
            sent.awaits_receipt,
        )
        receipt = Receipt(0, 0, link.call("run share")) if sent.awaits_receipt else _NO_RECEIPT
        self._sent.add(sent.id)
        return receipt

    def abort(
        self, request_id: int, error: TrtserveError | None = None, *, is_done: bool = False
    ) -> None:
        self._sent.discard(request_id)
        self._tell("abort", request_id, error and error.again(), is_done)

    def acknowledge(self, request_id: int, count: int) -> None:
        self._tell("acknowledge", request_id, count)

    def record_success(self, name: str, request_ns: int, answer: Answer) -> None:
        if self._link:
            count = "success", name, answer.version, request_ns, answer.queue_ns, answer.compute_ns
            self._link.channel.outbox.append(count)

    def record_failure(
        self, name: str | None, version: str, outcome: str, request_ns: int, *, was_queued: bool
    ) -> None:
        if self._link:
            count = "failure", name, version, outcome, request_ns, was_queued
            self._link.channel.outbox.append(count)

    def record_shedding(self, name: str | None, cause: str) -> None:
        if self._link:
            self._link.channel.outbox.append(("shedding", name, cause))

    def has_sequences(self, name: str) -> bool:
        if self._link is None:
            return False
        facts = self._facts_of(name, None)
        return facts.has_sequences if facts else bool(self._try("has_sequences", name))

    def lose_chunk(self, *loss: Any) -> None:
        """Waits until the core has heard, since the next chunk may come through another worker."""
        self._try("lose_chunk", *loss[:-1], loss[-1] and loss[-1].again())

    # What a request can be checked against before it is sent

    def resolve(self, name: str, version: str | None) -> tuple[str, ModelConfig]:
        return self.resolve_if_ready(name, version) or self._call("resolve", name, version)

    def resolve_if_ready(self, name: str, version: str | None) -> tuple[str, ModelConfig] | None:
        facts = self._facts_of(name, version)
        return facts.resolved if facts else None

    def require_available(self, name: str, version: str | None) -> None:
        if not self._facts_of(name, version):
            self._call("require_available", name, version)

    def is_decoupled(self, name: str, version: str | None) -> bool:
        facts = self._facts_of(name, version)
        return facts.is_decoupled if facts else bool(self._try("is_decoupled", name, version))

    def capacity(self, name: str, version: str | None) -> Capacity:
        facts = self._facts_of(name, version)
        return facts.capacity if facts else self._call("capacity", name, version)

    def revision(self, name: str, version: str | None) -> int | None:
        facts = self._facts_of(name, version)
        revision: int | None = facts.revision if facts else self._try("revision", name, version)
        return revision

    async def view(self, name: str, version: str | None) -> View:
        facts = self._facts_of(name, version)
        return facts.view if facts else await self._ask("view", name, version)

    def validate(
        self, name: str, version: str | None, inputs: Mapping[str, Array], outputs: Collection[str]
    ) -> None:
        outlines = {key: (DATATYPES[array.dtype], array.shape) for key, array in inputs.items()}
        self._call("validate", name, version, outlines, tuple(outputs))

    def name_under_v1(self, name: str) -> str:
        return self._call("name_under_v1", name) if "/" in name else name

    async def text_model(self, name: str) -> tuple[TextModel, int] | None:
        """Returns this worker's own copy. Callers who come together share one fetch."""
        facts, text = self._facts_of(name, None), self._texts.get(name)
        if not (facts and text and text.revision == facts.revision):
            if name not in self._fetches:
                self._fetches[name] = self._loop.create_task(self._fetch_text(name))
                self._fetches[name].add_done_callback(lambda x: x.cancelled() or x.exception())
            try:
                text = await asyncio.shield(self._fetches[name])
            except TrtserveError as error:
                raise error.again() from None
        if text is None:
            return None
        text.used_s = time.monotonic()
        return text.model, text.revision

    async def triton_config(self, name: str, version: str | None) -> Any:
        # Its message's module takes long to import, and unpickling would do that on the loop.
        await asyncio.to_thread(importlib.import_module, "trtserve.config.triton.message")
        return await self._ask("triton_config", name, version)

    async def load(
        self, name: str, triton_json: str | None, *, on_demand: bool = False
    ) -> list[str]:
        changes: list[str] = await self._ask("load", name, triton_json, on_demand)
        return changes

    async def unload(self, name: str, *, with_steps: bool = False) -> None:
        await self._ask("unload", name, with_steps)

    require_room = _called(Core.require_room)
    task_models = _called(Core.task_models)
    has_model = _called(Core.has_model)
    shapes = _called(Core.shapes)
    capabilities = _called(Core.capabilities)
    index = _called(Core.index)
    trim = _called(Core.trim)
    require_ready = _asked(Core.require_ready)
    describe = _asked(Core.describe)

    # Health and stopping

    @property
    def failure(self) -> None:
        """A core whose device fails is restarted, and the server lives on."""

    @property
    def why_not_ready(self) -> str | None:
        if self.is_stopping:
            return "it is stopping"
        try:
            reason: str | None = self._call("why_not_ready")
        except TrtserveError:
            return "its core is being restarted"
        return reason

    @property
    def is_stopping(self) -> bool:
        return bool(self._shared.stopping[0])

    def begin_stop(self) -> None:
        self._shared.stopping[0] = 1

    def flush(self) -> None:
        self._tell("flush")

    def cancel_loads(self) -> None:
        """Has them cancelled once the other workers have no use for them either."""
        self._tell("drained")

    def watch_runs(self) -> None:
        """Sends the counts that no request has taken along, and frees what is idle."""
        if (now_s := time.monotonic()) - self._tidied_s > _TIDY_S:
            self._tidied_s = now_s
            if self._link:
                self._link.channel.tidy()
            self._facts = {k: x for k, x in self._facts.items() if self._epochs[x[0]] == x[1]}
            for name, text in list(self._texts.items()):
                if (
                    now_s - text.used_s > _KEEP_TEXT_S
                    and self.revision(name, None) != text.revision
                ):
                    del self._texts[name]
        if self._link:
            self._link.flush()

    def _facts_of(self, name: str, version: str | None) -> Facts | None:
        """Returns None unless that version is ready. The slower calls then say why it isn't."""
        if (known := self._facts.get((name, version))) and self._epochs[known[0]] == known[1]:
            return known[2]
        epoch = self._epochs[index := self._shared.epoch_index(name)]  # before it is asked
        facts: Facts | None = self._try("facts", name, version)
        if facts:
            self._facts[name, version] = index, epoch, facts
        return facts

    async def _fetch_text(self, name: str) -> _Text | None:
        try:
            text = self._texts.get(name)
            if (found := await self._ask("text_model", name, text and text.revision)) is None:
                return None
            if found[0] is not None:
                model = await asyncio.to_thread(pickle.loads, found[0])
                text = self._texts[name] = _Text(model, found[1], time.monotonic())
            return text
        finally:
            del self._fetches[name]

    def _take_answer(
        self, request_id: int, part_bytes: int | None, origin: int, entries: list[Any], *rest: Any
    ) -> None:
        assert self._link is not None
        tensor = self._link.frame.tensor
        answer = Answer({each[0]: tensor(each) for each in entries}, *self._origins[origin], *rest)
        if part_bytes is None:
            self._sent.discard(request_id)
        self._deliver(
            [(request_id, answer if part_bytes is None else Part(answer, part_bytes))], False
        )

    def _take_error(self, request_id: int, part_bytes: int | None, error: TrtserveError) -> None:
        if part_bytes is None:
            self._sent.discard(request_id)
        self._deliver(
            [(request_id, error if part_bytes is None else Part(error, part_bytes))], False
        )

    def _lose_core(self) -> None:
        sent, self._sent, self._link, self._facts = self._sent, set(), None, {}
        self._origins.clear()
        self._deliver([(each, core_is_down()) for each in sent], False)

    def _tell(self, *message: object) -> None:
        if self._link:
            self._link.tell(*message)

    async def _ask(self, service: str, *arguments: object) -> Any:
        if self._link is None:
            raise core_is_down()
        return await self._link.ask(service, *arguments)

    def _call(self, service: str, *arguments: object) -> Any:
        if threading.get_ident() != self._thread_id:
            asking = self._ask(service, *arguments)
            return asyncio.run_coroutine_threadsafe(asking, self._loop).result()
        if self._link is None:
            raise core_is_down()
        return self._link.call(service, *arguments)

    def _try(self, service: str, *arguments: object) -> Any:
        """Makes a call whose failure isn't its caller's to report. It then gives None."""
        try:
            return self._call(service, *arguments)
        except TrtserveError:
            return None
