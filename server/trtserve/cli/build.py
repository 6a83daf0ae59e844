"""`trtserve build`: compiles models into the cache, so that `serve` only has to load them."""

import logging
from contextlib import AbstractContextManager, closing, nullcontext
from functools import partial

from trtserve.backends.contract import Compiler
from trtserve.backends.selection import builder_for_absent_gpus, open_compilers
from trtserve.cli.summary import describe_precision, describe_ranges
from trtserve.cli.tables import table
from trtserve.compiler.cache.store import BuildCache
from trtserve.compiler.compile import CompiledModel, Runtime
from trtserve.config.server import ServerConfig
from trtserve.errors import ConfigError, OutOfMemoryError, TrtserveError
from trtserve.repository.artifact import compile_source
from trtserve.repository.catalog import Found, are_all_onnx, sources_of
from trtserve.repository.discovery.sources import ModelSource
from trtserve.repository.placement import compilers_for
from trtserve.repository.rooms import room_among
from trtserve.tuner.automatic import Site
from trtserve.units import format_apart, format_size, format_whole_mib, parse_share_bytes

logger = logging.getLogger(__name__)

# On the CPU, `build` is for compiles that the budget has no room for. But one that outgrows both
# its estimate and this many budgets is making something that could never be loaded.
_MOST_BUDGETS_ON_CPU = 4


def build(models: Found, config: ServerConfig, *, is_forced: bool) -> int:
    """Compiles each model, and returns the exit status.

    A failure doesn't stop the rest, which may be hours of work.
    """
    status, sources = 0, sources_of(models)
    for name, found in models.items():
        if isinstance(found, ConfigError):
            logger.error("model '%s': %s", name, found)
            status = found.exit_status
    cache = BuildCache(
        config.cache_dir, config.max_cache_bytes, may_stand_in=False, is_fresh=is_forced
    )
    configs = [each.config for each in sources]
    opening = open_compilers(config, configs, needs_builder=are_all_onnx(sources))
    built: list[CompiledModel] = []  # which keeps their entries when the cache is trimmed
    with opening as compilers, closing(cache):
        for source in sources:
            if not source.config.is_engine:
                print(f"{source.name} version {source.version}: nothing to build", flush=True)
                continue
            try:
                for compiler in compilers_for(source, compilers):
                    runtime = runtime_of(compiler, cache, config)
                    site = Site(partial(room_among, sources, source, config, runtime.budget_bytes))
                    model = compile_source(source, runtime, site=site)
                    built.append(model)
                    print(_describe(source, model, compiler), flush=True)
            except TrtserveError as error:
                logger.error("model '%s': %s", source.name, error)
                status = max(status, error.exit_status)
        cache.start_trimming()
    return status


def runtime_of(compiler: Compiler, cache: BuildCache, config: ServerConfig) -> Runtime:
    """Returns a Runtime for compiling outside a server.

    With nothing loaded, a build that can use more than its least gets the whole budget.
    """
    budget_count = _MOST_BUDGETS_ON_CPU if compiler.capabilities.device_kind == "cpu" else 1

    def make_room(least_bytes: int, takes_more: bool) -> AbstractContextManager[int | None]:
        if not takes_more:
            return nullcontext(least_bytes)
        if not (budget_bytes := _budget_bytes(compiler, config)):
            return nullcontext()
        if least_bytes > budget_bytes * budget_count:
            raise _refusal(least_bytes, budget_bytes, budget_count)
        return nullcontext(budget_bytes * budget_count)

    return Runtime(compiler, cache, config, make_room, _budget_bytes(compiler, config))


def _budget_bytes(compiler: Compiler, config: ServerConfig) -> int | None:
    if gauges := compiler.gauges():
        return config.budget_bytes(gauges.total_bytes, gauges.free_bytes)
    # With no device, a share of it sets no limit.
    return parse_share_bytes(config.memory_budget or "0", whole_bytes=0) or None


def _refusal(least_bytes: int, budget_bytes: int, budget_count: int) -> OutOfMemoryError:
    most_bytes = budget_bytes * budget_count
    least, most = format_apart(least_bytes, most_bytes)
    limit = f"the memory budget is {most}"
    if budget_count > 1:
        limit = f"it may take {most}, {budget_count} times the memory budget"
    return OutOfMemoryError(
        f"compiling it needs at least {least}, and {limit}, which is "
        f"{format_size(least_bytes - most_bytes)} too little. Raise --memory-budget to "
        f"{format_whole_mib(-(-least_bytes // budget_count))} or more"
    )


def _describe(source: ModelSource, model: CompiledModel, compiler: Compiler) -> str:
    recipe, library = model.recipe, f"{compiler.capabilities.name} {compiler.capabilities.version}"
    done = "read" if recipe.file.is_prebuilt else "built"
    rows = [("profile", "input shapes", "activation")]
    rows += [
        (
            profile.name,
            describe_ranges(recipe.signature, profile),
            "known at load" if size_bytes is None else format_size(size_bytes),
        )
        for profile, size_bytes in zip(
            recipe.profiles, model.memory_plan.activation_bytes, strict=True
        )
    ]
    return (
        f"{source.name} version {source.version}: {'already ' * model.was_cached}{done} with "
        f"{library}, {format_size(model.size_bytes)}, in {model.folder}\n"
        f"{describe_precision(model)}{table(rows)}"
    )


def build_for_each_target(models: Found, config: ServerConfig, *, is_forced: bool) -> int:
    """Builds for the device that `serve` would take here, and returns that exit status.

    With TensorRT-RTX and no GPU, `auto` can't tell where the cache will be used. So it builds for
    the CPU, and then for GPUs too.
    """
    status = build(models, config, is_forced=is_forced)
    others: Found = {
        name: found
        for name, found in models.items()
        if isinstance(found, list)
        and any(x.config.is_engine and x.config.device != "cpu" for x in found)
    }
    if not others or (for_gpus := builder_for_absent_gpus(config)) is None:
        return status
    logger.info(
        "device auto: tensorrt-rtx needs no GPU to build, so plans for GPUs elsewhere are built "
        "too. For only one of the two, add --device cpu or --backend tensorrt-rtx"
    )
    try:
        has_failed = build(others, for_gpus, is_forced=is_forced) != 0
    except TrtserveError as error:
        logger.error("%s", error)
        has_failed = True
    if has_failed:
        logger.warning(
            "not every plan for GPUs was built, which doesn't matter on the CPU. With "
            "--backend tensorrt-rtx that is a failure, and with --device cpu none is tried"
        )
    return status
