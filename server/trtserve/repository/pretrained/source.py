"""Completes a source that names a whole pretrained model: its task, its file and its config."""

import posixpath
import re
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from trtserve.backends.hashed_files import Stamp, stamps
from trtserve.backends.onnx.file import read_onnx_file
from trtserve.config.images import ImageConfig
from trtserve.config.model import ModelConfig
from trtserve.config.text import TextConfig
from trtserve.errors import ConfigError, TrtserveError, UnsupportedModelError
from trtserve.repository.discovery.folders import is_pretrained_folder
from trtserve.repository.discovery.hub import ROOT, HubFile
from trtserve.repository.discovery.model_files import Fact, JsonObject, Location, read_file
from trtserve.repository.discovery.sources import ModelSource, Pretrained
from trtserve.repository.images.processor import with_preprocessing
from trtserve.repository.pretrained.layout import CONFIG_NAME, Layout
from trtserve.repository.pretrained.task import read_task
from trtserve.repository.text import modules
from trtserve.repository.text.inputs import INPUT_NAMES
from trtserve.repository.text.settings import CONFIG, settle_text
from trtserve.spec.classes import PretrainedTask
from trtserve.spec.tensors import Signature

PICTURE_INPUT = "pixel_values"  # as transformers names it, and so our exports

# A config with any of these is written for the graph, as one beside a plain ONNX file is.
_KEYS_OF_A_GRAPH = {"source", "filename", "platform", "inputs", "outputs", "axes", "images"}
_KEYS_OF_A_GRAPH |= {"max_batch_size", "options", "text"}
# An embedding model gives other vectors without these, so they are never assumed to be absent.
_DECISIVE_NAMES = ("sentence_bert_config.json", "config_sentence_transformers.json")
_MAX_CARD_BYTES = 4 << 20
_BASE_MODEL = re.compile(
    rb"""^base_model:\s+(?:- +)?["']?([\w.-]+)/([\w.-]+)["']?\s*$(?!\s*-)""", re.M
)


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
    """Completes a folder whose model.onnx would serve tensors anyway, unless that could fail."""
    with suppress(TrtserveError, OSError):
        own = _work_out(source, Layout.of(folder), "model.onnx")
        path = folder / "model.onnx"
        names = {spec.name for spec in _signature(path, stamps([path])[path]).required_inputs}
        assert own.pretrained is not None
        if own.config.text:
            settle_text(own)
            is_filled = {"input_ids", "attention_mask"} <= names <= set(INPUT_NAMES)
            return own if is_filled and not own.pretrained.export_files else source
        steps = with_preprocessing(own).config.images[PICTURE_INPUT].own
        return own if len(names) == 1 and steps and not steps.refusals else source
    return source


@lru_cache(256)
def _signature(path: Path, stamp: Stamp | None) -> Signature:
    """Reads a graph once for each state of its file, since every poll asks."""
    return read_onnx_file(path).signature


def _work_out(source: ModelSource, layout: Layout, graph: str | None) -> ModelSource:
    config, folder = source.config, _transformer_folder(layout)
    if (model := layout.read(folder, CONFIG_NAME)).members is None:
        raise UnsupportedModelError(
            f"{layout.root}: has no {CONFIG_NAME} to say what kind of model it is. Name one of its "
            f"ONNX files, as in {layout.at(next(iter(layout.graphs(folder)), 'PATH'))}"
        )
    task, is_own_task = _task(config, layout, model)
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
        _require_no_code(layout, folder, model)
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
    config: ModelConfig, layout: Layout, model: JsonObject
) -> tuple[Fact[PretrainedTask], bool]:
    """Returns the task, and whether it is the one that the model's own files give."""
    if not (config.text and config.text.task):
        task = read_task(layout, model)
        if config.text and task.value == "classify pictures":
            raise ConfigError.at((("text",), "this model takes pictures. Leave it out"))
        return task, True
    with suppress(UnsupportedModelError):
        return Fact(config.text.task, CONFIG), read_task(layout, model).value == config.text.task
    return Fact(config.text.task, CONFIG), False


def _tokenizer_files(layout: Layout, folder: str, graph: str | None) -> list[str]:
    """Lists the files that transformers must make a tokenizer of, unless one serves as it is."""
    if graph and layout.has_tokenizer_json(ROOT, folder, posixpath.dirname(graph)):
        return []
    if files := layout.tokenizer_files(folder):
        return files
    raise UnsupportedModelError(f"{layout.root}: has no tokenizer.json, and no vocabulary")


def _require_no_code(layout: Layout, folder: str, model: JsonObject) -> None:
    """Refuses what transformers would need the repository's code for, or would load wrongly.

    Without that code it falls back on its own class of the same `model_type`, which may differ.
    """
    for file in (model, layout.read(folder, "tokenizer_config.json")):
        if file.raw("auto_map"):
            raise UnsupportedModelError(
                f"{file.origin}: auto_map: it needs the repository's own code "
                "(trust_remote_code), which is never run. Serve an ONNX export of it"
            )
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
    is_told = has_modules or modules.USUAL_POOLING in layout.paths
    is_told = is_told or bool(config.text and config.text.pooling)
    if is_told or layout.weights(folder) or not layout.snapshot or "README.md" not in layout.paths:
        return None
    card = read_file(layout.at("README.md"), _MAX_CARD_BYTES).partition(b"\n---")[0]
    if (found := _BASE_MODEL.search(card)) is None:
        return None
    original = HubFile(found[1].decode(), found[2].decode(), None, ROOT)
    try:
        return original if modules.MODULES_NAME in Layout.of(original).paths else None
    except TrtserveError as error:
        lead = f"{layout.root} doesn't say how to pool. Set `text.pooling`, or mend its base_model"
        raise error.within(lead) from None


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
