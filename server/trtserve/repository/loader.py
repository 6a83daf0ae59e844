"""Takes one model from its source to serving: fetch, compile, load, create contexts."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from trtserve.backends.contract import Compiler, MakeRoom, Recipe
from trtserve.backends.description import Description
from trtserve.config.server import ServerConfig
from trtserve.errors import ConfigError
from trtserve.repository.hub import HubFile
from trtserve.repository.sources import ModelSource
from trtserve.runtime.bounds import bound_profiles
from trtserve.runtime.cache import BuildCache
from trtserve.runtime.compile import CompiledModel, check_file_type, compile_model
from trtserve.runtime.load import load_engine
from trtserve.runtime.ranges import adopt_profiles, name_axes, resolve_profiles
from trtserve.scheduling.device import Device
from trtserve.scheduling.model import Model
from trtserve.scheduling.stats import ModelStats

logger = logging.getLogger(__name__)

# A build can take minutes, and the models that have loaded must have room to run meanwhile.
_BUILD_SHARE_OF_FREE = 0.75


def compile_source(
    source: ModelSource,
    config: ServerConfig,
    compiler: Compiler,
    cache: BuildCache,
    make_room: MakeRoom,
) -> CompiledModel:
    location = source.location
    path = location.fetch() if isinstance(location, HubFile) else location
    check_file_type(compiler.capabilities, path)
    file = compiler.inspect(path)
    if isinstance(location, HubFile):
        for name in file.external_files:
            location.beside(name).fetch()

    def apply_config(recipe: Recipe, prebuilt: Description | None) -> Recipe:
        try:
            signature = name_axes(recipe.signature, source.config)
            if prebuilt:
                profiles = adopt_profiles(prebuilt.ranges, source.config, config.strategy)
            else:
                profiles = resolve_profiles(signature, source.config, config.strategy)
            if compiler.capabilities.needs_ranges:
                profiles = bound_profiles(signature, profiles, config.device.batch_size)
        except ConfigError as error:
            raise error.within(source.config_origin) from None
        return Recipe(replace(recipe.file, signature=signature), source.config, profiles)

    return compile_model(compiler, cache, Recipe(file, source.config), apply_config, make_room)


def load_model(
    source: ModelSource, config: ServerConfig, device: Device, cache: BuildCache, stats: ModelStats
) -> Model:
    """Blocks, so never on the event loop. If it raises, nothing stays held."""
    logger.info("loading model '%s' from %s", source.name, source.location)
    ledger = device.budget.ledger
    with device.loading() as reserve:

        @contextmanager
        def make_room(least_bytes: int, takes_more: bool) -> Iterator[int]:
            wanted_bytes = int(device.budget.free_bytes * _BUILD_SHARE_OF_FREE) if takes_more else 0
            with reserve(ledger.device, "compiling it", least_bytes, wanted_bytes) as reservation:
                yield reservation.left_bytes

        compiled = compile_source(source, config, device.backend, cache, make_room)
        loaded = load_engine(device.backend, compiled, config.device.batch_size, ledger, reserve)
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
