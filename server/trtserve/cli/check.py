"""`trtserve check`: validates what `serve` would be given, and prints it as understood."""

import json
from collections.abc import Mapping
from contextlib import AbstractContextManager, closing, nullcontext
from pathlib import Path
from textwrap import indent
from typing import Any

from trtserve.backends.contract import Compiler
from trtserve.backends.selection import open_compilers
from trtserve.cli.build import runtime_of
from trtserve.cli.summary import describe_precision, describe_ranges
from trtserve.cli.tables import table
from trtserve.compiler.cache.store import BuildCache
from trtserve.compiler.compile import CompiledModel
from trtserve.compiler.resolve.io_mapping import label_faults
from trtserve.config.files import locating, read_document, read_settings, to_yaml
from trtserve.config.flags import load_server_config
from trtserve.config.model import ModelConfig
from trtserve.config.server import ServerConfig
from trtserve.errors import ConfigError, NeedsRangesError, TrtserveError, UnsupportedModelError
from trtserve.repository.artifact import compile_source
from trtserve.repository.discovery.catalog import Catalog, Found, are_all_onnx, sources_of
from trtserve.repository.discovery.folders import (
    CONFIG_NAMES,
    TRITON_CONFIG_NAME,
    entries,
    holds_model,
    version_folders,
)
from trtserve.repository.discovery.sources import ModelSource, verify_checksums
from trtserve.repository.placement import compilers_for
from trtserve.repository.text.model import open_text
from trtserve.spec.tensors import TensorSpec

_CONFIG_SUFFIXES = (".yaml", ".yml", ".json")
_STATUSES: dict[type[TrtserveError], str] = {
    ConfigError: "invalid",
    UnsupportedModelError: "unsupported",
    NeedsRangesError: "needs ranges",
}

Report = dict[str, Any]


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
        if path.name not in CONFIG_NAMES or not (model_config.source or holds_model(path.parent)):
            settings = model_config.model_dump(mode="json", by_alias=True)
            note = "# Valid on its own. Names and shapes are checked when it lies beside its model."
            return {"valid": True, "config": settings}, f"{note}\n{to_yaml(settings)}"
        target = str(path.parent)

    config = load_server_config(config_path, flags, environ)
    with _locating_in(config_path):
        if not (models := Catalog([target], config, config_path).read_each()):
            raise ConfigError(
                f"{target}: holds no models. Expected NAME/1/model.onnx, or NAME.onnx"
            )
        return _check_models(models, config)


def _check_server_config(
    path: Path, flags: Mapping[str, str | None], environ: Mapping[str, str]
) -> tuple[Report, str]:
    config = load_server_config(path, flags, environ)
    with _locating_in(path):
        report, text = _check_models(Catalog([], config, path).read_each(), config)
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
        holds_model(path.parent) or any(map(entries, version_folders(path.parent)))
    ):
        found = Catalog([str(path.parent)], config, config_path).read_each()
        checked, text = _check_models(found, config)
        own = (x for x in reversed(checked["models"]) if x["name"] == path.resolve().parent.name)
        model = next(own, checked["models"][-1])
        report["ignored"] = model.get("ignored", triton.ignored)
        return report | model.get("triton_config", {}) | checked, text
    settings = triton.model.model_dump(mode="json", by_alias=True, exclude_defaults=True)
    note = "# Valid on its own. Names and shapes are checked beside its model. It is read as:"
    text = f"{note}\n{to_yaml(settings)}{_describe_ignored(triton.ignored, '# ')}"
    return report | {"valid": True, "config": settings}, text


def _is_server_config(path: Path) -> bool:
    """Tells a server's config from a model's, by which kind's keys it has more of."""
    keys = set(read_document(path))
    server, model = (len(keys & set(schema.keys())) for schema in (ServerConfig, ModelConfig))
    return server > model or (server == model and path.name not in CONFIG_NAMES)


def _check_models(found: Found, config: ServerConfig) -> tuple[Report, str]:
    readable = sources_of(found)
    configs = [each.config for each in readable]
    with (
        open_compilers(config, configs, needs_builder=are_all_onnx(readable)) as compilers,
        closing(BuildCache(config.cache_dir, config.max_cache_bytes)) as cache,
    ):
        checked: list[tuple[Report, str]] = []
        kept: list[CompiledModel] = []  # so that trimming the cache spares their entries
        for name, sources in found.items():
            if isinstance(sources, ConfigError):
                checked.append(_failure({"name": name}, name, sources))
            else:
                checked += [_check_model(each, config, compilers, cache, kept) for each in sources]
    models = [report for report, _ in checked]
    valid = all(model["status"] == "serves" for model in models)
    errors = "\n".join(model["error"] for model in models if "error" in model)
    report = {"valid": valid, "models": models} | ({"error": errors} if errors else {})
    return report, "\n\n".join(text for _, text in checked)


