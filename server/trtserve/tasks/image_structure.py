"""Checks a JPEG's segments or a PNG's chunks, and keeps those that the picture needs.

Pillow would parse and unpack all metadata, at a cost that no count of pixels bounds. It takes a
PNG's text for its own settings, and doesn't verify the checksums of its pixels.
"""

import re
import struct
import zlib
from collections.abc import Iterator
from typing import NamedTuple

from trtserve.errors import InvalidRequestError
from trtserve.protocol.image_files import media_type, unwrapped

_MAX_SIDE = 1_000_000  # libpng's. Each line costs memory, however short it is.
_MAX_PARTS = 100_000  # chunks or segments
_MAX_SCANS = 100  # A usual progressive JPEG has ten. Each is a pass over the whole picture.
_MAX_HEADER_BYTES = 1 << 19  # of a JPEG's kept segments
_MAX_EXIF_BYTES = 1 << 16  # of a PNG: what a JPEG's segment can hold
_SEARCH_BYTES = 1 << 18  # at once, as a search holds the GIL

_MARKER = re.compile(rb"\xff[\xc0-\xc7\xc9-\xcf\xd9-\xfe]")  # the end, and those with a length
_END, _SCAN, _FIRST_METADATA = 0xD9, 0xDA, 0xE0
_FRAMES = {*range(0xC0, 0xD0), 0xDE} - {0xC4, 0xCC}
# JFIF and Adobe give the colour space; EXIF and XMP, the orientation.
_USED_METADATA = {(0xE0, b"JFIF"), (0xEE, b"Adob"), (0xE1, b"Exif"), (0xE1, b"http")}
_USED_CHUNKS = {b"IHDR", b"PLTE", b"tRNS", b"eXIf", b"IDAT", b"IEND"}
_GREY, _RGB, _PALETTE = 0, 2, 3  # a PNG's colour types


class Essentials(NamedTuple):
    kind: str  # JPEG or PNG
    parts: list[memoryview]  # which make a file
    clear: int | tuple[int, ...] | None = None  # the transparent colour, in Pillow's levels


def essentials(element: bytes, max_pixels: int) -> Essentials:
    """Of a BYTES element. No pixel is decoded."""
    content = unwrapped(element)
    kind, read = ("PNG", _png) if media_type(content) == "image/png" else ("JPEG", _jpeg)
    try:
        return read(memoryview(content), max_pixels)
    except struct.error:
        raise damaged(kind, "its header is cut short") from None


def damaged(kind: str, cause: object) -> InvalidRequestError:
    return InvalidRequestError(f"is a truncated or damaged {kind} file: {cause}")


def _check_size(width: int, height: int, max_pixels: int) -> None:
    if width * height > max_pixels:
        raise InvalidRequestError(
            f"has {width} x {height} pixels, which is over max_pixels, {max_pixels}"
        )
    if max(width, height) > _MAX_SIDE:
        raise InvalidRequestError(f"has {width} x {height} pixels, and a side may have {_MAX_SIDE}")


def _png(content: memoryview, max_pixels: int) -> Essentials:
    first, width, height, depth, colour_type = struct.unpack_from(">4sIIBB", content, 12)
    if first != b"IHDR":
        raise damaged("PNG", "it doesn't start with IHDR")
    _check_size(width, height, max_pixels)
    parts = [content[:8]]
    data: dict[bytes, memoryview] = {}
    for name, chunk in _chunks(content):
        if name == b"eXIf" and len(chunk) > _MAX_EXIF_BYTES:
            continue
        if name == b"IDAT" or (name in _USED_CHUNKS and name not in data):
            if zlib.crc32(chunk[4:-4]) != int.from_bytes(chunk[-4:]):
                raise damaged("PNG", f"the checksum of {name.decode()} is wrong")
            if colour_type == _PALETTE and name == b"IDAT" and not data.get(b"PLTE"):
                raise damaged("PNG", "it has no palette")
            data[name] = chunk[8:-4]
            parts.append(chunk)
    if len(clear := data.get(b"tRNS", b"")) > 256:
        raise damaged("PNG", "tRNS is too long")
    if clear and colour_type == _GREY and depth in (2, 4):
        return Essentials("PNG", parts, int.from_bytes(clear[:2]) * 255 // (2**depth - 1))
    if clear and colour_type == _RGB and depth == 16:
        return Essentials("PNG", parts, tuple(clear[:6:2]))
    return Essentials("PNG", parts)


def _chunks(content: memoryview) -> Iterator[tuple[bytes, memoryview]]:
    start, name = 8, b""
    for _ in range(_MAX_PARTS):
        if name == b"IEND" or start + 12 > len(content):
            return
        length, name = struct.unpack_from(">I4s", content, start)
        if not name.isalpha() or start + length + 12 > len(content):
            raise damaged("PNG", f"there is no whole chunk at byte {start}")
        yield name, content[start : start + length + 12]
        start += length + 12
    raise InvalidRequestError(f"has too many chunks: a PNG may have {_MAX_PARTS}")


def _jpeg(content: memoryview, max_pixels: int) -> Essentials:
    header, unseen, scans = [content[:2]], set(_USED_METADATA), []
    for marker, start, segment in _segments(content):
        if marker == _SCAN:
            scans.append(start)
        elif scans:
            continue
        elif marker < _FIRST_METADATA:
            if int.from_bytes(segment[2:4]) != len(segment) - 2:
                raise damaged("JPEG", f"there is no whole segment at byte {start}")
            header.append(segment)
            if marker in _FRAMES:
                height, width = struct.unpack_from(">HH", segment, 5)
                _check_size(width, height, max_pixels)
        elif (key := (marker, bytes(segment[4:8]))) in unseen:
            unseen.remove(key)
            header.append(segment)
    if not scans:
        raise damaged("JPEG", "it ends before its pixels")
    if len(scans) > _MAX_SCANS:
        raise InvalidRequestError(f"has {len(scans)} scans, and a JPEG may have {_MAX_SCANS}")
    if sum(map(len, header)) > _MAX_HEADER_BYTES:
        raise damaged("JPEG", "its tables are too long")
    return Essentials("JPEG", [*header, content[scans[0] :]])


def _segments(content: memoryview) -> Iterator[tuple[int, int, memoryview]]:
    """Those of the first picture: each one's marker, where it starts, and its bytes."""
    offset = 2
    for _ in range(_MAX_PARTS):
        while not (found := _MARKER.search(content, offset, offset + _SEARCH_BYTES + 1)):
            if (offset := offset + _SEARCH_BYTES) >= len(content):
                return
        if (marker := found[0][1]) == _END:
            return
        start = found.start()
        offset = start + 2 + max(int.from_bytes(content[start + 2 : start + 4]), 2)
        yield marker, start, content[start:offset]
    raise InvalidRequestError(f"has too many segments: a JPEG may have {_MAX_PARTS}")
