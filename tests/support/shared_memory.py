"""POSIX shared-memory objects with names of their own, and the tensors that point into them."""

import uuid
from contextlib import contextmanager
from pathlib import Path

SYSTEM = "/v2/systemsharedmemory"


@contextmanager
def shared_object(content=b""):
    """Yields the path of an object, whose name is also its key."""
    path = Path("/dev/shm") / f"tensors-{uuid.uuid4().hex}"
    try:
        path.write_bytes(content)
        yield path
    finally:
        path.unlink(missing_ok=True)


def place(region, size_bytes, offset=0):
    return {
        "shared_memory_region": region,
        "shared_memory_byte_size": size_bytes,
        "shared_memory_offset": offset,
    }


def shared_input(region, count, offset=0):
    """`x`, as that many FP32 values."""
    parameters = place(region, 4 * count, offset)
    return {"name": "x", "datatype": "FP32", "shape": [count], "parameters": parameters}


def shared_output(region, size_bytes, offset=0):
    return {"name": "y", "parameters": place(region, size_bytes, offset)}
