"""Opens a picture's file with Pillow, and makes sure that it holds all of its pixels.

Pillow takes a PNG or a JPEG whose data ends early, and makes up the rest.
"""

import io
import struct
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from PIL import ExifTags, Image, ImageFile, JpegImagePlugin, PngImagePlugin, WebPImagePlugin

from trtserve.tasks.images.structure import Essentials, damaged

# Of a caller's broken metadata. Python would print and remember each new text.
warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.")

STRIP_PIXELS = 1 << 18  # a large picture is never copied whole, only this much at a time

_READERS: dict[str, type[ImageFile.ImageFile]] = {
    "JPEG": JpegImagePlugin.JpegImageFile,
    "PNG": PngImagePlugin.PngImageFile,
    "WebP": WebPImagePlugin.WebPImageFile,
}
_MAX_EXIF_BYTES = (1 << 16) + 6  # what a JPEG's segment can hold, and Pillow's prefix
_JPEG_END = b"\xff\xd9"
_JPEG_BITS = bytes(range(254, 190, -1))  # any that aren't zeros or a marker
_MADE_UP_LEVELS = range(120, 137)  # libjpeg makes up mid grey
# Pillow has no mode for 16 bits of colour. These raw modes give the bytes that its own leave out.
_LOW_BYTES = {"RGB;16B": "RGB;16L", "RGBA;16B": "RGBA;16L"}
_PNG_SAMPLES = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}  # in a pixel, by colour type
# Of each pass of an interlaced PNG: its first column and row, and its steps across and down.
_PNG_PASSES = ("0088", "4088", "0448", "2044", "0224", "1022", "0112")
_INFLATED_BYTES = 1 << 16  # at once


