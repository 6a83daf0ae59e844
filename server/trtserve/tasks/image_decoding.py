"""One JPEG or PNG file to one row of a tensor. The only module that imports Pillow."""

import io
import struct
import warnings
from contextlib import suppress

import numpy as np
from PIL import ExifTags, Image, JpegImagePlugin, PngImagePlugin

from trtserve.tasks.image_placement import Placement, place
from trtserve.tasks.image_structure import Essentials, damaged, essentials
from trtserve.tensors import Array
from trtserve.views import ImageInput

# Of a caller's broken metadata. Python would print and remember each new text.
warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.")

# A side that shrinks over twice this much is first averaged in blocks, which bounds the filter's
# tables and the picture between its two passes.
_REDUCING_GAP = 16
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
_BANDS = {"rgb": "RGB", "bgr": "BGR", "grey": "L"}


def decode_into(row: Array, element: bytes, target: ImageInput) -> Placement:
    """On any thread. `row` is contiguous, and has the target's `row_shape`."""
    picture = _read(essentials(element, target.max_pixels))
    turn = _turn(picture)
    # Each step replaces the last, so that a large picture's copies don't pile up.
    picture = _opaque(picture, target.background)
    if picture.mode != (mode := "L" if target.channels == "grey" else "RGB"):
        picture = picture.convert(mode)
    if turn is not None:
        picture = picture.transpose(turn)
    placement = place(*picture.size, target)
    _write(row, _visible_part(picture, placement, target), placement, target)
    return placement


def _read(file: Essentials) -> Image.Image:
    """Not by `Image.open`, which has a limit of its own. An MPO file begins with a whole JPEG."""
    reader = PngImagePlugin.PngImageFile if file.kind == "PNG" else JpegImagePlugin.JpegImageFile
    content = b"".join(file.parts)
    try:
        picture = reader(io.BytesIO(content))
        # Fed in pieces, libjpeg goes over a run of padding again for each one.
        picture.decodermaxblock = len(content)
        picture.load()
    except (OSError, SyntaxError, ValueError, EOFError, IndexError, struct.error) as error:
        raise damaged(file.kind, error) from None
    if file.clear is not None:
        picture.info["transparency"] = file.clear
    return picture


def _turn(picture: Image.Image) -> Image.Transpose | None:
    with suppress(Exception):  # broken EXIF fails in many ways, and the picture is still good
        return _UPRIGHT.get(picture.getexif().get(ExifTags.Base.Orientation, 1))
    return None


def _opaque(picture: Image.Image, background: tuple[int, int, int]) -> Image.Image:
    """With 8 bits a level."""
    if picture.mode == "I;16":  # which `convert` would clip
        levels, clear = np.asarray(picture), picture.info.get("transparency")
        picture = Image.fromarray((levels >> 8).astype(np.uint8))
        if clear is not None:
            picture.putalpha(Image.fromarray(levels != clear))
    if not picture.has_transparency_data:
        return picture
    if picture.mode != "RGBA":
        picture = picture.convert("RGBA")
    opaque = Image.new("RGB", picture.size, background)
    opaque.paste(picture, mask=picture)
    return opaque


def _visible_part(picture: Image.Image, placed: Placement, target: ImageInput) -> Image.Image:
    """Scaled whole and then cropped, as in training, unless that would make a thin picture huge."""
    scaled = placed.scaled_width, placed.scaled_height
    resampling = Image.Resampling[target.interpolation.upper()]
    size = min(placed.scaled_width, target.width), min(placed.scaled_height, target.height)
    left, top = max(-placed.left, 0), max(-placed.top, 0)
    if scaled[0] * scaled[1] <= _MAX_CROP_FACTOR * size[0] * size[1]:
        if scaled != picture.size:
            picture = picture.resize(scaled, resampling, reducing_gap=_REDUCING_GAP)
        if scaled != size:
            picture = picture.crop((left, top, left + size[0], top + size[1]))
        return picture
    box = (
        left * placed.width / placed.scaled_width,
        top * placed.height / placed.scaled_height,
        (left + size[0]) * placed.width / placed.scaled_width,
        (top + size[1]) * placed.height / placed.scaled_height,
    )
    return picture.resize(size, resampling, box, _REDUCING_GAP)


def _write(row: Array, part: Image.Image, placed: Placement, target: ImageInput) -> None:
    bands = _BANDS[target.channels]
    if target.layout == "nhwc":
        planes = row.reshape(target.height, target.width, -1).transpose(2, 0, 1)
    else:
        planes = row.reshape(-1, target.height, target.width)
    left, top = max(placed.left, 0), max(placed.top, 0)
    right, bottom = left + part.width, top + part.height
    gains, biases = np.array(target.gains), np.array(target.biases)
    if part.size != (target.width, target.height):
        colour = Image.new("RGB", (1, 1), target.fill).convert(part.mode).tobytes("raw", bands)
        fill = (np.frombuffer(colour, np.uint8) * gains + biases).astype(row.dtype)[:, None, None]
        planes[:, :top] = planes[:, bottom:] = planes[:, :, :left] = planes[:, :, right:] = fill
    inside = planes[:, top:bottom, left:right]
    if target.datatype == "UINT8" and target.layout == "nhwc":
        inside.transpose(1, 2, 0)[:] = _levels(part, bands)
        return
    for plane, band, gain, bias in zip(inside, bands, gains, biases, strict=True):
        levels = _levels(part, band)[:, :, 0]
        if target.datatype == "UINT8":
            plane[:] = levels
        elif target.datatype == "FP32":
            np.multiply(levels, np.float32(gain), out=plane)
            if bias:
                plane += np.float32(bias)
        else:  # a table rounds once, and is quicker than arithmetic in 16 bits
            plane[:] = (np.arange(256) * gain + bias).astype(row.dtype).take(levels)


def _levels(picture: Image.Image, bands: str) -> Array:
    content = picture.tobytes("raw", bands)
    return np.frombuffer(content, np.uint8).reshape(picture.height, picture.width, -1)
