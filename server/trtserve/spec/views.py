"""A model as its clients see it, which its config may make differ from the model's own."""

import operator
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from typing import Literal, NamedTuple, Self

from trtserve.errors import InvalidRequestError, TrtserveError
from trtserve.spec.classes import Classes
from trtserve.spec.sequences import SequenceTensors
from trtserve.spec.tensors import Array, Shape, TensorSpec


@dataclass(frozen=True)
class TensorView:
    spec: TensorSpec  # with the batch axis
    model_shape: Shape | None = None  # if it is reshaped. Its -1s pair up with the spec's.
    labels: tuple[str, ...] = ()
    is_listed: bool = True  # False: an optional input that no config names, often a weight
    has_varying_classes: bool = False  # so says its config, and no count of labels is wrong

    def labels_for(self, row_shape: Shape) -> tuple[str, ...]:
        """Returns its labels, or none if there isn't one for each class of such a row.

        With a line too many or too few, any of them may belong to its neighbour.
        """
        fits = self.has_varying_classes or len(self.labels) in _class_counts(row_shape)
        return self.labels if fits else ()

    def shape_for_model(self, shape: Shape) -> Shape:
        """Translates a shape that clients may send into the model's."""
        if self.model_shape is None:
            return shape
        return _paired(shape, tuple(self.spec.wire_shape), self.model_shape)

    def for_client(self, array: Array) -> Array:
        if (declared := self.model_shape) is None:
            return array
        pairs = zip(array.shape, declared, strict=False)
        if array.ndim != len(declared) or any(size not in (got, -1) for got, size in pairs):
            raise TrtserveError(
                f"output '{self.spec.name}' has the shape {list(array.shape)}, and its config "
                f"reshapes it from {list(declared)}"
            )
        return array.reshape(_paired(array.shape, declared, tuple(self.spec.wire_shape)))


class Framing(NamedTuple):
    """How a picture is scaled, and then cut or padded to its tensor. Sizes are (height, width).

    By its rule, the picture is scaled:
        none      not at all
        stretch   to `to`
        cover     in proportion, to cover `to`
        fit       in proportion, to lie within `to`; fit_down and fit_up round as they say
        bounded   in proportion, until its shorter side is `to[0]` or its longer one `to[1]`
        nearest   in proportion, until the side that has to change less matches `to`
    """

    rule: Literal["none", "stretch", "cover", "fit", "fit_down", "fit_up", "bounded", "nearest"]
    to: tuple[int, int] = (0, 0)
    size: tuple[int, int] | None = None  # of the tensor. None: that of the scaled picture.
    # An odd margin is shared as torchvision does, or with `centre_down`, as transformers does.
    anchor: Literal["centre", "centre_down", "corner"] = "centre"
    fill: tuple[int, int, int] | None = (0, 0, 0)  # None: zeros, after normalising
    multiple: int = 1  # of the scaled sides, for `bounded` and `nearest`
    pads: bool = False  # with no size, a request's pictures are padded to the largest

    @property
    def name(self) -> str:
        """The nearest `resize` of a config, or `proportional` if it has none."""
        if self.rule == "stretch" and self.size == self.to:
            return "stretch"
        if self.size is None or self.anchor == "corner":
            return "proportional"
        return "letterbox" if self.rule.startswith("fit") else "crop"


@dataclass(frozen=True)
class ImageInput:
    """How a picture's file becomes a row of an input: its `images` entry, fully resolved."""

    datatype: str
    row_shape: Shape
    has_rows: bool  # False: the input's shape is that of one row
    fixed_rows: int  # 0: any number
    height: int  # -1, here and in `row_shape`: it follows the pictures
    width: int
    channels: str
    layout: str
    framing: Framing
    interpolation: str
    background: tuple[int, int, int]
    gains: tuple[float, ...]  # by channel: a level becomes `level * gain + bias`
    biases: tuple[float, ...]
    max_pixels: int
    mask: TensorSpec | None = None  # the input that is told which pixels aren't padding

    @property
    def resize(self) -> str:
        return self.framing.name

    def sized(self, height: int, width: int) -> Self:
        """Returns a copy for the pictures of one request, where the input's size follows them."""
        sides = iter((height, width))
        row_shape = tuple(next(sides) if size == -1 else size for size in self.row_shape)
        return replace(self, row_shape=row_shape, height=height, width=width)


@dataclass(frozen=True)
class View:
    inputs: Mapping[str, TensorView]
    outputs: Mapping[str, TensorView]
    max_batch_size: int  # 0: not every tensor has a batch axis
    limits_rows: bool  # False: the config gives no size, and one request may have more
    changes_outputs: bool  # some are reshaped, or left out
    metadata: str | None = None  # Ultralytics', as a Python literal
    text_output: str | None = None  # which the routes under /v1 may ask for, even if it is left out
    images: Mapping[str, ImageInput] = field(default_factory=dict)
    classes: Classes | None = None
    sequence: SequenceTensors | None = None

    @cached_property
    def all_inputs(self) -> Mapping[str, TensorView]:
        """Its inputs, with those that the server adds to a sequence's chunks."""
        added = self.sequence.inputs if self.sequence else {}
        return {**self.inputs, **{name: TensorView(spec) for name, spec in added.items()}}

    @cached_property
    def listed_inputs(self) -> list[TensorView]:
        return [each for each in self.inputs.values() if each.is_listed]

    def outputs_for_client(
        self, outputs: Mapping[str, Array], wanted: Collection[str]
    ) -> dict[str, Array]:
        if (name := self.text_output) in wanted and name not in self.outputs:
            listed = ", ".join(f"'{each}'" for each in self.outputs)
            raise InvalidRequestError(f"unexpected inference output '{name}', expected {listed}")
        names = (name for name in wanted or self.outputs if name in outputs)
        return {name: self.outputs[name].for_client(outputs[name]) for name in names}


def _paired(shape: Shape, declared: Shape, target: Shape) -> Shape:
    sizes = (size for size, each in zip(shape, declared, strict=True) if each == -1)
    return tuple(next(sizes) if each == -1 else each for each in target)


def _class_counts(row_shape: Shape) -> list[int]:
    """Returns the sizes of a row's last axis, of its last two, and so on."""
    return list(accumulate(reversed(row_shape), operator.mul)) or [1]
