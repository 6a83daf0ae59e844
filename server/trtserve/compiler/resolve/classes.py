"""Checks a classifier's labels and activation against its output, and adds them to its view."""

import math
from dataclasses import replace

from trtserve.backends.contract import ModelFile
from trtserve.compiler.resolve.io_mapping import read_labels
from trtserve.config.classes import ClassifierConfig
from trtserve.config.document import KeyPath
from trtserve.config.fields import suggest
from trtserve.config.model import ModelConfig
from trtserve.errors import ConfigError
from trtserve.spec.classes import Activation, Classes
from trtserve.spec.tensors import FLOAT_DATATYPES, TensorSpec
from trtserve.spec.views import View

LOGITS = "logits"  # as transformers names that output


def with_classes(view: View, file: ModelFile, config: ModelConfig) -> View:
    for keys, section in config.classifier_sections:
        for key in ("labels", "activation", *["output"] * (keys[0] == "images")):
            if getattr(section, key) and config.classifier != (keys, section):
                raise ConfigError.at(((*keys, key), "needs `task: classify`, on one section only"))
    if config.classifier is None:
        return view
    keys, section = config.classifier
    spec = _output(file, keys, section)
    labels = _labels(view, spec, keys, section)
    outputs = dict(view.outputs)
    if spec.name in outputs and not outputs[spec.name].labels:  # for Triton's extension
        outputs[spec.name] = replace(outputs[spec.name], labels=labels)
    classes = Classes(spec.name, labels, _activation(file, spec, keys, section))
    return replace(view, outputs=outputs, classes=classes, text_output=spec.name)


def _output(file: ModelFile, keys: KeyPath, section: ClassifierConfig) -> TensorSpec:
    outputs = {spec.name: spec for spec in file.signature.outputs}
    name = section.output or (LOGITS if LOGITS in outputs else next(iter(outputs)))
    if (spec := outputs.get(name)) is None:
        text = f"the model has no such output. {suggest(name, list(outputs))}"
        raise ConfigError.at(((*keys, "output"), text))
    if spec.datatype not in FLOAT_DATATYPES or spec.axes == () or set(spec.wire_shape[2:]) - {1}:
        text = (
            f"output '{name}' is {spec.datatype} {spec.wire_shape}, and `classify` needs one "
            "score a class. Export the model with its classifier, or name another `output`"
        )
        raise ConfigError.at((keys, text))
    return spec


def _labels(
    view: View, spec: TensorSpec, keys: KeyPath, section: ClassifierConfig
) -> tuple[str, ...]:
    labels = view.outputs[spec.name].labels if spec.name in view.outputs else ()
    try:
        if isinstance(section.labels, tuple):
            labels = section.labels
        elif section.labels:
            labels = read_labels(section.labels)
    except ConfigError as error:
        raise ConfigError.at(((*keys, "labels"), str(error))) from None
    count = -1 if spec.axes is None else math.prod(spec.wire_shape[1:])
    if (labels or section.labels) and count not in (len(labels), -1):
        text = (
            f"there are {len(labels)} labels, and '{spec.name}' has {count} classes. Give one for "
            "each class, in order"
        )
        raise ConfigError.at(((*keys, "labels"), text))
    return labels


def _activation(
    file: ModelFile, spec: TensorSpec, keys: KeyPath, section: ClassifierConfig
) -> Activation | None:
    """Makes sure that probabilities are never taken for logits, which would flatten them."""
    if spec.name in file.probability_outputs:
        return "none"
    if section.activation is None and file.is_prebuilt and spec.name != LOGITS:
        text = (
            f"is needed: a plan doesn't show whether '{spec.name}' has logits (softmax or "
            "sigmoid) or probabilities (none)"
        )
        raise ConfigError.at(((*keys, "activation"), text))
    return section.activation
