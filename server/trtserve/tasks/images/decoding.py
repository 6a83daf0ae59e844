"""Turns one picture's file into one row of a tensor.

A picture is held once. It is turned upright, converted and narrowed a strip at a time, which gives
the pixels of one whole resize wherever Pillow's is a pass across and then a pass down.
"""

from typing import NamedTuple

import numpy as np
from PIL import Image

from trtserve.spec.tensors import Array
from trtserve.spec.views import ImageInput
from trtserve.tasks.images.memory import DecodingMemory
from trtserve.tasks.images.placement import Placement, place
from trtserve.tasks.images.reading import STRIP_PIXELS, Source, strips
from trtserve.tasks.images.structure import essentials

# A side that shrinks over twice this much is first averaged in blocks, which bounds the filter's
# tables and the picture between its two passes.
_REDUCING_GAP = 64
_MAX_CROP_FACTOR = 8  # in area
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_FROM_THE_END = {3, 4, 7, 8}  # orientations whose top is the stored picture's bottom or right
_BANDS = {"rgb": "RGB", "bgr": "BGR", "grey": "L"}
_LUMA = (0.299, 0.587, 0.114)  # Pillow's
_DEEP_LEVEL = 257  # 65535 / 255
_FILE_COPIES = 3  # as base64 gives it, as Pillow is given it, and as the decoder reads it
_STRIP_COPIES = 4


class _Resize(NamedTuple):
    """One call of Pillow's `resize`, and the part of its result that lies in the tensor."""

    size: tuple[int, int]
    box: tuple[float, float, float, float]
    kept: tuple[int, int, int, int]


def upright_size(element: bytes, max_pixels: int) -> tuple[int, int]:
    """Returns a picture's width and height, without decoding it."""
    return Source(essentials(element, max_pixels)).upright_size


def decode_into(
    row: Array, element: bytes, target: ImageInput, memory: DecodingMemory
) -> Placement:
    """Decodes a picture into `row`, which is contiguous and has the target's `row_shape`.

    Any thread may call it.
    """
    source = Source(essentials(element, target.max_pixels))
    placed = place(*source.upright_size, target)
    resize = _plan_resize(placed, target)
    size_bytes = _needed_bytes(source, resize)
    memory.require(size_bytes, *source.upright_size)
    with memory.holding(size_bytes):
        _write(row, _visible_part(source, resize, target), placed, target)
    return placed


def _plan_resize(placed: Placement, target: ImageInput) -> _Resize:
    """Scales whole and then crops, as in training, unless that would make a thin picture huge."""
    scaled = placed.scaled_width, placed.scaled_height
    width, height = min(scaled[0], target.width), min(scaled[1], target.height)
    left, top = max(-placed.left, 0), max(-placed.top, 0)
    if scaled[0] * scaled[1] <= _MAX_CROP_FACTOR * width * height:
        whole = 0, 0, placed.width, placed.height
        return _Resize(scaled, whole, (left, top, left + width, top + height))
    box = (
        left * placed.width / placed.scaled_width,
        top * placed.height / placed.scaled_height,
        (left + width) * placed.width / placed.scaled_width,
        (top + height) * placed.height / placed.scaled_height,
    )
    return _Resize((width, height), box, (0, 0, width, height))


def _strip_width(source: Source, resize: _Resize) -> int:
    """Returns what strips are narrowed to. They stay whole where Pillow's first pass is down.

    Each pass rounds to whole levels, so their order shows in the pixels.
    """
    (width, height), (across, down) = source.upright_size, resize.size
    return width if height - down > 2 * (width - across) else min(width, across)


def _needed_bytes(source: Source, resize: _Resize) -> int:
    """Estimates the most that decoding and resizing hold at once."""
    (width, height), (across, down) = source.upright_size, resize.size
    # Between the two passes; the scaled picture, its crop and their bytes; and one strip.
    between = (strip_width := _strip_width(source, resize)) * height
    if strip_width > across:
        between += width * down
    if across > width:
        between += across * min(int(resize.box[3] - resize.box[1]), 2 * _REDUCING_GAP * down)
    strip = min(width * height, max(STRIP_PIXELS, width))
    work_pixels = between + 3 * across * down + _STRIP_COPIES * strip
    return int(
        width * height * source.file.pixel_bytes
        + 8 * max(width, height)  # Pillow's pointer to each line
        + work_pixels * (12 if source.is_deep else 4)
        + _FILE_COPIES * sum(map(len, source.file.parts))
    )


def _visible_part(source: Source, resize: _Resize, target: ImageInput) -> list[Image.Image]:
    """Returns one 8-bit picture, or for 16 bits, a picture of floats for each channel."""
    resampling = Image.Resampling[target.interpolation.upper()]
    mode = "L" if target.channels == "grey" else "RGB"
    planes, box = source.load(), resize.box
    is_ready = planes[0].mode == mode and not planes[0].has_transparency_data
    if source.is_deep or source.orientation != 1 or not is_ready:
        (width, height), stored = source.upright_size, planes
        across, planes = _strip_width(source, resize), []
        for top, bottom in strips(width, height):
            parts = [_upright_strip(each, source.orientation, top, bottom) for each in stored]
            parts = _deep(parts, target) if source.is_deep else [_opaque(parts[0], mode, target)]
            planes = planes or [Image.new(each.mode, (across, height)) for each in parts]
            for plane, part in zip(planes, parts, strict=True):
                if across < width:
                    within = box[0], 0, box[2], part.height
                    part = part.resize((across, part.height), resampling, within, _REDUCING_GAP)
                plane.paste(part, (0, top))
        if across < width:
            box = 0, box[1], across, box[3]
    if resize.size != planes[0].size or box != (0, 0, *resize.size):
        planes = [each.resize(resize.size, resampling, box, _REDUCING_GAP) for each in planes]
    if resize.kept != (0, 0, *resize.size):
        planes = [each.crop(resize.kept) for each in planes]
    return planes


