"""Takes one model from its source to serving: fetch, compile, load, create contexts."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace

from trtserve.backends.contract import Backend
from trtserve.config.server import ServerConfig
from trtserve.errors import ConfigError
from trtserve.repository.hub import HubFile
from trtserve.repository.sources import ModelSource
from trtserve.runtime.cache import BuildCache
from trtserve.runtime.compile import CompiledModel, check_file_type, compile_model
from trtserve.runtime.load import load_engine
from trtserve.runtime.ranges import name_axes, resolve_profiles
from trtserve.scheduling.device import Device
from trtserve.scheduling.model import Model
from trtserve.scheduling.stats import ModelStats

logger = logging.getLogger(__name__)


def compile_source(
    source: ModelSource,
    config: ServerConfig,
    backend: Backend,
    cache: BuildCache,
    make_room: Callable[[int], AbstractContextManager[object]],
) -> CompiledModel:
    location = source.location
    path = location.fetch() if isinstance(location, HubFile) else location
    check_file_type(backend.capabilities, path)
    file = backend.inspect(path)
    if isinstance(location, HubFile):
        for name in file.external_files:
            location.beside(name).fetch()
    try:
        signature = name_axes(file.signature, source.config)
        profiles = resolve_profiles(signature, source.config, config.strategy)
    except ConfigError as error:
        raise error.within(source.config_origin) from None
    return compile_model(backend, cache, replace(file, signature=signature), profiles, make_room)


def load_model(
    source: ModelSource, config: ServerConfig, device: Device, cache: BuildCache, stats: ModelStats
) -> Model:
    """Blocks, so never on the event loop. If it raises, nothing stays held."""
    logger.info("loading model '%s' from %s", source.name, source.location)
    ledger = device.budget.ledger
    with device.loading() as reserve:
        compiled = compile_source(
            source,
            config,
            device.backend,
            cache,
            lambda size_bytes: reserve(ledger.device, "compiling it", size_bytes),
        )
        loaded = load_engine(
            device.backend, compiled, source.config, config.device.batch_size, ledger, reserve
        )
        model = Model(source.name, loaded, source.config, device.info.lane_count, stats)
        try:
            model.create_contexts(reserve)
        except BaseException:
            model.close()
            raise
    for warning in loaded.warnings:
        logger.warning("model '%s': %s", source.name, warning)
    # Otherwise the warm-up would top the marks out before the first request.
    ledger.restart_marks([model.account, *model.profile_accounts])
    stats.loads += 1
    return model
