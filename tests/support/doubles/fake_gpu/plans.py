"""The double's plan file: a tag, the length of a JSON header, that header, and an ONNX model."""

import json
import zlib
from pathlib import Path

MAGIC = b"fake"


def pack(header, model):
    text = json.dumps({**header, "checksum": zlib.crc32(model)}).encode()
    return MAGIC + len(text).to_bytes(4, "little") + text + model


def unpack(plan):
    """Raises ValueError for anything but a whole plan."""
    if plan[:4] != MAGIC:
        raise ValueError("the magic tag does not match")
    end = 8 + int.from_bytes(plan[4:8], "little")
    header, model = json.loads(plan[8:end]), plan[end:]
    if header["checksum"] != zlib.crc32(model):
        raise ValueError("the plan is cut short or damaged")
    return header, model


def read_header(plan):
    """What the builder was told, from a plan's bytes or its path."""
    return unpack(Path(plan).read_bytes() if isinstance(plan, str | Path) else bytes(plan))[0]
