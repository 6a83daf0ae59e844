"""`trtserve check`: validates what `serve` would be given, and prints it as understood."""

import json
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from trtserve.cli.check_models import Report, check_models, describe_ignored
from trtserve.config.files import locating, read_document, read_settings, to_yaml
from trtserve.config.flags import load_server_config
from trtserve.config.model import ModelConfig
from trtserve.config.server import ServerConfig
from trtserve.errors import ConfigError, TrtserveError
from trtserve.repository.catalog import Catalog, sources_of
from trtserve.repository.discovery.folders import (
    CONFIG_NAMES,
    TRITON_CONFIG_NAME,
    entries,
    holds_model,
    version_folders,
)

_CONFIG_SUFFIXES = (".yaml", ".yml", ".json")


def check(
    target: str | None,
    flags: Mapping[str, str | None],
    environ: Mapping[str, str],
    as_json: bool,
    config_path: Path | None = None,
) -> bool:
    """Prints the report, and returns whether all is valid. `config_path` is a server config."""
    try:
        report, text = _check_target(target, config_path, flags, environ)
    except ConfigError as error:
        if not as_json:
            raise TrtserveError(str(error)) from None  # a plain "no", not bad usage
        report, text = {"valid": False, "error": str(error)}, ""
    print(json.dumps(report, indent=2) if as_json else text)
    return bool(report["valid"])


def _check_target(
    target: str | None,
    config_path: Path | None,
    flags: Mapping[str, str | None],
    environ: Mapping[str, str],
) -> tuple[Report, str]:
    if target is None:
        if config_path is None:
            raise ConfigError("name something to check: a SOURCE, or a config")
        return _check_server_config(config_path, flags, environ)
    path = Path(target)
    if path.suffix.lower() == ".pbtxt":
        return _check_triton_config(
            path, load_server_config(config_path, flags, environ), config_path
        )
    if path.suffix.lower() in _CONFIG_SUFFIXES and "://" not in target:
        if _is_server_config(path):
            if config_path:
                raise ConfigError(f"{path} is a server config, and so is --config. Give only one")
            return _check_server_config(path, flags, environ)
        model_config = read_settings(path, ModelConfig)
        has_model = model_config.source or not model_config.is_engine or holds_model(path.parent)
        if path.name not in CONFIG_NAMES or not has_model:
            settings = model_config.model_dump(mode="json", by_alias=True)
            note = "# Valid on its own. Names and shapes are checked when it lies beside its model."
            return {"valid": True, "config": settings}, f"{note}\n{to_yaml(settings)}"
        target = str(path.parent)

    config = load_server_config(config_path, flags, environ)
    with _locating_in(config_path):
        return _check_folder(target, config, config_path)


def _check_server_config(
    path: Path, flags: Mapping[str, str | None], environ: Mapping[str, str]
) -> tuple[Report, str]:
    config = load_server_config(path, flags, environ)
    with _locating_in(path):
        report, text = check_models(Catalog([], config, path).read_each(), config)
    settings = config.model_dump(mode="json", by_alias=True)
    return report | {"config": settings}, f"{to_yaml(settings)}\n\n{text}".strip()


def _locating_in(path: Path | None) -> AbstractContextManager[None]:
    return locating(lambda keys: [(path, keys)]) if path else nullcontext()


def _check_triton_config(
    path: Path, config: ServerConfig, config_path: Path | None
) -> tuple[Report, str]:
    """Checks a config.pbtxt, and reports it with the keys of Triton's /config.

    Beside its model, it is checked and completed by that.
    """
    from trtserve.config.triton.message import read_message, to_json
    from trtserve.config.triton.translation import translate

    triton = translate(read_message(path), str(path))
    report = to_json(triton.message) | {"ignored": triton.ignored}
    if path.name == TRITON_CONFIG_NAME and (
        holds_model(path.parent)
        or any(map(entries, version_folders(path.parent)))
        or triton.model.ensemble
    ):
        checked, text = _check_folder(str(path.parent), config, config_path)
        own = (x for x in reversed(checked["models"]) if x["name"] == path.resolve().parent.name)
        model = next(own, checked["models"][-1])
        report["ignored"] = model.get("ignored", triton.ignored)
        return report | model.get("triton_config", {}) | checked, text
    settings = triton.model.model_dump(mode="json", by_alias=True, exclude_defaults=True)
    note = "# Valid on its own. Names and shapes are checked beside its model. It is read as:"
    text = f"{note}\n{to_yaml(settings)}{describe_ignored(triton.ignored, '# ')}"
    return report | {"valid": True, "config": settings}, text


def _is_server_config(path: Path) -> bool:
    """Tells a server's config from a model's, by which kind's keys it has more of."""
    keys = set(read_document(path))
    server, model = (len(keys & set(schema.keys())) for schema in (ServerConfig, ModelConfig))
    return server > model or (server == model and path.name not in CONFIG_NAMES)


def _check_folder(
    target: str, config: ServerConfig, config_path: Path | None
) -> tuple[Report, str]:
    """Checks a source. If it is one model that calls others, they are looked for beside it."""
    if not (models := Catalog([target], config, config_path).read_each()):
        raise ConfigError(f"{target}: holds no models. Expected NAME/1/model.onnx, or NAME.onnx")
    callers = [x for x in sources_of(models) if x.config.ensemble or x.config.calls]
    if not any(each.folder and each.folder.resolve() == Path(target).resolve() for each in callers):
        return check_models(models, config)
    beside = Catalog([str(Path(target).absolute().parent)], config, config_path).read_each()
    return check_models(models, config, beside)
