"""Tells JPEG, PNG and WebP files by their content, and unwraps one that has come as text."""

import binascii
import re

from trtserve.errors import InvalidRequestError
from trtserve.protocol.json_data import show

_SIGNATURES = {
    "image/jpeg": re.compile(rb"\xff\xd8\xff"),
    "image/png": re.compile(rb"\x89PNG\r\n\x1a\n"),
    "image/webp": re.compile(rb"RIFF....WEBP", re.DOTALL),
}
_DATA_URL = re.compile(rb"data:[^,]{0,200};base64,", re.IGNORECASE)
_URL = re.compile(rb"[a-z][a-z0-9+.-]{0,20}://", re.IGNORECASE)
_BASE64_START = re.compile(rb"(?:[\w+/-]{4}){3,4}")
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_SHOWN_BYTES = 16


def media_type(content: bytes | bytearray) -> str | None:
    return next((name for name, start in _SIGNATURES.items() if start.match(content)), None)


def unwrapped(element: bytes) -> bytes:
    """Returns the file in a BYTES element: itself, its base64, or a data: URL."""
    if media_type(element):
        return element
    if _URL.match(element):
        raise InvalidRequestError("is a URL, which is never fetched. Send the file's content")
    text = element[prefix.end() :] if (prefix := _DATA_URL.match(element)) else element
    if first := _BASE64_START.match(text):
        start = binascii.a2b_base64(first[0].translate(_FROM_URL_SAFE))
        if media_type(start):
            return _from_base64(text)
    got = f"starts with {show(bytes(element[:_SHOWN_BYTES]))}" if element else "is empty"
    raise InvalidRequestError(f"is not a JPEG, PNG or WebP file, nor the base64 of one: it {got}")


def _from_base64(text: bytes) -> bytes:
    """Decodes base64 in either alphabet, with or without line breaks and padding."""
    text = text.translate(_FROM_URL_SAFE, delete=b" \t\r\n=")
    try:
        return binascii.a2b_base64(text + b"=" * (-len(text) % 4), strict_mode=True)
    except binascii.Error as error:
        raise InvalidRequestError(f"is not valid base64: {error}") from None
