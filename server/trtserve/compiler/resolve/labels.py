"""An output's labels for classification: reading them, and checking that each class has one."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import takewhile

from trtserve.backends.contract import Recipe
from trtserve.config.document import read_text
from trtserve.config.tensors import OutputConfig
from trtserve.errors import Fault
from trtserve.spec.tensors import TensorSpec
from trtserve.spec.views import TensorView

_MAX_BYTES = 64 << 20


def with_labels(view: TensorView, own: TensorSpec, tensor: OutputConfig) -> TensorView:
    """Returns the view with its file's labels. `own` is the output as the model has it."""
    assert tensor.labels is not None
    lines = re.split(r"\r\n|\r|\n", read_text(tensor.labels, max_bytes=_MAX_BYTES))
    while lines and not lines[-1].strip():  # or they would make up for lines that are missing
        lines.pop()
    is_open = own.axes is None or (bool(own.axes) and own.axes[-1].size is None)
    varies = is_open and -1 in (tensor.dims or ())
    return replace(view, labels=tuple(lines), has_varying_classes=varies)


def label_faults(recipe: Recipe) -> Iterator[Fault]:
    """Yields a fault for each labels file that can't have one line for each of its classes."""
    served = {spec.name: spec for spec in recipe.signature.outputs}
    for name, view in recipe.view.outputs.items():
        tensor = recipe.config.outputs.get(name)
        if not (tensor and tensor.labels) or view.has_varying_classes or view.spec.axes is None:
            continue
        shape = view.spec.wire_shape
        if view.model_shape is None and len(own := served[name].wire_shape) == len(shape):
            shape = list(map(max, shape, own))  # the model may fix what its config leaves open
        row = shape[1:] if recipe.view.max_batch_size else shape
        known = tuple(takewhile(lambda size: size > 0, reversed(row)))[::-1]
        count, classes = len(view.labels), math.prod(known)
        may_fit = len(known) < len(row) and count and count % classes == 0
        if not (view.labels_for(known) or may_fit):
            yield (
                ("outputs", name, "labels"),
                f"{tensor.labels} has {count} labels, and '{name}' has {classes} classes, so "
                "classifications come without labels. Give one line for each class, in order",
            )
