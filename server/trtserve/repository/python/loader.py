"""Loads a Python model: it sets its memory aside, starts its processes, and warms them up."""

import json
import logging
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import wait
from contextlib import ExitStack, suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import TypeVar

from trtserve import cancellation
from trtserve.backends.hashed_files import Stamps, stamps
from trtserve.compiler.resolve.io_mapping import label_faults
from trtserve.compiler.samples import warmup_as_sent, warmup_faults
from trtserve.config.server import ServerConfig
from trtserve.config.tensors import TensorConfig
from trtserve.config.triton.message import parse_json, to_json
from trtserve.config.triton.translation import translate
from trtserve.errors import ConfigError, InvalidRequestError, TrtserveError, UnsupportedModelError
from trtserve.executor.executor import DeviceExecutor
from trtserve.executor.python.instance import PythonInstance
from trtserve.executor.python.process import STUB_FOLDER
from trtserve.executor.python.runtime import PythonRuntime
from trtserve.executor.python.worker import Launch, Worker
from trtserve.memory.budget import Block
from trtserve.memory.ledger import Account
from trtserve.repository import pacing
from trtserve.repository.admission import Ticket
from trtserve.repository.described import Described
from trtserve.repository.discovery.python_files import own_files
from trtserve.repository.discovery.sources import ModelSource, verify_checksums
from trtserve.repository.placement import Placer
from trtserve.repository.python.environment import find_interpreter
from trtserve.repository.servable import Loaded
from trtserve.repository.triton_config import declared_message, set_processes
from trtserve.scheduler.requests import Request
from trtserve.spec.messages import CoreRequest, Extras

logger = logging.getLogger(__name__)

C = TypeVar("C", bound=TensorConfig)

_MAX_SEARCHED_BYTES = 1 << 20


def describe_python(
    source: ModelSource, config: ServerConfig, runtime: PythonRuntime, *, imports: bool = False
) -> Described:
    """Finds a model's tensors. Unless it `imports`, its code runs only if it may add to them."""
    files = stamps(own_files(source))
    if not (imports or _may_complete_itself(source, files)):
        return Described.of(source, source, files)
    worker = Worker(_launch(source, config), runtime)
    try:
        return _import(source, worker, runtime, files)
    finally:
        runtime.submit(worker.stop()).result()


class PythonLoader:
    """Carries out one try at one load. If it raises, nothing of it stays held or running."""

    def __init__(
        self, config: ServerConfig, runtime: PythonRuntime, ticket: Ticket, placer: Placer
    ) -> None:
        self._config = config
        self._runtime = runtime
        self._ticket = ticket
        self._servable = ticket.servable
        self._placer = placer

    def load(
        self,
        sources: Sequence[ModelSource],
        devices: Sequence[DeviceExecutor],
        count: int,
        check_files: Callable[[], None] | None,
        *,
        warms_up: bool,
    ) -> Loaded:
        for source in sources:
            cancellation.begin_step("verifying its checksums")
            verify_checksums(source)
        launches = [_launch(source, self._config) for source in sources]
        if check_files:
            check_files()
        # The memory comes first, since a model may take it as soon as it is imported.
        blocks: dict[DeviceExecutor, list[Block]] = {each: [] for each in devices[:count]}
        if size_bytes := sources[0].config.memory_bytes:
            blocks = self._placer.set_aside(count, [size_bytes] * len(sources))
        loaded = Loaded({each: {} for each in blocks}, {}, {})
        with ExitStack() as undo:
            undo.callback(_free, blocks.values())
            undo.callback(loaded.close)
            for source, launch in zip(sources, launches, strict=True):
                files = stamps(own_files(source))
                for device, own in blocks.items():
                    self._start(loaded, source, launch, files, device, own)
                self._note_own_writes(loaded, source)
            if size_bytes or sources[0].config.warmup:  # which may call the earlier ones
                pacing.await_earlier_loads(self._ticket)
            for versions in loaded.copies.values() if warms_up or self._is_first else ():
                for source, instance in zip(sources, versions.values(), strict=True):
                    assert isinstance(instance, PythonInstance)
                    self._warm_up(source, instance)
            undo.pop_all()
        return loaded

    @property
    def _is_first(self) -> bool:
        return not any(each.loads for each in self._servable.stats.values())

    def _start(
        self,
        loaded: Loaded,
        source: ModelSource,
        launch: Launch,
        files: Stamps,
        device: DeviceExecutor,
        blocks: list[Block],
    ) -> None:
        """Adds a version's instance on one device. It takes its block from the list."""
        runtime, version = self._runtime, source.version
        workers = [Worker(launch, runtime) for _ in range(source.config.instances)]
        if version not in loaded.described:
            try:
                loaded.described[version] = _import(source, workers[0], runtime, files)
            except BaseException:
                runtime.submit(workers[0].stop()).result()
                raise
        described, block = loaded.described[version], blocks.pop() if blocks else None
        account = block.owner if block else Account(device.budget.ledger.device)
        stats = self._servable.stats[version]
        loaded.copies[device][version] = instance = PythonInstance(
            described.declaration, device.info, account, stats, runtime, workers, block
        )
        for _, text in label_faults(instance.view, described.completed.config):
            logger.warning("model '%s': %s", source.name, text)
        message = declared_message(described.completed)
        group = set_processes(message, source.config, [each.info for each in loaded.copies])
        args = {
            "model_config": json.dumps(to_json(message)),
            "model_instance_kind": group.Kind.Name(group.kind).removeprefix("KIND_"),
            "model_instance_device_id": str((device.info.ordinal or 0) if group.gpus else 0),
            "model_repository": str(launch.folder),
            "model_version": version,
            "model_name": source.name,
        }
        first = len(workers) * list(loaded.copies).index(device)
        names = (f"{group.name}_{first + index}" for index in range(len(workers)))
        cancellation.begin_step("initializing it")
        runtime.run(instance.start([args | {"model_instance_name": name} for name in names]))

    def _note_own_writes(self, loaded: Loaded, source: ModelSource) -> None:
        """Takes a file that has changed during two loads in a row for one that the model writes.

        Otherwise, under polling, each load would bring about the next.
        """
        described, now = loaded.described[source.version], stamps(own_files(source))
        before, last = described.file_stamps, self._servable.described.get(source.version)
        changed = frozenset(x for x in now if now[x] != before.get(x) and x.suffix != ".py")
        own = {path: now[path] for path in changed & last.changed_files} if last else {}
        loaded.described[source.version] = replace(
            described, file_stamps=before | own, changed_files=changed
        )

    def _warm_up(self, source: ModelSource, instance: PythonInstance) -> None:
        cancellation.begin_step("its warm-up")
        for index, sample in enumerate(source.config.warmup):
            with source.locating_faults(), warmup_faults(index, sample):
                inputs = warmup_as_sent(instance.view, sample)
                for _ in range(sample.count * source.config.instances):
                    request = Request(inputs, time.monotonic_ns(), CoreRequest("", {}).id)
                    request.extras = Extras(is_streamed=True)
                    self._run_warmup_request(instance, request)

    def _run_warmup_request(self, instance: PythonInstance, request: Request) -> None:
        running = self._runtime.submit(instance.warm_up(request))
        try:
            while not wait([running], cancellation.POLL_S).done:
                cancellation.check()
                waiting = self._servable.waiting
                if own := [x for x in waiting if instance.waits_for([x.extras.call_id])]:
                    error = InvalidRequestError("its warm-up has called it, and it isn't loaded")
                    self._servable.fail_waiting(error, own)
            running.result()
        except TrtserveError as error:
            raise InvalidRequestError(str(error)) from None
        finally:
            running.cancel()


