"""gzip and deflate, over a whole HTTP body."""

import functools
import re
import zlib
from collections.abc import Iterable, Iterator

from trtserve.errors import InvalidRequestError, UnsupportedEncodingError
from trtserve.protocol.json_data import show

_WINDOW_BITS = {b"gzip": 31, b"deflate": 15}
_FASTEST_LEVEL = 1  # tensors gain little from more
_MAX_GZIP_MEMBERS = 4096
_STEP_BYTES = 1 << 16
# requests, httpx, aiohttp and browsers send this unasked, and compressing a large tensor takes far
# longer than sending it on a local network.
_LIBRARY_DEFAULT = re.compile(rb"gzip, ?deflate(, ?(br|zstd))*")


def request_encoding(header: bytes) -> bytes | None:
    name = header.strip().lower()
    if name in (b"", b"identity"):
        return None
    if name not in _WINDOW_BITS:
        raise UnsupportedEncodingError(
            f"Content-Encoding is {show(header.decode('latin-1'))}, expected gzip or deflate"
        )
    return name


@functools.lru_cache(64)
def response_encoding(accept_header: bytes) -> bytes | None:
    """Chooses from Accept-Encoding: the one of the highest weight, and of equals the first."""
    if _LIBRARY_DEFAULT.fullmatch(accept_header):
        return None
    best, best_weight = None, 0.0
    for offer in accept_header.lower().split(b","):
        found = re.fullmatch(rb"\s*(gzip|deflate|identity)\s*(?:;\s*q=(\d++\.?\d*)\s*)?", offer)
        if found and (weight := float(found[2] or 1)) > best_weight:
            best, best_weight = found[1], weight
    return best if best in _WINDOW_BITS else None


def compress(parts: Iterable[bytes | memoryview], encoding: bytes) -> list[bytes | memoryview]:
    stream = zlib.compressobj(_FASTEST_LEVEL, wbits=_WINDOW_BITS[encoding])
    return [*map(stream.compress, parts), stream.flush()]


def decompress(body: bytes | bytearray, encoding: bytes) -> Iterator[bytes]:
    """Unpacks a body a little at a time, so that the caller can stop however large it would get."""
    lead = f"the body is not valid {encoding.decode()}"
    offset = 0
    for _ in range(_MAX_GZIP_MEMBERS if encoding == b"gzip" else 1):
        stream, pending = zlib.decompressobj(_WINDOW_BITS[encoding]), b""
        while not stream.eof:
            if not pending:
                pending = bytes(body[offset : offset + _STEP_BYTES])
                offset += len(pending)
            try:
                part = stream.decompress(pending, _STEP_BYTES)
            except zlib.error as error:
                raise InvalidRequestError(f"{lead}: {error}") from None
            if not (pending or part or stream.eof):
                raise InvalidRequestError(f"{lead}: it is cut short")
            yield part
            pending = stream.unconsumed_tail
        if (offset := offset - len(stream.unused_data)) == len(body):
            return
    raise InvalidRequestError(f"{lead}: {len(body) - offset} bytes follow its end")
