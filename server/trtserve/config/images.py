"""`images:` in a model's config."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator

from trtserve.config.fields import AnyCase, Count, Natural, Settings
from trtserve.config.options import Factor, Number

_MAX_SIDE = 1 << 15
_SPELLINGS = {"center_crop": "crop", "centre_crop": "crop", "gray": "grey"}


def _word(value: object) -> object:
    word = str(value).strip().lower().replace("-", "_")
    return _SPELLINGS.get(word, word)


def _as_list(value: object) -> object:
    return value if isinstance(value, list | tuple) else [value]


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


Side = Annotated[Count, Field(le=_MAX_SIDE)]
Size = Annotated[tuple[Side, Side], BeforeValidator(_size)]
Colour = Annotated[tuple[Natural, Natural, Natural], BeforeValidator(_colour)]


class ImageConfig(Settings):
    size: Size | None = Field(
        default=None,
        description="`[height, width]`, or one number for both. By default, the input's own.",
    )
    resize: Annotated[Literal["stretch", "crop", "letterbox"], BeforeValidator(_word)] = Field(
        default="stretch",
        description="`crop` keeps the centre, and `letterbox` adds bars. Both keep proportions.",
    )
    crop_share: Number = Field(
        default=1, description="For `crop`: how much of the shorter side is kept; timm's crop_pct."
    )
    fill: Colour = Field(default=(114, 114, 114), description="For `letterbox`: the bars' colour.")
    interpolation: Annotated[Literal["bilinear", "bicubic", "nearest"], AnyCase] = Field(
        default="bilinear", description="Pillow's filter of that name."
    )
    channels: Annotated[Literal["rgb", "bgr", "grey"], BeforeValidator(_word)] | None = Field(
        default=None, description="By default `rgb`, or `grey` for an input with one channel."
    )
    layout: Annotated[Literal["nchw", "nhwc"], AnyCase] | None = Field(
        default=None, description="The order of the input's axes. By default, what its shape shows."
    )
    scale: Factor | None = Field(
        default=None,
        description="The input gets `(value * scale - mean) / std`. By default 1/255, or 1 for "
        "UINT8.",
    )
    mean: Annotated[tuple[Number, ...], BeforeValidator(_as_list), Field(min_length=1)] = Field(
        default=(0,), description="One number, or one for each channel in the input's order."
    )
    std: Annotated[tuple[Factor, ...], BeforeValidator(_as_list), Field(min_length=1)] = Field(
        default=(1,), description="One number, or one for each channel in the input's order."
    )
    background: Colour = Field(
        default=(255, 255, 255), description="The colour behind transparent pixels."
    )
    max_pixels: Count = Field(
        default=50_000_000, description="A picture with more is refused, from its header."
    )

    @field_validator("crop_share")
    @classmethod
    def _of_a_crop(cls, share: float, info: ValidationInfo) -> float:
        if not 0.01 <= share <= 1:
            raise ValueError(f"got {share:g}, expected 0.01 to 1, such as 0.875")
        if share != 1 and (resize := info.data.get("resize", "crop")) != "crop":
            raise ValueError(f"only `resize: crop` has one, and this is `{resize}`")
        return share