def _upright_strip(stored: Image.Image, orientation: int, top: int, bottom: int) -> Image.Image:
    is_sideways = orientation > 4
    if orientation in _FROM_THE_END:
        end = stored.width if is_sideways else stored.height
        top, bottom = end - bottom, end - top
    box = (top, 0, bottom, stored.height) if is_sideways else (0, top, stored.width, bottom)
    strip = stored.crop(box)
    return strip if orientation == 1 else strip.transpose(_UPRIGHT[orientation])


def _opaque(strip: Image.Image, mode: str, target: ImageInput) -> Image.Image:
    if strip.has_transparency_data:
        clear = strip if strip.mode == "RGBA" else strip.convert("RGBA")
        strip = Image.new("RGB", strip.size, target.background)
        strip.paste(clear, mask=clear)
    return strip if strip.mode == mode else strip.convert(mode)


def _deep(parts: list[Image.Image], target: ImageInput) -> list[Image.Image]:
    """Makes 16-bit values into levels of 0 to 255 with fractions, laid over the background."""
    values = np.atleast_3d(np.asarray(parts[0]))
    if len(parts) == 2:
        values = values.astype(np.uint16) << 8 | np.asarray(parts[1])
    elif parts[0].mode == "RGBA":
        values = values.view(">u2")
    alpha = None
    if values.shape[2] % 2 == 0:
        values, alpha = values[:, :, :-1], values[:, :, -1:] / np.float32(0xFFFF)
    elif (clear := parts[0].info.get("transparency")) is not None:
        alpha = (values != clear).any(axis=2, keepdims=True).astype(np.float32)
    levels = values / np.float32(_DEEP_LEVEL)
    if alpha is not None:
        levels = levels * alpha + np.array(target.background, np.float32) * (1 - alpha)
    if target.channels == "grey" and levels.shape[2] == 3:
        levels = levels @ np.array(_LUMA, np.float32)[:, None]
    return [Image.fromarray(levels[:, :, band]) for band in range(levels.shape[2])]


def _write(row: Array, part: list[Image.Image], placed: Placement, target: ImageInput) -> None:
    bands, (width, height) = _BANDS[target.channels], part[0].size
    if target.layout == "nhwc":
        planes = row.reshape(target.height, target.width, -1).transpose(2, 0, 1)
    else:
        planes = row.reshape(-1, target.height, target.width)
    left, top = max(placed.left, 0), max(placed.top, 0)
    right, bottom = left + width, top + height
    if (width, height) != (target.width, target.height):
        fill = _fill(target).astype(row.dtype)[:, None, None]
        planes[:, :top] = planes[:, bottom:] = planes[:, :, :left] = planes[:, :, right:] = fill
    inside = planes[:, top:bottom, left:right]
    if part[0].mode == "F":
        _write_deep(inside, part, target)
        return
    if target.datatype == "UINT8" and target.layout == "nhwc":
        inside.transpose(1, 2, 0)[:] = _levels(part[0], bands)
        return
    for plane, band, gain, bias in zip(inside, bands, target.gains, target.biases, strict=True):
        levels = _levels(part[0], band)[:, :, 0]
        if target.datatype == "UINT8":
            plane[:] = levels
        elif target.datatype == "FP32":
            np.multiply(levels, np.float32(gain), out=plane)
            if bias:
                plane += np.float32(bias)
        else:  # a table rounds once, and is quicker than arithmetic in 16 bits
            plane[:] = (np.arange(256) * gain + bias).astype(row.dtype).take(levels)


def _write_deep(inside: Array, part: list[Image.Image], target: ImageInput) -> None:
    """Writes levels with fractions. A grey picture has one plane for all channels."""
    part = part[::-1] if target.channels == "bgr" else part
    for index, plane in enumerate(inside):
        levels = np.asarray(part[index % len(part)]).clip(0, 255)  # a filter may overshoot
        if target.datatype == "UINT8":
            plane[:] = np.rint(levels * _DEEP_LEVEL) // 256
        else:
            plane[:] = levels * target.gains[index] + target.biases[index]


def _fill(target: ImageInput) -> Array:
    """Returns each channel's value outside the picture."""
    if target.framing.fill is None:
        return np.zeros(len(target.gains))
    bands = _BANDS[target.channels]
    colour = Image.new("RGB", (1, 1), target.framing.fill).convert("L" if bands == "L" else "RGB")
    values: Array = _levels(colour, bands)[0, 0] * np.array(target.gains) + target.biases
    return values


def _levels(picture: Image.Image, bands: str) -> Array:
    content = picture.tobytes("raw", bands)
    return np.frombuffer(content, np.uint8).reshape(picture.height, picture.width, -1)