class Source:
    """One file, whose size and orientation are known before its pixels are decoded."""

    def __init__(self, file: Essentials) -> None:
        self.file = file
        self._unread: ImageFile.ImageFile | None = self._open()
        self.orientation = _orientation(self._unread)
        width, height = self._unread.size
        self.upright_size = (height, width) if self.orientation > 4 else (width, height)
        self._raw_mode = str(self._unread.tile[0].args) if self._unread.tile else ""
        self.is_deep = file.kind == "PNG" and self._raw_mode.endswith(";16B")  # 16 bits a level

    def load(self) -> list[Image.Image]:
        """Decodes the picture, once. With 16 bits a level it is one of three things.

        Grey is I;16. Colour is two pictures, of the high bytes and the low ones. Grey with alpha
        is an RGBA picture whose bands are its four bytes.
        """
        if self.file.kind == "JPEG":
            return [self._whole_jpeg()]
        picture = self._decode(raw_mode="RGBA" if self._raw_mode == "LA;16B" else None)
        if self.file.kind == "PNG":
            self._require_all_lines(picture)
        if self.file.clear is not None:
            picture.info["transparency"] = self.file.clear
        if low := _LOW_BYTES.get(self._raw_mode):
            return [picture, self._decode(raw_mode=low)]
        return [picture]

    def _open(self, filler: bytes = b"") -> ImageFile.ImageFile:
        """Opens the file, but not with `Image.open`, which has a limit of its own.

        An MPO file begins with a JPEG.
        """
        kind = self.file.kind
        content = b"".join([*self.file.parts, filler, _JPEG_END if kind == "JPEG" else b""])
        with _refusing(kind):
            picture = _READERS[kind](io.BytesIO(content))
        if kind == "JPEG":  # fed in pieces, libjpeg goes over a run of padding again for each one
            picture.decodermaxblock = len(content)
        return picture

    def _decode(self, filler: bytes = b"", raw_mode: str | None = None) -> Image.Image:
        picture, self._unread = self._unread or self._open(filler), None
        if raw_mode:
            picture.tile = [tile._replace(args=raw_mode) for tile in picture.tile]
        with _refusing(self.file.kind):
            picture.load()
        return picture

    def _whole_jpeg(self) -> Image.Image:
        """Decodes a JPEG, and refuses one that is cut short.

        A doubtful one is decoded again with other bits after it, which a whole one never reads.
        """
        picture = self._decode()
        corner = picture.crop((picture.width - 1, picture.height - 1, *picture.size)).tobytes()
        is_grey = self.file.is_huffman and all(level in _MADE_UP_LEVELS for level in corner)
        if not (self.file.may_be_cut or is_grey):
            return picture
        checksum = _checksum(picture)
        del picture
        picture = self._decode(_jpeg_filler(self.file.parts[-1].tobytes()))
        if _checksum(picture) != checksum:
            raise damaged("JPEG", "it ends before its last pixel")
        return picture

    def _require_all_lines(self, picture: Image.Image) -> None:
        """Counts a PNG's data if its last line may be only the zeros that Pillow leaves."""
        width, height, depth, colour_type, is_interlaced = struct.unpack_from(
            ">IIBB2x?", self.file.parts[1], 8
        )
        if not is_interlaced and any(picture.crop((0, height - 1, width, height)).tobytes()):
            return
        wanted_bytes = 0
        for each in _PNG_PASSES if is_interlaced else ["0011"]:
            left, top, across, down = map(int, each)
            if bits := len(range(left, width, across)) * depth * _PNG_SAMPLES[colour_type]:
                wanted_bytes += len(range(top, height, down)) * (1 + (bits + 7) // 8)
        with _refusing("PNG"):
            got_bytes = _inflated_bytes(self.file.parts, wanted_bytes)
        if got_bytes < wanted_bytes:
            raise damaged(
                "PNG", f"it has too few lines: {got_bytes} bytes of pixels, expected {wanted_bytes}"
            )


def strips(width: int, height: int) -> Iterator[tuple[int, int]]:
    """Yields the top and bottom of each strip of a picture."""
    step = max(STRIP_PIXELS // width, 1)
    for top in range(0, height, step):
        yield top, min(top + step, height)


@contextmanager
def _refusing(kind: str) -> Iterator[None]:
    try:
        yield
    except (
        OSError,
        SyntaxError,
        ValueError,
        EOFError,
        IndexError,
        struct.error,
        zlib.error,
        Image.DecompressionBombError,
    ) as error:
        raise damaged(kind, error) from None


def _orientation(picture: Image.Image) -> int:
    """Returns EXIF's number for a picture's orientation, 1 to 8."""
    if len(picture.info.get("exif", b"")) > _MAX_EXIF_BYTES:
        return 1
    with suppress(Exception):  # broken EXIF fails in many ways, and the picture is still good
        # A PNG's own method would decode its pixels first.
        return range(9).index(Image.Image.getexif(picture)[ExifTags.Base.Orientation]) or 1
    return 1


def _jpeg_filler(scans: bytes) -> bytes:
    """Returns bits that a decoder which wants more will read, even if it waits for a restart."""
    start = scans.rfind(b"\xff\xda")
    restarts = [bytes([0xFF, 0xD0 + number]) for number in range(8)]
    count = sum(scans.count(marker, start) for marker in restarts)
    return _JPEG_BITS + restarts[count % 8] + _JPEG_BITS


def _checksum(picture: Image.Image) -> int:
    checksum = 0
    for top, bottom in strips(*picture.size):
        checksum = zlib.crc32(picture.crop((0, top, picture.width, bottom)).tobytes(), checksum)
    return checksum


def _inflated_bytes(chunks: list[memoryview], most_bytes: int) -> int:
    """Counts what a PNG's IDAT chunks unpack to, and stops at `most_bytes`."""
    stream, count = zlib.decompressobj(), 0
    for data in (chunk[8:-4] for chunk in chunks if bytes(chunk[4:8]) == b"IDAT"):
        for start in range(0, len(data), _INFLATED_BYTES):
            part = stream.decompress(data[start : start + _INFLATED_BYTES], _INFLATED_BYTES)
            while part and (count := count + len(part)) < most_bytes:
                part = stream.decompress(stream.unconsumed_tail, _INFLATED_BYTES)
            if count >= most_bytes or stream.eof:
                return count
    return count