def _free(blocks: Iterable[list[Block]]) -> None:
    for block in chain.from_iterable(blocks):
        block.free()


def _launch(source: ModelSource, config: ServerConfig) -> Launch:
    assert isinstance(source.location, Path)
    assert source.folder is not None
    with source.locating_faults():
        interpreter = find_interpreter(source.config.python, config.cache_dir)
    folder, path = source.folder.absolute(), source.location.absolute()
    version_folder = folder / source.version
    return Launch(
        source.name,
        interpreter,
        path if source.config.backend == "python" else STUB_FOLDER / "torchscript.py",
        folder,
        version_folder if version_folder in path.parents else folder,
        json.dumps(to_json(declared_message(source))),
        completes=not config.triton_require_config,
        timeout_s=config.load_timeout_ns / 1e9 or None,
    )


def _may_complete_itself(source: ModelSource, files: Stamps) -> bool:
    if source.config.backend != "python":
        return False
    for path in (each for each in files if each.suffix == ".py" and each.is_file()):
        with suppress(OSError), path.open("rb") as file:
            if b"auto_complete_config" in file.read(_MAX_SEARCHED_BYTES):
                return True
    return not source.config.outputs


def _import(
    source: ModelSource, worker: Worker, runtime: PythonRuntime, files: Stamps
) -> Described:
    cancellation.begin_step("importing it")
    try:
        completed_json = runtime.run(worker.import_model())
    except TrtserveError as error:
        is_torchs = source.config.backend == "pytorch" and "No module named 'torch'" in str(error)
        remedy = ". Install torch, or name an interpreter that has it under `python:`" * is_torchs
        kind = UnsupportedModelError if is_torchs else ConfigError
        raise kind(f"{source.location}: {error}{remedy}") from None
    completed = _completed(source, completed_json) if completed_json else source
    return Described.of(source, completed, files)


def _completed(source: ModelSource, completed_json: str) -> ModelSource:
    """Returns the source with what `auto_complete_config` may set, and nothing else of its."""
    origin = f"{source.location}: auto_complete_config"
    config, theirs = source.config, translate(parse_json(completed_json, origin), origin).model
    update = {
        "inputs": _merged(config.inputs, theirs.inputs),
        "outputs": _merged(config.outputs, theirs.outputs),
        "max_batch_size": theirs.max_batch_size,
        "decoupled": theirs.decoupled,
    }
    if config.batching.enabled == "auto" and "batching" in theirs.model_fields_set:
        update["batching"] = theirs.batching
    return replace(source, config=config.model_copy(update=update))


def _merged(own: dict[str, C], theirs: dict[str, C]) -> dict[str, C]:
    """Keeps the paths that have been resolved."""
    return {
        name: tensor.model_copy(update=own[name].model_dump(include={"labels"}))
        if name in own
        else tensor.model_copy(update={"labels": None} if hasattr(tensor, "labels") else {})
        for name, tensor in theirs.items()
    }
