"""Checks a picture's segments or chunks, and keeps those that its pixels need.

Pillow would parse and unpack all metadata, at a cost that no count of pixels bounds. It takes a
PNG's text for its own settings, and doesn't verify the checksums of its pixels.
"""

import re
import struct
import zlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from trtserve.errors import InvalidRequestError
from trtserve.protocol.image_files import media_type, unwrapped

_MAX_SIDE = 1_000_000  # libpng's. Each line costs memory, however short it is.
_MAX_PARTS = 100_000  # chunks or segments
_MAX_SCANS = 100  # A usual progressive JPEG has ten. Each is a pass over the whole picture.
_MAX_HEADER_BYTES = 1 << 19  # of a JPEG's kept segments
_MAX_EXIF_BYTES = 1 << 16  # of a PNG: what a JPEG's segment can hold
_MAX_LAST_ZEROS = 4  # bytes of them that a JPEG with no end marker may need
_SEARCH_BYTES = 1 << 18  # at once, as a search holds the GIL

_MARKER = re.compile(rb"\xff[\xc0-\xc7\xc9-\xcf\xd9-\xfe]")  # the end, and those with a length
_RESTART = re.compile(rb"\xff[\xd0-\xd7]")
_RESTARTS = bytes(range(0xD0, 0xD8))
_END, _SCAN, _FIRST_METADATA = 0xD9, 0xDA, 0xE0
_FRAMES = {*range(0xC0, 0xD0), 0xDE} - {0xC4, 0xCC}
# JFIF and Adobe give the colour space; EXIF and XMP, the orientation.
_USED_METADATA = {(0xE0, b"JFIF"), (0xEE, b"Adob"), (0xE1, b"Exif"), (0xE1, b"http")}
_USED_CHUNKS = {b"IHDR", b"PLTE", b"tRNS", b"eXIf", b"IDAT", b"IEND"}
_PROGRESSIVE_FRAMES = {0xC2, 0xCA}
_HUFFMAN_FRAMES = {0xC0, 0xC1, 0xC2}
_COEFFICIENTS = 64  # in a block
_GREY, _RGB, _PALETTE, _RGBA = 0, 2, 3, 6  # a PNG's colour types
_WEBP_PIXEL_BYTES = 17  # libwebp's two canvases and alpha, and Pillow's two copies


class Essentials(NamedTuple):
    kind: str  # JPEG, PNG or WebP
    parts: list[memoryview]  # which make a file. A JPEG's lack the end marker.
    pixel_bytes: float  # the memory that decoding takes, for each pixel
    clear: int | None = None  # the transparent grey of a 2 or 4 bit PNG, in Pillow's levels
    may_be_cut: bool = False  # a JPEG that lacks its end marker, or its later scans
    is_huffman: bool = False  # a JPEG whose decoder needs no bit after its last


def essentials(element: bytes, max_pixels: int) -> Essentials:
    """Checks the file in a BYTES element, without decoding a pixel."""
    content = unwrapped(element)
    readers = {"image/png": ("PNG", _png), "image/webp": ("WebP", _webp)}
    kind, read = readers.get(media_type(content) or "", ("JPEG", _jpeg))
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
            # With its EXIF before its pixels, a picture's turn is known before they are decoded.
            parts.insert(2 if name == b"eXIf" else len(parts), chunk)
    if len(clear := data.get(b"tRNS", b"")) > 256:
        raise damaged("PNG", "tRNS is too long")
    pixel_bytes = 1 if colour_type in (_GREY, _PALETTE) else 4
    if depth == 16 and colour_type in (_GREY, _RGB, _RGBA):
        pixel_bytes *= 2
    if clear and colour_type == _GREY and depth in (2, 4):
        level = int.from_bytes(clear[:2]) * 255 // (2**depth - 1)
        return Essentials("PNG", parts, pixel_bytes, level)
    return Essentials("PNG", parts, pixel_bytes)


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


def _webp(content: memoryview, max_pixels: int) -> Essentials:
    """Checks a WebP file.

    libwebp parses no metadata, and checks its frames against the size that is read here.
    """
    length, first = struct.unpack_from("<I4x4s", content, 4)
    if first == b"VP8X":
        width, height = (
            int.from_bytes(side, "little") + 1 for side in struct.unpack_from("3s3s", content, 24)
        )
    elif first == b"VP8L":
        (bits,) = struct.unpack_from("<I", content, 21)
        width, height = (bits & 0x3FFF) + 1, (bits >> 14 & 0x3FFF) + 1
    elif first == b"VP8 ":
        width, height = (side & 0x3FFF for side in struct.unpack_from("<HH", content, 26))
    else:
        raise damaged("WebP", "it doesn't start with a picture")
    _check_size(width, height, max_pixels)
    end, start = length + 8, 12
    if end > len(content):
        raise damaged("WebP", f"it has {len(content)} of its {end} bytes")
    for _ in range(_MAX_PARTS):
        if start + 8 > end:
            return Essentials("WebP", [content[:end]], _WEBP_PIXEL_BYTES)
        (length,) = struct.unpack_from("<I", content, start + 4)
        start += 8 + length + length % 2
    raise InvalidRequestError(f"has too many chunks: a WebP may have {_MAX_PARTS}")


