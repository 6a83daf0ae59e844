"""`images:` in a model's config, and the preprocessing that a model's own files give."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, PrivateAttr, field_validator

from trtserve.config.classes import ClassifierConfig
from trtserve.config.fields import AnyCase, Count, Natural
from trtserve.config.options import Factor, Number, NumberOrMany
from trtserve.spec.views import Framing

MAX_SIDE = 1 << 15
_SPELLINGS = {"center_crop": "crop", "centre_crop": "crop", "gray": "grey"}


def _word(value: object) -> object:
    word = str(value).strip().lower().replace("-", "_")
    return _SPELLINGS.get(word, word)


def _size(value: object) -> object:
    sides = list(value) if isinstance(value, list | tuple) else [value] * 2
    if len(sides) != 2 or not all(str(side).strip().isdecimal() for side in sides):
        raise ValueError(f"got {value!r}, expected [height, width], or one number for both")
    return sides


def _colour(value: object) -> object:
    levels = [str(x).strip() for x in (value if isinstance(value, list | tuple) else [value] * 3)]
    if len(levels) != 3 or not all(x.isdecimal() and int(x) < 256 for x in levels):
        raise ValueError(f"got {value!r}, expected 0 to 255, or [red, green, blue] of those")
    return levels


Side = Annotated[Count, Field(le=MAX_SIDE)]
Size = Annotated[tuple[Side, Side], BeforeValidator(_size)]
Colour = Annotated[tuple[Natural, Natural, Natural], BeforeValidator(_colour)]


Interpolation = Literal["nearest", "lanczos", "bilinear", "bicubic", "box", "hamming"]


@dataclass(frozen=True)
class Preprocessing:
    """What a model's own files say to do with a picture, in the terms of `ImageConfig`."""

    origin: str  # the file
    kind: str  # `timm`, or the processor's class in transformers
    framing: Framing = field(default=Framing("none"))
    interpolation: str = "bilinear"
    channels: str | None = None  # None: RGB, or grey for an input with one channel
    scale: float = 1 / 255
    mean: tuple[float, ...] = (0,)
    std: tuple[float, ...] = (1,)
    # By `kind` and by a config's key: the file and keys that gave it, or whose default it is.
    origins: Mapping[str, str] = field(default_factory=dict)
    # By a config's key: why the files can't be followed in that. The value above is then void.
    refusals: Mapping[str, str] = field(default_factory=dict)


class ImageConfig(ClassifierConfig):
    """How pictures become one input.

    A key that is left out is None, since the model's own files come before any default.
    """

    task: Annotated[Literal["classify"], AnyCase] | None = Field(
        default=None, description="Serves `/v1/classify`, if this is the model's one input."
    )
    size: Size | None = Field(
        default=None,
        description="`[height, width]`, or one number for both. By default, what the model's "
        "files say, or the input's own.",
    )
    resize: Annotated[Literal["stretch", "crop", "letterbox"], BeforeValidator(_word)] | None = (
        Field(
            default=None,
            description="`crop` keeps the centre, and `letterbox` adds bars. Both keep "
            "proportions. By default the files', or `stretch`.",
        )
    )
    crop_share: Number | None = Field(
        default=None,
        description="For `crop`: how much of the shorter side is kept; timm's crop_pct. By default "
        "the files', or 1.",
    )
    fill: Colour | None = Field(
        default=None, description="The colour of bars and padding. By default the files', or 114."
    )
    interpolation: Annotated[Interpolation, AnyCase] | None = Field(
        default=None,
        description="Pillow's filter of that name. By default the files', or `bilinear`.",
    )
    channels: Annotated[Literal["rgb", "bgr", "grey"], BeforeValidator(_word)] | None = Field(
        default=None,
        description="By default the files', or `rgb`, or `grey` for an input with one channel.",
    )
    layout: Annotated[Literal["nchw", "nhwc"], AnyCase] | None = Field(
        default=None, description="The order of the input's axes. By default, what its shape shows."
    )
    scale: Factor | None = Field(
        default=None,
        description="The input gets `(value * scale - mean) / std`. By default the files', or "
        "1/255; 1 for UINT8.",
    )
    mean: Annotated[tuple[Number, ...], NumberOrMany, Field(min_length=1)] | None = Field(
        default=None,
        description="One number, or one for each channel in the input's order. By default the "
        "files', or 0.",
    )
    std: Annotated[tuple[Factor, ...], NumberOrMany, Field(min_length=1)] | None = Field(
        default=None,
        description="One number, or one for each channel in the input's order. By default the "
        "files', or 1.",
    )
    background: Colour = Field(
        default=(255, 255, 255), description="The colour behind transparent pixels."
    )
    max_pixels: Count = Field(
        default=50_000_000, description="A picture with more is refused, from its header."
    )
    use_model_files: bool = Field(
        default=True,
        description="`false` leaves the model's preprocessor_config.json and the like unread.",
    )

    _own: Preprocessing | None = PrivateAttr(default=None)

    @property
    def own(self) -> Preprocessing | None:
        """What the model's files say, once they have been read."""
        return self._own

    def over(self, own: Preprocessing) -> Self:
        """Returns a copy whose missing keys come from the model's files."""
        copy = self.model_copy()
        copy._own = own
        return copy

    @field_validator("crop_share")
    @classmethod
    def _is_a_share(cls, share: float) -> float:
        if not 0.01 <= share <= 1:
            raise ValueError(f"got {share:g}, expected 0.01 to 1, such as 0.875")
        return share
