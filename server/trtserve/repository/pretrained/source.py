"""Completes a source that names a whole pretrained model: its task, its file and its config."""

import logging
import posixpath
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from trtserve.backends.hashed_files import stamps
from trtserve.backends.onnx.file import read_onnx_file
from trtserve.compiler.resolve.config import as_served
from trtserve.config.images import ImageConfig
from trtserve.config.model import ModelConfig
from trtserve.config.server import ServerConfig
from trtserve.config.text import TextConfig
from trtserve.errors import ConfigError, TrtserveError, UnsupportedModelError
from trtserve.repository.classes import with_classes
from trtserve.repository.discovery.folders import is_pretrained_folder
from trtserve.repository.discovery.hub import ROOT, HubFile
from trtserve.repository.discovery.model_files import Fact, JsonObject, Location
from trtserve.repository.discovery.sources import ModelSource, Pretrained
from trtserve.repository.images.processor import preprocessing_paths, with_preprocessing
from trtserve.repository.pretrained.conversions import base_of, original_of
from trtserve.repository.pretrained.exporting import fitted_to_graph
from trtserve.repository.pretrained.layout import CONFIG_NAME, Layout
from trtserve.repository.pretrained.task import read_task
from trtserve.repository.text import modules
from trtserve.repository.text.files import tokenizer_paths
from trtserve.repository.text.model import open_text
from trtserve.repository.text.settings import CONFIG, with_text_files
from trtserve.spec.classes import PretrainedTask

logger = logging.getLogger(__name__)

PICTURE_INPUT = "pixel_values"  # as transformers names it, and so our exports

# A config with any of these is written for the graph, as one beside a plain ONNX file is.
_KEYS_OF_A_GRAPH = {"source", "filename", "platform", "inputs", "outputs", "axes", "images"}
_KEYS_OF_A_GRAPH |= {"max_batch_size", "options", "text"}
# An embedding model gives other vectors without these, so they are never assumed to be absent.
_DECISIVE_NAMES = ("sentence_bert_config.json", "config_sentence_transformers.json")
_MAX_VERDICTS = 4096

# Whether a folder can have its task, by the state of its files, since every poll asks.
_verdicts: dict[str, bool] = {}


def complete(source: ModelSource) -> ModelSource:
    """Returns the source as its files describe it. Any but a pretrained model's stays as it is."""
    config, location = source.config, source.location
    if not config.is_engine:
        return source
    lacks_task = config.text is not None and config.text.task is None
    if isinstance(location, HubFile) and location.path == ROOT:
        return _completed(source, location)
    if isinstance(location, Path) and location.is_dir() and is_pretrained_folder(location):
        return _completed(source, location.absolute())
    if (folder := source.folder) and location == folder / "model.onnx":
        if lacks_task and is_pretrained_folder(folder):
            return _completed(source, folder.absolute(), graph="model.onnx")
        if not _KEYS_OF_A_GRAPH & config.model_fields_set and is_pretrained_folder(folder):
            return _if_it_fits(source, folder.absolute())
    if lacks_task:
        text = "needs a `task`: embed, rerank or classify. Only a pretrained model's files give one"
        with source.locating_faults():
            raise ConfigError.at((("text",), text))
    return source


def _completed(source: ModelSource, root: Location, graph: str | None = None) -> ModelSource:
    try:
        with source.locating_faults():
            return _work_out(source, Layout.of(root), graph)
    except TrtserveError as error:
        fault = error if isinstance(error, ConfigError) else ConfigError(str(error))
        fault.is_of_pretrained = True
        raise fault from None


def _if_it_fits(source: ModelSource, folder: Path) -> ModelSource:
    """Completes a folder whose model.onnx would serve tensors anyway, unless that could fail.

    It asks the hub nothing, and leaves the shapes that the graph takes as they are.
    """
    with suppress(TrtserveError, OSError):
        if base_of(layout := Layout.of(folder), ROOT):
            return source
        own = _work_out(source, layout, "model.onnx")
        assert own.pretrained is not None
        own = replace(
            own,
            config=own.config.model_copy(update={"profiles": source.config.profiles}),
            pretrained=replace(own.pretrained, keeps_shapes=True),
        )
        paths = [folder / "model.onnx", *tokenizer_paths(own), *preprocessing_paths(own)]
        key = repr((own.config, own.pretrained, stamps(paths)))
        if (fits := _verdicts.get(key)) is None:
            if len(_verdicts) >= _MAX_VERDICTS:
                _verdicts.clear()
            fits = _verdicts[key] = _would_load(own, paths[0])
        return own if fits else source
    return source


def _would_load(source: ModelSource, path: Path) -> bool:
    """Makes those checks of a load that its task adds."""
    if source.pretrained and source.pretrained.export_files:
        return False
    try:
        file = read_onnx_file(path)
        own = with_classes(fitted_to_graph(with_preprocessing(source), file), None)
        recipe = as_served(file, with_text_files(own), ServerConfig())
        open_text(source, recipe)
    except ConfigError as error:
        logger.info("model '%s' takes only tensors, since %s", source.name, error)
        return False
    return all(each.own for each in own.config.images.values())