def _jpeg(content: memoryview, max_pixels: int) -> Essentials:
    header, unseen = [content[:2]], set(_USED_METADATA)
    scans: dict[int, memoryview] = {}  # their headers, by where they start
    frame, end, data_start = memoryview(b""), None, None
    for marker, start, segment in _segments(content):
        if data_start is not None:
            _require_restarts_in_order(content[data_start:start])
        data_start = start + len(segment) if marker == _SCAN else None
        if marker == _END:
            end = start
        elif marker == _SCAN:
            scans[start] = segment
        elif scans:
            continue
        elif marker < _FIRST_METADATA:
            if int.from_bytes(segment[2:4]) != len(segment) - 2:
                raise damaged("JPEG", f"there is no whole segment at byte {start}")
            header.append(segment)
            if marker in _FRAMES:
                height, width = struct.unpack_from(">HH", segment, 5)
                _check_size(width, height, max_pixels)
                frame = segment
        elif (key := (marker, bytes(segment[4:8]))) in unseen:
            unseen.remove(key)
            header.append(segment)
    if data_start is not None:
        _require_restarts_in_order(content[data_start:])
    if not scans:
        raise damaged("JPEG", "it ends before its pixels")
    if len(scans) > _MAX_SCANS:
        raise InvalidRequestError(f"has {len(scans)} scans, and a JPEG may have {_MAX_SCANS}")
    if sum(map(len, header)) > _MAX_HEADER_BYTES:
        raise damaged("JPEG", "its tables are too long")
    (kind,) = struct.unpack_from("B", frame, 1)
    has_all = _has_all_scans(frame, scans.values())
    if end is None and not has_all:
        raise damaged("JPEG", "it ends before its last scan")
    pixels = content[min(scans) : end]
    if end is None and pixels[-1] == 0:  # a file that was sized first. Zeros decode as pixels.
        pixels = pixels[: len(pixels.tobytes().rstrip(b"\0")) + _MAX_LAST_ZEROS]
    if pixels[-1] == 0xFF:  # half of a marker, or padding before one
        pixels = pixels[: len(pixels.tobytes().rstrip(b"\xff"))]
    return Essentials(
        "JPEG",
        [*header, pixels],
        _jpeg_pixel_bytes(frame, next(iter(scans.values()))),
        may_be_cut=end is None or not has_all,
        is_huffman=kind in _HUFFMAN_FRAMES,
    )


def _require_restarts_in_order(data: memoryview) -> None:
    """Refuses a scan that has lost a part, as in a dropped packet. libjpeg would paint it grey."""
    count = 0
    for start in range(0, len(data), _SEARCH_BYTES):
        numbers = b"".join(_RESTART.findall(data, start, start + _SEARCH_BYTES + 1))[1::2]
        if numbers != (_RESTARTS * (len(numbers) // 8 + 2))[count % 8 :][: len(numbers)]:
            raise damaged("JPEG", "a part of it is missing: its restart markers are out of order")
        count += len(numbers)


def _has_all_scans(frame: memoryview, scans: Iterable[memoryview]) -> bool:
    """Tells whether the scans give the last bit of each coefficient of each component."""
    lacking = {component: set(range(_COEFFICIENTS)) for component in frame[10::3]}
    for scan in scans:
        (count,) = struct.unpack_from("B", scan, 4)
        first, last, bits = struct.unpack_from("BBB", scan, 5 + 2 * count)
        if frame[1] not in _PROGRESSIVE_FRAMES:
            first, last, bits = 0, _COEFFICIENTS - 1, 0
        if bits & 0xF == 0:
            for component in scan[5 : 5 + 2 * count : 2]:
                lacking.get(component, set()).difference_update(range(first, last + 1))
    return not any(lacking.values())


def _jpeg_pixel_bytes(frame: memoryview, first_scan: memoryview) -> float:
    """Estimates the memory that decoding takes for each pixel.

    Unless one scan has the whole picture, libjpeg keeps two bytes for each sample too.
    """
    samples = [max((factors >> 4) * (factors & 0xF), 1) for factors in frame[11::3]]
    size_bytes = 1 if len(samples) == 1 else 4
    if frame[1] in _PROGRESSIVE_FRAMES or first_scan[4] < len(samples):
        return size_bytes + 2 * sum(samples) / max(samples, default=1)
    return size_bytes


def _segments(content: memoryview) -> Iterator[tuple[int, int, memoryview]]:
    """Yields the first picture's segments: each one's marker, where it starts, and its bytes."""
    offset = 2
    for _ in range(_MAX_PARTS):
        while not (found := _MARKER.search(content, offset, offset + _SEARCH_BYTES + 1)):
            if (offset := offset + _SEARCH_BYTES) >= len(content):
                return
        marker, start = found[0][1], found.start()
        if marker == _END:
            yield marker, start, content[start : start + 2]
            return
        offset = start + 2 + max(int.from_bytes(content[start + 2 : start + 4]), 2)
        yield marker, start, content[start:offset]
    raise InvalidRequestError(f"has too many segments: a JPEG may have {_MAX_PARTS}")
