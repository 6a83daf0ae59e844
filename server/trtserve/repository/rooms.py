"""Works out the room that a model's automatic profiles have beside the other models."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

from trtserve.config.server import ServerConfig
from trtserve.executor.executor import DeviceExecutor
from trtserve.repository.discovery.model_files import path_if_here
from trtserve.repository.discovery.sources import ModelSource
from trtserve.repository.pretrained.exporting import export_paths
from trtserve.repository.servable import Servable
from trtserve.tuner.room import Room

_MODELS_AT_ONCE = 4  # that are reckoned with, where they load on demand


def room_on(
    device: DeviceExecutor,
    servables: Callable[[], Iterable[Servable]],
    config: ServerConfig,
    source: ModelSource,
) -> Room:
    """Describes the room for a model's automatic profiles on a device. It reads the disk."""
    sources = (each for servable in servables() for each in servable.sources.values())
    pool_bytes = device.scheduler.memory.pool.limit_bytes
    return room_among(sources, source, config, device.budget.limit_bytes, pool_bytes)


def room_among(
    sources: Iterable[ModelSource],
    own: ModelSource,
    config: ServerConfig,
    budget_bytes: int | None,
    pool_bytes: int | None = None,
) -> Room:
    """Describes the room for one model beside the others, by the sizes of their files."""
    others = [x for x in sources if x.name != own.name and x.config.device != "cpu"]
    others = [x for x in others if x.config.is_engine or x.config.memory_bytes]
    count = len({each.name for each in others}) + 1
    if config.load != "all":  # they come and go, so only the pinned ones are sure to be there
        others, count = [x for x in others if x.config.pinned], min(count, _MODELS_AT_ONCE)
    if config.device.enable_multi_gpu:  # they are spread over the GPUs, though not evenly
        others = []
    files_in = cache(lambda folder: list(folder.iterdir()))  # all of them may share one folder
    return Room(budget_bytes, pool_bytes, sum(_stored_bytes(x, files_in) for x in others), count)


def _stored_bytes(source: ModelSource, files_in: Callable[[Path], list[Path]]) -> int:
    if not source.config.is_engine:
        return source.config.memory_bytes or 0
    with suppress(OSError):
        if source.pretrained and source.is_exported:
            return sum(each.stat().st_size for each in export_paths(source.pretrained))
        if (path := path_if_here(source.location)) is None:
            return 0
        # With the usual names of its external weights.
        own = (each for each in files_in(path.parent) if each.name.startswith(path.name))
        return sum(each.stat().st_size for each in own)
    return 0