def _work_out(source: ModelSource, layout: Layout, graph: str | None) -> ModelSource:
    config, folder = source.config, _transformer_folder(layout)
    if (model := layout.read(folder, CONFIG_NAME)).members is None:
        raise UnsupportedModelError(
            f"{layout.root}: has no {CONFIG_NAME} to say what kind of model it is. Name one of its "
            f"ONNX files, as in {layout.at(next(iter(layout.graphs(folder)), 'PATH'))}"
        )
    task, is_own_task = _task(config, layout, folder, model)
    weights = layout.weights(folder)
    # The repository's graph ends in the head for its own task, whose output isn't a text's tokens.
    if is_own_task or task.value != "embed" or not weights or (config.text and config.text.output):
        graph = graph or layout.full_precision_graph(folder)
    if not (graph or weights):
        raise layout.lack_of_weights(folder)
    files = [] if graph else weights
    if task.value != "classify pictures" and not (graph and config.text and config.text.tokenizer):
        files += _tokenizer_files(layout, folder, graph)
    if files:
        _require_no_code(layout, folder, model, has_graph=bool(graph))
    pretrained = Pretrained(
        layout.root,
        task.value,
        task.origin,
        folder,
        (CONFIG_NAME, *files) if files else (),
        exports_graph=not graph,
        original=_original(config, layout, folder) if task.value == "embed" else None,
    )
    location = layout.at(graph) if graph else layout.root
    return replace(
        source, location=location, config=_with_task(config, task.value), pretrained=pretrained
    )


def _transformer_folder(layout: Layout) -> str:
    if modules.MODULES_NAME not in layout.paths:
        return ROOT
    found = modules.find_modules([layout.root])
    assert found is not None
    own, root = found.transformer.folder, layout.root
    return own.path if isinstance(own, HubFile) else own.relative_to(str(root)).as_posix()


def _task(
    config: ModelConfig, layout: Layout, folder: str, model: JsonObject
) -> tuple[Fact[PretrainedTask], bool]:
    """Returns the task, and whether it is the one that the model's own files give."""
    given = config.text.task if config.text else None
    try:
        own = read_task(layout, model)
    except UnsupportedModelError:
        if given:
            return Fact(given, CONFIG), False
        # An embedding model's config.json may still name the class that it was trained from.
        with suppress(ConfigError):
            if original := _original(config, layout, folder):
                return Fact("embed", str(original.at(modules.MODULES_NAME))), True
        raise
    if given:
        return Fact(given, CONFIG), own.value == given
    if config.text and own.value == "classify pictures":
        raise ConfigError.at((("text",), "this model takes pictures. Leave it out"))
    return own, True


def _tokenizer_files(layout: Layout, folder: str, graph: str | None) -> list[str]:
    """Lists the files that transformers must make a tokenizer of, unless one serves as it is."""
    if graph and layout.has_tokenizer_json(ROOT, folder, posixpath.dirname(graph)):
        return []
    if files := layout.tokenizer_files(folder):
        return files
    raise UnsupportedModelError(f"{layout.root}: has no tokenizer.json, and no vocabulary")


def _require_no_code(layout: Layout, folder: str, model: JsonObject, *, has_graph: bool) -> None:
    """Refuses what transformers would need the repository's code for, or would load wrongly.

    Without that code it falls back on its own class of the same `model_type`, which may differ.
    """
    for file in (*[model] * (not has_graph), layout.read(folder, "tokenizer_config.json")):
        if file.raw("auto_map"):
            remedy = "Name a `text.tokenizer`" if has_graph else "Serve an ONNX export of it"
            raise UnsupportedModelError(
                f"{file.origin}: auto_map: it needs the repository's own code "
                f"(trust_remote_code), which is never run. {remedy}"
            )
    if has_graph:
        return
    if model.raw("quantization_config"):
        raise UnsupportedModelError(
            f"{model.origin}: quantization_config: quantised weights can't be exported. Name the "
            "model that it was made from, and set `precision`"
        )
    module = layout.read(folder, "sentence_bert_config.json")
    for key in ("model_args", "model_kwargs", "config_args", "config_kwargs"):
        if names := set(module.section(key).given_keys()) - {"dtype", "torch_dtype"}:
            raise module.section(key).fault(min(names), "can't be followed in an export")


def _original(config: ModelConfig, layout: Layout, folder: str) -> HubFile | None:
    """Returns the model that a conversion to ONNX was made from, if only that says how to pool."""
    has_modules = modules.MODULES_NAME in layout.paths
    if config.text and config.text.use_model_files is False:
        return None
    for name in _DECISIVE_NAMES if has_modules else [modules.MODULES_NAME]:
        if layout.snapshot and layout.snapshot.is_in_doubt(name):
            raise ConfigError(
                f"{layout.at(name)}: if the repository has that file, it decides the model's "
                "answers, and the hub's cache doesn't say. Load it once with the hub in reach"
            )
    if (base := base_of(layout, folder)) is None:
        return None
    return original_of(layout, base, is_told_pooling=bool(config.text and config.text.pooling))


def _with_task(config: ModelConfig, task: PretrainedTask) -> ModelConfig:
    """Adds what the model's own library would do, under the keys that the config gives."""
    added: dict[str, object] = {}
    if task == "classify pictures":
        (name, image), *_ = (config.images or {PICTURE_INPUT: ImageConfig()}).items()
        added["images"] = config.images | {name: image.model_copy(update={"task": "classify"})}
    else:
        text = config.text or TextConfig()
        # Not counted as written, so that profiles which end sooner aren't a fault.
        keys = {"truncate": True, **text.model_dump(include=text.model_fields_set), "task": task}
        added["text"] = TextConfig.model_construct(text.model_fields_set | {"task"}, **keys)
    if not (config.profiles or config.gpu_profiles or config.options.const_shape):
        added["profiles"] = ModelConfig.model_validate({"profiles": "auto"}).profiles
    return config.model_copy(update=added)