def _check_model(
    source: ModelSource,
    config: ServerConfig,
    compilers: list[Compiler],
    cache: BuildCache,
    kept: list[CompiledModel],
) -> tuple[Report, str]:
    """Checks a model by compiling it: only the backend can say if it takes every operator."""
    report: Report = {"name": source.name, "version": source.version, "file": str(source.location)}
    title = f"{source.name} version {source.version}"
    ignored = source.triton.ignored if source.triton else []
    report |= {"ignored": ignored} if source.triton else {}
    try:
        compiler = compilers_for(source, compilers)[0]
        verify_checksums(source)
        compiled = compile_source(source, runtime_of(compiler, cache, config))
        kept.append(compiled)
        with source.locating_faults():
            if faults := list(label_faults(compiled.recipe)):
                raise ConfigError.at(*faults)
        text_model = open_text(source, compiled.recipe)
    except TrtserveError as error:
        return _failure(report, title, error)

    signature, view = compiled.recipe.signature, compiled.recipe.view
    inputs, outputs = ([each.spec for each in x.values()] for x in (view.inputs, view.outputs))
    if source.triton:
        from trtserve.config.triton.message import to_json
        from trtserve.core.model_config import completed

        report["triton_config"] = to_json(completed(source, view, compiler.capabilities.platform))
    report |= {
        "status": "serves",
        "inputs": list(map(_tensor, inputs)),
        "outputs": list(map(_tensor, outputs)),
        "profiles": [
            {"name": each.name, "strategy": each.strategy, "ranges": each.ranges}
            for each in compiled.recipe.profiles
        ],
        "precision": _precision(compiled),
        "config": source.config.model_dump(mode="json", by_alias=True),
    }
    rows = [_tensor_row("input", spec) for spec in inputs]
    rows += [_tensor_row("output", spec) for spec in outputs]
    rows += [
        ("profile", each.name, each.strategy, describe_ranges(signature, each))
        for each in compiled.recipe.profiles
    ]
    if text_model:
        task, length = text_model.config.task, text_model.max_length
        tokenizer = str(text_model.tokenizer_location)
        report["text"] = {"task": task, "max_length": length, "tokenizer": tokenizer}
        report["text"]["facts"] = {key: each._asdict() for key, each in text_model.facts.items()}
        rows.append(("text", task, f"{length} tokens", tokenizer))
        rows += [("text", key, x.value, f"from {x.origin}") for key, x in text_model.facts.items()]
    text = f"{title}: serves, from {source.location}\n{describe_precision(compiled)}{table(rows)}"
    return report, text + _describe_ignored(ignored, "    ")


def _failure(report: Report, title: str, error: TrtserveError) -> tuple[Report, str]:
    status = _STATUSES.get(type(error), "failed")
    text = f"{title}: {status}\n{indent(str(error), '    ')}"
    return report | {"status": status, "error": str(error)}, text


def _describe_ignored(fields: list[str], lead: str) -> str:
    return f"\n{lead}without effect here: {', '.join(fields)}" * bool(fields)


def _precision(model: CompiledModel) -> Report:
    if model.check is None or model.check.deviation is None:
        return {"name": model.precision}
    error = model.check.deviation.error
    return {"name": model.precision, "error": error, "checked_on": model.check.inputs}


def _tensor(spec: TensorSpec) -> Report:
    return {
        "name": spec.name,
        "datatype": spec.datatype,
        "shape": spec.wire_shape,
        "axes": [axis.name for axis in spec.axes or ()],
        "optional": spec.optional,
    }


def _tensor_row(role: str, spec: TensorSpec) -> tuple[str, str, str, str]:
    sizes = [
        str(axis.name or -1) if axis.size is None else str(axis.size) for axis in spec.axes or ()
    ]
    shape = "any shape" if spec.axes is None else f"[{', '.join(sizes)}]"
    return role, spec.name, spec.datatype, shape + (", optional" if spec.optional else "")
