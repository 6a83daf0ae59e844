"""Takes one model from its source to serving: compile, load, measure, admit, create contexts."""

import logging
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from trtserve.backends.contract import Recipe
from trtserve.config.server import ServerConfig
from trtserve.errors import OutOfMemoryError
from trtserve.memory.budget import Reserve, Span
from trtserve.repository.compiling import compile_source
from trtserve.repository.sources import ModelSource
from trtserve.runtime.cache import BuildCache
from trtserve.runtime.compile import CompiledModel
from trtserve.runtime.load import LoadedEngine, load_engine, measure, warm_up
from trtserve.runtime.measured import Measured, measured_path, read_measured, write_measured
from trtserve.scheduling.device import Device
from trtserve.scheduling.footprint import Footprint, work_out_footprint
from trtserve.scheduling.model import Model
from trtserve.scheduling.stats import ModelStats
from trtserve.units import format_size

logger = logging.getLogger(__name__)

# A build can take minutes, and the models that have loaded must have room to run meanwhile.
_BUILD_SHARE_OF_FREE = 0.75

Stamps = dict[Path, tuple[int, ...] | None]  # they change when a file does


@dataclass(eq=False)
class Prepared:
    """All that loading a model again needs, so that its files aren't read and hashed again."""

    source: ModelSource
    compiled: CompiledModel
    source_stamps: Stamps
    compiled_stamps: Stamps
    measured: Measured | None

    def is_loadable(self) -> bool:
        return _stamps(self.compiled_stamps) == self.compiled_stamps

    def is_current(self) -> bool:
        return self.is_loadable() and _stamps(self.source_stamps) == self.source_stamps


def _stamps(paths: Iterable[Path]) -> Stamps:
    stamps: Stamps = dict.fromkeys(paths)
    for path in stamps:
        with suppress(OSError):
            status = path.stat()
            stamps[path] = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return stamps


class RoomMaker(Protocol):
    def make(self, purpose: str, size_bytes: int, span: Span, run_bytes: int = 0) -> int:
        """Raises OutOfMemoryError unless that much, and a run beside it, can be had."""

    @property
    def reserve(self) -> Reserve: ...


class Loader:
    """Used inside `Device.loading`. If a call raises, nothing of it stays held."""

    def __init__(
        self, config: ServerConfig, device: Device, cache: BuildCache, room: RoomMaker
    ) -> None:
        self._config = config
        self._device = device
        self._ledger = device.budget.ledger
        self._cache = cache
        self._room = room

    def prepare(self, source: ModelSource) -> Prepared:
        logger.info("reading model '%s' from %s", source.name, source.location)
        # Taken first: if the file is replaced meanwhile, the next load must see a change.
        early = _stamps([source.location] if isinstance(source.location, Path) else [])
        backend = self._device.backend
        compiled = compile_source(source, self._config, backend, self._cache, self._room_to_build)
        return Prepared(
            source,
            compiled,
            _stamps(compiled.recipe.file.paths) | early,
            _stamps(compiled.paths),
            read_measured(self._measured_path(compiled)),
        )

    def measure(self, prepared: Prepared) -> Measured:
        """If its sizes aren't known yet, it is loaded for that and let go."""
        if prepared.measured:
            return prepared.measured
        loaded = self.load_engine(prepared)
        with closing(loaded.engine):
            return self._measure(prepared, loaded)

    def load_engine(self, prepared: Prepared) -> LoadedEngine:
        backend, reserve = self._device.backend, self._room.reserve
        return load_engine(backend, prepared.compiled, prepared.measured, self._ledger, reserve)

    def footprint(self, measured: Measured, recipe: Recipe) -> Footprint:
        lane_count, capabilities = self._device.info.lane_count, self._device.backend.capabilities
        return work_out_footprint(
            measured,
            recipe.profiles,
            recipe.config.contexts or lane_count,
            lane_count,
            switch_holds_both=capabilities.switch_holds_both,
        )

    def load(self, prepared: Prepared, stats: ModelStats, *, warms_up: bool) -> Model:
        source, recipe, measured = prepared.source, prepared.compiled.recipe, prepared.measured
        if measured:  # so that nothing is evicted for a model that can't fit
            self._make_room(self.footprint(measured, recipe), with_weights=True)
        loaded = self.load_engine(prepared)
        with ExitStack() as undo:
            undo.callback(loaded.engine.close)
            shows_warnings = warms_up or measured is None
            if measured is None:
                measured = self._measure(prepared, loaded)
            elif warms_up:
                with loaded.trials(self._ledger, self._room.reserve) as trials:
                    warm_up(loaded, trials)
            if shows_warnings:
                for warning in measured.warnings:
                    logger.warning("model '%s': %s", source.name, warning)
            footprint = self.footprint(measured, recipe)
            self._make_room(footprint, with_weights=False)
            model = Model(
                source.name,
                source.version,
                loaded,
                measured.batching,
                footprint,
                self._config.device.batch_size,
                source.config.contexts or self._device.info.lane_count,
                stats,
            )
            undo.pop_all()
            undo.callback(model.close)
            model.create_contexts(self._room.reserve)
            undo.pop_all()
        # Otherwise the warm-up would top the marks out before the first request.
        self._ledger.restart_marks([model.account, *model.profile_accounts])
        return model

    def admit(self, models: Collection[Model]) -> None:
        """The last word, on what they really hold."""
        run_bytes = max(model.footprint.run_bytes for model in models)
        due_bytes = sum(
            max(model.footprint.kept_bytes - model.account.kept_committed.now, 0)
            for model in models
        )
        self._room.make("serving it", due_bytes, Span.KEPT, run_bytes)

    def _make_room(self, footprint: Footprint, *, with_weights: bool) -> None:
        purpose = f"holding {format_size(footprint.contexts_bytes)} of contexts"
        size_bytes = footprint.contexts_bytes
        if with_weights:
            purpose += f" and {format_size(footprint.weights_bytes)} of weights"
            size_bytes += footprint.weights_bytes
        self._room.make(purpose, size_bytes, Span.KEPT, footprint.run_bytes)

    def _measure(self, prepared: Prepared, loaded: LoadedEngine) -> Measured:
        capabilities, batch_size = self._device.backend.capabilities, self._config.device.batch_size
        with loaded.trials(self._ledger, self._room.reserve) as trials:
            measured = prepared.measured = measure(loaded, capabilities, batch_size, trials)
        if not trials.was_cut_short:
            write_measured(self._measured_path(prepared.compiled), measured)
        return measured

    def _measured_path(self, compiled: CompiledModel) -> Path:
        return measured_path(compiled, self._device.info, self._config.device.batch_size)

    @contextmanager
    def _room_to_build(self, least_bytes: int, takes_more: bool) -> Iterator[int]:
        wanted_bytes = int(self._device.room_bytes() * _BUILD_SHARE_OF_FREE) if takes_more else 0
        span = Span.LONG_BUILD if takes_more else Span.BUILD
        try:
            reservation = self._room.reserve(
                self._ledger.device, "compiling it", least_bytes, wanted_bytes, span
            )
        except OutOfMemoryError as error:
            raise OutOfMemoryError(f"{error}. Or compile it first, with `trtserve build`") from None
        with reservation:
            yield reservation.left_bytes
