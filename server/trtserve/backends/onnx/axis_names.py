"""Names the inputs' axes for TensorRT's parser, which makes axes of one name equal.

A file's own are often wrong for that: "?" for any axis, or one name for height and width.
"""

from collections.abc import Iterator
from itertools import combinations

import onnx

from trtserve.backends.contract import Recipe
from trtserve.backends.onnx.file import axis_of, read_model
from trtserve.spec.tensors import Axis, Signature

_Place = tuple[str, int]  # an input, and the index of one of its axes


def with_served_axes(recipe: Recipe) -> onnx.ModelProto:
    """Reads the model, and names its axes as they are served. External weights stay on disk.

    Renaming them after the parser has run trips an assertion in the builder.
    """
    model, names = read_model(recipe.file), _served_names(recipe)
    graph, is_renamed = model.graph, False
    ranks = {spec.name: len(spec.axes or ()) for spec in recipe.signature.inputs}
    for value in (each for each in graph.input if each.name in ranks):
        shape = value.type.tensor_type.shape
        if not value.type.tensor_type.HasField("shape"):  # the config has given its rank
            shape.SetInParent()
            shape.dim.extend(onnx.TensorShapeProto.Dimension() for _ in range(ranks[value.name]))
        for index, dim in enumerate(shape.dim):
            if (own := axis_of(dim)).size is None:
                dim.Clear()
                if name := names.get((value.name, index)):
                    dim.dim_param = name
                is_renamed |= name != own.name
    for value in (*graph.output, *graph.value_info):
        for dim in value.type.tensor_type.shape.dim:
            if (own := axis_of(dim)) == Axis(None, None) or (is_renamed and own.size is None):
                dim.Clear()
    return model


def unties_axes(recipe: Recipe) -> bool:
    """Tells whether two axes that the file names alike are served as independent."""
    served = _served_names(recipe)
    if not recipe.config.axes and served == dict(_names(recipe.signature)):
        return False
    own = dict(_names(recipe.file.declared or recipe.signature))
    dynamic = set(_dynamic_places(recipe.signature))
    return any(
        own[a] == own[b] and (a not in served or served[a] != served.get(b))
        for a, b in combinations(own.keys() & dynamic, 2)
    )


def fixed_sizes(recipe: Recipe) -> dict[str, list[int | None]]:
    """Returns, by input, the size of each axis for which all the profiles allow only one."""
    sizes: dict[str, list[int | None]] = {}
    for spec in (each for each in recipe.signature.inputs if not each.is_shape):
        sizes[spec.name] = []
        for ranges in zip(*(each.ranges[spec.name] or () for each in recipe.profiles), strict=True):
            allowed = {size for bounds in ranges for size in bounds or (None,)}
            sizes[spec.name].append(allowed.pop() if len(allowed) == 1 else None)
    return sizes


def _served_names(recipe: Recipe) -> dict[_Place, str]:
    """Names each dynamic axis.

    Axes keep a shared name only while every profile gives them the same range.
    """
    names = {}
    seen: dict[str, list[object]] = {}  # by name: each distinct set of ranges that it has
    for (input_name, index), name in _names(recipe.signature):
        ranges = [axes and axes[index] for axes in (x.ranges[input_name] for x in recipe.profiles)]
        if ranges not in (known := seen.setdefault(name, [])):
            known.append(ranges)
        number = known.index(ranges)
        names[input_name, index] = f"{name} ({number + 1})" if number else name
    return names


def _names(signature: Signature) -> Iterator[tuple[_Place, str]]:
    for spec in signature.inputs:
        for index, axis in enumerate(spec.axes or ()):
            if axis.size is None and axis.name:
                yield (spec.name, index), axis.name


def _dynamic_places(signature: Signature) -> Iterator[_Place]:
    for spec in signature.inputs:
        yield from ((spec.name, i) for i, axis in enumerate(spec.axes or ()) if axis.size is None)
