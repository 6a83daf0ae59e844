"""Lays a classifier's config over the labels and the activation that its own files give."""

from dataclasses import replace
from typing import NamedTuple

from trtserve.compiler.export.cached import Export
from trtserve.repository.discovery.model_files import (
    Fact,
    JsonObject,
    find_nearest,
    model_folders,
    needing_the_hub,
)
from trtserve.repository.discovery.sources import ModelSource
from trtserve.repository.text.files import find_text_files
from trtserve.repository.text.settings import CONFIG
from trtserve.spec.classes import Activation

_MAX_LABEL_CHARACTERS = 1 << 12
_BY_PROBLEM: dict[str, Activation] = {
    "regression": "none",
    "multi_label_classification": "sigmoid",
}
# A cross-encoder with Identity gives logits, as `use_activation: false` does.
_BY_TORCH_CLASS: dict[str, Activation | None] = {
    "Identity": None,
    "Sigmoid": "sigmoid",
    "Softmax": "softmax",
}


class ClassFacts(NamedTuple):
    """Each is None where nothing gives it."""

    labels: Fact[tuple[str, ...]] | None  # empty if the config gives them
    activation: Fact[Activation] | None


def with_classes(source: ModelSource, export: Export | None) -> ModelSource:
    """Returns the source with a classifier's own labels and activation written into its config."""
    if (config := source.config).classifier is None:
        return source
    (keys, section), (labels, activation) = config.classifier, settle_classes(source, export)
    own = {
        "labels": section.labels or (labels and labels.value) or None,
        "activation": activation and activation.value,
    }
    section = section.model_copy(update=own)
    settled = section if keys == ("text",) else {**config.images, str(keys[1]): section}
    return replace(source, config=config.model_copy(update={str(keys[0]): settled}))


def settle_classes(source: ModelSource, export: Export | None) -> ClassFacts:
    config = source.config
    assert config.classifier is not None
    (keys, section), model, activation = config.classifier, JsonObject(), None
    if keys == ("text",):
        files, _ = find_text_files(source)
        model = files.model
        if not section.activation and (named := files.activation()):
            if named.value not in _BY_TORCH_CLASS:
                raise JsonObject(named.origin).fault(named.value, "this activation isn't supported")
            if kind := _BY_TORCH_CLASS[named.value]:
                activation = Fact(kind, named.origin)
    elif config.images[str(keys[1])].use_model_files:
        with needing_the_hub(f"images.{keys[1]}.use_model_files"):
            model = JsonObject.read(find_nearest(model_folders(source), "config.json"))
    if section.activation:
        activation = Fact(section.activation, CONFIG)
    elif not activation and (kind := _BY_PROBLEM.get(model.get("problem_type", str) or "")):
        activation = Fact(kind, f"{model.origin}: problem_type")
    if section.labels or any(each.labels for each in config.outputs.values()):
        return ClassFacts(Fact((), CONFIG), activation)
    if (labels := read_labels(model)) is None and export and export.report.labels:
        labels = Fact(export.report.labels, "timm's list of ImageNet's classes")
    return ClassFacts(labels, activation)


def read_labels(model: JsonObject) -> Fact[tuple[str, ...]] | None:
    """Returns the labels in a config.json, as transformers or timm writes them."""
    if model.raw("id2label"):
        key, by_id = "id2label", model.section("id2label")
        names = [by_id.raw(str(index)) for index in range(len(by_id.members or ()))]
    elif key := next(filter(model.raw, ("label_names", "labels")), ""):
        names = model.require(key, list)
    else:
        return None
    labels = tuple(str(each) if type(each) is int else each for each in names)
    if not all(map(_is_label, labels)):
        raise model.unexpected(key, "a name for each class, counted from 0")
    return Fact(labels, f"{model.origin}: {key}")


def _is_label(name: object) -> bool:
    is_text = isinstance(name, str) and len(name) <= _MAX_LABEL_CHARACTERS
    return is_text and not any("\ud800" <= each <= "\udfff" for each in str(name))
