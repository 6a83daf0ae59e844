"""Runs `trtserve tune`, and writes its proposals into the models' configs."""

import json
from collections.abc import Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

from trtserve.backends.contract import Backend, Compiler
from trtserve.backends.selection import is_for_absent_gpu, open_backends, open_compilers
from trtserve.cli.build import runtime_of
from trtserve.cli.endpoint import Endpoint
from trtserve.cli.tune import report
from trtserve.cli.tune.traffic import as_served, read_traffic
from trtserve.compiler.cache.store import BuildCache
from trtserve.compiler.compile import Runtime
from trtserve.config.editing import edited, write_whole
from trtserve.config.model import ModelConfig
from trtserve.config.server import ServerConfig
from trtserve.errors import ConfigError, TrtserveError
from trtserve.repository.catalog import are_all_onnx
from trtserve.repository.discovery.sources import ModelSource
from trtserve.repository.placement import compilers_for
from trtserve.repository.tuning import Tuner, Tuning


def tune(
    sources: Sequence[ModelSource],
    config: ServerConfig,
    endpoint: Endpoint | None,
    samples: Path | None,
    *,
    writes: bool,
    as_json: bool,
) -> bool:
    """Prints the proposals, and returns whether they fit as far as that is known."""
    if not sources:
        raise ConfigError("there is nothing to tune: the sources hold no models")
    if samples and not samples.is_file():
        raise ConfigError(f"--samples: {samples}: there is no such file")
    config = as_served(endpoint, config) if endpoint else config
    tuning = _work_out(sources, config, endpoint, samples)
    if not tuning.models:
        reasons = (f"model '{name}' isn't tuned: {why}" for name, why in tuning.skipped.items())
        raise TrtserveError("\n".join(reasons))
    is_usable = tuning.fits is not False
    print(json.dumps(report.as_json(tuning), indent=2) if as_json else report.as_text(tuning))
    if writes and not is_usable:
        raise TrtserveError("nothing was written, since the proposal doesn't fit the budget")
    if writes:
        written = _write(tuning)
        if not as_json:
            print(
                f"\nWrote {', '.join(map(str, written))}. Reload or restart the server to use it."
            )
    elif is_usable and not as_json:
        print("\nNothing was changed. --write puts the profiles into each model's config.yaml.")
    return is_usable


def _work_out(
    sources: Sequence[ModelSource],
    config: ServerConfig,
    endpoint: Endpoint | None,
    samples: Path | None,
) -> Tuning:
    configs, needs_builder = [each.config for each in sources], are_all_onnx(sources)
    with ExitStack() as held:
        backends: Sequence[Backend] = []
        compilers: Sequence[Compiler]
        if is_for_absent_gpu(config):
            compilers = held.enter_context(open_compilers(config, configs))
        else:
            opening = open_backends(config, configs, needs_builder=needs_builder)
            compilers = backends = held.enter_context(opening)
        cache = held.enter_context(closing(BuildCache(config.cache_dir, config.max_cache_bytes)))

        def runtime_for(source: ModelSource) -> Runtime:
            return runtime_of(compilers_for(source, compilers)[0], cache, config)

        tuner = Tuner(config, backends, runtime_for)
        return tuner.tune(sources, partial(read_traffic, endpoint, samples), samples)


def _write(tuning: Tuning) -> list[Path]:
    """Edits every file in memory first, so that a refusal leaves all of them as they were."""
    contents: dict[Path, bytes] = {}
    for model in tuning.models:
        source = model.source
        if (path := source.config_path) is None:
            where = source.server_config_path or "a file that you give as --config FILE"
            why = "the server config gives its profiles" if source.folder else "it has no folder"
            raise TrtserveError(
                f"nothing was written: model '{source.name}' has no config.yaml to edit, since "
                f"{why}. Put its profiles under `models: {{{source.name}: ...}}` in {where}"
            )
        if path.resolve() in map(Path.resolve, contents):
            raise TrtserveError(f"nothing was written: several models share {path}. Tune only one")
        contents[path] = edited(
            path, "profiles", model.subject.entries(model.proposal), ModelConfig
        )
    for count, (path, content) in enumerate(contents.items()):
        try:
            write_whole(path, content)
        except TrtserveError as error:
            done = ", ".join(map(str, list(contents)[:count])) or "nothing"
            raise TrtserveError(f"{error}. Before that, {done} was written") from None
    return list(contents)
