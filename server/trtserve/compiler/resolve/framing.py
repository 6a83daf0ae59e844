"""Settles how pictures are scaled and cut, from the config, the model's files and the input."""

import math

from trtserve.config.images import ImageConfig
from trtserve.errors import ConfigError
from trtserve.spec.views import Framing

Size = tuple[int, int]  # height, width

_BARS = (114, 114, 114)  # Ultralytics'


def fault(key: str | None, text: str) -> ConfigError:
    """Returns the error for a key of one input's `images` entry, or for the whole entry."""
    return ConfigError.at(((key,) if key else (), text))


def framing_of(image: ImageConfig, sides: Size, has: str) -> Framing:
    """Returns the framing for an input with these sides, of which an open one is -1.

    `has` describes the input, for messages.
    """
    own = image.own.framing if image.own and "resize" not in image.own.refusals else None
    resize = image.resize or (own.name if own else "stretch")
    if image.crop_share not in (None, 1) and resize != "crop":
        raise fault("crop_share", f"only `resize: crop` has one, and this is `{resize}`")
    if image.size and not _admits(sides, image.size):
        height, width = image.size
        raise fault("size", f"got the height {height} and the width {width}, and {has}")

    if own and own.name == resize and not (resize == "crop" and image.crop_share):
        framing = _of_files(image, sides, has)
    else:
        size = sides if min(sides) > 0 else image.size or (own.size if own else None)
        if size is None or not _admits(sides, size):
            raise fault("size", f"is needed, as [height, width]: {has}")
        framing = _of_config(resize, size, image.crop_share or 1)
    return framing._replace(fill=image.fill) if image.fill else framing


def _admits(sides: Size, size: Size) -> bool:
    return all(side in (wanted, -1) for side, wanted in zip(sides, size, strict=True))


def _of_config(resize: str, size: Size, crop_share: float) -> Framing:
    if resize == "letterbox":
        return Framing("fit", size, size, fill=_BARS)
    if resize == "crop":
        height, width = (math.floor(side / crop_share) for side in size)
        return Framing("cover", (height, width), size)
    return Framing("stretch", size, size)


def _of_files(image: ImageConfig, sides: Size, has: str) -> Framing:
    """Returns the files' own framing, scaled to another size if the config asks for one."""
    assert image.own is not None
    own, origin = image.own.framing, image.own.origin
    size = image.size or (sides if image.resize and min(sides) > 0 else own.size)
    if own.size is None:
        # A fixed input can take pictures that aren't resized: those that have its size.
        if size or (max(sides) > 0 and own.rule != "none"):
            raise fault(
                "resize",
                f"is needed: {origin} gives each picture a size of its own, and "
                + (f"`size` is {list(size)}" if size else has),
            )
        return own
    assert size is not None
    if not _admits(sides, size):
        raise fault("size", f"is needed: {origin} makes pictures of {list(size)}, and {has}")
    if size == own.size:
        return own
    if own.rule == "bounded":
        raise fault("resize", f"is needed: {origin} sets bounds that are for {list(own.size)}")
    height, width = (x * new // old for x, new, old in zip(own.to, size, own.size, strict=True))
    return own._replace(to=(max(height, 1), max(width, 1)), size=size)
